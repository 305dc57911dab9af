"""Markdown tables, printed a row at a time."""

from collections.abc import Iterable


def row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells: str) -> None:
    print()
    row(cells)
    row("---" for _ in cells)


def two_digits(x: float) -> str:
    """As many as hold from one run to the next."""
    rounded = float(f"{x:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:#.2g}"
