"""Our checkpoint format, and Hugging Face's in and out."""

__all__: list[str] = []
