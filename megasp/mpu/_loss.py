"""Cross-entropy over logits that stay split by vocabulary."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megasp.kernels._regions import softmax
from megasp.mpu._group import Group
from megasp.mpu._state import tensor_group


class CrossEntropy(torch.autograd.Function):
    """One softmax over the local logits, and one exchange of three numbers for each token.

    The local probabilities are all that is saved, and backward turns them into the gradient in place.
    """

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        first: int,
        group: Group,
        softmax: Callable[[Tensor], tuple[Tensor, Tensor]],
    ) -> Tensor:
        index = (target - first).clamp(0, logits.shape[-1] - 1)
        here = index + first == target
        probabilities, local_lse = softmax(logits)
        picked = logits.gather(-1, index.unsqueeze(-1)).squeeze(-1).to(local_lse.dtype).where(here, 0.0)
        all_lse, all_picked, found = group.stack(torch.stack([local_lse, picked, here])).unbind(1)
        lse, scored = all_lse.logsumexp(0), target >= 0
        loss = (lse - all_picked.sum(0)).where(found.any(0), torch.nan).where(scored, 0.0)
        # At the target, p - 1 comes from the loss: in 16 bits it would cancel to nothing.
        ctx.save_for_backward(probabilities, index, here, scored, (local_lse - lse).exp(), torch.expm1(-loss))
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        probabilities, index, here, scored, share, miss = ctx.saved_tensors
        grad, index = grad.where(scored, 0.0), index.unsqueeze(-1)
        result = probabilities.mul_((grad * share).unsqueeze(-1))
        at_target = (grad * miss).to(result.dtype).unsqueeze(-1)
        result.scatter_(-1, index, at_target.where(here.unsqueeze(-1), result.gather(-1, index)))
        return result, None, None, None, None


def vocab_parallel_cross_entropy(
    logits: Tensor, target: Tensor, *, group: dist.ProcessGroup | Group | None = None, vocab_start: int | None = None
) -> Tensor:
    """Return each token's loss, in fp32 or wider and equal on all ranks. A negative target scores 0.

    A target beyond the vocabulary scores NaN. The backward pass works in place, so it can run only once.

    `logits` is [..., this rank's vocabulary], and `target` is [...]. Giving `vocab_start`, the id of
    this rank's first column, saves asking the ranks for their widths.
    """
    group = tensor_group(group)
    if vocab_start is None:
        vocab_start = sum(group.all_gather_sizes(logits.shape[-1], logits.device)[: group.rank])
    return CrossEntropy.apply(logits, target, vocab_start, group, _softmax_of_masked)


def _softmax_of_masked(logits: Tensor) -> tuple[Tensor, Tensor]:
    """A user's mask may set all of a rank's logits for a token to minus infinity."""
    (probabilities, lse), masked = softmax(logits), logits.amax(-1).isneginf()
    return probabilities.masked_fill_(masked.unsqueeze(-1), 0), lse.masked_fill_(masked, -torch.inf)
