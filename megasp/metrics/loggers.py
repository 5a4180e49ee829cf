"""Writes to TensorBoard and Weights & Biases. Curves have Megatron's names, so old and new runs share charts."""

import json
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megasp.checkpoint.checkpoint import Progress
from megasp.config.options import LoggerConfig
from megasp.urls import Place


class Loggers:
    """Writes to the loggers that the flags ask for. Only one rank makes this. No logger can end the run by failing.

    Args:
        config: The flags.
        record: The record of this start, from `run_record`.
        resumes: Whether the run may repeat steps that TensorBoard has already.
        save: The folder of --save.
    """

    def __init__(self, config: LoggerConfig, record: dict[str, Any], resumes: bool, save: Place | None) -> None:
        self._tensorboard: Any = None
        self._wandb: Any = None
        if config.tensorboard_dir:
            from megasp.metrics.event_files import EventFile, drop_steps_after  # Slow to import.

            if resumes:
                drop_steps_after(config.tensorboard_dir, record["iteration"])
            self._tensorboard = EventFile(config.tensorboard_dir)
            code_block = textwrap.indent(json.dumps(record, indent=1), "    ")
            self._tensorboard.add_text(record["iteration"], "run", code_block)
        if config.wandb_project:
            with _tolerating_wandb():
                folder = config.wandb_save_dir or (save if isinstance(save, Path) else None)
                self._wandb = _start_wandb(config, record, folder)

    def add(self, progress: Progress, values: dict[str, float]) -> None:
        if self._tensorboard:
            self._tensorboard.add_scalars(progress, values)
        if self._wandb:
            with _tolerating_wandb():
                self._wandb.log(values | {"samples vs steps": progress.consumed_samples}, progress.iteration)

    def close(self, failed: bool) -> None:
        if self._tensorboard:
            self._tensorboard.close()
        if self._wandb:
            with _tolerating_wandb():
                self._wandb.finish(exit_code=int(failed))


def _start_wandb(config: LoggerConfig, record: dict[str, Any], folder: Path | None) -> Any:
    import wandb

    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    # A run's steps cannot go back, as they do after a crash. So each start is a run, and they form a group.
    return wandb.init(
        dir=folder,
        project=config.wandb_project,
        entity=config.wandb_entity,
        name=config.wandb_exp_name,
        group=config.wandb_exp_name,
        config=record["flags"] | {name: record[name] for name in ("layout", "versions")},
    )


@contextmanager
def _tolerating_wandb() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # It raises its own errors, and those of its disk and its sockets.
        warnings.warn(f"Weights & Biases has failed ({error}). The run goes on.", stacklevel=1)
