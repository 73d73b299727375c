"""One call of a BatchNorm layer over the rows of all ranks, on ATen's own kernels.

Forward, the ranks all-gather each channel's mean and variance, and merge them by their numbers of rows. Backward, they
all-reduce the two sums that the input's gradient needs. Each way takes one handshake.
"""

import inspect
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from trainkit.collectives.differentiable import differentiable_sum, zeros_after
from trainkit.comm.calls import SAME_BATCHNORMS, Call
from trainkit.comm.callsite import user_line
from trainkit.comm.context import context, dummy_input
from trainkit.comm.group import Group
from trainkit.comm.rows import Rows
from trainkit.comm.transport import needs_gradient
from trainkit.compat import uncompiled
from trainkit.device import CPU, keep_backward_on_this_thread
from trainkit.errors import InputError


class Statistics(NamedTuple):
    """Of the joined batch. A row is one value of each channel."""

    mean: Tensor
    variance: Tensor  # biased
    local_rows: int
    global_rows: int
    is_collective: bool  # the backward pass needs the other ranks, since some rank wants its input's gradient


class Tag:
    """What tells a synchronised layer from all others. A copy is another layer's."""

    made = 0  # so far, in this process
    _by_number: ClassVar[weakref.WeakValueDictionary[int, "Tag"]] = weakref.WeakValueDictionary()

    def __init__(self, name: str | None, group: ProcessGroup | None = None) -> None:
        Tag.made += 1
        self.name = name
        self.group = group  # None: all ranks
        self.number = Tag.made
        # It is an input of a compiled graph. With a constant in its place, equal blocks couldn't share their graph.
        self.handle = torch.tensor(self.number, device=CPU)
        Tag._by_number[self.number] = self

    @staticmethod
    def of_handle(handle: Tensor) -> "Tag":
        return Tag._by_number[int(handle)]

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Pickle it as a new tag. A process group can't be pickled, here as in torch's own SyncBatchNorm."""
        return Tag, (self.name,) if self.group is None else (self.name, self.group)

    def __deepcopy__(self, _memo: object) -> "Tag":
        return Tag(self.name, self.group)

    def call(self, channels: int, site: str = "") -> Call:
        if self.name is None:
            self.name = self._name_in_caller()
        what = f'SyncBatchNorm "{self.name}"' if self.name else f"SyncBatchNorm({channels})"
        return Call(what, site or user_line(), str(channels), SAME_BATCHNORMS, self.number, Tag.made)

    def _name_in_caller(self) -> str:
        """Find the name of a layer that wasn't converted, in the outermost module that is calling it."""
        name = ""
        frame = inspect.currentframe()
        while frame is not None:
            owner = frame.f_locals.get("self") if frame.f_code.co_name in ("forward", "_call_impl") else None
            if isinstance(owner, nn.Module):
                name = next((found for found, layer in owner.named_modules() if vars(layer).get("_tag") is self), name)
            frame = frame.f_back
        return ".".join(part for part in name.split(".") if part != "_orig_mod")  # which torch.compile puts in


class Operands(NamedTuple):
    """What `torch.batch_norm` takes beside its input."""

    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor | None  # None: there is nothing to update
    running_var: Tensor | None
    momentum: float | None  # None: an even average, by the counter
    eps: float
    counter: Tensor | None = None  # of batches, if it is ours to raise


def operands_of(layer: Any) -> Operands:
    if not (layer.training and layer.track_running_stats):
        return Operands(layer.weight, layer.bias, None, None, 0.0, layer.eps)
    running = (layer.running_mean, layer.running_var)
    return Operands(layer.weight, layer.bias, *running, layer.momentum, layer.eps, layer.num_batches_tracked)


def announce(layer: nn.Module, call: Call) -> Call:
    return context.conditional.announce(layer, call) if context.conditional else call


def own_rows(input: Tensor, channels: int) -> int:
    """Count this rank's rows, of which a filler has none. Call it inside `shared_errors`."""
    if input.shape[1] != channels:
        raise InputError(f"it has {channels} channels, but the input's shape is {tuple(input.shape)}.")
    return 0 if context.is_filler() else input.numel() // channels


