"""Transformer Engine's FP8 products. Their results are in 16 bits, and so is all that is sent."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformer_engine.pytorch as te
from torch import Tensor
from transformer_engine.common import recipe as recipes
from transformer_engine.pytorch import cpp_extensions as tex
from transformer_engine.pytorch.quantization import RecipeState

from megasp.config.device import DeviceConfig
from megasp.kernels.gemm import LinearGemms
from megasp.kernels.provider import Kernels

# The library's recipe, its test of the device, and what both sides of an operand must be a multiple of.
_RECIPES = {
    "delayed": ("DelayedScaling", "is_fp8_available", 16),
    "tensorwise": ("Float8CurrentScaling", "is_fp8_available", 16),
    "blockwise": ("Float8BlockScaling", "is_fp8_block_scaling_available", 128),
    "mxfp8": ("MXFP8BlockScaling", "is_mxfp8_available", 32),
}
_SLOTS = {"forward": 3, "backward": 2}  # A linear's quantizers: input, weight and output, then the two gradients.


def lack(config: DeviceConfig) -> str | None:
    """Why this rank's GPU cannot run the recipe."""
    available, reason = getattr(te, _RECIPES[config.fp8_recipe][1])(return_reason=True)
    return None if available else reason


def install(kernels: Kernels, config: DeviceConfig, linears: int, device: torch.device) -> None:
    name, _, multiple = _RECIPES[config.fp8_recipe]
    delayed = config.fp8_recipe == "delayed"
    options = {"amax_history_len": config.fp8_amax_history_len} if delayed else {}
    recipe = getattr(recipes, name)(fp8_format=recipes.Format[str(config.fp8_format).upper()], **options)
    forward, backward = (_Scales(recipe, mode, linears, config, device) for mode in _SLOTS)
    made: list[_Fp8Gemms] = []

    def gemms() -> LinearGemms:
        slot = len(made)
        operands = (forward, 3 * slot), (forward, 3 * slot + 1), (backward, 2 * slot)
        made.append(_Fp8Gemms(*(_Caster(*operand, multiple) for operand in operands)))
        return made[-1]

    def finish(move: Callable[[_Scales], None]) -> None:
        for each in made:
            each.weight = None
        for scales in (forward, backward) if delayed else ():
            move(scales)

    kernels.gemms = gemms
    kernels.after_update, kernels.after_evaluation = partial(finish, _Scales.advance), partial(finish, _Scales.forget)
    label = f"FP8 ({config.fp8_format}, {config.fp8_recipe})"
    kernels.names |= dict.fromkeys(("GEMMs", "weight gradients"), label)


class _Scales:
    """All of a rank's quantizers for one direction.

    Delayed scales move once a step, so a recomputed layer repeats its first pass. Each starts from its first tensor.
    """

    def __init__(self, recipe: Any, mode: str, linears: int, config: DeviceConfig, device: torch.device) -> None:
        self._state = RecipeState.create(recipe, mode=mode, num_quantizers=_SLOTS[mode] * linears, device=device)
        self._quantizers, self._config = self._state.make_quantizers(), config
        self._unset = set(range(len(self._quantizers))) if config.fp8_recipe == "delayed" else set()
        limits = recipe.fp8_format.value
        self._largest = (limits.max_fwd if mode == "forward" else limits.max_bwd) / 2**config.fp8_margin

    def quantize(self, slot: int, x: Tensor, transposed: bool) -> Any:
        if slot in self._unset:
            self._unset.remove(slot)
            self._fit(self._state.scale[slot], x.abs().max().float())
        quantizer = self._quantizers[slot]
        quantizer.internal = True  # Autograd never sees the result.
        quantizer.set_usage(rowwise=True, columnwise=transposed)
        return quantizer(x)

    def advance(self) -> None:
        history = self._state.amax_history.nan_to_num_(posinf=0.0)  # Casts write to row 0. An overflow is forgotten.
        self._fit(self._state.scale, history.amax(0) if self._config.fp8_amax_compute_algo == "max" else history[0])
        history.copy_(history.roll(-1, 0))
        self.forget()

    def forget(self) -> None:
        """Drop what casts have seen since the last step, so that validation does not steer training."""
        self._state.amax_history[0].zero_()

    def _fit(self, scale: Tensor, largest: Tensor) -> None:
        fitted = self._largest / largest
        scale.copy_(fitted.where(fitted.isfinite() & (fitted > 0), scale))


