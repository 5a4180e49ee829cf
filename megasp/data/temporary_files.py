"""Telling a draft that a command is writing from one that a killed command has left. A lock ends with its process."""

import fcntl
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO


def open_held(path: Path) -> BinaryIO:
    """Create a file, which counts as in use until it is closed."""
    file = path.open("wb")
    with suppress(OSError):  # Some cluster file systems have no locks.
        fcntl.flock(file, fcntl.LOCK_EX)
    return file


def is_held(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:  # It is gone, or there are no locks.
        pass
    return False
