"""Trained weights from elsewhere, in this package's ordinary layers."""

from keras_attention.convert.huggingface import from_huggingface

__all__ = ["from_huggingface"]
