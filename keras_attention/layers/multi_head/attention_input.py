"""`AttentionInput`, and the other ways to pass the inputs of `MultiHeadAttention`."""

from typing import Any, NamedTuple

import keras

from keras_attention import backend
from keras_attention.backend.types import Shape, Tensor
from keras_attention.support import checks


class _Fields(NamedTuple):
    source: Tensor
    target: Tensor
    mask: Tensor | None
    batch_size: Tensor | int | None


class AttentionInput(_Fields):
    """The inputs of one call of `MultiHeadAttention`.

    Args:
        source: the sequence that attends: `[B,F,D]`, or the matrix `[B*F,D]`.
        target: the sequence attended to: `[B,T,D]`, or the matrix `[B*T,D]`.
        mask: `[B,F,T]` or the flat `[B,F*T]`; True or 1 means attend.
        batch_size: B, an integer or a tensor. Matrices need it.

    Example:
        >>> source, target = np.ones((6, 4), "float32"), np.ones((10, 4), "float32")
        >>> inputs = ka.AttentionInput(source, target, np.ones((2, 15)), batch_size=2)
        >>> tuple(ka.MultiHeadAttention(2, 8)(inputs).shape)
        (2, 3, 16)
    """

    def __new__(
        cls,
        source: Tensor,
        target: Tensor,
        mask: Tensor | None = None,
        batch_size: Tensor | int | None = None,
    ) -> "AttentionInput":
        # `keras.tree` makes these with fields that are not tensors.
        if hasattr(source, "shape") and hasattr(target, "shape"):
            check_ranks(tuple(source.shape), tuple(target.shape))
        return super().__new__(cls, source, target, mask, batch_size)


def check_ranks(source: Shape, target: Shape) -> None:
    if len(source) != len(target) or len(source) not in (2, 3):
        raise ValueError(
            "source and target must both have rank 3, or both rank 2 as matrices. "
            f"Received source.shape={source}, target.shape={target}."
        )


def known_batch_size(batch_size: Any) -> Tensor | int | None:
    """`batch_size` as an int if its value can be read, else as a scalar tensor."""
    if not hasattr(batch_size, "shape"):
        return checks.optional_count("batch_size", batch_size)
    checks.shape("batch_size", batch_size, "", ())
    if isinstance(batch_size, keras.KerasTensor) or not backend.is_concrete(batch_size):
        return batch_size
    return checks.count("batch_size", int(checks.integers("batch_size", batch_size)))


def unbundled(args: list[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of a call as `[source]` or `[source, target]`, and the rest by name."""
    if not args and "source" in kwargs:
        args = [kwargs.pop("source")]
    if args and isinstance(args[0], AttentionInput):
        source, target, mask, batch_size = args[0]  # Keras passes on neither a tuple nor its ints.
        mask = None if mask is None else checks.as_tensor(mask)
        mask_name = "flat_mask" if mask is not None and len(mask.shape) == 2 else "attention_mask"
        fields = {mask_name: mask, "batch_size": batch_size}
        bundled = {name: x for name, x in fields.items() if x is not None}
        taken = {*bundled, "target", *(["attention_mask"] if "flat_mask" in bundled else [])}
        twice = ["target"] * (len(args) > 1) + [n for n in taken if kwargs.get(n) is not None]
        if twice:
            raise ValueError(f"The AttentionInput already gives {twice[0]}. Received it twice.")
        args, kwargs = [source, target], {**kwargs, **bundled}
    if len(args) > 2:
        raise ValueError(
            "MultiHeadAttention takes source and target by position. Pass the rest by name, "
            f"as in value=. Received {len(args)} positional arguments."
        )
    target = args.pop() if len(args) == 2 else kwargs.pop("target", None)
    if target is not None and target is not args[0]:
        args.append(target)
    if kwargs.get("batch_size") is not None:
        kwargs["batch_size"] = known_batch_size(kwargs["batch_size"])
    return args, kwargs
