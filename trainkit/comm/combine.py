"""The sum, maximum or minimum of one tensor a rank, and the backward pass that all differentiable results share."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainkit.comm import step, world
from trainkit.comm.calls import Call
from trainkit.comm.exchange import require_equal
from trainkit.comm.parcels import Parcels
from trainkit.errors import InputError

_LOCAL: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


def combine(
    call: Call, tensor: Tensor | None, op: str = "sum", note: Any = None, promote: bool = False
) -> tuple[Any, list[Any]]:
    """The reduced tensor, the same bits on all ranks, and every rank's `note`.

    In a sum, None adds nothing; the result is None if all ranks pass it. `promote` lets dtypes differ.
    """
    parcels = Parcels(call, note, [] if tensor is None else [tensor])
    specs = {rank: specs[0] for rank, specs in enumerate(parcels.specs) if specs}
    if not specs:
        return None, parcels.notes
    require_equal(call, "the shapes differ", {r: s.shape for r, s in specs.items()}, "Use gather for unequal shapes.")
    if not promote:
        require_equal(call, "the dtypes differ", {r: s.dtype for r, s in specs.items()}, "Convert them to one dtype.")
    dtype = functools.reduce(torch.promote_types, {spec.dtype for spec in specs.values()})
    on_gpu = any(spec.on_gpu for spec in specs.values())
    device = parcels.device(on_gpu)
    # Narrow types would round or overflow at every addition, and the backends lack some of them.
    wide = (
        dtype if dtype.itemsize >= 4 and dtype.is_signed else torch.float32 if dtype.is_floating_point else torch.int64
    )
    if parcels.arrived:
        parts = [part.to(device, wide) for tensors in parcels.receive() for part in tensors]
        result = functools.reduce(_LOCAL[op], parts) if len(parts) > 1 else parts[0].clone()
    else:
        shape = next(iter(specs.values())).shape
        result = torch.zeros(shape, dtype=wide, device=parcels.device(on_gpu and parcels.link.has_nccl))
        if tensor is not None:
            result.copy_(tensor.detach())
        if op != "sum" and wide.is_floating_point:  # the backends may drop a NaN, so it travels as a flag
            both = torch.stack([result, result.isnan() * (1 if op == "max" else -1)])
            parcels.link.all_reduce(call, both, op)
            result = both[0].masked_fill(both[1] != 0, torch.nan)
        else:
            parcels.link.all_reduce(call, torch.view_as_real(result) if wide.is_complex else result, op)
    return result.to(device, wide if dtype == torch.bool and op == "sum" else dtype), parcels.notes


def needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


def refuse_second_derivatives(what: str) -> None:
    """In a backward pass. torch's `once_differentiable` would let some through, with terms missing."""
    if torch.is_grad_enabled():
        raise InputError(f"{what} has no second derivative, so create_graph=True can't pass through it.")


def attach(call: Call, result: Tensor, local: Tensor | None, take: Callable[[Tensor], Tensor]) -> Tensor:
    """Give `result`, which all ranks hold, a backward pass. Every rank must call it.

    The ranks' gradients of `result` are summed, and `take` cuts the gradient of this rank's `local` from the sum.
    DDP then averages over ranks, so the objective is the mean of the ranks' losses.
    """
    output, token = _Shared.apply(local, step.anchor(), [result], call.backward(world.link().count), take)
    step.keep(token)
    return output


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor | None, _anchor: Tensor, box: list[Tensor], call: Call, take: Any) -> Any:
        ctx.set_materialize_grads(False)  # a result that no rank uses must leave gradients None, as in one process
        ctx.call, ctx.take = call, take
        ctx.like = None if local is None else (local.shape, local.dtype, local.device)
        return box[0], box[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _token: Tensor | None) -> Any:
        refuse_second_derivatives(ctx.call.what.removeprefix("backward of "))
        total, _ = combine(ctx.call, None if gradient is None else gradient.to_dense())
        if total is None or not ctx.needs_input_grad[0]:
            return (None,) * 5
        shape, dtype, device = ctx.like
        mine = ctx.take(total).to(device, dtype) if shape.numel() else torch.zeros(shape, dtype=dtype, device=device)
        return mine, None, None, None, None
