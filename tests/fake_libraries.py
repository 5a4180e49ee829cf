"""Stand-ins for what needs a GPU, written from each library's signatures and checks.

They test our side of a call. They are no evidence that the library works.
"""

import enum
import math
import os
import sys
from functools import partial
from itertools import pairwise
from types import ModuleType, SimpleNamespace

import torch
import torch.nn.functional as F
from reference import attend, visible
from torch.utils._python_dispatch import TorchDispatchMode

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def module(name, **members):
    sys.modules[name] = made = ModuleType(name)
    vars(made).update(members, __path__=[])
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, made)


def _flash(q, k, v, offsets, key_offsets, longest, causal, scale, window_size_left=-1, window_size_right=-1):
    """One sample or document at a time, each [s, n, d]. Yields its two places, scores, keys and values."""
    spans = (
        range(len(q)) if edges is None else [slice(*span) for span in pairwise(edges.tolist())]
        for edges in (offsets, key_offsets)
    )
    left, right = (reach if 0 <= reach < longest else math.inf for reach in (window_size_left, window_size_right))
    right = 0 if causal else right
    assert q.shape[-1] % 8 == 0
    for span, key_span in zip(*spans, strict=True):
        keys, values = (x[key_span].double().repeat_interleave(q.shape[-2] // k.shape[-2], 1) for x in (k, v))
        assert len(keys) <= longest
        ahead = torch.arange(len(keys)) - torch.arange(len(keys) - len(q[span]), len(keys))[:, None]
        scores = torch.einsum("qnd,knd->nqk", q[span].double(), keys) * scale
        yield span, key_span, scores.masked_fill((ahead < -left) | (ahead > right), -math.inf), keys, values


class FlashOnCpu(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        own = {"_flash_attention_forward": self.forward, "_flash_attention_backward": self.backward}
        return own.get(function.overloadpacket.__name__, function)(*args, **(kwargs or {}))

    def forward(self, q, k, v, offsets, key_offsets, _, longest, dropout, causal, *rest, **options):
        assert q.ndim == 4 if offsets is None else (q.ndim, offsets.dtype, offsets[-1]) == (3, torch.int32, len(q))
        assert offsets is None or (key_offsets.dtype, key_offsets[-1]) == (torch.int32, len(k))
        self.calls += 1
        out, lse = torch.empty_like(q), q.new_empty(q.shape[:-1])
        for span, _, scores, _, values in _flash(q, k, v, offsets, key_offsets, longest, causal, **options):
            out[span], lse[span] = torch.einsum("nqk,knd->qnd", scores.softmax(-1), values), scores.logsumexp(-1).T
        return out, lse.mT.contiguous(), torch.empty(2), torch.empty(()), torch.empty(0)

    def backward(self, grad, q, k, v, out, lse, offsets, key_offsets, _, longest, dropout, causal, *rest, **options):
        assert lse.is_contiguous()
        grads, scale = [torch.empty_like(x) for x in (q, k, v)], options["scale"]
        for span, key_span, scores, keys, values in _flash(q, k, v, offsets, key_offsets, longest, causal, **options):
            weights, own = (scores - lse.mT[span].T[..., None]).exp(), grad[span]
            slopes = weights * (torch.einsum("qnd,knd->nqk", own, values) - (own * out[span]).sum(-1).T[..., None])
            grads[0][span] = torch.einsum("nqk,knd->qnd", slopes, keys) * scale
            for total, (a, b) in zip(grads[1:], ((slopes * scale, q[span]), (weights, own)), strict=True):
                total[key_span] = torch.einsum("nqk,qnd->knd", a, b).unflatten(1, (k.shape[-2], -1)).sum(2)
        return tuple(grads)


class CudnnOnCpu(FlashOnCpu):
    """Adds cuDNN's operators. Tensors are [b, n, s, d], and a causal diagonal starts at the first query and key."""

    def __init__(self):
        super().__init__()
        self.cudnn_calls, self.plans = 0, {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if "cudnn_attention" not in name:
            return super().__torch_dispatch__(function, types, args, kwargs)
        return (self.cudnn_backward if name.endswith("backward") else self.cudnn_forward)(*args, **(kwargs or {}))

    @staticmethod
    def scores(q, k, causal):
        assert k.shape[2] > 1
        scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * q.shape[-1] ** -0.5
        return scores + torch.full_like(scores, -math.inf).triu(1) if causal else scores

    def cudnn_forward(self, q, k, v, bias, wants_lse, dropout=0.0, causal=False):
        assert (bias, wants_lse, dropout) == (None, True, 0)
        self.cudnn_calls += 1
        scores = self.scores(q, k, causal)
        out = torch.empty_like(q).copy_(scores.softmax(-1) @ v.repeat_interleave(q.shape[1] // k.shape[1], 1))
        seed = torch.empty((), dtype=torch.long)
        return out, scores.logsumexp(-1, keepdim=True), None, None, q.shape[2], k.shape[2], seed, seed.clone(), None

    def cudnn_backward(self, grad, q, k, v, out, lse, seed, offset, bias, _, __, queries, keys, dropout, causal):
        assert (lse.shape, queries, keys) == ((*q.shape[:3], 1), q.shape[2], k.shape[2])
        assert lse.is_contiguous()
        assert lse.data_ptr() % 16 == 0
        # As in PyTorch 2.11, a plan is found by q, k and v, and keeps the strides that the others first had.
        plan = causal, *((x.shape, x.stride()) for x in (q, k, v))
        strides = self.plans.setdefault(plan, [x.stride() for x in (grad, out, lse)])
        grad, out, lse = (x.as_strided(x.shape, own) for x, own in zip((grad, out, lse), strides, strict=True))
        group = q.shape[1] // k.shape[1]
        weights = (self.scores(q, k, causal) - lse).exp()
        slopes = weights * (grad @ v.repeat_interleave(group, 1).mT - (grad * out).sum(-1, keepdim=True))
        slopes *= q.shape[-1] ** -0.5
        k_grad, v_grad = (x.unflatten(1, (-1, group)).sum(2) for x in (slopes.mT @ q, weights.mT @ grad))
        return slopes @ k.repeat_interleave(group, 1), k_grad, v_grad


def install_apex():
    def adam(chunk, noop, tensors, lr, beta1, beta2, eps, step, mode, correction, decay, inv_scale):
        assert (noop.dtype, step.dtype, lr.dtype, inv_scale.dtype) == (torch.int32,) * 2 + (torch.float32,) * 2
        assert (mode, correction) == (1, 1)
        for grad, weight, first, second in zip(*tensors, strict=True) if noop != 1 else ():
            first.lerp_(grad.mul_(inv_scale), 1 - beta1), second.lerp_(grad.square(), 1 - beta2)
            weight -= lr * (first / (1 - beta1**step) / ((second / (1 - beta2**step)).sqrt() + eps) + decay * weight)

    def accumulate(x, grad, total):
        assert all(tensor.is_contiguous() for tensor in (x, grad, total))
        total += grad.float().T @ x.float()

    module("amp_C", multi_tensor_adam_capturable=adam)
    module("fused_weight_gradient_mlp_cuda", wgrad_gemm_accum_fp32=accumulate)
    module("apex"), module("apex.normalization")
    module(
        "apex.normalization.fused_layer_norm",
        fused_rms_norm_affine=lambda x, weight, shape, eps: F.rms_norm(x, shape, weight, eps),
        fused_layer_norm_affine=lambda x, weight, bias, shape, eps: F.layer_norm(x, shape, weight, bias, eps),
    )


class _Format(enum.Enum):
    E4M3 = SimpleNamespace(max_fwd=448, max_bwd=448)
    HYBRID = SimpleNamespace(max_fwd=448, max_bwd=57344)


class _Quantized:
    def __init__(self, values, rowwise, columnwise):
        self.values, self.rowwise, self.columnwise = values, rowwise, columnwise

    def update_usage(self, *, rowwise_usage, columnwise_usage):
        assert (self.rowwise >= rowwise_usage) and (self.columnwise >= columnwise_usage)
        self.rowwise, self.columnwise = rowwise_usage, columnwise_usage

    def prepare_for_saving(self):
        values, self.values = self.values, None
        return [None, values], self

    def restore_from_saved(self, tensors):
        _, self.values = tensors


class _Quantizer:
    calls = 0

    def __init__(self, dtype, multiple, scale, amax):
        self.dtype, self.multiple, self.scale, self.amax = dtype, multiple, scale, amax

    def set_usage(self, *, rowwise, columnwise):
        self.usage = {"rowwise": rowwise, "columnwise": columnwise}

    def __call__(self, x):
        assert x.is_contiguous()
        assert not any(size % self.multiple for size in x.shape)
        most, x = torch.finfo(self.dtype).max, x.float()
        self.amax.copy_(self.amax.maximum(x.abs().max()))
        scale = most / x.abs().max().clamp(min=1e-20) if self.scale is None else self.scale
        _Quantizer.calls += 1
        return _Quantized((x * scale).clamp(-most, most).to(self.dtype).float() / scale, **self.usage)


def _recipe_state(recipe, *, mode, num_quantizers, device):
    dtype = E5M2 if (recipe.fp8_format, mode) == (_Format.HYBRID, "backward") else E4M3
    scale, history = torch.ones(num_quantizers), torch.zeros(recipe.amax_history_len or 1, num_quantizers)
    scales = scale if recipe.amax_history_len else [None] * num_quantizers
    quantizers = [_Quantizer(dtype, recipe.multiple, *pair) for pair in zip(scales, history[0], strict=True)]
    return SimpleNamespace(scale=scale, amax_history=history, make_quantizers=lambda: quantizers)


def _gemm(a, b, *, out_dtype, layout, out, bias=None, accumulate=False, grad=False, use_split_accumulator=False):
    def matrix(x, usage):
        assert x.is_contiguous() if isinstance(x, torch.Tensor) else getattr(x, usage)
        return x.float() if isinstance(x, torch.Tensor) else x.values

    assert (out.is_contiguous(), out.dtype) == (True, out_dtype)
    a = matrix(a, "rowwise").T if layout[0] == "T" else matrix(a, "columnwise")
    b = matrix(b, "columnwise").T if layout[1] == "T" else matrix(b, "rowwise")
    out.copy_(b @ a + (0 if bias is None else bias) + (out if accumulate else 0))


def _layernorm_fwd(x, weight, bias, eps, out, quantizer, dtype, margin, zero_centered):
    assert (x.ndim, x.is_contiguous(), dtype, zero_centered) == (2, True, x.dtype, False)
    mean = None if bias is None else x.float().mean(1, keepdim=True)
    centred = x.float() - (0 if mean is None else mean)
    scale = (centred.square().mean(1, keepdim=True) + eps).rsqrt()
    return (centred * scale * weight + (0 if bias is None else bias)).to(dtype), mean, scale


def _layernorm_bwd(grad, x, mean, scale, weight, margin, zero_centered):
    normed, own = (x - (0 if mean is None else mean)) * scale, grad.float() * weight
    own = own - normed * (own * normed).mean(1, keepdim=True) - (0 if mean is None else own.mean(1, keepdim=True))
    return [y.to(x.dtype) for y in (own * scale, (grad * normed).sum(0), grad.float().sum(0))]


def _attention(heads, size, *, packs, num_gqa_groups, attention_dropout):
    def forward(q, k, v, *, window_size, qkv_format="sbhd", attn_mask_type="causal", cu_seqlens_q=None, **lengths):
        assert (q.shape[-2:], k.shape[-2], window_size[1]) == ((heads, size), num_gqa_groups, 0)
        assert ("padding" in attn_mask_type) == (qkv_format == "thd") == (q.ndim == 3)
        if qkv_format == "thd" and not packs:
            assert os.environ["NVTE_UNFUSED_ATTN"] == "0"
            raise ValueError("No dot product attention backend is available for the provided inputs.")
        qkv, starts = [x.float().view(len(q), -1, *x.shape[-2:]) for x in (q, k, v)], None
        if qkv_format == "thd":
            starts = [cu_seqlens_q.tolist()[1:]]
        seen = visible(qkv[0].shape[1], len(q), True, None if window_size[0] < 0 else window_size[0], starts)
        return attend(*qkv, seen).to(q.dtype).reshape(*q.shape[:-2], -1)

    return forward


def install_transformer_engine(fp8=(True, ""), packs=True):
    def recipe(multiple):
        return lambda **options: SimpleNamespace(**{"amax_history_len": None, "multiple": multiple} | options)

    tests = "is_fp8_available", "is_fp8_block_scaling_available", "is_mxfp8_available"
    recipes = {"DelayedScaling": 16, "Float8CurrentScaling": 16, "Float8BlockScaling": 128, "MXFP8BlockScaling": 32}
    top = "transformer_engine"
    module(top, __version__="stand-in"), module(f"{top}.common")
    module(f"{top}.common.recipe", Format=_Format, **{name: recipe(multiple) for name, multiple in recipes.items()})
    module(
        f"{top}.pytorch",
        DotProductAttention=partial(_attention, packs=packs),
        **dict.fromkeys(tests, lambda return_reason: fp8),
    )
    module(f"{top}.pytorch.constants", TE_DType={dtype: dtype for dtype in (torch.bfloat16, torch.float16)})
    module(f"{top}.pytorch.quantization", RecipeState=SimpleNamespace(create=_recipe_state))
    module(
        f"{top}.pytorch.cpp_extensions",
        general_gemm=_gemm,
        layernorm_fwd=_layernorm_fwd,
        layernorm_bwd=_layernorm_bwd,
        rmsnorm_fwd=lambda x, weight, *rest: _layernorm_fwd(x, weight, None, *rest),
        rmsnorm_bwd=lambda grad, x, *rest: _layernorm_bwd(grad, x, None, *rest)[:2],
    )
