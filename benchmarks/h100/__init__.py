"""What XLA makes of our steps for an H100. `python -m benchmarks.h100 --help` says more."""
