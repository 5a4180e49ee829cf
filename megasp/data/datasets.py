"""From each split's documents to its samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from megasp.config.base import ConfigError
from megasp.config.data import DataConfig
from megasp.data.blend import Blend
from megasp.data.cyclic import Cyclic
from megasp.data.samples import Documents, DocumentSamples, Samples
from megasp.data.sources import Source, open_sources
from megasp.data.tokenizers import Tokenizer
from megasp.data.windows import Windows

UNSCORED = -100  # A label that does not count.
_SPLITS = ("training", "validation", "test")
_SURPLUS = 0.005  # Megatron's margin on a blend member's samples. It decides epochs, and so the order.


@dataclass(frozen=True)
class Dataset:
    samples: Samples
    pad: int | None = None  # Never scored as a label. As an input, it is a token like any other.
    masked_input: int | None = None  # The label that follows it is not scored.
    eod: int | None = None  # Ends a document, where packing needs to know.
    source: Source | None = None

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Ids and labels, which are short at the end of a full pass. Validation may go round more than once."""
        sample = self.samples[index % len(self)]
        ids, labels = sample[:-1], sample[1:].copy()
        if self.masked_input is not None:
            labels[ids == self.masked_input] = UNSCORED
        if self.pad is not None:
            labels[labels == self.pad] = UNSCORED
        return ids, labels

    def starts(self, index: int) -> tuple[int, ...]:
        """Where the sample's later documents start."""
        return tuple((np.flatnonzero(self.samples[index % len(self)][:-2] == self.eod) + 1).tolist())


def build_datasets(
    config: DataConfig, sizes: Sequence[int], tokenizer: Tokenizer, vocab_size: int, seed: int
) -> list[Dataset | None]:
    """Make `sizes` samples of each split. A split of which none are wanted, or that has no data, is None."""
    return [sets[0] if sets else None for sets in build_sets(config, sizes, tokenizer, vocab_size, seed)]


def build_sets(
    config: DataConfig, sizes: Sequence[int | None], tokenizer: Tokenizer, vocab_size: int, seed: int
) -> list[list[Dataset]]:
    """The datasets of each split: none, one, or several validation sets. A size of None asks for a full pass."""
    sources = open_sources(config, bool(sizes[0]), tokenizer, vocab_size)
    masked_input = tokenizer.eod("--eod-mask-loss") if config.eod_mask_loss else None
    packing = "--reset-attention-mask" if config.reset_attention_mask else "--reset-position-ids"
    eod = tokenizer.eod(packing) if config.reset_attention_mask or config.reset_position_ids else None
    pad = None if tokenizer.pad in (tokenizer.eos, tokenizer.bos) else tokenizer.pad
    marked = partial(Dataset, masked_input=masked_input, eod=eod)

    def dataset(name: str, source: Source, size: int | None) -> Dataset:
        if size is None:
            if source.tokens < 2:
                raise _too_few(config, name, source, source.corpora[0])
            return marked(Windows(source, config.seq_length, vocab_size), source=source)
        samples = _shuffled(config, name, source, size, vocab_size, seed)
        return marked(Cyclic(samples, size) if config.dataloader_type == "cyclic" else samples, pad, source=source)

    splits: list[list[Dataset]] = []
    for name, source, size in zip(_SPLITS, sources, sizes, strict=True):
        if source is None or size == 0:
            splits.append([])
        elif name == "validation" and config.multiple_validation_sets:
            _check_sets(config, source)
            splits.append([dataset(name, part, size) for part in source.apart()])
        else:
            splits.append([dataset(name, source, size)])
    return splits


def _shuffled(config: DataConfig, name: str, source: Source, size: int, vocab_size: int, seed: int) -> Samples:
    """Megatron's order."""
    corpora, weights, cache = source.corpora, source.weights, config.data_cache_path

    def member(corpus: Documents, wanted: int | None) -> DocumentSamples:
        if source.tokens_in(corpus) <= (0 if wanted else config.seq_length):
            raise _too_few(config, name, source, corpus)
        return DocumentSamples(corpus, source.ids(corpus), wanted, config.seq_length, seed, vocab_size, cache)

    if weights:
        sizes = [math.ceil(size * weight) for weight in weights]
        wanted = [math.ceil(count * (1 + _SURPLUS)) for count in sizes]
        return Blend(list(map(member, corpora, wanted)), weights, sum(sizes), cache)
    if len(corpora) == 1:
        return member(corpora[0], size)
    members = [member(corpus, None) for corpus in corpora]
    lengths = [len(member) for member in members]
    if name == "training" and sum(lengths) < size and config.dataloader_type == "single":
        raise ConfigError(
            f"The run needs {size} samples, but {source.option} without weights gives one epoch, which has "
            f"{sum(lengths)}. Shorten the run, or put a weight before each prefix to repeat the data."
        )
    return Blend(members, lengths, min(size, sum(lengths)), cache)


def _too_few(config: DataConfig, name: str, source: Source, corpus: Documents) -> ConfigError:
    tokens = source.tokens_in(corpus)
    if len(source.ids(corpus)) == len(corpus.lengths):
        return ConfigError(
            f"{corpus.name} has {tokens} tokens, too few for one sample. Drop it, or give the blend weights."
        )
    return ConfigError(
        f"--split {config.split} leaves {tokens} {name} tokens in {corpus.name}, which has "
        f"{len(corpus.lengths)} documents. Give that split a larger share, or 0 to go without it."
    )


def _check_sets(config: DataConfig, source: Source) -> None:
    names = config.validation_set_names
    if names and not len(names) == len(set(names)) == len(source.corpora):
        raise ConfigError(
            f"{source.option} has {len(source.corpora)} validation sets, but --validation-set-names has "
            f"{len(set(names))} different names. Give each set one of its own."
        )
