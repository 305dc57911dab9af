"""The `decoder_prompt` that a Whisper checkpoint's settings stand for, and back."""

from typing import Any

from keras_attention.convert.config import Config
from keras_attention.convert.origin import Origin
from keras_attention.decoding.one_of import OneOf
from keras_attention.decoding.unsupported import Unsupported
from keras_attention.text.whisper_languages import CODES

Prompt = list[list[int | OneOf]] | Unsupported | None

# Timestamps are chosen by rules of their own, and silence is dropped after decoding. The other
# thresholds act only with a list of temperatures, which no checkpoint can state.
_REFUSED = ("return_timestamps", "no_speech_threshold")


def read(values: dict[str, Any], origin: Origin) -> Prompt:
    """The language, the task and `<|notimestamps|>`, each if the checkpoint has it."""
    settings = Config(values, f"{origin.name}/generation_config.json")
    if refused := {key: values[key] for key in _REFUSED if settings.get(key, False) is not False}:
        return Unsupported(refused)
    languages, tasks = settings.get("lang_to_id", {}), settings.get("task_to_id", {})
    language, task = settings.get("language"), settings.get("task")
    tokens: list[Any] = []
    if language is not None:
        name = str(language).lower()
        token = languages.get(name, languages.get(f"<|{CODES.get(name, name)}|>"))
        if token is None:
            return Unsupported({"language": language})
        tokens.append(token)
    elif task is None:
        forced = settings.get("forced_decoder_ids", origin.config.get("forced_decoder_ids"))
        if forced and forced[0][0] == 1:
            if [index for index, _ in forced] != list(range(1, len(forced) + 1)):
                return Unsupported({"forced_decoder_ids": forced})
            tokens = [token for _, token in forced]
    if languages and (not tokens or tokens[0] is None):
        tokens[:1] = [OneOf(languages.values())]
    if task is not None or (language is not None and tasks):
        if (task := task or "transcribe") not in tasks:
            return Unsupported({"task": task})
        tokens.append(tasks[task])
    if tokens[-1:] != [last := settings.get("no_timestamps_token_id")]:
        tokens.append(last)
    row = [token for token in tokens if token is not None]
    return [row] if row else None


def written(settings: dict[str, Any], prompt: Prompt, origin: Origin) -> dict[str, Any]:
    """`settings`, changed so that transformers begins with `prompt`."""
    if repr(read(settings, origin)) == repr(prompt):
        return settings
    changed = {k: x for k, x in settings.items() if k not in ("language", "task", *_REFUSED)}
    if isinstance(prompt, list) and prompt and prompt[0]:
        changed["forced_decoder_ids"] = [
            [index, None if isinstance(token, OneOf) else token]
            for index, token in enumerate(prompt[0], 1)
        ]
        if repr(read(changed, origin)) == repr(prompt):
            return changed
    raise ValueError(
        'generation_defaults["decoder_prompt"] cannot be written. For Whisper it must be one row '
        "that begins with a language, or OneOf all of them, and ends with <|notimestamps|>. "
        f"Received {prompt!r}."
    )
