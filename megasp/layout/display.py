"""Ranges and tables as text."""

from collections.abc import Sequence


def span(values: range) -> str:
    """A range as "2-5" with both ends included, as "2" if it has one value, or as "-" if it is empty."""
    if len(values) > 1:
        return f"{values[0]}-{values[-1]}"
    return str(values[0]) if values else "-"


def table(rows: Sequence[Sequence[str]]) -> str:
    """The rows as lines of left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
