"""Estimates the work of sequences of any length, attention included."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megasp.cost.costs import Workload


class SequenceCosts(NamedTuple):
    """The FLOPs of a sequence's average token, forward and backward, at a few lengths.

    Under full attention that figure is linear in the length, so interpolating is exact.
    """

    lengths: tuple[int, ...]  # Ascending, from 1.
    flops_per_token: tuple[float, ...]

    @classmethod
    def of(cls, workload: Workload) -> "SequenceCosts":
        """Ask the model's own blocks, which know their windows and their other kinds of attention."""
        longest = workload.seq_length
        lengths = sorted({1, *(-(-longest // 2**halvings) for halvings in range(8))})
        flops = [replace(workload, seq_length=length, samples=1).flops_per_token for length in lengths]
        return cls(tuple(lengths), tuple(flops))

    @property
    def token(self) -> float:
        """The FLOPs of a token that attends only to itself, which is about what one of padding costs."""
        return self.flops_per_token[0]

    def prefix(self, length: ArrayLike) -> NDArray[np.float64]:
        """Return the FLOPs of a sequence's first `length` tokens."""
        return np.multiply(length, np.interp(length, self.lengths, self.flops_per_token))  # type: ignore[arg-type]
