"""Brings the ranks to one view of a step: its losses, whether all is finite, and whether any rank asks to save or stop.

Each rank sends a small report, and all draw the same `StepResult` from the reports. So they all commit the step or all
roll it back, with no further discussion.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from trainkit import device as devices
from trainkit.comm.calls import Call
from trainkit.comm.handshake import all_gather_values
from trainkit.comm.notices import warn_once
from trainkit.errors import abbreviate, rank_table
from trainkit.metrics import accumulator
from trainkit.metrics.accumulator import Accumulator, Sums
from trainkit.metrics.timing import Clock, SentTiming
from trainkit.optim.optimizer import Phase
from trainkit.optim.phases import Phases, Rates
from trainkit.parallel import finite
from trainkit.parallel.chunks import is_first_holder
from trainkit.train.loss import LossCounts
from trainkit.train.replica import Replica

HUGE = 1e15  # a gradient's norm from which its square, as optimisers keep it, may overflow
_REPORTS = Call("the end of the step")

SentReport = tuple[Any, ...]  # a `_Report` as a plain tuple, which pickles several times as fast


class Requests(NamedTuple):
    """What one rank may ask of all, at the end of a step."""

    stop: bool = False
    save: bool = False


@dataclass
class StepResult:
    """The same on every rank."""

    losses: dict[str, float] = field(default_factory=dict)
    logged: dict[str, float] = field(default_factory=dict)
    rates: list[Rates] = field(default_factory=list)  # by rank
    requests: Requests = field(default_factory=Requests)
    not_finite: str = ""  # in words. Then the attempt mustn't be committed
    remedy: str = ""
    has_huge_gradient: bool = False
    grad_norm: float = 0.0  # of the phase, before clipping. It is right on rank 0
    norms: dict[str, float] = field(default_factory=dict)  # of the step, and of each of its phases
    skipped_updates: int = 0  # by fp16's loss scaler, whose scale was too high
    samples: int = 0
    timings: list[SentTiming] = field(default_factory=list)  # by rank
    out_of_memory: dict[int, list[int]] = field(default_factory=dict)  # such ranks' samples. Nothing else is set then


@dataclass
class StepState:
    """What this rank's forward passes have given so far, in one phase."""

    counts: LossCounts
    logged: Accumulator  # in the whole step
    is_last_phase: bool
    losses: Accumulator = field(default_factory=Accumulator)
    timing: SentTiming | None = None
    early_reports: list[SentReport | None] = field(default_factory=list)  # by rank

    def tensors(self) -> list[Tensor]:
        return [*self.losses.tensors(), *self.logged.tensors()]


class _Report(NamedTuple):
    losses: list[Sums]
    logged: list[Sums]
    bad_loss: str
    rates: Rates
    stop: bool
    save: bool
    timing: SentTiming | None  # in the step's last phase
    # These are known after the backward pass.
    used: int | None = None  # see `UsedParameters`
    bad_gradient: str = ""
    has_overflowed: bool = False  # under fp16, where that is the loss scaler's business
    has_huge_gradient: bool = False
    squares: float = 0.0  # of the gradient's values that this rank counts


