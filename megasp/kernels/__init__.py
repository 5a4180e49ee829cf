"""The arithmetic between collectives. Nothing here communicates."""

__all__: list[str] = []
