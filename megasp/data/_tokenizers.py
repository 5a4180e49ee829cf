"""Tokenizers. Each keeps its files' bytes, so that a checkpoint can carry them."""

import json
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import tokenizers

from megasp.config._base import ConfigError, flag
from megasp.config._data import TokenizerConfig, TokenizerType
from megasp.data._hf_tokenizer import END_OF_TEXT, ROLES, load_hf_tokenizer
from megasp.data._hub import local_folder
from megasp.data._long_texts import LONG_TEXT, encode_in_parts
from megasp.data._tokenizer_files import (
    ADDED_TOKENS,
    CONFIG,
    HF_TOKENIZER_FILES,
    MERGES,
    MODEL_CODE,
    ORIGIN,
    SENTENCEPIECE_MODEL,
    SPECIAL_TOKENS,
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
    VOCAB,
    Files,
    Origin,
    SavedTokenizer,
    json_bytes,
    origin_of,
    read_file,
    read_folder,
    token_ids,
)
from megasp.data._tokenizer_formats import (
    from_sentencepiece,
    from_vocab_and_merges,
    load_sentencepiece,
    sentencepiece_spec,
)

_PATHS: dict[str | None, tuple[str, ...]] = {"NullTokenizer": (), "GPT2BPETokenizer": ("vocab_file", "merge_file")}
_MOST_IDS = 2**31  # Token files hold signed 32-bit ids.


class Tokenizer(ABC):
    kind: TokenizerType
    vocab_size: int
    files: Files
    bos: int | None = None
    eos: int | None = None
    pad: int | None = None
    _other_ends: Sequence[int] = ()

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    def token(self, number: int) -> str | None:
        """The vocabulary's entry for an id, if it has one."""
        return None

    def encode_all(self, texts: list[str]) -> Iterator[Iterable[list[int]]]:
        """Each text's ids, in one part or, to bound the memory that a long text takes, in several."""
        short = self._encode_batch([text for text in texts if len(text) <= LONG_TEXT])
        for text in texts:
            yield [next(short)] if len(text) <= LONG_TEXT else self._encode_long(text)

    def _encode_batch(self, texts: list[str]) -> Iterator[list[int]]:
        return map(self.encode, texts)

    def _encode_long(self, text: str) -> Iterable[list[int]]:
        return encode_in_parts(text, self.encode)

    def template_tokens(self) -> list[str]:
        """What --tokenizer-hf-include-special-tokens puts around each text."""
        return []

    def added_ids(self) -> set[int]:
        """The ids of tokens that only their own exact text gives."""
        return set()

    def for_transformers(self) -> Files:
        """Files from which `transformers` gets our ids, whichever model they stand beside."""
        return {}

    @property
    def end_ids(self) -> list[int]:
        """The ids that end a generated text."""
        return list(dict.fromkeys([*token_ids(self.eos), *self._other_ends]))

    def eod(self, needed_by: str) -> int:
        """The id that ends a document."""
        if self.eos is None:
            raise ConfigError(
                f"{needed_by} needs an end-of-document token, but this {self.kind} names none. Use one that "
                "does: a Hugging Face tokenizer takes it from eos_token in tokenizer_config.json."
            )
        if self.eos >= self.vocab_size:
            raise ConfigError(
                f"{needed_by} needs the end-of-document token {self.token(self.eos)}, but its id {self.eos} lies "
                f"beyond the model's {self.vocab_size} ids. Use the tokenizer that the model was trained with."
            )
        return self.eos


class _Null(Tokenizer):
    """With no ids at all, it stands for a missing tokenizer, so that a checkpoint can still carry `files`."""

    kind = "NullTokenizer"

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size, self.files = vocab_size, {}
        self.eos = vocab_size - 1 if vocab_size else None

    def encode(self, text: str) -> list[int]:
        return [self._id(word) for word in text.split()]

    def _id(self, word: str) -> int:
        if not word.isdecimal() or len(word) > 18 or int(word) >= self.vocab_size:
            raise ConfigError(f"NullTokenizer reads ids from 0 to {self.eos}, but found {word!r:.40}.")
        return int(word)

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))


