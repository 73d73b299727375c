"""The share of a step that goes into the checks of its weights and numbers."""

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
