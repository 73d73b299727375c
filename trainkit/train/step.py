"""One step over all ranks: an attempt, which they then commit or roll back together.

An attempt runs the forward and backward passes. It changes only gradients and buffers; the weights, the optimiser, the
scaler and the data's position move when it is committed.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainkit import device as devices
from trainkit.comm import compat
from trainkit.comm.calls import Call
from trainkit.comm.exchange import exchange_values
from trainkit.comm.notices import warn_once
from trainkit.comm.scope import scope
from trainkit.data import seeds
from trainkit.data.fetch import Minibatch
from trainkit.errors import abbreviate, rank_table
from trainkit.train import finite
from trainkit.train.buffers import Buffers
from trainkit.train.losses import Losses, Numbers, Term, terms_of
from trainkit.train.optim import Optimiser, Rates
from trainkit.train.replica import Replica

HUGE = 1e15  # a gradient's norm from which its square, as optimisers keep it, may overflow
_VERDICT = Call("the end of the step")


class Requests(NamedTuple):
    """What one rank may ask of all, at the end of a step."""

    stop: bool = False
    save: bool = False


class Outcome(NamedTuple):
    """The verdict on an attempt, the same on every rank."""

    losses: dict[str, float]
    rates: list[Rates]  # by rank
    requests: Requests
    problem: str  # why it mustn't be committed, or nothing
    has_huge_gradient: bool


class _Report(NamedTuple):
    """One rank's word on an attempt. It travels as a plain tuple, which pickles several times as fast."""

    numbers: list[Numbers]  # by minibatch
    bad_loss: str
    rates: Rates
    stop: bool
    save: bool
    # These are known after the backward pass.
    used: int | None = None  # see `Usage`
    bad_gradient: str = ""
    has_huge_gradient: bool = False


class _Pass(NamedTuple):
    """This rank's forward pass over one minibatch."""

    samples: list[int]
    values: dict[str, Tensor]


