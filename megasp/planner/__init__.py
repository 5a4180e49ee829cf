"""Choosing a layout for a cluster: device figures, predicted time and memory, the search and its picture."""

__all__: list[str] = []
