"""Tracks which parameters a step has used, so that the optimiser skips the others, as it would in one process.

DDP and FSDP make up a gradient of zeros for an unused parameter, with which weight decay and momentum would still move
it. The ranks pool one bit for each parameter at the end of the step, which is cheaper than `find_unused_parameters`.
"""

import time
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.compat import uncompiled
from trainkit.errors import InputError

REQUIRES_GRAD_CHANGED = (
    "a parameter's requires_grad changed after the model was wrapped, so the ranks would not share its gradient. "
    "Leave it trainable, and run its layer under torch.no_grad() while it should rest."
)


class UsedParameters:
    def __init__(self, model: nn.Module) -> None:
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
        self._all = (1 << len(self.parameters)) - 1
        self.with_gradient = 0  # bit i: parameter i got a gradient on this rank, in this step
        self.reached = 0  # the last backward pass came to it, with or without a gradient
        self.reached_at = 0.0  # when it came to the last one

    def zero_grad(self) -> None:
        self.with_gradient = 0
        for parameter in self.parameters:
            parameter.grad = None

    @uncompiled  # a compiled loss may go backward itself
    def note(self, number: int, gradient: Tensor | None) -> None:
        """Note that the backward pass has reached parameter `number`, whose hook this is."""
        self.reached |= 1 << number
        self.reached_at = time.perf_counter()
        if gradient is not None:
            self.with_gradient |= 1 << number

    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def take_gradients(self) -> list[Tensor | None]:
        """Take each parameter's gradient. They are left with none, but still count as used."""
        taken = [parameter.grad for parameter in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        return taken

    def add_gradients(self, taken: list[Tensor | None]) -> None:
        for parameter, earlier in zip(self.parameters, taken):
            if earlier is not None:
                parameter.grad = earlier if parameter.grad is None else earlier.add_(parameter.grad)

    def outside(self, bits: int) -> list[nn.Parameter]:
        """List the parameters whose bit isn't set."""
        if bits == self._all:
            return []
        return [parameter for number, parameter in enumerate(self.parameters) if not bits >> number & 1]

    def drop_gradients_outside(self, used_anywhere: int) -> None:
        """Drop the zeros that a wrapper made up for unused parameters. In one process they would be None."""
        for parameter in self.outside(used_anywhere):
            parameter.grad = None

    def require_frozen_to_stay_so(self) -> None:
        if any(parameter.requires_grad for parameter in self._frozen):
            raise InputError(REQUIRES_GRAD_CHANGED)


def token_for(tensors: list[Tensor], gradients: list[Tensor | None] | None = None) -> Tensor:
    """Make an empty tensor, from which a backward pass visits `tensors`, and gives them `gradients`, or none."""
    return _Visit.apply(gradients or [None] * len(tensors), *tensors)


class _Visit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor | None], *tensors: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.empty(0, device=tensors[0].device)

    @staticmethod
    def backward(ctx: Any, _token: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradients
