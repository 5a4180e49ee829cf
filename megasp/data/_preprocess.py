"""Text to token files, on several workers, in the input's order and in flat memory."""

import multiprocessing
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, closing
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from tqdm import tqdm

from megasp.config._base import ConfigError, Section
from megasp.config._data import TokenizerConfig
from megasp.data._corpus import CorpusConfig, Record, read_records, texts_of
from megasp.data._indexed import IndexedWriter, token_type
from megasp.data._tokenizers import build_tokenizer

_CHUNK_CHARACTERS = 2**18
_Encoded = list[tuple[NDArray[Any], list[int]]]  # For each key: the documents' tokens end to end, and lengths.
_tokenizer = cache(build_tokenizer)  # Once in each worker.


class PreprocessConfig(Section):
    """Output"""

    output_prefix: Path = Field(description="writes PREFIX_KEY_document.bin and .idx")
    append_eod: bool = Field(default=False, description="end each document with the end-of-document token")
    workers: int = Field(default=1, gt=0, description="processes that tokenize")


def preprocess(corpus: CorpusConfig, tokenizer: TokenizerConfig, config: PreprocessConfig) -> list[IndexedWriter]:
    """Write one dataset for each JSON key, or nothing if any line is bad."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # --workers is the number of cores in use.
    dtype = token_type(_tokenizer(tokenizer).vocab_size)
    if tokenizer.vocab_size not in (None, size := _tokenizer(tokenizer).vocab_size):
        raise ConfigError(f"--vocab-size is {tokenizer.vocab_size}, but this tokenizer has {size} ids. Drop the flag.")
    ending = [_tokenizer(tokenizer).eod("--append-eod")] if config.append_eod else []
    config.output_prefix.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        prefixes = [Path(f"{config.output_prefix}_{key}_document") for key in corpus.json_keys]
        writers = [stack.enter_context(closing(IndexedWriter(prefix, dtype))) for prefix in prefixes]
        size = sum(path.stat().st_size for path in corpus.input)
        bar = stack.enter_context(tqdm(total=size, desc="tokenizing", unit="B", unit_scale=True))
        chunks = _chunks(read_records(corpus, bar.update))
        for encoded in _encode_all(chunks, config.workers, corpus, tokenizer, ending):
            for writer, documents in zip(writers, encoded, strict=True):
                writer.add(*documents)
        bar.update(max(0, size - bar.n))  # Line ends and byte-order marks were not counted.
        if not all(writer.lengths for writer in writers):
            raise ConfigError(f"There is no text in {', '.join(map(str, corpus.input))}. Check --input.")
        for writer in writers:
            writer.finish()
    return writers


def _chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    chunk, size = [], 0
    for record in records:
        chunk.append(record)
        size += len(record.raw)
        if size >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    yield chunk


def _encode_all(chunks: Iterable[list[Record]], workers: int, *arguments: Any) -> Iterator[_Encoded]:
    if workers == 1:
        yield from (_encode(chunk, *arguments) for chunk in chunks)
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        queue: deque[Future[_Encoded]] = deque()
        for chunk in chunks:
            queue.append(pool.submit(_encode, chunk, *arguments))
            if len(queue) > 2 * workers:
                yield queue.popleft().result()
        yield from (future.result() for future in queue)


def _encode(chunk: list[Record], corpus: CorpusConfig, config: TokenizerConfig, ending: list[int]) -> _Encoded:
    tokenizer = _tokenizer(config)
    columns: list[list[list[int]]] = [[] for _ in corpus.json_keys]
    for record in chunk:
        for column, text in zip(columns, texts_of(record, corpus), strict=True):
            try:
                if text and (ids := tokenizer.encode(text)):
                    column.append(ids + ending)
            except ConfigError as error:
                raise ConfigError(f"{record.place}: {error}") from None
    dtype = token_type(tokenizer.vocab_size)
    return [(np.fromiter(chain.from_iterable(column), dtype), list(map(len, column))) for column in columns]
