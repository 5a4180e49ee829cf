"""The flags for tokenizers and data."""

from pathlib import Path
from typing import Literal

from pydantic import Field, model_validator

from megasp.config.base import Section, at_most_one, flag, needs

TokenizerType = Literal[
    "HuggingFaceTokenizer",
    "SentencePieceTokenizer",
    "GPTSentencePieceTokenizer",
    "Llama2Tokenizer",
    "GPT2BPETokenizer",
    "NullTokenizer",
]
SPLIT_PATHS = ("train_data_path", "valid_data_path", "test_data_path")
WHOLE_DATA = ("data_path", "mock_data", "data_args_path", "per_split_data_args_path")  # Each gives all splits.
MOST_IDS = 2**27
MOST_POSITIONS = 2**31
_LONGEST_SAMPLE = 2**27


class TokenizerConfig(Section):
    """Tokenizer"""

    tokenizer_type: TokenizerType | None = Field(
        default=None, description="kind of tokenizer (default: GPT2BPETokenizer if its two files are given)"
    )
    tokenizer_model: str | None = Field(
        default=None, description="a SentencePiece file, or a Hugging Face folder, tokenizer.json or hub name"
    )
    vocab_file: Path | None = Field(default=None, description="GPT2BPETokenizer's vocab.json")
    merge_file: Path | None = Field(default=None, description="GPT2BPETokenizer's merges.txt")
    vocab_size: int | None = Field(default=None, gt=0, le=MOST_IDS, description="NullTokenizer's number of ids")
    tiktoken_pattern: Literal["v1", "v2"] | None = Field(
        default=None, description="accepted for Megatron's scripts; as there, these kinds of tokenizer do not read it"
    )
    tokenizer_hf_include_special_tokens: bool | None = Field(
        default=None,
        description="let a Hugging Face tokenizer add its own tokens, such as a leading BOS (default: to prompts only)",
    )

    @property
    def names_tokenizer(self) -> bool:
        return bool(self.tokenizer_type or self.tokenizer_model or self.vocab_file)

    @model_validator(mode="after")
    def _check(self) -> "TokenizerConfig":
        if self.tokenizer_hf_include_special_tokens and self.tokenizer_type not in (None, "HuggingFaceTokenizer"):
            raise ValueError(f"--tokenizer-hf-include-special-tokens does nothing for {self.tokenizer_type}. Drop it.")
        return self


class DataConfig(Section):
    """Data"""

    seq_length: int = Field(gt=0, le=_LONGEST_SAMPLE, description="tokens in a sample")
    data_path: list[str] = Field(default=[], description="PREFIX..., or WEIGHT PREFIX pairs to blend")
    train_data_path: list[str] = Field(default=[], description="the same, for training alone; replaces --split")
    valid_data_path: list[str] = Field(default=[], description="the same, for validation alone")
    test_data_path: list[str] = Field(default=[], description="the same, for the test alone")
    data_args_path: Path | None = Field(default=None, description="a text file that holds the words of --data-path")
    per_split_data_args_path: Path | None = Field(
        default=None, description="a JSON file with such words under the keys train, valid and test"
    )
    multiple_validation_sets: bool = Field(default=False, description="score each validation prefix apart")
    validation_set_names: list[str] = Field(default=[], description="their names in the log and on the boards")
    dataloader_type: Literal["single", "cyclic"] = Field(
        default="single", description="cyclic goes round the samples, and shuffles them anew each time"
    )
    mock_data: bool = Field(default=False, description="train on generated tokens")
    split: str = Field(default="969,30,1", description="shares of training, validation and test documents")
    eod_mask_loss: bool = Field(default=False, description="do not score the token after a document's end")
    reset_position_ids: bool = Field(default=False, description="count positions from each document's start")
    reset_attention_mask: bool = Field(default=False, description="let a token see only its own document")
    data_cache_path: Path | None = Field(
        default=None, description="keep sample orders in this folder, where ranks share them"
    )

    @property
    def names_data(self) -> bool:
        """Whether any flag gives data. A `Trainer` may be given all of its data in Python."""
        return any(getattr(self, name) for name in (*WHOLE_DATA, *SPLIT_PATHS))

    @property
    def packed(self) -> bool:
        """Whether the model needs to know where a sample's documents start."""
        return self.reset_attention_mask or self.reset_position_ids

    @model_validator(mode="after")
    def _check(self) -> "DataConfig":
        own = next((name for name in SPLIT_PATHS if getattr(self, name)), None)
        at_most_one(self, *WHOLE_DATA, *filter(None, [own]))
        at_most_one(self, "mock_data", "multiple_validation_sets")
        needs(self, self.multiple_validation_sets, "--multiple-validation-sets", "validation_set_names")
        if self.per_split_data_args_path:
            own = "per_split_data_args_path"
        if own and "split" in self.model_fields_set:
            raise ValueError(f"--split divides --data-path, but {flag(own)} is used whole. Drop --split.")
        return self
