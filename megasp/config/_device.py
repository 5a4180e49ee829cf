"""The flags for devices, precision and kernels."""

from typing import Literal

from pydantic import Field

from megasp.config._base import Section


class DeviceConfig(Section):
    """Device and precision"""

    device: Literal["cpu", "cuda"] | None = Field(default=None, description="default: cuda where there is one")
    bf16: bool = Field(default=False, description="compute in bfloat16, with fp32 masters and gradients")
    compile: bool | None = Field(default=None, description="torch.compile the regions between products (default: off)")
    distributed_timeout_minutes: float = Field(default=10, gt=0, description="longest wait for other ranks")

    @property
    def dtype_name(self) -> Literal["float32", "bfloat16", "float16"]:
        """Of weights and activations, as torch names it."""
        return "bfloat16" if self.bf16 else "float32"

    @property
    def element_bytes(self) -> int:
        return 4 if self.dtype_name == "float32" else 2
