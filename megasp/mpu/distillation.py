"""Distillation over logits that stay split by vocabulary: a teacher's top log-probabilities, and a student's loss.

Each extends the three statistics of `cross_entropy.py` by more columns that merge over parts of the vocabulary. So it
takes the same one exchange among TP ranks, and passes through stages that share the head in the same way.

The loss is Megatron's forward KL divergence over the teacher's k tokens and one bucket for all others. With the
teacher's probabilities p, their sum P, the student's logits z and their log-sum-exp L, it is

    sum(p log p) - sum(p z) + P L + (1 - P) (log(1 - P) - log(the student's probability of the bucket)),

which takes two more statistics, whatever k is: the log-sum-exp of the bucket's logits, and sum(p z).
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megasp.comm.group import Group
from megasp.kernels.fusible_ops import Softmax
from megasp.kernels.gemm import accumulation_dtype
from megasp.mpu.cross_entropy import NUM_SOFTMAX_STATS, gather_parts, pick_target

NUM_STUDENT_STATS = NUM_SOFTMAX_STATS + 2
LEAST_REST = 1e-8  # Megatron's floor under the bucket's probability, on both sides.


class Teacher(NamedTuple):
    """What a student learns from at each token."""

    ids: Tensor  # [..., k], distinct where they are not negative. A negative id is no entry.
    logprobs: Tensor  # [..., k], over the teacher's whole vocabulary.
    weight: float = 1.0  # Of the divergence. The cross-entropy has 1 minus that.

    def probabilities(self, dtype: torch.dtype) -> Tensor:
        """Return the entries' probabilities, with 0 where there is no entry."""
        return self.logprobs.to(dtype).exp().where(self.ids >= 0, 0.0)


class StudentState(NamedTuple):
    """What a rank's part of the student's softmax leaves for its gradient."""

    logits: Tensor  # As `Softmax.begin` left them. The teacher's tokens have no probability there.
    target: Tensor
    first: int
    teacher: Teacher
    top_logits: Tensor  # [tokens, k], at the teacher's ids, and -inf for those on other ranks.
    local_rest_lse: Tensor

    def gradient(self, softmax_stats: Tensor, grad: Tensor | float, softmax: Softmax) -> Tensor:
        """Overwrite the logits with the mixed loss's gradient, as `SoftmaxState.gradient` does for cross-entropy."""
        logits, (ids, _, weight) = self.logits, self.teacher
        lse, rest_lse = softmax_stats[:, 0], softmax_stats[:, 3]
        grad = (grad * torch.ones_like(lse)).where(self.target >= 0, 0.0)
        p = self.teacher.probabilities(lse.dtype)
        mass = p.sum(-1)
        # A bucket that is at its floor is a constant, and so has no gradient.
        log_rest = (rest_lse - lse).clamp(min=math.log(LEAST_REST))
        teachers_rest = (1 - mass).clamp(min=LEAST_REST).where(log_rest > math.log(LEAST_REST), 0.0)

        # Each logit's gradient is its probability times `pull`, less the probability that is wanted there. In the
        # bucket, that is the teacher's total, divided as the student divides its own.
        pull = 1 - weight + weight * (mass + teachers_rest)
        share = (self.local_rest_lse - lse).exp_()
        in_bucket = pull - weight * teachers_rest * (-log_rest).exp()
        softmax.finish(logits, self.local_rest_lse, grad * share * in_bucket)

        is_target = (ids == self.target[:, None]) & (ids >= 0)
        wanted = weight * p + (1 - weight) * is_target.to(p.dtype)
        at_top = grad[:, None] * (pull[:, None] * (self.top_logits - lse[:, None]).exp_() - wanted)
        at_target = (grad * (weight - 1)).where(~is_target.any(-1), 0.0)
        columns, here = _columns(torch.cat([ids, self.target[:, None]], -1), self.first, logits.shape[-1])
        terms = torch.cat([at_top, at_target[:, None]], -1).where(here, 0.0)
        return logits.scatter_add_(-1, columns, terms.to(logits.dtype))


