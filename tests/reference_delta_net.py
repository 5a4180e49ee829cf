"""Gated DeltaNet for the plain model: one token at a time, from its definition."""

import torch
import torch.nn.functional as F


def has_delta_net(config, layer):
    pattern = config.linear_attention_freq
    if not config.experimental_attention_variant:
        return False
    return bool(pattern[layer] if isinstance(pattern, list) else (layer + 1) % pattern)


def delta_net_shapes(config, name):
    hidden, heads = config.hidden_size, config.linear_num_value_heads
    keys, values = config.linear_num_key_heads * config.linear_key_head_dim, heads * config.linear_value_head_dim
    rows = {"q": keys, "k": keys, "v": values, "z": values, "b": heads, "a": heads}
    return {
        **{f"{name}.in_{part}.weight": (size, hidden) for part, size in rows.items()},
        **{f"{name}.conv_{part}.weight": (rows[part], 1, config.linear_conv_kernel_dim) for part in "qkv"},
        f"{name}.A_log": (heads,),
        f"{name}.dt_bias": (heads,),
        f"{name}.out_norm.weight": (config.linear_value_head_dim,),
        f"{name}.out_proj.weight": (hidden, values),
    }


def recurrence(q, k, v, g, beta, state=None):
    """One document, with [tokens, heads, ...] tensors. Returns its outputs and its last state."""
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    state = v.new_zeros(v.shape[1], k.shape[2], v.shape[2]) if state is None else state
    outputs = []
    for query, key, value, log_decay, strength in zip(q, k, v, g, beta, strict=True):
        state = state * log_decay.exp()[:, None, None]
        error = value - (key[:, :, None] * state).sum(1)
        state = state + strength[:, None, None] * key[:, :, None] * error[:, None]
        outputs.append((query[:, :, None] * state).sum(1))
    return torch.stack(outputs), state


def delta_net(config, weights, name, x, linear, starts):
    """`x` is [b, s, h]. `linear` applies a weight by its name. Each document runs alone."""
    dk, dv = config.linear_key_head_dim, config.linear_value_head_dim

    def heads(part, projected, size):
        filters = weights[f"{name}.conv_{part}.weight"]
        padded = F.pad(projected.T, (filters.shape[-1] - 1, 0))
        return F.silu((padded.unfold(1, filters.shape[-1], 1) * filters).sum(-1)).T.unflatten(1, (-1, size))

    def document(q, k, v, z, b, a):
        q, k, v = heads("q", q, dk), heads("k", k, dk), heads("v", v, dv)
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        g = -weights[f"{name}.A_log"].exp() * F.softplus(a + weights[f"{name}.dt_bias"])
        out, _ = recurrence(q / dk**0.5, k, v, g, b.sigmoid())
        out = F.rms_norm(out, (dv,), weights[f"{name}.out_norm.weight"], config.norm_epsilon)
        return out.flatten(1) * F.silu(z)

    projections = [linear(f"{name}.in_{part}", x) for part in "qkvzba"]
    rows = []
    for row, own in enumerate(starts or [[]] * len(x)):
        parts = [projected[row].tensor_split(own) for projected in projections]
        rows.append(torch.cat([document(*inputs) for inputs in zip(*parts, strict=True) if len(inputs[0])]))
    return linear(f"{name}.out_proj", torch.stack(rows))
