"""A rank's share of each micro-batch. Which samples make a step does not depend on the layout."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megasp.data._datasets import UNSCORED, Dataset
from megasp.kernels._random import token_keys
from megasp.model._decoder import Batch
from megasp.mpu._context import ParallelContext
from megasp.training._job import Job


class MicroBatches:
    """The samples `numbers` of `dataset`. Unscored samples fill a short last micro-batch."""

    def __init__(self, job: Job, context: ParallelContext, dataset: Dataset, numbers: range, dropout: bool) -> None:
        self._job, self._context, self._dataset, self._numbers = job, context, dataset, numbers
        self._dropout = dropout and job.model.hidden_dropout > 0

    def __len__(self) -> int:
        return -(-len(self._numbers) // self._job.micro_batch_samples)

    def __getitem__(self, micro_batch: int) -> Batch:
        job, place = self._job, self._context.place
        first = self._numbers.start + micro_batch * job.micro_batch_samples
        numbers = [first + offset for offset in place.stage.samples(job.micro_batch_samples)[place.dp_rank]]
        data = job.options.data
        ids = np.zeros((data.seq_length, len(numbers)), np.int64)
        labels = np.full_like(ids, UNSCORED)
        starts: list[tuple[int, ...]] = [()] * len(numbers)
        for column, number in enumerate(numbers):
            if number in self._numbers and (place.stage.first or place.stage.last):
                ids[:, column], labels[:, column] = self._dataset[number]
            if number in self._numbers and self._dataset.eod is not None:
                starts[column] = self._dataset.starts(number)
        # Labels and positions are made for whole samples, and only then cut to this context rank's tokens.
        runs = place.stage.positions(data.seq_length)[place.cp_rank]
        mine = np.concatenate([np.arange(run.start, run.stop) for run in runs])
        positions = mine[:, None]
        if data.reset_position_ids:
            positions = np.stack([mine - np.array((0, *s))[np.searchsorted(s, mine, "right")] for s in starts], axis=1)
        keys = None
        if self._dropout:
            seed = job.options.run.seed
            keys = self._upload(np.stack([token_keys(seed, n, data.seq_length)[mine] for n in numbers], axis=1))
        return Batch(
            ids=self._upload(ids[mine]),
            labels=self._upload(labels[mine]),
            positions=self._upload(positions),
            seq_length=data.seq_length,
            dropout_keys=keys,
            starts=tuple(starts) if data.reset_attention_mask and any(starts) else None,
        )

    def _upload(self, values: NDArray[np.int64]) -> Tensor:
        tensor, device = torch.from_numpy(values), self._context.device
        # A copy from pageable memory would make the host wait for the device.
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