def student_forward(
    logits: Tensor, target: Tensor, teacher: Teacher, first: int, group: Group, softmax: Softmax, earlier: Tensor | None
) -> tuple[Tensor, StudentState]:
    """Compute the student's statistics [tokens, 5] of the group's logits and of `earlier` ones, in place."""
    dtype, limits = accumulation_dtype(logits.dtype), torch.finfo(logits.dtype)
    _, has_target, picked = pick_target(logits, target, first)
    columns, here = _columns(teacher.ids, first, logits.shape[-1])
    top_logits = logits.gather(-1, columns)
    # Hide the teacher's tokens, so that the softmax sums the bucket itself. As 1 minus their probability, it would be
    # lost to rounding wherever the student is sure. They stay finite, because a rank may have no others.
    hidden = torch.full_like(top_logits, limits.max).masked_fill_(here, limits.min)
    rest_lse = softmax.begin(logits.scatter_reduce_(-1, columns, hidden, "amin"))

    top_logits = top_logits.to(dtype)
    dot = (teacher.probabilities(dtype) * top_logits).where(here, 0.0).sum(-1)
    top_logits = top_logits.where(here, -math.inf)
    lse = torch.logaddexp(rest_lse, top_logits.logsumexp(-1))
    parts = gather_parts(torch.stack([lse, picked, has_target, rest_lse, dot], dim=-1), group, earlier)
    softmax_stats = parts.sum(0)
    softmax_stats[:, ::3] = parts[..., ::3].logsumexp(0)
    return softmax_stats, StudentState(logits, target, first, teacher, top_logits, rest_lse)


def divergences(softmax_stats: Tensor, target: Tensor, teacher: Teacher) -> Tensor:
    """Return each token's divergence from the teacher, given the whole vocabulary's statistics. Unscored ones get 0."""
    lse, _, _, rest_lse, dot = softmax_stats.unbind(-1)
    p = teacher.probabilities(lse.dtype)
    mass = p.sum(-1)
    rest = (1 - mass).clamp(min=LEAST_REST)
    in_bucket = rest * (rest.log() - (rest_lse - lse).clamp(min=math.log(LEAST_REST)))
    return (torch.xlogy(p, p).sum(-1) + (mass * lse - dot) + in_bucket).where(target >= 0, 0.0)


def num_teacher_stats(top_k: int) -> int:
    """Count the statistics of a teacher's token: the usual three, its largest logits, and their ids."""
    return NUM_SOFTMAX_STATS + 2 * top_k


def teacher_forward(
    logits: Tensor, target: Tensor, top_k: int, first: int, group: Group, softmax: Softmax, earlier: Tensor | None
) -> Tensor:
    """Compute the teacher's statistics [tokens, 3 + 2k] of the group's logits and of `earlier` ones, in place."""
    dtype = accumulation_dtype(logits.dtype)
    _, has_target, picked = pick_target(logits, target, first)
    values, columns = logits.topk(min(top_k, logits.shape[-1]))
    lacking = 0, top_k - values.shape[-1]  # A rank may have fewer than k rows.
    values = F.pad(values.to(dtype), lacking, value=-math.inf)
    ids = F.pad((columns + first).to(dtype), lacking, value=-1)  # fp32 holds ids up to 2**24.
    usual = torch.stack([softmax.begin(logits), picked, has_target], dim=-1)

    parts = gather_parts(torch.cat([usual, values, ids], dim=-1), group, earlier)
    lse, sums, values, ids = parts.split([1, NUM_SOFTMAX_STATS - 1, top_k, top_k], dim=-1)
    values, best = values.transpose(0, 1).flatten(1).topk(top_k)
    ids = ids.transpose(0, 1).flatten(1).gather(-1, best)
    return torch.cat([lse.logsumexp(0), sums.sum(0), values, ids], dim=-1)


def top_logprobs(softmax_stats: Tensor) -> tuple[Tensor, Tensor]:
    """Return the likeliest ids and their log-probabilities, best first, from the whole vocabulary's statistics."""
    values, ids = softmax_stats[..., NUM_SOFTMAX_STATS:].chunk(2, dim=-1)
    return ids.to(torch.int32), values - softmax_stats[..., :1]


def _columns(ids: Tensor, first: int, width: int) -> tuple[Tensor, Tensor]:
    """Return a column of this rank's logits for each of `ids` [tokens, n], and whether it is that id's own.

    The others are spread over the row, because a GPU combines the terms for one element in series.
    """
    columns = ids.long() - first
    here = (columns >= 0) & (columns < width)
    return columns.where(here, torch.arange(ids.shape[-1], device=ids.device) % width), here
