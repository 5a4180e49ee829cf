"""Building a tokenizer from flags, from a checkpoint, or from both."""

import warnings
from pathlib import Path
from typing import Any

from megasp.config.base import ConfigError, flag
from megasp.config.data import TokenizerConfig, TokenizerType
from megasp.data.tokenizer_files import (
    ADDED_TOKENS,
    HF_TOKENIZER_FILES,
    MERGES,
    ORIGIN,
    SENTENCEPIECE_MODEL,
    SPECIAL_TOKENS,
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
    VOCAB,
    Files,
    Origin,
    SavedTokenizer,
    origin_of,
    token_ids,
)
from megasp.data.tokenizer_kinds import (
    MOST_IDS,
    GPT2BPETokenizer,
    HuggingFaceTokenizer,
    NullTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
)

__all__ = ["HF_TOKENIZER_FILES", "Tokenizer", "build_tokenizer", "folder_tokenizer", "saved_tokenizer"]

_PATHS: dict[str | None, tuple[str, ...]] = {"NullTokenizer": (), "GPT2BPETokenizer": ("vocab_file", "merge_file")}


def build_tokenizer(config: TokenizerConfig, fallback: SavedTokenizer | None = None) -> Tokenizer:
    """`fallback`, a checkpoint's tokenizer, serves if `config` names none. Either way its model's configs go along."""
    if isinstance(config, SavedTokenizer):
        tokenizer = _from_options(config) if config.tokenizer_type else NullTokenizer(0)
        tokenizer.files |= config.files()
        fallback = config
    elif fallback:
        if not (config.tokenizer_type or config.tokenizer_model or config.vocab_file):
            config = config.model_copy(update=fallback.options())
        tokenizer = _from_options(config)
        tokenizer.files = _inherited_files(tokenizer, fallback)
    else:
        return _from_options(config)
    if fallback.embedding_rows:
        _drop_spare_tokens(tokenizer, fallback.embedding_rows)
    return tokenizer


def _inherited_files(tokenizer: Tokenizer, saved: SavedTokenizer) -> Files:
    """What a run with `tokenizer` carries, when it starts from a checkpoint with `saved`."""
    theirs = saved.files()
    origin = origin_of(theirs)
    if tokenizer.kind == "NullTokenizer":  # Bare ids still mean what they meant.
        return theirs if origin else {}
    if tokenizer.files.items() <= theirs.items():
        return theirs
    if not origin:
        return tokenizer.files
    old = build_tokenizer(saved)

    def still_true(settings: dict[str, Any]) -> dict[str, Any]:
        """Without the ids that mean something else in the new vocabulary."""
        ids = {key: token_ids(value) for key, value in settings.items() if key.endswith("_token_id")}
        stale = [key for key in ids if any(old.token(n) not in (None, tokenizer.token(n)) for n in ids[key])]
        return settings | dict.fromkeys(stale)

    changes = {
        "config": still_true(origin.config),
        "generation_config": origin.generation_config and still_true(origin.generation_config),
        "same_tokenizer": False,
    }
    return tokenizer.files | {ORIGIN: origin.model_copy(update=changes).to_bytes()}


def _drop_spare_tokens(tokenizer: Tokenizer, embedding_rows: int) -> None:
    """Added tokens may lie beyond the embedding, as in `transformers`, so long as no text has them."""
    spare = range(embedding_rows, tokenizer.vocab_size)
    added = tokenizer.added_ids()
    if not spare or not all(number in added for number in spare):
        return
    if names := [str(tokenizer.token(number)) for number in spare if number != tokenizer.pad]:
        warnings.warn(
            f"The model has no embedding for the added tokens {', '.join(names):.200}, so no text may hold them.",
            stacklevel=1,
        )
    tokenizer.vocab_size = embedding_rows
    if tokenizer.pad in spare:
        tokenizer.pad = None


def _from_options(config: TokenizerConfig) -> Tokenizer:
    if config.vocab_file and config.merge_file and not config.tokenizer_type:  # As in Megatron's GPT-3 script.
        config = config.model_copy(update={"tokenizer_type": "GPT2BPETokenizer"})
    reads = _PATHS.get(config.tokenizer_type, ("tokenizer_model",))
    for option in ("tokenizer_model", "vocab_file", "merge_file", "tiktoken_pattern"):
        if config.tokenizer_type and getattr(config, option) and option not in reads:
            warnings.warn(f"{config.tokenizer_type} does not read {flag(option)}.", stacklevel=1)
    if (config.vocab_size or 0) > MOST_IDS:
        raise ConfigError(f"--vocab-size is {config.vocab_size}, but token files hold {MOST_IDS:,} ids. Lower it.")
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
            return GPT2BPETokenizer(config.vocab_file, config.merge_file)
        case "HuggingFaceTokenizer", str(name):
            return HuggingFaceTokenizer(name, bool(config.tokenizer_hf_include_special_tokens))
        case _, str(name):
            return SentencePieceTokenizer(Path(name))
    raise ConfigError(f"{config.tokenizer_type} needs --tokenizer-model.")


def saved_tokenizer(kind: TokenizerType, folder: Path, vocab_size: int | None = None) -> SavedTokenizer:
    """The options that rebuild a tokenizer from its `files`, written to `folder`. A size of 0 marks a missing one."""
    if vocab_size == 0:
        return SavedTokenizer(folder=folder)
    paths = {
        "tokenizer_model": str(folder if kind == "HuggingFaceTokenizer" else folder / SENTENCEPIECE_MODEL),
        "vocab_file": folder / VOCAB,
        "merge_file": folder / MERGES,
    }
    wanted = {option: paths[option] for option in _PATHS.get(kind, ("tokenizer_model",))}
    return SavedTokenizer.model_validate({"tokenizer_type": kind, "vocab_size": vocab_size, "folder": folder, **wanted})


def folder_tokenizer(folder: Path, origin: Origin) -> SavedTokenizer:
    """The tokenizer of a Hugging Face model."""
    names = {path.name for path in folder.iterdir()}
    bare = names.isdisjoint({TOKENIZER_JSON, TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS})
    if names.isdisjoint({TOKENIZER_JSON, SENTENCEPIECE_MODEL, MERGES}):
        saved = SavedTokenizer(folder=folder)
    elif bare and SENTENCEPIECE_MODEL in names:
        saved = saved_tokenizer("SentencePieceTokenizer", folder)
    elif bare and not origin.config["model_type"].startswith("qwen"):  # Qwen splits differently.
        saved = saved_tokenizer("GPT2BPETokenizer", folder)
    else:
        saved = saved_tokenizer("HuggingFaceTokenizer", folder)
    return saved.model_copy(update={"origin": origin})
