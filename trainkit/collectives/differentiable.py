"""The all-reduce that the reductions stand on, and the backward pass that all collectives with gradients share.

Every rank holds the same result of such a collective, and may use it in its own loss. So whatever the forward did, the
backward is an all-reduce of the result's gradient, from which each rank takes the part that belongs to its own input.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from trainkit.comm.calls import Call
from trainkit.comm.context import context, dummy_input
from trainkit.comm.group import Group, Reduction
from trainkit.comm.handshake import require_equal
from trainkit.comm.transport import Transfer, empty, needs_gradient
from trainkit.compat import uncompiled

Note = TypeVar("Note")
_PAIRWISE: dict[Reduction, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


def reduce_over(group: Group, call: Call, tensor: Tensor, reduction: Reduction = "sum") -> Tensor:
    """Give the reduced tensor, with the same bits on all ranks and no gradient."""
    result, _ = reduce_with_notes(group, call, tensor, None, reduction)
    assert result is not None
    return result


def reduce_with_notes(
    group: Group, call: Call, tensor: Tensor | None, note: Note, reduction: Reduction = "sum", promote: bool = False
) -> tuple[Tensor | None, list[Note]]:
    """Give what `reduce_over` does, and every rank's small `note`.

    In a sum, None adds nothing; the result is None if all ranks pass it. `promote` lets dtypes differ.
    """
    transfer = Transfer(group, call, note, [] if tensor is None else [tensor], is_summand=reduction == "sum")
    specs = {rank: specs[0] for rank, specs in enumerate(transfer.specs) if specs}
    if not specs:
        return None, transfer.notes
    shapes = {rank: spec.shape for rank, spec in specs.items()}
    dtypes = {rank: spec.dtype for rank, spec in specs.items()}
    require_equal(group, call, "the shapes differ", shapes, "Use gather for unequal shapes.")
    if not promote:
        require_equal(group, call, "the dtypes differ", dtypes, "Convert them to one dtype.")
    dtype = functools.reduce(torch.promote_types, set(dtypes.values()))
    wide = _wide(dtype)
    device = transfer.device(transfer.any_on_gpu)

    if transfer.has_arrived:
        parts = [part.to(device, wide) for tensors in transfer.receive() for part in tensors]
        result = functools.reduce(_PAIRWISE[reduction], parts) if len(parts) > 1 else parts[0].clone()
    else:
        result = empty(shapes[min(shapes)], wide, transfer.device(transfer.over_nccl))
        if tensor is None:
            result.zero_()
        else:
            result.copy_(tensor.detach())
        result = _all_reduce(group, call, result, reduction)

    is_count = dtype == torch.bool and reduction == "sum"
    return result.to(device, wide if is_count else dtype), transfer.notes


def _wide(dtype: torch.dtype) -> torch.dtype:
    """Give the dtype to add in. Narrow ones would round or overflow at every addition, and the backends lack some."""
    if dtype.itemsize >= 4 and dtype.is_signed:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int64


def _all_reduce(group: Group, call: Call, tensor: Tensor, reduction: Reduction) -> Tensor:
    if reduction == "sum" or not tensor.is_floating_point():
        group.all_reduce(call, torch.view_as_real(tensor) if tensor.is_complex() else tensor, reduction)
        return tensor
    # The backends may drop a NaN from a maximum or minimum, so it travels as a flag that wins.
    winning = 1 if reduction == "max" else -1
    both = torch.stack([tensor, tensor.isnan() * winning])
    group.all_reduce(call, both, reduction)
    values, flags = both
    return values.masked_fill(flags != 0, torch.nan)


def differentiable_sum(group: Group, call: Call, tensor: Tensor | None) -> Tensor | None:
    """Sum the ranks' tensors as `reduce_with_notes` does, with a backward pass if any rank's tensor needs one."""
    total, wanted = reduce_with_notes(group, call, tensor, tensor is not None and needs_gradient(tensor))
    if total is None or not any(wanted):
        return total
    return with_backward(group, call, total, tensor, unchanged)


def unchanged(gradient: Tensor) -> Tensor:
    return gradient


def zeros_after(source: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Give zeros that follow from `source` in the graph, so that a second backward pass reaches its collective too."""
    zeros = source.new_zeros(shape)
    return zeros + source.flatten()[:0].sum() if needs_gradient(source) else zeros


def with_backward(
    group: Group, call: Call, result: Tensor, local: Tensor | None, take: Callable[[Tensor], Tensor]
) -> Tensor:
    """Give `result`, which all ranks hold, a backward pass. Every rank must call it.

    The ranks' gradients of `result` are summed, and `take` cuts the gradient of this rank's `local` from the sum.
    DDP then averages over ranks, so the objective is the mean of the ranks' losses.
    """
    sum_over_ranks = functools.partial(differentiable_sum, group, call.backward(group.handshakes.length))
    output, token = _AllReduceBackward.apply(local, dummy_input(result.device), lambda: result, sum_over_ranks, take)
    context.keep(token)
    return output


class _AllReduceBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, local: Tensor | None, _dummy: Tensor, get_result: Callable, sum_over_ranks: Callable, take: Callable
    ) -> tuple[Tensor, Tensor]:
        """Give the result and a token. It comes from a function, since autograd would return a view of an argument."""
        ctx.set_materialize_grads(False)  # a result that no rank uses must leave gradients None, as in one process
        ctx.sum_over_ranks, ctx.take = sum_over_ranks, take
        if local is not None:
            ctx.shape, ctx.dtype, ctx.device = local.shape, local.dtype, local.device
        result = get_result()
        return result, result.new_empty(0)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, gradient: Tensor | None, _token: Tensor | None) -> tuple[Tensor | None, ...]:
        context.forget_token_of(ctx)
        if gradient is not None:
            gradient = gradient.to_dense()
        total = ctx.sum_over_ranks(gradient)
        if total is None or not ctx.needs_input_grad[0]:
            mine = None
        elif ctx.shape.numel():
            mine = ctx.take(total).to(ctx.device, ctx.dtype)
        else:
            mine = zeros_after(total, ctx.shape).to(ctx.device, ctx.dtype)
        return mine, None, None, None, None