def refusal_of(call: Call) -> str:
    return f"{call.what}: expected more than 1 value per channel when training, over all ranks."


def synchronised(group: Group, call: Call, input: Tensor, local_rows: int, operands: Operands) -> tuple[Tensor, bool]:
    """Give the output, and whether one process would have made this call. Every rank must call it."""
    statistics = pool_statistics(group, call, _own_statistics(input, local_rows), local_rows, needs_gradient(input))
    refusal = refusal_of(call) if statistics.global_rows == 1 else ""
    counts = True
    if context.conditional:
        counts = context.conditional.has_met(refusal)
    elif refusal:
        raise InputError(f"{call.site}: {refusal}")
    if counts:
        _track(operands, statistics)
    return normalise(group, call, input, operands.weight, operands.bias, operands.eps, statistics), counts


def _like(tensor: Tensor, other: Tensor) -> Tensor:
    """Cast to the other's dtype. Even where `to` has nothing to do, it takes as long as a small operation."""
    return tensor if tensor.dtype == other.dtype else tensor.to(other.dtype)


def count_the_batch(operands: Operands, dtype: torch.dtype) -> Any:
    """Count the batch, and give its weight in the running statistics, as a number or as a tensor on the device."""
    if operands.counter is not None:
        operands.counter.add_(1)
        if operands.momentum is None:
            return operands.counter.to(dtype).reciprocal()
    return operands.momentum or 0.0


def _track(operands: Operands, statistics: Statistics) -> None:
    mean, variance = operands.running_mean, operands.running_var
    if mean is None or variance is None:
        return
    factor = count_the_batch(operands, mean.dtype)
    rows = statistics.global_rows
    if rows > 1:
        unbiased = statistics.variance.add(statistics.variance, alpha=1 / (rows - 1))
        mean.lerp_(_like(statistics.mean, mean), factor)
        variance.lerp_(_like(unbiased, variance), factor)


def _own_statistics(input: Tensor, local_rows: int) -> Sequence[Tensor]:
    """Give each channel's mean and variance, in at least float32."""
    if not local_rows:
        return input.new_zeros((2, input.shape[1]), dtype=torch.promote_types(input.dtype, torch.float32)).unbind()
    values = input.detach()
    if values.is_cpu and values.itemsize < 4:  # the CPU kernel would answer in half precision
        values = values.float()
    return torch.batch_norm_update_stats(values, None, None, 0.0)


def pool_statistics(
    group: Group, call: Call, local: Sequence[Tensor], local_rows: int, needs_gradient: bool
) -> Statistics:
    """Merge the ranks' means and variances. Every rank must call it."""
    rows = Rows(group, call, local, local_rows, needs_gradient)
    global_rows = rows.total
    means, variances, weights = rows.stacked()
    mean = (means * weights).sum(0)
    # Variances about each rank's own mean are merged; sums of squares would cancel where the mean is large.
    offsets = means - mean
    variance = variances.addcmul(offsets, offsets).mul_(weights).sum(0)
    if not global_rows:  # a filler may still pass through, and mustn't be blown up
        variance.fill_(1)
    return Statistics(mean, variance, local_rows, global_rows, rows.any_flag and global_rows > 0)


class _Plan(NamedTuple):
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
    """Give the layer's output, directly after `pool_statistics`."""
    is_collective = statistics.is_collective
    backward_call = call.backward(group.handshakes.length) if is_collective else None
    plan = _Plan(group, backward_call, eps, statistics.local_rows, statistics.global_rows)
    dummy = dummy_input(input.device) if is_collective and not input.requires_grad else None
    output, token = _Normalise.apply(input, weight, bias, dummy, statistics.mean, statistics.variance, plan)
    if is_collective:
        keep_backward_on_this_thread()
        context.keep(token)
    return output


