"""One step over all ranks: an attempt, which they then commit or roll back together.

An attempt runs the forward and backward passes. It changes only gradients and buffers; the weights, the optimiser, the
scaler and the data's position move when it is committed.
"""

import functools
import logging
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trainkit import device as devices
from trainkit.comm import compat
from trainkit.comm.calls import Call
from trainkit.comm.exchange import exchange_values
from trainkit.comm.scope import scope
from trainkit.data import seeds
from trainkit.data.fetch import Minibatch
from trainkit.errors import abbreviate, rank_table
from trainkit.train.losses import Losses, Term, terms_of
from trainkit.train.optim import Optimiser
from trainkit.train.replica import Replica

log = logging.getLogger("trainkit")
_VERDICT = Call("the end of the step")


class Requests(NamedTuple):
    """What one rank may ask of all, at the end of a step."""

    stop: bool = False
    save: bool = False


class Outcome(NamedTuple):
    """The verdict on an attempt, the same on every rank."""

    losses: dict[str, float]
    rate: float
    requests: Requests
    problem: str  # why it mustn't be committed, or nothing


class Step:
    def __init__(self, replica: Replica, optimiser: Optimiser, requests: Callable[[], Requests] = Requests) -> None:
        self.replica = replica
        self.optimiser = optimiser
        self.group = replica.group
        self.parallel = replica.parallel
        self.usage = replica.parallel.usage
        self._own_requests = requests
        self._buffers = _Buffers(replica.model)
        self._has_warned = False

    def attempt(self, number: int, minibatches: list[Minibatch]) -> Outcome:
        """Leave the whole batch's gradient in `.grad`. `number` counts from 1. Every rank must call it."""
        scope.step = number
        self.seed(number)
        self.usage.begin_step()
        self._buffers.remember()
        losses = Losses(self.group)
        own_problem = ""
        for minibatch in minibatches:
            terms = self._run(minibatch, losses, is_last=minibatch is minibatches[-1])
            own_problem = own_problem or _not_finite(terms, minibatch)
        self._warn_once_of(losses.uneven)
        return self._agree(number, losses, own_problem)

    def commit(self) -> None:
        self.optimiser.update()

    def roll_back(self) -> None:
        self.usage.begin_step()
        self._buffers.restore()

    def seed(self, number: int) -> None:
        """Draws depend on the step, so a resume needs no generator's state.

        torch's differ by rank, as dropout needs. Python's and NumPy's don't, so ranks agree on a batch's choices.
        """
        common = seeds.derive(self.replica.settings.seed, "step", number - 1)
        own = (common + self.group.rank) % 2**64
        seeds.seed_cpu(common)
        torch.default_generator.manual_seed(own)
        devices.seed(self.replica.device, own)

    def _run(self, minibatch: Minibatch, losses: Losses, is_last: bool) -> dict[str, Term]:
        """Add one minibatch's gradient. The scope lasts through backward, which may recompute the forward pass."""
        with self.parallel.minibatch(is_last), scope.minibatch(minibatch.is_filler):
            terms, tokens = self._forward(minibatch)
            correction = losses.add(terms, len(minibatch.index))
            if correction != 1:
                earlier = [parameter.grad for parameter in self.usage.parameters if parameter.grad is not None]
                compat.multiply_all(earlier, correction)

            roots = list(tokens)
            gradients = [token.detach() for token in tokens]
            for key, term in terms.items():
                if term.value.requires_grad:
                    value = term.value.to(torch.promote_types(term.value.dtype, torch.float32))
                    weight = losses.weight(key, term, len(minibatch.index)) * self.group.size  # the wrapper averages
                    roots.append(value)
                    gradients.append(self.optimiser.scaled(weight, like=value))
            self.parallel.backward(roots, gradients, is_last)
        return terms

    def _forward(self, minibatch: Minibatch) -> tuple[dict[str, Term], list[Tensor]]:
        """The losses, and the tokens that lead the backward pass to every collective."""
        terms: dict[str, Term] = {}

        def work() -> tuple[list[Tensor], list[Tensor]]:
            found = terms_of(self.replica.call(self.replica.recipe.loss, minibatch))
            if not minibatch.is_filler:
                terms.update(found)
            return [term.value for term in terms.values()], list(tokens)

        # A wrapper looks for the graph in what `work` returns, and may hand back other tensors in their place.
        with scope.collecting_tokens() as tokens:
            values, returned = self.parallel.forward(work)
        tokens[: len(returned)] = returned
        return {key: Term(value, term.number, term.count) for (key, term), value in zip(terms.items(), values)}, tokens

    def _agree(self, number: int, losses: Losses, own_problem: str) -> Outcome:
        own = (self.usage.used, own_problem, *self._own_requests())
        used, problems, stops, saves = zip(*exchange_values(self.group, _VERDICT, own))
        self.usage.drop_gradients_outside(functools.reduce(operator.or_, used))
        problem = ""
        if any(problems):
            table = rank_table({rank: text for rank, text in enumerate(problems) if text})
            problem = (
                f"the loss isn't finite at step {number}, so all ranks stopped before the update.\n{table}\n"
                "Look at these samples, or start a new run with a lower optimizer.lr or with train.clip_norm."
            )
        return Outcome(losses.means(), self.optimiser.rate, Requests(stop=any(stops), save=any(saves)), problem)

    def _warn_once_of(self, uneven: set[str]) -> None:
        if uneven and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"The counts of the losses {', '.join(sorted(uneven))} aren't in proportion from minibatch to "
                "minibatch, so train.accumulate weighs them only approximately."
            )


def _not_finite(terms: dict[str, Term], minibatch: Minibatch) -> str:
    for key, term in terms.items():
        if not math.isfinite(term.number):
            return f"{key} is {term.number} on samples {abbreviate(minibatch.index, limit=64)}"
    return ""


class _Buffers:
    """The model's buffers, such as BatchNorm's statistics, as they were before the attempt."""

    def __init__(self, model: nn.Module) -> None:
        self._places = [(layer, name) for layer in model.modules() for name, _ in layer.named_buffers(recurse=False)]
        self._originals: list[Tensor | None] = []
        self._copies: list[Tensor | None] = []

    def remember(self) -> None:
        self._originals = [getattr(layer, name) for layer, name in self._places]
        self._copies = [None if buffer is None else buffer.detach().clone() for buffer in self._originals]

    def restore(self) -> None:
        """A forward pass may have changed a buffer in place, or put another in its place."""
        for (layer, name), original, copy in zip(self._places, self._originals, self._copies):
            if original is not None and copy is not None:
                original.data = copy
            setattr(layer, name, original)
