"""What collectives must know of the current step: whether its batch is a filler, and who ties their results."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from trainkit.comm import compat
from trainkit.errors import InputError

UNGUARDED_FILLER = (
    "this rank's share of the batch is empty, so it got a filler, and the loop would count that sample twice. "
    "Put the loop's body in `with loader.step():`."
)


class State:
    """Global and not per thread, because autograd runs a GPU's backward pass on another thread."""

    filler = False
    unguarded = False  # a loader has handed out a filler to a loop that has never entered `step()`
    filler_in_backward = False  # a backward pass after `step()` may recompute what ran inside it
    tokens: list[Tensor] | None = None


def is_filler() -> bool:
    """Whether this rank must add nothing. Call it inside `shared_errors`."""
    if State.unguarded:
        raise InputError(UNGUARDED_FILLER)
    return State.filler or (State.filler_in_backward and compat.in_backward())


@contextlib.contextmanager
def masked(filler: bool) -> Iterator[None]:
    before, State.filler = State.filler, filler
    try:
        yield
    finally:
        State.filler = before


@contextlib.contextmanager
def collect_tokens() -> Iterator[list[Tensor]]:
    """Collect an empty tensor from the graph node of each collective in the block.

    A backward pass that starts from these too reaches every collective, whatever this rank's loss uses.
    """
    before = State.tokens
    tokens: list[Tensor] = []
    State.tokens = tokens
    try:
        yield tokens
    finally:
        State.tokens = before


def keep(token: Tensor) -> None:
    if State.tokens is not None and token.requires_grad:
        State.tokens.append(token)


def anchor() -> Tensor:
    """An input that gives a collective a graph node even where this rank's own data is constant."""
    return torch.empty(0, requires_grad=True)
