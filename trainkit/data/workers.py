"""Runs a fetcher under torch's DataLoader, and keeps track of its worker processes.

DataLoader provides only the workers, the prefetching and the pinning. Each worker notes in shared memory which sample
it is reading, so that a report can name the sample at which a worker hung or died.
"""

import contextlib
import functools
import multiprocessing
import multiprocessing.connection
import multiprocessing.util
import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from trainkit import device as devices
from trainkit.collectives.pickling import by_value
from trainkit.comm.transport import is_plain
from trainkit.errors import InputError, abbreviate
from trainkit.monitor import signals

MAX_WORKERS = 1024  # of one rank

_JOB_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP}
_TICK = 0.25  # seconds
_NO_SAMPLE = -1
_SMALL = 2**17  # bytes


class WorkerStatus:
    """Which sample each worker is reading, in memory that it shares with its rank."""

    def __init__(self, workers: int, name: str) -> None:
        self.name = name  # of a sample, with a gap for its position
        self.has_workers = workers > 0
        self._pids = multiprocessing.RawArray("q", workers) if workers else []
        self._positions = multiprocessing.RawArray("q", workers) if workers else []

    def note(self, position: int = _NO_SAMPLE) -> None:
        if _worker is not None and _worker < len(self._pids):
            self._pids[_worker], self._positions[_worker] = _pid, position

    def note_the_end(self) -> None:
        """Note that a stream's worker has run out. It is then shut down, while the others go on."""
        if _worker is not None and _worker < len(self._pids):
            self._pids[_worker] = 0

    def forget(self) -> None:
        """Forget the workers, once they have been told to end."""
        self._pids[:] = [0] * len(self._pids)

    def busy(self) -> str:
        return ", ".join(
            f"loader worker {worker} in {self.name.format(position)}"
            for worker, (pid, position) in enumerate(zip(self._pids, self._positions))
            if pid and position != _NO_SAMPLE
        )

    def await_a_death(self) -> None:
        """Wait briefly for a worker to end, since its connections break a moment before it has gone."""
        workers = [child for child in multiprocessing.active_children() if child.pid in self._pids]
        sentinels = {worker.sentinel: worker for worker in workers}
        with contextlib.suppress(RuntimeError):  # from torch's handler of SIGCHLD
            for sentinel in multiprocessing.connection.wait(sentinels, _TICK) if workers else ():
                sentinels[cast(int, sentinel)].join(_TICK)

    def dead(self) -> str:
        """Give a sentence on the first worker that has gone, if any."""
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
_pid = 0


class Workers:
    """A DataLoader whose data set gives whole batches. `options` are the user's further arguments for it."""

    def __init__(
        self, fetcher: Dataset, count: int, device: torch.device, options: Mapping[str, Any], sampler: Any = None
    ) -> None:
        self._users_start = options.get("worker_init_fn")
        arguments = {
            "pin_memory": devices.is_gpu(device),
            **options,
            "sampler": sampler,
            "num_workers": count,
            "batch_size": None,
            "collate_fn": _pickled if count else _unchanged,
            "generator": torch.Generator(),  # without one of its own, it would draw from the model's
        }
        self._loader = DataLoader(fetcher, **arguments)

    def __iter__(self) -> Iterator[Any]:
        fetcher, sampler = self._loader.dataset, self._loader.sampler
        if not self._loader.num_workers and self._loader.pin_memory:
            return iter(self._loader)
        if not self._loader.num_workers:  # DataLoader has nothing to add, and takes as long as a small batch
            return iter(fetcher) if isinstance(fetcher, IterableDataset) else map(fetcher.__getitem__, sampler)
        reading, writing = multiprocessing.Pipe(duplex=False)
        self._loader.worker_init_fn = functools.partial(_start_worker, self._users_start, reading)
        iterator = iter(self._loader)
        # torch and Python end the workers with SIGTERM, which they ignore. This comes at the same times.
        multiprocessing.util.Finalize(iterator, _dismiss, (reading, writing), exitpriority=0)
        return iterator


def _dismiss(_reading: Connection, writing: Connection) -> None:
    writing.send_bytes(b"")


def _unchanged(fetched: Any) -> Any:
    return fetched


class _Pickler(ForkingPickler):
    def reducer_override(self, obj: object) -> Any:
        """Put a small tensor into the pickle, since handing its shared memory over takes a millisecond."""
        is_usual = type(obj) is torch.Tensor and is_plain(obj) and obj.is_cpu and not obj.requires_grad
        tensor = cast(torch.Tensor, obj)
        return by_value(tensor) if is_usual and tensor.is_contiguous() and tensor.nbytes <= _SMALL else NotImplemented


class _Pickled:
    """A pickle that arrives as the object that it was made from."""

    def __init__(self, value: object) -> None:
        self._bytes = bytes(_Pickler.dumps(value))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._bytes,)


def _pickled(fetched: Any) -> _Pickled | InputError:
    """Pickle it here. A worker's queue would do so on another thread and drop it on an error, and the rank hang."""
    try:
        return _Pickled(fetched)
    except Exception as error:
        positions = [position for microbatch in fetched for position in getattr(microbatch, "index", ())]
        return InputError(
            f"loader worker {_worker} can't send its batch, of the samples {abbreviate(positions, limit=8)}: {error}\n"
            "A batch must be fit to pickle, and must fit in shared memory. Enlarge /dev/shm, or use no workers."
        )


def _start_worker(then: Callable[[int], None] | None, dismissal: Connection, worker: int) -> None:
    """Have a worker ignore signals to the whole job, since the rank acts on them and needs it until it has saved.

    They ignore it by a handler, since a program that the data set starts would inherit SIG_IGN or a blocked signal.
    """
    global _worker, _pid
    _worker, _pid = worker, os.getpid()
    signal.set_wakeup_fd(-1)  # the rank's
    numbers = [number for number in _JOB_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    signals.handle(numbers, lambda _number, _frame: None)
    for number in numbers:
        signal.siginterrupt(number, False)
    threading.Thread(target=_end_with_the_rank, args=(dismissal, os.getppid()), daemon=True).start()
    if then:
        then(worker)


def _end_with_the_rank(dismissal: Connection, parent: int) -> None:
    """Exit once dismissed or orphaned. Other children may hold the sentinel open, and the parent be a fork server."""
    rank = multiprocessing.parent_process()
    assert rank
    while os.getppid() == parent and not multiprocessing.connection.wait([dismissal, rank.sentinel], _TICK):
        pass
    os._exit(0)
