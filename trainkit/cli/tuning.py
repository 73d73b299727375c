"""Tunes the whole process for training on CPUs: its freed memory, its cores, and how its loader workers start.

Only trainkit's own command does this. A program that calls `init` or `fit` keeps its process as it is.
"""

import contextlib
import ctypes
import multiprocessing
import os
import platform
from collections.abc import Iterator

import torch

from trainkit.comm import launcher

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of glibc's mallopt


def keep_freed_memory(is_sharded: bool = False) -> None:
    """Have glibc keep freed memory from now on. It would hand each step's tensors back, and fault their pages in anew.

    A sharded model keeps no more than glibc would. It gathers large weights again and again, and their holes add up.
    """
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ) or "GLIBC_TUNABLES" in os.environ
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25 if is_sharded else 2**28)
        mallopt(_M_TRIM_THRESHOLD, 2**26 if is_sharded else 2**30)


def preload_for_workers() -> None:
    """Import torch in the fork server. From Python 3.14, each loader worker would import it anew in every epoch."""
    multiprocessing.set_forkserver_preload(["trainkit.cli.main"])


@contextlib.contextmanager
def own_cores() -> Iterator[None]:
    """Keep each rank to its own cores during the block, if the ranks' threads fill the machine exactly.

    Otherwise a rank that wakes from a handshake is often put on its waker's core, and both then wait.
    """
    rank, ranks, threads = launcher.local_rank(), launcher.local_size() or 1, torch.get_num_threads()
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if rank is None or ranks == 1 or len(cores) != ranks * threads:
        yield
        return
    _move_to(cores[rank * threads : (rank + 1) * threads])
    try:
        yield
    finally:
        _move_to(cores)


def _move_to(cores: list[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):
            os.sched_setaffinity(int(thread), cores)
