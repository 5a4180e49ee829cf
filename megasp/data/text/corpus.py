"""Reads documents from JSON Lines, plain text, CSV and Parquet, in batches for the workers."""

import io
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import dropwhile, groupby
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

from pydantic import Field, field_validator, model_validator

from megasp.config.base import Section, did_you_mean, expand_home
from megasp.data.node_cache import local_files
from megasp.data.text.csv_rows import Columns, csv_rows
from megasp.data.text.files import (
    check_library,
    format_by_suffix,
    numbered_lines,
    parquet_rows,
    too_long,
)
from megasp.errors import ConfigError

MAX_CHARACTERS = 100_000_000  # In a line or a document. The longest novels have a tenth of that.
_BATCH_CHARACTERS = 2**18  # About this much text goes to a worker at a time.
_PASSAGE_CHARACTERS = 2**20  # Running text is cut no sooner. Most novels are shorter, and so is nearly any sample.
_JSONL_ADVICE = """Each line must be one object, such as {"text": "..."}; `jq -c '.[]'` makes that of a JSON array."""
Record = tuple[int, Any]  # The number of a document's first line or Parquet row, and its text or its cells.


class CorpusConfig(Section):
    """Input"""

    input: list[Path] = Field(
        description="files, patterns or URLs: UTF-8 JSON Lines, CSV or text, also as .gz or .zst; or Parquet"
    )
    input_format: Literal["jsonl", "text", "csv", "parquet"] | None = Field(
        default=None, description="default: by the suffix"
    )
    json_keys: list[str] = Field(default=["text"], description="the JSON fields, or the columns, that hold text")
    text_documents: Literal["passage", "paragraph", "line", "file"] = Field(
        default="passage",
        description="one document of plain text; a passage is a file, or a million characters of a longer one",
    )

    def format_of(self, path: Path) -> str | None:
        """Return the value of --input-format, or else the format that the suffix names."""
        return self.input_format or format_by_suffix(path)

    def no_text(self) -> ConfigError:
        """Return the error for an input without any document."""
        return ConfigError(f"There is no text in {', '.join(map(str, self.input)):.200}. Check --input.")

    @field_validator("input", mode="before")
    @classmethod
    def _expand(cls, words: list[str | Path]) -> list[Path]:
        """Expand patterns, since a quoted one can name more files than a command line holds, and download URLs."""
        return [path for word in words for path in local_files(expand_home(str(word)))]

    @model_validator(mode="after")
    def _check(self) -> "CorpusConfig":
        if len(set(self.json_keys)) < len(self.json_keys):
            raise ValueError("--json-keys names a key twice. Name each once.")
        for path, times in Counter(self.input).items():
            if times > 1:
                raise ValueError(f"--input names {path} {times} times, which would repeat its text. Name it once.")
            if path.is_dir():
                raise ValueError(f"{path} is a folder. Give --input its files, as in '{path / '*.jsonl'}'.")
            if not path.exists():
                raise ValueError(f"{path} is not a file. Check --input.")
            kind = self.format_of(path)
            if kind is None:
                raise ValueError(
                    f"The name {path} does not say what it holds. Give --input-format jsonl, text, csv or parquet. "
                    "Of archives, only .gz and .zst of a single file are read: unpack any other."
                )
            if kind == "text" and len(self.json_keys) > 1:
                raise ValueError(f"{path} is plain text, which cannot fill several --json-keys. Keep one key.")
            check_library(kind, path)
        if "text_documents" in self.model_fields_set and "text" not in map(self.format_of, self.input):
            raise ValueError("--text-documents acts on plain text alone. Drop it, or give --input-format text.")
        return self


