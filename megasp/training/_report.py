"""The log, the metrics file and the boards. Every rank has the figures, and rank 0 writes them."""

import json
import math
from datetime import datetime, timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

from megasp.checkpoint._checkpoint import Progress
from megasp.mpu._context import ParallelContext
from megasp.training._boards import Boards
from megasp.training._engine import Step
from megasp.training._job import Job
from megasp.training._memory import peak_bytes
from megasp.training._timing import Timing, describe


class Reporter:
    def __init__(self, job: Job, context: ParallelContext, timing: Timing) -> None:
        self._job, self._context, self._timing = job, context, timing
        self._steps: list[tuple[Step, float, int]] = []  # Since the last log line, with their seconds and samples.
        self._boards = Boards(job) if context.world.rank == 0 else None

    def __enter__(self) -> "Reporter":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self._boards:
            self._boards.close(failed=error is not None)

    def say(self, text: str) -> None:
        if self._context.world.rank == 0:
            print(f"{text}\n", end="", flush=True)  # One write, since a save's thread speaks too.

    def saved(self, progress: Progress, folder: Path) -> None:
        self.say(f"saved iteration {progress.iteration} in {folder}")

    def step(self, progress: Progress, step: Step, seconds: float) -> None:
        job = self._job
        self._steps.append((step, seconds, progress.batch_size))
        if self._boards and progress.iteration % job.options.boards.tensorboard_log_interval == 0:
            self._boards.add(progress, self._curves(progress, step, seconds))
        if step.skipped:
            cause = (
                f"the loss scale {step.loss_scale:g} overflowed"
                if step.rescaled
                else f"its gradient norm is {step.grad_norm}"
            )
            self.say(f"skipped iteration {progress.iteration}: {cause}")
        if progress.iteration % job.options.run.log_interval and progress.iteration < job.iterations:
            return
        (steps, times, sizes), self._steps = zip(*self._steps, strict=True), []
        losses = [step.loss for step in steps if math.isfinite(step.loss)]
        seconds, samples = fmean(times), fmean(sizes)
        left = job.batch_sizes.samples_after(progress.consumed_samples, job.iterations - progress.iteration)
        rates, throughput = self._throughput(seconds, samples), {}
        if rates:
            throughput["throughput per GPU (TFLOP/s/GPU)"] = f"{rates['tflops_per_device']:.3g}"
            throughput["model FLOPs utilisation"] = f"{rates['mfu']:.1%}"
        fields = {
            "consumed samples": f"{progress.consumed_samples:12d}",
            "elapsed time per iteration (ms)": f"{seconds * 1000:.1f}",
            **throughput,
            "learning rate": f"{step.lr:.6E}",
            "global batch size": f"{progress.batch_size:5d}",
            "lm loss": f"{fmean(losses or [math.nan]):.6E}",
            "loss scale": f"{step.loss_scale:.1f}",
            "grad norm": f"{step.grad_norm:.3f}",
            "number of skipped iterations": f"{sum(step.skipped for step in steps):3d}",
            "number of nan iterations": f"{len(steps) - len(losses):3d}",
            "time left": timedelta(seconds=round(seconds / samples * (left - progress.consumed_samples))),
        }
        head = f" [{datetime.now():%Y-%m-%d %H:%M:%S}] iteration {progress.iteration:8d}/{job.iterations:8d} |"
        self.say(head + "".join(f" {name}: {value} |" for name, value in fields.items()))
        self._record(
            iteration=progress.iteration,
            loss=step.loss,
            grad_norm=step.grad_norm,
            lr=step.lr,
            consumed_samples=progress.consumed_samples,
            step_seconds=seconds,
            tokens_per_second=samples * job.options.data.seq_length / seconds,
            **rates,
            **({"loss_scale": step.loss_scale} if job.options.device.fp16 else {}),
        )

    def evaluation(self, progress: Progress, split: str, loss: float) -> None:
        name = "validation" if split == "valid" else split
        perplexity = math.exp(min(loss, 20))
        self.say(
            f" {name} loss at iteration {progress.iteration} | lm loss value: {loss:.6E} |"
            f" lm loss PPL: {perplexity:.6E} |"
        )
        if self._boards:
            self._boards.add(progress, {f"lm loss {name}": loss, f"lm loss {name} ppl": perplexity})
        self._record(iteration=progress.iteration, **{f"{split}_loss": loss})

    def finish(self) -> None:
        device = self._context.device
        if shares := self._timing.shares():
            self.say(describe(shares, self._job.pipeline))
        peaks = self._context.world.all_gather_sizes(peak_bytes(device), device)
        self._record(peak_memory_bytes=peaks, stage_shares=shares)

    def _throughput(self, seconds: float, samples: float) -> dict[str, float]:
        return self._timing.throughput(seconds * self._job.global_batch_size / samples)

    def _curves(self, progress: Progress, step: Step, seconds: float) -> dict[str, float]:
        curves = {
            "learning-rate": step.lr,
            "batch-size": progress.batch_size,
            "loss-scale": step.loss_scale,
            "iteration-time": seconds,
        }
        if not step.skipped:
            curves |= {"lm loss": step.loss, "grad-norm": step.grad_norm}
        if rates := self._throughput(seconds, progress.batch_size):
            curves |= {"throughput": rates["tflops_per_device"], "mfu": rates["mfu"]}
        return curves

    def _record(self, **row: Any) -> None:
        path = self._job.options.run.metrics_file
        if path and self._context.world.rank == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            # JSON has no NaN or infinity.
            row = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}
            with path.open("a") as file:
                file.write(json.dumps(row) + "\n")
