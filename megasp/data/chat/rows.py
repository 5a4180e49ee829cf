"""Reads the rows of a file of conversations: JSON Lines, a JSON array, CSV or Parquet."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from megasp.data.chat.values import DECODER, parse_json
from megasp.data.hub import hub_advice
from megasp.data.text.corpus import MAX_CHARACTERS, Record, batched
from megasp.data.text.csv_rows import Columns, csv_rows
from megasp.data.text.files import check_library, format_by_suffix, numbered_lines, parquet_rows
from megasp.errors import ConfigError

_NOT_SPACE = re.compile(r"\S")


class RowBatch(NamedTuple):
    """Consecutive rows of one file. A line of JSON is still text, so that the workers parse it."""

    path: Path
    first_row: int  # Counted from 1.
    records: list[Record]


def check_file(path: Path, option: str) -> None:
    """Refuse a `path` of the flag `option` that cannot hold conversations."""
    if path.is_dir():
        raise ConfigError(f"{path} is a folder. Give {option} its files, as in '{path / '*.jsonl'}'.")
    is_prefix = not path.exists() and path.with_name(f"{path.name}.idx").is_file()
    if is_prefix or path.suffix in (".bin", ".idx"):
        raise ConfigError(
            f"{path} is a token file, which has no loss masks. Give {option} the conversations themselves."
        )
    if not path.is_file():
        raise ConfigError(f"{path} is not a file. Check {option}.{hub_advice(str(path))}")
    kind = format_by_suffix(path)
    if kind in (None, "text"):
        raise ConfigError(
            f"--sft cannot tell the format of {path}. Its name must end in .jsonl, .json, .csv, .tsv or .parquet, and "
            "may go on with .gz or .zst."
        )
    check_library(kind, path)


def place(path: Path, line: int, row: int) -> str:
    """Say where a row is, for a message. A row of Parquet or of a JSON array has the `line` 0."""
    return f"{path}, line {line}" if line else f"{path}, row {row}"


def read_rows(path: Path, version: int, columns: Columns, advance: Callable[[int], object]) -> Iterator[RowBatch]:
    """Yield all rows of a file, in order. Of CSV, it reads the `columns`. `advance` is as for `batched`."""
    first_row = 1
    for records in batched(path, partial(_records, path, version, columns), advance):
        yield RowBatch(path, first_row, records)
        first_row += len(records)


def parse_row(content: str | dict[str, Any]) -> Any:
    """Return the value of one of a `RowBatch`'s records."""
    if not isinstance(content, str):
        return content
    try:
        return parse_json(content)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise ConfigError(
            f"The text from {content.strip()[:30]!r} on is not JSON ({reason}). The file must hold one object on each "
            "line, or one array."
        ) from None


def _records(path: Path, version: int, columns: Columns, file: BinaryIO) -> Iterable[Record]:
    kind = format_by_suffix(path)
    if kind == "parquet":
        return _parquet_records(path, file, version)
    if kind == "csv":
        return csv_rows(path, numbered_lines(path, file, MAX_CHARACTERS), columns, MAX_CHARACTERS)
    lines = numbered_lines(path, file)  # An array is often one line, so there is no limit.
    first, line = next((numbered for numbered in lines if numbered[1].strip()), (0, ""))
    lines = chain([(first, line)], lines)
    if line.lstrip().startswith("[") or line.strip() == "{":
        rows = _json_values(path, "\n" * (first - 1) + "".join(text for _, text in lines))
        return ((0, row if isinstance(row, dict) else json.dumps(row)) for row in rows)
    # Lines that were cut out of an array keep their commas.
    return ((number, text.rstrip().removesuffix(",")) for number, text in lines if text.strip())


def _json_values(path: Path, text: str) -> Iterator[Any]:
    """Yield the items of a JSON array. `jq` and `cat` give several arrays or indented objects in a row."""
    end = 0
    while start := _NOT_SPACE.search(text, end):
        try:
            value, end = DECODER.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path} is not valid JSON ({error}). Repair it.") from None
        yield from value if isinstance(value, list) else [value]


def _parquet_records(path: Path, file: BinaryIO, version: int) -> Iterator[Record]:
    """Yield each row of a Parquet file as JSON would give it. An empty cell stays None."""
    import pyarrow.parquet

    types: dict[str, Any] = {}
    for number, row in enumerate(parquet_rows(path, file, None), start=1):
        if number == 1 and version > 1:  # Only now, since reading a row reports a damaged file.
            types = {field.name: field.type for field in pyarrow.parquet.read_schema(path)}
        try:
            yield 0, {key: from_arrow(value, types.get(key)) for key, value in row.items()}
        except (ValueError, RecursionError) as error:
            raise ConfigError(
                f"{path}, row {number} has a value of the type JSON that is not JSON ({error})."
            ) from None


def from_arrow(value: Any, kind: Any) -> Any:
    """Convert `value`, whose Arrow type is `kind`. With None for that, only nulls are dropped."""
    if isinstance(value, str):
        return parse_json(value) if getattr(kind, "extension_name", None) == "arrow.json" else value
    if isinstance(value, dict):
        # A struct has the keys of all others in its column, such as the arguments of other tools.
        items = ((key, item) for key, item in value.items() if item is not None)
        return {key: from_arrow(item, kind.field(key).type if hasattr(kind, "names") else None) for key, item in items}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # A map comes as a list of pairs.
        return {key: from_arrow(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [from_arrow(item, getattr(kind, "value_type", None)) for item in value]
    if isinstance(value, float) and getattr(kind, "bit_width", None) == 32:
        return float(str(np.float32(value)))  # It is 0.1, and not 0.10000000149.
    return value
