"""What holds during a minibatch, and what collectives deep inside a model must know of it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from trainkit import device as devices
from trainkit.comm import compat
from trainkit.comm.calls import Call
from trainkit.errors import InputError

UNGUARDED_FILLER = (
    "this rank's share of the batch is empty, so it got a filler, and the loop would count that sample twice. "
    "Put the loop's body in `with loader.step():`."
)


class Skipping(Protocol):
    """What a BatchNorm layer tells, where ranks may skip layers."""

    def announce(self, layer: torch.nn.Module, call: Call) -> Call: ...

    def has_met(self, refusal: str) -> bool: ...


@dataclass
class Scope:
    step: int | None = None  # the training step, for reports
    filler: bool = False  # this rank's minibatch only keeps its code in step, and must add nothing
    tokens: list[Tensor] | None = None  # where the loop collects them
    logged: list[Any] | None = None  # and the values of `Recipe.log`
    skipping: Skipping | None = None
    loading: Callable[[], str] | None = None  # while the rank waits for its workers: says what they are reading
    # A `Loader` has handed a filler to the user's own loop, and ...
    filler_is_unguarded: bool = False  # that loop has never entered `loader.step()`
    filler_in_backward: bool = False  # a backward pass after `loader.step()` may recompute what ran inside it

    def is_filler(self) -> bool:
        """Whether this rank must add nothing to a collective. Call it inside `shared_errors`."""
        if self.filler_is_unguarded:
            raise InputError(UNGUARDED_FILLER)
        return self.filler or (self.filler_in_backward and compat.in_backward())

    @contextlib.contextmanager
    def minibatch(self, filler: bool) -> Iterator[None]:
        before, self.filler = self.filler, filler
        try:
            yield
        finally:
            self.filler = before

    @contextlib.contextmanager
    def collecting_tokens(self) -> Iterator[list[Tensor]]:
        """Collect a token, an empty tensor, from the graph node of each collective in the block.

        A backward pass that starts from these too reaches every collective, whatever this rank's loss uses.
        """
        before = self.tokens
        tokens: list[Tensor] = []
        self.tokens = tokens
        try:
            yield tokens
        finally:
            self.tokens = before

    def keep(self, token: Tensor) -> None:
        if self.tokens is not None and token.requires_grad:
            self.tokens.append(token)


# One for the process: a layer can't be handed it, and autograd may run a layer's backward pass on another thread.
scope = Scope()


def anchor(device: torch.device) -> Tensor:
    """An input that gives a collective a graph node even where this rank's own data is constant."""
    devices.keep_backward_on_this_thread()
    return torch.empty(0, device=device, requires_grad=True)
