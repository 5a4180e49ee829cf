"""Validations and the test."""

import sys
from typing import NoReturn

from tqdm import tqdm

from megasp.checkpoint.checkpoint import Progress
from megasp.config.console import ERRORS
from megasp.data.datasets import Dataset
from megasp.training.engine import Evaluator, Score
from megasp.training.exits import stop_request
from megasp.training.job import Job
from megasp.training.report import HeldOut, Reporter

_LEAST_ROUNDS = 8  # Micro-batches for each stage in one pass, so that a pipeline is mostly full.
_QUIET_SECONDS = 5  # A validation between steps shows no bar if it is done by then.


class Evaluation:
    """Each method returns the stop request that cut it short, if one did. Then it reports no partial result."""

    def __init__(self, job: Job, engine: Evaluator, report: Reporter) -> None:
        self._job, self._engine, self._report = job, engine, report

    def validate(self, progress: Progress) -> str | None:
        """Each validation reads the next samples. The iteration says which, so a resumed run reads the same."""
        job, options = self._job, self._job.options
        earlier = 0 if options.run.skip_train else max(progress.iteration - 1, 0) // options.run.eval_interval
        for number, dataset in enumerate(job.valid_sets):
            held_out = HeldOut("valid", "validation")
            if options.data.multiple_validation_sets:
                assert dataset.source is not None
                name = options.data.validation_set_names[number] if options.data.validation_set_names else number
                held_out = HeldOut("valid", f"validation-{name}", dataset.source.corpora[0].name)
            if request := self._run(progress, held_out, dataset, earlier):
                return request
        return None

    def conclude(self, progress: Progress) -> str | None:
        """The last validation, and the test."""
        request = self.validate(progress)
        if self._job.test and not request:
            return self._run(progress, HeldOut("test", "test"), self._job.test, 0)
        return request

    def _run(self, progress: Progress, held_out: HeldOut, dataset: Dataset, earlier: int) -> str | None:
        job, count = self._job, self._job.eval_samples
        numbers = range(len(dataset)) if count is None else range(earlier * count, (earlier + 1) * count)
        micro_batches = max(job.global_batch_size // job.micro_batch_samples, _LEAST_ROUNDS * len(job.layout.stages))
        size, total = micro_batches * job.micro_batch_samples, Score()
        with self._bar(held_out.title, len(numbers)) as bar:
            for first in range(0, len(numbers), size):
                part = numbers[first : first + size]
                score = self._engine.score(dataset, part)
                total = Score(total.summed_loss + score.summed_loss, total.tokens + score.tokens)
                bar.update(len(part))
                if (request := stop_request(score.carried)) and part.stop < numbers.stop:
                    return request
        self._report.evaluation(progress, held_out, total)
        return None

    def _bar(self, title: str, samples: int) -> "tqdm[NoReturn]":
        on_terminal = sys.stderr is not None and sys.stderr.isatty()
        return tqdm(
            desc=title,
            total=samples,
            unit=" samples",
            file=ERRORS,
            disable=not self._report.speaks,
            delay=0 if self._job.options.run.skip_train else _QUIET_SECONDS,
            mininterval=0.2 if on_terminal else 30,
            maxinterval=60,
        )
