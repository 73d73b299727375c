"""The outcome of an attempt: each rank reports, and all draw the same conclusion."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from trainkit import device as devices
from trainkit.comm.calls import Call
from trainkit.comm.exchange import exchange_values
from trainkit.comm.notices import warn_once
from trainkit.errors import abbreviate, rank_table
from trainkit.train import finite, logged
from trainkit.train.logged import Logged, Sums
from trainkit.train.losses import Losses, Numbers
from trainkit.train.optim import Optimiser
from trainkit.train.phases import Phases, Rates
from trainkit.train.replica import Replica
from trainkit.train.timing import Clock, SentLap

HUGE = 1e15  # a gradient's norm from which its square, as optimisers keep it, may overflow
_REPORTS = Call("the end of the step")

SentReport = tuple[Any, ...]  # a `_Report` as a plain tuple, which pickles several times as fast


class Requests(NamedTuple):
    """What one rank may ask of all, at the end of a step."""

    stop: bool = False
    save: bool = False


@dataclass
class Outcome:
    """The same on every rank."""

    losses: dict[str, float] = field(default_factory=dict)
    logged: dict[str, float] = field(default_factory=dict)
    rates: list[Rates] = field(default_factory=list)  # by rank
    requests: Requests = field(default_factory=Requests)
    not_finite: str = ""  # in words. Then the attempt mustn't be committed
    remedy: str = ""
    has_huge_gradient: bool = False
    samples: int = 0
    laps: list[SentLap] = field(default_factory=list)  # by rank
    out_of_memory: dict[int, list[int]] = field(default_factory=dict)  # such ranks' samples. Nothing else is set then


class Pass(NamedTuple):
    """This rank's forward pass over one minibatch."""

    samples: list[int]
    values: dict[str, Tensor]


@dataclass
class Tally:
    """What this rank's forward passes have given, in one phase."""

    losses: Losses
    logged: Logged  # in the whole step
    is_last_phase: bool
    passes: list[Pass] = field(default_factory=list)
    lap: SentLap | None = None
    early_reports: list[SentReport | None] = field(default_factory=list)  # by rank

    def tensors(self) -> list[Tensor]:
        return [*(value for each in self.passes for value in each.values.values()), *self.logged.tensors()]


class _Report(NamedTuple):
    numbers: list[Numbers]  # by minibatch
    logged: Sums
    bad_loss: str
    rates: Rates
    stop: bool
    save: bool
    lap: SentLap | None  # in the step's last phase
    # These are known after the backward pass.
    used: int | None = None  # see `Usage`
    bad_gradient: str = ""
    has_huge_gradient: bool = False


class Judge:
    def __init__(self, replica: Replica, phases: Phases, requests: Callable[[], Requests]) -> None:
        self.model = replica.model
        self.group = replica.group
        self.usage = replica.parallel.usage
        self.phases = phases
        self.clock = Clock(replica)
        self._own_requests = requests
        self._reports_early = (
            not devices.is_gpu(replica.device)
            and replica.parallel.leaves_equal_gradients
            and replica.settings.accumulate != "auto"  # a rank may yet run out of memory in the backward pass
        )

    def early_report(self, tally: Tally) -> SentReport | None:
        """A CPU can tell its losses before the backward pass for free.

        If the gradients then show every rank that all parameters were used and are well, no second exchange is needed.
        """
        return tuple(self._report(tally, devices.read(tally.tensors()))) if self._reports_early else None

    def outcome(self, step: int, tally: Tally, optimiser: Optimiser) -> Outcome:
        """After the backward pass. Every rank must call it."""
        losses = tally.losses
        reports = [_Report(*report) for report in self._final_reports(tally, optimiser)]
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
            losses.means() if tally.passes else {"loss": math.nan},
            logged.means([report.logged for report in reports]),
            [report.rates for report in reports],
            Requests(stop=any(report.stop for report in reports), save=any(report.save for report in reports)),
            *_problem_and_remedy(step, reports),
            has_huge_gradient=any(report.has_huge_gradient for report in reports),
            samples=losses.samples,
            laps=[report.lap for report in reports if report.lap],
        )

    def _report(self, tally: Tally, values: list[float]) -> _Report:
        passes = tally.passes
        remaining = iter(values)
        numbers = [{key: next(remaining) for key in each.values} for each in passes]
        bad_loss = ""
        for each, own in zip(passes, numbers):
            for key, number in own.items():
                if not math.isfinite(number) and not bad_loss:
                    bad_loss = f"{key} is {number} on samples {abbreviate(each.samples, limit=64)}"
        if tally.is_last_phase:
            tally.lap = tally.lap or self.clock.lap()
        sums = tally.logged.sums(remaining)
        return _Report(numbers, sums, bad_loss, self.phases.rates(), *self._own_requests(), tally.lap)

    def _final_reports(self, tally: Tally, optimiser: Optimiser) -> list[SentReport]:
        """Reading the losses and the gradients' norms is the step's one wait for a GPU."""
        values = tally.tensors()
        counts = list(tally.losses.unread.values())
        read = devices.read([*counts, *values, *finite.norms(self.usage.gradients())])
        tally.losses.enter_unread(read[: len(counts)])
        numbers, norms = read[len(counts) :][: len(values)], read[len(counts) + len(values) :]
        all_is_well = len(norms) == len(self.usage.parameters) and all(0 < norm < HUGE for norm in norms)
        given = [report for report in tally.early_reports if report is not None]
        if all_is_well and len(given) == self.group.size:
            return given

        own = self._report(tally, numbers)._replace(used=self.usage.used)
        if not all(norm < HUGE for norm in norms):
            own = own._replace(bad_gradient=self._bad_gradient(optimiser), has_huge_gradient=True)
        return exchange_values(self.group, _REPORTS, tuple(own))

    def _bad_gradient(self, optimiser: Optimiser) -> str:
        if optimiser.expects_overflows():
            return ""
        updated = set(optimiser.parameters)
        for name, parameter in self.model.named_parameters():
            kind = "" if parameter.grad is None else finite.kind_of_fault(parameter.grad)
            if kind and parameter in updated:
                return f"the gradient of {name} holds {kind}"
        return ""


def _problem_and_remedy(step: int, reports: list[_Report]) -> tuple[str, str]:
    bad_losses = {rank: report.bad_loss for rank, report in enumerate(reports) if report.bad_loss}
    if bad_losses:
        remedy = "Look at these samples, or start a new run with a lower optimizer.lr or with train.clip_norm."
        return f"the loss isn't finite at step {step}.\n{rank_table(bad_losses)}", remedy
    for report in reports:
        if report.bad_gradient:
            remedy = "The loss was finite: look for a square root, norm, power or logarithm at 0."
            return f"{report.bad_gradient} at step {step}.", remedy
    return "", ""
