"""Muon from its definition: each iteration is a polynomial of a matrix's singular values."""

import re

import torch

QUINTIC = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]


class PlainMuon:
    """It takes the gradients of its matrices away, so that AdamW skips them."""

    def __init__(self, weights, config):
        self.config, self.groups, self.momenta = config, {}, {}
        for name, weight in weights.items() if config.optimizer == "muon" else ():
            is_skipped = config.moe_router_skip_muon and name.endswith("router.weight")
            is_skipped |= ".conv_" in name
            if (
                name.startswith(("layers.", "mtp."))
                and weight.ndim > 1
                and not name.endswith("bias")
                and not is_skipped
            ):
                name = name if ".experts." in name else name.replace(".up.weight", ".gate.weight")
                name = re.sub(r"\.[kv]\.weight", ".q.weight", name) if config.muon_no_split_qkv else name
                name = re.sub(r"\.in_[kvzba]\.weight", ".in_q.weight", name)  # Gated DeltaNet's one projection.
                self.groups.setdefault(name, []).append(weight)

    @torch.no_grad()
    def step(self, lr):
        config, beta = self.config, self.config.muon_momentum
        for name, parts in self.groups.items():
            grad = torch.cat([part.grad for part in parts], -2)
            momentum = self.momenta[name] = beta * self.momenta.get(name, 0) + (1 - beta) * grad
            direction = beta * momentum + (1 - beta) * grad if config.muon_nesterov else momentum
            left, values, right = torch.linalg.svd(direction, full_matrices=False)
            values = values / values.norm(dim=-1, keepdim=True).clamp(min=1e-7)
            for a, b, c in QUINTIC:
                values = a * values + b * values**3 + c * values**5
            rows, columns = grad.shape[-2:]
            scale = max(rows, columns) if config.muon_scale_mode == "spectral" else rows / columns
            update = left * values[..., None, :] @ right * scale**0.5 * config.muon_extra_scale_factor
            for part, own in zip(parts, update.split([part.shape[-2] for part in parts], -2), strict=True):
                part.mul_(1 - lr * config.weight_decay).sub_(lr * own)
                part.grad = None
