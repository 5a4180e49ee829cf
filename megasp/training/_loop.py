"""The training loop."""

from megasp.checkpoint._checkpoint import Progress
from megasp.checkpoint._native import save
from megasp.config._base import ConfigError
from megasp.mpu._context import ParallelContext
from megasp.training._engine import Engine
from megasp.training._job import Job
from megasp.training._memory import keep_freed_memory
from megasp.training._report import Reporter
from megasp.training._summary import summary
from megasp.training._timing import Timing

_MOST_SKIPS = 10  # In a row.


def train(job: Job, context: ParallelContext) -> None:
    run, saves, progress = job.options.run, job.options.checkpoint, job.progress
    timing = Timing(job, context)
    report = Reporter(job, context, timing)
    report.say(summary(job))
    engine = Engine(job, context, job.dtype)
    report.say(engine.describe())
    keep_freed_memory(context.device)
    if job.train and progress.iteration >= job.iterations:
        report.say(f"nothing is left to train: the run ends at iteration {job.iterations}")
    skips = 0
    while job.train and job.rate and progress.iteration < job.iterations:
        with timing.step(progress.iteration):
            step, progress = engine.advance(progress)
        skips = skips + (not step.rescaled) if step.skipped else 0
        report.step(progress, step, timing.seconds)
        finished = progress.iteration == job.iterations
        leaving = _due(progress, run.exit_interval) and not finished
        if skips == _MOST_SKIPS or ((finished or leaving) and skips > 1):
            raise ConfigError(
                f"The run has diverged: the gradients of its last {skips} steps were not finite. Start again with a "
                "lower --lr, from scratch or with --load on an earlier iter_ folder and a new --save."
            )
        if _due(progress, run.eval_interval) and not finished:
            _validate(job, engine, report, progress)
        if saves.save and (finished or leaving or (_due(progress, saves.save_interval) and not skips)):
            state = engine.optimizer.pieces_by_kind()
            folder = save(saves.save, job.model, job.tokenizer, progress, state, context.world, context.device)
            report.say(f"saved iteration {progress.iteration} in {folder}")
        if leaving:
            report.say(f"exiting at iteration {progress.iteration}, as --exit-interval asks")
            break
    else:
        _validate(job, engine, report, progress)
        if job.test:
            samples = range(run.eval_iters * job.global_batch_size)
            report.evaluation(progress, "test", engine.evaluate(job.test, samples))
    engine.buffers.wait_for_weights()
    timing.write_trace()
    report.finish()


def _due(progress: Progress, interval: int | None) -> bool:
    return interval is not None and progress.iteration % interval == 0


def _validate(job: Job, engine: Engine, report: Reporter, progress: Progress) -> None:
    """Each validation reads the next samples. The iteration says which, so a resumed run reads the same."""
    if job.valid:
        run = job.options.run
        count, earlier = (run.eval_iters * job.global_batch_size, max(progress.iteration - 1, 0) // run.eval_interval)
        report.evaluation(progress, "valid", engine.evaluate(job.valid, range(earlier * count, (earlier + 1) * count)))
