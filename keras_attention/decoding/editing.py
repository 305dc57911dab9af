"""Applying a plan's rules to one step's logits. Shapes are named as in `strategy`."""

from collections.abc import Iterable

from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.decoding.beam import Beam
from keras_attention.decoding.checkpoint_rules import Renormalize
from keras_attention.decoding.plan import Plan
from keras_attention.decoding.rules import Force, RepetitionPenalty, Rule, Text
from keras_attention.decoding.strategy import Settings
from keras_attention.support import checks


def apply_rules(
    logits: Tensor, text: Text, plan: Plan, settings: Settings
) -> tuple[Tensor, Tensor]:
    """The logits `[R,V]` for the strategy, and those from which a chosen token gets its score."""
    rules = sorted(plan.rules, key=lambda x: isinstance(x, Force) + 2 * isinstance(x, Renormalize))
    others = [rule for rule in rules if not isinstance(rule, RepetitionPenalty)]
    is_search = isinstance(plan.strategy, Beam) and plan.strategy.beam_size > 1
    if "penalty" in settings or len(others) == len(rules):  # A Sample's own takes the rule's place.
        return (found := _in_order(others, logits, text)), found
    if not is_search:
        return _in_order(rules, logits, text), _in_order(others, logits, text)
    # As in transformers, beams are penalized by their log-probabilities, and ranked by the result.
    normalized = text._replace(log_totals=ops.zeros_like(text.log_totals))
    totals = text.log_totals[:, None]
    return (found := _in_order(rules, logits - totals, normalized) + totals), found


def _in_order(rules: Iterable[Rule], logits: Tensor, text: Text) -> Tensor:
    for rule in rules:
        result = rule.apply(logits, text)
        if not (ops.is_tensor(result) and checks.fits(result.shape, logits.shape)):
            raise ValueError(
                f"{type(rule).__name__}.apply must return logits of shape {tuple(logits.shape)}. "
                f"Received {result!r}."
            )
        logits = ops.cast(result, "float32")
    return logits
