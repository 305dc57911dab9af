"""How tiles and strips are treated, apart from the tensors of any one call."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.call import AttentionCall
from keras_attention.core.grouped_heads import grouped_scores
from keras_attention.core.mask_analysis import PATTERNS
from keras_attention.core.masks import (
    And,
    Documents,
    Mask,
    Or,
    Padding,
    PairedDocuments,
    Pairs,
    Prefix,
)
from keras_attention.core.scores import Additive, Dot, NarrowDot, Score
from keras_attention.support.subclasses import keeps_our


@dataclasses.dataclass(frozen=True)
class Rules:
    """The passes get all tensors as arguments, as a custom gradient must, and read none here."""

    mask: Mask | None
    score: Score
    position_function: Callable[[Tensor, Tensor, Tensor], Tensor] | None
    has_bias: bool
    has_sink: bool
    dropout: float
    product_dtype: str | None  # of the products' factors, if the score is a `NarrowDot`

    @classmethod
    def of(cls, call: AttentionCall, mask: Mask | None) -> "Rules":
        """The rules of `call`. Those that are ours are equal from call to call."""
        narrow = call.narrow_score
        score = narrow or call.score
        if type(score) is Dot:
            score = _bare(Dot, scale=score.scale, soft_cap=score.soft_cap)
        elif type(score) is Additive:  # Its weights are among the passes' inputs.
            score = _bare(Additive)
        function = call.position_bias.function if call.position_bias else None
        has = call.scope.bias is not None, call.sink is not None
        mask = _rule_alone(mask) or mask
        return cls(mask, score, function, *has, call.dropout, narrow.dtype if narrow else None)

    def scores(
        self, query: Tensor, key: Tensor, tables: Sequence[Tensor], positions: Sequence[Tensor]
    ) -> Tensor:
        """Of a prepared query, with the position bias. Its table is the last of `tables`."""
        if self.position_function is None:
            return grouped_scores(self.score, query, key, tables)
        bias = self.position_function(positions[0], positions[1], tables[-1])
        return grouped_scores(self.score, query, key, tables[:-1]) + bias

    @property
    def are_ours(self) -> bool:
        """Whether they are known to hold no tensor, as a user's mask, score or function may."""
        return (
            (self.mask is None or _rule_alone(self.mask) is not None)
            and type(self.score) in (Dot, NarrowDot, Additive)
            and (self.position_function is None or keeps_our(self, "position_function"))
        )


def passes_for(
    call: AttentionCall, mask: Mask | None, kind: Any, *options: Hashable
) -> tuple[Callable[..., Any], ...]:
    """The two passes of `kind(rules, *options, …)`. Tracing is slow, so layers share them."""
    rules = Rules.of(call, mask)
    arguments = kind, rules, *options
    if rules.are_ours:
        return _lasting_passes(*arguments)
    return call.scope.shared("passes", lambda: _new_passes(*arguments), given=arguments)


def _new_passes(kind: Any, *arguments: Any) -> tuple[Callable[..., Any], ...]:
    def forward(inputs: list[Tensor], constants: Any) -> Any:
        return kind(*arguments, inputs, constants).forward()

    def backward(inputs: list[Tensor], constants: Any, saved: Any, upstream: Tensor) -> Any:
        return kind(*arguments, inputs, constants).backward(saved, upstream)

    return backend.traced_once(forward), backend.traced_once(backward)


_lasting_passes = functools.lru_cache(maxsize=64)(_new_passes)


def _rule_alone(mask: Any) -> Mask | None:
    """A mask of ours without its tensors; None for any other."""
    kind: Any = type(mask)
    if kind in (And, Or):
        first, second = _rule_alone(mask.first), _rule_alone(mask.second)
        return first and second and _bare(kind, first=first, second=second)
    if kind in PATTERNS:
        return _bare(kind, **mask.get_config())
    return _bare(kind) if kind in (Padding, Pairs, Prefix, Documents, PairedDocuments) else None


@functools.lru_cache(maxsize=256)
def _bare(kind: Any, **attributes: Any) -> Any:
    """The one object of `kind` that has just these attributes, enough for `allows` or `pairs`."""
    bare = object.__new__(kind)
    vars(bare).update(attributes)
    return bare
