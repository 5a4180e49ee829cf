"""What the planner knows of a device: a few rates, measured into a profile or derived from a data sheet."""

from typing import Literal, NamedTuple

from pydantic import Field

from megasp.config.layout_file import DeviceKind
from megasp.config.yaml_files import Amount, Keys
from megasp.layout.loads import Load

PROFILE_VERSION = 1


class Link(Keys):
    """For one device, in each direction."""

    gb_per_second: Amount
    latency_us: float = Field(default=10, ge=0)

    def seconds(self, size: float, messages: int = 1) -> float:
        return messages * self.latency_us / 1e6 + size / self.gb_per_second / 1e9


class Links(Keys):
    inside_node: Link | None = None
    between_nodes: Link | None = None


class Rates(Keys):
    """Each is for a second."""

    product_flops: Amount
    operand_bytes: Amount  # A product takes its multiplications' time, plus that of moving its three matrices.
    attention_flops: Amount
    pointwise_bytes: Amount  # Of what a layer saves, for all of its work but products and attention.
    logits: Amount
    updates: Amount  # Weights.

    def gemm_seconds(self, rows: int, inputs: int, outputs: int, element_bytes: int) -> float:
        operands = rows * inputs + inputs * outputs + rows * outputs
        return 2 * rows * inputs * outputs / self.product_flops + operands * element_bytes / self.operand_bytes

    def linears_seconds(self, load: Load) -> float:
        """A layer's, in one of its three passes."""
        return sum(self.gemm_seconds(load.tokens, *shape, load.element_bytes) for shape in load.gemms)

    def head_gemm_seconds(self, load: Load) -> float:
        piece = self.gemm_seconds(load.piece, load.hidden, load.vocab, load.element_bytes)
        return 3 * piece * load.tokens / load.piece


class Shape(Keys):
    """What a profile was measured on."""

    dtype: str
    hidden_size: int
    ffn_hidden_size: int
    seq_length: int


class Profile(Keys):
    format: Literal["megasp-profile"]
    version: int
    name: str
    kind: DeviceKind
    memory_gb: Amount
    shape: Shape
    rates: Rates
    links: Links


class DataSheet(NamedTuple):
    """NVIDIA's figures, without sparsity, for the SXM form where there is one."""

    match: str | None
    tflops: float  # In 16 bits.
    fp32_tflops: float
    memory_gb_per_second: float
    memory_gb: float | None
    link_gb_per_second: float  # NVLink or PCIe, in one direction.
    bf16: bool = True  # It came with flash attention's instructions.
    fp8: bool = True

    def rates(self, element_bytes: int) -> Rates:
        """The shares of the peaks are assumptions."""
        peak, memory = (
            1e12 * (self.tflops if element_bytes == 2 else self.fp32_tflops),
            0.8e9 * self.memory_gb_per_second,
        )
        return Rates(
            product_flops=0.75 * peak,
            operand_bytes=2 * memory,  # Half of the traffic hides behind the multiplications.
            attention_flops=(0.5 if self.bf16 and element_bytes == 2 else 0.25) * peak,
            pointwise_bytes=memory / 4,  # Each saved byte is written and read once, and so is its gradient.
            logits=memory / (5 * element_bytes),
            updates=memory / 50,
        )


PRESETS = {
    "B200-180GB": DataSheet("B200", 2250, 75, 7700, 179, 900),
    "H200-141GB": DataSheet("H200", 989, 67, 4800, 139, 450),
    "H100-80GB": DataSheet("H100", 989, 67, 3350, 79, 450),
    "A100-80GB": DataSheet("A100 80GB", 312, 19.5, 2039, 79, 300, fp8=False),
    "A100-40GB": DataSheet("A100 40GB", 312, 19.5, 1555, 39, 300, fp8=False),
    "L40S-48GB": DataSheet("L40S", 362, 91.6, 864, 44, 32),
    "RTX4090-24GB": DataSheet("4090", 165, 82.6, 1008, 23, 32),
    "V100-32GB": DataSheet("V100", 125, 15.7, 900, 31, 150, bf16=False, fp8=False),
}
