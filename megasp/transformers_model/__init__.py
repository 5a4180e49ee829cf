"""Any decoder of the `transformers` library as a pipeline stage. `docs/transformers.md` says what is supported.

`transformers` is optional, so only `library.py` imports it, and only when it is asked for.
"""
