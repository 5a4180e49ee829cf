"""What a device needs beyond its tensors."""

from megasp.layout.stages import Device

NCCL_BYTES = 3 * 2**29  # NCCL's buffers for four communicators, outside PyTorch's allocator. An assumption.
_WORKSPACE_BYTES = 2**29  # For cuBLAS and attention, and the allocator's rounding to pages.
_FRAGMENTATION = 0.06  # As a share of the activations, since only they are allocated and freed in a step.
_USABLE = 0.9  # The share of a device's memory that tensors may fill.


def reserved_bytes(tensors: int, activations: int) -> int:
    """What PyTorch's allocator takes of a GPU, at a peak of `tensors` bytes that includes `activations`."""
    return tensors + round(_FRAGMENTATION * activations) + _WORKSPACE_BYTES


def usable_bytes(device: Device) -> float:
    """The most bytes of tensors that a plan may put on `device`."""
    most = _USABLE * device.memory
    if device.on_gpu:  # On a small GPU, the fixed overheads take more than a tenth.
        most = min(most, (device.memory - NCCL_BYTES - _WORKSPACE_BYTES) / (1 + _FRAGMENTATION))
    return max(most, device.memory / 2)
