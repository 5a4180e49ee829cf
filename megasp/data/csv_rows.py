"""Rows of a CSV or TSV file, whose first row names the columns."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, dropwhile
from pathlib import Path

from megasp.config.base import did_you_mean
from megasp.errors import ConfigError

_DELIMITERS = ",;\t|"
_QUOTING_ADVICE = (
    'A cell that holds the delimiter, a quote or a line end must be in quotes, with its own quotes doubled ("").'
)


def csv_rows(
    path: Path, lines: Iterable[tuple[int, str]], columns: Sequence[str], delimiter: str, cell_limit: int
) -> Iterator[tuple[int, dict[str, str]]]:
    """For each row, the number of its first line and its cells of `columns`.

    `lines` are numbered. `delimiter` is used unless the header shows another. `cell_limit` is in characters.
    """
    lines = dropwhile(lambda line: not line[1].strip(f"{_DELIMITERS} \n"), lines)
    first, line = next(lines, (0, ""))
    if stated := re.fullmatch(r"sep=(.)\n", line):  # Excel's line that names the delimiter.
        candidates = stated[1]
        first, line = next(lines, (0, ""))
    else:
        candidates = delimiter + _DELIMITERS
    if not line:
        return
    csv.field_size_limit(cell_limit)
    delimiter, header = _read_header(f"{path}, line {first}", line, columns, candidates)
    positions = {column: header.index(column) for column in columns}
    # A space after each delimiter of the header is part of the delimiter. Otherwise spaces belong to the text.
    spaced = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
    texts = chain([line], (text for _, text in lines))
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    number = first
    try:
        header_row = next(reader)
        number = first + reader.line_num
        for row in reader:
            repeats_header = row == header_row and len(row) > 1  # As in files joined by `cat`.
            if any(cell.strip() for cell in row) and not repeats_header:
                # Empty cells at the end of a row may come and go, but a column that is wanted must be there.
                if any(row[len(header) :]) or len(row) <= max(positions.values()):
                    raise ConfigError(
                        f"{path}, line {number} has {len(row)} cells, but the header has {len(header)}. "
                        f"{_QUOTING_ADVICE}"
                    )
                yield number, {column: row[position] for column, position in positions.items()}
            number = first + reader.line_num
    except csv.Error as error:
        raise ConfigError(f"{path}: the row from line {number} is not valid CSV ({error}). {_QUOTING_ADVICE}") from None


def _read_header(place: str, line: str, columns: Sequence[str], delimiters: str) -> tuple[str, list[str]]:
    """The first delimiter that yields all of `columns`, and the names up to the last column that has one."""
    headers = {}
    for delimiter in delimiters:
        names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
        # A spreadsheet's `Text` serves for `text`, unless there is that too.
        spellings = {column.casefold(): column for column in columns if column not in names}
        names = [name if name in columns else spellings.get(name.casefold(), name) for name in names]
        while names and not names[-1]:
            names.pop()
        if twice := [column for column in columns if names.count(column) > 1]:
            raise ConfigError(f"{place} names the column {twice[0]!r} twice. Rename one.")
        if set(columns) <= set(names):
            return delimiter, names
        headers[delimiter] = names
    names = max(headers.values(), key=len)
    missing = next(column for column in columns if column not in names)
    raise ConfigError(
        f"{place} has no column {missing!r}, only {names!r:.200}.{did_you_mean(missing, names)} The first row must "
        "name the columns, and --json-keys chooses among them."
    )
