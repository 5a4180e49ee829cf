"""Passes over data that has an end, each in a new order."""

import hashlib
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megasp.data.dataset import EMPTY, Dataset, Sample


class Epochs:
    """`dataset` over and over. Empty samples fill each epoch's last batch, so that epochs never share one."""

    def __init__(self, dataset: Dataset, batch_size: int, seed: int) -> None:
        self._dataset, self._seed = dataset, seed
        self.samples_per_epoch = -(-len(dataset) // batch_size) * batch_size
        identity = ("epochs", dataset.order_key, self.samples_per_epoch, seed)
        self.order_key = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
        self.tokens_key = dataset.tokens_key
        self._order = lru_cache(maxsize=2)(self._shuffle)

    def __len__(self) -> int:
        return self.samples_per_epoch

    def __getitem__(self, index: int) -> Sample:
        epoch, position = divmod(index, self.samples_per_epoch)
        order = self._order(epoch)
        return self._dataset[int(order[position])] if position < len(order) else EMPTY

    def _shuffle(self, epoch: int) -> NDArray[Any]:
        # NumPy keeps the streams of `RandomState` fixed across releases, so a resumed run gets the same order.
        return np.random.RandomState([self._seed, epoch]).permutation(len(self._dataset))
