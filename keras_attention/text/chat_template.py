"""Reducing a checkpoint's Jinja chat template to the fixed texts that stand between messages.

The template is rendered on sample conversations, and only what reproduces them is kept.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import pairwise, product
from typing import Any, Protocol

from keras_attention.support.extras import import_extra

ROLES = "system", "user", "assistant"
START, END = "the start", "the end"
Pair = tuple[str, str]
# Where the template writes today's date, a fixed text has its `strftime` format between these.
_DATE = "\U0010fffe"
DATES = re.compile(f"{_DATE}(.*?){_DATE}", re.DOTALL)

# What Python's `strip` takes off, in a form that both `re` and RE2 read.
_SPACE = "[\t-\r\x1c-\x20\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]"
_TRIM, _THOUGHT = f"\\A{_SPACE}+|{_SPACE}+\\Z", "(?s)\\A.*</think>"
# What a template may do to a message, as the patterns that it removes in turn.
_EDITS = [(), (_TRIM,), (_THOUGHT + "\n*",), (_THOUGHT,), (_THOUGHT, _TRIM)]
_SAMPLES = "\u3000 é <b> & 'c' \\ \"d\" {{ e }}\n\nF.\n ", "<think>\na\n</think>\n\n b \n"
# Each adds an order of roles, if the template takes it. It must take the first two.
_CONVERSATIONS = "u uau su uu au sau uaau uasu usu ssu"


class Render(Protocol):
    def __call__(
        self, roles: tuple[str, ...], contents: list[str], now: datetime | None = None
    ) -> str | None:
        """The template's text, or None if it refuses. Without `now`, dates stay `DATES`."""


@dataclass
class ChatFormat:
    """A conversation is `between[a, b]` for each two neighbours, around the edited messages."""

    between: dict[Pair, str] = field(default_factory=dict)
    removed: dict[str, tuple[str, ...]] = field(default_factory=dict)  # By role, one of `_EDITS`.
    # By role: the template treats a message otherwise if it holds one of these, or is "".
    refused: dict[str, list[str]] = field(default_factory=dict)

    def text(self, roles: tuple[str, ...], contents: list[str]) -> str:
        parts = [self.between[START, roles[0]]]
        for pair, content in zip(pairwise((*roles, END)), contents, strict=True):
            for pattern in self.removed.get(pair[0], ()):
                content = re.sub(pattern, "", content)
            parts += content, self.between[pair]
        return "".join(parts)

    def orders(self, longest: int, roles: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
        """Every order of roles that it takes, the shortest of each kind first."""
        last = roles[-1] if roles else START
        if (last, END) in self.between:
            yield roles
        for role in ROLES if len(roles) < longest else ():
            if (last, role) in self.between:
                yield from self.orders(longest, (*roles, role))


def dated(form: str) -> str:
    return f"{_DATE}{form}{_DATE}"


def format_of(template: str, variables: dict[str, str], origin: str) -> ChatFormat:
    """`variables` are the named tokens, such as `bos_token`."""
    render, literals = _compiled(template, variables, origin)
    found, by_letter = ChatFormat(), {role[0]: role for role in ROLES}
    for number, letters in enumerate(_CONVERSATIONS.split()):
        roles = tuple(by_letter[x] for x in letters)
        parts = re.split(r"@\d+#", render(roles, _marks(roles)) or "")
        pairs = [*pairwise((START, *roles, END))]
        wider = ChatFormat(dict(zip(pairs, parts, strict=False)) | found.between)
        orders = wider.orders(7 if number < 3 else 4)
        if len(parts) == len(pairs) and all(_agrees(wider, render, x, _marks(x)) for x in orders):
            found = wider
        elif number < 2:
            raise _inexpressible(
                origin, "its text around a message depends on more than its neighbours' roles"
            )
    for role in ROLES:
        _find_edits(found, role, render, literals, origin)
    if "strftime_now" in template:
        _check_dates(found, render, origin)
    return found


def _check_dates(found: ChatFormat, render: Render, origin: str) -> None:
    leap_year = (datetime(2028, 1, 1, 13, 45, 56) + timedelta(x) for x in range(366))
    for now, roles in product(leap_year, found.orders(3)):
        parts = DATES.split(found.text(roles, _marks(roles)))
        parts[1::2] = map(now.date().strftime, parts[1::2])
        if render(roles, _marks(roles), now) != "".join(parts):
            raise _inexpressible(origin, "it writes the time of day, or computes with the date")


def _find_edits(
    found: ChatFormat, role: str, render: Render, literals: set[str], origin: str
) -> None:
    def agrees(content: str) -> bool:
        """With `content` in each message of this role."""
        orders = sorted((x for x in found.orders(4) if role in x), key=len)[:12]
        cases = (
            (x, [content if r == role else m for r, m in zip(x, _marks(x), strict=True)])
            for x in orders
        )
        return all(_agrees(found, render, *case) for case in cases)

    for edit in _EDITS:
        found.removed[role] = edit
        if all(map(agrees, _SAMPLES)):
            found.refused[role] = [
                x for x in sorted(literals) if not (agrees(x) and agrees(f"a{x}b" if x else x))
            ]
            return
    raise _inexpressible(origin, f"it rewrites the messages of the role {role!r}")


def _inexpressible(origin: str, reason: str) -> ValueError:
    return ValueError(
        f"The chat_template of {origin} cannot be run as TensorFlow ops, since {reason}. Render it "
        "with transformers' apply_chat_template, whose dict the models take."
    )


def _marks(roles: tuple[str, ...]) -> list[str]:
    return [f"@{number}#" for number in range(len(roles))]


def _agrees(found: ChatFormat, render: Render, roles: tuple[str, ...], contents: list[str]) -> bool:
    return render(roles, contents) == found.text(roles, contents)


def _compiled(template: str, variables: dict[str, str], origin: str) -> tuple[Render, set[str]]:
    """A function that renders the template as transformers does, and the strings in its code."""
    jinja, sandbox = import_extra("jinja2", "text"), import_extra("jinja2.sandbox", "text")
    options = {
        "trim_blocks": True,
        "lstrip_blocks": True,
        "extensions": ["jinja2.ext.loopcontrols"],
    }
    environment = sandbox.ImmutableSandboxedEnvironment(**options)

    def refuse(message: str) -> None:
        raise jinja.TemplateError(message)

    environment.filters["tojson"] = lambda x, **options: json.dumps(
        x, **{"ensure_ascii": False} | options
    )
    environment.globals.update(raise_exception=refuse)
    # transformers' own tag marks what the assistant wrote, and changes no text.
    template = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", template)
    try:
        compiled, tree = environment.from_string(template), environment.parse(template)
    except jinja.TemplateError as error:
        raise _inexpressible(origin, f"it does not compile: {error}") from error

    def render(
        roles: tuple[str, ...], contents: list[str], now: datetime | None = None
    ) -> str | None:
        today = now.strftime if now else dated
        messages: Any = [{"role": x, "content": y} for x, y in zip(roles, contents, strict=True)]
        try:
            given = {"add_generation_prompt": True, "tools": None, "documents": None}
            return compiled.render(messages=messages, strftime_now=today, **given, **variables)
        except (jinja.TemplateError, TypeError, OverflowError):  # It refuses this conversation.
            return None

    constants = (x.value for x in tree.find_all(jinja.nodes.Const))
    return render, {"", *(x for x in constants if isinstance(x, str) and len(x) < 64)}
