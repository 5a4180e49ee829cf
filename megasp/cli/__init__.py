"""Flags to configs, one file a command."""

__all__: list[str] = []
