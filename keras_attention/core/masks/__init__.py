"""Masks as objects: they say which query may attend to which key, with no F×T tensor.

True means attend. Combine masks, and mask tensors, with `&` and `|`. A token's position is its
index among the real tokens of its document, so `Causal() & Padding(mask)` treats padding on either
side alike.
"""

from keras_attention.core.masks.base import (  # noqa: F401 (Those not in `__all__` are for this package.)
    And,
    Documents,
    Mask,
    Or,
    Padding,
    PairedDocuments,
    Pairs,
    Range,
    along_keys,
    along_queries,
    as_mask,
)
from keras_attention.core.masks.patterns import (  # noqa: F401
    Blocks,
    Causal,
    First,
    Neighbourhood,
    Prefix,
    Window,
)

__all__ = [
    "Blocks",
    "Causal",
    "Documents",
    "First",
    "Mask",
    "Neighbourhood",
    "Padding",
    "Range",
    "Window",
]
