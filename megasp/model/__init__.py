"""One decoder for GPT-2 and the Llama family."""

__all__: list[str] = []
