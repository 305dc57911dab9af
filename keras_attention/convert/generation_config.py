"""A checkpoint's `generation_config.json`, as a model's defaults and back."""

from typing import Any, NoReturn

import keras

from keras_attention.convert import generation_fields as known
from keras_attention.convert import whisper_prompt
from keras_attention.convert.config import one_or_list, token_list
from keras_attention.convert.generation_fields import Fields, Target, as_defaults
from keras_attention.convert.origin import Origin
from keras_attention.decoding import Beam, Greedy, Sample, checkpoint_rules, rules
from keras_attention.decoding.unsupported import Unsupported
from keras_attention.generation.defaults import checked_defaults

_GROUPS = known.LENGTHS, known.STRATEGY, known.RULES, known.STOPS


def read(model: keras.Model, origin: Origin) -> None:
    """Give `model` the checkpoint's settings of generation, beyond its special tokens."""
    fields, target = _stated(origin), _target(model, origin)
    defaults = as_defaults(fields, target)
    if fields.get("eos_token_id") is None and model.end_token is not None:
        defaults["stop_tokens"] = ()  # transformers does not fall back on the model's config.
    if not model.continues_prompt and _start_of(fields) not in (None, model.start_token):
        model.start_token = _start_of(fields)  # Nor does it for this one.
    if target.is_whisper:
        defaults["decoder_prompt"] = whisper_prompt.read(fields, origin)
    model.generation_defaults = defaults


def written(model: keras.Model, origin: Origin) -> dict[str, Any]:
    """The content of the file for `model` as it is now. What has not changed stays as it came."""
    fields, target = _stated(origin), _target(model, origin)
    defaults = checked_defaults(model.generation_defaults)
    # A model that was saved before it could have any keeps the checkpoint's.
    if defaults or model._was_given_generation_defaults:
        before = _as_fields(as_defaults(fields, target), target)
        now = _as_fields(defaults, target)
        for names in _GROUPS:
            if any(before.get(name) != now.get(name) for name in names):
                fields = {name: x for name, x in fields.items() if name not in names}
                fields |= {name: now[name] for name in names if name in now}
        if target.is_whisper:
            fields = whisper_prompt.written(fields, defaults.get("decoder_prompt"), origin)
    fields = _with_tokens(fields, model, defaults.get("stop_tokens", model.end_token), target)
    return fields or {"do_sample": False}  # Without the file, the config's keys would count.


def _stated(origin: Origin) -> Fields:
    """The file's fields, or without a file those among the keys of `config.json`."""
    source = origin.generation_config or origin.config
    in_config = {name: x for name, x in source.items() if name in known.ALL and x is not None}
    fields = dict(origin.generation_config) or in_config
    is_from_config = not origin.generation_config or source.get("_from_model_config")
    if is_from_config and source.get("force_bos_token_to_be_generated"):  # An early BART's.
        fields.pop("force_bos_token_to_be_generated", None)
        fields["forced_bos_token_id"] = source.get("bos_token_id")
    return fields


def _target(model: keras.Model, origin: Origin) -> Target:
    size = model.input_vocabulary_sizes["tokens" if model.continues_prompt else "decoder_tokens"]
    is_whisper = origin.config.get("model_type") == "whisper"
    return Target(size, model.max_length, not model.continues_prompt, is_whisper)


def _start_of(fields: Fields) -> Any:
    start = fields.get("decoder_start_token_id")
    return fields.get("bos_token_id") if start is None else start


def _with_tokens(fields: Fields, model: keras.Model, stops: Any, target: Target) -> Fields:
    ends = [*map(int, token_list(stops))]
    fields, stated = dict(fields), token_list(fields.get("eos_token_id"))
    if {x for x in stated if 0 <= x < target.vocabulary_size} != set(ends):
        fields["eos_token_id"] = one_or_list(ends)
    if model.pad_token is not None:
        fields["pad_token_id"] = int(model.pad_token)
    elif fields.get("pad_token_id") not in (None, fields.get("bos_token_id"), *ends):
        del fields["pad_token_id"]  # One that also begins or ends a text is no model's pad_token.
    if target.has_encoder and _start_of(fields) != model.start_token:
        fields["decoder_start_token_id"] = int(model.start_token)
    return fields


def _refuse(key: str, value: Any, advice: str = "") -> NoReturn:
    raise ValueError(
        f'generation_config.json has no way to say {value!r}, in generation_defaults["{key}"]. '
        f"{advice or 'Take it out before you write the model'}."
    )


