"""How the tiled path treats a tile, apart from the tensors of any one call."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from keras_attention.backend.types import Tensor
from keras_attention.core.call import AttentionCall
from keras_attention.core.masks import And, Causal, Documents, Mask, Or, Padding, Pairs, Window
from keras_attention.core.scores import Additive, Dot, Score
from keras_attention.support.subclasses import keeps_our


@dataclasses.dataclass(frozen=True)
class Rules:
    """The passes get all tensors as arguments, as a custom gradient must, and read none here."""

    mask: Mask | None
    score: Score
    position_function: Callable[[Tensor, Tensor, Tensor], Tensor] | None
    has_bias: bool
    dropout: float

    @classmethod
    def of(cls, call: AttentionCall, mask: Mask | None) -> "Rules":
        """The rules of `call`. Those that are ours are equal from call to call."""
        score = call.score
        kind: Any = type(score)
        if kind in (Dot, Additive):
            # The scale is applied before the passes, and a score's weights are among their inputs.
            score = _bare(kind, soft_cap=getattr(score, "soft_cap", None))
        function = call.position_bias.function if call.position_bias else None
        has_bias = call.scope.bias is not None
        return cls(_rule_alone(mask) or mask, score, function, has_bias, call.dropout)

    @property
    def are_ours(self) -> bool:
        """Whether they are known to hold no tensor, as a user's mask, score or function may."""
        return (
            (self.mask is None or _rule_alone(self.mask) is not None)
            and type(self.score) in (Dot, Additive)
            and (self.position_function is None or keeps_our(self, "position_function"))
        )


def _rule_alone(mask: Any) -> Mask | None:
    """A mask of ours without its tensors; None for any other."""
    kind: Any = type(mask)
    if kind in (And, Or):
        first, second = _rule_alone(mask.first), _rule_alone(mask.second)
        return first and second and _bare(kind, first=first, second=second)
    if kind is Window:
        return _bare(kind, left=mask.left, right=mask.right)
    return _bare(kind) if kind in (Causal, Padding, Pairs, Documents) else None


@functools.lru_cache(maxsize=256)
def _bare(kind: Any, **attributes: Any) -> Any:
    """The one object of `kind` that has just these attributes, enough for `allows` or `pairs`."""
    bare = object.__new__(kind)
    vars(bare).update(attributes)
    return bare
