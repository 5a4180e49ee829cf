"""Runs `megasp COMMAND`, and turns bad input into one line and a status of 1."""

import atexit
import gc
import io
import sys
import warnings
from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from types import ModuleType

from megasp.comm.launcher import watch_launcher
from megasp.config.base import did_you_mean
from megasp.config.parsing.flags import LOCAL_RANK_FLAGS, VERSION
from megasp.console import complain, error_was_shown, release_streams
from megasp.errors import ConfigError, MegaspError

# Each command is the function `run` of the module `megasp.cli.NAME`.
COMMANDS = {
    "train": "train or fine-tune a model, from a run file or from flags",
    "preprocess": "turn text into Megatron's .bin and .idx",
    "merge": "join finished .bin and .idx datasets into one",
    "tokenizer": "train a SentencePiece model",
    "convert": "convert a checkpoint from or to Hugging Face or Megatron",
    "average": "average the weights of several checkpoints",
    "eval": "give a checkpoint's loss and perplexity on some data",
    "generate": "sample text from a checkpoint",
    "plan": "choose a layout for a cluster",
    "profile": "measure a device for the planner",
    "benchmark": "measure speed and memory; run it under torchrun",
}
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory")
_USAGE = "usage: megasp COMMAND FLAGS\n\n" + "\n".join(f"  {name:14}{job}" for name, job in COMMANDS.items())


def main(command: str | None = None, argv: Sequence[str] | None = None) -> int:
    """Run `command`, or the one that `argv` starts with, and return the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # As on standard error, text that the locale lacks is escaped.
        sys.stdout.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if argv is None else argv)
    if command is None:
        if words and words[0].startswith(LOCAL_RANK_FLAGS):  # Launchers put theirs first.
            words = [*words[1:2], words[0], *words[2:]]
        command, *words = words or ["--help"]
    if command == "--version":
        print(VERSION)
        return 0
    if command in ("-h", "--help"):
        print(_USAGE)
        return 0
    watch_launcher()
    try:
        if command not in COMMANDS:
            raise ConfigError(f"There is no command {command!r}.{did_you_mean(command, COMMANDS)}\n{_USAGE}")
        with warnings.catch_warnings():
            warn_once = cache(
                partial(complain, "warning")
            )  # Python forgets what it has shown whenever a filter is added.
            warnings.showwarning = lambda message, *_, **__: warn_once(str(message))
            # Imported late, because the text tools need no torch. With `argv`, the process is another program's.
            (_import_for_good if argv is None else import_module)(f"megasp.cli.{command}").run(words)
    except (MegaspError, OSError) as error:
        complain("error", str(error))
        return 1
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in _OUT_OF_MEMORY):
            detail = str(error).partition("\n")[0]
            complain("error", f"Out of memory ({detail}). Use a smaller model, micro-batch or run, or more ranks.")
        elif not error_was_shown():  # If one was, this only follows from that.
            raise
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        release_streams()
    if argv is None:  # All is written and closed. Python would still walk and free each of the libraries' objects.
        atexit.register(gc.freeze)
    return 0


def _import_for_good(name: str) -> ModuleType:
    """Import a module, and hide from the garbage collector the objects of its libraries, which live to the end."""
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()
