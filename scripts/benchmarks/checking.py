"""What a run's checks cost: of its weights and numbers in each step, and of its loss at the start."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import trainkit
from trainkit.parallel import finite
from trainkit.train.checks import EVERY, Checks
from trainkit.train.verify.cut_check import CutCheck

from . import loops
from .measure import Row, judged, slowest


def _clocked(function: Callable[..., Any], calls: list[tuple[float, float]]) -> Callable[..., Any]:
    def clocked(*args: Any) -> Any:
        began = time.perf_counter()
        result = function(*args)
        calls.append((began, time.perf_counter() - began))
        return result

    return clocked


def checks() -> Iterator[Row]:
    """Clocked in place, since the difference of two runs would be noise. The replicas are compared once a period."""
    logging.disable(logging.INFO)
    for name, work, periods, most in (("tiny MLP", loops.Tiny(), 40, 3), ("fpn", loops.Detection(), 1, 1)):
        calls: list[tuple[float, float]] = []
        work.stamps = []
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.object(Checks, "after_step", _clocked(Checks.after_step, calls)),
            mock.patch.object(finite, "norms", _clocked(finite.norms, calls)),
        ):
            loops.with_trainkit(work, loops.WARM_UP + periods * EVERY, Path(trainkit.broadcast(folder)))
        start, end = work.stamps[loops.WARM_UP - 1], work.stamps[-1]
        (percent,) = slowest([100 * sum(seconds for began, seconds in calls if start < began < end) / (end - start)])
        verdict = judged(percent, most=most, unit="%")
        yield Row("the checks of weights and numbers", name, f"{percent:.1f}% of the step", "", verdict)


def verify() -> Iterator[Row]:
    """The seconds that the check of the loss adds to `+recipe=fpn`."""
    from trainkit_recipes.fpn import FPN

    logging.disable(logging.INFO)
    calls: list[tuple[float, float]] = []
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(CutCheck, "run", _clocked(CutCheck.run, calls)):
        trainkit.fit(FPN(), trainkit.broadcast(folder), batch_size=8, stop_at=1)
    (seconds,) = slowest([sum(seconds for _, seconds in calls)])
    yield Row("the check of the loss", "fpn", f"{seconds:.1f} s", "", judged(seconds, most=3, unit=" s"))
