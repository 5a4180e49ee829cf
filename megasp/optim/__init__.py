"""Flat buffers, gradient sums, AdamW and the learning rate."""

__all__: list[str] = []
