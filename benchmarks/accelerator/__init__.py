"""Checks and timings for a GPU or a TPU: `python -m benchmarks.accelerator`."""
