"""Timing contenders in turn, and the rows of the table."""

import gc
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any, NamedTuple

import psutil
import torch.distributed as dist

import trainkit


class Row(NamedTuple):
    work: str
    contender: str
    figure: str
    ratio: str = ""
    target: str = ""


def outside_the_job() -> dict[str, str]:
    """The environment for a command that is no rank of this job."""
    ours = ("RANK", "LOCAL_", "WORLD_", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_", "OMP_")
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)}


def slowest(seconds: list[float]) -> list[float]:
    return [max(each) for each in zip(*trainkit.all_gather_object(seconds))]


def in_turn(
    contenders: dict[str, Callable[[], Any]], rounds: int, together: bool = True, warms_up: bool = True
) -> dict[str, list[float]]:
    """Each call's seconds on the slowest rank, after a barrier. Taking turns spreads a machine's drift over all."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + warms_up):
        for name, contender in contenders.items():
            if together:
                dist.barrier()
            start = time.perf_counter()
            contender()
            times[name].append(time.perf_counter() - start)
    return {name: slowest(seconds[-rounds:]) if together else seconds[-rounds:] for name, seconds in times.items()}


def shown(seconds: list[float]) -> str:
    low, median, high = (1e3 * value for value in statistics.quantiles(seconds, method="inclusive"))
    return f"{median:,.{3 if median < 1 else 2 if median < 100 else 0}f} ms ± {(high - low) / 2 / median:.0%}"


def judged(ratio: float, most: float | None = None, least: float | None = None, unit: str = "") -> str:
    if most is not None:
        return f"≤ {most}{unit}: {'met' if ratio <= most else 'MISSED'}"
    return "" if least is None else f"≥ {least}{unit}: {'met' if ratio >= least else 'MISSED'}"


def compare(
    work: str, times: dict[str, list[float]], base: str, targets: dict[str, float], faster: bool = False
) -> list[Row]:
    """Medians against `base`: how many times as long, or with `faster` how many times as fast."""
    rows = []
    for name, seconds in times.items():
        ratio = statistics.median(seconds) / statistics.median(times[base])
        ratio, words = (1 / ratio, "as fast") if faster else (ratio, "as long")
        target = judged(ratio, least=targets.get(name)) if faster else judged(ratio, most=targets.get(name))
        rows.append(Row(work, name, shown(seconds), "" if name == base else f"{ratio:.2f}x {words}", target))
    return rows


def peak_bytes(work: Callable[[], Any]) -> int:
    """How far this process's resident memory rose during `work`."""
    gc.collect()
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.002):
            samples.append(process.memory_info().rss)

    (thread := threading.Thread(target=watch)).start()
    result = work()
    samples.append(process.memory_info().rss)
    done.set()
    thread.join()
    del result
    return max(samples) - samples[0]


def set_monitor(is_on: bool) -> None:
    """Put the hooks on raw collectives on or off. Every rank must call it, with no such collective under way."""
    monitor = trainkit.world.monitor()
    monitor.unhook()
    if is_on:
        monitor.recorder.open()
        monitor.compare_raw_collectives()


def versus(
    work: str,
    peer: str,
    theirs: Callable[[], Any],
    ours: Callable[[], Any],
    target: float = 1.0,
    together: bool = False,
    calls: int | None = None,
    seconds: float = 0.6,
) -> Row:
    """Time `calls` calls in a row of each, in turn for about so many seconds. All ranks call it if it is `together`."""
    once = sum(each[0] for each in in_turn({"theirs": theirs, "ours": ours}, 1, together).values())
    count = calls or max(1, min(50, int(0.01 / once)))
    rounds = max(3, min(100, int(seconds / (once * count))))

    def in_a_row(function: Callable[[], Any]) -> None:
        for _ in range(count):
            function()

    contenders = {"theirs": partial(in_a_row, theirs), "ours": partial(in_a_row, ours)}
    times = in_turn(contenders, rounds, together, warms_up=False).values()
    theirs_each, ours_each = ([value / count for value in values] for values in times)
    return ratio_row(work, peer, theirs_each, ours_each, target)


def ratio_row(work: str, peer: str, theirs: list[float], ours: list[float], target: float = 1.0) -> Row:
    """Give the median of the ratios of the times that were taken next to each other."""
    ratio = statistics.median(one / other for one, other in zip(theirs, ours))
    against = f"against {peer}, {shown(theirs)}"
    return Row(work, against, shown(ours), f"{ratio:.2f}x as fast", judged(ratio, least=target))


def on_rank_0(benchmark: Callable[[], Iterator[Row]]) -> Callable[[], Iterator[Row]]:
    """Run a benchmark on rank 0, as a world of one."""

    @wraps(benchmark)
    def run() -> Iterator[Row]:
        if trainkit.init().is_main:
            with trainkit.world.alone():
                yield from benchmark()

    return run
