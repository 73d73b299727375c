"""The step context: what a collective deep inside a model must know about the step that is running.

A layer can't be handed extra arguments, so the training loop and `Loader` leave these facts in one object for the whole
process. The two that matter most have names of our own:

- A filler is a sample that a rank runs when its local batch is empty, so that it makes the same calls as the others.
  Collectives ask `is_filler`, and then add nothing for this rank.
- A token is an empty output of a collective's autograd node. The loop starts its backward pass from the tokens too, so
  that every rank reaches every collective's backward, even where its own loss doesn't use the result.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from trainkit import compat
from trainkit import device as devices
from trainkit.comm.calls import Call
from trainkit.comm.group import Group
from trainkit.errors import InputError

WEIGH_THE_LOSS = (
    "Put the loop's body in `with loader.step():`. In there, go backward from `loader.mean(loss)` if the loss is a "
    "mean over samples, and from `trainkit.Mean(total, count).reduce()` if it is one over tokens, boxes or the like."
)
UNGUARDED_FILLER = (
    "this rank's local batch is empty, so it got a filler, and the loop would count that sample twice. "
    f"{WEIGH_THE_LOSS} Join scores with that too, or with `trainkit.gather`."
)
EvalWeights = Callable[[], contextlib.AbstractContextManager[object]]


class ConditionalCalls(Protocol):
    """What a BatchNorm layer tells, where ranks may skip layers."""

    def announce(self, layer: torch.nn.Module, call: Call) -> Call: ...

    def has_met(self, refusal: str) -> bool: ...


@dataclass
class StepContext:
    step: int | None = None  # the training step, for reports
    filler: bool = False  # this rank's microbatch only keeps its code in step, and must add nothing
    counted_filler: str = ""  # says which raw collective has counted it all the same
    tokens: list[Tensor] | None = None  # where the loop collects them
    logged: list[Any] | None = None  # and the values of `Recipe.log`
    conditional: ConditionalCalls | None = None
    virtual: Group | None = None  # while a virtual rank runs: the group of all virtual ranks, as it sees it
    whole_batch: Group | None = None  # under `train.accumulate`: that of all ranks' microbatches, likewise
    retries_without_memory: bool = False  # `train.accumulate=auto`, during an attempt
    before_raw_collective: Callable[..., None] | None = None  # may refuse it, before the monitor has recorded it
    eval_weights: EvalWeights | None = None  # what `Recipe.eval_weights` does, where it may be called
    loading: Callable[[], str] | None = None  # while the rank waits for its workers: says what they are reading
    batches_loaded: int = 0  # so far, which shows the watchdog that the rank makes progress
    joined: int = 0  # the gathers and sums so far, by which a user's own loop may have weighted its loss
    # A `Loader` has handed a filler to the user's own loop, and ...
    filler_is_unguarded: bool = False  # that loop has never entered `loader.step()`
    filler_in_backward: bool = False  # a backward pass after `loader.step()` may recompute what ran inside it
    _apart: list[Tensor] | None = None

    @property
    def is_in_the_loss(self) -> bool:
        """Whether `Recipe.loss` is running in a training step."""
        return self.tokens is not None

    def is_filler(self) -> bool:
        """Tell whether this rank must add nothing to a collective. Call it inside `shared_errors`."""
        if self.filler_is_unguarded:
            raise InputError(UNGUARDED_FILLER)
        return self.filler or (self.filler_in_backward and compat.in_backward())

    @contextlib.contextmanager
    def microbatch(self, filler: bool) -> Iterator[None]:
        before, self.filler = self.filler, filler
        try:
            yield
        finally:
            self.filler = before

    @contextlib.contextmanager
    def offering_eval_weights(self, use_them: EvalWeights) -> Iterator[None]:
        before, self.eval_weights = self.eval_weights, use_them
        try:
            yield
        finally:
            self.eval_weights = before

    @contextlib.contextmanager
    def tokens_apart(self) -> Iterator[list[Tensor]]:
        """Collect the tokens of the block's collectives in a list of their own."""
        before, self._apart = self._apart, []
        try:
            yield self._apart
        finally:
            self._apart = before

    def keep(self, token: Tensor) -> None:
        tokens = self.tokens if self._apart is None else self._apart
        if tokens is not None and token.requires_grad:
            tokens.append(token)

    def forget_token_of(self, node: object) -> None:
        """Drop a collective's token if the loss itself has gone backward through it, and so has freed its graph."""
        if self.tokens is not None and not compat.keeps_the_graph():
            self.tokens[:] = [token for token in self.tokens if token.grad_fn is not node]


# It isn't thread-local, since autograd may run a layer's backward pass on another thread.
context = StepContext()


def dummy_input(device: torch.device) -> Tensor:
    """Give an input that gives a collective a graph node even where this rank's own data is constant."""
    devices.keep_backward_on_this_thread()
    return torch.empty(0, device=device, requires_grad=True)
