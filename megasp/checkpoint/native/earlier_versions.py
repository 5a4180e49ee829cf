"""Upgrades the progress of a save of format version 1 to 4 with what version 5 adds to it.

Those versions kept a run's flags only in the log of its starts, beside its saves. A save without that log still
resumes, with the flags that it is given.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from megasp.checkpoint.checkpoint import Progress
from megasp.checkpoint.history import Command, History, Origin, StartFlags
from megasp.config.kept import kept_values
from megasp.urls import Place

_RUNS = "runs.jsonl"
_NEED_DOCUMENT_ENDS = ("reset_attention_mask", "reset_position_ids", "eod_mask_loss")


def upgraded(progress: Progress, folder: Place) -> Progress:
    """Return the `progress` of the save `folder` as version 5 would have recorded it."""
    progress = progress.model_copy(update={"data_rules": 1, "ends_at_eod_only": True, "ignores_seq_lengths": True})
    if not (starts := starts_before(folder, progress.iteration)):
        return progress
    settings = kept_values({name: value for part in starts[-1]["flags"].values() for name, value in part.items()})
    return progress.model_copy(
        update={
            "settings": settings,
            "history": _history(starts),
            "ends_at_eod_only": any(settings.get(name) for name in _NEED_DOCUMENT_ENDS),
        }
    )


def starts_before(folder: Place, iteration: int) -> list[dict[str, Any]]:
    """Return the records of the starts that led to the save `folder`, the oldest first."""
    log, starts = folder.parent / _RUNS, []
    for line in log.read_bytes().splitlines() if log.is_file() else ():
        with suppress(ValueError):  # A kill may have cut a line short.
            starts.append(json.loads(line))
    return [start for start in starts if start["iteration"] < iteration]


def _history(starts: list[dict[str, Any]]) -> History:
    # A start at an iteration as low as the first one's found no save of the run, so the last such start began it.
    first = next(start for start in reversed(starts) if start["iteration"] <= starts[0]["iteration"])
    first_command, last_command = (Command(start=StartFlags.of(s["flags"]["checkpoint"])) for s in (first, starts[-1]))
    if first["loaded"] is None:
        return History(from_scratch=True, first_command=first_command, last_command=last_command)
    given, loaded = first["flags"]["checkpoint"], Path(first["loaded"])
    took_load = given["load"] and (given["load"] != given["save"] or not given["pretrained_checkpoint"])
    if given["load"] == given["save"] and loaded.parent == Path(given["save"]):  # The log begins in mid-run.
        return History(last_command=last_command)
    origin = Origin(
        name=given["load"] if took_load else given["pretrained_checkpoint"],
        folder=str(loaded.resolve()),
        impl="transformers" if first["flags"]["model"].get("transformers_config") else "native",
    )
    pretrained = None if first["iteration"] else origin
    return History(pretrained=pretrained, loaded=origin, first_command=first_command, last_command=last_command)
