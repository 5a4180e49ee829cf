"""Linears and embeddings whose weight gradients go straight into the engine's buffer, as those of megasp's blocks do.

Autograd would make a temporary gradient as large as the weight, and a zero-bubble schedule could not defer its GEMM.
"""

from functools import partial

from torch import Tensor, nn

from megasp.kernels.provider import Kernels
from megasp.mpu.autograd import ColumnLinearFunction, LinearCall, VocabParallelLookup
from megasp.mpu.group import Group
from megasp.transformers_model.placeholders import replace_forward


def fuse_weight_gradient(module: nn.Module, kernels: Kernels) -> None:
    """For a module that runs once in a forward pass. One that is not quite a plain linear or look-up is left alone."""
    if type(module) is nn.Linear:
        call = LinearCall(Group(), sp_ranges=None, ring_overlap=False, gemms=kernels.gemms(), saves_cast=False)
        replace_forward(module, partial(_linear, module, call))
    elif isinstance(module, nn.Embedding) and module.max_norm is None and not module.scale_grad_by_freq:
        module.__class__ = _with_fused_lookup(type(module))


def _linear(module: nn.Linear, call: LinearCall, x: Tensor) -> Tensor:
    return ColumnLinearFunction.apply(x, module.weight, module.bias, call)


class _FusedEmbedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return VocabParallelLookup.apply(input, self.weight, 0, Group(), None, self.padding_idx)


def _with_fused_lookup(kind: type[nn.Embedding]) -> type[nn.Embedding]:
    """A subclass keeps its own `forward`, which may scale the result, and its `super().forward` is then ours."""
    return _FusedEmbedding if kind is nn.Embedding else type(kind.__name__, (kind, _FusedEmbedding), {})
