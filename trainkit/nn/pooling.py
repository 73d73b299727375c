"""One call of a BatchNorm layer over all ranks: its signature, and its running statistics."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainkit.comm.calls import SAME_BATCHNORMS, Call, user_line
from trainkit.comm.exchange import shared_errors
from trainkit.comm.group import Group
from trainkit.comm.scope import scope
from trainkit.errors import InputError
from trainkit.nn.normalise import Statistics, normalise, pool_statistics


class Tag:
    """What tells a synchronised layer from all others. A copy is another layer's."""

    made = 0  # so far, in this process

    def __init__(self, name: str | None) -> None:
        Tag.made += 1
        self.name = name
        self.number = Tag.made

    def __reduce__(self) -> tuple[type, tuple[str | None]]:
        return Tag, (self.name,)

    def call(self, channels: int) -> Call:
        what = f'SyncBatchNorm "{self.name}"' if self.name else f"SyncBatchNorm({channels})"
        return Call(what, user_line(), str(channels), SAME_BATCHNORMS, self.number, Tag.made)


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
    return scope.skipping.announce(layer, call) if scope.skipping else call


def own_rows(group: Group, call: Call, input: Tensor, channels: int) -> int:
    with shared_errors(group, call):
        if input.shape[1] != channels:
            raise InputError(f"it has {channels} channels, but the input's shape is {tuple(input.shape)}.")
        return 0 if scope.is_filler() else input.numel() // channels


def synchronised(group: Group, call: Call, input: Tensor, local_rows: int, operands: Operands) -> tuple[Tensor, bool]:
    """The output, and whether one process would have made this call. Every rank must call it."""
    statistics = pool_statistics(group, call, input, local_rows)
    refusal = ""
    if statistics.global_rows == 1:
        refusal = f"{call.what}: expected more than 1 value per channel when training, over all ranks."
    counts = True
    if scope.skipping:
        counts = scope.skipping.has_met(refusal)
    elif refusal:
        raise InputError(f"{call.site}: {refusal}")
    if counts:
        _track(operands, statistics)
    return normalise(group, call, input, operands.weight, operands.bias, operands.eps, statistics), counts


@torch.no_grad()
def _track(operands: Operands, statistics: Statistics) -> None:
    mean, variance = operands.running_mean, operands.running_var
    if mean is None or variance is None:
        return
    factor: Any = operands.momentum or 0.0
    if operands.counter is not None:
        operands.counter.add_(1)
        if operands.momentum is None:
            factor = operands.counter.to(mean.dtype).reciprocal()  # stays on the device
    rows = statistics.global_rows
    if rows > 1:
        unbiased = statistics.variance * (rows / (rows - 1))
        mean.lerp_(statistics.mean.to(mean.dtype), factor)
        variance.lerp_(unbiased.to(variance.dtype), factor)
