"""Schedules as lists of actions, and the executor that runs them."""

__all__: list[str] = []
