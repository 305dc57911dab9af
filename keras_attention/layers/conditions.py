"""The tensors of one call that say who attends to whom, checked against its sizes."""

from dataclasses import dataclass

from keras_attention.core import checks, masks
from keras_attention.core.tensors import both
from keras_attention.core.types import Shape, Tensor


def check_padding(name: str, mask: Tensor | None, axes: str, sizes: Shape) -> None:
    if mask is not None and len(mask.shape) > len(sizes):
        raise ValueError(
            f"{name} is a padding mask, [{axes}]. A mask over pairs of tokens goes in "
            f"attention_mask. Received {name}.shape={tuple(mask.shape)}."
        )
    if mask is not None:
        checks.shape(name, mask, axes, sizes)


def token_numbers(name: str, x: Tensor | None, batch: int | None, length: int | None) -> Tensor:
    """`document_ids` or `positions` as int32, `[B,T]` or `[1,T]`."""
    if x is None:
        return None
    x = checks.integers(name, x)
    checks.rows(name, x, "B, T", batch, length)
    return x


@dataclass(frozen=True)
class Conditions:
    source_mask: Tensor | None = None  # [B, F]
    target_mask: Tensor | None = None  # [B, T]
    attention_mask: Tensor | None = None  # [B, N, F, T]
    attention_bias: Tensor | None = None  # [B, N, F, T]
    document_ids: Tensor | None = None  # [B, T]
    positions: Tensor | None = None  # [B, T]

    def checked(self, sizes: Shape) -> "Conditions":
        """In the shapes above, for `sizes` (B, N, F, T). Symbolic tensors are checked too."""
        batch, _, source_length, target_length = sizes
        check_padding("mask", self.source_mask, "B, F", (batch, source_length))
        check_padding("target_mask", self.target_mask, "B, T", (batch, target_length))
        mask, bias = self.attention_mask, self.attention_bias
        if isinstance(mask, masks.Mask):
            raise ValueError(
                "attention_mask takes a tensor. A mask object goes in the constructor, as "
                f"pattern=. Received {type(mask).__name__}."
            )
        if mask is not None:
            mask = checks.boolean("attention_mask", mask)
            mask = checks.pairwise("attention_mask", mask, sizes, "target_mask")
        if bias is not None:
            bias = checks.bias("attention_bias", bias, sizes, "attention_bias[:, None]")
        return Conditions(
            self.source_mask,
            self.target_mask,
            mask,
            bias,
            token_numbers("document_ids", self.document_ids, batch, target_length),
            token_numbers("positions", self.positions, batch, target_length),
        )

    def mask(self, pattern: masks.Mask | None) -> masks.Mask | None:
        """All of these and `pattern`, as one mask object."""
        mask = pattern
        if self.source_mask is not None or self.target_mask is not None:
            mask = both(mask, masks.Padding(self.target_mask, self.source_mask))
        if self.document_ids is not None:
            mask = both(mask, masks.Documents(self.document_ids))
        if self.attention_mask is not None:
            mask = both(mask, masks.Pairs(self.attention_mask))
        return mask
