"""A run's last scores, and its best weights."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from trainkit.errors import InputError, suggest
from trainkit.train.replica import Replica
from trainkit.tree import Tree

_LOWER_IS_BETTER = ("loss", "err", "mse", "mae", "perplexity")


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

    def enter(self, scores: dict[str, float], step: int) -> None:
        """Every rank must call it."""
        self.last = scores
        self.step = step
        monitor = _monitor(self.replica.settings.monitor, scores)
        if self.best and (monitor is None or monitor.name != self.best.name):  # train.monitor has changed
            self.best = None
        if monitor is None:
            return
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
    if setting is None:
        if not scores:
            return None
        first = next(iter(scores))
        return Monitor(first, -1 if any(word in first.lower() for word in _LOWER_IS_BETTER) else 1)
    name = "val/" + setting.lstrip("-").removeprefix("val/")
    if name not in scores:
        raise InputError(f"train.monitor names {name}, which isn't a score. {suggest(name, scores)}")
    return Monitor(name, -1 if setting.startswith("-") else 1)
