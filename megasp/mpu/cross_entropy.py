"""Cross-entropy over logits that stay split by vocabulary."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megasp.comm.group import Group
from megasp.kernels import eager_ops
from megasp.kernels.fusible_ops import Softmax
from megasp.mpu.parallel_state import tensor_group

# For each token: the logits' log-sum-exp, the target's logit, and how many ranks hold the target.
NUM_SOFTMAX_STATS = 3


class SoftmaxState(NamedTuple):
    """What a rank's part of the softmax leaves for its gradient."""

    logits: Tensor  # As `Softmax.begin` left them.
    target: Tensor
    column: Tensor
    here: Tensor  # The target is at `column` on this rank.
    local_lse: Tensor

    def gradient(self, softmax_stats: Tensor, grad: Tensor | float, softmax: Softmax) -> Tensor:
        """Overwrite the logits with their gradient, from the losses' `grad` and the whole vocabulary's statistics."""
        share = (self.local_lse - softmax_stats[..., 0]).exp_()  # This rank's, of the probability.
        # The target's gradient is p - 1. Compute it as expm1(-loss), since subtracting in 16 bits would lose it.
        p_minus_one = (softmax_stats[..., 1] - softmax_stats[..., 0]).expm1_()
        grad = (grad * torch.ones_like(share)).where(self.target >= 0, 0.0)
        softmax.finish(self.logits, self.local_lse, grad * share)
        at_target, index = (grad * p_minus_one).to(self.logits.dtype).unsqueeze(-1), self.column.unsqueeze(-1)
        return self.logits.scatter_(-1, index, at_target.where(self.here.unsqueeze(-1), self.logits.gather(-1, index)))


def softmax_forward(
    logits: Tensor, target: Tensor, first: int, group: Group, softmax: Softmax, earlier: Tensor | None = None
) -> tuple[Tensor, SoftmaxState]:
    """Compute the statistics [..., 3] of the group's logits and of `earlier` ones, in place and by one exchange."""
    index, here, picked = pick_target(logits, target, first)
    local_lse = softmax.begin(logits)
    parts = gather_parts(torch.stack([local_lse, picked, here], dim=-1), group, earlier)
    softmax_stats = parts[0]
    if len(parts) > 1:
        softmax_stats = torch.cat([parts[..., :1].logsumexp(0), parts[..., 1:].sum(0)], dim=-1)
    return softmax_stats, SoftmaxState(logits, target, index, here, local_lse)


def pick_target(logits: Tensor, target: Tensor, first: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the column nearest to each target, whether the target is on this rank, and its logit here or else 0."""
    index = (target - first).clamp(0, logits.shape[-1] - 1)
    here = index + first == target
    return index, here, logits.gather(-1, index.unsqueeze(-1)).squeeze(-1).where(here, 0.0)


def gather_parts(own: Tensor, group: Group, earlier: Tensor | None) -> Tensor:
    """Stack the statistics of each rank's part of the vocabulary, and those of the stages before."""
    parts = group.stack(own)
    return parts if earlier is None else torch.cat([parts, earlier[None]])


def losses_of(softmax_stats: Tensor, target: Tensor) -> Tensor:
    lse, picked, found = softmax_stats[..., :NUM_SOFTMAX_STATS].unbind(-1)
    return (lse - picked).where(found > 0, torch.nan).where(target >= 0, 0.0)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, first: int, group: Group) -> Tensor:
        # A copy to work in. It is finite, because a user's mask may hide all of a rank's logits for a token.
        logits = logits.clamp(min=torch.finfo(logits.dtype).min).contiguous()
        softmax_stats, state = softmax_forward(logits, target.clone(), first, group, eager_ops.softmax)
        ctx.save_for_backward(softmax_stats, *state)
        return losses_of(softmax_stats, target)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        softmax_stats, *state = ctx.saved_tensors
        return SoftmaxState(*state).gradient(softmax_stats, grad, eager_ops.softmax), None, None, None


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
    return _CrossEntropy.apply(logits, target, vocab_start, group)
