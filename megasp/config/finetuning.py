"""Declares the flags for LoRA and frozen weights."""

from typing import Literal

from pydantic import Field, field_validator

from megasp.config.base import PathOrName, Section

MOST_LORA_RANK = 2**16
BaseType = Literal["nf4", "none"]


class AdapterFiles(Section):
    """LoRA adapters"""

    lora_load: PathOrName | None = Field(
        default=None, description="a PEFT adapter for the model: a folder or a hub name"
    )
    lora_base: PathOrName | None = Field(default=None, description="the base model of a LoRA save, if it has moved")
    quantize_base: BaseType | None = Field(
        default=None,
        description="keep the layers' frozen linears and experts in 4 bits, as QLoRA does (default: as a loaded LoRA "
        "save was trained, or else none)",
    )


class FinetuningConfig(AdapterFiles):
    """LoRA and frozen weights"""

    lora_rank: int | None = Field(
        default=None, gt=0, le=MOST_LORA_RANK, description="freeze the model, and train a new adapter of this rank"
    )
    lora_alpha: float | None = Field(
        default=None, gt=0, description="the update is scaled by alpha / rank (default: the rank)"
    )
    lora_dropout: float | None = Field(
        default=None, ge=0, lt=1, description="dropout on the adapters' inputs (default: 0, or a loaded adapter's)"
    )
    lora_target_modules: list[str] = Field(
        default=[], description="Hugging Face's names of the linears to adapt (default: all but the head and routers)"
    )
    lora_modules_to_save: list[str] = Field(default=[], description="modules to train whole beside the adapter")
    lora_trainable_tokens: list[str] = Field(
        default=[],
        description="ids whose rows of the embedding and the head are trained too, or none (default: the data's added "
        "tokens that the base never trained)",
    )
    freeze: list[str] = Field(default=[], description="shell patterns of weights to leave as they are")

    @field_validator("lora_trainable_tokens")
    @classmethod
    def _check_ids(cls, words: list[str]) -> list[str]:
        if words != ["none"] and (other := next((word for word in words if not word.isdecimal()), None)) is not None:
            raise ValueError(f"{other!r:.60} is no id. Give the tokens' numbers, or only the word none.")
        return words
