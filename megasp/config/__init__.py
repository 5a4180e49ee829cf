"""Frozen, typed and validated options. Each field is a flag or a key of a file."""

__all__: list[str] = []