class _SentencePiece(Tokenizer):
    kind = "SentencePieceTokenizer"

    def __init__(self, path: Path) -> None:
        self.files = {SENTENCEPIECE_MODEL: read_file(path, "--tokenizer-model")}
        self._model = load_sentencepiece(path)
        self.vocab_size = self._model.vocab_size()
        specials = self._model.bos_id(), self._model.eos_id(), self._model.pad_id()
        self.bos, self.eos, self.pad = (None if special < 0 else special for special in specials)

    def encode(self, text: str) -> list[int]:
        return self._model.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode(list(ids))

    def token(self, number: int) -> str | None:
        return self._model.id_to_piece(number) if number < self.vocab_size else None

    def for_transformers(self) -> Files:
        spec = sentencepiece_spec(self._model)
        if spec.trainer_spec.model_type == spec.trainer_spec.UNIGRAM:
            warnings.warn(
                "Where two ways to cut a text are equally likely, as in a run of one character, transformers may "
                f"choose another than this unigram model. For exactly its ids, use {SENTENCEPIECE_MODEL}.",
                stacklevel=1,
            )
        try:
            model = from_sentencepiece(spec)
        except ConfigError as error:
            warnings.warn(f"{error} Only {SENTENCEPIECE_MODEL} is exported, which transformers misreads.", stacklevel=1)
            return {SENTENCEPIECE_MODEL: self.files[SENTENCEPIECE_MODEL]}
        roles = {"bos": self.bos, "eos": self.eos, "pad": self.pad, "unk": self._model.unk_id()}
        special_ids = {role: number for role, number in roles.items() if number is not None}
        model.add_special_tokens([self.token(number) for number in special_ids.values()])
        return _generic_files(model, special_ids, self.files)


class _Fast(Tokenizer):
    """Any tokenizer that the `tokenizers` library runs."""

    def __init__(
        self, model: tokenizers.Tokenizer, special_ids: dict[str, int], add_special_tokens: bool = False
    ) -> None:
        model.no_truncation()
        model.no_padding()
        self._model, self._special_ids, self._add_special_tokens = model, special_ids, add_special_tokens
        self.vocab_size = max(model.get_vocab().values()) + 1
        self.bos, self.eos, self.pad = (special_ids.get(role) for role in ("bos", "eos", "pad"))

    def encode(self, text: str) -> list[int]:
        return next(self._encode_batch([text]))

    def _encode_batch(self, texts: list[str]) -> Iterator[list[int]]:
        return (one.ids for one in self._model.encode_batch_fast(texts, add_special_tokens=self._add_special_tokens))

    def _encode_long(self, text: str) -> Iterable[list[int]]:
        def encode(part: str) -> list[int]:
            return self._model.encode_batch_fast([part], add_special_tokens=False)[0].ids

        # The template's tokens go around the whole text. They are those that belong to no sequence.
        start = self._model.encode(text[:1000], add_special_tokens=self._add_special_tokens)
        template = [number for number, owner in zip(start.ids, start.sequence_ids, strict=True) if owner is None]
        leading = len(list(takewhile(lambda owner: owner is None, start.sequence_ids)))
        return chain([template[:leading]], encode_in_parts(text, encode), [template[leading:]])

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode(list(ids), skip_special_tokens=False)

    def token(self, number: int) -> str | None:
        return self._model.id_to_token(number) if number < _MOST_IDS else None

    def template_tokens(self) -> list[str]:
        return self._model.encode("", add_special_tokens=True).tokens

    def added_ids(self) -> set[int]:
        return set(self._model.get_added_tokens_decoder())

    def for_transformers(self) -> Files:
        return _generic_files(self._model, self._special_ids, self.files)


