"""Works out how long a run is, from --train-iters, --train-samples or --train-epochs."""

import math
from dataclasses import dataclass

from megasp.checkpoint.checkpoint import Progress
from megasp.config.options import RunConfig
from megasp.errors import ConfigError
from megasp.run.batch_sizes import BatchSizes


@dataclass(frozen=True)
class RunLength:
    """The length of the whole run, which includes the steps before a resume."""

    iterations: int
    samples: int
    batch_sizes: BatchSizes


def run_length(run: RunConfig, batch_sizes: BatchSizes, progress: Progress, epoch_samples: float) -> RunLength:
    """Work out the run's length. `epoch_samples` are those of all its --train-epochs."""
    done, consumed = progress.iteration, progress.consumed_samples
    if run.train_epochs or (run.train_samples and run.step_batch_size_schedule):
        wanted = run.train_samples or max(math.ceil(round(epoch_samples, 6)), 1)  # 0.1 * 30 is a little above 3.
        left = batch_sizes.steps_to(consumed, wanted)  # Megatron too finishes the last batch of a schedule.
        return RunLength(done + left, batch_sizes.samples_after(consumed, left), batch_sizes)
    if run.train_samples:
        if run.train_samples < batch_sizes.last:
            raise ConfigError(
                f"--train-samples {run.train_samples} is less than one batch of {batch_sizes.last}. Raise it."
            )
        left = (run.train_samples - consumed) // batch_sizes.last
        return RunLength(done + left, run.train_samples, batch_sizes)
    steps = run.train_iters or 0
    # After a change of batch size, the run ends at another sample than an unbroken one.
    samples = max(batch_sizes.samples_after(0, steps), batch_sizes.samples_after(consumed, steps - done))
    return RunLength(steps, samples, batch_sizes)
