"""An objective turns the log-probabilities of a micro-batch's labels into its loss.

The logits never exist whole, so autograd cannot run from an objective through the head. It need not: any function of
the log-probabilities has the gradient of a cross-entropy with a factor for each token, and autograd on the small
tensor of log-probabilities finds those factors.
"""

from typing import Protocol

import torch
from torch import Tensor

from megasp.kernels.gemm import accumulation_dtype
from megasp.mpu.output_head import HeadLosses, OutputLayerShard
from megasp.pipeline.stage import Batch


class Objective(Protocol):
    def __call__(self, logprobs: Tensor, batch: Batch, /) -> tuple[Tensor, Tensor]:
        """Return a summed loss, and the count of what it sums over, as two scalars.

        `logprobs` is [s, b] like `batch.labels`, and 0 where a token is not scored. The step's loss is the sum of all
        losses over the sum of all counts, and the model's own loss terms are divided by that count too.

        A call sees one replica's rows, and one CP rank's tokens of them. A row may hold several sequences, which may
        share positions: `batch.label_counts` says how many score each, and `batch.samples` which ones.
        """


def cross_entropy(logprobs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the language-model loss, and the number of scored tokens. A shared one counts for each sequence."""
    weighted = logprobs if batch.label_weights is None else logprobs * batch.label_weights
    counts = batch.labels >= 0 if batch.label_counts is None else batch.label_counts
    return -weighted.sum(dtype=torch.float64), counts.sum(dtype=torch.float64)


def run_head(
    objective: Objective, head: OutputLayerShard, x: Tensor, batch: Batch, scale: float | None, earlier: Tensor | None
) -> tuple[HeadLosses, Tensor, Tensor]:
    """Run the head and `objective` on the model's last activation `x`, and return the head's results and its two.

    The arguments `scale` and `earlier` are those of `OutputLayerShard.loss_and_backward`.
    """
    if scale is None or objective is cross_entropy:  # No factors are needed, or they are known: one pass is enough.
        weights = None if scale is None else batch.label_weights
        factors = None if weights is None else weights.to(accumulation_dtype(x.dtype))
        result = head.loss_and_backward(x, batch.targets, scale, earlier, factors)
        return result, *objective(-result.losses, batch)
    losses = head.loss_and_backward(x.detach(), batch.targets, None, earlier).losses.requires_grad_()
    loss, count = objective(-losses, batch)
    (factors,) = torch.autograd.grad(loss, losses)
    return head.loss_and_backward(x, batch.targets, scale, earlier, factors), loss.detach(), count.detach()
