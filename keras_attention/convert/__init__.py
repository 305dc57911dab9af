"""Trained weights from elsewhere, in this package's ordinary layers, and back."""
