"""The output head, fused with the loss and with its own backward pass, so that few logits exist at a time.

Stages may share the head by vocabulary. Each adds its rows to the softmax's statistics and passes those on, with the
head's input. The last one has the loss, and the final statistics travel back with the input's gradient.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from megasp.kernels.gemm import accumulation_dtype
from megasp.kernels.provider import Kernels
from megasp.layout.rank_work import head_chunk_tokens
from megasp.layout.specs import HeadSpec
from megasp.layout.split import Ranges, split
from megasp.mpu.autograd import all_gather_sequence, reduce_over_tp
from megasp.mpu.cross_entropy import NUM_SOFTMAX_STATS, SoftmaxState, losses_of, softmax_forward
from megasp.mpu.group import Group, rows
from megasp.mpu.weight_gradients import notify_gradient, weight_gradient

_ROW_ALIGNMENT = 64  # Elements. Tensor cores need 16-bit rows to start aligned, whatever the vocabulary's size.


class HeadLosses(NamedTuple):
    losses: Tensor  # [s, b]
    softmax_stats: Tensor  # [s, b, 3], over the whole vocabulary.
    input_grad: Tensor | None  # [s/t, b, h], from this stage's rows.


class OutputLayerShard(NamedTuple):
    """A TP rank's rows of the head. Their gradients are added to `main_grad`, outside autograd."""

    spec: HeadSpec
    weight: Tensor
    bias: Tensor | None
    first_id: int  # Of its first row.
    group: Group
    sp_ranges: Ranges | None  # Each TP rank's, under sequence parallelism.
    kernels: Kernels

    def loss_and_backward(self, x: Tensor, labels: Tensor, scale: float, earlier: Tensor | None = None) -> HeadLosses:
        """On the stage that computes the loss. If `x` needs a gradient, also run backward for `scale` times its sum.

        `x` is [s/t, b, h], and `earlier` has the statistics of the stages before.
        """
        training, gemms = x.requires_grad, self.kernels.head_gemms
        gathered = all_gather_sequence(x.detach(), self.group, self.sp_ranges, blocking=True).wait()
        inputs, softmax_stats = gathered.flatten(0, 1), []
        # A gathered copy is ours to overwrite.
        input_grad = torch.empty_like(inputs) if training and self.sp_ranges is None else inputs
        for span in self._token_spans(inputs):
            logits, tanh = self._logits(rows(inputs, span))
            own, state = self._softmax_forward(logits, span, labels, earlier)
            softmax_stats.append(own)
            if training:
                state.gradient(own, scale, self.kernels.softmax)
                self.backward_to_gemm(logits, tanh)
                gemms.add_weight_gradient(self.weight.main_grad, logits, rows(inputs, span))  # type: ignore[attr-defined]
                gemms.backward(logits, self.weight.detach(), rows(input_grad, span))
            del logits, tanh, state  # Before the next span makes its own.
        final = torch.cat(softmax_stats).view(*labels.shape, NUM_SOFTMAX_STATS)
        if not training:
            return HeadLosses(losses_of(final, labels), final, None)
        notify_gradient(self.weight)
        if self.bias is not None:
            notify_gradient(self.bias)
        summing = reduce_over_tp(input_grad.view_as(gathered), self.group, self.sp_ranges)
        return HeadLosses(losses_of(final, labels), final, summing.wait())

    def forward_partial(self, x: Tensor, labels: Tensor, earlier: Tensor | None) -> tuple[Tensor, "SavedLogits"]:
        """On an earlier stage that holds part of the vocabulary: the statistics so far, and what backward needs."""
        inputs = all_gather_sequence(x.detach(), self.group, self.sp_ranges, blocking=True).wait().flatten(0, 1)
        logits, tanh = self._logits(inputs)
        spans = self._token_spans(inputs)
        softmax_stats, states = zip(
            *(self._softmax_forward(rows(logits, span), span, labels, earlier) for span in spans), strict=True
        )
        saved = SavedLogits(self, x.detach(), logits, tanh, list(zip(spans, states, strict=True)))
        return torch.cat(softmax_stats).view(*labels.shape, NUM_SOFTMAX_STATS), saved

    def logits(self, x: Tensor) -> Tensor:
        """[..., h] -> [..., this rank's vocabulary], with no gradient. It is for sampling."""
        return self._logits(x.detach().flatten(0, -2))[0].unflatten(0, x.shape[:-1])

    def backward_to_gemm(self, grad: Tensor, tanh: Tensor | None) -> None:
        """Turn the logits' gradient into that of the GEMM's output, in place, and add up the bias's."""
        if tanh is not None:
            torch.ops.aten.tanh_backward.grad_input(grad, tanh, grad_input=grad)
        if self.spec.scale != 1:
            grad.mul_(self.spec.scale)
        if self.bias is not None:
            self.bias.main_grad.add_(grad.sum(0, dtype=accumulation_dtype(grad.dtype)))  # type: ignore[attr-defined]

    def _token_spans(self, inputs: Tensor) -> Ranges:
        # Each span takes a collective, so all ranks must cut alike. A group on gloo may hold a CPU rank.
        on_gpus = inputs.is_cuda and (self.group.size == 1 or self.group.prefers_collectives)
        count = -(-len(inputs) // head_chunk_tokens(inputs.shape[-1], on_gpus))
        return split(len(inputs), count, _ROW_ALIGNMENT if on_gpus else 1)

    def _logits(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """The logits and, if they are capped, the tanh that their gradient needs."""
        width, out = len(self.weight), None
        if inputs.is_cuda and inputs.element_size() == 2 and width % _ROW_ALIGNMENT:
            padded = inputs.new_empty(len(inputs), width + -width % _ROW_ALIGNMENT)
            padded[:, width:] = 0  # A GEMM may read past a row's end and multiply by zero, which a NaN would survive.
            out = padded[:, :width]
        bias = None if self.bias is None else self.bias.detach()
        logits = self.kernels.head_gemms.forward(inputs, self.weight.detach(), bias, out)
        if softcap := self.spec.softcap:
            tanh = (logits * (self.spec.scale / softcap)).tanh_()
            return torch.mul(tanh, softcap, out=logits), tanh
        return logits if self.spec.scale == 1 else logits.mul_(self.spec.scale), None

    def _softmax_forward(
        self, logits: Tensor, span: range, labels: Tensor, earlier: Tensor | None
    ) -> tuple[Tensor, SoftmaxState]:
        before = None if earlier is None else rows(earlier.flatten(0, 1), span)
        return softmax_forward(
            logits, rows(labels.flatten(), span), self.first_id, self.group, self.kernels.softmax, before
        )


class SavedLogits(NamedTuple):
    """A stage's logits, which wait for the final statistics."""

    shard: OutputLayerShard
    x: Tensor
    logits: Tensor
    tanh: Tensor | None
    spans: list[tuple[range, SoftmaxState]]

    def backward(self, softmax_stats: Tensor, scale: float) -> Tensor:
        """These rows' term of the input's gradient. The weight's may be deferred, as a layer's may."""
        shard, kernels = self.shard, self.shard.kernels
        gathering = all_gather_sequence(self.x, shard.group, shard.sp_ranges)
        for span, state in self.spans:
            state.gradient(rows(softmax_stats.flatten(0, 1), span), scale, kernels.softmax)
        shard.backward_to_gemm(self.logits, self.tanh)
        partial = kernels.head_gemms.backward(self.logits, shard.weight.detach())
        gathered = gathering.wait()
        summing = reduce_over_tp(partial.view_as(gathered), shard.group, shard.sp_ranges)
        weight_gradient(shard.weight, self.logits, gathered.flatten(0, 1), kernels.head_gemms)
        if shard.bias is not None:
            notify_gradient(shard.bias)
        return summing.wait()
