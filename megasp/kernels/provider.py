"""The seam between the model and whatever computes it. It is chosen once, at start-up."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
import torch.nn.attention
from torch import Tensor

from megasp.config.device import AttentionBackend
from megasp.kernels import adam, attention, eager_ops, fusible_ops
from megasp.kernels.gemm import LinearGemms

Region = TypeVar("Region", bound=Callable[..., Any])

_VARIANTS = 64  # Of a region, in a process. Training, validation, recomputation and each further model have their own.


class Kernels:
    """PyTorch's. Another provider replaces some, and says so in `names`."""

    def __init__(self, compiled: bool = False, backend: AttentionBackend = "auto") -> None:
        def region(definition: Region, eager: Region | None = None) -> Region:
            return _compiled(definition) if compiled else eager or definition

        self.compiled, self.backend = compiled, backend
        self.names = dict.fromkeys(("GEMMs", "weight gradients", "norms", "attention", "AdamW"), "PyTorch")
        self.norm: Callable[[Tensor, fusible_ops.NormWeights], Tensor] = region(fusible_ops.norm, eager_ops.norm)
        self.residual = region(fusible_ops.residual)
        self.residual_norm: Callable[..., tuple[Tensor, Tensor]] = region(
            fusible_ops.residual_norm, eager_ops.residual_norm
        )
        self.split_heads = region(fusible_ops.split_heads, eager_ops.split_heads)
        self.swiglu = region(fusible_ops.swiglu, eager_ops.swiglu)
        self.softmax = fusible_ops.Softmax(
            region(fusible_ops.begin_softmax, eager_ops.begin_softmax),
            region(fusible_ops.finish_softmax, eager_ops.finish_softmax),
        )
        self.attention: Callable[..., Tensor] = partial(attention.attention, backend=backend)
        self.gemms: Callable[[], LinearGemms] = LinearGemms  # Called once for each linear of a layer.
        self.head_gemms = LinearGemms()  # Never in FP8.
        self.adamw: adam.AdamKernel = adam.adamw
        self.after_update: Callable[[], None] = lambda: None
        self.after_evaluation: Callable[[], None] = lambda: None

    def use_norm(self, norm: Callable[[Tensor, fusible_ops.NormWeights], Tensor]) -> None:
        self.norm, self.residual_norm = norm, partial(eager_ops.residual_norm, residual=self.residual, norm=norm)

    def describe(self) -> str:
        jobs = {name: [job for job in self.names if self.names[job] == name] for name in self.names.values()}
        own = "PyTorch" + ", compiled" * self.compiled + f", {self.backend} attention" * (self.backend != "auto")
        own += ", FlashAttention 3" * (torch.nn.attention.current_flash_attention_impl() == "FA3")
        return "; ".join([own, *(f"{name} for {', '.join(jobs[name])}" for name in jobs if name != "PyTorch")])


def _compiled(definition: Region) -> Region:
    compiled, config = torch.compile(definition, fullgraph=True, dynamic=False), torch._dynamo.config

    @wraps(definition)
    def run(*arguments: Any) -> Any:
        # At each call, because the setting is a thread's own, and a GPU recomputes in autograd's thread.
        if config.recompile_limit < _VARIANTS:
            config.recompile_limit = _VARIANTS
        return compiled(*arguments)

    return cast(Region, run)
