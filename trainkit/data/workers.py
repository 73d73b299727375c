"""torch's DataLoader, set up to run a fetcher: it only provides the workers, the prefetching and the pinning."""

import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from trainkit import device as devices
from trainkit.data.fetch import Fetched

_JOB_SIGNALS = {signal.SIGTERM, signal.SIGUSR1}
_TICK = 0.25  # seconds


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


def _unchanged(fetched: Fetched) -> Fetched:
    return fetched


def _start_worker(then: Callable[[int], None] | None, worker: int) -> None:
    """Tie a worker's life to its rank's. Signals sent to the whole job are the rank's to act on."""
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
