"""Which of the faster code paths of `transformers` a model may take: those on which its miniature agrees with eager."""

import json
from functools import lru_cache

import torch
from torch import Tensor

from megasp.transformers_model.library import Backends, quiet
from megasp.transformers_model.miniature import random_model, sample_ids
from megasp.transformers_model.structure import Structure

TOLERANCE = 1e-4  # Relative, in fp32.


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Infinite where either has a NaN, so that no comparison passes."""
    error = torch.linalg.vector_norm(actual - expected) / torch.linalg.vector_norm(expected).clamp(min=1e-30)
    return error.nan_to_num(torch.inf, torch.inf).item()


def choose_backends(structure: Structure) -> Backends:
    """SDPA may lack a model's cap or bias on the scores, and grouped GEMMs its kind of experts."""
    return _choose(json.dumps(structure.miniature))


@lru_cache(maxsize=8)
def _choose(settings_json: str) -> Backends:
    model, chosen = random_model(json.loads(settings_json), Backends()), Backends()
    ids = sample_ids(model)
    with torch.no_grad(), quiet():
        expected = model(input_ids=ids, use_cache=False).logits
        has_experts = any("expert" in name and weight.ndim == 3 for name, weight in model.named_parameters())
        for change in [{"attention": "sdpa"}, {"experts": "grouped_mm"}][: 1 + has_experts]:
            try:
                model = random_model(json.loads(settings_json), chosen._replace(**change))
                logits = model(input_ids=ids, use_cache=False).logits
            except Exception:  # That is how a model says that it lacks the path.
                continue
            if relative_error(logits, expected) <= TOLERANCE:
                chosen = chosen._replace(**change)
    return chosen
