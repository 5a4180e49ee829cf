"""Megatron's blend of several datasets: item i comes from the one furthest behind its share."""

import hashlib
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megasp.data.cache import cached
from megasp.data.samples import Samples

_BLOCK = 1024


def _take(weights: NDArray[Any], taken: NDArray[Any], items: NDArray[Any]) -> NDArray[Any]:
    """Choose a dataset for each of `items`, and count it in that item's row of `taken`."""
    choices = (np.maximum(items, 1)[:, None] * weights - taken).argmax(1)
    taken[np.arange(len(items)), choices] += 1
    return choices


def block_counts(weights: NDArray[Any], size: int) -> NDArray[Any]:
    """How many items each dataset has given before each block.

    The rule is sequential, and a Python loop over a long run would take minutes. But it soon forgets a
    wrong start. So all blocks run side by side from guessed counts, and those that did not start where
    their predecessor ended run again. Block 0 starts right, so the result is exact.
    """
    firsts = np.arange(0, max(size, 1), _BLOCK)
    shares = firsts[:, None] * weights
    starts = np.floor(shares)
    starts += (starts - shares).argsort(1).argsort(1) < (firsts - starts.sum(1))[:, None]
    stale = np.arange(len(firsts) - 1)
    while len(stale):
        taken = starts[stale]
        for step in range(_BLOCK):
            _take(weights, taken, firsts[stale] + step)
        changed = stale[(taken != starts[stale + 1]).any(1)] + 1
        starts[stale + 1] = taken
        stale = changed[changed < len(firsts) - 1]
    return starts


class Blend:
    def __init__(self, members: Sequence[Samples], weights: Sequence[float], size: int, cache: Path | None) -> None:
        self._members, self._size, self._cache = members, size, cache
        self._weights = np.array(weights, np.float64) / np.sum(weights, dtype=np.float64)
        parts = [member.order_key for member in members], self._weights.tolist()
        self.order_key = hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
        self._block = lru_cache(maxsize=2)(self._expand)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> NDArray[np.int64]:
        member, sample = self._block(index // _BLOCK)[index % _BLOCK]
        # The rule may ask a member for a sample or two more than its share, which it may not have.
        return self._members[member][sample % len(self._members[member])]

    @cached_property
    def _counts(self) -> NDArray[Any]:
        key = hashlib.sha256(repr((self._weights.tolist(), self._size, _BLOCK)).encode()).hexdigest()[:32]
        return cached(self._cache, key, ["blend"], lambda: [block_counts(self._weights, self._size)])[0]

    def _expand(self, block: int) -> list[tuple[int, int]]:
        taken, items = self._counts[[block]], []
        for item in range(block * _BLOCK, min((block + 1) * _BLOCK, self._size)):
            (member,) = _take(self._weights, taken, np.array([item]))
            items.append((int(member), int(taken[0, member]) - 1))
        return items
