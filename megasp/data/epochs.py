"""Repeats data that has an end, each time in a new order."""

import math
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from megasp.config.base import Section
from megasp.data.dataset import EMPTY, Dataset, Sample, key_of


class EpochPlace(Section):
    """Records where a run was in its epochs when it took its present batch size."""

    batch_size: int = Field(gt=0)
    since: int = Field(default=0, ge=0)  # The samples that it had consumed, empty ones included.
    epoch: int = Field(default=0, ge=0)
    position: int = Field(default=0, ge=0)  # In that epoch.


class Epochs:
    """Repeats `dataset`. Empty samples fill each epoch's last batch, so that epochs never share one."""

    def __init__(self, dataset: Dataset, seed: int, place: EpochPlace) -> None:
        self.dataset, self._seed, self.place = dataset, seed, place
        self.samples_per_epoch = self._in_whole_batches(len(dataset))
        self._first_end = place.since + self._in_whole_batches(max(len(dataset) - place.position, 0))
        identity: tuple[object, ...] = ("epochs", dataset.order_key, self.samples_per_epoch, seed)
        if place.since:
            identity += (place.since, place.epoch, place.position)
        self.order_key = key_of(identity)
        self.tokens_key = dataset.tokens_key
        self._order = lru_cache(maxsize=2)(self._shuffle)

    def __len__(self) -> int:
        return self.samples_per_epoch

    def __getitem__(self, index: int) -> Sample:
        epoch, position = self._locate(index)
        order = self._order(epoch)
        return self.dataset[int(order[position])] if position < len(order) else EMPTY

    def has_full_rows(self, indices: range) -> bool:
        """Tell whether these samples are all full rows of `dataset`, with no empty one among them."""
        has_full_rows = getattr(self.dataset, "has_full_rows", None)
        if not (has_full_rows and has_full_rows(range(len(self.dataset)))):
            return False
        (epoch, _), (last_epoch, last) = self._locate(indices.start), self._locate(indices.stop - 1)
        return epoch == last_epoch and last < len(self.dataset)

    def items(self, samples: range) -> NDArray[np.int64]:
        """Return the distinct items of `dataset` that these samples read, in the order in which they first come."""
        parts, index = [np.zeros(0, np.int64)], samples.start
        while index < samples.stop and len(parts) <= 2:  # The second epoch is whole, if another follows it.
            epoch, position = self._locate(index)
            parts.append(self._order(epoch)[position : position + samples.stop - index])
            index = self.samples_in(epoch + 1)
        items = np.concatenate(parts)
        return items[np.sort(np.unique(items, return_index=True)[1])]

    def samples_in(self, epochs: float) -> int:
        """Count the samples that a run has consumed at the end of this many epochs."""
        later = round((epochs - 1 - self.place.epoch) * self.samples_per_epoch, 6)  # 0.1 * 30 is a little above 3.
        return self._first_end + math.ceil(later)

    def first_epoch(self) -> "Epochs":
        """Return each item once, in the order of the first epoch, which no batch size changes."""
        return Epochs(self.dataset, self._seed, EpochPlace(batch_size=1))

    def in_first_epoch(self, index: int) -> int | None:
        """Return where `first_epoch` has the run's sample `index`, or None if that is an empty one."""
        epoch, position = self._locate(index)
        order = self._order(epoch)
        return int(self._first_positions[order[position]]) if position < len(order) else None

    def items_within(self, samples: int) -> int:
        """Count the distinct items among the run's first `samples`."""
        epoch, position = self._locate(samples)
        return len(self.dataset) if epoch else min(position, len(self.dataset))

    @cached_property
    def _first_positions(self) -> NDArray[Any]:
        return np.argsort(self._shuffle(0))

    def with_batch_size(self, batch_size: int, consumed: int) -> "Epochs":
        """Go on at the same item after `consumed` samples, in batches of `batch_size`."""
        if batch_size == self.place.batch_size:
            return self
        epoch, position = self._locate(consumed)
        place = EpochPlace(batch_size=batch_size, since=consumed, epoch=epoch, position=position)
        return Epochs(self.dataset, self._seed, place)

    def _locate(self, index: int) -> tuple[int, int]:
        """Return the epoch of the run's sample `index`, and its position there."""
        if index < self._first_end:
            return self.place.epoch, self.place.position + max(index - self.place.since, 0)
        later, position = divmod(index - self._first_end, self.samples_per_epoch)
        return self.place.epoch + 1 + later, position

    def _in_whole_batches(self, samples: int) -> int:
        return -(-samples // self.place.batch_size) * self.place.batch_size

    def _shuffle(self, epoch: int) -> NDArray[Any]:
        # NumPy keeps the streams of `RandomState` fixed across releases, so a resumed run gets the same order.
        return np.random.RandomState([self._seed, epoch]).permutation(len(self.dataset))
