"""Builds the datasets that the data flags name under --objective dpo, ipo or simpo. A sample is one preference pair.

Each side of a file is tokenized and cached as a file of conversations would be. The engine later finds the tokens that
the two sides share.
"""

import hashlib
import warnings
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megasp.config.data import DataConfig
from megasp.data.cache import cached_once
from megasp.data.chat.datasets import ChatFiles, ChatSource, cache_folder, sample_of
from megasp.data.chat.encoder import ChatEncoder, Tokens, ids_of
from megasp.data.chat.pair_formats import SIDES
from megasp.data.chat.preview import preview
from megasp.data.chat.selection import MOST_LOST, rows_of
from megasp.data.chat.tokenized import TokenizedFile
from megasp.data.dataset import Pair, Sample, key_of
from megasp.data.tokens.datasets import Split
from megasp.data.tokens.sources import Share
from megasp.errors import ConfigError

Rows = NDArray[np.int64]


class _Side:
    """One side of a file's pairs. A row has one sequence, several if the template rewrites replies, or none."""

    def __init__(self, file: TokenizedFile) -> None:
        self.file, rows, count = file, file.sequences["row"], len(file.lines)
        self._bounds = rows.searchsorted(np.arange(count + 1))
        self.tokens = np.diff(file.starts[self._bounds])  # Of each row, like the next two.
        self.scored = np.bincount(rows, file.sequences["scored"], count).astype(np.int64)
        self.longest = np.zeros(count, np.int64)
        np.maximum.at(self.longest, rows, file.sequences["length"])

    def read(self, row: int) -> list[Tokens]:
        return [self.file.read(sequence) for sequence in range(self._bounds[row], self._bounds[row + 1])]


class _Part(NamedTuple):
    """Sorts the rows that one file gives to a split."""

    chosen: _Side
    rejected: _Side
    rows: range
    kept: Rows
    too_long: Rows
    unscored: Rows
    alike: Rows


def _select(chosen: _Side, rejected: _Side, share: Share, seq_length: int) -> _Part:
    span = rows_of(chosen.file, share)
    rows = np.arange(span.start, span.stop)
    unscored = (chosen.scored[rows] == 0) | (rejected.scored[rows] == 0)
    # A sequence's last token is only a label.
    too_long = ~unscored & (np.maximum(chosen.longest[rows], rejected.longest[rows]) > seq_length + 1)
    alike = ~unscored & ~too_long & (chosen.tokens[rows] == rejected.tokens[rows])
    for at in np.flatnonzero(alike):
        alike[at] = np.array_equal(np.concatenate(chosen.read(rows[at])), np.concatenate(rejected.read(rows[at])))
    kept = rows[~(unscored | too_long | alike)]
    return _Part(chosen, rejected, span, kept, rows[too_long], rows[unscored], rows[alike])