def _as_fields(defaults: dict[str, Any], target: Target) -> Fields:
    fields = {name: defaults[name] for name in known.LENGTHS if name in defaults}
    if target.is_whisper and (total := fields.get("max_length")) and total < target.max_length:
        _refuse("max_length", total, "Whisper's leaves out the prompt: use max_new_tokens")
    if "decoder_prompt" in defaults and not target.is_whisper:  # Whisper has fields for its own.
        _refuse("decoder_prompt", defaults["decoder_prompt"])
    if isinstance(stops := defaults.get("stop_sequences"), Unsupported):
        fields |= stops.settings
    elif stops:
        _refuse("stop_sequences", stops)
    own = _strategy_fields(defaults.get("strategy", Greedy()), target)
    return fields | _rule_fields(defaults.get("rules", []), target) | own


def _strategy_fields(strategy: Any, target: Target) -> Fields:
    if isinstance(strategy, Unsupported):
        return strategy.settings
    if type(strategy) is Greedy:
        return {}
    if type(strategy) is Beam:
        if strategy.beam_size == 1 and strategy.early_stopping != "never":
            return {}
        if strategy.beam_size == 1 or strategy.finished != "set_aside":
            _refuse("strategy", strategy, 'transformers has two or more, with finished="set_aside"')
        names = "length_penalty", "early_stopping"
        return {"num_beams": strategy.beam_size} | {x: getattr(strategy, x) for x in names}
    if type(strategy) is not Sample:
        _refuse("strategy", strategy)
    fields: Fields = {}
    if strategy.repetition_penalty != 1:
        if target.has_encoder:
            advice = "Its repetition_penalty spares the start token: use a RepetitionPenalty rule"
            _refuse("strategy", strategy, advice)
        fields["repetition_penalty"] = float(strategy.repetition_penalty)
    if strategy.temperature == 0:
        return fields
    if target.is_whisper:
        _refuse("strategy", strategy, "transformers does not let that file make Whisper sample")
    if strategy.seed is not None:
        _refuse("strategy", strategy, "Leave out the seed")
    return fields | {
        "do_sample": True,
        "temperature": float(strategy.temperature),
        "top_k": strategy.top_k or 0,
        "top_p": float(strategy.top_p or 1),
    }


def _rule_fields(given: list[Any], target: Target) -> Fields:
    fields: Fields = {}
    for rule in given:
        for name, value in _fields_of_rule(rule, target).items():
            if name in fields and type(rule) is rules.Suppress:
                value = sorted({*fields[name], *value})
            elif fields.get(name, value) != value:
                _refuse("rules", rule, f"An earlier rule already sets {name}")
            fields[name] = value
    for rule in given:
        kind = type(rule)
        if kind is rules.MinLength and rule.counts_prompt and "min_new_tokens" in fields:
            _refuse("rules", rule, "Another MinLength would override it: keep one")
        if kind is rules.Force and set(rule.tokens) & set(fields.get("suppress_tokens", ())):
            _refuse("rules", rule, "transformers cannot force a token that is suppressed")
        is_shifted = "forced_bos_token_id" in fields and not target.is_whisper
        if kind is rules.Suppress and rule.step_count == 1 and is_shifted:
            _refuse("rules", rule, "After a forced first token, it would act a step later")
        if kind is checkpoint_rules.SuppressAfterForced and not is_shifted:
            _refuse("rules", rule)
    return fields


def _fields_of_rule(rule: Any, target: Target) -> Fields:
    kind = type(rule)  # A subclass may do anything.
    if kind is Unsupported:
        return rule.settings
    if kind is rules.RepetitionPenalty:
        return {"repetition_penalty": float(rule.penalty)}
    if kind is rules.NoRepeatNgram:
        return {"no_repeat_ngram_size": rule.size}
    if kind is rules.MinLength:
        return {"min_length" if rule.counts_prompt else "min_new_tokens": rule.count}
    if kind is checkpoint_rules.SuppressSequences:
        return {"bad_words_ids": [list(x) for x in rule.sequences]}
    if kind is rules.Suppress and rule.step_count is None:
        return {"suppress_tokens": list(rule.tokens)}
    is_for_first_step = kind is rules.Suppress and rule.step_count == 1
    if is_for_first_step or kind is checkpoint_rules.SuppressAfterForced:
        return {"begin_suppress_tokens": list(rule.tokens)}
    if kind is checkpoint_rules.Renormalize:
        return {"renormalize_logits": True}
    if kind is rules.Force:
        token = rule.get_config()["token"]
        if rule.step == -1:
            return {"forced_eos_token_id": token}
        follows_start = target.has_encoder and not target.is_whisper
        if rule.step == 1 if rule.counts_prompt else rule.step == 0 and follows_start:
            return {"forced_bos_token_id": token}
    _refuse("rules", rule)
