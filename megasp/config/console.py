"""The log, and errors and warnings as people see them: once on each node. A stream that fails ends nothing."""

import contextlib
import os
import sys
import warnings
import zlib
from pathlib import Path
from typing import TextIO


class _Errors:
    """Standard error as a file for progress bars. What it cannot take is dropped."""

    def write(self, text: str) -> None:
        _write(sys.stderr, text)

    def flush(self) -> None:
        """Each write has."""


ERRORS = _Errors()


def say(text: str) -> None:
    """Add a line to the log, in one write, since several threads speak."""
    if fault := _write(sys.stdout, f"{text}\n"):
        warnings.warn(f"Cannot write the log to standard output ({fault}). The run goes on without it.", stacklevel=1)


def release_streams() -> None:
    """Drop what a failed stream still holds. Python would try it again at exit, and change the status to 120."""
    for stream in (sys.stdout, sys.stderr):
        if _write(stream, ""):
            with contextlib.suppress(OSError, ValueError), Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


def _write(stream: TextIO | None, text: str) -> str | None:
    """Returns why it failed, if it did. Python has no stream for a descriptor that was closed at its start."""
    try:
        if stream:
            stream.write(text)
            stream.flush()
    except (OSError, ValueError) as error:
        return str(error)
    return None


def tell(level: str, message: str) -> None:
    """Print `message` from whichever of a node's ranks comes to it first. Only a node's first error is printed."""
    if marker := _marker(level if level == "error" else f"{level}-{zlib.crc32(message.encode())}"):
        with contextlib.suppress(OSError):
            try:
                marker.touch(exist_ok=False)
            except FileExistsError:
                return
    ERRORS.write(f"megasp: {level}: {message}\n")


def error_was_told() -> bool:
    marker = _marker("error")
    return marker is not None and marker.exists()


def _marker(topic: str) -> Path | None:
    """A file that a node's ranks share. torchrun gives each rank a folder, inside one for the node's attempt."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    return Path(error_file).parent.parent / f"megasp-{topic}" if error_file else None
