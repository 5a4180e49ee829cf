"""Errors and warnings, as people see them: once on each node."""

import contextlib
import os
import sys
import zlib
from pathlib import Path


def tell(level: str, message: str) -> None:
    """Print `message` from whichever of a node's ranks comes to it first. Only a node's first error is printed."""
    if marker := _marker(level if level == "error" else f"{level}-{zlib.crc32(message.encode())}"):
        with contextlib.suppress(OSError):
            try:
                marker.touch(exist_ok=False)
            except FileExistsError:
                return
    print(f"megasp: {level}: {message}", file=sys.stderr, flush=True)


def error_was_told() -> bool:
    marker = _marker("error")
    return marker is not None and marker.exists()


def _marker(topic: str) -> Path | None:
    """A file that a node's ranks share. torchrun gives each rank a folder, inside one for the node's attempt."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    return Path(error_file).parent.parent / f"megasp-{topic}" if error_file else None
