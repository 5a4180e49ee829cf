"""From a checkpoint of any format to another. Only the weights and the tokenizer are carried."""

import shutil
import uuid
from pathlib import Path
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor
from tqdm import tqdm

from megasp.checkpoint._hf import save_hf
from megasp.checkpoint._native import save
from megasp.checkpoint._open import open_checkpoint
from megasp.config._base import ConfigError, Section
from megasp.data._tokenizers import build_tokenizer
from megasp.layout._boxes import Box, Piece, whole
from megasp.layout._weights import model_weights
from megasp.mpu._group import Group

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


class ConvertConfig(Section):
    """Conversion"""

    load_dir: str = Field(description="a megasp or Hugging Face folder, or a hub name")
    save_dir: Path = Field(description="a new or empty folder")
    saver: Literal["megasp", "hf"] = Field(description="the format to write")
    dtype: Literal["fp32", "bf16", "fp16", "float32", "bfloat16", "float16"] | None = Field(
        default=None, description="type of the weights (default: the source's)"
    )


def convert(config: ConvertConfig) -> None:
    target = config.save_dir.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ConfigError(f"--save-dir {config.save_dir} is not empty. Name a new folder, or empty it.")
    checkpoint = open_checkpoint(config.load_dir)
    model, weights = checkpoint.model, model_weights(checkpoint.model)
    tokenizer = build_tokenizer(checkpoint.tokenizer) if checkpoint.tokenizer else None
    dtype = config.dtype and getattr(torch, _DTYPES.get(config.dtype, config.dtype))
    bar = tqdm(total=len(weights), desc="converting", unit="tensor", delay=1)

    def source(name: str, box: Box) -> Tensor:
        bar.update()
        return checkpoint.sources["weight"](name, box).to(dtype=dtype)

    draft = target / f"{uuid.uuid4().hex}.tmp"
    draft.mkdir(parents=True)
    try:
        if config.saver == "hf":
            save_hf(draft, model, source, tokenizer)
        else:
            pieces = (Piece(name, whole(weight.shape)) for name, weight in weights.items())
            state = {"weight": ((piece, source(*piece)) for piece in pieces)}
            save(draft, model, tokenizer, None, state, Group(), torch.device("cpu"))
        for path in list(draft.iterdir()):
            path.rename(target / path.name)
    finally:
        bar.close()
        shutil.rmtree(draft)
