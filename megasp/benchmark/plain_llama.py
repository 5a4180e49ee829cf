"""A Llama in plain PyTorch, for the peers to train. Its parameters have our logical weights' names."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megasp.config.base import ConfigError, flag
from megasp.config.model import ModelConfig
from megasp.layout.boxes import whole
from megasp.model.init import initial_weights
from megasp.model.rope import rotation
from megasp.training.job import Job

_NEEDS = {
    "qk_layernorm": False,
    "window_size": None,
    "rotary_percent": 1.0,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "qkv_bias": False,
    "normalization": "RMSNorm",
    "position_embedding_type": "rope",
}
_DATA_FLAGS = ("eod_mask_loss", "reset_position_ids", "reset_attention_mask")


def check_plain(job: Job) -> None:
    lacking = [name for name, value in _NEEDS.items() if getattr(job.model, name) != value]
    if lacking := lacking + [name for name in _DATA_FLAGS if getattr(job.options.data, name)]:
        raise ConfigError(f"The peers train a plain Llama, which cannot follow {flag(lacking[0])}. Drop the flag.")


class _Attention(nn.Module):
    def __init__(self, model: ModelConfig) -> None:
        super().__init__()
        self.size = model.kv_channels
        heads = model.num_attention_heads, model.num_query_groups, model.num_query_groups
        self.q, self.k, self.v = (nn.Linear(model.hidden_size, count * self.size, bias=False) for count in heads)
        self.proj = nn.Linear(heads[0] * self.size, model.hidden_size, bias=False)

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        q, k, v = (linear(x).unflatten(-1, (-1, self.size)).transpose(1, 2) for linear in (self.q, self.k, self.v))
        q, k = ((t * turns[0] + t.roll(self.size // 2, -1) * turns[1]).to(v.dtype) for t in (q, k))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.proj(out.transpose(1, 2).flatten(2))


class _MLP(nn.Module):
    def __init__(self, model: ModelConfig) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(model.hidden_size, model.ffn_hidden_size, bias=False) for _ in range(2))
        self.down = nn.Linear(model.ffn_hidden_size, model.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class _Layer(nn.Module):
    def __init__(self, model: ModelConfig) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(model.hidden_size, model.norm_epsilon) for _ in range(2))
        self.attention, self.mlp = _Attention(model), _MLP(model)

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), turns)
        return x + self.mlp(self.mlp_norm(x))


class PlainLlama(nn.Module):
    """The layers `layers`, on [b, s, h], with the embedding if `first` and the output head if `last`."""

    def __init__(self, job: Job, device: torch.device, layers: Iterable[int], first: bool, last: bool) -> None:
        super().__init__()
        model, hidden = job.model, job.model.hidden_size
        with torch.device("meta"):
            self.embedding = nn.Embedding(model.vocab_size, hidden) if first else nn.Identity()
            self.layers = nn.ModuleDict({str(number): _Layer(model) for number in layers})
            self.final_norm = nn.RMSNorm(hidden, model.norm_epsilon) if last else nn.Identity()
            self.head = nn.Linear(hidden, model.vocab_size, bias=False) if last else nn.Identity()
        read = initial_weights(model, job.options.run.seed)
        self.load_state_dict({n: read(n, whole(p.shape)).to(device) for n, p in self.named_parameters()}, assign=True)
        positions = torch.arange(job.options.data.seq_length, device=device)[:, None]
        cos, sin = (table.flatten(1) for table in rotation(model, positions, torch.float32))
        self.turns = torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)])

    def forward(self, x: Tensor) -> Tensor:
        x = self.embedding(x)
        for layer in self.layers.values():
            x = layer(x, self.turns)
        return self.head(self.final_norm(x))

    def compile_layers(self) -> None:
        for layer in self.layers.values():
            layer.compile(fullgraph=True, dynamic=False)
