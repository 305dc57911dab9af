"""The files of sentence-transformers, and what they say about tokenizing."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from keras_attention.files.hub import Folder, read_json
from keras_attention.support import checks

MODULES, SETTINGS = "modules.json", "config_sentence_transformers.json"
# The first module's config. The first of these files that holds anything is the one that counts.
TRANSFORMER_FILES = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_OLD_KEYS = {
    "model_args": "model_kwargs",
    "tokenizer_args": "processor_kwargs",
    "config_args": "config_kwargs",
}
_TEXT_KEYS = ("do_lower_case", "max_seq_length", "modality_config")
_OUTPUT_KEYS = ("module_output_name", "transformer_task")
# These change nothing that `encode` gives.
_IDLE_KEYS = ("backend", "document_length", "query_expansion", "query_length", "unpad_inputs")
_TRANSFORMER_KEYS = (*_OLD_KEYS.values(), *_TEXT_KEYS, *_OUTPUT_KEYS, *_IDLE_KEYS)
_NORMALIZING = ("do_lower_case", "strip_accents", "tokenize_chinese_chars")
_IDLE_ARGUMENTS = ("padding_side", "trust_remote_code", "use_fast")  # They change no token.
_TOKENIZER_ARGUMENTS = ("model_max_length", "truncation_side", *_NORMALIZING, *_IDLE_ARGUMENTS)


@dataclass(frozen=True)
class Module:
    kind: str  # The name of a class of sentence-transformers, or the full name of any other.
    folder: Folder


@dataclass(frozen=True)
class SentenceFiles:
    name: str
    modules: list[Module]
    settings: dict[str, Any]  # of `SETTINGS`
    transformer: dict[str, Any]  # of one of `TRANSFORMER_FILES`, under today's keys
    transformer_origin: str

    @classmethod
    def of(cls, folder: Folder) -> "SentenceFiles | None":
        """None without `modules.json`, since sentence-transformers then reads no other file."""
        if (path := folder.find(MODULES)) is None:
            return None
        modules = [_module(folder, entry) for entry in read_json(path, list)]
        kinds = [module.kind for module in modules]
        checks.choice(f"The first module in {folder.name}/{MODULES}", kinds[:1], ["Transformer"])
        home = modules[0].folder
        file = next(filter(home.json, TRANSFORMER_FILES), TRANSFORMER_FILES[0])
        given = home.json(file)
        transformer = {key: x for key, x in given.items() if key not in _OLD_KEYS}
        transformer |= {new: given[old] for old, new in _OLD_KEYS.items() if old in given}
        files = cls(folder.name, modules, folder.json(SETTINGS), transformer, f"{home.name}/{file}")
        files._check_transformer()
        return files

    def _check_transformer(self) -> None:
        origin = self.transformer_origin
        for key, value in self.transformer.items():
            if value and key not in _TRANSFORMER_KEYS:
                raise ValueError(f"{key}={value!r} in {origin} is not supported.")
        # With a "message" modality, each text goes through the tokenizer's chat template.
        if "message" in self.part("modality_config"):
            raise ValueError(f"The 'message' of modality_config in {origin} is not supported.")
        self.allow_only("processor_kwargs", _TOKENIZER_ARGUMENTS)

    def part(self, key: str) -> dict[str, Any]:
        """An object in the first module's config."""
        if not isinstance(values := self.transformer.get(key) or {}, dict):
            raise ValueError(
                f"{key} in {self.transformer_origin} must be an object. Received {values!r}."
            )
        return values

    def allow_only(self, key: str, known: Collection[str]) -> None:
        """Refuse any other key in that `part`."""
        if others := [name for name in self.part(key) if name not in known]:
            raise ValueError(f"{others[0]} of {key} in {self.transformer_origin} is not supported.")

    @property
    def folder(self) -> Folder:
        """The one with the model and its tokenizer."""
        return self.modules[0].folder

    @property
    def prompt(self) -> str:
        """What goes before every text by default."""
        if (name := self.settings.get("default_prompt_name")) is None:
            return ""
        origin = f"{self.name}/{SETTINGS}"
        prompts = {"query": "", "document": ""} | (self.settings.get("prompts") or {})
        prompt = prompts[checks.choice(f"default_prompt_name in {origin}", name, *prompts)] or ""
        if not isinstance(prompt, str):
            raise ValueError(f"prompts in {origin} must hold strings. Received {prompt!r}.")
        return prompt

    def max_length(self, settings: dict[str, Any], config: dict[str, Any]) -> int | None:
        """Where a text is cut, given the tokenizer's `settings` and the model's `config`."""
        stated = self.transformer.get("max_seq_length")
        stated = self.part("processor_kwargs").get("model_max_length", stated)
        if stated is not None:
            return checks.count(f"max_seq_length in {self.transformer_origin}", stated)
        own = settings.get("model_max_length", settings.get("max_len"))
        limits = own, config.get("max_position_embeddings")
        # No limit is written as -1, or as a huge number.
        return min((int(x) for x in limits if x and 0 < x < 2**31), default=None)


def _module(folder: Folder, entry: Any) -> Module:
    path = entry.get("path") if isinstance(entry, dict) else None
    if not isinstance(path, str) or {"/", ".."} & {*PurePosixPath(path.replace("\\", "/")).parts}:
        raise ValueError(
            f"Each module in {folder.name}/{MODULES} must have a path within that folder. "
            f"Received {entry!r}."
        )
    kind = str(entry.get("type"))
    is_builtin = kind.startswith("sentence_transformers.")
    below = folder.below("/".join(PurePosixPath(path).parts))
    return Module(kind.rpartition(".")[2] if is_builtin else kind, below)
