"""When a transfer is worth cutting into pieces, so that each piece overlaps with the compute of another."""

from typing import NamedTuple

# What the host spends on one piece: a batch of sends and receives, its wait and its kernels.
_HOST_SECONDS = 4e-4
_GEMM_EFFICIENCY = 0.6  # Of a GPU's peak.
NVLINK_BYTES_PER_SECOND = 200e9
PCIE_BYTES_PER_SECOND = 15e9  # A network between nodes is about as fast.


class OverlapRule(NamedTuple):
    """Pieces multiply the launches, so they pay only if each keeps the GPU or the link busy until the next is issued.

    The rates are a data sheet's and not measured, so that a run repeats. A group's ranks share one rule.
    """

    peak_flops: float = 989e12
    link_bytes_per_second: float = NVLINK_BYTES_PER_SECOND
    forced: bool | None = None

    def pays(self, flops: float, sent_bytes: float) -> bool:
        """For a piece that computes `flops` while `sent_bytes` travel."""
        if self.forced is not None:
            return self.forced
        compute_seconds = flops / (_GEMM_EFFICIENCY * self.peak_flops)
        return max(compute_seconds, sent_bytes / self.link_bytes_per_second) >= _HOST_SECONDS
