"""Writes and checks `PREFIX.tokenizer`, the JSON file beside our token files that says which tokenizer wrote them.

It describes what the ids mean, not the tokenizer's files. So the same tokenizer is accepted in another form or place,
with more added tokens, or with other names for added tokens that the data does not hold.
"""

import hashlib
import json
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from megasp.config.base import Section, key_in, read_json, validate
from megasp.config.data import MOST_IDS, TokenizerConfig
from megasp.data.node_cache import copies
from megasp.data.tokenizers.files import NO_SPECIAL_TOKENS
from megasp.data.tokenizers.kinds import Tokenizer
from megasp.errors import ConfigError
from megasp.urls import place

RECORD_SUFFIX = ".tokenizer"
_CHECKED_BYTES = 2**16
# Plain prose, which shows a tokenizer's merges, letter case and leading space. It has no runs of white space, on which
# the forms of one tokenizer differ. It is part of the format.
_PROBE = "The quick brown fox, born in 1987, doesn't jump over the lazy dog.\nIt is thinking about other things!"


class TokenizerRecord(Section):
    """The description of a tokenizer that wrote some of a dataset."""

    name: str  # For messages only.
    vocab_size: int = Field(gt=0, le=MOST_IDS)
    added_ids: list[int]
    vocabulary_sha256: str  # Of all tokens but the added ones.
    used_added_tokens: dict[int, str | None]  # Those that the data holds.
    probe_ids: list[int]
    special_tokens: bool  # Whether the documents got the tokenizer's own, such as a BOS.

    def differs_from(self, other: "TokenizerRecord") -> bool:
        """Tell whether two records surely come from different tokenizers. Training makes the full check."""
        comparable = (self.vocab_size, self.added_ids) == (other.vocab_size, other.added_ids)
        smaller, larger = sorted((self, other), key=lambda record: record.vocab_size)
        shared = self.used_added_tokens.keys() & other.used_added_tokens.keys()
        return (
            self.probe_ids != other.probe_ids
            or _is_extended(smaller.vocab_size, larger.vocab_size, larger.added_ids)
            or (comparable and self.vocabulary_sha256 != other.vocabulary_sha256)
            or any(self.used_added_tokens[token_id] != other.used_added_tokens[token_id] for token_id in shared)
        )


class _File(Section):
    version: Literal[1]
    tokens_checksum: str  # Another tool may replace the .bin and leave this file behind.
    tokenizers: list[TokenizerRecord]  # A merge may have several.


def record_of(tokenizer: Tokenizer, flags: TokenizerConfig, is_used: NDArray[np.bool_]) -> TokenizerRecord:
    """Describe the tokenizer that `flags` name, as the author of data whose ids are those that `is_used` marks."""
    # A path may hold bytes that are not UTF-8, which JSON cannot.
    origin = str(flags.tokenizer_model or flags.vocab_file).encode(errors="replace").decode()
    added = tokenizer.added_ids()
    return TokenizerRecord(
        name=f"{tokenizer.kind} {origin}",
        vocab_size=tokenizer.vocab_size,
        added_ids=sorted(added),
        vocabulary_sha256=_vocabulary_sha256(tokenizer, tokenizer.vocab_size, added),
        used_added_tokens={token_id: tokenizer.token(token_id) for token_id in sorted(added) if is_used[token_id]},
        probe_ids=_probe_ids(tokenizer),
        special_tokens=tokenizer.adds_special_tokens and flags.tokenizer_hf_include_special_tokens is not False,
    )


def record_bytes(records: Sequence[TokenizerRecord], tokens: Path) -> bytes:
    """Return the content of `PREFIX.tokenizer` for the finished .bin file `tokens`."""
    content = _File(version=1, tokens_checksum=_checksum(tokens), tokenizers=list(records))
    return f"{content.model_dump_json()}\n".encode()


def read_records(prefix: str) -> list[TokenizerRecord]:
    """Return the records of the tokenizers that wrote a dataset. Megatron's files have none."""
    path, tokens = copies([place(f"{prefix}{RECORD_SUFFIX}"), place(f"{prefix}.bin")])
    if not (path.is_file() and tokens.is_file()):
        return []
    try:
        content = read_json(path)
        if content.get("version") != 1:
            raise ConfigError(f"{path} has version {content.get('version')!r:.20}, not 1. Upgrade megasp.")
        file = validate(_File, content, key_in(path))
    except ConfigError as error:
        raise ConfigError(f"{error} Without that file, the data loads with no check of its tokenizer.") from None
    return file.tokenizers if file.tokens_checksum == _checksum(tokens) else []


def check_records(prefixes: Iterable[str], tokenizer: Tokenizer) -> None:
    """Refuse a run's datasets if another tokenizer wrote one. If all lack its BOS, note that in its `files`."""
    if tokenizer.kind == "NullTokenizer":  # Its ids mean anything.
        return
    records = {prefix: read_records(prefix) for prefix in prefixes}
    checked: list[TokenizerRecord] = []  # A blend may have thousands of datasets, but few different records.
    for prefix, own in records.items():
        for record in (record for record in own if record not in checked):
            if difference := _difference(record, tokenizer):
                raise ConfigError(
                    f"{prefix} was written with {record.name}, and this run has another tokenizer: {difference}. "
                    "Preprocess the text with the run's tokenizer, or train with that one."
                )
            checked.append(record)
    all_lack_them = checked and all(records.values()) and not any(record.special_tokens for record in checked)
    if all_lack_them and tokenizer.adds_special_tokens:
        tokenizer.files[NO_SPECIAL_TOKENS] = b""


def _difference(record: TokenizerRecord, tokenizer: Tokenizer) -> str | None:
    """Say why `tokenizer` cannot have written the data, if it cannot."""
    is_extended = _is_extended(record.vocab_size, tokenizer.vocab_size, tokenizer.added_ids())
    if is_extended or _vocabulary_sha256(tokenizer, record.vocab_size, record.added_ids) != record.vocabulary_sha256:
        return "their vocabularies differ"
    for token_id, token in record.used_added_tokens.items():
        if (ours := tokenizer.token(token_id)) != token:
            return f"the id {token_id} is {token!r} in the data, but {'no token' if ours is None else repr(ours)} here"
    if _probe_ids(tokenizer) != record.probe_ids:
        return "they cut the same text into different tokens"
    return None


def _is_extended(old_size: int, size: int, added_ids: Iterable[int]) -> bool:
    """Tell whether a vocabulary has gained ordinary tokens, with which it cuts any text differently."""
    return not set(range(old_size, size)).issubset(added_ids)


def _vocabulary_sha256(tokenizer: Tokenizer, size: int, skipped_ids: Iterable[int]) -> str:
    ids = sorted(set(range(size)).difference(skipped_ids))
    return hashlib.sha256(json.dumps([tokenizer.token(token_id) for token_id in ids]).encode()).hexdigest()


def _probe_ids(tokenizer: Tokenizer) -> list[int]:
    try:
        return tokenizer.encode(_PROBE)
    except ConfigError:  # A vocabulary for other text than English may have no token for unknown words.
        return []


def _checksum(tokens: Path) -> str:
    with tokens.open("rb") as file:
        return f"{tokens.stat().st_size}-{zlib.crc32(file.read(_CHECKED_BYTES)):08x}"