class PairDataset:
    """Samples that each hold the chosen side's sequences, and then the rejected side's."""

    def __init__(self, name: str, parts: Sequence[_Part], cache: Path) -> None:
        self.name, self._parts, self._cache = name, parts, cache
        self._part_of = np.repeat(np.arange(len(parts)), [len(part.kept) for part in parts])
        self._rows = np.concatenate([part.kept for part in parts])
        self.samples_per_epoch = len(self._rows)
        self.order_key = key_of("pairs", self._rows)
        self.tokens_key = key_of([(part.chosen.file.key, part.rejected.file.key) for part in parts], self._rows)
        # Each side's summed log-probability under the reference model. `training/reference.py` fills it in.
        self.reference = np.full((len(self), 2), np.nan)

    def __len__(self) -> int:
        return self.samples_per_epoch

    def __getitem__(self, index: int) -> Sample:
        index %= len(self)
        chosen, rejected = self._sides(index)
        pair = Pair(sum(len(tokens) - 1 for tokens in chosen), tuple(self.reference[index]))
        return sample_of(chosen + rejected)._replace(pair=pair)

    @cached_property
    def keys(self) -> NDArray[np.int64]:
        """Return a hash of each pair's tokens and masks, by which a run finds its stored reference in any file."""

        def key(index: int) -> bytes:
            digest = hashlib.blake2b(digest_size=8)
            for side in self._sides(index):
                digest.update(np.array([len(side), *map(len, side)], "<i8").data)
                digest.update(np.concatenate(side).astype("<i4").data)
            return digest.digest()

        def build(_: object) -> list[NDArray[np.int64]]:
            return [np.frombuffer(b"".join(map(key, range(len(self)))), "<i8")]

        return cached_once(self._cache, f"pairs-{self.tokens_key}", ("keys",), build)[0]

    @cached_property
    def scored(self) -> NDArray[np.int64]:
        """Return how many tokens each side of each pair scores: [pairs, 2]."""
        by_part = [np.stack([part.chosen.scored, part.rejected.scored], 1)[part.kept] for part in self._parts]
        return np.concatenate(by_part)

    def _sides(self, index: int) -> tuple[list[Tokens], list[Tokens]]:
        part, row = self._parts[self._part_of[index]], self._rows[index]
        return part.chosen.read(row), part.rejected.read(row)

    def describe(self) -> str:
        """Count the pairs and their replies' tokens, for the log."""
        rows = sum(len(part.rows) for part in self._parts)
        text = f"{len(self):,} pairs" if len(self) == rows else f"{len(self):,} of {rows:,} pairs"
        chosen, rejected = self.scored.mean(0)
        return f"{text}, whose chosen replies average {chosen:.1f} tokens and whose rejected ones {rejected:.1f}"

    def preview(self, encoder: ChatEncoder) -> str:
        """Show both sides of the first pair, with the scored tokens marked."""
        place, lines = self._parts[self._part_of[0]].chosen.file.place(self._rows[0]), []
        for name, side in zip(SIDES, self._sides(0), strict=True):
            for tokens in side:
                lines.append(f"{place}, {name}: {(tokens >= 0).sum()} of {len(tokens)} tokens are scored")
                lines += preview(ids_of(tokens).tolist(), (tokens >= 0).tolist(), encoder.decode)
        return "\n".join(lines)


class PairFiles(ChatFiles):
    """Opens the files of preference pairs that the data flags name."""

    def _encoders(self) -> list[ChatEncoder]:
        return [self._encoder.of_side(side) for side in SIDES]

    def _samples(self, split: Split, name: str, source: ChatSource, is_main: bool) -> PairDataset:
        config, parts = self._config, []
        for path in source.paths:
            chosen, rejected = map(_Side, self._files(path))
            parts.append(_select(chosen, rejected, source.share, config.seq_length))
        _check_left_out(split, parts, config, is_main)
        if not any(len(part.kept) for part in parts):
            is_long = any(len(part.too_long) for part in parts)
            fix = "Raise --seq-length." if is_long else "Give each pair two different replies."
            raise ConfigError(f"No {split} pair of {name:.200} is left. {fix}")
        return PairDataset(name, parts, cache_folder(config))


def _check_left_out(split: Split, parts: Sequence[_Part], config: DataConfig, may_stop: bool) -> None:
    """Count and name the pairs that cannot be used, and stop if the flags or their number call for it."""
    total = sum(len(part.rows) for part in parts)

    def count(rows: list[Rows], fault: str) -> str:
        places = [part.chosen.file.place(own[0]) for part, own in zip(parts, rows, strict=True) if len(own)]
        return f"{sum(map(len, rows)):,} of {total:,} {split} pairs {fault}, the first at {places[0]}" if places else ""

    too_long = [part.too_long for part in parts]
    if found := count(too_long, f"have a side that is longer than --seq-length {config.seq_length}"):
        is_many = sum(map(len, too_long)) > MOST_LOST * total and may_stop
        if config.sft_overlong == "error" or (config.sft_overlong is None and is_many):
            raise ConfigError(f"{found}. Raise --seq-length, or leave them out with --sft-overlong drop.")
        warnings.warn(f"{found}. They are left out.", stacklevel=1)
    unscored = count([part.unscored for part in parts], "have a side without a token to score")
    for found in filter(None, [unscored, count([part.alike for part in parts], "have the same reply on both sides")]):
        if config.sft_unscored == "error":
            raise ConfigError(f"{found}. Remove them, or give --sft-unscored drop.")
        warnings.warn(f"{found}. They are left out (--sft-unscored drop).", stacklevel=1)