def _scale(
    input: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """Compute (input - mean) / sqrt(variance + eps) * weight + bias, in one pass."""
    if not input.numel():
        return torch.empty_like(input)
    if weight is not None:
        weight = _like(weight, mean)
    if bias is not None:
        bias = _like(bias, mean)
    output, _, _ = torch.native_batch_norm(input, weight, bias, mean, variance, False, 0.0, eps)
    return output


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        _dummy: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        plan: _Plan,
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(input, weight, mean, variance)
        ctx.plan = plan
        return _scale(input, mean, variance, weight, bias, plan.eps), input.new_empty(0)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, gradient: Tensor | None, _token: Tensor | None) -> tuple[Tensor | None, ...]:
        input, weight, mean, variance = ctx.saved_tensors
        plan: _Plan = ctx.plan
        context.forget_token_of(ctx)
        input_wants, weight_wants, bias_wants = ctx.needs_input_grad[:3]
        inverse_deviation = (variance + plan.eps).rsqrt()
        weight = torch.ones_like(mean) if weight is None else _like(weight, mean)
        if torch.is_grad_enabled():  # create_graph=True
            gradients = _with_a_graph(plan, gradient, input, weight, mean, variance)
            return *(each if wants else None for each, wants in zip(gradients, ctx.needs_input_grad)), *[None] * 4

        # sum(gradient * normalised input) and sum(gradient), which are also the gradients of weight and bias
        local_sums = None
        if gradient is not None and plan.local_rows:
            _, *local_sums = torch.ops.aten.native_batch_norm_backward.default(
                gradient, input, weight, None, None, mean, inverse_deviation, True, plan.eps, [False, True, True]
            )
        elif gradient is not None:
            local_sums = [torch.zeros_like(mean), torch.zeros_like(mean)]
        global_sums = None
        scale = weight * inverse_deviation
        if plan.backward_call:
            own = mean.new_zeros((2, len(mean))) if local_sums is None else torch.stack(local_sums).mul_(scale)
            rows = Rows(plan.group, plan.backward_call, [own], 0, flag=local_sums is not None)
            global_sums = rows.sum_if_flagged()

        of_input = of_weight = of_bias = None
        if input_wants and global_sums is not None and plan.local_rows:
            # scale * (gradient - mean(gradient) - normalised * mean(gradient * normalised))
            slope, shift = global_sums.div_(-plan.global_rows).unbind()
            of_input = _scale(input, mean, variance, slope, shift, plan.eps)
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
    plan: _Plan, gradient: Tensor | None, input: Tensor, weight: Tensor, mean: Tensor, variance: Tensor
) -> tuple[Tensor | None, Tensor, Tensor]:
    """Give the gradients of input, weight and bias, from operations that have gradients themselves.

    The statistics depend on every rank's input, so they are pooled again, in one sum with all else that is needed.
    """
    if gradient is None:
        gradient = torch.zeros_like(input)
    own = slice(None if plan.local_rows else 0)
    centred = input[own].movedim(1, -1).to(mean.dtype) - mean
    gradient = gradient[own].movedim(1, -1).to(mean.dtype)
    summands = (centred, centred.square(), gradient, gradient * centred)
    local_sums = torch.stack([each.flatten(0, -2).sum(0) for each in summands])
    _, _, of_bias, local_product = local_sums
    if plan.backward_call is None:
        return None, local_product * (variance + plan.eps).rsqrt(), of_bias

    call = plan.backward_call._replace(what=f"{plan.backward_call.what}, with create_graph=True")
    global_sums = differentiable_sum(plan.group, call, local_sums)
    assert global_sums is not None
    shift, square, mean_gradient, product = global_sums / plan.global_rows  # shift is 0, but has a gradient
    inverse_deviation = (square - shift.square() + plan.eps).rsqrt()
    of_weight = (local_product - shift * of_bias) * inverse_deviation
    if not plan.local_rows:
        return zeros_after(global_sums, input.shape).to(input.dtype), of_weight, of_bias
    slope = (product - shift * mean_gradient) * inverse_deviation.square()
    of_input = weight * inverse_deviation * (gradient - mean_gradient - (centred - shift) * slope)
    return of_input.movedim(-1, 1).to(input.dtype), of_weight, of_bias
