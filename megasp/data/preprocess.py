"""Text to token files, on several workers, in the input's order and in constant memory."""

import os
import warnings
from array import array
from contextlib import ExitStack, closing
from functools import cache, partial
from pathlib import Path

from pydantic import Field, model_validator
from tqdm import tqdm

from megasp.config.base import Prefix, Section
from megasp.config.data import TokenizerConfig
from megasp.data.corpus import CorpusConfig, TextBatch, read_batches
from megasp.data.indexed import IndexedWriter, token_type
from megasp.data.tokenizers import build_tokenizer
from megasp.data.workers import map_in_order
from megasp.errors import ConfigError

_Encoded = list[tuple["array[int]", list[int]]]  # For each key: the documents' tokens end to end, and lengths.
_cached_tokenizer = cache(build_tokenizer)  # Built once in each worker.


class PreprocessConfig(Section):
    """Output"""

    output_prefix: Prefix = Field(description="writes PREFIX_KEY_document.bin and .idx")
    append_eod: bool = Field(default=False, description="end each document with the end-of-document token")
    workers: int = Field(default=1, gt=0, le=4096, description="processes that tokenize")
    partitions: int = Field(
        default=1, gt=0, le=2**31, description="accepted for Megatron's scripts; --workers does its job"
    )
    keep_sequential_samples: bool = Field(default=False, description="keep the input's order, as is always done")
    log_interval: int | None = Field(
        default=None, le=2**40, description="accepted for Megatron's scripts; a bar shows progress"
    )

    @model_validator(mode="after")
    def _check(self) -> "PreprocessConfig":
        if self.partitions > 1 and not self.keep_sequential_samples:
            raise ValueError(
                "--partitions would reorder the documents in Megatron, and here they keep their order. "
                "Drop it, or add --keep-sequential-samples."
            )
        return self


def preprocess(corpus: CorpusConfig, tokenizer: TokenizerConfig, config: PreprocessConfig) -> list[IndexedWriter]:
    """Write one dataset for each JSON key, or nothing if any line is bad."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # --workers is the number of cores in use.
    vocab_size = _cached_tokenizer(tokenizer).vocab_size
    dtype = token_type(vocab_size)
    if tokenizer.vocab_size not in (None, vocab_size):
        raise ConfigError(
            f"--vocab-size is {tokenizer.vocab_size}, but this tokenizer has {vocab_size} ids. Drop the flag."
        )
    eod_ids = [_cached_tokenizer(tokenizer).eod("--append-eod")] if config.append_eod else []
    _warn_of_missing_template(tokenizer)
    with ExitStack() as stack:
        prefixes = [Path(f"{config.output_prefix}_{key}_document") for key in corpus.json_keys]
        writers = [stack.enter_context(closing(IndexedWriter(prefix, dtype))) for prefix in prefixes]
        size = sum(path.stat().st_size for path in corpus.input)
        bar = stack.enter_context(tqdm(total=size, desc="tokenizing", unit="B", unit_scale=True))
        encode = partial(_encode, config=tokenizer, eod_ids=eod_ids)
        batches = read_batches(corpus, advance=bar.update)
        results = stack.enter_context(closing(map_in_order(encode, batches, config.workers)))
        for encoded in results:
            for writer, documents in zip(writers, encoded, strict=True):
                writer.add(*documents)
        if not all(writer.documents for writer in writers):
            raise corpus.no_text()
        for writer in writers:
            writer.finish()
    return writers


def _warn_of_missing_template(config: TokenizerConfig) -> None:
    if config.tokenizer_hf_include_special_tokens is None and (tokens := _cached_tokenizer(config).template_tokens()):
        warnings.warn(
            f"This tokenizer's special tokens ({' '.join(tokens)}) are not added to the documents, though Megatron "
            "and transformers add them, a BOS for example. Give --tokenizer-hf-include-special-tokens for their ids, "
            "or --tokenizer-hf-no-include-special-tokens to leave them out without this warning.",
            stacklevel=1,
        )


def _encode(batch: TextBatch, config: TokenizerConfig, eod_ids: list[int]) -> _Encoded:
    """A worker's task: parse and tokenize one batch. Documents without tokens are dropped."""
    tokenizer = _cached_tokenizer(config)
    documents = list(batch.documents())
    encoded = []
    for column in range(len(batch.keys)):
        texts_by_line = {number: texts[column] for number, texts in documents if texts[column]}
        results = tokenizer.encode_all(list(texts_by_line.values()))
        tokens = array("I")
        lengths = []
        for number in texts_by_line:
            before = len(tokens)
            try:
                for ids in next(results):
                    tokens.fromlist(ids)
            except ConfigError as error:
                raise ConfigError(f"{batch.place(number)}: {error}") from None
            if len(tokens) > before:
                tokens.fromlist(eod_ids)
                lengths.append(len(tokens) - before)
        encoded.append((tokens, lengths))
    return encoded
