"""One call of a synchronised BatchNorm layer inside a graph of torch.compile.

The arithmetic on the rows is plain torch, which the compiler fuses with its neighbours and differentiates. Only the
pooling of the statistics is a custom operator, with a second one for its backward pass. They send what batchnorm_op.py
sends, and have an ordered effect, as those of collectives/compiled.py do.
"""

from typing import Any

import torch
from torch import Tensor

from trainkit import compat, world
from trainkit.comm import callsite
from trainkit.comm.context import context, graph_tokens
from trainkit.comm.handshake import shared_errors
from trainkit.comm.rows import Rows
from trainkit.comm.transport import needs_gradient
from trainkit.device import CPU, is_gpu, keep_backward_on_this_thread
from trainkit.errors import InputError
from trainkit.nn.batchnorm_op import Operands, Tag, pool_statistics, refusal_of


def takes(input: Tensor, channels: int) -> bool:
    """Whether the call becomes part of a graph that the compiler is tracing. If not, it ends that graph.

    Virtual ranks and skippable layers need uncompiled code. So does an empty constant, which has to join the backward
    pass only if other ranks have gradients, and a wrong shape, so that all ranks get one error.
    """
    if not torch.compiler.is_dynamo_compiling() or context.virtual is not None or context.conditional is not None:
        return False
    return (
        input.dim() >= 2
        and input.shape[1] == channels
        and (input.requires_grad or not compat.is_known_to_be_empty(input))
    )


def synchronised(tag: Tag, input: Tensor, operands: Operands) -> Tensor:
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    channels = input.shape[1]
    rows = input.numel() // channels
    others = [0, *range(2, input.dim())]
    if compat.is_known_to_be_empty(input):
        variance = mean = values.sum(others)
    else:
        variance, mean = torch.var_mean(values, others, correction=0)
    local = torch.stack([mean, variance])
    site = callsite.traced_line()
    pooled, token, factors, _ = _pool(local, tag.handle, site, rows, needs_gradient(input), operands.eps)
    graph_tokens.leave(token)
    _track(operands, pooled.detach(), unbiasing=factors[_UNBIASING])

    by_channel = (channels, *[1] * (input.dim() - 2))
    scale = (pooled[1] + operands.eps).rsqrt()
    if operands.weight is not None:
        scale = scale * operands.weight
    output = (values - pooled[0].view(by_channel)) * scale.view(by_channel)
    if operands.bias is not None:
        output = output + operands.bias.view(by_channel)
    is_filler = factors[_SHARE] == 0  # which adds nothing to any gradient
    return torch.where(is_filler, output.detach(), output).to(input.dtype)


# The factors: this rank's share of all rows, and what turns a variance into an unbiased one, or 0 if nothing does.
_SHARE, _UNBIASING = range(2)


@torch.no_grad()
def _track(operands: Operands, pooled: Tensor, unbiasing: Tensor) -> None:
    mean, variance = operands.running_mean, operands.running_var
    if mean is None or variance is None:
        return
    factor: Any = operands.momentum or 0.0
    if operands.counter is not None:
        operands.counter.add_(1)
        if operands.momentum is None:
            factor = operands.counter.to(mean.dtype).reciprocal()
    factor = (unbiasing > 0).to(mean.dtype) * factor
    mean.lerp_(pooled[0].to(mean.dtype), factor)
    variance.lerp_((pooled[1] * unbiasing).to(variance.dtype), factor)


@compat.ordered_operator("pool_statistics")
def _pool(
    local: Tensor, handle: Tensor, site: str, rows: int, needs_gradient: bool, eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The mean and variance of all ranks' rows, a token, the factors, and the number of the handshake."""
    graph_tokens.collect()
    keep_backward_on_this_thread()
    tag = Tag.of_handle(handle)
    group, call = world.group(tag.group), tag.call(local.shape[1], site)
    with shared_errors(group, call):
        rows = 0 if context.is_filler() else rows
    own = local.flatten() if rows else local.new_zeros(local.numel())
    statistics = pool_statistics(group, call, own, rows, needs_gradient)
    if statistics.global_rows == 1:
        raise InputError(f"{call.site}: {refusal_of(call)}")
    total = statistics.global_rows
    if statistics.is_collective and not needs_gradient:
        raise InputError(
            f"{call.label}: its input has a gradient on other ranks, but is a constant in this rank's compiled code. "
            "Compute it in the same way on all ranks, from an empty batch where there is nothing for it."
        )
    factors = torch.tensor([rows / total, total / (total - 1)] if total else [0, 0], dtype=local.dtype, device=CPU)
    return (
        torch.stack([statistics.mean, statistics.variance]),
        local.new_empty(0),
        factors.to(local.device, non_blocking=is_gpu(local.device)),
        torch.tensor(group.handshakes.length if statistics.is_collective else 0, device=CPU),
    )


@_pool.register_fake
def _(
    local: Tensor, handle: Tensor, site: str, rows: int, needs_gradient: bool, eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return local.new_empty(local.shape), local.new_empty(0), local.new_empty(2), handle.new_empty(())


@compat.ordered_operator("pool_statistics_backward")
def _sum(own: Tensor, has_gradient: bool, handle: Tensor, site: str, number: Tensor) -> Tensor:
    """Over all ranks. A rank whose loss doesn't use the layer has zeros, and still takes part."""
    graph_tokens.forget_current()
    tag, total = Tag.of_handle(handle), None
    if number:
        call = tag.call(own.shape[1], site).backward(int(number))
        total = Rows(world.group(tag.group), call, own.flatten(), 0, has_gradient).sum_if_flagged()
    return own.new_zeros(own.shape) if total is None else total.view(own.shape).clone()


@_sum.register_fake
def _(own: Tensor, has_gradient: bool, handle: Tensor, site: str, number: Tensor) -> Tensor:
    return own.new_empty(own.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    local, handle, ctx.site, _, _, ctx.eps = inputs
    pooled, _, factors, number = output
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(factors)
    ctx.save_for_backward(local, pooled, factors, handle, number)


def _backward(ctx: Any, gradient: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
    """The gradients of the pooled mean and variance are multiples of the two sums that uncompiled code sends."""
    local, pooled, factors, handle, number = ctx.saved_tensors
    per_gradient = -2 * (pooled[1] + ctx.eps).sqrt()
    own = torch.zeros_like(local) if gradient is None else torch.stack([gradient[1] * per_gradient, -gradient[0]])
    total = _sum(own, gradient is not None, handle, ctx.site, number)
    of_mean, of_variance = -total[1], total[0] / per_gradient
    of_own_mean = of_mean + 2 * of_variance * (local[0] - pooled[0])
    return torch.stack([of_own_mean, of_variance]) * factors[_SHARE], None, None, None, None, None


_pool.register_autograd(_backward, setup_context=_save)
