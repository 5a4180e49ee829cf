"""Filling a new folder, so that a command that fails or is killed never stands in the way of its next run."""

import json
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megasp.data.temporary_files import is_locked, open_locked
from megasp.errors import ConfigError

_TEMPORARY_NAME = re.compile(r"[0-9a-f]{32}\.tmp")
_LOCK = ".lock"  # Locked while a command writes. Once the entries start to move out, it lists their names.


def check_free(target: Path, option: str) -> None:
    """Remove the temporary folders of killed commands from `target`, which must then be new or empty.

    `option` is the flag to name in errors.
    """
    for temporary in target.iterdir() if target.is_dir() else ():
        if _TEMPORARY_NAME.fullmatch(temporary.name) and temporary.is_dir():
            if is_locked(temporary / _LOCK):
                raise ConfigError(f"Another command is writing to {target}. Wait for it, or change {option}.")
            _discard(temporary)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ConfigError(f"{option} {target} is not empty. Name a new folder, or empty it.")


@contextmanager
def temporary_folder_for(target: Path) -> Iterator[Path]:
    """A temporary folder whose entries move to `target` if the body succeeds.

    It lies inside `target`, which may be a mount point, and so cannot itself be replaced by a rename.
    """
    is_new = not target.exists()
    temporary = target / f"{uuid.uuid4().hex}.tmp"
    try:
        temporary.mkdir(parents=True)
        with open_locked(temporary / _LOCK) as lock:
            yield temporary
            names = sorted(path.name for path in temporary.iterdir() if path.name != _LOCK)
            lock.write(json.dumps(names).encode())
            lock.flush()
            for name in names:
                (temporary / name).rename(target / name)
    finally:
        _discard(temporary)
        if is_new:
            with suppress(OSError):  # It stays unless it is empty.
                target.rmdir()


def _discard(temporary: Path) -> None:
    """Remove a temporary folder. If its move was interrupted, also remove the entries that had moved out."""
    with suppress(OSError, ValueError):  # Until the move starts, there is no list.
        names = json.loads((temporary / _LOCK).read_bytes())
        moved = [name for name in names if not (temporary / name).exists()]
        if len(moved) < len(names):
            for name in moved:
                (temporary.parent / Path(name).name).rename(temporary / Path(name).name)
    with suppress(OSError):  # First, so that a removal that is cut short does not look like a finished move.
        (temporary / _LOCK).unlink()
    shutil.rmtree(temporary, ignore_errors=True)
