"""Whole epochs of `fit` with default arguments. `python -m benchmarks.fit --help` says more."""
