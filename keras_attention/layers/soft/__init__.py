"""Soft attention over any axis, after pydrobert-pytorch's, and the RNN decoder that uses it."""
