"""A run's last scores, and its best weights."""

import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from trainkit.errors import InputError, suggest
from trainkit.train.direction import is_lower_better
from trainkit.train.replica import Replica
from trainkit.tree import Tree

log = logging.getLogger("trainkit")


class Monitor(NamedTuple):
    """The score that picks best.pt."""

    name: str
    sign: int  # 1 where higher is better, and else -1


class Best(NamedTuple):
    name: str
    score: float
    step: int
    model: Tree  # the weights, on rank 0


class Scores:
    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.last: dict[str, float] = {}
        self.step = -1  # of the last evaluation
        self.best: Best | None = None
        self._announced: Monitor | None = None

    def enter(self, scores: dict[str, float], step: int) -> None:
        """Every rank must call it."""
        self.last = scores
        self.step = step
        monitor = _monitor(self.replica.settings.monitor, scores)
        if monitor is None:
            return
        if self.best and monitor.name != self.best.name:  # train.monitor has changed
            self.best = None
        if monitor != self._announced:
            self._announced = monitor
            word, other = ("highest", "-") if monitor.sign > 0 else ("lowest", "+")
            turned = other + monitor.name.removeprefix("val/")
            log.info(f"best.pt is the model with the {word} {monitor.name}; train.monitor={turned} turns that round.")
        to_beat = monitor.sign * self.best.score if self.best else -math.inf
        if monitor.sign * scores[monitor.name] > to_beat:
            self.best = Best(monitor.name, scores[monitor.name], step, self.replica.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return {"scores": self.last, "evaluated": self.step, "best": self.best._asdict() if self.best else None}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.last = saved["scores"]
        self.step = saved["evaluated"]
        self.best = Best(**saved["best"]) if saved["best"] else None


def _monitor(setting: str | None, scores: dict[str, float]) -> Monitor | None:
    if not scores:
        return None
    if setting is None:
        setting = next(iter(scores))
    name = "val/" + setting.lstrip("+-").removeprefix("val/")
    if name not in scores:
        raise InputError(f"train.monitor names {name}, which isn't a score. {suggest(name, scores)}")
    if setting.startswith("+"):
        return Monitor(name, 1)
    return Monitor(name, -1 if setting.startswith("-") or is_lower_better(name) else 1)
