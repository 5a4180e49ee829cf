"""Indexed token files, sample order, blending and tokenizers. Nothing here imports torch."""

__all__: list[str] = []
