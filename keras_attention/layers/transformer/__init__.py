"""Transformer layers, blocks and stacks, after Shumai's."""
