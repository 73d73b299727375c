"""Brings the ranks to one view of a step: its losses, whether all is finite, and whether any rank asks to save or stop.

After the backward pass each rank sends one small report, and all draw the same conclusions from the reports. So they
all update or all roll back, with no further discussion.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from trainkit import device as devices
from trainkit.comm.calls import Call
from trainkit.comm.handshake import all_gather_values
from trainkit.errors import abbreviate, rank_table
from trainkit.metrics import accumulator
from trainkit.metrics.accumulator import Accumulator, Sums
from trainkit.metrics.timing import Clock, SentTiming
from trainkit.optim.optimizer import Phase
from trainkit.optim.phases import PhaseName, Phases, Rates
from trainkit.parallel import finite
from trainkit.parallel.chunks import is_first_holder
from trainkit.train.replica import Replica
from trainkit.train.step.loss import LossCounts, joined_losses

HUGE = 1e15  # a gradient's norm from which its square, as optimisers keep it, may overflow
_REPORTS = Call("the end of the step")


class Requests(NamedTuple):
    """What one rank may ask of all, at the end of a step."""

    stop: bool = False
    save: bool = False


@dataclass
class StepResult:
    """What an attempt at a step has given. Apart from `logs`, it is the same on every rank."""

    logs: Accumulator = field(default_factory=Accumulator)  # what this rank's passes have given to `Recipe.log`
    logged: dict[str, float] = field(default_factory=dict)  # their means over all ranks
    losses_by_phase: dict[PhaseName, dict[str, float]] = field(default_factory=dict)
    norms_by_phase: dict[PhaseName, float] = field(default_factory=dict)  # of the gradient, before clipping
    rates: list[Rates] = field(default_factory=list)  # by rank
    requests: Requests = field(default_factory=Requests)
    not_finite: str = ""  # in words. Then there is no update
    remedy: str = ""
    has_huge_gradient: bool = False
    skipped_updates: int = 0  # by fp16's loss scaler, whose scale was too high
    samples: int = 0
    timings: list[SentTiming] = field(default_factory=list)  # by rank

    @property
    def losses(self) -> dict[str, float]:
        return joined_losses(self.losses_by_phase)

    @property
    def norms(self) -> dict[str, float]:
        named = {f"{name}/grad_norm": norm for name, norm in self.norms_by_phase.items() if name is not None}
        return {"grad_norm": math.hypot(*self.norms_by_phase.values()), **named}


class _Report(NamedTuple):
    losses: list[Sums]
    logged: list[Sums]
    bad_loss: str
    bad_gradient: str
    is_huge: bool
    squares: float  # of the gradient's values that this rank counts
    used: int  # see `UsedParameters`
    rates: Rates
    timing: SentTiming | None  # in the step's last phase
    stop: bool
    save: bool


class StepReducer:
    def __init__(self, replica: Replica, phases: Phases, requests: Callable[[], Requests]) -> None:
        self.replica = replica
        self.group = replica.group
        self.used = replica.parallel.used
        self.phases = phases
        self._counts_its_gradient = all(is_first_holder(self.group, each) for each in self.used.parameters[:1])
        self.clock = Clock(replica.device, lambda: replica.group.seconds_waited + replica.parallel.seconds_waited)
        self._own_requests = requests

    def agree(
        self, step: int, phase: Phase, name: PhaseName, counts: LossCounts, losses: Accumulator, result: StepResult
    ) -> float:
        """Enter all ranks' reports of a phase in `result`, and return its gradient's norm. Every rank must call it."""
        self.replica.refuse_a_counted_filler(_REPORTS)
        own = tuple(self._report(phase, counts, losses, result.logs))  # a plain tuple pickles several times as fast
        by_rank: Any = _Report._make(zip(*all_gather_values(self.group, _REPORTS, own)))  # each field has all ranks'
        self.used.drop_gradients_outside(functools.reduce(operator.or_, by_rank.used))

        has_overflowed = any(by_rank.bad_gradient) and phase.expects_overflows()  # that is the loss scaler's business
        bad_gradients = () if has_overflowed else by_rank.bad_gradient
        result.not_finite, result.remedy = self._problem_and_remedy(step, by_rank.bad_loss, bad_gradients)
        result.skipped_updates += has_overflowed
        result.has_huge_gradient |= any(by_rank.is_huge)
        means = counts.means(accumulator.added(by_rank.losses))
        result.losses_by_phase[name] = means if counts.samples else {"loss": math.nan}
        result.norms_by_phase[name] = math.sqrt(sum(by_rank.squares))
        result.logged = accumulator.means(accumulator.added(by_rank.logged))
        result.rates, result.requests = list(by_rank.rates), Requests(any(by_rank.stop), any(by_rank.save))
        result.samples, result.timings = counts.samples, list(filter(None, by_rank.timing))
        return result.norms_by_phase[name]

    def _report(self, phase: Phase, counts: LossCounts, losses: Accumulator, logs: Accumulator) -> _Report:
        """Read this rank's counts, losses and gradients' norms, which is the step's one wait for a GPU."""
        values, unread = [*losses.tensors(), *logs.tensors()], list(counts.unread.values())
        scale = [phase.scaler.scale(torch.ones((), device=self.replica.device))] if phase.scaler.is_enabled() else []
        read = devices.read([*unread, *values, *finite.norms(self.used.gradients()), *scale])
        loss_scale = read.pop() if scale else 1.0
        first_value, first_norm = len(unread), len(unread) + len(values)
        counts.enter_unread(read[:first_value])
        numbers, norms = read[first_value:first_norm], read[first_norm:]

        bad_loss = ""
        for entry, number in zip(losses.entries, numbers):
            if not math.isfinite(number) and not bad_loss:
                bad_loss = f"{entry.key[0]} is {number} on samples {abbreviate(entry.samples, limit=64)}"
        is_huge = not all(norm < HUGE for norm in norms)
        remaining = iter(numbers)
        return _Report(
            losses.sums(remaining),
            logs.sums(remaining),
            bad_loss,
            self._bad_gradient(phase) if is_huge else "",
            is_huge,
            self._squares(phase, norms) / loss_scale**2,
            self.used.with_gradient,
            self.phases.rates(),
            self.clock.timing() if phase is self.phases.last else None,
            *self._own_requests(),
        )

    def _squares(self, phase: Phase, norms: list[float]) -> float:
        """Sum the squares of the gradient. Of the ranks that hold the same part of it, only the first counts it."""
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
        for name, parameter in self.replica.model.named_parameters():
            kind = "" if parameter.grad is None else finite.kind_of_fault(parameter.grad)
            if kind and parameter in updated:
                return f"the gradient of {name} holds {kind}"
        return ""

    def _problem_and_remedy(
        self, step: int, bad_losses: Sequence[str], bad_gradients: Sequence[str]
    ) -> tuple[str, str]:
        if any(bad_losses):
            table = rank_table({rank: words for rank, words in enumerate(bad_losses) if words})
            remedy = "Look at these samples, or start a new run with a lower optimizer.lr or with train.clip_norm."
            return f"the loss isn't finite at step {step}.\n{table}", remedy
        for words in bad_gradients:
            if words:
                remedy = "The loss was finite: look for a square root, norm, power or logarithm at 0."
                if self.replica.settings.compile:
                    remedy += " Under train.compile, that includes values which the loss computes and doesn't use."
                return f"{words} at step {step}.", remedy
        return "", ""
