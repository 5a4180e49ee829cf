"""Decides what a split keeps of a file's conversations, where some are too long or have nothing to score."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megasp.config.data import DataConfig
from megasp.data.chat.encoder import Tokens
from megasp.data.chat.tokenized import TokenizedFile
from megasp.data.tokens.sources import Share
from megasp.errors import ConfigError

MOST_LOST = 0.1  # Of the scored tokens, unless --sft-overlong is given.


class Selection(NamedTuple):
    """Lists the sequences that one file gives to a split, and counts what is lost."""

    file: TokenizedFile
    rows: range
    kept: NDArray[np.int64]  # Its sequences that are used.
    lengths: NDArray[np.int64]  # Of those, after any cut.
    too_long: NDArray[np.int64]  # Rows.
    unscored: NDArray[np.int64]  # Rows that have nothing to score, or nothing within --seq-length.
    scored: int  # Tokens, in all of its rows.
    lost: int  # Those among them that are cut off or left out.


def rows_of(file: TokenizedFile, share: Share) -> range:
    """Return the rows of `file` that make up `share` of it."""
    return range(*(round(edge * len(file.lines)) for edge in share))


def select(file: TokenizedFile, share: Share, config: DataConfig, version: int) -> Selection:
    """Take `share` of the rows of `file`, and cut or drop those that are too long."""
    limit = config.seq_length + 1  # The last token is only a label.
    rows = rows_of(file, share)
    first, stop = file.sequences["row"].searchsorted([rows.start, rows.stop])
    own = file.sequences[first:stop]
    is_long = own["length"] > limit
    lengths, scored = np.where(is_long, 0, own["length"]), np.where(is_long, 0, own["scored"])
    if config.sft_overlong in ("drop", "error"):
        is_kept, accounted = ~np.isin(own["row"], own["row"][is_long]), own["row"]  # With all its sequences.
    else:
        for index in np.flatnonzero(is_long & (own["first_scored"] < limit)):
            tokens = file.read(first + index)
            lengths[index] = _whole_replies(tokens, limit) if version > 1 else limit
            scored[index] = np.count_nonzero(tokens[: lengths[index]] >= 0)
        is_kept = lengths > 0
        accounted = own["row"][is_kept]
    total = int(own["scored"].sum())
    return Selection(
        file,
        rows,
        kept=first + np.flatnonzero(is_kept),
        lengths=lengths[is_kept],
        too_long=np.unique(own["row"][is_long]),
        unscored=np.setdiff1d(np.arange(rows.start, rows.stop), accounted),
        scored=total,
        lost=total - int(scored[is_kept].sum()),
    )


def _whole_replies(tokens: Tokens, limit: int) -> int:
    """Return the length up to the last reply that ends within `limit` tokens, or 0. There are more than `limit`."""
    is_scored = tokens[: limit + 1] >= 0
    ends = np.flatnonzero(is_scored[:-1] & ~is_scored[1:])
    return int(ends[-1]) + 1 if len(ends) else 0


def check_losses(split: str, parts: Sequence[Selection], config: DataConfig, version: int, may_stop: bool) -> None:
    """Count the conversations that cannot be used as they are, and stop if the flags or the loss call for it."""
    if found := _count(
        split, parts, [part.too_long for part in parts], f"longer than --seq-length {config.seq_length}"
    ):
        if config.sft_overlong == "error":
            raise ConfigError(f"{found}. Remove them, or give --sft-overlong drop.")
        lost = sum(part.lost for part in parts) / sum(part.scored for part in parts)
        if config.sft_overlong is None and lost > MOST_LOST and may_stop and version > 1:
            raise ConfigError(
                f"{found}. Cutting each after its last whole reply would lose {lost:.1%} of the scored tokens. Raise "
                "--seq-length, or accept the loss with --sft-overlong truncate or --sft-overlong drop."
            )
        cut = "Each is cut after its last whole reply" if version > 1 else "Their ends are cut off"
        action = "They are left out" if config.sft_overlong == "drop" else cut
        warnings.warn(f"{found}. {action}, which loses {lost:.1%} of the scored tokens.", stacklevel=1)
    if found := _count(split, parts, [part.unscored for part in parts], "without a token to score"):
        if config.sft_unscored == "error":
            raise ConfigError(f"{found}. Remove them, or give --sft-unscored drop.")
        warnings.warn(f"{found}. They are left out (--sft-unscored drop).", stacklevel=1)


def _count(split: str, parts: Sequence[Selection], rows: list[NDArray[np.int64]], fault: str) -> str:
    """Say how many `rows` of each part have the `fault`, and where the first is. Return "" if none has."""
    if not (count := sum(map(len, rows))):
        return ""
    first = next(part.file.place(own[0]) for part, own in zip(parts, rows, strict=True) if len(own))
    total = sum(len(part.rows) for part in parts)
    return f"{count:,} of {total:,} {split} conversations are {fault}, the first at {first}"
