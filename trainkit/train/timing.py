"""Where the time goes: each rank's clock, and what rank 0 makes of them all."""

import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from trainkit import device as devices
from trainkit.train.replica import Replica

log = logging.getLogger("trainkit")
EVERY = 1.0  # seconds between figures
STEADY = 10  # steps in which a rank must be the slowest, all but one
SLOWER = 1.25  # than the median of the others
NOTICEABLE = 0.005  # seconds a step

SentLap = tuple[float, float, float, int]  # a `Lap` as a plain tuple, which pickles several times as fast


class Lap(NamedTuple):
    """One rank's seconds since its last report, without evaluations and saves."""

    data: float
    compute: float
    ranks: float  # waiting for the others
    peak_memory: int


class Clock:
    """It runs from `start` to `stop`, around each step."""

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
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
        """The step has spent its time so far on its batch."""
        self._data += time.perf_counter() - self._since - (self._all_waiting() - self._waited_before)

    def lap(self) -> SentLap:
        self.stop()
        if self._since - self._measured_at > EVERY:  # asking a GPU's allocator takes longer than a tiny step
            self._peak_memory, self._measured_at = devices.peak_memory(self.replica.device), self._since
        lap = (self._data, self._total - self._data - self._waited, self._waited, self._peak_memory)
        self._data = self._total = self._waited = 0.0
        return lap

    def _all_waiting(self) -> float:
        return self.replica.group.seconds_waited + self.replica.parallel.seconds_waited


class Timing:
    """On rank 0."""

    def __init__(self) -> None:
        self._laps: list[Sequence[SentLap]] = []
        self._samples = 0
        self._reported_at = time.monotonic()
        self._slowest: deque[tuple[int, Sequence[SentLap]]] = deque(maxlen=STEADY)  # -1 where none stands out
        self._has_named_a_rank = False

    def enter(self, laps: Sequence[SentLap], samples: int, is_last: bool) -> dict[str, float]:
        """From each rank's lap of a step. Now and then it returns the figures since the last time."""
        self._laps.append(laps)
        self._samples += samples
        if len(laps) > 1 and not self._has_named_a_rank:
            self._look_for_a_slow_rank(laps)
        if not is_last and time.monotonic() - self._reported_at < EVERY:
            return {}
        data, compute, ranks, memory = zip(*(lap for step in self._laps for lap in step))
        total = sum(data) + sum(compute) + sum(ranks)
        figures = {
            "perf/samples_per_second": self._samples * len(laps) / total,
            "perf/data_wait": sum(data) / total,
            "perf/rank_wait": sum(ranks) / total,
            "perf/peak_memory_mb": max(memory) / 2**20,
        }
        self._laps, self._samples, self._reported_at = [], 0, time.monotonic()
        return figures

    def _look_for_a_slow_rank(self, laps: Sequence[SentLap]) -> None:
        busy = [data + compute for data, compute, _, _ in laps]
        longest = max(busy)
        rank = busy.index(longest)
        usual = statistics.median(busy[:rank] + busy[rank + 1 :]) if longest > NOTICEABLE else longest
        if longest < max(SLOWER * usual, usual + NOTICEABLE):
            self._slowest.append((-1, laps))
            return
        self._slowest.append((rank, laps))
        steps = [[Lap(*lap) for lap in step] for slowest, step in self._slowest if slowest == rank]
        if len(steps) >= STEADY - 1:
            self._has_named_a_rank = True
            log.warning(_naming(rank, steps))


def _naming(rank: int, steps: list[list[Lap]]) -> str:
    def medians(part: str) -> tuple[float, float]:
        own = [getattr(laps[rank], part) for laps in steps]
        others = [getattr(lap, part) for laps in steps for other, lap in enumerate(laps) if other != rank]
        return statistics.median(own), statistics.median(others)

    part = max(("data", "compute"), key=lambda part: medians(part)[0] - medians(part)[1])
    own, others = medians(part)
    remedy = "Look at its machine's load and device, or deal out unequal samples with Recipe.cost."
    if part == "data":
        remedy = "Look at its machine's storage, or raise train.workers."
    return (
        f"Rank {rank} is steadily the slowest, and the others wait for it. Its {part} takes {1e3 * own:.0f} ms a step, "
        f"and theirs {1e3 * others:.0f} ms. {remedy}"
    )
