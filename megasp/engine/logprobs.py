"""Runs samples forward, and brings each token's log-probability to all ranks."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megasp.comm.context import ParallelContext
from megasp.data.dataset import GivenSamples, Sample
from megasp.engine.runner import StageRunner
from megasp.kernels.gemm import accumulation_dtype
from megasp.pipeline.stage import Batch


def sample_logprobs(runner: StageRunner, samples: Sequence[Sample], context: ParallelContext) -> list[Tensor]:
    """Return for each sample a CPU tensor like its labels, with 0 where a token is not scored.

    All ranks must call this with the same samples. Dropout is off.
    """
    lengths = [len(sample.labels) for sample in samples]
    starts = np.cumsum([0, *lengths])
    passes: list[tuple[Tensor, Batch]] = []

    def keep(logprobs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        if context.tp.rank == 0:
            passes.append((logprobs, batch))
        return logprobs.new_zeros(()), logprobs.new_zeros(())

    data = GivenSamples(samples)
    runner.forward(data, data.indices, keep)
    # The host waits for the device only now, after it has issued all passes. Each token comes from one rank.
    joined = torch.zeros(starts[-1], dtype=accumulation_dtype(runner.config.dtype))
    for logprobs, batch in passes:
        on_host = logprobs.flatten().to("cpu", joined.dtype).numpy()
        for placed in batch.samples:
            tokens, places = batch.scored_tokens(placed)
            if len(tokens):  # A sample that only fills the batch has a number beyond the others.
                joined.numpy()[starts[placed.number] + tokens] = on_host[places]
    return list(context.world.all_reduce(joined.to(context.device)).wait().cpu().split(lengths))
