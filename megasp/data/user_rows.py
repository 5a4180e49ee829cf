"""Lets a `Trainer`'s data be rows that are not yet tokenized, such as those with `messages`.

They are written to the cache as JSON Lines. From there on they are read as any file is, so they get the same formats,
masks, packing and checks, and a run on rows equals the run on their file.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from megasp.data.chat.formats import REQUIRED_FIELDS
from megasp.errors import ConfigError
from megasp.files import atomic_file


def kind_of_rows(items: Any) -> Literal["chats", "text"] | None:
    """Tell by the first of `items` what they are. None is for tokenized items, and for what `UserDataset` refuses."""
    try:
        first = None if isinstance(items, Mapping) else items[0]
    except Exception:  # The user's code may raise anything.
        return None
    if not isinstance(first, Mapping) or first.get("input_ids") is not None:
        return None
    if "chosen" in first or any(set(fields) <= first.keys() for fields in REQUIRED_FIELDS):
        return "chats"
    return "text" if "text" in first else None


def rows_file(rows: Any, name: str, folder: Path) -> Path:
    """Return a file in `folder` whose line n + 1 holds `rows[n]`. `name` is the argument that gave them."""
    digest = hashlib.sha256()
    for line in _lines(rows, name):
        digest.update(line)
    path = folder / f"{name}-{digest.hexdigest()[:16]}.jsonl"
    if not path.is_file():
        with atomic_file(path) as file:
            file.writelines(_lines(rows, name))
    return path


def _lines(rows: Any, name: str) -> Iterator[bytes]:
    for index in range(len(rows)):
        try:
            yield json.dumps(dict(rows[index]), default=_plain).encode() + b"\n"
        except Exception as error:
            raise ConfigError(f"{name}[{index}] cannot be read: {error!r}. Repair that row.") from error


def _plain(value: Any) -> Any:
    """Convert an array or a tensor. Any other object, such as a date, can only be a field that is not read."""
    return value.tolist() if hasattr(value, "tolist") else f"<{type(value).__name__}>"