class _HuggingFace(_Fast):
    kind = "HuggingFaceTokenizer"

    def __init__(self, name: str, add_special_tokens: bool) -> None:
        path = Path(name)
        if not path.is_file():
            path = local_folder(name, HF_TOKENIZER_FILES) / TOKENIZER_JSON
        loaded = load_hf_tokenizer(path.parent, path)
        super().__init__(loaded.model, loaded.special_ids, add_special_tokens)
        self._other_ends = loaded.end_ids
        self.files = read_folder(path.parent)
        if path.is_file():  # It may have another name.
            self.files[TOKENIZER_JSON] = path.read_bytes()


class _GPT2(_Fast):
    kind = "GPT2BPETokenizer"

    def __init__(self, vocab: Path, merges: Path) -> None:
        self.files = {VOCAB: read_file(vocab, "--vocab-file"), MERGES: read_file(merges, "--merge-file")}
        model = from_vocab_and_merges(vocab, merges)
        model.add_special_tokens([END_OF_TEXT])
        super().__init__(model, dict.fromkeys(("bos", "eos"), model.token_to_id(END_OF_TEXT)))


def _generic_files(model: tokenizers.Tokenizer, special_ids: dict[str, int], files: Files) -> Files:
    """`files` for the class that runs a tokenizer.json as it is. Others rebuild it by their own family's rules."""
    settings: dict[str, Any] = json.loads(files.get(TOKENIZER_CONFIG, "{}"))
    settings.pop("auto_map", None)
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    added = model.get_added_tokens_decoder()
    for role in ROLES:  # Naming an ordinary token would make it an added one, and change how text is cut.
        token = added.get(special_ids.get(role, -1))
        settings[f"{role}_token"] = token.content if token else None
    settings.setdefault("clean_up_tokenization_spaces", False)
    dropped = (CONFIG, ORIGIN, *MODEL_CODE)
    kept = {name: content for name, content in files.items() if not any(fnmatchcase(name, p) for p in dropped)}
    if SPECIAL_TOKENS in kept:  # It overrides the settings, so it must agree with them.
        names = json.loads(kept[SPECIAL_TOKENS])
        kept[SPECIAL_TOKENS] = json_bytes({key: token for key, token in names.items() if settings.get(key, token)})
    return kept | {TOKENIZER_JSON: model.to_str().encode(), TOKENIZER_CONFIG: json_bytes(settings)}


def build_tokenizer(config: TokenizerConfig, fallback: SavedTokenizer | None = None) -> Tokenizer:
    """`fallback`, a checkpoint's tokenizer, serves if `config` names none. Either way its model's configs go along."""
    if isinstance(config, SavedTokenizer):
        tokenizer = _from_options(config) if config.tokenizer_type else _Null(0)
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
    if (config.vocab_size or 0) > _MOST_IDS:
        raise ConfigError(f"--vocab-size is {config.vocab_size}, but token files hold {_MOST_IDS:,} ids. Lower it.")
    match config.tokenizer_type, config.tokenizer_model:
        case None, _:
            raise ConfigError(
                "--tokenizer-type is required: HuggingFaceTokenizer, SentencePieceTokenizer, GPT2BPETokenizer, "
                "or NullTokenizer for ids that are already numbers."
            )
        case "NullTokenizer", _:
            if not config.vocab_size:
                raise ConfigError("NullTokenizer needs --vocab-size.")
            return _Null(config.vocab_size)
        case "GPT2BPETokenizer", _:
            if not (config.vocab_file and config.merge_file):
                raise ConfigError("GPT2BPETokenizer needs --vocab-file and --merge-file.")
            return _GPT2(config.vocab_file, config.merge_file)
        case "HuggingFaceTokenizer", str(name):
            return _HuggingFace(name, bool(config.tokenizer_hf_include_special_tokens))
        case _, str(name):
            return _SentencePiece(Path(name))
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
