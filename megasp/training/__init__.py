"""The training loop, evaluation and reports."""

__all__: list[str] = []
