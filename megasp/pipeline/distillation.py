"""Defines the objectives of a student and of a teacher's pass, which need more of the head than the labels' logits."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megasp.mpu.distillation import NUM_STUDENT_STATS, Teacher, divergences, num_teacher_stats, top_logprobs
from megasp.mpu.output_head import HeadLosses, Targets
from megasp.pipeline.stage import Batch, PlacedSample


class HeadObjective(ABC):
    """An objective that the head computes itself, with its gradient, in one pass. Each is a sum over tokens."""

    parts: ClassVar[tuple[str, ...]] = ()  # The names of the loss's parts, which are reported beside it.

    @property
    @abstractmethod
    def num_softmax_stats(self) -> int:
        """Count the statistics of a token that travel between stages that share the head."""

    @abstractmethod
    def targets(self, batch: Batch) -> Targets:
        """Say what the head is to compute."""

    @abstractmethod
    def token_losses(self, result: HeadLosses, batch: Batch) -> list[Tensor]:
        """Return each token's loss [s, b] from the results of the last stage's head, and then each of its `parts`."""


@dataclass(frozen=True)
class Distillation(HeadObjective):
    """A student's loss: `weight` times its divergence from the teacher, and the rest of its cross-entropy."""

    weight: float
    parts = ("kd_loss", "lm_loss")

    @property
    def num_softmax_stats(self) -> int:
        return NUM_STUDENT_STATS

    def targets(self, batch: Batch) -> Targets:
        return batch.targets._replace(teacher=self._teacher(batch))

    def token_losses(self, result: HeadLosses, batch: Batch) -> list[Tensor]:
        divergence = divergences(result.softmax_stats, batch.labels, self._teacher(batch))
        return [self.weight * divergence + (1 - self.weight) * result.losses, divergence, result.losses]

    def _teacher(self, batch: Batch) -> Teacher:
        if batch.teacher:
            return batch.teacher._replace(weight=self.weight)
        no_ids = torch.full_like(batch.labels, -1).unsqueeze(-1)  # This rank has no scored token.
        return Teacher(no_ids, torch.zeros_like(no_ids, dtype=torch.float32), self.weight)


def with_teacher(batch: Batch) -> Batch:
    """Read the teacher's entries of the batch's samples, if they have any, and put them at their tokens' positions."""
    ids = logprobs = None
    for placed in batch.samples:
        if placed.sample.teacher is None:
            continue
        entries, positions = _scored(batch, placed)
        if not len(entries):
            continue
        top = placed.sample.teacher()
        if ids is None or logprobs is None:
            ids = np.full((batch.labels.numel(), top.ids.shape[1]), -1, np.int32)
            logprobs = np.zeros(ids.shape, np.float32)
        # Sequences that share a position share all before it, so the teacher has said the same of each.
        ids[positions], logprobs[positions] = top.ids[entries], top.logprobs[entries]
    if ids is None or logprobs is None:
        return batch
    shape = *batch.labels.shape, -1
    return batch._replace(teacher=Teacher(torch.from_numpy(ids).view(shape), torch.from_numpy(logprobs).view(shape)))


class Found(NamedTuple):
    """A teacher's entries for one micro-batch, on the host once the device has caught up."""

    batch: Batch  # Only its shape and its samples are kept.
    ids: Tensor  # [s * b, k]
    logprobs: Tensor

    def rows(self, first_sample: int) -> Tensor:
        """Return an int32 row for each scored token of each sample.

        It has the sample's number counted from `first_sample`, the token's number among that sample's scored ones,
        k ids, and the bits of k log-probabilities in fp32.
        """
        parts = [np.empty((0, 3), np.int64)]
        for placed in self.batch.samples:
            entries, positions = _scored(self.batch, placed)
            parts.append(np.stack([np.full_like(entries, placed.number - first_sample), entries, positions], axis=1))
        table = torch.from_numpy(np.concatenate(parts))
        at = table[:, 2]
        return torch.cat([table[:, :2].int(), self.ids[at], self.logprobs[at].view(torch.int32)], dim=1)


@dataclass(frozen=True)
class TopLogits(HeadObjective):
    """A teacher's pass, whose loss is the cross-entropy. A rank that `collects` adds its entries to `found`."""

    top_k: int
    collects: bool
    found: list[Found] = field(default_factory=list)

    @property
    def num_softmax_stats(self) -> int:
        return num_teacher_stats(self.top_k)

    def targets(self, batch: Batch) -> Targets:
        return batch.targets._replace(top_k=self.top_k)

    def token_losses(self, result: HeadLosses, batch: Batch) -> list[Tensor]:
        if self.collects:
            ids, logprobs = top_logprobs(result.softmax_stats.flatten(0, 1))
            shape = batch.ids.to("meta")
            bare = Batch(
                shape, shape, shape, batch.seq_length, samples=batch.samples, own_positions=batch.own_positions
            )
            self.found.append(Found(bare, *(x.to("cpu", non_blocking=True) for x in (ids, logprobs.float()))))
        return [result.losses]


def _scored(batch: Batch, placed: PlacedSample) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return which of a sample's scored tokens this rank has, counted among those alone, and their flat positions."""
    tokens, positions = batch.scored_tokens(placed)
    return np.cumsum(placed.sample.labels >= 0)[tokens] - 1, positions
