"""Process-wide CUDA settings for a command that trains."""

import os
import warnings
from importlib.util import find_spec

import torch
from torch.nn import attention

_QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"
_ALLOCATOR = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def configure_cuda() -> None:
    """Call this before CUDA starts."""
    if not torch.backends.cuda.is_built() or torch.cuda.is_initialized():
        return
    # With one hardware queue, a collective that waits for the one before it holds up every kernel issued after it.
    # Megatron wants that order, to start collectives ahead of GEMMs. Here NCCL's streams have priority instead.
    if os.environ.get(_QUEUES) == "1":
        del os.environ[_QUEUES]
        warnings.warn(f"{_QUEUES}=1 is ignored: it would keep transfers from overlapping with compute.", stacklevel=1)
    # Fixed segments fragment among activations of many sizes, and then reserve far more than tensors need.
    if not any(name in os.environ for name in _ALLOCATOR):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def prefer_flash_attention_3(device: torch.device) -> None:
    """On Hopper, have PyTorch's FlashAttention operators run version 3 if that is installed. It has no dropout."""
    if torch.cuda.get_device_capability(device)[0] != 9 or not find_spec("flash_attn_interface"):
        return
    try:
        attention.activate_flash_attention_impl("FA3")
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        warnings.warn(f"FlashAttention 3 does not load ({error}), so attention falls back to version 2.", stacklevel=1)
