"""The bytes that the kernels of an optimized HLO module read from memory and write to it.

A branch counts as its most costly side, and a loop whose length is not known as one turn.
"""

import math
import re
from typing import NamedTuple

KERNELS = ("fusion", "custom-call", "copy", "sort")
_NAME = re.compile(r"%([\w.\-]+)")


class Instruction(NamedTuple):
    name: str
    size: int  # of its result, in bytes
    opcode: str
    operands: list[str]
    text: str  # between its parentheses
    attributes: str

    @classmethod
    def of(cls, line: str) -> "Instruction":
        left, _, right = line.partition(" = ")
        shape, opcode, rest = re.split(r" ([a-z][a-z\-]*)\(", right, maxsplit=1)
        text, _, attributes = rest.partition(")")
        size = sum(
            max(int(bits or 8) // 8, 1) * math.prod(map(int, re.findall(r"\d+", axes)))
            for bits, axes in re.findall(r"\b[a-z]+(\d*)\[(.*?)\]", shape)
        )
        return cls(_NAME.findall(left)[0], size, opcode, _NAME.findall(text), text, attributes)


class Module:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, dict[str, Instruction]] = {}
        for entry, name, body in re.findall(r"^(ENTRY )?%(\S+) .*\{\n((?:  .*\n)+)", text, re.M):
            instructions = map(Instruction.of, body.splitlines())
            self.computations[entry or name] = {x.name: x for x in instructions}

    def bytes_moved(self, computation: str = "ENTRY ") -> int:
        body = self.computations[computation]
        return sum(self.moved_by(x, body) for x in body.values())

    def moved_by(self, x: Instruction, body: dict[str, Instruction]) -> int:
        called = [name for name in _NAME.findall(x.attributes) if name in self.computations]
        if x.opcode == "conditional":
            return max(map(self.bytes_moved, called))
        if x.opcode in ("while", "call"):
            turns = re.findall(r'"known_trip_count":\{"n":"(\d+)"', x.attributes) or [1]
            return int(turns[0]) * sum(map(self.bytes_moved, called))
        if x.opcode not in KERNELS:
            return 0
        read = [body[name].size for name in x.operands]
        for inner in self.computations[called[0]].values() if x.opcode == "fusion" else ():
            if inner.opcode == "parameter":
                read[int(inner.text)] = _read_of(inner, self.computations[called[0]])
        return x.size + sum(read)


def _read_of(x: Instruction, fusion: dict[str, Instruction]) -> int:
    """How much of `x` a fusion reads: all, unless it only takes slices."""

    def read_by(user: Instruction) -> int:
        if user.opcode == "bitcast":
            return _read_of(user, fusion)
        return user.size if "slice" in user.opcode else x.size

    users = [user for user in fusion.values() if x.name in user.operands]
    return min(x.size, sum(map(read_by, users))) if users else x.size
