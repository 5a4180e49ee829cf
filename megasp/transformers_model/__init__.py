"""Any decoder of the `transformers` library as a pipeline stage. `docs/reference/transformers.md` says what works.

Nothing here knows a family. `miniature.py` shrinks a model's config, and `structure.py` watches that small model run,
to learn where its layers are and what uses each tensor. `spec.py` describes the real model from that, and `stage.py`
runs a part of it. Before training, `comparison.py` cuts the miniature into stages and compares it with the uncut one.

A logical parameter's name is its key in the model's `state_dict`. `library.py` imports `transformers` on first use.
Outside this package, ask the `ModelSpec` what a model can do, and not which implementation it has.
"""
