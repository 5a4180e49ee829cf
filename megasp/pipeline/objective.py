"""An objective turns the log-probabilities of a micro-batch's labels into its loss.

The logits never exist whole, so autograd cannot run from an objective through the head. It need not: any function of
the log-probabilities has the gradient of a cross-entropy with a factor for each token, and autograd on the small
tensor of log-probabilities finds those factors. Distillation reads more than the labels' logits, and so is a
`HeadObjective`.
"""

from typing import Protocol

import torch
from torch import Tensor

from megasp.kernels.gemm import accumulation_dtype
from megasp.mpu.cross_entropy import NUM_SOFTMAX_STATS
from megasp.mpu.output_head import HeadLosses, OutputLayerShard, Targets
from megasp.pipeline.distillation import HeadObjective
from megasp.pipeline.stage import Batch


class LogprobsObjective(Protocol):
    def __call__(self, logprobs: Tensor, batch: Batch, /) -> tuple[Tensor, Tensor]:
        """Return a summed loss, and the count of what it sums over, as two scalars.

        `logprobs` is [s, b] like `batch.labels`, and 0 where a token is not scored. The step's loss is the sum of all
        losses over the sum of all counts, and the model's own loss terms are divided by that count too.

        A call sees one replica's rows, and one CP rank's tokens of them. A row may hold several sequences, which may
        share positions: `batch.label_counts` says how many score each, and `batch.samples` which ones.
        """


Objective = LogprobsObjective | HeadObjective


def cross_entropy(logprobs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the language-model loss, and the number of scored tokens. A shared one counts for each sequence."""
    weighted = logprobs if batch.label_weights is None else logprobs * batch.label_weights
    counts = batch.labels >= 0 if batch.label_counts is None else batch.label_counts
    return -weighted.sum(dtype=torch.float64), counts.sum(dtype=torch.float64)


def run_head(
    objective: Objective, head: OutputLayerShard, x: Tensor, batch: Batch, scale: float | None, earlier: Tensor | None
) -> tuple[HeadLosses, dict[str, Tensor]]:
    """Run the head and `objective` on the model's last activation `x`.

    Returns the head's results, and the objective's "loss", its "count" and any `parts_of` it. The arguments `scale`
    and `earlier` are those of `OutputLayerShard.loss_and_backward`.
    """
    weights = None if scale is None else batch.label_weights
    factors = None if weights is None else weights.to(accumulation_dtype(x.dtype))
    if isinstance(objective, HeadObjective):
        result = head.loss_and_backward(x, objective.targets(batch), scale, earlier, factors)
        (loss, count), *parts = (cross_entropy(-losses, batch) for losses in objective.token_losses(result, batch))
        named = {name: part for name, (part, _) in zip(objective.parts, parts, strict=True)}
        return result, {"loss": loss, "count": count, **named}
    if scale is None or objective is cross_entropy:  # No factors are needed, or they are known: one pass is enough.
        result = head.loss_and_backward(x, batch.targets, scale, earlier, factors)
        loss, count = objective(-result.losses, batch)
    else:
        losses = head.loss_and_backward(x.detach(), batch.targets, None, earlier).losses.requires_grad_()
        loss, count = objective(-losses, batch)
        (factors,) = torch.autograd.grad(loss, losses)
        result = head.loss_and_backward(x, batch.targets, scale, earlier, factors)
    return result, {"loss": loss.detach(), "count": count.detach()}


def targets_of(objective: Objective, batch: Batch) -> Targets:
    """Return what each stage that has rows of the head computes for `objective`."""
    return objective.targets(batch) if isinstance(objective, HeadObjective) else batch.targets


def num_softmax_stats(objective: Objective) -> int:
    """Count the statistics that travel with each token between the stages that share the head."""
    return objective.num_softmax_stats if isinstance(objective, HeadObjective) else NUM_SOFTMAX_STATS


def parts_of(objective: Objective) -> tuple[str, ...]:
    """Name the parts of the loss that are summed beside it."""
    return objective.parts if isinstance(objective, HeadObjective) else ()
