"""Reads a user's own data: anything with `len` and indexing, whose items are like those of `transformers`."""

import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megasp.config.data import DataConfig
from megasp.data.dataset import EMPTY, UNSCORED, Sample
from megasp.errors import ConfigError, DataError

_FINGERPRINT_ITEMS = 64
_SCORING_MASKS = ("completion_mask", "assistant_masks")  # As TRL and `apply_chat_template` write them.
_LIKE_A_MASK = re.compile(r"(^|[_\W])(masks?|weights?|advantages?|loss_scale)($|[_\W])|(mask|weight)s?$", re.IGNORECASE)
# Of those, the fields that are read, and one that tokenizers add, which says nothing of the loss.
_KNOWN_MASKS = (*_SCORING_MASKS, "attention_mask", "loss_weights", "special_tokens_mask")


class UserDataset:
    """Checks each item as it is read, and shifts its labels. `name` is the argument that gave `items`.

    A run that began in checkpoint format 4 or earlier goes on without `reads_seq_lengths`, as it was trained. With
    `has_own_fields`, the user's loss may read fields that look like masks or weights, so they are not refused.
    """

    def __init__(
        self,
        items: Any,
        name: str,
        config: DataConfig,
        vocab_size: int,
        reads_seq_lengths: bool = True,
        has_own_fields: bool = False,
    ) -> None:
        indexable = hasattr(items, "__len__") and hasattr(items, "__getitem__")
        if not indexable or isinstance(items, str | bytes | Mapping):
            raise ConfigError(
                f"{name} is a {type(items).__name__}. Give something with `len` and integer indexing, such as a list "
                "or one split of a datasets.Dataset, whose items have `input_ids`."
            )
        if not len(items):
            raise ConfigError(f"{name} is empty. Give it at least one item.")
        if config.eod_mask_loss:
            raise ConfigError(
                f"--eod-mask-loss is for token files. In {name}, put -100 in `labels`, and drop the flag."
            )
        self._items, self._name, self._config, self._vocab_size = items, name, config, vocab_size
        self._reads_seq_lengths, self._has_own_fields = reads_seq_lengths, has_own_fields
        self.samples_per_epoch = len(items)
        self.order_key = f"{len(items)} items"

    @cached_property
    def tokens_key(self) -> str:
        """Return a checksum of evenly spaced items."""
        checksum = 0
        for index in _spread(len(self)):
            sample = self[index]
            checksum = zlib.crc32(np.concatenate([sample.input_ids, sample.labels]).astype("<i4").data, checksum)
            if sample.weights is not None:
                checksum = zlib.crc32(sample.weights.astype("<f4").data, checksum)
        return f"{checksum:08x}"

    def __len__(self) -> int:
        return self.samples_per_epoch

    def __getitem__(self, index: int) -> Sample:
        index %= len(self)
        try:
            return self._sample(self._items[index])
        except DataError as error:
            raise DataError(f"{self._name}[{index}] {error}") from None
        except Exception as error:  # The user's code may raise anything, and all ranks must hear of it.
            raise DataError(f"{self._name}[{index}] cannot be read: {error!r}. Repair that item.") from error

    def padding(self, index: int) -> tuple[int, int]:
        """Count the places of an item's `input_ids[1:]` that lie before its sample's labels, and all of its places."""
        item = self._items[index]
        length = len(_field(item, "input_ids"))
        kept = range(length)[_unpadded(_integers(item, "attention_mask", length), length)]
        return kept.start, max(length - 1, 0)

    def _sample(self, item: Any) -> Sample:
        ids = _integers(item, "input_ids")
        if ids is None:
            raise DataError("has no `input_ids`. Tokenize the data, so that each item is like {'input_ids': [5, 9]}.")
        labels = _integers(item, "labels", len(ids))
        labels = ids if labels is None else labels
        for key in _SCORING_MASKS:
            if (mask := _integers(item, key, len(ids))) is not None:
                labels = np.where(mask, labels, UNSCORED)
        if not self._has_own_fields:
            _check_all_masks_are_read(item)
        weights = _loss_weights(item, len(ids))
        kept = _unpadded(_integers(item, "attention_mask", len(ids)), len(ids))
        lengths = _integers(item, "seq_lengths") if self._reads_seq_lengths else None
        starts = _document_starts(item, len(ids), kept, lengths)
        if len(starts) and not (self._config.reset_position_ids and self._config.reset_attention_mask):
            raise DataError("packs several documents. Give --reset-position-ids and --reset-attention-mask.")
        ids, labels = ids[kept], labels[kept]
        if len(ids) > self._config.seq_length + 1:
            raise DataError(
                f"has {len(ids)} tokens, and --seq-length {self._config.seq_length} takes one more than that at most. "
                "Cut the item, or raise --seq-length."
            )
        self._check_vocabulary("input_ids", ids)
        self._check_vocabulary("labels", labels[labels != UNSCORED])
        if len(ids) < 2:
            return EMPTY
        labels = labels[1:].copy()
        labels[starts - 1] = UNSCORED  # As in `transformers`, no document predicts the next one's first token.
        starts = starts[starts < len(ids) - 1]
        return Sample(ids[:-1], labels, tuple(starts.tolist()), None if weights is None else weights[kept][1:])

    def _check_vocabulary(self, key: str, ids: NDArray[np.int64]) -> None:
        if len(outside := ids[(ids < 0) | (ids >= self._vocab_size)]):
            raise DataError(
                f"has {outside[0]} in `{key}`, but the model's ids are 0 to {self._vocab_size - 1}. Use the model's "
                "tokenizer, and -100 only for a label that is not scored."
            )


