"""What `trainkit watch` and `trainkit check` add to a hand-written step. The hooks are put on and off by turns."""

import contextlib
import logging
import os
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import trainkit
from trainkit.checks.session import Session

from . import loops
from .measure import Row, compare, set_monitor, slowest


@contextlib.contextmanager
def _checked() -> Iterator[None]:
    """Check anew, so that the steps that are timed are a run's first, which get the closest look."""
    session, world = Session(Path(os.devnull), steps=None, is_a_child=False), trainkit.init()
    session.hooks.install()
    session.begin(world.rank, world.size)
    yield
    session.close(patience=10)
    session.hooks.remove()


def watch() -> Iterator[Row]:
    logging.disable(logging.INFO)
    works = [("tiny MLP step", loops.Tiny(), 300, 9, 1.1), ("fpn step", loops.Detection(), 4, 4, 1.01)]
    for name, work, steps, rounds, most in works:
        times: dict[str, list[float]] = {"by hand": [], "watched": [], "checked": []}
        for _ in range(rounds):
            for contender, seconds in times.items():
                set_monitor(contender != "by hand")
                work.stamps = []
                torch.manual_seed(0)
                with _checked() if contender == "checked" else contextlib.nullcontext():
                    loops.with_peer("by hand", work, loops.WARM_UP + steps, Path())
                gaps = np.diff(work.stamps[loops.WARM_UP - 1 :]).tolist()
                seconds += slowest(gaps if steps < 10 else [statistics.mean(gaps)])
        yield from compare(name, times, "by hand", {"watched": most} | ({"checked": 1.05} if steps < 10 else {}))
