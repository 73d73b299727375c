"""A run's last scores, and its best weights."""

import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from trainkit.errors import InputError, printable, suggest
from trainkit.train.direction import is_lower_better
from trainkit.train.replica import Replica
from trainkit.tree import Tree

log = logging.getLogger("trainkit")
NEVER = -1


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
    def __init__(self, replica: Replica, set_names: Iterable[str | None]) -> None:
        self.replica = replica
        self.last: dict[str, float] = {}
        self.step = NEVER  # of the last evaluation
        self.best: Best | None = None
        self.stale = 0  # evaluations since the best
        self.monitor: Monitor | None = None
        self._stems = [f"val/{name}/" for name in set_names if name is not None]

    @property
    def is_out_of_patience(self) -> bool:
        patience = self.replica.settings.patience
        return patience is not None and self.stale >= patience

    def enter(self, scores: dict[str, float], step: int) -> None:
        """Every rank must call it, while the model has the weights that were evaluated."""
        self.last = scores
        self.step = step
        announced, self.monitor = self.monitor, self._monitor(scores)
        monitor = self.monitor
        if monitor is None:
            return
        if self.best and monitor.name != self.best.name:  # train.monitor has changed
            self.best = None
        if monitor != announced:
            word, other = ("highest", "-") if monitor.sign > 0 else ("lowest", "+")
            turned = other + monitor.name.removeprefix("val/")
            line = f"best.pt is the model with the {word} {monitor.name}; train.monitor={turned} turns that round."
            log.info(printable(line))
        to_beat = monitor.sign * self.best.score if self.best else -math.inf
        self.stale += 1
        if monitor.sign * scores[monitor.name] > to_beat:
            self.best = Best(monitor.name, scores[monitor.name], step, self.replica.state_dict())
            self.stale = 0

    def _monitor(self, scores: dict[str, float]) -> Monitor | None:
        if not scores:
            return None
        setting = self.replica.settings.monitor or next(iter(scores))
        name = "val/" + setting.lstrip("+-").removeprefix("val/")
        if name not in scores:
            raise InputError(f"train.monitor names {name}, which isn't a score. {suggest(name, scores)}")
        if setting.startswith("+"):
            return Monitor(name, 1)
        stem = next((stem for stem in self._stems if name.startswith(stem)), "")  # a data set's name says nothing
        return Monitor(name, -1 if setting.startswith("-") or is_lower_better(name.removeprefix(stem)) else 1)

    def state_dict(self) -> dict[str, Any]:
        best = self.best._asdict() if self.best else None
        return {"scores": self.last, "evaluated": self.step, "best": best, "stale": self.stale}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.last = saved["scores"]
        self.step = saved["evaluated"]
        self.best = Best(**saved["best"]) if saved["best"] else None
        self.stale = saved.get("stale", 0)
