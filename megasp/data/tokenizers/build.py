"""Builds a tokenizer from flags, from a checkpoint, or from both."""

import warnings
from pathlib import Path
from typing import Any, Literal

from megasp.config.base import flag, no_effect
from megasp.config.data import TokenizerConfig, TokenizerType
from megasp.data.node_cache import local_file
from megasp.data.tokenizers.files import (
    CHAT_FILES,
    CONFIG,
    MERGES,
    ORIGIN,
    SENTENCEPIECE_MODEL,
    TOKENIZER_JSON,
    VOCAB,
    Files,
    Origin,
    SavedTokenizer,
    origin_of,
    token_ids,
)
from megasp.data.tokenizers.kinds import (
    GPT2BPETokenizer,
    NullTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
    hugging_face_tokenizer,
)
from megasp.errors import ConfigError
from megasp.urls import place

# The options that name each kind's files. The kinds that are not listed read `tokenizer_model`.
_FILE_OPTIONS: dict[str | None, tuple[str, ...]] = {
    "NullTokenizer": (),
    "GPT2BPETokenizer": ("vocab_file", "merge_file"),
}


def build_tokenizer(config: TokenizerConfig, fallback: SavedTokenizer | None = None) -> Tokenizer:
    """Build the tokenizer that `config` names, or else `fallback`, which is that of the checkpoint being loaded.

    Either way, the result's `files` keep the configs of the Hugging Face model that the checkpoint came from.
    """
    if isinstance(config, SavedTokenizer):
        tokenizer = _from_options(config, config.base_config) if config.tokenizer_type else NullTokenizer(0)
        tokenizer.files |= config.files()
        fallback = config
    elif fallback:
        if config.names_tokenizer:
            tokenizer = _from_options(config)
        else:
            tokenizer = _from_options(config.model_copy(update=fallback.options()), fallback.base_config)
        tokenizer.files = _inherited_files(tokenizer, fallback)
    else:
        return _from_options(config)
    if fallback.embedding_rows:
        _limit_to_embedding(tokenizer, fallback.embedding_rows)
    return tokenizer


def _inherited_files(tokenizer: Tokenizer, saved: SavedTokenizer) -> Files:
    """Return the files that a run with `tokenizer` saves, if its checkpoint's tokenizer is `saved`."""
    saved_files = saved.files()
    origin = origin_of(saved_files)
    if tokenizer.kind == "NullTokenizer":  # It leaves the meaning of the checkpoint's ids unchanged.
        return saved_files if origin else {}
    if all(name in CHAT_FILES or saved_files.get(name) == content for name, content in tokenizer.files.items()):
        return saved_files | tokenizer.files  # It is the checkpoint's own tokenizer.
    if not origin:
        return tokenizer.files
    old = build_tokenizer(saved)

    def without_stale_ids(settings: dict[str, Any]) -> dict[str, Any]:
        """Set to None each `*_token_id` that means another token in the new vocabulary."""
        ids = {key: token_ids(value) for key, value in settings.items() if key.endswith("_token_id")}
        stale = [key for key in ids if any(old.token(n) not in (None, tokenizer.token(n)) for n in ids[key])]
        return settings | dict.fromkeys(stale)

    changes = {
        "config": without_stale_ids(origin.config),
        "generation_config": origin.generation_config and without_stale_ids(origin.generation_config),
        "same_tokenizer": False,
    }
    return tokenizer.files | {ORIGIN: origin.model_copy(update=changes).to_bytes()}


def _limit_to_embedding(tokenizer: Tokenizer, embedding_rows: int) -> None:
    """Cut the vocabulary to `embedding_rows` if only added tokens lie beyond, which `transformers` allows too."""
    beyond = range(embedding_rows, tokenizer.vocab_size)
    added = tokenizer.added_ids()
    if not beyond or not all(token_id in added for token_id in beyond):
        return
    if names := [str(tokenizer.token(token_id)) for token_id in beyond if token_id != tokenizer.pad]:
        warnings.warn(
            f"The model has no embedding for the added tokens {', '.join(names):.200}, so no text may hold them.",
            stacklevel=1,
        )
    tokenizer.vocab_size = embedding_rows
    if tokenizer.pad in beyond:
        tokenizer.pad = None


