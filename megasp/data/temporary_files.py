"""File locks that tell a temporary file in use from one that a killed command left. A lock ends with its process."""

import fcntl
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO


def open_locked(path: Path) -> BinaryIO:
    """Create a file for writing, and lock it until it is closed."""
    file = path.open("wb")
    with suppress(OSError):  # Some cluster file systems have no locks.
        fcntl.flock(file, fcntl.LOCK_EX)
    return file


def is_locked(path: Path) -> bool:
    """Whether a live process has `path` open through `open_locked`."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:  # It is gone, or there are no locks.
        pass
    return False
