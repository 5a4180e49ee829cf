"""What a checkpoint's `tokenizer/` folder holds: the tokenizer's files, and the configs of an imported model."""

import json
import re
from pathlib import Path
from typing import Any, Literal

from megasp.config.base import ConfigError, Section, key_in, read_json, validate
from megasp.config.data import TokenizerConfig

Files = dict[str, bytes]

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
TOKENIZER_JSON, TOKENIZER_CONFIG, SENTENCEPIECE_MODEL = "tokenizer.json", "tokenizer_config.json", "tokenizer.model"
SPECIAL_TOKENS, ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
VOCAB, MERGES = "vocab.json", "merges.txt"
ORIGIN = "megasp_origin.json"
MODEL_CODE = ("configuration_*.py", "modeling_*.py")  # What a config's `auto_map` names. It is copied, and never run.

_TEMPLATE_FOLDER = "additional_chat_templates"
_TEMPLATE_BUNDLE = f"{_TEMPLATE_FOLDER}.json"  # Its files by name, since a checkpoint's tokenizer has no subfolders.
_PATTERNS = (
    CONFIG,  # The model's type decides a tokenizer's class, and with it the special tokens that no file names.
    GENERATION_CONFIG,
    TOKENIZER_JSON,
    TOKENIZER_CONFIG,
    SENTENCEPIECE_MODEL,
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    VOCAB,
    MERGES,
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.[0-9]*.json",
    "tokenizer.model.v*",
    "tekken.json",
    "tiktoken.model",
    "*.tiktoken",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.txt",
    "tokenization_*.py",
    *MODEL_CODE,
)
HF_TOKENIZER_FILES = (*_PATTERNS, f"{_TEMPLATE_FOLDER}/*.jinja")


class Origin(Section):
    """The Hugging Face model that a checkpoint descends from."""

    version: Literal[1] = 1
    config: dict[str, Any]
    generation_config: dict[str, Any] | None = None
    dtype: str  # Of its stored weights, which its config need not state truly.
    same_tokenizer: bool = True  # The files beside this record are that model's own.

    def to_bytes(self) -> bytes:
        return json_bytes(self.model_dump())


class SavedTokenizer(TokenizerConfig):
    """A checkpoint's tokenizer. With no `tokenizer_type`, there is none that megasp reads, but files still travel."""

    folder: Path | None = None
    origin: Origin | None = None  # Of a Hugging Face folder. A save has it as a file.
    embedding_rows: int | None = None

    def options(self) -> dict[str, Any]:
        """The flags that name it."""
        return self.model_dump(include=set(TokenizerConfig.model_fields), exclude_none=True)

    def files(self) -> Files:
        files = read_folder(self.folder) if self.folder else {}
        if self.origin:
            files[ORIGIN] = self.origin.to_bytes()
        elif self.folder and (path := self.folder / ORIGIN).is_file():
            files[ORIGIN] = validate(Origin, read_json(path), key_in(path)).to_bytes()
        return files


def origin_of(files: Files) -> Origin | None:
    return Origin(**json.loads(files[ORIGIN])) if ORIGIN in files else None


def read_folder(folder: Path) -> Files:
    paths = sorted({path for pattern in (*_PATTERNS, _TEMPLATE_BUNDLE) for path in folder.glob(pattern)})
    files = {path.name: path.read_bytes() for path in paths if path.is_file() and re.fullmatch(r"\w[\w.-]*", path.name)}
    if templates := sorted(folder.glob(f"{_TEMPLATE_FOLDER}/*.jinja")):
        texts = {path.name: path.read_bytes().decode(errors="surrogateescape") for path in templates}
        files[_TEMPLATE_BUNDLE] = json_bytes(texts)
    return files


def unbundled(files: Files) -> Files:
    """The files by their paths in a folder that `transformers` reads."""
    templates = {
        f"{_TEMPLATE_FOLDER}/{Path(name).name}": text.encode(errors="surrogateescape")
        for name, text in json.loads(files.get(_TEMPLATE_BUNDLE, "{}")).items()
    }
    return {name: content for name, content in files.items() if name != _TEMPLATE_BUNDLE} | templates


def settings_in(folder: Path, name: str) -> dict[str, Any]:
    """The content of a JSON file that may be absent."""
    return read_json(folder / name) if (folder / name).is_file() else {}


def token_ids(value: Any) -> list[int]:
    """A config's `eos_token_id` and its like are one id, a list, or for none null or -1."""
    return [number for number in (value if isinstance(value, list) else [value]) if type(number) is int and number >= 0]


def json_bytes(content: Any) -> bytes:
    return f"{json.dumps(content, indent=2)}\n".encode()


def read_file(path: Path, option: str) -> bytes:
    if not path.is_file():
        raise ConfigError(f"{path} is not a file. Check {option}.")
    return path.read_bytes()
