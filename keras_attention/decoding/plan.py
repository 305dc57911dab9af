"""The options of decoding, checked."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from keras_attention.decoding.rules import Rule, structure_of, token_set
from keras_attention.decoding.strategy import Strategy, as_strategy
from keras_attention.decoding.unsupported import check_supported
from keras_attention.support import checks

StopTokens: TypeAlias = int | Iterable[int] | None
StopSequences: TypeAlias = Sequence[Sequence[int]] | None
Rules: TypeAlias = Sequence[Rule] | None

MOST_NEW_TOKENS = 2**28  # A gibibyte of int32 for each row, before any cache.


class Plan(NamedTuple):
    """The options that shape a loop."""

    max_new_tokens: int
    strategy: Strategy
    stop_tokens: tuple[int, ...]
    pad_token: int
    stop_sequences: tuple[tuple[int, ...], ...] = ()
    rules: tuple[Rule, ...] = ()

    def structure(self) -> Hashable:
        """A dict key that two plans share only if one compiled loop serves both."""
        rules = tuple(map(structure_of, self.rules))
        return self.max_new_tokens, self.strategy.structure(), *self[2:5], rules


def make_plan(max_new_tokens: int, pad_token: int, options: Mapping[str, Any]) -> Plan:
    """`options` may hold the plan's other fields. One that is None takes its default."""
    if checks.count("max_new_tokens", max_new_tokens) > MOST_NEW_TOKENS:
        raise ValueError(
            f"max_new_tokens must be at most {MOST_NEW_TOKENS}, since the result has that many "
            f"columns. Received {max_new_tokens}."
        )
    given = {name: x for name, x in options.items() if x is not None}
    for name in ("strategy", "rules", "stop_sequences"):
        check_supported(name, given.get(name))
    return Plan(
        int(max_new_tokens),
        as_strategy(given.get("strategy")),
        token_set("stop_tokens", given.get("stop_tokens", ())),
        checks.count("pad_token", pad_token, -(2**31)),
        checked_sequences(given.get("stop_sequences", ())),
        checked_rules(given.get("rules", ())),
    )


def checked_rules(rules: Any) -> tuple[Rule, ...]:
    if not (isinstance(rules, list | tuple) and all(isinstance(x, Rule) for x in rules)):
        raise ValueError(
            f"rules must list objects such as ka.decoding.MinLength(4). Received {rules!r}."
        )
    return tuple(rules)


def checked_sequences(sequences: Any, name: str = "stop_sequences") -> tuple[tuple[int, ...], ...]:
    def is_filled_list(x: Any) -> bool:
        return hasattr(x, "__len__") and not isinstance(x, str | bytes | set) and len(x) > 0

    if not isinstance(sequences, Iterable) or not all(map(is_filled_list, rows := [*sequences])):
        raise ValueError(
            f"{name} must list sequences of one or more tokens, such as [[198, 198]]. "
            f"Received {sequences!r}."
        )
    return tuple(sorted({tuple(checks.count(name, x, 0) for x in row) for row in rows}))
