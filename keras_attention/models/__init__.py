"""Whole models from tokens to states or logits. `keras_attention` exports them."""
