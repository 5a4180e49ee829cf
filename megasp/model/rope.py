"""Rotary position tables."""

import math

import torch
from torch import Tensor

from megasp.config.model import ModelConfig
from megasp.kernels.fusible_ops import Rotation
from megasp.kernels.gemm import accumulation_dtype


def rotation(model: ModelConfig, positions: Tensor, dtype: torch.dtype) -> Rotation:
    """`positions` is [s, b or 1]. Angles are in float64: fp32 is off by 0.008 radians at position 131,072."""
    size, device = model.rotary_size, positions.device
    frequencies = model.rotary_base ** (-torch.arange(0, size, 2, dtype=torch.float64, device=device) / size)
    if model.use_rope_scaling:
        low, high = model.rope_low_freq_factor, model.rope_high_freq_factor
        turns = model.rope_original_context * frequencies / (2 * math.pi)
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / model.rope_scaling_factor)
    angles = positions[:, :, None, None] * frequencies
    return Rotation(angles.cos().to(accumulation_dtype(dtype)), angles.sin().to(accumulation_dtype(dtype)))
