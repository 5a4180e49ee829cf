"""oneDNN's fp32 products, which PyTorch ships, for the CPUs on which its default, MKL, leaves AVX-512 unused."""

import os

import torch
from torch import Tensor

from megasp.kernels.gemm import LinearGemms
from megasp.kernels.provider import Kernels


def is_faster(device: torch.device, dtype: torch.dtype) -> bool:
    """By rule and not by timing, so that a run repeats bit for bit. MKL_CBWR asks for one of MKL's own code paths."""
    if device.type != "cpu" or dtype != torch.float32 or "MKL_CBWR" in os.environ:
        return False
    on_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return on_amd and has_both and torch.backends.cpu.get_cpu_capability() == "AVX512"


def default_gemms(device: torch.device, dtype: torch.dtype) -> LinearGemms:
    """The fastest that need no other library."""
    return OneDnnGemms() if is_faster(device, dtype) else LinearGemms()


def install(kernels: Kernels) -> None:
    kernels.gemms, kernels.head_gemms = OneDnnGemms, OneDnnGemms()
    kernels.names["GEMMs"] = "oneDNN"


class OneDnnGemms(LinearGemms):
    """Weight gradients stay with MKL: this call would copy a transposed operand, and cannot add in place."""

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
        bias = None if bias is None else bias.contiguous()  # The call ignores its strides.
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return product if out is None else out.copy_(product)

    def backward(self, grad: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
        return self.forward(grad, weight.T, None, out)
