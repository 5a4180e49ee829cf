"""The training loop."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import timedelta

import torch

from megasp.checkpoint._checkpoint import Progress
from megasp.checkpoint._saver import Saver
from megasp.config._base import ConfigError
from megasp.mpu._context import ParallelContext, make_group
from megasp.mpu._group import Group
from megasp.training._engine import Engine
from megasp.training._exits import failing_together, stop_requests
from megasp.training._garbage import GarbageCollection
from megasp.training._job import Job
from megasp.training._memory import keep_freed_memory
from megasp.training._report import Reporter
from megasp.training._summary import summary
from megasp.training._timing import Timing

_MOST_SKIPS = 10  # In a row.


def train(job: Job, context: ParallelContext) -> None:
    options = job.options
    lifeline = _host_group(job, context)
    writers = _host_group(job, context) if options.checkpoint.save else Group()
    with (
        ExitStack() as afterwards,  # The boards may take minutes to upload, so news of a failure goes first.
        failing_together(lifeline),
        stop_requests(options.exits, context, job.started) as stop_request,
    ):
        timing = Timing(job, context)
        report = afterwards.enter_context(Reporter(job, context, timing))
        report.say(summary(job))
        engine = Engine(job, context, job.dtype)
        report.say(engine.describe())
        keep_freed_memory(context.device)
        state = engine.optimizer.pieces_by_kind()
        saver = Saver(options.checkpoint, job.model, job.tokenizer, job.schedule, state, writers, report.saved)
        with closing(saver), closing(GarbageCollection(options.run)) as garbage:
            progress, stopped_by = _steps(job, engine, timing, report, saver, garbage, stop_request)
            if not stopped_by:
                _validate(job, engine, report, progress)
                _test(job, engine, report, progress)
            saver.wait()
        if progress.iteration > job.progress.iteration and not progress.updates:
            warnings.warn("Every step was skipped, so the weights have not changed.", stacklevel=1)
        if stopped_by:
            report.say(f"exiting at iteration {progress.iteration}, as {stopped_by} asks")
        engine.buffers.wait_for_weights()
        timing.write_trace()
        report.finish()


def _steps(
    job: Job,
    engine: Engine,
    timing: Timing,
    report: Reporter,
    saver: Saver,
    garbage: GarbageCollection,
    stop_request: Callable[[], str | None],
) -> tuple[Progress, str | None]:
    """Train to the run's end, or until the flag that is returned stops it."""
    options, progress = job.options, job.progress
    skips, save_due = 0, False
    if job.train and progress.iteration >= job.iterations:
        report.say(f"nothing is left to train: the run ends at iteration {job.iterations}")
    while job.train and progress.iteration < job.iterations:
        with timing.step(progress.iteration):
            step, progress = engine.advance(progress)
        garbage.after_step(progress.iteration)
        skips = skips + (not step.rescaled) if step.skipped else 0
        report.step(progress, step, timing.seconds)
        saver.check()
        finished = progress.iteration == job.iterations
        request = None if finished else stop_request()
        last = finished or bool(request) or _due(progress, options.exits.exit_interval)
        if skips == _MOST_SKIPS or (last and skips > 1):
            raise _diverged(job, skips)
        save_due |= _due(progress, options.checkpoint.save_interval)
        if options.checkpoint.save and (last or (save_due and not skips)):
            saver.save(progress)
            save_due = False
        if _due(progress, options.run.eval_interval) and not (finished or request):  # A request is in a hurry.
            _validate(job, engine, report, progress)
            garbage.after_validation()
        if last and not finished:
            return progress, request or "--exit-interval"
    return progress, None


def _diverged(job: Job, skips: int) -> ConfigError:
    flags = "--loss-scale or --lr" if job.options.device.loss_scale else "--lr"
    return ConfigError(
        f"The run has diverged: the gradients of its last {skips} steps were not finite. Start again with a "
        f"lower {flags}, from scratch or with --load on an earlier iter_ folder and a new --save."
    )


def _host_group(job: Job, context: ParallelContext) -> Group:
    """All ranks, on host memory, for a thread to use beside the steps."""
    if context.world.size == 1:
        return Group()
    timeout = timedelta(minutes=job.options.device.distributed_timeout_minutes)
    return make_group([range(context.world.size)], torch.device("cpu"), timeout, "gloo")


def _due(progress: Progress, interval: int | None) -> bool:
    return interval is not None and progress.iteration % interval == 0


def _validate(job: Job, engine: Engine, report: Reporter, progress: Progress) -> None:
    """Each validation reads the next samples. The iteration says which, so a resumed run reads the same."""
    if job.valid:
        run = job.options.run
        count, earlier = (run.eval_iters * job.global_batch_size, max(progress.iteration - 1, 0) // run.eval_interval)
        report.evaluation(progress, "valid", engine.evaluate(job.valid, range(earlier * count, (earlier + 1) * count)))


def _test(job: Job, engine: Engine, report: Reporter, progress: Progress) -> None:
    if job.test:
        samples = range(job.options.run.eval_iters * job.global_batch_size)
        report.evaluation(progress, "test", engine.evaluate(job.test, samples))
