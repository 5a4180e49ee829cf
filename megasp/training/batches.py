"""A rank's share of each micro-batch. Which samples make a step does not depend on the layout."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megasp.config.base import ConfigError
from megasp.data.datasets import UNSCORED, Dataset
from megasp.kernels.rng import token_keys
from megasp.model.decoder import Batch
from megasp.mpu.context import ParallelContext
from megasp.training.job import Job


class _Place(NamedTuple):
    """The micro-batch that starts at sample `first`, of a pass over the samples `numbers`."""

    dataset: Dataset
    numbers: range
    first: int
    dropout: bool


class MicroBatches:
    """A thread reads one micro-batch ahead. Unscored samples fill a short last one.

    They also stand in for a micro-batch that cannot be read, so that the rank stays in step with the others until all
    can learn of the `fault`.
    """

    def __init__(self, job: Job, context: ParallelContext) -> None:
        self._job, self._context = job, context
        self._reader = ThreadPoolExecutor(1, "megasp reader")
        self._next: tuple[_Place, Future[Batch]] | None = None
        self.fault: str | None = None

    def start(self, dataset: Dataset, numbers: range, dropout: bool) -> int:
        """Go to the samples `numbers`, and return how many micro-batches they make."""
        place = _Place(dataset, numbers, numbers.start, dropout and self._job.model.hidden_dropout > 0)
        if self._next is None or self._next[0] != place:
            self._next = place, self._reader.submit(self._read, *place)
        return -(-len(numbers) // self._job.micro_batch_samples)

    def take(self) -> Batch:
        assert self._next is not None
        (dataset, numbers, first, dropout), reading = self._next
        first += self._job.micro_batch_samples
        if first not in numbers:  # The next step most likely takes the next samples.
            numbers, first = range(numbers.stop, numbers.stop + len(numbers)), numbers.stop
        place = _Place(dataset, numbers, first, dropout)
        self._next = place, self._reader.submit(self._read, *place)
        try:
            batch = reading.result()
        except (ConfigError, OSError) as error:
            self.fault = self.fault or str(error)
            batch = self._read(dataset, range(0), first, dropout)
        return Batch._make(self._upload(x) if isinstance(x, Tensor) else x for x in batch)

    def _read(self, dataset: Dataset, scored: range, first: int, dropout: bool) -> Batch:
        job, place = self._job, self._context.place
        numbers = [first + offset for offset in place.stage.samples(job.micro_batch_samples)[place.dp_rank]]
        data = job.options.data
        ids = np.zeros((data.seq_length, len(numbers)), np.int64)
        labels = np.full_like(ids, UNSCORED)
        starts: list[tuple[int, ...]] = [()] * len(numbers)
        for column, number in enumerate(numbers):
            if number in scored and place.stage.reads_tokens:
                inputs, targets = dataset[number]  # The last of a full pass may be short.
                ids[: len(inputs), column], labels[: len(inputs), column] = inputs, targets
            if number in scored and dataset.eod is not None:
                starts[column] = dataset.starts(number)
        # Labels and positions are made for whole samples, and only then cut to this context rank's tokens.
        runs = place.stage.positions(data.seq_length)[place.cp_rank]
        mine = np.concatenate([np.arange(run.start, run.stop) for run in runs])
        positions = mine[:, None]
        if data.reset_position_ids:
            positions = np.stack([mine - np.array((0, *s))[np.searchsorted(s, mine, "right")] for s in starts], axis=1)
        keys = None
        if dropout:
            seed = job.options.run.seed
            keys = torch.from_numpy(np.stack([token_keys(seed, n, data.seq_length)[mine] for n in numbers], axis=1))
        return Batch(
            ids=torch.from_numpy(ids[mine]),
            labels=torch.from_numpy(labels[mine]),
            positions=torch.from_numpy(positions),
            seq_length=data.seq_length,
            dropout_keys=keys,
            starts=tuple(starts) if data.reset_attention_mask and any(starts) else None,
        )

    def _upload(self, tensor: Tensor) -> Tensor:
        device = self._context.device
        # A copy from pageable memory would make the host wait for the device.
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