def _from_options(config: TokenizerConfig, base_config: bytes | None = None) -> Tokenizer:
    if config.vocab_file and config.merge_file and not config.tokenizer_type:  # As in Megatron's GPT-3 script.
        config = config.model_copy(update={"tokenizer_type": "GPT2BPETokenizer"})
    reads = _FILE_OPTIONS.get(config.tokenizer_type, ("tokenizer_model",))
    for option in ("tokenizer_model", "vocab_file", "merge_file", "tiktoken_pattern"):
        if config.tokenizer_type and getattr(config, option) and option not in reads:
            no_effect(flag(option), f"because {config.tokenizer_type} does not read it")
    match config.tokenizer_type, config.tokenizer_model:
        case None, _:
            raise ConfigError(
                "--tokenizer-type is required: HuggingFaceTokenizer, SentencePieceTokenizer, GPT2BPETokenizer, "
                "or NullTokenizer for ids that are already numbers."
            )
        case "NullTokenizer", _:
            if not config.vocab_size:
                raise ConfigError("NullTokenizer needs --vocab-size.")
            return NullTokenizer(config.vocab_size)
        case "GPT2BPETokenizer", _:
            if not (config.vocab_file and config.merge_file):
                raise ConfigError("GPT2BPETokenizer needs --vocab-file and --merge-file.")
            return GPT2BPETokenizer(local_file(config.vocab_file), local_file(config.merge_file))
        case "HuggingFaceTokenizer", str(name):
            return hugging_face_tokenizer(name, base_config)
        case _, str(name):
            return SentencePieceTokenizer(local_file(place(name)))
    raise ConfigError(f"{config.tokenizer_type} needs --tokenizer-model.")


def saved_tokenizer(kind: TokenizerType, folder: Path, vocab_size: int | None = None) -> SavedTokenizer:
    """Return the options that rebuild a tokenizer from its files in `folder`. A size of 0 marks a missing one."""
    if vocab_size == 0:
        return SavedTokenizer(folder=folder)
    paths = {
        "tokenizer_model": str(folder if kind == "HuggingFaceTokenizer" else folder / SENTENCEPIECE_MODEL),
        "vocab_file": folder / VOCAB,
        "merge_file": folder / MERGES,
    }
    wanted = {option: paths[option] for option in _FILE_OPTIONS.get(kind, ("tokenizer_model",))}
    return SavedTokenizer.model_validate({"tokenizer_type": kind, "vocab_size": vocab_size, "folder": folder, **wanted})


def folder_tokenizer(folder: Path, origin: Origin, base: SavedTokenizer | None = None) -> SavedTokenizer:
    """Return the tokenizer of the Hugging Face model in `folder`, which may have none that megasp reads.

    If the folder holds an adapter, `base` is its base model's tokenizer.
    """
    has_vocabulary = any((folder / name).is_file() for name in (TOKENIZER_JSON, SENTENCEPIECE_MODEL, MERGES))
    saved = saved_tokenizer("HuggingFaceTokenizer", folder) if has_vocabulary else SavedTokenizer(folder=folder)
    return saved.model_copy(update={"origin": origin, "base_config": base.files().get(CONFIG) if base else None})


def differing_tokens(ours: Tokenizer, theirs: Tokenizer) -> Literal["added", "ordinary"] | None:
    """Tell whether the ids that two tokenizers share mean other tokens, and if so, whether only added ones do.

    One tokenizer can come in different files, so those do not decide. NullTokenizer's ids mean anything.
    """
    if theirs.files == ours.files or "NullTokenizer" in (theirs.kind, ours.kind):
        return None
    ids = range(min(theirs.vocab_size, ours.vocab_size))
    if theirs.decode(ids) == ours.decode(ids):
        return None
    ordinary = sorted(set(ids) - theirs.added_ids() - ours.added_ids())
    return "added" if theirs.decode(ordinary) == ours.decode(ordinary) else "ordinary"
