"""Figures as the cells of a Markdown table."""

from collections.abc import Iterable, Sequence
from typing import Any

Results = dict[str, Any]


def text_of(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:,.0f}" if cell >= 100 else f"{cell:.1f}"
    return "" if cell is None else str(cell)


def table_of(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(map(text_of, line)) + " |" for line in lines)


def ratio_of(ratio: float) -> str:
    return f"{ratio:.2f}×"
