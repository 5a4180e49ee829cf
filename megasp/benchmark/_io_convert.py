"""The memory of each conversion, beside the model's size."""

from pathlib import Path

from megasp.benchmark._conversion import conversion_memory

_GIGABYTES = 2.0


def measure(folder: Path, scale: float, rounds: int) -> list[tuple[str, ...]]:
    """Memory does not vary as time does, so there is one round."""
    size = _GIGABYTES * scale
    rows = [
        (source, saver, f"{peak / 1e9:.2f}", f"{peak / 1e9 / size:.2f}")
        for source, saver, peak in conversion_memory(folder, size)
    ]
    return [("from", "to", "peak GB beyond the imports", f"of the model's {size:g} GB"), *rows]
