"""Markdown tables, printed a row at a time."""

from collections.abc import Iterable


def row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells: str) -> None:
    print()
    row(cells)
    row("---" for _ in cells)