def packs_documents(items: Any) -> bool:
    """Tell whether some evenly spaced items hold several documents. `UserDataset` reports what cannot be read."""
    with suppress(Exception):
        for index in _spread(len(items)):
            item = items[index]
            if _field(item, "seq_lengths") is not None:
                return True
            length = len(_field(item, "input_ids"))
            if len(_document_starts(item, length, _unpadded(_integers(item, "attention_mask", length), length))):
                return True
    return False


def _check_all_masks_are_read(item: Any) -> None:
    """Refuse a field that seems to say what is scored, or how much, since it would silently do nothing."""
    if _field(item, "loss_mask") is not None:
        raise DataError("has a `loss_mask`, which may or may not be shifted. Drop it, and put -100 in `labels`.")
    for key in item if isinstance(item, Mapping) else dir(item):
        looks_like_one = isinstance(key, str) and key not in _KNOWN_MASKS and _LIKE_A_MASK.search(key)
        if looks_like_one and not ((value := _field(item, key)) is None or callable(value)):
            raise DataError(
                f"has `{key}`, which nothing reads. Use `loss_weights`, or -100 in `labels`, or read it in the `loss` "
                "of `Trainer.step`. Otherwise drop it."
            )


def _loss_weights(item: Any, length: int) -> NDArray[np.float64] | None:
    if (value := _field(item, "loss_weights")) is None:
        return None
    weights = np.asarray(value.detach().cpu().double() if hasattr(value, "cpu") else value)
    if weights.shape != (length,) or weights.dtype.kind not in "iubf":
        raise DataError(
            f"has `loss_weights` of type {weights.dtype} and shape {list(weights.shape)} for {length} `input_ids`. "
            "Give one number for each token, unshifted."
        )
    if not np.isfinite(weights).all():
        raise DataError(f"has {weights[~np.isfinite(weights)][0]} in `loss_weights`. Give finite numbers.")
    return weights.astype(np.float64)


def _spread(items: int) -> range:
    return range(0, items, -(-items // _FINGERPRINT_ITEMS))


def _document_starts(
    item: Any, length: int, kept: slice, lengths: NDArray[np.int64] | None = None
) -> NDArray[np.int64]:
    """Find where the documents after the first begin in the tokens `kept` of an item of `length` ids.

    `lengths` are its `seq_lengths`.
    """
    positions = _integers(item, "position_ids", length)
    if positions is not None:
        positions = positions[kept]
        expected = np.concatenate([[0], positions[:-1] + 1])[: len(positions)]
        if not ((positions == expected) | (positions == 0)).all():
            raise DataError("has `position_ids` that do not count 0, 1, 2... in each document. Drop or repair them.")
    by_positions = np.flatnonzero(positions[1:] == 0) + 1 if positions is not None else np.zeros(0, np.int64)
    if lengths is None:
        return by_positions
    tokens = len(range(length)[kept])
    if lengths.sum() != tokens or (lengths < 0).any():
        raise DataError(
            f"has `seq_lengths` that add up to {lengths.sum()}, but {tokens} tokens. Give each document's length."
        )
    starts = lengths[lengths > 0].cumsum()[:-1]
    if positions is not None and not np.array_equal(starts, by_positions):
        raise DataError("has `seq_lengths` and `position_ids` that mark different documents. Drop one of them.")
    return starts


def _field(item: Any, key: str) -> Any:
    return item.get(key) if isinstance(item, Mapping) else getattr(item, key, None)


def _integers(item: Any, key: str, length: int | None = None) -> NDArray[np.int64] | None:
    """Read one field of a mapping or an object, which may be a list, an array or a tensor."""
    value = _field(item, key)
    if value is None:
        return None
    array = np.asarray(value.cpu() if hasattr(value, "cpu") else value)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
        raise DataError(
            f"has `{key}` of type {array.dtype} and shape {list(array.shape)}. Give a flat list of integers."
        )
    if length not in (None, len(array)):
        raise DataError(f"has {len(array)} `{key}` for {length} `input_ids`. Give one for each token, unshifted.")
    return array.astype(np.int64)


def _unpadded(attention_mask: NDArray[np.int64] | None, length: int) -> slice:
    """Return the tokens between the padding on the left and that on the right."""
    if attention_mask is None:
        return slice(length)
    kept = np.flatnonzero(attention_mask)
    if not len(kept):
        return slice(0)
    if kept[-1] - kept[0] >= len(kept) or attention_mask.max() > 1:
        raise DataError("has an `attention_mask` that is not one run of ones. Mark packed documents by `seq_lengths`.")
    return slice(kept[0], kept[-1] + 1)
