"""Tokenizers. Each keeps its files' bytes, so that a checkpoint can carry them."""

import json
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import sentencepiece
import tokenizers

from megasp.config._base import ConfigError, flag, read_json
from megasp.config._data import TokenizerConfig, TokenizerType
from megasp.data._hub import local_folder

HF_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
)
_PATHS: dict[str | None, tuple[str, ...]] = {"NullTokenizer": (), "GPT2BPETokenizer": ("vocab_file", "merge_file")}


class Tokenizer(ABC):
    kind: TokenizerType
    vocab_size: int
    files: dict[str, bytes]
    bos: int | None = None
    eos: int | None = None
    pad: int | None = None

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    def encode_all(self, texts: list[str]) -> Iterator[list[int]]:
        return map(self.encode, texts)

    def eod(self, needed_by: str) -> int:
        """The id that ends a document."""
        if self.eos is None:
            raise ConfigError(
                f"{needed_by} needs an end-of-document token, but this {self.kind} names none. Use one that "
                "does: a Hugging Face tokenizer takes it from eos_token in tokenizer_config.json."
            )
        return self.eos


class _Null(Tokenizer):
    kind = "NullTokenizer"

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size, self.eos, self.files = vocab_size, vocab_size - 1, {}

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
        self.files = {"tokenizer.model": _read(path, "tokenizer_model")}
        self._model = sentencepiece.SentencePieceProcessor()
        try:
            self._model.load_from_serialized_proto(self.files["tokenizer.model"])
        except RuntimeError:
            raise ConfigError(
                f"{path} is not a SentencePiece model. Train one with `megasp tokenizer`, or change "
                "--tokenizer-type: a tokenizer.json needs HuggingFaceTokenizer."
            ) from None
        self.vocab_size = self._model.vocab_size()
        specials = self._model.bos_id(), self._model.eos_id(), self._model.pad_id()
        self.bos, self.eos, self.pad = (None if special < 0 else special for special in specials)

    def encode(self, text: str) -> list[int]:
        return self._model.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode(list(ids))


class _Fast(Tokenizer):
    """Any tokenizer that the `tokenizers` library runs."""

    def __init__(self, model: tokenizers.Tokenizer, add_special_tokens: bool = False) -> None:
        model.no_truncation()
        model.no_padding()
        self._model, self._add_special_tokens = model, add_special_tokens
        self.vocab_size = max(model.get_vocab().values()) + 1

    def encode(self, text: str) -> list[int]:
        return next(self.encode_all([text]))

    def encode_all(self, texts: list[str]) -> Iterator[list[int]]:
        return (one.ids for one in self._model.encode_batch_fast(texts, add_special_tokens=self._add_special_tokens))

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode(list(ids), skip_special_tokens=False)


class _HuggingFace(_Fast):
    kind = "HuggingFaceTokenizer"

    def __init__(self, name: str, add_special_tokens: bool) -> None:
        path = Path(name)
        if not path.is_file():
            path = local_folder(name, [*HF_TOKENIZER_FILES, "config.json"]) / "tokenizer.json"
        folder = path.parent
        self.files = {name: (folder / name).read_bytes() for name in HF_TOKENIZER_FILES if (folder / name).is_file()}
        self.files["tokenizer.json"] = _read(path, "tokenizer_model")
        try:
            model = tokenizers.Tokenizer.from_str(self.files["tokenizer.json"].decode("utf-8-sig"))
        except Exception as error:  # The library raises nothing narrower.
            raise ConfigError(f"{path} is not a tokenizer.json ({error}). Check --tokenizer-type.") from None
        super().__init__(model, add_special_tokens)

        settings, names, config = (
            read_json(folder / name) if (folder / name).is_file() else {}
            for name in ("tokenizer_config.json", "special_tokens_map.json", "config.json")
        )
        for role in ("bos", "eos", "pad"):
            key = f"{role}_token"
            token = settings.get(key) or names.get(key)
            if token is None and role != "pad" and isinstance(number := config.get(f"{key}_id"), int):
                # GPT-2 names its tokens only in the model's config, which does not travel with `files`.
                token = settings[key] = model.id_to_token(number) if number >= 0 else None
                self.files["tokenizer_config.json"] = json.dumps(settings, indent=2).encode()
            if token is not None:
                setattr(self, role, model.token_to_id(token["content"] if isinstance(token, dict) else token))


class _GPT2(_Fast):
    kind = "GPT2BPETokenizer"

    def __init__(self, vocab: Path, merges: Path) -> None:
        self.files = {"vocab.json": _read(vocab, "vocab_file"), "merges.txt": _read(merges, "merge_file")}
        try:
            lines = self.files["merges.txt"].decode("utf-8-sig").splitlines()
            pairs = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
            model = tokenizers.Tokenizer(tokenizers.models.BPE(json.loads(self.files["vocab.json"]), pairs))
        except Exception as error:  # The library raises nothing narrower.
            raise ConfigError(
                f"{vocab} and {merges} are not a GPT-2 vocabulary and its merges ({error}). "
                "Check --vocab-file and --merge-file."
            ) from None
        model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        model.decoder = tokenizers.decoders.ByteLevel()
        model.add_special_tokens(["<|endoftext|>"])
        super().__init__(model)
        self.bos = self.eos = model.token_to_id("<|endoftext|>")


def _read(path: Path, option: str) -> bytes:
    if not path.is_file():
        raise ConfigError(f"{path} is not a file. Check {flag(option)}.")
    return path.read_bytes()


def build_tokenizer(config: TokenizerConfig, fallback: TokenizerConfig | None = None) -> Tokenizer:
    """`fallback`, a checkpoint's tokenizer, serves if `config` names none."""
    if fallback and not (config.tokenizer_type or config.tokenizer_model or config.vocab_file):
        config = config.model_copy(update=fallback.model_dump(exclude_unset=True))
    if config.vocab_file and config.merge_file and not config.tokenizer_type:  # As in Megatron's GPT-3 script.
        config = config.model_copy(update={"tokenizer_type": "GPT2BPETokenizer"})
    reads = _PATHS.get(config.tokenizer_type, ("tokenizer_model",))
    for option in ("tokenizer_model", "vocab_file", "merge_file", "tiktoken_pattern"):
        if config.tokenizer_type and getattr(config, option) and option not in reads:
            warnings.warn(f"{config.tokenizer_type} does not read {flag(option)}.", stacklevel=1)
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


def saved_tokenizer(kind: TokenizerType, folder: Path, vocab_size: int | None = None) -> TokenizerConfig:
    """The options that rebuild a tokenizer from its `files`, written to `folder`."""
    paths = {
        "tokenizer_model": str(folder if kind == "HuggingFaceTokenizer" else folder / "tokenizer.model"),
        "vocab_file": folder / "vocab.json",
        "merge_file": folder / "merges.txt",
    }
    wanted = {option: paths[option] for option in _PATHS.get(kind, ("tokenizer_model",))}
    return TokenizerConfig.model_validate({"tokenizer_type": kind, "vocab_size": vocab_size, **wanted})
