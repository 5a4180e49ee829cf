"""Ranges and tables as text."""

from collections.abc import Sequence


def span(values: range) -> str:
    return f"{values[0]}-{values[-1]}" if len(values) > 1 else "".join(map(str, values)) or "-"


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
