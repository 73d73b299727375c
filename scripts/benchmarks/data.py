"""Sampling and sharing very large data sets, and importing trainkit."""

import gc
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator

import numpy as np
import psutil

import trainkit

from .measure import Row, in_turn, judged, shown


def sampler() -> Iterator[Row]:
    cost = np.random.RandomState(0).lognormal(0, 1, 10**7)
    contenders = {
        "with cost": lambda: next(iter(trainkit.RankSampler(len(cost), 64, cost=cost))),
        "with max_cost": lambda: next(iter(trainkit.RankSampler(len(cost), 64, cost=cost, max_cost=100))),
    }
    for name, seconds in in_turn(contenders, 3).items():
        yield Row(
            "first batch of 10 million samples",
            name,
            shown(seconds),
            "",
            judged(statistics.median(seconds), most=2, unit=" s"),
        )


def shared() -> Iterator[Row]:
    def total_pss(count: int) -> int:
        """Of all ranks and their workers, once every sample has been read."""
        dataset = trainkit.SharedDataset(lambda: (np.full(10_000, k % 256, np.uint8) for k in range(count)))
        loader = trainkit.Loader(dataset, 50, workers=2, persistent_workers=True)
        for _ in loader:
            pass
        trainkit.barrier()
        mine = sum(process.memory_full_info().pss for process in [psutil.Process(), *psutil.Process().children()])
        return sum(trainkit.all_gather_object(mine))

    small = total_pss(500)
    gc.collect()  # ends that loader's workers
    added = (total_pss(50_500) - small) / 5e8
    yield Row(
        "500 MB on 2 ranks with 2 workers each",
        "SharedDataset",
        f"{added * 500:.0f} MB of PSS",
        f"{added:.2f}x the data",
        judged(added, most=1.2),
    )


def _alone(code: str, *arguments: str) -> list[float]:
    """The numbers that a fresh process prints."""
    environment = {key: value for key, value in os.environ.items() if key not in ("RANK", "WORLD_SIZE")}
    return list(map(float, subprocess.check_output([sys.executable, "-c", code, *arguments], env=environment).split()))


def imports() -> Iterator[Row]:
    if trainkit.init().is_main:
        code = "import time, torch; start = time.perf_counter(); import trainkit; print(time.perf_counter() - start)"
        seconds = [_alone(code)[0] for _ in range(5)]
        yield Row(
            "import on top of torch",
            "trainkit",
            shown(seconds),
            "",
            judged(statistics.median(seconds), most=0.15, unit=" s"),
        )
