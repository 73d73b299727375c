"""BatchNorm's arithmetic over the rows of all ranks, on ATen's own kernels, with one checked exchange each way."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainkit.comm.calls import Call
from trainkit.comm.combine import differentiable_sum, zeros_after
from trainkit.comm.group import Group
from trainkit.comm.rows import Rows
from trainkit.comm.scope import anchor, scope
from trainkit.comm.wire import needs_gradient


class Statistics(NamedTuple):
    """Of the joined batch. A row is one value of each channel."""

    mean: Tensor
    variance: Tensor  # biased
    local_rows: int
    global_rows: int
    needs_gradient: bool  # any rank's input does


def pool_statistics(group: Group, call: Call, input: Tensor, local_rows: int) -> Statistics:
    """Every rank must call it."""
    dtype = torch.promote_types(input.dtype, torch.float32)
    if local_rows:
        values = input.detach()
        if values.is_cpu:  # the CPU kernel would answer in half precision
            values = values.to(dtype)
        local = torch.cat(torch.batch_norm_update_stats(values, None, None, 0.0)).to(dtype)
    else:
        local = input.new_zeros(2 * input.shape[1], dtype=dtype)

    rows = Rows(group, call, local, local_rows, needs_gradient(input))
    global_rows = rows.total
    everyone, weights = rows.stacked()
    means, variances = everyone.chunk(2, 1)
    mean = (means * weights).sum(0)
    # Variances about each rank's own mean are merged; sums of squares would cancel where the mean is large.
    variance = (means - mean).square_().add_(variances).mul_(weights).sum(0)
    if not global_rows:  # a filler may still pass through, and mustn't be blown up
        variance.fill_(1)
    return Statistics(mean, variance, local_rows, global_rows, rows.any_flag)


class _Context(NamedTuple):
    group: Group
    backward_call: Call | None  # None: the backward pass needs nothing of the other ranks
    eps: float
    local_rows: int
    global_rows: int


def normalise(
    group: Group,
    call: Call,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    statistics: Statistics,
) -> Tensor:
    """The layer's output, directly after `pool_statistics`."""
    # The backward pass needs the other ranks only for the input's gradient, so only if some rank wants that.
    is_collective = statistics.needs_gradient and statistics.global_rows > 0
    backward_call = call.backward(group.exchanges) if is_collective else None
    context = _Context(group, backward_call, eps, statistics.local_rows, statistics.global_rows)
    node_anchor = anchor(input.device) if is_collective else None
    output, token = _Normalise.apply(input, weight, bias, node_anchor, statistics.mean, statistics.variance, context)
    if is_collective:
        scope.keep(token)
    return output


def _scale(
    input: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """(input - mean) / sqrt(variance + eps) * weight + bias, in one pass."""
    if not input.numel():
        return torch.empty_like(input)
    if weight is not None:
        weight = weight.to(mean.dtype)
    if bias is not None:
        bias = bias.to(mean.dtype)
    output, _, _ = torch.native_batch_norm(input, weight, bias, mean, variance, False, 0.0, eps)
    return output


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        _anchor: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        context: _Context,
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(input, weight, mean, variance)
        ctx.context = context
        return _scale(input, mean, variance, weight, bias, context.eps), input.new_empty(0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _token: Tensor | None) -> tuple[Tensor | None, ...]:
        input, weight, mean, variance = ctx.saved_tensors
        context: _Context = ctx.context
        input_wants, weight_wants, bias_wants = ctx.needs_input_grad[:3]
        inverse_deviation = (variance + context.eps).rsqrt()
        weight = torch.ones_like(mean) if weight is None else weight.to(mean.dtype)
        if torch.is_grad_enabled():  # create_graph=True
            gradients = _with_a_graph(context, gradient, input, weight, mean, variance)
            return *(each if wants else None for each, wants in zip(gradients, ctx.needs_input_grad)), *[None] * 4

        # sum(gradient * normalised input) and sum(gradient), which are also the gradients of weight and bias
        local_sums = None
        if gradient is not None and context.local_rows:
            _, *sums = torch.ops.aten.native_batch_norm_backward(
                gradient, input, weight, None, None, mean, inverse_deviation, True, context.eps, [False, True, True]
            )
            local_sums = torch.stack(sums)
        elif gradient is not None:
            local_sums = mean.new_zeros((2, len(mean)))
        global_sums = None
        if context.backward_call:
            own = mean.new_zeros(2 * len(mean)) if local_sums is None else local_sums.to(mean.dtype).view(-1)
            rows = Rows(context.group, context.backward_call, own, 0, flag=local_sums is not None)
            global_sums = rows.summed().view(2, -1) if rows.any_flag else None

        of_input = of_weight = of_bias = None
        if input_wants and global_sums is not None and context.local_rows:
            # scale * (gradient - mean(gradient) - normalised * mean(gradient * normalised))
            scale = weight * inverse_deviation
            slope, shift = global_sums * (scale / -context.global_rows)
            of_input = _scale(input, mean, variance, slope, shift, context.eps)
            if gradient is not None:
                of_input.addcmul_(gradient, scale.view(-1, *[1] * (input.dim() - 2)))
        elif input_wants and (gradient is not None or global_sums is not None):
            of_input = torch.zeros_like(input)
        if local_sums is not None and weight_wants:
            of_weight = local_sums[0]
        if local_sums is not None and bias_wants:
            of_bias = local_sums[1]
        return of_input, of_weight, of_bias, None, None, None, None


def _with_a_graph(
    context: _Context, gradient: Tensor | None, input: Tensor, weight: Tensor, mean: Tensor, variance: Tensor
) -> tuple[Tensor | None, Tensor, Tensor]:
    """The gradients of input, weight and bias, from operations that have gradients themselves.

    The statistics depend on every rank's input, so they are pooled again, in one sum with all else that is needed.
    """
    if gradient is None:
        gradient = torch.zeros_like(input)
    own = slice(None if context.local_rows else 0)
    centred = input[own].movedim(1, -1).to(mean.dtype) - mean
    gradient = gradient[own].movedim(1, -1).to(mean.dtype)
    summands = (centred, centred.square(), gradient, gradient * centred)
    local_sums = torch.stack([each.flatten(0, -2).sum(0) for each in summands])
    _, _, of_bias, local_product = local_sums
    if context.backward_call is None:
        return None, local_product * (variance + context.eps).rsqrt(), of_bias

    call = context.backward_call._replace(what=f"{context.backward_call.what}, with create_graph=True")
    global_sums = differentiable_sum(context.group, call, local_sums)
    assert global_sums is not None
    shift, square, mean_gradient, product = global_sums / context.global_rows  # shift is 0, but has a gradient
    inverse_deviation = (square - shift.square() + context.eps).rsqrt()
    of_weight = (local_product - shift * of_bias) * inverse_deviation
    if not context.local_rows:
        return zeros_after(global_sums, input.shape).to(input.dtype), of_weight, of_bias
    slope = (product - shift * mean_gradient) * inverse_deviation.square()
    of_input = weight * inverse_deviation * (gradient - mean_gradient - (centred - shift) * slope)
    return of_input.movedim(-1, 1).to(input.dtype), of_weight, of_bias
