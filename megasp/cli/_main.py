"""`megasp COMMAND`, and how every command ends on bad input."""

import contextlib
import os
import sys
import warnings
import zlib
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from megasp.cli._commands import COMMANDS
from megasp.config._base import ConfigError, did_you_mean

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory")
_USAGE = "usage: megasp COMMAND FLAGS\n\n" + "\n".join(f"  {name:14}{job}" for name, job in COMMANDS.items())


def main(command: str | None = None, argv: Sequence[str] | None = None) -> int:
    """Run `command`, or the one that `argv` starts with, and return the exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    if command is None:
        command, *words = words or ["--help"]
    if command in ("-h", "--help"):
        print(_USAGE)
        return 0
    try:
        if command not in COMMANDS:
            raise ConfigError(f"There is no command {command!r}.{did_you_mean(command, COMMANDS)}\n{_USAGE}")
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _tell("warning", str(message))
            # Imported late, because the text tools need no torch.
            import_module("megasp.cli._" + command.replace("-", "_")).run(words)
    except (ConfigError, OSError) as error:
        _tell("error", str(error))
        return 1
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in _OUT_OF_MEMORY):
            detail = str(error).partition("\n")[0]
            _tell("error", f"Out of memory ({detail}). Use a smaller model, micro-batch or run, or more ranks.")
        elif not ((marker := _marker("error")) and marker.exists()):  # If it does, this only follows from that.
            raise
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _tell(level: str, message: str) -> None:
    """Print `message` once on a node, from whichever of its ranks comes to it first."""
    if marker := _marker(level if level == "error" else f"{level}-{zlib.crc32(message.encode())}"):
        with contextlib.suppress(OSError):
            try:
                marker.touch(exist_ok=False)
            except FileExistsError:
                return
    print(f"megasp: {level}: {message}", file=sys.stderr, flush=True)


def _marker(topic: str) -> Path | None:
    """A file that a node's ranks share. torchrun gives each rank a folder, inside one for the node's attempt."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    return Path(error_file).parent.parent / f"megasp-{topic}" if error_file else None
