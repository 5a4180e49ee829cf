"""Cross-entropy over logits that stay split by vocabulary."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megasp.kernels import _by_hand
from megasp.kernels._regions import Softmax
from megasp.mpu._group import Group
from megasp.mpu._state import tensor_group


class Scores(NamedTuple):
    """What the loss leaves for its gradient."""

    logits: Tensor  # As `Softmax.begin` left them.
    column: Tensor
    here: Tensor  # The target is at `column` on this rank.
    scored: Tensor
    local_lse: Tensor
    share: Tensor  # This rank's, of the probability.
    miss: Tensor  # p - 1 at the target. It comes from the loss: in 16 bits it would cancel to nothing.

    def gradient(self, grad: Tensor | float, softmax: Softmax) -> Tensor:
        """The logits' gradient, in their own memory, from the losses'."""
        grad = (grad * torch.ones_like(self.share)).where(self.scored, 0.0)
        softmax.finish(self.logits, self.local_lse, grad * self.share)
        at_target, index = (grad * self.miss).to(self.logits.dtype).unsqueeze(-1), self.column.unsqueeze(-1)
        return self.logits.scatter_(-1, index, at_target.where(self.here.unsqueeze(-1), self.logits.gather(-1, index)))


def score(logits: Tensor, target: Tensor, first: int, group: Group, softmax: Softmax) -> tuple[Tensor, Scores]:
    """The losses, by one softmax that overwrites the local logits and one exchange of three numbers for each token."""
    index = (target - first).clamp(0, logits.shape[-1] - 1)
    here = index + first == target
    picked = logits.gather(-1, index.unsqueeze(-1)).squeeze(-1).where(here, 0.0)
    local_lse = softmax.begin(logits)
    all_lse, all_picked, found = group.stack(torch.stack([local_lse, picked, here])).unbind(1)
    lse, scored = all_lse.logsumexp(0), target >= 0
    loss = (lse - all_picked.sum(0)).where(found.any(0), torch.nan).where(scored, 0.0)
    return loss, Scores(logits, index, here, scored, local_lse, (local_lse - lse).exp(), torch.expm1(-loss))


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, first: int, group: Group) -> Tensor:
        # A copy to work in. It is finite, because a user's mask may hide all of a rank's logits for a token.
        logits = logits.clamp(min=torch.finfo(logits.dtype).min).contiguous()
        loss, scores = score(logits, target, first, group, _by_hand.softmax)
        ctx.save_for_backward(*scores)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return Scores(*ctx.saved_tensors).gradient(grad, _by_hand.softmax), None, None, None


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
