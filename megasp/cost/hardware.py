"""Holds the one table of hardware. MFU, the planner's presets and the rule for overlapping transfers all read it."""

import re
from typing import NamedTuple

NETWORK_GB_PER_SECOND = 20  # For each GPU, between nodes whose network is not known.
_LINK_EFFICIENCY = 0.7  # Collectives and copies reach about this share of a link's rate.


class Efficiency(NamedTuple):
    """The shares of a GPU's 16-bit peak that training keeps up."""

    gemms: float
    attention: float  # By FlashAttention 2.
    cudnn_attention: float | None = None  # Where cuDNN takes the attention that has no window and no packing.


# Power limits GPUs to different shares of their peaks. These two `gemms` are fitted to the runs in
# docs/reference/planning.md.
# Attention's shares on Hopper and Blackwell follow the kernel benchmarks that are named there.
_HOPPER = Efficiency(gemms=0.65, attention=0.35, cudnn_attention=0.55)
_AMPERE = Efficiency(gemms=0.8, attention=0.55)
_BLACKWELL = Efficiency(gemms=0.65, attention=0.15, cudnn_attention=0.5)
# These are assumptions. GeForce cards have power to spare at their halved rate, and Volta has no FlashAttention.
_GEFORCE = Efficiency(gemms=0.9, attention=0.6)
_LOW_POWER = Efficiency(gemms=0.55, attention=0.3)
_LOW_POWER_HOPPER = _LOW_POWER._replace(cudnn_attention=0.45)
_VOLTA = Efficiency(gemms=0.75, attention=0.25)


class DataSheet(NamedTuple):
    """NVIDIA's figures, without sparsity, and how much of them training reaches."""

    match: str | None  # Words of the device's name.
    tflops: float  # In 16 bits, with sums in fp32. A GeForce card does that at half of its rate with fp16 sums.
    fp32_tflops: float
    memory_gb_per_second: float
    memory_gb: float  # The GiB that are left beside the CUDA context.
    pcie_gb_per_second: float = 32  # To the host, in one direction. The default is 16 lanes of PCIe 4.
    nvlink_gb_per_second: float | None = None  # Where it joins all GPUs of a node. Bridges between pairs do not count.
    efficiency: Efficiency = _AMPERE
    peer_to_peer: bool = True  # Without it, what one GPU sends to another passes through the host's memory.
    bf16: bool = True
    fp8: bool = True

    @property
    def gemm_flops(self) -> float:
        """The FLOP/s that 16-bit GEMMs keep up."""
        return 1e12 * self.tflops * self.efficiency.gemms

    @property
    def host_gb_per_second(self) -> float:
        """What copies to and from pinned host memory reach."""
        return _LINK_EFFICIENCY * self.pcie_gb_per_second

    @property
    def peer_gb_per_second(self) -> float:
        """What collectives reach between two such GPUs of one node."""
        if self.nvlink_gb_per_second:
            return _LINK_EFFICIENCY * self.nvlink_gb_per_second
        return self.host_gb_per_second if self.peer_to_peer else self.host_gb_per_second / 2


DATA_SHEETS = {
    "GB200-186GB": DataSheet("GB200", 2500, 80, 8000, 184, 225, 900, _BLACKWELL),
    "B200-180GB": DataSheet("B200", 2250, 75, 7700, 178, 64, 900, _BLACKWELL),
    "GH200-96GB": DataSheet("GH200", 989, 67, 4000, 94, 450, None, _HOPPER),
    "H200-141GB": DataSheet("H200", 989, 67, 4800, 139, 64, 450, _HOPPER),
    "H200-NVL-141GB": DataSheet("H200 NVL", 835, 60, 4800, 139, 64, None, _HOPPER),
    "H100-80GB": DataSheet("H100", 989, 67, 3350, 79, 64, 450, _HOPPER),
    "H100-NVL-94GB": DataSheet("H100 NVL", 835, 60, 3900, 92, 64, None, _LOW_POWER_HOPPER),
    "H100-PCIe-80GB": DataSheet("H100 PCIe", 756, 51, 2000, 79, 64, None, _LOW_POWER_HOPPER),
    "A100-80GB": DataSheet("A100 80GB", 312, 19.5, 2039, 79, 32, 300, _AMPERE, fp8=False),
    "A100-40GB": DataSheet("A100 40GB", 312, 19.5, 1555, 39, 32, 300, _AMPERE, fp8=False),
    "A100-PCIe-80GB": DataSheet("A100 80GB PCIe", 312, 19.5, 1935, 79, 32, None, _AMPERE, fp8=False),
    "A100-PCIe-40GB": DataSheet("A100 40GB PCIe", 312, 19.5, 1555, 39, 32, None, _AMPERE, fp8=False),
    "L40S-48GB": DataSheet("L40S", 362, 91.6, 864, 44, 32, None, _LOW_POWER),
    "A10-24GB": DataSheet("A10", 125, 31.2, 600, 22, 32, None, _LOW_POWER, fp8=False),
    "RTX5090-32GB": DataSheet("5090", 209.5, 104.8, 1792, 31, 64, None, _GEFORCE, peer_to_peer=False),
    "RTX4090-24GB": DataSheet("4090", 165.2, 82.6, 1008, 23, 32, None, _GEFORCE, peer_to_peer=False),
    "RTX3090-24GB": DataSheet("3090", 71, 35.6, 936, 23, 32, None, _GEFORCE, peer_to_peer=False, fp8=False),
    "V100-32GB": DataSheet("V100", 125, 15.7, 900, 31, 16, 150, _VOLTA, bf16=False, fp8=False),
    "V100-PCIe-32GB": DataSheet("V100 PCIe", 112, 14, 900, 31, 16, None, _VOLTA, bf16=False, fp8=False),
}
UNKNOWN_GPU = DataSheet(None, 0, 0, 0, 0)  # It has the links and the efficiencies that we assume without a data sheet.

_OTHER_PRODUCTS = {"TI", "D", "LAPTOP", "MIG"}  # With one of these words, a known name is a chip of another speed.


def data_sheet_of(device_name: str) -> DataSheet | None:
    """Find the sheet that has the most words of this name. Only whole words count: an A100 is no A10."""
    words = _words(device_name)
    if words & _OTHER_PRODUCTS:
        return None
    matching = [sheet for sheet in DATA_SHEETS.values() if _words(sheet.match or "") <= words]
    return max(matching, key=lambda sheet: len(sheet.match or ""), default=None)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[A-Z0-9]+", name.upper()))