class TextBatch(NamedTuple):
    """Consecutive documents of one file, not yet parsed. Parsing is slower than reading, so the workers do it."""

    path: Path
    kind: str | None  # The file's format.
    keys: list[str]
    records: list[Record]

    def place(self, number: int) -> str:
        """Return the file and the line or row `number`, for an error message."""
        return f"{self.path}, {'row' if self.kind == 'parquet' else 'line'} {number}"

    def documents(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each document's line or row number, and its text for each key."""
        for number, content in self.records:
            if self.kind == "text":
                yield number, [content]
            else:
                fields = self._parse(number, content) if self.kind == "jsonl" else content
                yield number, [self._text(number, fields, key) for key in self.keys]

    def _parse(self, number: int, line: str) -> dict[str, Any]:
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise ConfigError(
                f"{self.place(number)} is not JSON ({getattr(error, 'msg', error)}). {_JSONL_ADVICE} "
                "For plain text, give --input-format text."
            ) from None
        if not isinstance(fields, dict):
            raise ConfigError(f"{self.place(number)} is not a JSON object. {_JSONL_ADVICE}")
        return fields

    def _text(self, number: int, fields: dict[str, Any], key: str) -> str:
        if key not in fields:
            raise ConfigError(
                f"{self.place(number)} has no key {key!r}, only {list(fields)!r:.200}.{did_you_mean(key, fields)} "
                "Name the text's key with --json-keys."
            )
        if not isinstance(text := fields[key], str):
            raise ConfigError(
                f"{self.place(number)}: {key!r} is {json.dumps(text, default=repr):.40}, but must be a string. "
                "Remove it, or make it an empty one, which is skipped."
            )
        if len(text) > MAX_CHARACTERS:
            raise too_long(self.place(number), MAX_CHARACTERS, "Split it into several documents.")
        try:
            text.encode()
        except UnicodeEncodeError:
            place = self.place(number)
            raise ConfigError(f"{place} is not valid UTF-8: it escapes half a character. Repair it.") from None
        return text


def read_batches(config: CorpusConfig, advance: Callable[[int], object] = lambda _: None) -> Iterator[TextBatch]:
    """Yield all documents of the input, in order. `advance` is as for `batched`."""
    for path in config.input:
        for records in batched(path, partial(_records, config, path), advance):
            yield TextBatch(path, config.format_of(path), config.json_keys, records)


def batched(
    path: Path, read: Callable[[BinaryIO], Iterable[Record]], advance: Callable[[int], object]
) -> Iterator[list[Record]]:
    """Yield the records that `read` finds in the file `path`, as many at a time as make one task for a worker.

    `advance` is called with the file's bytes that have been read since its last call.
    """
    batch, size, reported = [], 0, 0
    with path.open("rb") as file:
        for number, content in read(file):
            batch.append((number, content))
            size += len(content) if isinstance(content, str) else sum(len(str(cell)) + 1 for cell in content.values())
            if size >= _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
                if file.seekable() and (position := file.tell()) > reported:
                    advance(position - reported)
                    reported = position
    if batch:
        yield batch
    advance(max(0, path.stat().st_size - reported))


def _records(config: CorpusConfig, path: Path, file: BinaryIO) -> Iterable[Record]:
    kind, keys = config.format_of(path), config.json_keys
    if kind == "parquet":
        return enumerate(parquet_rows(path, file, keys), start=1)
    lines = numbered_lines(path, file, MAX_CHARACTERS)
    if kind == "csv":
        columns = Columns([keys], [], "The first row must name the columns, and --json-keys chooses among them.")
        return csv_rows(path, lines, columns, MAX_CHARACTERS)
    if kind == "jsonl" or config.text_documents == "line":
        return ((number, line.rstrip("\n")) for number, line in lines if line.strip())
    if config.text_documents == "passage":
        return _passages(lines)
    return _text_documents(path, lines, whole=config.text_documents == "file")


def _passages(lines: Iterable[tuple[int, str]]) -> Iterator[Record]:
    """Cut running text into long documents. A short remainder joins the last, since it might be a whole split."""
    first, passage = 0, ""
    for number, text in _line_runs(lines):
        if passage and len(text) >= _PASSAGE_CHARACTERS:
            yield first, _without_blank_end(passage)
            passage = ""
        if not passage:
            first = number
        passage += text
    if passage:
        yield first, _without_blank_end(passage)


def _line_runs(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Join lines until a paragraph starts after `_PASSAGE_CHARACTERS`, or any line after twice as many."""
    run, first, follows_blank = io.StringIO(), 0, False
    for number, line in lines:
        is_blank = not line.strip()
        if run.tell() >= _PASSAGE_CHARACTERS * (1 if follows_blank and not is_blank else 2):
            yield first, run.getvalue()
            run = io.StringIO()
        if not run.tell():
            first = number
        if run.tell() or not is_blank:
            run.write(line)
        follows_blank = is_blank
    if run.tell():
        yield first, run.getvalue()


def _without_blank_end(text: str) -> str:
    """Drop the blank lines at the end of `text`, and its last line end."""
    end = text.find("\n", len(text.rstrip()))
    return text if end < 0 else text[:end]


def _text_documents(path: Path, lines: Iterable[tuple[int, str]], whole: bool) -> Iterator[Record]:
    """Yield the paragraphs of plain text, or the `whole` file as one document."""
    lines = dropwhile(lambda line: not line[1].strip(), lines)
    for is_document, run in groupby(lines, lambda line: whole or bool(line[1].strip())):
        if is_document:
            first, text = 0, io.StringIO()  # A list of short lines would take many times the memory of their text.
            for number, line in run:
                first = first or number
                text.write(line)
                if text.tell() > MAX_CHARACTERS:
                    place = f"{path}: the document from line {first}"
                    raise too_long(place, MAX_CHARACTERS, "Split it, or drop --text-documents.")
            yield first, _without_blank_end(text.getvalue())
