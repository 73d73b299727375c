"""One call of a synchronised BatchNorm layer inside a graph of torch.compile.

The arithmetic on the rows is plain torch, which the compiler fuses with its neighbours and differentiates. Only the
pooling of the statistics is a custom operator, with a second one for its backward pass. They send what batchnorm_op.py
sends, so a rank that runs a graph can meet one that doesn't. Tokens keep them in order (comm/graph_tokens.py).
"""

from typing import Any

import torch
from torch import Tensor

from trainkit import compat, world
from trainkit.comm import graph_tokens
from trainkit.comm.context import context
from trainkit.comm.handshake import shared_errors
from trainkit.comm.rows import Rows
from trainkit.device import CPU, is_gpu, keep_backward_on_this_thread
from trainkit.errors import InputError
from trainkit.nn.batchnorm_op import Operands, Tag, count_the_batch, pool_statistics, refusal_of

# `_pool`'s factors: this rank's share of all rows, and what turns a variance into an unbiased one, or else 0.
_SHARE, _UNBIASING = range(2)


@compat.traced_with_its_caller
def takes(input: Tensor, channels: int) -> bool:
    """Tell whether the call becomes part of a graph that the compiler is tracing. If not, it ends that graph.

    Skippable layers need uncompiled code. So does an empty constant, which has to join the backward pass
    only if other ranks have gradients, and a wrong shape, so that all ranks get one error.
    """
    if not graph_tokens.is_tracing() or context.conditional is not None:
        return False
    is_an_empty_constant = not input.requires_grad and compat.is_known_to_be_empty(input)
    return input.dim() >= 2 and input.shape[1] == channels and not is_an_empty_constant


@compat.traced_with_its_caller
def synchronised(tag: Tag, site: str, input: Tensor, operands: Operands) -> Tensor:
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    channels = input.shape[1]
    rows = input.numel() // channels
    others = [0, *range(2, input.dim())]
    if compat.is_known_to_be_empty(input):
        variance = mean = values.sum(others)
    else:
        variance, mean = torch.var_mean(values, others, correction=0)
    local = torch.stack([mean, variance])
    pooled, factors, _ = graph_tokens.in_order(_pool, local, tag.handle, site, rows, local.requires_grad, operands.eps)
    _track(operands, pooled.detach(), unbiasing=factors[_UNBIASING])

    by_channel = (channels, *[1] * (input.dim() - 2))
    scale = (pooled[1] + operands.eps).rsqrt()
    if operands.weight is not None:
        scale = scale * operands.weight
    output = (values - pooled[0].view(by_channel)) * scale.view(by_channel)
    if operands.bias is not None:
        output = output + operands.bias.clone().view(by_channel)  # inference_mode can't trace a parameter's view
    is_filler = factors[_SHARE] == 0  # which adds nothing to any gradient
    return torch.where(is_filler, output.detach(), output).to(input.dtype)


@torch.no_grad()
def _track(operands: Operands, pooled: Tensor, unbiasing: Tensor) -> None:
    mean, variance = operands.running_mean, operands.running_var
    if mean is None or variance is None:
        return
    factor = (unbiasing > 0).to(mean.dtype) * count_the_batch(operands, mean.dtype)
    mean.lerp_(pooled[0].to(mean.dtype), factor)
    variance.lerp_((pooled[1] * unbiasing).to(variance.dtype), factor)


@graph_tokens.operator("pool_statistics")
def _pool(
    previous: Tensor | None, local: Tensor, handle: Tensor, site: str, rows: int, needs_gradient: bool, eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Give a token, the mean and variance of all ranks' rows, the factors, and the number of the handshake."""
    graph_tokens.collect()
    keep_backward_on_this_thread()
    tag = Tag.of_handle(handle)
    group, call = world.microbatch_group(tag.group), tag.call(local.shape[1], site)
    with shared_errors(group, call):
        rows = 0 if context.is_filler() else rows
    own = local if rows else torch.zeros_like(local)
    statistics = pool_statistics(group, call, own.unbind(), rows, needs_gradient)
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
        graph_tokens.new(),
        torch.stack([statistics.mean, statistics.variance]),
        factors.to(local.device, non_blocking=is_gpu(local.device)),
        torch.tensor(group.handshakes.length if statistics.is_collective else 0, device=CPU),
    )


@_pool.register_fake
def _(
    previous: Tensor | None, local: Tensor, handle: Tensor, site: str, rows: int, needs_gradient: bool, eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return graph_tokens.new(), local.new_empty(local.shape), local.new_empty(2), handle.new_empty(())


@graph_tokens.operator("pool_statistics_backward")
def _sum(
    of_token: Tensor | None, own: Tensor, has_gradient: bool, handle: Tensor, site: str, number: Tensor
) -> tuple[Tensor, Tensor]:
    """Give the previous token's gradient and the sum over all ranks. A rank that doesn't use the layer takes part."""
    graph_tokens.forget_current()
    tag, total = Tag.of_handle(handle), None
    if number:
        call = tag.call(own.shape[1], site).backward(int(number))
        copy = own.clone(memory_format=torch.contiguous_format)
        total = Rows(world.microbatch_group(tag.group), call, [copy], 0, has_gradient).sum_if_flagged()
    if total is None:
        return graph_tokens.new(), own.new_zeros(own.shape)
    return graph_tokens.new(), total.clone()  # inductor needs it aligned, which NumPy's memory needn't be


@_sum.register_fake
def _(
    of_token: Tensor | None, own: Tensor, has_gradient: bool, handle: Tensor, site: str, number: Tensor
) -> tuple[Tensor, Tensor]:
    return graph_tokens.new(), own.new_empty(own.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, local, handle, ctx.site, _, _, ctx.eps = inputs
    _, pooled, factors, number = output
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*[factors] if local.requires_grad else [factors, pooled])
    ctx.save_for_backward(local, pooled, factors, handle, number)


def _backward(ctx: Any, of_token: Tensor | None, gradient: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
    """Go backward. The pooled statistics' gradients are multiples of the two sums that uncompiled code sends."""
    if not ctx.needs_input_grad[1]:
        return of_token, *[None] * 6
    local, pooled, factors, handle, number = ctx.saved_tensors
    per_gradient = -2 * (pooled[1] + ctx.eps).sqrt()
    own = torch.zeros_like(local) if gradient is None else torch.stack([gradient[1] * per_gradient, -gradient[0]])
    of_token, total = _sum(of_token, own, gradient is not None, handle, ctx.site, number)
    of_mean, of_variance = -total[1], total[0] / per_gradient
    of_own_mean = of_mean + 2 * of_variance * (local[0] - pooled[0])
    of_local = torch.stack([of_own_mean, of_variance]) * factors[_SHARE]
    return of_token if ctx.needs_input_grad[0] else None, of_local, *[None] * 5


_pool.register_autograd(_backward, setup_context=_save)
