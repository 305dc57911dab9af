"""Write docs/api.md from the docstrings: `python -m tools.api_reference`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

import keras_attention as ka
from keras_attention.support.public_paths import DEFINING_MODULES
from tests.compatibility.public import public_members, public_objects, signature

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
TOPICS = {  # By the module or folder that defines a name, in the order of the page.
    "layers": "Layers",
    "drop_in": "Keras's signatures",
    "models": "Models",
    "training": "Models",
    "text": "Text",
    "core.attend": "The core",
    "core.masks": "Masks",
    "core.scores": "Scores",
    "support.target_device": "Devices",
    "positions": "Positions",
    "decoding": "Decoding",
    "generation": "Decoding",
    "convert": "Conversion",
    "serving": "Serving",
    "inspection": "Inspection",
}
INTRODUCTION = """\
# API reference

Made from the docstrings by `python -m tools.api_reference`. The examples assume `import keras`,
`import numpy as np` and `import keras_attention as ka`. In shapes, B is the batch, F the source
(query) length, T the target (key) length, N the number of heads and H their size. A layer's
`**kwargs` include Keras's `name`, `dtype` and `trainable`."""


def fenced(code: str, language: str) -> str:
    return f"```{language}\n{code}\n```"


def call_form(name: str, function: Any) -> str:
    """The signature, with lines broken only between parameters."""
    text = re.sub(r"(?<!,) ", "\0", f"{name}{signature(function)}")
    lines = textwrap.fill(text, 100, subsequent_indent="    ", break_on_hyphens=False)
    return fenced(lines.replace("\0", " "), "py")


def markdown(docstring: str) -> Iterator[str]:
    """The paragraphs of a Google-style docstring."""
    for part in re.split(r"\n\n(?=\S)", inspect.cleandoc(docstring)):
        section = re.fullmatch(r"([A-Z][a-z ]+):\n(    .*)", part, re.DOTALL)
        if section is None:
            yield part
            continue
        title, body = section[1], textwrap.dedent(section[2])
        if ">>>" in body:
            yield fenced(body, "pycon")
        elif re.match(r"[\w*(), ]+: ", body) and title != "Returns":
            yield f"**{title}**"
            for_each = (entry.split(":", 1) for entry in re.split(r"\n(?=\S)", body))
            yield "\n".join(f"- `{names}`: {' '.join(text.split())}" for names, text in for_each)
        else:
            yield f"**{title}** {body}"


def link(name: str) -> str:
    return f"[`{name}`](#{name.replace('.', '').lower()})"


def documented(value: Any) -> dict[str, Any]:
    """The methods and properties of a class that have docstrings."""
    members = public_members(value).items() if inspect.isclass(value) else ()
    kinds = (FunctionType, property)
    return {key: x for key, x in members if isinstance(x, kinds) and x.__doc__ and key != "call"}


def entry(name: str, value: Any, owners: dict[Any, str]) -> Iterator[str]:
    """One name's section. A member that belongs to another class is a link to that class."""
    yield f"### {name}"
    yield call_form(name, value)
    if inspect.isclass(value) and "call" in public_members(value):
        yield call_form("layer", value.call)
    yield from markdown(value.__doc__)
    shared: dict[str, list[str]] = {}
    for key, member in documented(value).items():
        if owners[member] != name:
            shared.setdefault(owners[member], []).append(f"`{key}`")
            continue
        yield f"#### {value.__name__}.{key}"
        if not isinstance(member, property):
            yield call_form(key, member)
        yield from markdown(member.__doc__)
    for owner, keys in shared.items():
        yield f"Also {', '.join(keys)}, as in {link(owner)}."


def page() -> str:
    names: dict[Any, str] = {ka.MultiHeadAttention: "ka.MultiHeadAttention"}  # It comes first.
    for name, value in public_objects().items():
        names.setdefault(value, name)  # Of two names for one thing, the shorter.
    # A member belongs to the public base class that has it, or else to the first class that does.
    owners: dict[Any, str] = {}
    for value in sorted(names, key=lambda x: sum(b in names for b in getattr(x, "__mro__", [x]))):
        owners = dict.fromkeys(documented(value).values(), names[value]) | owners
    topics: dict[str, list[Any]] = {title: [] for title in TOPICS.values()}
    for value in names:
        module = DEFINING_MODULES.get(value, value.__module__).removeprefix("keras_attention.")
        module = "positions" if value is ka.positions.PositionBias else module
        topics[next(x for name, x in TOPICS.items() if f"{module}.".startswith(f"{name}."))].append(
            value
        )

    rows = (f"| {t} | {', '.join(link(names[x]) for x in xs)} |" for t, xs in topics.items())
    parts = [INTRODUCTION, "\n".join(["| Topic | Names |", "|---|---|", *rows])]
    for title, values in topics.items():
        parts.append(f"## {title}")
        for value in values:
            parts += entry(names[value], value, owners)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
