"""Computes the preference losses DPO, IPO and SimPO, each a function of four sums of log-probabilities for a pair.

A pair lies whole in one micro-batch of one replica, so the layers run once. Only its CP ranks must add up their sums.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from megasp.comm.context import ParallelContext
from megasp.config.objective import ObjectiveConfig
from megasp.data.dataset import Dataset, Sample
from megasp.pipeline.stage import Batch

# Means over the pairs, under TRL's names.
METRICS = (
    "rewards/chosen",
    "rewards/rejected",
    "rewards/margins",
    "rewards/accuracies",
    "logps/chosen",
    "logps/rejected",
)


class Replies(NamedTuple):
    """The figures of some pairs' replies. Each is [pairs, 2], with the chosen side first."""

    logprobs: Tensor  # Summed over the reply.
    reference: Tensor  # The same, under the reference model.
    lengths: Tensor


def _margin(scores: Tensor) -> Tensor:
    return scores[:, 0] - scores[:, 1]


def dpo(replies: Replies, config: ObjectiveConfig) -> tuple[Tensor, Tensor]:
    """Return each pair's loss, and each reply's reward."""
    rewards = config.preference_beta * (replies.logprobs - replies.reference)
    return -F.logsigmoid(_margin(rewards)), rewards


def ipo(replies: Replies, config: ObjectiveConfig) -> tuple[Tensor, Tensor]:
    """Return each pair's loss, and each reply's reward. As in TRL, only the loss divides by the lengths."""
    ratios, beta = replies.logprobs - replies.reference, config.preference_beta
    return (_margin(ratios / replies.lengths) - 0.5 / beta).square(), beta * ratios


def simpo(replies: Replies, config: ObjectiveConfig) -> tuple[Tensor, Tensor]:
    """Return each pair's loss, and each reply's reward."""
    rewards = config.preference_beta * replies.logprobs / replies.lengths
    return -F.logsigmoid(_margin(rewards) - config.simpo_gamma), rewards


LOSSES: dict[str, Callable[[Replies, ObjectiveConfig], tuple[Tensor, Tensor]]] = {
    "dpo": dpo,
    "ipo": ipo,
    "simpo": simpo,
}


def reply_lengths(sample: Sample) -> tuple[int, int]:
    """Count the scored tokens on each side of a pair. A sample that only fills a batch has none."""
    start = sample.pair.rejected_start if sample.pair else 0
    return int((sample.labels[:start] >= 0).sum()), int((sample.labels[start:] >= 0).sum())


class PairObjective:
    """The `Objective` of one step or evaluation, on the pairs `indices` of `dataset`.

    A model that `has_loss_terms` has those divided by the objective's count, and they are sums over tokens. So a pair
    then counts as the mean pair's scored tokens, in both the loss and the count, which leaves their ratio as it is.
    """

    def __init__(
        self, config: ObjectiveConfig, dataset: Dataset, indices: range, context: ParallelContext, has_loss_terms: bool
    ) -> None:
        self._config, self._context = config, context
        self._unit, self._sft_weight = 1.0, 0.0
        if has_loss_terms or config.preference_sft_weight:
            lengths = np.array([reply_lengths(dataset[index]) for index in indices])
            pairs, chosen_tokens = int(np.count_nonzero(lengths[:, 0])) or 1, int(lengths[:, 0].sum()) or 1
            self._unit = (int(lengths.sum()) or 1) / pairs if has_loss_terms else 1.0
            # The cross-entropy is a mean over all the chosen tokens of `indices`, whichever micro-batch has them.
            self._sft_weight = config.preference_sft_weight * pairs / chosen_tokens
        # This rank's terms of the sums of `METRICS`, and then its count of pairs.
        self.sums = torch.zeros(len(METRICS) + 1, dtype=torch.float64, device=context.device)

    def __call__(self, logprobs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the summed loss of the batch's pairs, and their count. Only the first CP rank's are not zero."""
        replies = self._replies(logprobs, batch)
        losses, rewards = LOSSES[self._config.objective](replies, self._config)
        loss = self._unit * (losses - self._sft_weight * replies.logprobs[:, 0]).sum()
        if self._context.cp.rank:
            return loss - loss.detach(), torch.zeros_like(loss)
        if self._context.tp.rank == 0:
            margins = _margin(rewards)
            columns = [*rewards.T, margins, (margins > 0).double(), *replies.logprobs.T, torch.ones_like(margins)]
            self.sums += torch.stack(columns).detach().sum(1)
        return loss, torch.full_like(loss, self._unit * len(losses))

    def _replies(self, logprobs: Tensor, batch: Batch) -> Replies:
        places, sides = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        constants: list[tuple[tuple[float, float], tuple[int, int]]] = []  # Each pair's reference and lengths.
        for placed in batch.samples:
            if pair := placed.sample.pair:
                tokens, own_places = batch.scored_tokens(placed)
                places.append(own_places)
                sides.append(2 * len(constants) + (tokens >= pair.rejected_start))
                constants.append((pair.reference, reply_lengths(placed.sample)))
        reference, lengths = self._upload(np.array(constants, np.float64).reshape(-1, 2, 2)).unbind(1)
        own_places, own_sides = self._upload(np.stack([np.concatenate(places), np.concatenate(sides)]))
        values = logprobs.flatten().index_select(0, own_places).double()
        own = values.new_zeros(2 * len(constants)).index_add(0, own_sides, values).view(-1, 2)
        whole = self._context.cp.all_reduce(own.detach().clone(), blocking=True).wait() if constants else own.detach()
        # The value is that of all CP ranks, and the gradient goes to this rank's tokens.
        return Replies(whole + (own - own.detach()), reference, lengths)

    def _upload(self, array: NDArray[np.generic]) -> Tensor:
        tensor, device = torch.from_numpy(array), self._context.device
        # A copy from pageable memory would make the host wait for the device.
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def pair_metrics(sums: Tensor) -> dict[str, Tensor]:
    """Turn all ranks' `PairObjective.sums` into the means of `METRICS`."""
    return dict(zip(METRICS, sums[:-1] / sums[-1].clamp(min=1), strict=True))
