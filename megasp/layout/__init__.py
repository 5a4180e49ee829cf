"""Which rank holds which box of which tensor: pure arithmetic, with no processes and no torch."""

__all__: list[str] = []
