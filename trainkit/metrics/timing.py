"""Measures where a step's time goes: waiting for data, computing, or waiting for the other ranks.

Each rank has a `Clock`, whose timings travel with the step's result. Rank 0 turns them into the perf/ metrics, and
names a rank that is steadily the slowest.
"""

import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import torch

from trainkit import device as devices

log = logging.getLogger("trainkit")
EVERY = 1.0  # seconds between figures
STEADY = 10  # steps in which a rank must be the slowest, all but one
SLOWER = 1.25  # than the median of the others
NOTICEABLE = 0.005  # seconds a step

# One rank's seconds since its last report, without evaluations and saves: for data, for compute, and waiting for the
# others. Last comes its peak memory. A plain tuple pickles several times as fast as a named one.
SentTiming = tuple[float, float, float, int]
_REMEDIES = {
    "data": "Look at its machine's storage, or raise train.workers.",
    "compute": "Look at its machine's load and device, or deal out unequal samples with Recipe.cost.",
}


class Clock:
    """One rank's stopwatch, which runs from `start` to `stop` around each step."""

    def __init__(self, device: torch.device, seconds_waited: Callable[[], float]) -> None:
        """Start the clock. `seconds_waited` tells how long this rank has waited for the others so far."""
        self.device = device
        self._all_waiting = seconds_waited
        self._data = self._total = self._waited = 0.0
        self._peak_memory, self._measured_at = 0, -math.inf
        self.start()

    def start(self) -> None:
        self._since = time.perf_counter()
        self._waited_before = self._all_waiting()

    def stop(self) -> None:
        self._total += time.perf_counter() - self._since
        self._waited += self._all_waiting() - self._waited_before
        self.start()

    def has_data(self) -> None:
        """Count the step's time so far as spent on its batch."""
        self._data += time.perf_counter() - self._since - (self._all_waiting() - self._waited_before)

    def timing(self) -> SentTiming:
        self.stop()
        if self._since - self._measured_at > EVERY:  # asking a GPU's allocator takes longer than a tiny step
            self._peak_memory, self._measured_at = devices.peak_memory(self.device), self._since
        timing = (self._data, self._total - self._data - self._waited, self._waited, self._peak_memory)
        self._data = self._total = self._waited = 0.0
        return timing


class Timing:
    """The timings of all ranks, which rank 0 turns into figures."""

    def __init__(self, ranks_are_alike: bool = True) -> None:
        """Name a slow rank only if `ranks_are_alike`, which they aren't if some play more virtual ranks than others."""
        self._timings: list[Sequence[SentTiming]] = []
        self._samples = 0
        self._reported_at = time.monotonic()
        self._slowest: deque[tuple[int, Sequence[SentTiming]]] = deque(maxlen=STEADY)  # -1 where none stands out
        self._may_name_a_rank = ranks_are_alike

    def enter(self, timings: Sequence[SentTiming], samples: int, is_last: bool) -> dict[str, float]:
        """Take each rank's timing of a step, and now and then return the figures since the last time."""
        self._timings.append(timings)
        self._samples += samples
        if len(timings) > 1 and self._may_name_a_rank:
            self._look_for_a_slow_rank(timings)
        if not is_last and time.monotonic() - self._reported_at < EVERY:
            return {}
        data, compute, ranks, memory = zip(*(timing for step in self._timings for timing in step))
        total = sum(data) + sum(compute) + sum(ranks)
        figures = {
            "perf/samples_per_second": self._samples * len(timings) / total,
            "perf/data_wait": sum(data) / total,
            "perf/rank_wait": sum(ranks) / total,
            "perf/peak_memory_mb": max(memory) / 2**20,
        }
        self._timings, self._samples, self._reported_at = [], 0, time.monotonic()
        return figures

    def _look_for_a_slow_rank(self, timings: Sequence[SentTiming]) -> None:
        busy = [data + compute for data, compute, _, _ in timings]
        longest = max(busy)
        rank = busy.index(longest)
        usual = statistics.median(busy[:rank] + busy[rank + 1 :]) if longest > NOTICEABLE else longest
        if longest < max(SLOWER * usual, usual + NOTICEABLE):
            self._slowest.append((-1, timings))
            return
        self._slowest.append((rank, timings))
        steps = [step for slowest, step in self._slowest if slowest == rank]
        if len(steps) >= STEADY - 1:
            self._may_name_a_rank = False
            log.warning(_naming(rank, steps))


def _naming(rank: int, steps: list[Sequence[SentTiming]]) -> str:
    """Word the warning, with the part of a step in which the rank lags most."""
    seconds = np.array(steps)[:, :, :2]  # by step, rank, and data or compute
    own = np.median(seconds[:, rank], axis=0)
    others = np.median(np.delete(seconds, rank, axis=1), axis=(0, 1))
    worst = np.argmax(own - others)
    part = ("data", "compute")[worst]
    return (
        f"Rank {rank} is steadily the slowest, and the others wait for it. Its {part} takes {1e3 * own[worst]:.0f} ms "
        f"a step, and theirs {1e3 * others[worst]:.0f} ms. {_REMEDIES[part]}"
    )
