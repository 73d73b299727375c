"""Gives three kinds of learning-rate scheduler one interface.

torch's schedulers move once a step, timm's are told a count, and ReduceLROnPlateau follows a score. Only the last has
state to save. The others are replayed on a resume, so that a run can be made longer.
"""

import inspect
import logging
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainkit.errors import InputError

log = logging.getLogger("trainkit")
_NO_LENGTHS = ("gamma", "max_lr", "base_lr", "milestones", "lr_lambda", "schedulers")  # of torch's schedulers
SchedulerFactory = Callable[..., Any]


class SchedulerAdapter:
    """A scheduler of torch's. The other kinds override what they do differently."""

    needs_scores = False

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler

    def after_step(self, step: int) -> None:
        if step > 1:
            self.scheduler.step()
            return
        with warnings.catch_warnings():  # torch objects where the first update was skipped or is being replayed
            warnings.filterwarnings("ignore", ".*lr_scheduler.step")
            self.scheduler.step()

    def begin_epoch(self, epoch: int) -> None:
        pass

    def after_evaluation(self, score: float, sign: int) -> None:
        """Take an evaluation's score. `sign` is 1 where higher is better, and else -1."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        pass


class _Counted(SchedulerAdapter):
    """A scheduler of timm's, which is told the number of updates or of epochs, and heeds one of them."""

    def __init__(self, scheduler: Any, took_the_length: bool) -> None:
        super().__init__(scheduler)
        self._epochs_are_steps = took_the_length
        if getattr(scheduler, "t_in_epochs", False) and not took_the_length:
            log.info(f"{type(scheduler).__name__} counts epochs. With t_in_epochs=False it would count steps.")

    def after_step(self, step: int) -> None:
        self.scheduler.step_update(step)
        if self._epochs_are_steps:
            self.scheduler.step(step)

    def begin_epoch(self, epoch: int) -> None:
        if epoch and not self._epochs_are_steps:
            self.scheduler.step(epoch)


class _Plateau(SchedulerAdapter):
    needs_scores = True

    def after_step(self, step: int) -> None:
        pass

    def after_evaluation(self, score: float, sign: int) -> None:
        mode = "max" if sign > 0 else "min"
        if self.scheduler.mode != mode:
            self.scheduler.load_state_dict({"mode": mode, "best": -sign * math.inf})
        self.scheduler.step(score)

    def state_dict(self) -> dict[str, Any]:
        rates = [group["lr"] for group in self.scheduler.optimizer.param_groups]
        return {"scheduler": self.scheduler.state_dict(), "rates": rates}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.scheduler.load_state_dict(saved["scheduler"])
        for group, rate in zip(self.scheduler.optimizer.param_groups, saved["rates"]):
            group["lr"] = rate


def build_scheduler(factory: SchedulerFactory, optimizer: Optimizer, steps: int | None) -> SchedulerAdapter:
    if not isinstance(optimizer, Optimizer):  # torch's schedulers refuse a wrapper, such as ScheduleFreeWrapper
        optimizer = getattr(optimizer, "base", optimizer)
    name = _length_argument(factory)
    scheduler = factory(optimizer, **{name: steps}) if name else factory(optimizer)
    if not callable(getattr(scheduler, "step", None)):
        raise InputError(f"the scheduler factory must return one scheduler, not {type(scheduler).__name__}.")
    if isinstance(scheduler, ReduceLROnPlateau):
        return _Plateau(scheduler)
    if not hasattr(scheduler, "step_update"):
        return SchedulerAdapter(scheduler)
    if any(isinstance(part, ReduceLROnPlateau) for part in vars(scheduler).values()):
        raise InputError(
            f"{type(scheduler).__name__} can't be resumed exactly. Use torch's ReduceLROnPlateau, or scheduler=plateau."
        )
    return _Counted(scheduler, took_the_length=name is not None)


def _length_argument(factory: SchedulerFactory) -> str | None:
    """Name the argument that takes the run's length: the second of those without a default, or else `total_steps`."""
    parameters = inspect.signature(factory).parameters
    named = [p for p in parameters.values() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    required = [parameter.name for parameter in named if parameter.default is parameter.empty]
    if len(required) > 1 and required[1] in _NO_LENGTHS:
        raise InputError(f"scheduler.{required[1]} has no default. Set it: scheduler.{required[1]}=...")
    if len(required) > 1:
        return required[1]
    if "total_steps" in parameters and parameters["total_steps"].default is None:
        return "total_steps"
    return None
