"""What `trainkit watch` adds to a hand-written step. Its hooks are put on and taken off by turns."""

import logging
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from . import loops
from .measure import Row, compare, set_monitor, slowest


def watch() -> Iterator[Row]:
    logging.disable(logging.INFO)
    works = [("tiny MLP step", loops.Tiny(), 300, 9, 1.1), ("fpn step", loops.Detection(), 4, 4, 1.01)]
    for name, work, steps, rounds, most in works:
        times: dict[str, list[float]] = {"by hand": [], "watched": []}
        for _ in range(rounds):
            for contender, seconds in times.items():
                set_monitor(contender == "watched")
                work.stamps = []
                torch.manual_seed(0)
                loops.with_peer("by hand", work, loops.WARM_UP + steps, Path())
                gaps = np.diff(work.stamps[loops.WARM_UP - 1 :]).tolist()
                seconds += slowest(gaps if steps < 10 else [statistics.mean(gaps)])
        yield from compare(f"{name} under watch", times, "by hand", {"watched": most})