class _Matrix:
    """An operand in FP8, with the shape that it had before padding."""

    def __init__(self, data: Any, like: Tensor) -> None:
        self.data, self.rows, self.dtype, self.device = data, len(like), like.dtype, like.device

    def take_saved(self) -> Sequence[Tensor | None]:
        self.data.update_usage(rowwise_usage=False, columnwise_usage=True)
        return self.data.prepare_for_saving()[0]

    def restore(self, saved: Sequence[Tensor | None]) -> None:
        self.data.restore_from_saved(list(saved))

    def output_buffer(self, width: int, out: Tensor | None) -> Tensor:
        return torch.empty(self.rows, width, dtype=self.dtype, device=self.device) if out is None else out


class _Caster:
    """One operand's way to FP8. It is padded with zeros, so that any shard and any count of tokens will do."""

    def __init__(self, scales: _Scales, slot: int, multiple: int) -> None:
        self._scales, self._slot, self.multiple = scales, slot, multiple

    def __call__(self, x: Tensor | _Matrix, transposed: bool) -> _Matrix:
        if isinstance(x, _Matrix):
            return x
        return _Matrix(self._scales.quantize(self._slot, _padded(x.detach(), self.multiple), transposed), x)


def _padded(x: Tensor, multiple: int) -> Tensor:
    margins = [margin for size in reversed(x.shape) for margin in (0, -size % multiple)]
    return F.pad(x, margins) if any(margins) else x.contiguous()


class _Fp8Gemms(LinearGemms):
    def __init__(self, x: _Caster, weight: _Caster, grad: _Caster) -> None:
        self._x, self._weight, self._grad = x, weight, grad
        self.weight: _Matrix | None = None  # From its first use until the update.

    def cast_input(self, x: Tensor) -> _Matrix:
        return self._x(x, True)

    def cast_grad(self, grad: Tensor) -> _Matrix:
        return self._grad(grad, True)

    def forward(self, x: Tensor | _Matrix, weight: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
        x, bias = self._x(x, False), None if bias is None else _padded(bias, self._x.multiple)
        return self._multiply(self._cast(weight), x, x.output_buffer(weight.shape[0], out), layout="TN", bias=bias)

    def backward(self, grad: Tensor | _Matrix, weight: Tensor, out: Tensor | None = None) -> Tensor:
        grad = self._grad(grad, False)
        return self._multiply(
            self._cast(weight), grad, grad.output_buffer(weight.shape[1], out), layout="NN", grad=True
        )

    def add_weight_gradient(self, total: Tensor, grad: Tensor | _Matrix, x: Tensor | _Matrix) -> None:
        self._multiply(self._x(x, True), self._grad(grad, True), total, layout="NT", grad=True, accumulate=True)

    def _cast(self, weight: Tensor) -> _Matrix:
        if self.weight is None:
            self.weight = self._weight(weight, True)
        return self.weight

    def _multiply(self, a: _Matrix, b: _Matrix, out: Tensor, **options: Any) -> Tensor:
        # As in the library's layers, gradients are summed with a split accumulator.
        whole, exact = _padded(out, self._x.multiple), "grad" in options
        tex.general_gemm(a.data, b.data, out_dtype=out.dtype, out=whole, use_split_accumulator=exact, **options)
        return out if whole is out else out.copy_(whole[: len(out), : out.shape[1]])
