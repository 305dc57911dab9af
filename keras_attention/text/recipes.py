"""The steps that transformers takes for a checkpoint, in the terms of `tokenizer.json`.

Each of its tokenizer classes fixes its own steps, whatever that file says. Only the generic class
follows the file.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from keras_attention.support import checks
from keras_attention.support.hub import Folder
from keras_attention.text.files import (
    ROLES,
    AddedToken,
    TokenizerFiles,
    Vocabulary,
    byte_level_error,
    steps,
)

Step: TypeAlias = dict[str, Any]
Stages: TypeAlias = tuple[list[Step], list[Step], list[Step]]  # normalizers, splitters, decoders
Template: TypeAlias = list[tuple[int | str, int]]
"""The parts of a row, each with its token type. A part is a token, or "A" or "B" for a text."""

SPACE = "▁"  # SentencePiece's sign for a space


@dataclass
class Recipe:
    vocabulary: Vocabulary
    normalizers: list[Step]
    splitters: list[Step]
    decoders: list[Step]
    single: Template
    pair: Template
    added: dict[int, AddedToken]
    unknown_token: int
    pad_token: int | None
    settings: dict[str, Any]  # of `tokenizer_config.json`
    model_options: dict[str, Any]  # of the model in `tokenizer.json`
    has_types: bool


@dataclass(frozen=True)
class _Class:
    kind: str | None  # of its vocabulary; None for any
    steps: Callable[[TokenizerFiles], Stages]
    names: str = ""  # The default token of each role, as "role=token".
    templates: tuple[str, str] | None = None  # of roles and texts, each with a ":1" for type 1


def _bert_steps(files: TokenizerFiles) -> Stages:
    normalizer = {
        "type": "BertNormalizer",
        "lowercase": files.settings.get("do_lower_case", True),
        "strip_accents": files.settings.get("strip_accents"),
        "handle_chinese_chars": files.settings.get("tokenize_chinese_chars", True),
    }
    return [normalizer], [{"type": "BertPreTokenizer"}], [{"type": "WordPiece"}]


def _t5_steps(files: TokenizerFiles, scheme: str = "always") -> Stages:
    spaces = {"type": "Metaspace", "prepend_scheme": scheme}
    normalizers = [{"type": "Precompiled"}] if files.vocabulary.charsmap else []
    return normalizers, [{"type": "WhitespaceSplit"}, spaces], [spaces]


def _xlm_roberta_steps(files: TokenizerFiles) -> Stages:
    return _t5_steps(files, "always" if files.settings.get("add_prefix_space", True) else "never")


_BYTES: list[Step] = [
    {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
    {"type": "ByteFallback"},
]


def _llama_steps(files: TokenizerFiles) -> Stages:
    has_prefix = files.settings.get("add_prefix_space") is not False
    scheme = "never" if not has_prefix else "always" if files.settings.get("legacy") else "first"
    strip = {"type": "Strip", "content": " ", "start": int(has_prefix), "stop": 0}
    return [], [{"type": "Metaspace", "prepend_scheme": scheme, "split": False}], [*_BYTES, strip]


def _gemma_steps(files: TokenizerFiles) -> Stages:
    return [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}], [], _BYTES


def _listed_steps(files: TokenizerFiles) -> Stages:
    if not files.pipeline:
        raise files.folder.lacking("has no tokenizer.json, which its tokenizer_class needs.")
    stage = files.pipeline.get
    return steps(stage("normalizer")), steps(stage("pre_tokenizer")), steps(stage("decoder"))


_ROBERTA_NAMES = "bos=<s> eos=</s> sep=</s> cls=<s> pad=<pad> mask=<mask>"
_ROBERTA_ROWS = "cls A sep", "cls A sep sep B sep"
_BERT = _Class(
    "WordPiece",
    _bert_steps,
    "unk=[UNK] sep=[SEP] pad=[PAD] cls=[CLS] mask=[MASK]",
    ("cls A sep", "cls A sep B:1 sep:1"),
)
_GENERIC = _Class(None, _listed_steps)
# By the name of the class, in lower case and without "Tokenizer", which is also the model's type.
_CLASSES = {
    "bert": _BERT,
    "distilbert": _BERT,
    "mpnet": _Class("WordPiece", _bert_steps, f"{_ROBERTA_NAMES} unk=[UNK]", _ROBERTA_ROWS),
    "xlmroberta": _Class(
        "Unigram", _xlm_roberta_steps, f"{_ROBERTA_NAMES} unk=<unk>", _ROBERTA_ROWS
    ),
    "t5": _Class("Unigram", _t5_steps, "eos=</s> unk=<unk> pad=<pad>", ("A eos", "A eos B eos")),
    "llama": _Class("BPE", _llama_steps, "bos=<s> eos=</s> unk=<unk>"),
    "gemma": _Class("BPE", _gemma_steps, "bos=<bos> eos=<eos> unk=<unk> pad=<pad> mask=<mask>"),
    "pretrained": _GENERIC,
    "tokenizersbackend": _GENERIC,
}
_BY_MODEL_TYPE = {"xlm-roberta": "xlmroberta", "mistral": "llama", "gemma3_text": "gemma"}


def recipe_of(folder: Folder) -> Recipe:
    files, config = TokenizerFiles(folder), folder.json("config.json")
    vocabulary = files.vocabulary
    stages = [files.pipeline.get(stage) for stage in ("pre_tokenizer", "decoder")]
    if any(step["type"] == "ByteLevel" for stage in stages for step in steps(stage)):
        raise byte_level_error(folder.name)
    name = _class_name(files, config.get("model_type"))
    kind, origin = _CLASSES[name], f"The tokenizer model of {folder.name}"
    kinds = ("WordPiece", "Unigram", "BPE") if kind.kind is None else (kind.kind,)
    checks.choice(origin, vocabulary.kind, *kinds)
    if not files.pipeline:
        _complete_sentencepiece(name, vocabulary, files.settings)

    named = _named_tokens(files, kind)
    added = _added_tokens(files, [*named.values()])
    ids = vocabulary.ids | {x.content: token for token, x in added.items()}
    roles = {role: ids[x.content] for role, x in named.items()}
    options = files.pipeline.get("model", {}) if kind is _GENERIC else {}
    unknown = options.get("unk_id", ids.get(options.get("unk_token", ""), roles.get("unk")))
    single, pair = _templates(files, kind, roles)
    type_count = config.get("type_vocab_size", 2 * (config.get("model_type", "bert") == "bert"))
    return Recipe(
        vocabulary,
        *kind.steps(files),
        single=single,
        pair=pair,
        added=added,
        unknown_token=checks.count(f"The unknown token of {folder.name}", unknown, minimum=0),
        pad_token=roles.get("pad"),
        settings=files.settings,
        model_options=options,
        has_types=type_count > 1 and any(token_type for _, token_type in pair),
    )


def _class_name(files: TokenizerFiles, model_type: str | None) -> str:
    if files.settings.get("auto_map"):
        raise ValueError(f"auto_map in the tokenizer of {files.folder.name} names code to run.")
    stated = files.settings.get("tokenizer_class")
    if stated is None:
        name = _BY_MODEL_TYPE.get(model_type or "", model_type)
        return name if name in _CLASSES else "pretrained"
    name = stated.removesuffix("Fast").removesuffix("Tokenizer").lower()
    if name not in _CLASSES:
        raise ValueError(
            f"tokenizer_class={stated!r} in {files.folder.name} is not supported. Tokenize with "
            "the `transformers` package, whose dict the models take."
        )
    return name


def _complete_sentencepiece(name: str, vocabulary: Vocabulary, settings: dict[str, Any]) -> None:
    """These two models number their tokens otherwise than their SentencePiece files do."""
    pieces = list(vocabulary.ids)
    if name == "xlmroberta":
        pieces = ["<s>", "<pad>", "</s>", "<unk>", *pieces[3:], "<mask>"]
    if name == "t5":
        pieces += [f"<extra_id_{x}>" for x in reversed(range(settings.get("extra_ids", 100)))]
    vocabulary.ids = {piece: token for token, piece in enumerate(pieces)}


def _named_tokens(files: TokenizerFiles, kind: _Class) -> dict[str, AddedToken]:
    defaults = dict(entry.split("=") for entry in kind.names.split())
    named: dict[str, AddedToken | None] = {role: AddedToken(x) for role, x in defaults.items()}
    named |= {role: files.named(role) for role in ROLES if f"{role}_token" in files.settings}
    return {role: x for role, x in named.items() if x is not None}


def _added_tokens(files: TokenizerFiles, named: list[AddedToken]) -> dict[int, AddedToken]:
    ids, added = files.vocabulary.ids, dict(files.added)
    for key in ("additional_special_tokens", "extra_special_tokens"):
        entries = files.settings.get(key) or []
        named += map(AddedToken.of, entries.values() if isinstance(entries, dict) else entries)
    named += [AddedToken(piece) for piece in ids if piece.startswith("<extra_id_")]
    listed = {x.content: token for token, x in added.items()}
    for x in named:
        if x.content not in listed:
            known = ids.get(x.content)
            listed[x.content] = max([*ids.values(), *added]) + 1 if known is None else known
        token = listed[x.content]
        added[token] = dataclasses.replace(added.get(token, x), special=True)
    if words := [x.content for x in added.values() if x.single_word]:
        raise ValueError(f"single_word is not supported, but the token {words[0]!r} has it.")
    return added


def _templates(files: TokenizerFiles, kind: _Class, roles: dict[str, int]) -> list[Template]:
    rows, listed = kind.templates, steps(files.pipeline.get("post_processor"))
    if rows is None and listed:
        processor, names = listed[-1], {"BertProcessing": _BERT.templates}
        names |= {"RobertaProcessing": _ROBERTA_ROWS, "TemplateProcessing": None}
        if (rows := names[checks.choice("post_processor", processor["type"], *names)]) is None:
            return [_listed_template(processor, row) for row in ("single", "pair")]
        roles = {role: processor[role][1] for role in ("cls", "sep")}
    if rows is None:
        start, end = (role * bool(files.settings.get(f"add_{role}_token")) for role in ROLES[:2])
        rows = f"{start} A {end}", f"{start} A {end} {start} B {end}"
    parts = ([part.partition(":") for part in row.split()] for row in rows)
    known = roles | {"A": "A", "B": "B"}
    return [[(known[name], int(token_type or 0)) for name, _, token_type in row] for row in parts]


def _listed_template(processor: Step, row: str) -> Template:
    template: Template = []
    for part in processor[row]:
        ((kind, entry),) = part.items()
        name = entry["id"]
        parts = [name] if kind == "Sequence" else processor["special_tokens"][name]["ids"]
        template += [(x, entry["type_id"]) for x in parts]
    return template
