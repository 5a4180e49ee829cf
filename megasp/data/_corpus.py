"""Documents from JSON Lines and from plain text."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field, model_validator

from megasp.config._base import ConfigError, Section, did_you_mean

_FORMATS = {".jsonl": "jsonl", ".json": "jsonl", ".ndjson": "jsonl", ".txt": "text", ".text": "text", ".md": "text"}


class CorpusConfig(Section):
    """Input"""

    input: list[Path] = Field(description="UTF-8 files: JSON Lines, or plain text")
    input_format: Literal["jsonl", "text"] | None = Field(default=None, description="default: by the suffix")
    json_keys: list[str] = Field(default=["text"], description="the fields that hold a JSON line's text")
    text_documents: Literal["paragraph", "line", "file"] = Field(
        default="paragraph", description="what makes one document of plain text; blank lines end paragraphs"
    )

    def format_of(self, path: Path) -> str | None:
        return self.input_format or _FORMATS.get(path.suffix.lower())

    @model_validator(mode="after")
    def _check(self) -> "CorpusConfig":
        if len(set(self.json_keys)) < len(self.json_keys):
            raise ValueError("--json-keys names a key twice. Name each once.")
        if "text_documents" in self.model_fields_set and "text" not in map(self.format_of, self.input):
            raise ValueError("--text-documents has no effect on JSON Lines. Drop it, or give --input-format text.")
        for path in self.input:
            if not path.exists() or path.is_dir():
                raise ValueError(f"{path} is not a file. Check --input.")
            if self.format_of(path) is None:
                raise ValueError(
                    f"The name {path} does not say what it holds. If it is uncompressed UTF-8, give "
                    "--input-format jsonl or --input-format text."
                )
            if self.format_of(path) == "text" and len(self.json_keys) > 1:
                raise ValueError(f"{path} is plain text, which cannot fill several --json-keys. Keep one key.")
        return self


class Record(NamedTuple):
    """One document as the file has it. Workers parse it, which is the slower half."""

    path: Path
    line: int
    raw: str

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"


def read_records(config: CorpusConfig, advance: Callable[[int], object] = lambda _: None) -> Iterator[Record]:
    """`advance` is told how many bytes have been read."""
    for path in config.input:
        unit = "line" if config.format_of(path) == "jsonl" else config.text_documents
        # Bad bytes pass as surrogates, so that the check below can name their line.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            lines = _checked_lines(path, file, advance)
            if unit == "line":
                documents: Iterable[list[tuple[int, str]]] = ([line] for line in lines)
            elif unit == "paragraph":
                documents = (list(run) for _, run in groupby(lines, key=lambda line: line[1].isspace()))
            else:
                documents = [list(lines)]
            for document in documents:
                text = "".join(line for _, line in document).strip("\n")
                if text.strip():
                    yield Record(path, document[0][0], text)


def _checked_lines(path: Path, file: Iterable[str], advance: Callable[[int], object]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(file, start=1):
        advance(len(_utf8(line, f"{path}, line {number}")))
        yield number, line


def _utf8(text: str, place: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise ConfigError(f"{place} is not valid UTF-8. Repair it, or save the file as UTF-8.") from None


def texts_of(record: Record, config: CorpusConfig) -> list[str]:
    """The record's text for each of the JSON keys."""
    if config.format_of(record.path) == "text":
        return [record.raw]
    try:
        fields = json.loads(record.raw.removeprefix("\ufeff"))  # Files joined by `cat` keep their marks.
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"{record.place} is not JSON ({getattr(error, 'msg', error)}). Each line must be one object, "
            'such as {"text": "..."}. For plain text, give --input-format text.'
        ) from None
    if not isinstance(fields, dict):
        raise ConfigError(f'{record.place} is not a JSON object. Each line must be one, such as {{"text": "..."}}.')
    for key in config.json_keys:
        if key not in fields:
            raise ConfigError(
                f"{record.place} has no key {key!r}, only {list(fields)!r:.200}.{did_you_mean(key, fields)} "
                "Name the text's key with --json-keys."
            )
        if not isinstance(fields[key], str):
            raise ConfigError(f"{record.place}: {key!r} is {json.dumps(fields[key]):.40}, but must be a string.")
        _utf8(fields[key], record.place)
    return [fields[key] for key in config.json_keys]
