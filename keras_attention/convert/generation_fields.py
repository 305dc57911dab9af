"""What each field of transformers' `GenerationConfig` means as an argument of `generate`."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from keras_attention.decoding import Beam, Rule, Sample, Strategy, checkpoint_rules, rules
from keras_attention.decoding.unsupported import Unsupported
from keras_attention.support import checks

Fields = dict[str, Any]

TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
LENGTHS = ("max_new_tokens", "max_length")
_BEAMS = ("num_beams", "length_penalty", "early_stopping")
_SAMPLING = ("do_sample", "temperature", "top_k", "top_p")

_OTHER_SEARCHES = ("num_beam_groups", "diversity_penalty", "penalty_alpha")

# The fields that are refused, each with the value, besides null, at which it does nothing.
_REFUSED_SAMPLE = {"min_p": 0, "top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_REFUSED_SEARCHES = {
    "constraints": None,
    "force_words_ids": None,
    "dola_layers": None,
    "num_return_sequences": 1,
    "assistant_ensemble_weight": None,
}
_REFUSED_RULES = {
    "sequence_bias": None,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "watermarking_config": None,
    "token_healing": False,
    "max_time": None,
    "is_assistant": False,
}
STRATEGY = (*_BEAMS, *_SAMPLING, *_REFUSED_SAMPLE, *_REFUSED_SEARCHES, *_OTHER_SEARCHES)
STOPS = ("stop_strings",)
# They say how transformers gets its tokens, or what else it returns.
WITHOUT_EFFECT = (
    *("use_cache", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "transformers_version", "_from_model_config"),
    # A draft's tokens are kept only where the model itself would have chosen them.
    *("use_mtp", "speculation_type", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind"),
    "remove_invalid_values",  # It changes no choice among logits that are numbers.
)


class Target(NamedTuple):
    """What the meaning of a field depends on, besides the other fields."""

    vocabulary_size: int
    max_length: int | None
    has_encoder: bool
    is_whisper: bool  # transformers has a `generate` of its own for it.


def _suppress(tokens: Any, fields: Fields, target: Target, **options: Any) -> Rule | None:
    known = [x for x in tokens if 0 <= x < target.vocabulary_size]  # as in transformers
    if known and options and "forced_bos_token_id" in fields and not target.is_whisper:
        return checkpoint_rules.SuppressAfterForced(known)
    return rules.Suppress(known, **options) if known else None


def _force(tokens: Any, fields: Fields, target: Target, **options: Any) -> Rule:
    tokens = rules.token_set("token", tokens)
    rules.check_below("A forced token", tokens, target.vocabulary_size)
    return rules.Force(set(tokens) - set(fields.get("suppress_tokens", ())), **options)


# Each makes a rule, or None, from its field's value, all the fields and the target.
_RULE_MAKERS: dict[str, Callable[[Any, Fields, Target], Rule | None]] = {
    "repetition_penalty": lambda x, *_: None if x == 1 else rules.RepetitionPenalty(x),
    "no_repeat_ngram_size": lambda x, *_: rules.NoRepeatNgram(x) if x > 0 else None,
    "bad_words_ids": lambda x, *_: checkpoint_rules.SuppressSequences(x) if x else None,
    "min_length": lambda x, *_: rules.MinLength(x, counts_prompt=True) if x > 0 else None,
    "min_new_tokens": lambda x, *_: rules.MinLength(x) if x > 0 else None,
    "suppress_tokens": _suppress,
    "begin_suppress_tokens": partial(_suppress, step_count=1),
    "forced_bos_token_id": partial(_force, step=1, counts_prompt=True),
    "forced_eos_token_id": partial(_force, step=-1),
    "renormalize_logits": lambda x, *_: checkpoint_rules.Renormalize() if x is True else None,
}
RULES = (*_RULE_MAKERS, *_REFUSED_RULES, "cache_implementation")
ALL = (*TOKENS, *LENGTHS, *STRATEGY, *RULES, *STOPS, *WITHOUT_EFFECT)


def as_defaults(fields: Fields, target: Target) -> dict[str, Any]:
    """`generation_defaults` for these fields, beyond the special tokens."""
    fields = {name: x for name, x in fields.items() if x is not None}
    made = list(_rules(fields, target))
    length = _or_unsupported(fields, LENGTHS, lambda: _length(fields, target))
    if isinstance(length, Unsupported):
        made, length = [*made, length], {}
    stops = Unsupported(_among(fields, STOPS)) if fields.get("stop_strings") else None
    found = {"strategy": _strategy(fields, target), "rules": made, "stop_sequences": stops}
    return length | {name: x for name, x in found.items() if x}


def _among(fields: Fields, names: Iterable[str]) -> Fields:
    return {name: fields[name] for name in names if name in fields}


def _active(fields: Fields, neutral_values: Fields) -> Fields:
    return {x: fields[x] for x, y in neutral_values.items() if fields.get(x) not in (None, y)}


def _or_unsupported(fields: Fields, names: tuple[str, ...], make: Callable[[], Any]) -> Any:
    """A value that makes no sense is refused when it would be used, as most are in transformers."""
    try:
        return make()
    except (ValueError, TypeError):
        return Unsupported(_among(fields, names))


def _length(fields: Fields, target: Target) -> dict[str, int]:
    name = next((name for name in LENGTHS if name in fields), None)
    if name is None:
        return {}
    count = checks.count(name, fields[name])
    if target.is_whisper and count < (target.max_length or 0):
        return {"max_new_tokens": count}  # Whisper's max_length leaves out the prompt.
    return {name: count}


def _strategy(fields: Fields, target: Target) -> Strategy | Unsupported | None:
    samples = bool(fields.get("do_sample")) and not target.is_whisper  # Whisper's ignores it.
    refused = _active(fields, _REFUSED_SEARCHES)
    names: tuple[str, ...]
    if fields.get("num_beams", 1) != 1:
        refused |= _active(fields, {"num_beam_groups": 1})
        refused |= _among(fields, ("do_sample", "num_beams")) if samples else {}
        names, make = _BEAMS, _beam
    elif samples:
        refused |= _active(fields, _REFUSED_SAMPLE)
        names, make = _SAMPLING, _sample
    else:
        is_contrastive = fields.get("top_k") not in (0, 1)
        refused |= _active(fields, {"penalty_alpha": 0}) if is_contrastive else {}
        return Unsupported(refused) if refused else None
    return Unsupported(refused) if refused else _or_unsupported(fields, names, lambda: make(fields))


def _beam(fields: Fields) -> Strategy:
    penalty, stopping = fields.get("length_penalty", 1.0), fields.get("early_stopping", False)
    return Beam(fields["num_beams"], penalty, finished="set_aside", early_stopping=stopping)


def _sample(fields: Fields) -> Strategy:
    top_k, top_p = fields.get("top_k", 50) or None, fields.get("top_p", 1.0)
    if top_p == 0:  # One token is always kept.
        top_k, top_p = 1, 1.0
    return Sample(fields.get("temperature", 1.0), top_k, top_p if top_p < 1 else None)


def _rules(fields: Fields, target: Target) -> Iterator[Rule | Unsupported]:
    for name, value in _among(fields, _RULE_MAKERS).items():
        if name == "min_length" and "min_new_tokens" in fields:
            continue
        make = partial(_RULE_MAKERS[name], value, fields, target)
        if rule := _or_unsupported(fields, (name,), make):
            yield rule
    refused = _active(fields, _REFUSED_RULES)
    if fields.get("cache_implementation") == "quantized":
        refused["cache_implementation"] = "quantized"
    if refused:
        yield Unsupported(refused)
