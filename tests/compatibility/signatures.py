"""The snapshot of public signatures. `python -m tests.compatibility.signatures` adds to it.

It refuses to record a break. A default may change if one entry of the changelog names the function,
and the parameter with its new default, as in `f` and `size=3`.
"""

import ast
import inspect
import json
import re
import sys
from pathlib import Path

from tests.compatibility.public import public_members, public_objects, signature

SNAPSHOT = Path(__file__).with_name("signatures.json")
CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"


def current():
    """Each public name's signature as text; None for an attribute."""
    found = {}
    for name, value in public_objects().items():
        found[name] = str(signature(value))
        for key, member in public_members(value).items() if inspect.isclass(value) else ():
            found[f"{name}.{key}"] = str(signature(member)) if inspect.isfunction(member) else None
    return found


def _parse(text):
    """The positional names in order, the default of every name, and which of * and ** there are."""
    found = ast.parse(f"def f{text}: pass").body[0].args
    positional = [parameter.arg for parameter in found.args]
    values = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    names = positional + [parameter.arg for parameter in found.kwonlyargs]
    defaults = {name: x and ast.unparse(x) for name, x in zip(names, values, strict=True)}
    rest = {star for star, x in (("*args", found.vararg), ("**kwargs", found.kwarg)) if x}
    return positional, defaults, rest


def _is_announced(function, parameter, default, changelog):
    """Whether one list item, table row or paragraph has both in code font."""
    wanted = f"{parameter}={default}"
    for entry in re.split(r"\n(?=\n|\s*[-|] )", changelog):
        code = re.findall(r"`([^`]+)`", entry.replace('"', "'"))
        if wanted in code and any(f".{x}".endswith(f".{function}") for x in code):
            return True
    return False


def _changes(function, old, new, changelog):
    if old is None or new is None:
        if old != new:
            yield "changed between a method and an attribute"
        return
    (old_order, old_defaults, old_rest), (order, defaults, rest) = _parse(old), _parse(new)
    if order[: len(old_order)] != old_order or ("*args" in old_rest and order != old_order):
        yield f"its positional parameters were {old_order}, and are {order}"
    for name in sorted((old_defaults.keys() - defaults.keys()) | (old_rest - rest)):
        yield f"{name} is gone"
    for name, default in defaults.items():
        if name not in old_defaults and default is None:
            yield f"{name} is new and has no default"
        elif old_defaults.get(name) not in (None, default) and not (
            default and _is_announced(function, name, default, changelog)
        ):
            yield f"the default of {name} was {old_defaults[name]}, and is {default}"


def breaks(old, new, changelog=""):
    """The ways in which a program written against `old` could fail or differ under `new`."""
    gone = [f"{name} is gone" for name in old if name not in new]
    kept = [name for name in old if name in new]
    return gone + [f"{n}: {why}" for n in kept for why in _changes(n, old[n], new[n], changelog)]


def unannounced_breaks():
    changelog = CHANGELOG.read_text(encoding="utf-8")
    return breaks(json.loads(SNAPSHOT.read_text()), current(), changelog)


if __name__ == "__main__":
    if SNAPSHOT.exists() and (broken := unannounced_breaks()):
        sys.exit("\n".join(broken))
    SNAPSHOT.write_text(json.dumps(current(), indent=1, sort_keys=True) + "\n")