class Step:
    def __init__(self, replica: Replica, optimiser: Optimiser, requests: Callable[[], Requests] = Requests) -> None:
        self.replica = replica
        self.optimiser = optimiser
        self.group = replica.group
        self.parallel = replica.parallel
        self.usage = replica.parallel.usage
        self._own_requests = requests
        self._buffers = Buffers(replica.model)
        # A CPU can tell its losses before the backward pass for free. If all ranks then hold the same gradients, and
        # these show that every parameter was used and is well, the step needs no second exchange.
        self._reports_early = not devices.is_gpu(replica.device) and replica.parallel.leaves_equal_gradients

    def attempt(self, number: int, minibatches: list[Minibatch]) -> Outcome:
        """Leave the whole batch's gradient in `.grad`. `number` counts from 1. Every rank must call it."""
        scope.step = number
        self.seed(number)
        self.usage.begin_step()
        self._buffers.remember()
        losses = Losses(self.group)
        passes: list[_Pass] = []
        for minibatch in minibatches:
            early_reports = self._run(minibatch, losses, passes, is_last=minibatch is minibatches[-1])
        return self._verdict(number, losses, self._final_reports(passes, early_reports))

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
        seeds.seed_cpu(common, torch_seed=own)
        devices.seed(self.replica.device, own)

    # ---- One minibatch ----

    def _run(self, minibatch: Minibatch, losses: Losses, passes: list[_Pass], is_last: bool) -> list[Any]:
        """Add its gradient, and return the ranks' early reports.

        The scope lasts through the backward pass, which may recompute the forward one.
        """
        with self.parallel.minibatch(is_last), scope.minibatch(minibatch.is_filler):
            terms, tokens = self._forward(minibatch)
            passes.append(_Pass(minibatch.index, {key: term.value.detach() for key, term in terms.items()}))
            early = tuple(self._report(passes)) if is_last and self._reports_early else None
            early_reports = losses.count(terms, len(minibatch.index), early)
            if losses.correction != 1:
                compat.multiply_all(self.usage.gradients(), losses.correction)

            roots = list(tokens)
            gradients = [token.detach() for token in tokens]
            for key, term in terms.items():
                if term.value.requires_grad:
                    value = term.value.to(torch.promote_types(term.value.dtype, torch.float32))
                    weight = losses.weight(key, term, len(minibatch.index)) * self.group.size  # the wrapper averages
                    roots.append(value)
                    gradients.append(self.optimiser.scaled(weight, like=value))
            self.parallel.backward(roots, gradients, is_last)
        return early_reports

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
        for term, value in zip(terms.values(), values):
            term.value = value
        return terms, tokens

    # ---- The verdict ----

    def _report(self, passes: list[_Pass], values: list[float] | None = None) -> _Report:
        remaining = iter(devices.read(_values(passes)) if values is None else values)
        numbers = [{key: next(remaining) for key in each.values} for each in passes]
        bad_loss = ""
        for each, own in zip(passes, numbers):
            for key, number in own.items():
                if not math.isfinite(number) and not bad_loss:
                    bad_loss = f"{key} is {number} on samples {abbreviate(each.samples, limit=64)}"
        return _Report(numbers, bad_loss, self.optimiser.rates(), *self._own_requests())

    def _final_reports(self, passes: list[_Pass], early_reports: list[Any]) -> list[_Report]:
        """Reading the losses and the gradients' norms is the step's one wait for a GPU."""
        values = _values(passes)
        read = devices.read([*values, *finite.norms(self.usage.gradients())])
        numbers, norms = read[: len(values)], read[len(values) :]
        all_are_there = len(norms) == len(self.usage.parameters) and all(0 < norm < HUGE for norm in norms)
        if all_are_there and None not in early_reports:
            return [_Report(*report) for report in early_reports]

        own = self._report(passes, numbers)._replace(used=self.usage.used)
        if not all(norm < HUGE for norm in norms):
            own = own._replace(bad_gradient=self._bad_gradient(), has_huge_gradient=True)
        reports: list[Any] = exchange_values(self.group, _VERDICT, tuple(own))
        return [_Report(*report) for report in reports]

    def _bad_gradient(self) -> str:
        if self.optimiser.expects_overflows():
            return ""
        for name, parameter in self.replica.model.named_parameters():
            kind = "" if parameter.grad is None else finite.kind_of_fault(parameter.grad)
            if kind:
                return f"the gradient of {name} holds {kind}"
        return ""

    def _verdict(self, number: int, losses: Losses, reports: list[_Report]) -> Outcome:
        for by_rank in zip(*(report.numbers for report in reports)):
            losses.add(list(by_rank))
        if losses.uneven:
            warn_once(
                f"The counts of the losses {', '.join(sorted(losses.uneven))} aren't in proportion from minibatch to "
                "minibatch, so train.accumulate weighs them only approximately.",
                about="uneven counts",
            )
        used = [report.used for report in reports if report.used is not None]
        if used:
            self.usage.drop_gradients_outside(functools.reduce(operator.or_, used))
        return Outcome(
            losses.means(),
            [report.rates for report in reports],
            Requests(stop=any(report.stop for report in reports), save=any(report.save for report in reports)),
            _problem(number, reports),
            has_huge_gradient=any(report.has_huge_gradient for report in reports),
        )


def _values(passes: list[_Pass]) -> list[Tensor]:
    return [value for each in passes for value in each.values.values()]


def _problem(number: int, reports: list[_Report]) -> str:
    bad_losses = {rank: report.bad_loss for rank, report in enumerate(reports) if report.bad_loss}
    if bad_losses:
        return (
            f"the loss isn't finite at step {number}, so all ranks stopped before the update.\n"
            f"{rank_table(bad_losses)}\n"
            "Look at these samples, or start a new run with a lower optimizer.lr or with train.clip_norm."
        )
    for report in reports:
        if report.bad_gradient:
            return (
                f"{report.bad_gradient} at step {number}, so all ranks stopped before the update. The loss was finite: "
                "look for a square root, norm, power or logarithm at 0."
            )
    return ""
