"""Losses, metrics and sharding, and the hooks by which `fit` and `evaluate` skip padding."""
