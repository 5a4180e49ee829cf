"""Our checkpoint format, and Megatron's and Hugging Face's in and out."""

__all__: list[str] = []
