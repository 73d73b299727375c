"""torch's DataLoader, set up to run a fetcher: it only provides the workers, the prefetching and the pinning."""

import contextlib
import functools
import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import torch

from trainkit import device as devices

T = TypeVar("T")
_JOB_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP}
_TICK = 0.25  # seconds
_NO_SAMPLE = -1


class Whereabouts:
    """Which sample each worker is reading, in memory that it shares with its rank."""

    def __init__(self, workers: int, name: str) -> None:
        self.name = name  # of a sample, with a gap for its position
        self._pids = multiprocessing.RawArray("q", workers) if workers else []
        self._positions = multiprocessing.RawArray("q", workers) if workers else []

    def note(self, position: int = _NO_SAMPLE) -> None:
        if _worker is not None and _worker < len(self._pids):
            self._pids[_worker] = os.getpid()
            self._positions[_worker] = position

    def note_the_end(self) -> None:
        """A stream's worker is shut down when it has run out, while the others go on."""
        if _worker is not None and _worker < len(self._pids):
            self._pids[_worker] = 0

    def forget(self) -> None:
        """Once the workers have been told to end."""
        self._pids[:] = [0] * len(self._pids)

    def busy(self) -> str:
        return ", ".join(
            f"loader worker {worker} in {self.name.format(position)}"
            for worker, (pid, position) in enumerate(zip(self._pids, self._positions))
            if pid and position != _NO_SAMPLE
        )

    def await_a_death(self) -> None:
        """A worker's connections break a moment before it has gone."""
        workers = [child for child in multiprocessing.active_children() if child.pid in self._pids]
        sentinels = {worker.sentinel: worker for worker in workers}
        with contextlib.suppress(RuntimeError):  # from torch's handler of SIGCHLD
            for sentinel in multiprocessing.connection.wait(sentinels, _TICK) if workers else ():
                sentinels[cast(int, sentinel)].join(_TICK)

    def dead(self) -> str:
        """A sentence on the first worker that has gone, if any."""
        alive = {child.pid for child in multiprocessing.active_children()}
        for worker, (pid, position) in enumerate(zip(self._pids, self._positions)):
            if pid and pid not in alive:
                when = "between samples" if position == _NO_SAMPLE else f"while it read {self.name.format(position)}"
                return (
                    f"loader worker {worker} (process {pid}) died {when}. It was killed or it crashed: look at that "
                    "sample, and for the out-of-memory killer (dmesg)."
                )
        return ""


_worker: int | None = None  # this process's number, if it is one


def loader_options(workers: int, device: torch.device, given: Mapping[str, Any]) -> dict[str, Any]:
    """DataLoader's arguments, on top of those that the user has `given`."""
    return {
        "pin_memory": devices.is_gpu(device),
        **given,
        "num_workers": workers,
        "worker_init_fn": functools.partial(_start_worker, given.get("worker_init_fn")),
        "batch_size": None,
        "collate_fn": _unchanged,
        "generator": torch.Generator(),  # without one of its own, it would draw from the model's
    }


def _unchanged(fetched: T) -> T:
    return fetched


def _start_worker(then: Callable[[int], None] | None, worker: int) -> None:
    """Tie a worker's life to its rank's. Signals sent to the whole job are the rank's to act on."""
    global _worker
    _worker = worker
    signal.set_wakeup_fd(-1)  # the rank's
    if hasattr(signal, "sigtimedwait"):
        signal.pthread_sigmask(signal.SIG_BLOCK, _JOB_SIGNALS)
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    if then:
        then(worker)


def _end_with(rank: int) -> None:
    while os.getppid() == rank and _next_signals_sender() != rank:
        pass
    os._exit(0)


def _next_signals_sender() -> int | None:
    """Waits for one tick at most."""
    if not hasattr(signal, "sigtimedwait"):  # macOS
        time.sleep(_TICK)
        return None
    received = signal.sigtimedwait(_JOB_SIGNALS, _TICK)
    return received.si_pid if received else None
