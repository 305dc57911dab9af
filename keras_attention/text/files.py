"""What a checkpoint's tokenizer files say: its settings, its pieces and its added tokens."""

import base64
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from keras_attention.files.hub import Folder, read_json
from keras_attention.support.extras import import_extra

ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_SENTENCEPIECE_FILES = ("spiece.model", "sentencepiece.bpe.model", "tokenizer.model")
_FLAGS = ("special", "normalized", "lstrip", "rstrip", "single_word")


@dataclass(frozen=True)
class AddedToken:
    """A string that becomes one token wherever it stands in a text."""

    content: str
    special: bool = True  # Decoding leaves it out.
    normalized: bool = False  # It is looked for after the text is normalized, not before.
    lstrip: bool = False  # It takes the whitespace before it along.
    rstrip: bool = False
    single_word: bool = False

    @classmethod
    def of(cls, entry: str | dict[str, Any]) -> "AddedToken":
        if isinstance(entry, str):
            return cls(entry)
        return cls(entry["content"], **{flag: entry[flag] for flag in _FLAGS if flag in entry})


@dataclass
class Vocabulary:
    kind: str  # "WordPiece", "Unigram" or "BPE"
    ids: dict[str, int]
    scores: dict[str, float] = field(default_factory=dict)  # Under BPE, the highest merges first.
    charsmap: bytes = b""  # SentencePiece's compiled rules of normalization
    merges: list[tuple[str, str]] = field(default_factory=list)


class TokenizerFiles:
    """Each file is fetched and read when it is first needed."""

    def __init__(self, folder: Folder, overrides: dict[str, Any] | None = None) -> None:
        self.folder, self._overrides = folder, overrides or {}

    @cached_property
    def settings(self) -> dict[str, Any]:
        settings = self.folder.json("tokenizer_config.json")
        if "added_tokens_decoder" not in settings:  # It replaced the second file.
            settings |= self.folder.json("special_tokens_map.json")
        return settings | self._overrides

    @cached_property
    def pipeline(self) -> dict[str, Any]:
        return self.folder.json("tokenizer.json")

    def named(self, role: str) -> AddedToken | None:
        """The token for one of `ROLES`, if the files name one."""
        entry = self.settings.get(f"{role}_token")
        return AddedToken.of(entry) if entry else None

    @cached_property
    def added(self) -> dict[int, AddedToken]:
        """Those whose ids the files list."""
        if listed := self.settings.get("added_tokens_decoder"):
            return {int(token): AddedToken.of(entry) for token, entry in listed.items()}
        plain = self.folder.json("added_tokens.json").items()
        found = {token: AddedToken(text, special=False, normalized=True) for text, token in plain}
        return found | {x["id"]: AddedToken.of(x) for x in self.pipeline.get("added_tokens", ())}

    def id_of(self, role: str) -> int | None:
        """The id of a named token, where it can be known without the `text` extra."""
        if (named := self.named(role)) is None:
            return None
        ids = {x.content: token for token, x in self.added.items()}
        if named.content not in ids and (self.pipeline or self.folder.find("vocab.txt")):
            ids = self.vocabulary.ids
        return ids.get(named.content)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        if self.pipeline:
            return _from_pipeline(self.pipeline)
        if path := self.folder.find("vocab.txt"):
            # Not `splitlines`: a piece may hold any other line separator.
            pieces = path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
            return Vocabulary("WordPiece", {piece: token for token, piece in enumerate(pieces)})
        if path := next(filter(None, map(self.folder.find, _SENTENCEPIECE_FILES)), None):
            return _from_sentencepiece(path)
        if path := self.folder.find("merges.txt"):
            lines = path.read_text(encoding="utf-8-sig").split("\n")
            merges = [_pair(line) for line in lines if line and not line.startswith("#version")]
            return Vocabulary("BPE", read_json(self.folder.require("vocab.json")), merges=merges)
        others = "vocab.txt, merges.txt"
        raise self.folder.error(
            f"has no tokenizer.json, {others}, {' or '.join(_SENTENCEPIECE_FILES)}."
        )

    @cached_property
    def chat_template(self) -> str | None:
        if path := self.folder.find("chat_template.jinja"):
            return path.read_text(encoding="utf-8-sig")
        listed = self.settings.get("chat_template")
        return (
            {x["name"]: x["template"] for x in listed}.get("default")
            if isinstance(listed, list)
            else listed
        )


def _pair(merge: str | list[str]) -> tuple[str, str]:
    first, second = merge.partition(" ")[::2] if isinstance(merge, str) else merge
    return first, second


def steps(node: dict[str, Any] | None) -> list[dict[str, Any]]:
    """One stage of `tokenizer.json` as a flat list."""
    if not node or node.get("type") != "Sequence":
        return [node] if node else []
    children = next(x for x in node.values() if isinstance(x, list))
    return [step for child in children for step in steps(child)]


def _from_pipeline(pipeline: dict[str, Any]) -> Vocabulary:
    model = pipeline["model"]
    encoded = [step.get("precompiled_charsmap") for step in steps(pipeline.get("normalizer"))]
    charsmap = base64.b64decode(next(filter(None, encoded), ""))
    if isinstance(model["vocab"], list):
        ids = {piece: token for token, (piece, _) in enumerate(model["vocab"])}
        return Vocabulary("Unigram", ids, dict(model["vocab"]), charsmap)
    if "merges" not in model:
        return Vocabulary(model.get("type", "WordPiece"), model["vocab"])
    merges = [*map(_pair, model["merges"])]
    scores = {piece: -float(rank) for rank, piece in enumerate(dict.fromkeys(map("".join, merges)))}
    return Vocabulary("BPE", model["vocab"], scores, charsmap, merges)


def _from_sentencepiece(path: Path) -> Vocabulary:
    model = import_extra("sentencepiece.sentencepiece_model_pb2", "text").ModelProto()
    try:
        model.ParseFromString(path.read_bytes())
    except import_extra("google.protobuf.message", "text").DecodeError as error:
        raise ValueError(f"{path} is truncated, or is no SentencePiece model: {error}") from error
    ids = {x.piece: token for token, x in enumerate(model.pieces)}
    charsmap = model.normalizer_spec.precompiled_charsmap
    if model.trainer_spec.model_type == model.trainer_spec.UNIGRAM:
        return Vocabulary("Unigram", ids, {x.piece: x.score for x in model.pieces}, charsmap)
    scores = {x.piece: x.score for x in model.pieces if x.type in (x.NORMAL, x.USER_DEFINED)}
    return Vocabulary("BPE", ids, scores, charsmap)
