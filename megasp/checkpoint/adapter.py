"""Defines what a LoRA save records beside its tensors."""

from typing import Literal

from pydantic import Field

from megasp.config.base import Section
from megasp.config.files.peft import PeftConfig


class BaseWeight(Section):
    """The record of one frozen weight that stays in the base model."""

    shape: tuple[int, ...]
    checksums: list[int]  # Of each slab of its values in fp32, so that a copy in any format will do.


class Base(Section):
    """The checkpoint from which a LoRA save takes its frozen weights."""

    folder: str  # An absolute path.
    hub_name: str | None = None  # If that folder is a download.
    weights: dict[str, BaseWeight]


class Quantization(Section):
    """How the base of an adapter is quantized."""

    type: Literal["nf4"] = "nf4"
    skipped: list[str] = Field(default=[])  # Hugging Face's names of the linears' weights that are left as they are.


class Adapter(Section):
    """A LoRA adapter's options, and the model that it adapts."""

    model_type: str | None  # Of the Hugging Face model whose module names `peft` uses. None if no family fits.
    peft: PeftConfig
    base: Base | None = None  # None if the save holds the frozen weights itself, or if there is no save yet.
    changed_fields: list[str] = Field(default=[])  # Of `ModelConfig`, those that flags have changed from the base's.
    quantization: Quantization | None = Field(default=None, exclude_if=lambda value: value is None)
