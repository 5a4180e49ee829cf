"""Filling a new folder, so that a command that fails or is killed never stands in the way of its next run."""

import json
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megasp.config.base import ConfigError
from megasp.data.temporary_files import is_held, open_held

_DRAFT = re.compile(r"[0-9a-f]{32}\.tmp")
_LOCK = ".lock"  # It also lists the draft's entries, from the moment when they start to move out.


def check_free(target: Path, option: str) -> None:
    """`target` must be new or empty, once the drafts of killed commands are removed."""
    for draft in target.iterdir() if target.is_dir() else ():
        if _DRAFT.fullmatch(draft.name) and draft.is_dir():
            if is_held(draft / _LOCK):
                raise ConfigError(f"Another command is writing to {target}. Wait for it, or change {option}.")
            _discard(draft)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ConfigError(f"{option} {target} is not empty. Name a new folder, or empty it.")


@contextmanager
def draft_of(target: Path) -> Iterator[Path]:
    """A folder whose entries move to `target` if the body succeeds. It lies inside, as `target` may be a mount."""
    is_new = not target.exists()
    draft = target / f"{uuid.uuid4().hex}.tmp"
    try:
        draft.mkdir(parents=True)
        with open_held(draft / _LOCK) as lock:
            yield draft
            names = sorted(path.name for path in draft.iterdir() if path.name != _LOCK)
            lock.write(json.dumps(names).encode())
            lock.flush()
            for name in names:
                (draft / name).rename(target / name)
    finally:
        _discard(draft)
        if is_new:
            with suppress(OSError):  # It stays unless it is empty.
                target.rmdir()


def _discard(draft: Path) -> None:
    """If only some of its entries have moved out, they go with it."""
    with suppress(OSError, ValueError):  # Until the move starts, there is no list.
        names = json.loads((draft / _LOCK).read_bytes())
        moved = [name for name in names if not (draft / name).exists()]
        for name in moved if len(moved) < len(names) else ():
            (draft.parent / Path(name).name).rename(draft / Path(name).name)
    with suppress(OSError):  # First, so that a removal that is cut short does not look like a finished move.
        (draft / _LOCK).unlink()
    shutil.rmtree(draft, ignore_errors=True)
