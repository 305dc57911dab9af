"""What the tiled and the strips path share: a forward and a backward pass, traced once."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core import dropout, masks
from keras_attention.core.call import AttentionCall
from keras_attention.core.grouped_heads import grouped_scores
from keras_attention.core.masks.analysis import PATTERNS
from keras_attention.core.position_bias import BiasFunction, ContentBias, is_builtin_bias
from keras_attention.core.scores import Additive, Dot, NarrowDot, Score
from keras_attention.support.checks import dtype_of
from keras_attention.support.tensors import fill

_TENSOR_MASKS = masks.Padding, masks.Pairs, masks.Prefix, masks.Documents, masks.PairedDocuments


@dataclasses.dataclass(frozen=True)
class PassConfig:
    """What a pass needs besides tensors. A custom gradient must get those as arguments."""

    mask: masks.Mask | None
    score: Score
    position_function: BiasFunction | None
    has_content_bias: bool  # whether that function also takes the query and the key
    has_bias: bool
    has_sink: bool
    dropout: float
    product_dtype: str | None  # of the products' factors, if the score is a `NarrowDot`

    @classmethod
    def of(cls, call: AttentionCall, mask: masks.Mask | None) -> "PassConfig":
        """The config of `call`. If it `is_builtin`, it is equal from call to call."""
        narrow = call.narrow_score
        score = narrow or call.score
        if type(score) is Dot:
            score = _interned(Dot, scale=score.scale, soft_cap=score.soft_cap)
        elif type(score) is Additive:  # Its weights are among the passes' inputs.
            score = _interned(Additive)
        function = call.position_bias.function if call.position_bias else None
        has = (
            isinstance(call.position_bias, ContentBias),
            call.scope.bias is not None,
            call.sink is not None,
        )
        mask = _without_tensors(mask) or mask
        return cls(mask, score, function, *has, call.dropout, narrow.dtype if narrow else None)

    def scores(
        self, query: Tensor, key: Tensor, tables: Sequence[Tensor], positions: Sequence[Tensor]
    ) -> Tensor:
        """Of a prepared query, with the position bias. `tables` are `AttentionCall.tables`."""
        if self.position_function is None:
            return grouped_scores(self.score, query, key, tables)
        content = (query, key) if self.has_content_bias else ()
        bias = self.position_function(positions[0], positions[1], tables[-1], *content)
        return grouped_scores(self.score, query, key, tables[:-1]) + bias

    @property
    def is_builtin(self) -> bool:
        """Whether it is known to hold no tensor, as a user's mask, score or function may."""
        return (
            (self.mask is None or _without_tensors(self.mask) is not None)
            and type(self.score) in (Dot, NarrowDot, Additive)
            and (self.position_function is None or is_builtin_bias(self.position_function))
        )


class Passes:
    """A subclass has `forward()`, which gives `(context, saved)`, and `backward(saved, upstream)`.

    Args:
        inputs: those with gradients: the query, the key, the value, `AttentionCall.tables`, and
            then the bias and the sink if the call has them.
        constants: the operands of the "mask", the "positions" and dropout's "hashes", and the
            path's own.
    """

    def __init__(self, config: PassConfig, inputs: list[Tensor], constants: dict[str, Any]) -> None:
        self.config, self.constants = config, constants
        self.query, self.key, self.value, *self.tables = inputs
        self.sinks = [self.tables.pop()] if config.has_sink else []
        self.biases = [self.tables.pop()] if config.has_bias else []
        self.group_count, self.dtype = self.key.shape[-3], dtype_of(self.value)

    def _dropped(self, hashes: Sequence[Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
        """The tensors with one dropout mask applied, and not yet scaled."""
        if not self.config.dropout:
            return tensors
        keep = dropout.kept(hashes[0], hashes[1], self.config.dropout)
        return tuple(fill(keep, x) for x in tensors)


def run(
    call: AttentionCall,
    mask: masks.Mask | None,
    passes: tuple[Hashable, ...],
    heads: Sequence[Tensor],
    constants: dict[str, Any],
    arrange: Callable[[Any], Any],
    arrangement: Hashable,
) -> Tensor:
    """The context from a path's passes, with their gradient.

    Args:
        mask: the scope's, which also hides any keys that the path has added.
        passes: a class like `Passes`, and its arguments before those of `Passes`.
        heads, constants: the query, the key and the value, and the constants, in the path's shapes.
        arrange: puts a nest of tensors that broadcast to `[B,N,F,T]` in the path's shapes.
        arrangement: equal for the calls in one scope whose `arrange` does the same.
    """
    scope, inputs, constants = call.scope, [*heads, *call.tables()], dict(constants)
    if call.position_bias:
        constants["positions"] = scope.shared(
            "arranged positions",
            lambda: arrange(call.position_operands()),
            given=(arrangement, call.position_kind),
        )
    if scope.bias is not None:
        inputs.append(scope.shared("arranged bias", lambda: arrange(scope.bias), arrangement))
    if call.dropout:
        constants["hashes"] = arrange(call.draw_hashes())
    # Tracing is slow, so layers share it, and so do calls if the config holds no tensor.
    config = PassConfig.of(call, mask)
    if config.is_builtin:
        traced = _cached_traces(*passes, config)
    else:
        traced = scope.shared("passes", lambda: _traces(*passes, config), given=(passes, config))
    return backend.with_gradient(*traced, [*inputs, *call.sinks()], constants)


def _traces(kind: Any, *arguments: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def forward(inputs: list[Tensor], constants: Any) -> Any:
        return kind(*arguments, inputs, constants).forward()

    def backward(inputs: list[Tensor], constants: Any, saved: Any, upstream: Tensor) -> Any:
        return kind(*arguments, inputs, constants).backward(saved, upstream)

    return backend.traced_once(forward), backend.traced_once(backward)


_cached_traces = functools.lru_cache(maxsize=64)(_traces)


def _without_tensors(mask: Any) -> masks.Mask | None:
    """A built-in mask without its tensors; None for any other."""
    kind: Any = type(mask)
    if kind in (masks.And, masks.Or):
        first, second = _without_tensors(mask.first), _without_tensors(mask.second)
        return first and second and _interned(kind, first=first, second=second)
    if kind in PATTERNS:
        return _interned(kind, **mask.get_config())
    return _interned(kind) if kind in _TENSOR_MASKS else None


@functools.lru_cache(maxsize=256)
def _interned(kind: Any, **attributes: Any) -> Any:
    """The one object of `kind` that has just these attributes, enough for `allows` or `pairs`."""
    instance = object.__new__(kind)
    vars(instance).update(attributes)
    return instance
