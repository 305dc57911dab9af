"""Type aliases shared by the package."""

from typing import Any, TypeAlias

Tensor: TypeAlias = Any
"""A tensor of the active Keras backend. The backends share no base class."""

Shape: TypeAlias = tuple[int | None, ...]
"""A static shape; `None` is a size that is known only at run time."""
