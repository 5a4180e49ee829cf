"""The package's plain model, trained by PyTorch's own AdamW."""

import math

import torch

from megasp.training.reference import attend, logits, mean_loss, random_weights, visible

__all__ = ["attend", "logits", "mean_loss", "random_weights", "train", "visible"]


def train(job, weights, steps):
    """Yield each step's loss, norm before clipping, clipped gradients and new weights."""
    weights = {name: weight.clone().requires_grad_() for name, weight in weights.items()}
    config, batch = job.options.optimizer, job.global_batch_size
    groups = [
        {"params": [w for w in weights.values() if w.ndim == 2], "weight_decay": config.weight_decay},
        {"params": [w for w in weights.values() if w.ndim == 1], "weight_decay": 0.0},
    ]
    betas = config.adam_beta1, config.adam_beta2
    optimizer = torch.optim.AdamW(groups, lr=job.options.learning_rate.lr, betas=betas, eps=config.adam_eps)
    for step in range(steps):
        optimizer.zero_grad()
        numbers = range(step * batch, (step + 1) * batch)
        loss = mean_loss(job.model, weights, job.train, numbers, job.options.run.seed, job.options.data)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), config.clip_grad or math.inf)
        optimizer.step()
        grads = {name: weight.grad.clone() for name, weight in weights.items()}
        yield loss.item(), norm.item(), grads, {name: weight.detach().clone() for name, weight in weights.items()}
