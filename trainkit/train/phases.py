"""A step's updates, in order: one for each name in the dict of `Recipe.parameters`, or else a single one."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from trainkit.errors import InputError
from trainkit.train.fsdp import whole
from trainkit.train.optim import Optimiser, OptimizerFactory
from trainkit.train.pacing import SchedulerFactory
from trainkit.train.recipe import Recipe
from trainkit.train.replica import Replica

PhaseName = str | None  # None: the only one
Rates = list[float]  # of all parameter groups


def parameters_by_phase(replica: Replica) -> dict[PhaseName, Any]:
    given = replica.recipe.parameters(replica.model)
    if not isinstance(given, Mapping):
        return {None: given}
    if "params" in given:  # torch's dict for one group
        return {None: [given]}
    if not given or any(not isinstance(name, str) or isinstance(part, Tensor) for name, part in given.items()):
        raise InputError('a dict from Recipe.parameters names the updates of a step: {"critic": [parameters], ...}.')
    return dict(given)


@contextlib.contextmanager
def in_phase(recipe: Recipe, name: PhaseName) -> Iterator[None]:
    recipe.run_phase = name
    try:
        yield
    finally:
        recipe.run_phase = None


def joined_losses(by_phase: Mapping[PhaseName, dict[str, float]]) -> dict[str, float]:
    """The sum over the phases as "loss", and then each one's losses under its name."""
    if None in by_phase:
        return by_phase[None]
    named = {f"{name}/{key}": value for name, losses in by_phase.items() for key, value in losses.items()}
    return {"loss": sum(losses.get("loss", 0.0) for losses in by_phase.values()), **named} if named else {}


class Phases:
    def __init__(
        self, replica: Replica, optimizer: OptimizerFactory, scheduler: SchedulerFactory, total_steps: int | None
    ) -> None:
        self.group = replica.group
        self.optimisers: dict[PhaseName, Optimiser] = {}
        for name, given in parameters_by_phase(replica).items():
            with in_phase(replica.recipe, name):
                self.optimisers[name] = Optimiser(replica, given, optimizer, scheduler, total_steps, name is not None)
        self.optimizers = [each for optimiser in self.optimisers.values() for each in optimiser.optimizers]
        self.paces = [pace for optimiser in self.optimisers.values() for pace in optimiser.paces]
        self.rate_names = self._name_the_rates()
        self._steps = 0  # that the schedules have taken

    def rates(self) -> Rates:
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        return [float(group["lr"]) for group in groups if group.get("lr") is not None]

    def _name_the_rates(self) -> list[str]:
        """Such as lr/1, lr/backbone or lr/critic. A single rate needs none."""
        names = []
        for phase, optimiser in self.optimisers.items():
            groups = [group for group in optimiser.groups if group.get("lr") is not None]
            stem = "lr" if phase is None else f"lr/{phase}"
            labels = [str(group.get("name", number)) for number, group in enumerate(groups)]
            if len(set(labels)) < len(labels):
                labels = [str(number) for number in range(len(groups))]
            names += [stem] if len(groups) == 1 else [f"{stem}/{label}" for label in labels]
        return names

    def advance_schedules(self) -> None:
        self._steps += 1
        for pace in self.paces:
            pace.after_step(self._steps)

    def begin_epoch(self, epoch: int) -> None:
        for pace in self.paces:
            pace.begin_epoch(epoch)

    def after_evaluation(self, score: float, sign: int) -> None:
        for pace in self.paces:
            pace.after_evaluation(score, sign)

    def state_dict(self) -> dict[str, Any]:
        """Whole, on rank 0's CPU. Every rank must call it."""
        states = {name: optimiser.state_dict() for name, optimiser in self.optimisers.items()}
        return whole(self.group, states.get(None) or {"phases": states})

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        while self._steps < saved["step"]:
            self.advance_schedules()
        self.begin_epoch(saved["data"]["epoch"])
        for name, optimiser in self.optimisers.items():
            optimiser.load_state_dict(saved if name is None else saved["phases"][name])
