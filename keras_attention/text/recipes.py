"""The steps that transformers takes for a checkpoint, in the terms of `tokenizer.json`.

Each of its tokenizer classes fixes its own steps, whatever that file says. Only the generic class
follows the file.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from keras_attention.files.hub import Folder
from keras_attention.support import checks
from keras_attention.text import choice
from keras_attention.text.files import ROLES, AddedToken, TokenizerFiles, Vocabulary, steps
from keras_attention.text.sentence_files import SentenceFiles
from keras_attention.text.whisper_languages import CODES

Step: TypeAlias = dict[str, Any]
Stages: TypeAlias = tuple[list[Step], list[Step], list[Step]]  # normalizers, splitters, decoders
Template: TypeAlias = list[tuple[int | str, int]]
"""The parts of a row, each with its token type. A part is a token, or "A" or "B" for a text."""

SPACE = "▁"  # SentencePiece's sign for a space
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass
class Recipe:
    class_name: str  # as `choice` spells it
    vocabulary: Vocabulary
    normalizers: list[Step]
    splitters: list[Step]
    decoders: list[Step]
    single: Template
    pair: Template
    added: dict[int, AddedToken]
    unknown_token: int  # -1 for a byte-level BPE, which needs none
    roles: dict[str, int]  # The named tokens, by those of `ROLES` that it has.
    settings: dict[str, Any]  # of `tokenizer_config.json`, as sentence-transformers changes them
    model_options: dict[str, Any]  # of the model in `tokenizer.json`
    has_types: bool
    trimming: Step | None  # The step that leaves spaces out of the offsets, if there is one.
    files: TokenizerFiles
    prompt: str = ""  # It goes before each text, or before the first of a pair.

    @property
    def pad_token(self) -> int | None:
        return self.roles.get("pad")

    @property
    def is_byte_level(self) -> bool:
        return _has_bytes(self.splitters)

    @cached_property
    def pieces(self) -> dict[int, str]:
        found = {token: piece for piece, token in self.vocabulary.ids.items()}
        return found | {token: x.content for token, x in self.added.items()}


def _has_bytes(splitters: list[Step]) -> bool:
    return any(step["type"] == "ByteLevel" for step in splitters)


@dataclass(frozen=True)
class _Class:
    kind: str | None  # of its vocabulary; None for any
    steps: Callable[[TokenizerFiles], Stages]
    names: str = ""  # The default token of each role, as "role=token".
    templates: tuple[str, str] | None = None  # of roles and texts, each with a ":1" for type 1
    strips_names: bool = True  # Whether a named token may take the spaces beside it.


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


def _xlm_r_steps(files: TokenizerFiles) -> Stages:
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


def _deberta_steps(files: TokenizerFiles) -> Stages:
    checks.choice(
        "The tokenizer's split_by_punct", files.settings.get("split_by_punct"), None, False
    )
    strip: Step = {"type": "Strip", "strip_left": False, "strip_right": True}
    has_rules = bool(files.vocabulary.charsmap)
    runs = {"Regex": " {2,}" if has_rules else r"\s{2,}|[\n\r\t]"}
    join: Step = {"type": "Replace", "pattern": runs, "content": " "}
    normalizers = (
        [{"type": "Precompiled"}, strip, join] if has_rules else [join, {"type": "NFC"}, strip]
    )
    lower: list[Step] = [{"type": "Lowercase"}] if files.settings.get("do_lower_case") else []
    scheme = "always" if files.settings.get("add_prefix_space", True) else "first"
    spaces = {"type": "Metaspace", "prepend_scheme": scheme}
    return [*lower, *normalizers], [spaces], [spaces]


def _gpt2_steps(files: TokenizerFiles) -> Stages:
    step = {"type": "ByteLevel", "add_prefix_space": files.settings.get("add_prefix_space")}
    return [], [step], [step]


def _qwen_steps(files: TokenizerFiles) -> Stages:
    words = {
        "type": "Split",
        "pattern": {"Regex": _QWEN_PATTERN},
        "behavior": "Isolated",
        "invert": False,
    }
    _, (step,), decoders = _gpt2_steps(files)
    return [{"type": "NFC"}], [words, step | {"use_regex": False}], decoders


def _listed_steps(files: TokenizerFiles) -> Stages:
    if not files.pipeline:
        raise files.folder.error("has no tokenizer.json, which its tokenizer class needs.")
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
_GPT2 = _Class("BPE", _gpt2_steps, "unk=<|endoftext|> bos=<|endoftext|> eos=<|endoftext|>")
_ROBERTA = _Class("BPE", _gpt2_steps, f"{_ROBERTA_NAMES} unk=<unk>", _ROBERTA_ROWS)
_MPNET = _Class("WordPiece", _bert_steps, f"{_ROBERTA_NAMES} unk=[UNK]", _ROBERTA_ROWS)
_GENERIC = _Class(None, _listed_steps)
_CLASSES = {
    "bert": _BERT,
    "distilbert": _BERT,
    "mpnet": _MPNET,
    "xlmroberta": _Class("Unigram", _xlm_r_steps, f"{_ROBERTA_NAMES} unk=<unk>", _ROBERTA_ROWS),
    "t5": _Class("Unigram", _t5_steps, "eos=</s> unk=<unk> pad=<pad>", ("A eos", "A eos B eos")),
    "llama": _Class("BPE", _llama_steps, "bos=<s> eos=</s> unk=<unk>"),
    "gemma": _Class("BPE", _gemma_steps, "bos=<bos> eos=<eos> unk=<unk> pad=<pad> mask=<mask>"),
    "debertav2": _Class(
        "Unigram", _deberta_steps, f"{_BERT.names} bos=[CLS] eos=[SEP]", _BERT.templates
    ),
    "gpt2": _GPT2,
    "whisper": _GPT2,
    "qwen2": _Class(
        "BPE",
        _qwen_steps,
        "unk=<|endoftext|> eos=<|endoftext|> pad=<|endoftext|>",
        strips_names=False,
    ),
    "roberta": _ROBERTA,
    "bart": _ROBERTA,
    choice.GENERIC: _GENERIC,
}


def recipe_of(folder: Folder) -> Recipe:
    """Of the tokenizer as sentence-transformers runs it, if that wrote the checkpoint."""
    if (sentences := SentenceFiles.of(folder)) is None:
        return _recipe(TokenizerFiles(folder), folder.json("config.json"))
    config = sentences.folder.json("config.json")
    recipe = _recipe(TokenizerFiles(sentences.folder, sentences.part("processor_kwargs")), config)
    recipe.settings["model_max_length"] = sentences.max_length(recipe.settings, config)
    lowercase = {"type": "Lowercase"}
    if sentences.transformer.get("do_lower_case") and lowercase not in recipe.normalizers:
        recipe.normalizers = [lowercase, *recipe.normalizers]
    recipe.prompt = sentences.prompt
    return recipe


def _recipe(files: TokenizerFiles, config: dict[str, Any]) -> Recipe:
    folder, vocabulary = files.folder, files.vocabulary
    name = choice.class_name(files, config, _CLASSES)
    kind, origin = _CLASSES[name], f"The tokenizer model of {folder.name}"
    kinds = ("WordPiece", "Unigram", "BPE") if kind.kind is None else (kind.kind,)
    checks.choice(origin, vocabulary.kind, *kinds)
    if not files.pipeline:
        _complete_sentencepiece(name, vocabulary, files.settings)

    # What the settings and the class leave open, tokenizer.json may say.
    if truncation := files.pipeline.get("truncation"):
        files.settings.setdefault("truncation_side", truncation.get("direction", "Right").lower())
    if (padding := files.pipeline.get("padding")) and "pad=" not in kind.names:
        files.settings.setdefault("pad_token", padding["pad_token"])
    named = _named_tokens(files, kind)
    added = _added_tokens(files, kind, [*named.values()])
    ids = vocabulary.ids | {x.content: token for token, x in added.items()}
    roles = {role: ids[x.content] for role, x in named.items()}
    options = files.pipeline.get("model", {}) if kind is _GENERIC else {}
    unknown: Any = options.get("unk_id", ids.get(options.get("unk_token", ""), roles.get("unk")))
    stages = kind.steps(files)
    if _has_bytes(stages[1]):
        checks.choice(origin, vocabulary.kind, "BPE")
    elif vocabulary.merges and any(
        x["type"] == "ByteLevel" for x in steps(files.pipeline.get("decoder"))
    ):
        raise ValueError(f"{origin} is a byte-level BPE, which its tokenizer class does not read.")
    else:
        checks.count(f"The unknown token of {folder.name}", unknown, minimum=0)
    is_whisper = name == "whisper"
    single, pair = (
        _whisper_templates(files, ids, roles) if is_whisper else _templates(files, kind, roles)
    )
    model_type = config.get("model_type", "bert")
    is_like_bert = choice.BY_MODEL_TYPE.get(model_type) == "bert" and model_type != "distilbert"
    type_count = config.get("type_vocab_size", 2 * is_like_bert)
    inputs = files.settings.get("model_input_names", ["token_type_ids"] if name == "bert" else [])
    return Recipe(
        name,
        vocabulary,
        *stages,
        single=single,
        pair=pair,
        added=added,
        unknown_token=-1 if _has_bytes(stages[1]) else unknown,
        roles=roles,
        settings=files.settings,
        model_options=options,
        has_types=type_count > 1 and "token_type_ids" in inputs and any(x for _, x in pair),
        trimming=_trimming(files, kind),
        files=files,
    )


def _trimming(files: TokenizerFiles, kind: _Class) -> Step | None:
    own = {"trim_offsets": True, "add_prefix_space": False} | files.settings
    listed = [] if kind.templates else steps(files.pipeline.get("post_processor"))
    listed = [own] if kind in (_ROBERTA, _MPNET) else listed
    return next((x for x in listed if x.get("trim_offsets")), None)


def _whisper_templates(
    files: TokenizerFiles, ids: dict[str, int], roles: dict[str, int]
) -> list[Template]:
    settings, end = files.settings, roles["eos"]
    language = (settings.get("language") or "").lower()
    last = None if settings.get("predict_timestamps") else "notimestamps"
    names = filter(
        None, ("startoftranscript", CODES.get(language, language), settings.get("task"), last)
    )
    start: Template = [*((ids[f"<|{name}|>"], 0) for name in names), ("A", 0)]
    return [[*start, (end, 0)], [*start, ("B", 1), (end, 1)]]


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


def _added_tokens(
    files: TokenizerFiles, kind: _Class, named: list[AddedToken]
) -> dict[int, AddedToken]:
    ids, added = files.vocabulary.ids, dict(files.added)
    if kind is _GENERIC:  # It starts from all of tokenizer.json.
        added = {x["id"]: AddedToken.of(x) for x in files.pipeline.get("added_tokens", ())} | added
    for key, entry in files.settings.items():  # A model's own roles, such as image_token.
        if key.endswith("_token") and isinstance(entry, str) and key[:-6] not in ROLES:
            named.append(AddedToken(entry))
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
        own = added.get(token, x) if kind.strips_names else AddedToken(x.content)
        added[token] = dataclasses.replace(own, special=True)
    if words := [x.content for x in added.values() if x.single_word]:
        raise ValueError(f"single_word is not supported, but the token {words[0]!r} has it.")
    return added


def _templates(files: TokenizerFiles, kind: _Class, roles: dict[str, int]) -> list[Template]:
    listed = [x for x in steps(files.pipeline.get("post_processor")) if x["type"] != "ByteLevel"]
    rows = kind.templates
    if rows is None and listed:
        processor, names = listed[-1], {"BertProcessing": _BERT.templates}
        names |= {"RobertaProcessing": _ROBERTA_ROWS, "TemplateProcessing": None}
        if (rows := names[checks.choice("post_processor", processor["type"], *names)]) is None:
            return [_listed_template(processor, row) for row in ("single", "pair")]
        roles = {role: processor[role][1] for role in ("cls", "sep")}
    if rows is None:
        # Beside a tokenizer.json, transformers ignores these two settings.
        settings = {} if files.pipeline else files.settings
        start = ["bos"] if settings.get("add_bos_token") else []
        end = ["eos"] if settings.get("add_eos_token") else []
        first = " ".join([*start, "A", *end])
        rows = first, " ".join([first, *(f"{part}:1" for part in (*start, "B", *end))])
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
