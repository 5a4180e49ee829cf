"""What a device needs beyond its tensors."""

from megasp.layout.stages import Device

NCCL_BYTES = 3 * 2**29  # Its buffers for four communicators, outside PyTorch's allocator. An assumption.
_WORKSPACE_BYTES = 2**29  # Of cuBLAS and attention, and the allocator's unused ends of pages.
_FRAGMENTATION = 0.06  # Of the activations, which alone come and go.
_USABLE = 0.9


def reserved_bytes(tensors: int, activations: int) -> int:
    """What PyTorch's allocator takes of a GPU, at a peak of `tensors` bytes that includes `activations`."""
    return tensors + round(_FRAGMENTATION * activations) + _WORKSPACE_BYTES


def usable_bytes(device: Device) -> float:
    """The most that a plan fills with tensors."""
    most = _USABLE * device.memory
    if device.on_gpu:  # On a small one, the fixed costs take more than a tenth.
        most = min(most, (device.memory - NCCL_BYTES - _WORKSPACE_BYTES) / (1 + _FRAGMENTATION))
    return max(most, device.memory / 2)
