"""The plain model's mixture of experts. Every expert takes every token, and a mask keeps the chosen ones."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x / (1 + torch.exp(-1.702 * x)),
}


class Routing(NamedTuple):
    """Both are [sample, token, expert]."""

    logits: Tensor
    chosen: Tensor  # 0 or 1.


def has_experts(config, layer):
    pattern = config.moe_layer_freq or 1
    return bool(config.num_experts) and bool(pattern[layer] if isinstance(pattern, list) else layer % pattern == 0)


def expert_shapes(config, name):
    """Without the shared experts' MLP."""
    count, hidden, width = config.num_experts, config.hidden_size, config.moe_ffn_hidden_size or config.ffn_hidden_size
    first = {"gate_up": (count, 2 * width, hidden)} if config.swiglu else {"up": (count, width, hidden)}
    matrices = {"router": (count, hidden), **{f"experts.{key}": own for key, own in first.items()}}
    matrices["experts.down"] = count, hidden, width
    shapes = {f"{key}.weight": shape for key, shape in matrices.items()}
    shapes |= {f"{key}.bias": shape[:-1] for key, shape in matrices.items() if config.mlp_bias}
    shapes |= {"router.expert_bias": (count,)} if config.moe_router_enable_expert_bias else {}
    shapes |= {"shared_gate.weight": (1, hidden)} if config.moe_shared_expert_gate else {}
    return {f"{name}.{key}": shape for key, shape in shapes.items()}


def activation(config, gate, up):
    if gate is None:
        return ACTIVATIONS["gelu_tanh" if config.tanh_gelu else "gelu"](up)
    limit = config.activation_func_clamp_value or torch.inf
    return ACTIVATIONS[config.glu_activation](gate.clamp(max=limit)) * (
        up.clamp(-limit, limit) + config.glu_linear_offset
    )


def _top(scores, count):
    return torch.zeros_like(scores).scatter(-1, scores.topk(count).indices, 1)


def mixture(config, weights, name, x, loras=(), router_input=None):
    """The routed experts' part of the output."""

    def weight(key):
        scales = [lora.scale for lora in loras if f"{name}.{key}.weight" in lora.weights]
        update = sum(
            own * weights[f"{name}.{key}.lora_B.weight"] @ weights[f"{name}.{key}.lora_A.weight"] for own in scales
        )
        return weights[f"{name}.{key}.weight"] + update

    router_input = x if router_input is None else router_input
    logits, k = router_input @ weight("router").T + weights.get(f"{name}.router.bias", 0), config.moe_router_topk
    is_sigmoid = config.moe_router_score_function == "sigmoid"
    scores = logits.sigmoid() if is_sigmoid else logits.softmax(-1)
    ranked = (scores if is_sigmoid or config.moe_router_pre_softmax else logits).detach()
    ranked = ranked + weights.get(f"{name}.router.expert_bias", 0)
    if groups := config.moe_router_num_groups:
        by_group = ranked.unflatten(-1, (groups, -1))
        group_scores = by_group.topk(k // config.moe_router_group_topk).values.sum(-1)
        ranked = (by_group + _top(group_scores, config.moe_router_group_topk).log().unsqueeze(-1)).flatten(-2)
    chosen = _top(ranked, k)
    shares = scores * chosen
    if k > 1 if is_sigmoid else not config.moe_router_pre_softmax:
        shares = shares / shares.sum(-1, keepdim=True)
    shares = shares * weights.get(f"{name}.expert_scale", 1)

    first = "experts.gate_up" if config.swiglu else "experts.up"
    inner = torch.einsum("bsh,efh->bsef", x, weight(first)) + weights.get(f"{name}.{first}.bias", 0)
    inner = activation(config, *(inner.chunk(2, -1) if config.swiglu else (None, inner)))
    outputs = torch.einsum("bsef,ehf->bseh", inner, weight("experts.down")) + weights.get(
        f"{name}.experts.down.bias", 0
    )
    return config.moe_router_topk_scaling_factor * (shares.unsqueeze(-1) * outputs).sum(2), Routing(logits, chosen)


def imbalance(config, logits):
    """For each sample: 1 if its tokens are spread evenly."""
    scores = logits.sigmoid() if config.moe_router_score_function == "sigmoid" else logits.softmax(-1)
    probabilities, k = scores / scores.sum(-1, keepdim=True), config.moe_router_topk
    return config.num_experts * (_top(probabilities.detach(), k).mean(1) / k * probabilities.mean(1)).sum(-1)


def router_losses(config, routing, scored):
    """Means over the samples, in which each counts by its number of `scored` tokens."""
    shares = scored / scored.sum().clamp(min=1)
    by_sample = {
        "seq_load_balancing_loss": config.moe_aux_loss_coeff[0] * imbalance(config, routing.logits),
        "z_loss": config.moe_z_loss_coeff * routing.logits.logsumexp(-1).square().mean(1),
    }
    return {name: (shares * values).sum() for name, values in by_sample.items()}


def bias_change(config, routing):
    loads = routing.chosen.sum((0, 1))
    return config.moe_router_bias_update_rate * (loads.mean() - loads).sign()