class StepReducer:
    def __init__(self, replica: Replica, phases: Phases, requests: Callable[[], Requests]) -> None:
        self.model = replica.model
        self.group = replica.group
        self.used = replica.parallel.used
        self.phases = phases
        self.device = replica.device
        self._counts_its_gradient = all(is_first_holder(self.group, each) for each in self.used.parameters[:1])
        self.clock = Clock(replica.device, lambda: replica.group.seconds_waited + replica.parallel.seconds_waited)
        self._own_requests = requests
        self._is_compiled = replica.settings.compile
        self._reports_early = (
            not devices.is_gpu(replica.device)
            and replica.parallel.leaves_equal_gradients
            and replica.settings.accumulate != "auto"  # a rank may yet run out of memory in the backward pass
        )

    def early_report(self, state: StepState) -> SentReport | None:
        """A CPU can tell its losses before the backward pass for free, and send them with their counts.

        If the gradients then show every rank that all parameters were used and are well, no second handshake is needed.
        """
        return tuple(self._report(state, devices.read(state.tensors()))) if self._reports_early else None

    def reduce(self, step: int, state: StepState, phase: Phase) -> StepResult:
        """After the backward pass. Every rank must call it."""
        sent, own_squares = self._final_reports(state, phase)
        by_rank: Any = _Report._make(zip(*sent))  # each field has every rank's value
        losses = state.counts.means(accumulator.added(by_rank.losses))
        if state.counts.uneven:
            warn_once(
                f"The counts of the losses {', '.join(sorted(state.counts.uneven))} aren't in proportion from "
                "microbatch to microbatch, so train.accumulate weighs them only approximately.",
                about="uneven counts",
            )
        used = [bits for bits in by_rank.used if bits is not None]
        if used:
            self.used.drop_gradients_outside(functools.reduce(operator.or_, used))
        return StepResult(
            losses if state.counts.samples else {"loss": math.nan},
            accumulator.means(accumulator.added(by_rank.logged)),
            list(by_rank.rates),
            Requests(stop=any(by_rank.stop), save=any(by_rank.save)),
            *_problem_and_remedy(step, by_rank.bad_loss, by_rank.bad_gradient, self._is_compiled),
            has_huge_gradient=any(by_rank.has_huge_gradient),
            grad_norm=math.sqrt(sum(by_rank.squares) or own_squares),
            skipped_updates=int(any(by_rank.has_overflowed)),
            samples=state.counts.samples,
            timings=list(filter(None, by_rank.timing)),
        )

    def _report(self, state: StepState, numbers: list[float]) -> _Report:
        """`numbers` are the values of `state.tensors()`."""
        bad_loss = ""
        for entry, number in zip(state.losses.entries, numbers):
            if not math.isfinite(number) and not bad_loss:
                bad_loss = f"{entry.key[0]} is {number} on samples {abbreviate(entry.samples, limit=64)}"
        if state.is_last_phase:
            state.timing = state.timing or self.clock.timing()
        remaining = iter(numbers)
        losses, logged = state.losses.sums(remaining), state.logged.sums(remaining)
        return _Report(losses, logged, bad_loss, self.phases.rates(), *self._own_requests(), state.timing)

    def _final_reports(self, state: StepState, phase: Phase) -> tuple[list[SentReport], float]:
        """With this rank's `squares`. Reading the losses and the gradients' norms is the step's one wait for a GPU."""
        has_all_reports = len(state.early_reports) == self.group.size and None not in state.early_reports
        values = state.tensors()
        counts = list(state.counts.unread.values())
        scale = [phase.scaler.scale(torch.ones((), device=self.device))] if phase.scaler.is_enabled() else []
        read = devices.read([*counts, *values, *finite.norms(self.used.gradients()), *scale])
        factor = read.pop() if scale else 1.0
        first_value, first_norm = len(counts), len(counts) + len(values)
        state.counts.enter_unread(read[:first_value])
        numbers, norms = read[first_value:first_norm], read[first_norm:]
        squares = self._squares(phase, norms) / factor**2
        all_is_well = len(norms) == len(self.used.parameters) and 0 not in norms and sum(norms) < HUGE
        if all_is_well and has_all_reports:
            return cast(list[SentReport], state.early_reports), squares

        own = self._report(state, numbers)._replace(used=self.used.with_gradient, squares=squares)
        if not all(norm < HUGE for norm in norms):
            bad_gradient = self._bad_gradient(phase)
            if bad_gradient and phase.expects_overflows():
                own = own._replace(has_overflowed=True, has_huge_gradient=True)
            else:
                own = own._replace(bad_gradient=bad_gradient, has_huge_gradient=True)
        return all_gather_values(self.group, _REPORTS, tuple(own)), squares

    def _squares(self, phase: Phase, norms: list[float]) -> float:
        """Of the ranks that hold the same part of the gradient, only the first counts it."""
        if not self._counts_its_gradient:
            return 0.0
        if phase.parameters is not self.used.parameters:
            updated = set(phase.parameters)
            with_gradient = [parameter for parameter in self.used.parameters if parameter.grad is not None]
            norms = [norm for parameter, norm in zip(with_gradient, norms) if parameter in updated]
        length = math.hypot(*norms)
        return length * length

    def _bad_gradient(self, phase: Phase) -> str:
        updated = set(phase.parameters)
        for name, parameter in self.model.named_parameters():
            kind = "" if parameter.grad is None else finite.kind_of_fault(parameter.grad)
            if kind and parameter in updated:
                return f"the gradient of {name} holds {kind}"
        return ""


def _problem_and_remedy(
    step: int, bad_losses: Sequence[str], bad_gradients: Sequence[str], is_compiled: bool
) -> tuple[str, str]:
    if any(bad_losses):
        table = rank_table({rank: words for rank, words in enumerate(bad_losses) if words})
        remedy = "Look at these samples, or start a new run with a lower optimizer.lr or with train.clip_norm."
        return f"the loss isn't finite at step {step}.\n{table}", remedy
    for words in bad_gradients:
        if words:
            remedy = "The loss was finite: look for a square root, norm, power or logarithm at 0."
            if is_compiled:
                remedy += " Under train.compile, that includes values which the loss computes and doesn't use."
            return f"{words} at step {step}.", remedy
    return "", ""
