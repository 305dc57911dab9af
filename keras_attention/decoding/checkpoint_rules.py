"""The rules that only a checkpoint's `generation_config.json` asks for."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.decoding.plan import checked_sequences
from keras_attention.decoding.rules import Rule, Text, length_of, token_set, without
from keras_attention.decoding.strategy import members
from keras_attention.support.configured import register
from keras_attention.support.overrides import Shortcut


@register
class SuppressSequences(Rule):
    """Forbids a token that would complete one of `sequences`. A lone stop token stays allowed."""

    _takes_padded_batch = Shortcut("apply")

    def __init__(self, sequences: Sequence[Sequence[int]]) -> None:
        self.sequences = checked_sequences(sequences, "sequences")

    def apply(self, logits: Tensor, text: Text) -> Tensor:
        lone = {x[0] for x in self.sequences if len(x) == 1} - set(text.stop_tokens)
        logits = without(logits, tuple(sorted(lone)))
        if not (longer := [x for x in self.sequences if len(x) > 1]):
            return logits
        width = max(map(len, longer)) - 1
        table = ops.convert_to_tensor([(-1,) * (width + 1 - len(x)) + x for x in longer], "int32")
        latest = ops.pad(text.tokens, [[0, 0], [width, 0]], constant_values=-1)[:, -width:]
        before = table[None, :, :-1]
        is_due = ops.all((before < 0) | (before == latest[:, None]), axis=-1)  # [R, sequences]
        last = ops.where(is_due, table[None, :, -1], -1)
        return ops.where(members(last, ops.shape(logits)[1]), -math.inf, logits)

    def get_config(self) -> dict[str, Any]:
        return {"sequences": [list(x) for x in self.sequences]}


@register
class SuppressAfterForced(Rule):
    """Forbids `tokens` at the first step that is free, where the text's second token is forced."""

    _takes_padded_batch = Shortcut("apply")

    def __init__(self, tokens: Iterable[int]) -> None:
        self.tokens = token_set("tokens", tokens)

    def apply(self, logits: Tensor, text: Text) -> Tensor:
        length = length_of(text)
        is_due = length == ops.maximum(length - text.new_count, 2)
        return ops.where(is_due, without(logits, self.tokens), logits)

    def get_config(self) -> dict[str, Any]:
        return {"tokens": list(self.tokens)}


@register
class Renormalize(Rule):
    """Runs after all other rules, and makes the probabilities sum to 1 again."""

    _takes_padded_batch = Shortcut("apply")

    def apply(self, logits: Tensor, text: Text) -> Tensor:
        shifted = ops.log_softmax(logits) + text.log_totals[:, None]
        return ops.where(logits == -math.inf, logits, shifted)
