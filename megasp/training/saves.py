"""When a run saves, and when it has diverged."""

import math
import warnings

from megasp.checkpoint.checkpoint import Progress
from megasp.checkpoint.saver import Saver
from megasp.config.base import ConfigError
from megasp.training.engine import Step
from megasp.training.job import Job

_MOST_SKIPS = 10  # In a row.


def due(progress: Progress, interval: int | None) -> bool:
    return interval is not None and progress.iteration % interval == 0


class Saves:
    """Skipped steps leave the weights as they were. Those are good as long as they give a finite loss."""

    def __init__(self, job: Job, saver: Saver) -> None:
        self._job, self._saver = job, saver
        self._saved = self._progress = job.progress
        self._skips = 0  # In a row, without those that lowered the loss scale.
        self._due = False
        self._loss_is_finite = True

    def after_step(self, step: Step, progress: Progress) -> None:
        """Save if that is due. After skipped steps it waits for a good one."""
        self._progress, self._loss_is_finite = progress, math.isfinite(step.loss)
        self._skips = self._skips + (not step.rescaled) if step.skipped else 0
        self._saver.check()
        sound = self._loss_is_finite and progress.updates > 0
        ends_badly = progress.iteration == self._job.iterations and self._skips > 1 and not sound
        if self._skips == _MOST_SKIPS or ends_badly:
            if sound and progress.updates > self._saved.updates:
                self.finish()
            raise self._diverged()
        self._due |= due(progress, self._job.options.checkpoint.save_interval)
        if self._due and not self._skips:
            self.save()

    def save(self) -> None:
        """Save the last step, unless that is done. While steps are skipped, no older save makes way for it."""
        if self._job.options.checkpoint.save and self._progress is not self._saved:
            if self._skips > 1:
                warnings.warn(
                    f"The {self._skips} steps up to iteration {self._progress.iteration} were skipped. Its save has "
                    "the weights from before them, and no older save is pruned for it.",
                    stacklevel=1,
                )
            self._saver.save(self._progress, pruning=self._loss_is_finite and self._skips < 2)
            self._saved, self._due = self._progress, False

    def finish(self) -> None:
        """Save the last step, and wait until it is on disk."""
        self.save()
        self._saver.wait()

    def _diverged(self) -> ConfigError:
        flags = "--loss-scale or --lr" if self._job.options.device.loss_scale else "--lr"
        return ConfigError(
            f"The run has diverged: the gradients of its last {self._skips} steps were not finite. Start again with a "
            f"lower {flags}, from scratch or with --ckpt-step on an earlier save."
        )
