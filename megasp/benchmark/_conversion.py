"""The peak resident memory of a conversion, beyond the imports, for each source format and each saver."""

import multiprocessing
import shutil
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Literal

import torch

from megasp.checkpoint._convert import ConvertConfig, convert
from megasp.checkpoint._hf import save_hf
from megasp.checkpoint._megatron_export import MegatronTarget
from megasp.config._model import ModelConfig
from megasp.layout._boxes import shape_of

_SAVERS: tuple[Literal["megasp", "megatron", "hf"], ...] = ("megasp", "megatron", "hf")


def _model(gigabytes: float) -> ModelConfig:
    """A bf16 Llama with a quarter of its bytes in the embedding, as Llama 3.2 1B nearly has."""
    weights = gigabytes * 1e9 / 2
    hidden = 128 * max(1, round((weights / 256) ** 0.5 / 128))
    return ModelConfig(
        num_layers=max(1, round(0.75 * weights / (16 * hidden**2))),
        hidden_size=hidden,
        ffn_hidden_size=4 * hidden,
        num_attention_heads=hidden // 64,
        vocab_size=max(1, round(weights / 4 / hidden)),
        max_position_embeddings=2048,
        position_embedding_type="rope",
        normalization="RMSNorm",
        swiglu=True,
        qkv_bias=False,
        proj_bias=False,
        mlp_bias=False,
    )


def _resident_bytes(field: str) -> int:
    """From Linux. `getrusage` would report the peak of the process that started this one."""
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def _peak(config: ConvertConfig) -> int:
    imports = _resident_bytes("VmRSS")
    convert(config, MegatronTarget(target_tensor_parallel_size=2) if config.saver == "megatron" else MegatronTarget())
    return _resident_bytes("VmHWM") - imports


def conversion_memory(folder: Path, gigabytes: float) -> Iterator[tuple[str, str, int]]:
    """Yield (source, saver, bytes), each from a new process. `folder` needs room for four copies of the model."""
    (folder / "hf").mkdir()
    save_hf(folder / "hf", _model(gigabytes), lambda _, box: torch.ones(shape_of(box), dtype=torch.bfloat16), None)
    for source in ("hf", "megasp", "megatron"):
        for saver in _SAVERS:
            target = folder / ("copy" if (folder / saver).exists() else saver)  # The first of each is a later source.
            config = ConvertConfig(load_dir=str(folder / source), save_dir=target, saver=saver)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peak = process.submit(_peak, config).result()
            shutil.rmtree(folder / "copy", ignore_errors=True)
            yield source, saver, peak
