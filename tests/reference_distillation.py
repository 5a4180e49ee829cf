"""Megatron's distillation loss on whole logits, written from its definition."""

import torch


def divergence(logits, ids, logprobs):
    """KL(teacher || student) over the entries `ids` that are not negative, and one bucket for the other tokens."""
    listed = (ids[..., None] == torch.arange(logits.shape[-1])).double()  # [..., k, vocabulary]
    p = (logprobs.double().exp()[..., None] * listed).sum(-2)
    log_q = logits.log_softmax(-1)
    p_rest = (1 - p.sum(-1)).clamp(min=1e-8)
    q_rest = (log_q.exp() * (1 - listed.sum(-2))).sum(-1).clamp(min=1e-8)
    return (torch.xlogy(p, p) - p * log_q).sum(-1) + p_rest * (p_rest / q_rest).log()
