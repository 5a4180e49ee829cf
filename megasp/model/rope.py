"""Rotary position embeddings (RoPE), and the ways to stretch them over a longer context."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import torch
from torch import Tensor

from megasp.kernels.fusible_ops import Rotation
from megasp.kernels.gemm import accumulation_dtype


class RopeScaling(Protocol):
    def stretch(self, rope: "RopeSpec", pair: int, seq_length: int) -> float:
        """Return the factor by which a pair of channels turns more slowly."""


@dataclass(frozen=True)
class RopeSpec:
    """Describes RoPE.

    Channels i and i + size/2 of each head are a pair, which turns by base^(-2i/size) radians a position.
    """

    size: int  # The head's first so many channels are rotated.
    base: float = 10000.0
    scaling: RopeScaling | None = None
    amplitude: float = 1.0  # Multiplies cos and sin.
    turning_share: float = 1.0  # Of the pairs. The others, which would be the slowest, stand still.

    def frequency(self, pair: int) -> float:
        """Return a pair's radians for each position, before any scaling."""
        return float(self.base ** (-2 * pair / self.size))

    def frequencies(self, seq_length: int) -> list[float]:
        stretch = self.scaling.stretch if self.scaling else lambda *_: 1
        turning = int(self.turning_share * self.size // 2)
        frequencies = [self.frequency(pair) / stretch(self, pair, seq_length) for pair in range(turning)]
        return frequencies + [0.0] * (self.size // 2 - turning)

    def rotation(self, positions: Tensor, seq_length: int, dtype: torch.dtype) -> Rotation:
        """Compute the tables for `positions`, which is [s, b or 1].

        Angles are in float64: fp32 is off by 0.008 radians at position 131,072.
        """
        angles = positions[:, :, None, None] * _frequencies_on(positions.device, self, seq_length)
        tables = angles.cos(), angles.sin()
        if self.amplitude != 1:
            tables = tables[0] * self.amplitude, tables[1] * self.amplitude
        return Rotation(*(table.to(accumulation_dtype(dtype)) for table in tables))


@lru_cache(maxsize=16)  # An upload makes the host wait for the device.
def _frequencies_on(device: torch.device, rope: RopeSpec, seq_length: int) -> Tensor:
    return torch.tensor(rope.frequencies(seq_length), dtype=torch.float64, device=device)


def _blend(factor: float, kept: float) -> float:
    """Return the stretch of a frequency whose share `kept`, from 0 to 1, stays. The rest is divided by `factor`."""
    kept = min(max(kept, 0), 1)
    return 1 / (kept + (1 - kept) / factor)


@dataclass(frozen=True)
class LinearScaling:
    """Stretches all pairs alike, which is position interpolation."""

    factor: float

    def stretch(self, rope: RopeSpec, pair: int, seq_length: int) -> float:
        return self.factor


@dataclass(frozen=True)
class Llama3Scaling:
    """Stretches the pairs that make few turns within the original context, and not those that make many."""

    factor: float
    original_context: int
    low_freq_factor: float
    high_freq_factor: float

    def stretch(self, rope: RopeSpec, pair: int, seq_length: int) -> float:
        turns = self.original_context * rope.frequency(pair) / (2 * math.pi)
        return _blend(self.factor, kept=(turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor))


@dataclass(frozen=True)
class YarnScaling:
    """Stretches the slow pairs, on a ramp that is linear in the pair's index from `beta_fast` turns to `beta_slow`."""

    factor: float
    original_context: int
    beta_fast: float
    beta_slow: float
    truncate: bool  # Round the ramp's ends outwards.

    def stretch(self, rope: RopeSpec, pair: int, seq_length: int) -> float:
        def pair_that_makes(turns: float) -> float:
            return rope.size * math.log(self.original_context / (2 * math.pi * turns)) / (2 * math.log(rope.base))

        start, end = pair_that_makes(self.beta_fast), pair_that_makes(self.beta_slow)
        if self.truncate:
            start, end = math.floor(start), math.ceil(end)
        start, end = max(start, 0), min(end, rope.size - 1)  # Published models were trained with these bounds.
        return _blend(self.factor, kept=1 - (pair - start) / (end - start or 0.001))


@dataclass(frozen=True)
class LongRopeScaling:
    """Stretches each pair by its own factor.

    The sequence length chooses the list, so that no split of a batch changes it.
    """

    original_context: int
    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]

    def stretch(self, rope: RopeSpec, pair: int, seq_length: int) -> float:
        return (self.long_factors if seq_length > self.original_context else self.short_factors)[pair]
