"""The training loop."""

import warnings
from contextlib import ExitStack, closing
from datetime import timedelta

from megasp.checkpoint.checkpoint import Progress
from megasp.checkpoint.saver import Saver
from megasp.config.base import ConfigError
from megasp.mpu.context import ParallelContext
from megasp.mpu.tree import Tree, make_tree
from megasp.training.engine import DataFault, Engine, Evaluator
from megasp.training.evaluation import Evaluation
from megasp.training.exits import LAUNCHER, failing_together, saving_without_launcher, stop_request, stop_requests
from megasp.training.garbage_collection import GarbageCollection
from megasp.training.job import Job
from megasp.training.loading import load_engine, set_damaged_aside
from megasp.training.memory import keep_freed_memory
from megasp.training.report import Reporter
from megasp.training.saves import Saves, due
from megasp.training.timing import Timing


def train(job: Job, context: ParallelContext) -> None:
    options = job.options
    timeout = timedelta(minutes=options.device.distributed_timeout_minutes)
    channel = make_tree(context.world, timeout)
    writers = make_tree(context.world, timeout) if options.checkpoint.save and job.train else Tree()
    with (
        ExitStack() as afterwards,  # The boards may take minutes to upload, so news of a failure goes first.
        failing_together(channel),
        stop_requests(options.exits, job.started) as requests,
    ):
        timing = Timing(job, context)
        report = afterwards.enter_context(Reporter(job, context, timing))
        if job.train:
            job, engine = load_engine(job, context)
            engine.shared_flags.questions |= requests
            progress, stopped_by = _train(job, context, engine, writers, timing, report)
        else:
            evaluator = Evaluator(job, context, job.dtype)
            evaluator.shared_flags.questions |= requests
            keep_freed_memory(context.device)
            report.begin(job, evaluator)
            progress, stopped_by = job.progress, Evaluation(job, evaluator, report).conclude(job.progress)
        if stopped_by == LAUNCHER:
            raise ConfigError(
                f"A node's torchrun is gone, so the run has saved iteration {progress.iteration} and ends."
            )
        if stopped_by:
            report.say(f"exiting at iteration {progress.iteration}, as {stopped_by} asks")
        timing.write_trace()
        report.finish()


def _train(
    job: Job, context: ParallelContext, engine: Engine, writers: Tree, timing: Timing, report: Reporter
) -> tuple[Progress, str | None]:
    """Returns how far the run has come, and the request that stopped it early, if one did."""
    options, state = job.options, engine.optimizer.pieces_by_kind()
    keep_freed_memory(context.device)
    saver = Saver(options.checkpoint, job.model, job.tokenizer, job.schedule, state, writers, report.saved)
    with (
        closing(saver),
        saving_without_launcher(job, engine.shared_flags),
        closing(GarbageCollection(options.run)) as garbage,
    ):
        # Rank 0 has the lock on --save by now, so it changes no other run's files.
        if context.world.rank == 0:
            set_damaged_aside(job)
        report.begin(job, engine)
        saves, evaluation = Saves(job, saver), Evaluation(job, engine, report)
        try:
            progress, stopped_by = _steps(job, engine, timing, report, saves, evaluation, garbage)
            saves.save()
            stopped_by = stopped_by or evaluation.conclude(progress)
        except DataFault:
            saves.finish()
            raise
        saves.finish()
    if progress.iteration > job.progress.iteration and not progress.updates:
        warnings.warn("Every step was skipped, so the weights have not changed.", stacklevel=1)
    engine.buffers.finish_param_sync()
    return progress, stopped_by


def _steps(
    job: Job,
    engine: Engine,
    timing: Timing,
    report: Reporter,
    saves: Saves,
    evaluation: Evaluation,
    garbage: GarbageCollection,
) -> tuple[Progress, str | None]:
    """Train to the run's end, or until the request that is returned stops it."""
    options, progress = job.options, job.progress
    if progress.iteration >= job.iterations:
        report.say(f"nothing is left to train: the run ends at iteration {job.iterations}")
    while progress.iteration < job.iterations:
        with timing.step(progress.iteration):
            step, progress = engine.advance(progress)
        garbage.after_step(progress.iteration)
        report.step(progress, step, timing.seconds)
        saves.after_step(step, progress)
        if progress.iteration == job.iterations:
            break
        request = stop_request(step.carried)
        exits = due(progress, options.exits.exit_interval)
        if exits:
            saves.save()
        if due(progress, options.run.eval_interval) and not request:  # A request is in a hurry.
            request = evaluation.validate(progress)
            garbage.after_validation()
        if request or exits:
            return progress, request or "--exit-interval"
    return progress, None
