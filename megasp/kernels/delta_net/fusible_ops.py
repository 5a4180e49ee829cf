"""Gated DeltaNet's ops before and after the delta rule. `torch.compile` can fuse each function whole."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megasp.kernels.gemm import accumulation_dtype

_LENGTH_EPSILON = 1e-6  # Added to the squared length of a query or a key.


def convolve(x: Tensor, history: Tensor | None, taps: Tensor, reach: Tensor | None) -> Tensor:
    """Apply a causal convolution to each channel of `x`, which is [s, b, channels], and then SiLU.

    `taps` is [width, channels], and its last row is for the token itself. `history` has the width - 1 tokens before
    `x`, which are otherwise zeros. `reach` is [s, b]: how many earlier tokens of its own document each token has.
    """
    length, behind = len(x), len(taps) - 1
    padded = F.pad(x, (0, 0, 0, 0, behind, 0)) if history is None else torch.cat([history, x])
    taps = taps.to(accumulation_dtype(x.dtype))
    total = x * taps[behind]
    for distance in range(1, behind + 1):
        earlier = padded[behind - distance :][:length]
        if reach is not None:
            earlier = earlier * (reach >= distance).unsqueeze(-1)
        total = torch.addcmul(total, earlier, taps[behind - distance])
    return F.silu(total).to(x.dtype)


def unit_heads(x: Tensor, head_size: int, scale: float) -> Tensor:
    """Split [s, b, heads * head_size] into heads, and give each the length `scale`."""
    wide = x.unflatten(-1, (-1, head_size)).to(accumulation_dtype(x.dtype))
    return (wide * ((wide.square().sum(-1, keepdim=True) + _LENGTH_EPSILON).rsqrt() * scale)).to(x.dtype)


def log_decay(a: Tensor, log_rate: Tensor, bias: Tensor) -> Tensor:
    """Return the logarithm of each token's decay of each head's state, in fp32 or wider."""
    dtype = accumulation_dtype(a.dtype)
    return -log_rate.to(dtype).exp() * F.softplus(a.to(dtype) + bias.to(dtype))


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Return RMSNorm(x) * SiLU(gate). `x` is [s, b, heads, d], and `gate` and the result are [s, b, heads * d]."""
    wide = x.to(accumulation_dtype(x.dtype))
    normed = wide * (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight
    return (normed.flatten(2) * F.silu(gate.to(wide.dtype))).to(x.dtype)
