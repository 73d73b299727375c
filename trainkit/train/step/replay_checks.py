"""Stops a loss for which the replay over microbatches (whole_batch.py) would give a wrong result."""

import contextlib
from collections.abc import Callable, Iterator

from trainkit import device as devices
from trainkit.collectives.replay import REPEATABLE
from trainkit.comm.calls import Call
from trainkit.comm.handshake import all_gather_values
from trainkit.comm.virtual_group import Message
from trainkit.data.rng import Generators
from trainkit.errors import InputError
from trainkit.metrics.accumulator import Accumulator
from trainkit.train.replica import Replica

Answer = Callable[[Message], list[Message]]
_CALL = Call("checking the microbatches' order")


def _tolerance(replica: Replica) -> float:
    """Give the relative difference that kernels which aren't deterministic stay below."""
    return 1e-3 if replica.precision.gathered_dtype is None else 2e-2


def require_same_values(replica: Replica, before: list[Message], now: list[Message]) -> None:
    """Refuse a loss that brings other values to a collective than those in its answer. All ranks see the same."""
    for one, other in zip(*([each for message in messages for each in message.tensors] for messages in (before, now))):
        is_same = one.shape == other.shape
        if is_same and one.numel() and one.is_floating_point():
            is_same = not (one - other).abs().max() > _tolerance(replica) * one.abs().max()
        if not is_same:
            raise InputError(f"{now[0].call.label} got other values when the loss was run again. {REPEATABLE}")


class OrderCheck:
    """Makes the first replayed step twice, once with the microbatches' places shifted by one, and compares its losses.

    They differ if the loss finds its own rows among the gathered ones by the number of its real rank.
    """

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.is_done = False
        self.begin_step()

    def begin_step(self) -> None:
        self.shift = 0 if self.is_done else 1
        self._shifted_losses: list[float] = []  # of each of this rank's passes
        self._draws_afterwards = False  # then it may choose among the rows by chance, and nothing can be told

    @contextlib.contextmanager
    def watching(self, answer: Answer) -> Iterator[Answer]:
        """Note whether a pass draws random numbers once it has had an answer."""
        answered: list[Generators] = []

        def watched(message: Message) -> list[Message]:
            messages = answer(message)
            answered.append(Generators(self.replica.device))
            return messages

        yield watched if self.shift else answer
        self._draws_afterwards |= any(generators.have_drawn() for generators in answered)

    def finish(self, losses: Accumulator, call: Call) -> bool:
        """Take a finished attempt's losses, and return whether it counts. Every rank must call it."""
        values = devices.read(losses.tensors())
        if self.shift:
            self.shift, self._shifted_losses = 0, values
            return False
        self.is_done = True
        gap = sum(abs(one - other) for one, other in zip(values, self._shifted_losses))
        own = (gap, sum(map(abs, values)), self._draws_afterwards)
        gaps, sizes, draws = zip(*all_gather_values(self.replica.group, _CALL, own))
        if not any(draws) and sum(gaps) > _tolerance(self.replica) * sum(sizes):
            raise InputError(
                f"the loss changes with the order of the microbatches in {call.label}. Under train.accumulate each of "
                "them is a rank, so call trainkit.init() inside the loss for the rank and the size, in place of a "
                "stored number or torch.distributed's. Or set train.accumulate=1."
            )
        return True
