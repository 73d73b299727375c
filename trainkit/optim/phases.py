"""`Phases`: the updates that make up one step, in order, with their learning rates and their saved state.

`Recipe.parameters` may return a dict such as {"critic": ..., "generator": ...}, and each name is then a phase.
Otherwise there is a single phase, whose name is None.
"""

from collections.abc import Callable, Mapping
from typing import Any

from trainkit.optim.optimizer import Phase, groups_of

PhaseName = str | None  # None: the only one
Rates = list[float]  # of all parameter groups


class Phases:
    def __init__(self, by_name: dict[PhaseName, Phase]) -> None:
        self.by_name = by_name
        *_, self.last = by_name.values()
        self.optimizers = [optimizer for phase in by_name.values() for optimizer in phase.optimizers]
        self.schedulers = [scheduler for phase in by_name.values() for scheduler in phase.schedulers]
        self.rate_names = self._name_the_rates()
        self._steps = 0  # that the schedules have taken

    def rates(self) -> Rates:
        return [float(group["lr"]) for group in groups_of(self.optimizers) if group.get("lr") is not None]

    def _name_the_rates(self) -> list[str]:
        """Name each learning rate, such as lr/1, lr/backbone or lr/critic. A single rate is just lr."""
        names = []
        for name, phase in self.by_name.items():
            groups = [group for group in phase.groups if group.get("lr") is not None]
            stem = "lr" if name is None else f"lr/{name}"
            labels = [str(group.get("name", number)) for number, group in enumerate(groups)]
            if len(set(labels)) < len(labels):
                labels = [str(number) for number in range(len(groups))]
            names += [stem] if len(groups) == 1 else [f"{stem}/{label}" for label in labels]
        return names

    def advance_schedules(self) -> None:
        self._steps += 1
        for scheduler in self.schedulers:
            scheduler.after_step(self._steps)

    def begin_epoch(self, epoch: int) -> None:
        for scheduler in self.schedulers:
            scheduler.begin_epoch(epoch)

    def after_evaluation(self, score: float, sign: int) -> None:
        for scheduler in self.schedulers:
            scheduler.after_evaluation(score, sign)

    def state_dict(self, is_storable: Callable[[object], bool]) -> dict[str, Any]:
        states = {name: phase.state_dict(is_storable) for name, phase in self.by_name.items()}
        return states.get(None) or {"phases": states}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        while self._steps < saved["step"]:
            self.advance_schedules()
        self.begin_epoch(saved["data"]["epoch"])
        for name, phase in self.by_name.items():
            phase.load_state_dict(saved if name is None else saved["phases"][name])
