"""Which rank this is: joining a job, or attaching to a process group that someone else made."""

import atexit
import contextlib
import os
import sys
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from trainkit.comm import compat, failure
from trainkit.comm.link import Link, patient_threads
from trainkit.comm.watchdog import Watchdog
from trainkit.errors import InputError

DEFAULT_TIMEOUT = 600.0


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_rank: int
    device: torch.device

    @property
    def is_main(self) -> bool:
        return self.rank == 0


class _State:
    """What this process has set up."""

    solo = Link()
    link: Link | None = None
    watchdog: Watchdog | None = None
    device: torch.device | None = None
    launcher_store: dist.Store | None = None  # torchrun's, which outlives a restart
    owned_group: object = None
    alone = False
    pid = os.getpid()
    folder: Path | None = None


def init(device: str | torch.device = "auto", timeout: float | timedelta | None = None) -> World:
    """Join the job and return this rank's place in it. Every rank must call it; a second call is harmless.

    It uses NCCL on GPUs, and gloo on CPUs or where ranks share a GPU. A process group that exists is kept.
    `timeout` is how many seconds ranks wait for one another before the job ends (600, or that group's own).
    """
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if seconds is not None and not seconds > 0:
        raise InputError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    first = _State.device is None or not dist.is_initialized()
    ours = not dist.is_initialized()
    if first:
        _State.device = _choose_device(device)
        if _State.device.type == "cuda":
            torch.cuda.set_device(_State.device)
        if ours:
            _join(_State.device, seconds or DEFAULT_TIMEOUT)
        if dist.get_world_size() > 1:
            sys.excepthook = lambda _kind, error, _traceback: stop(error)
    link()
    if _State.watchdog and (seconds or ours):
        _State.watchdog.timeout = seconds or DEFAULT_TIMEOUT
    return current()


def current() -> World:
    """This rank's place. It needs no `init` and doesn't communicate."""
    if _State.alone or not dist.is_initialized():
        return World(0, 1, 0, _device())
    return World(dist.get_rank(), dist.get_world_size(), int(os.environ.get("LOCAL_RANK", dist.get_rank())), _device())


def joined() -> World:
    """As `current`, but refuses a rank of a larger job that would take itself for a world of one."""
    if not dist.is_initialized() and not _State.alone and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("this is one rank of several, but it has no process group. Call trainkit.init() first.")
    return current()


def link() -> Link:
    """The connections to the other ranks, made at the first collective in each process group."""
    group = dist.group.WORLD
    if _State.alone or group is None:
        joined()
        return _State.solo
    if _State.link is None or _State.link.group is not group:
        _attach(group)
    assert _State.link is not None
    if _State.pid != os.getpid() and _State.link.size > 1:
        raise InputError("a loader worker can't take part in a collective. Call it from the rank's own process.")
    return _State.link


def gpu() -> torch.device:
    """Where a tensor from another rank's GPU arrives."""
    if _State.device is not None or not torch.cuda.is_available():
        return _device()
    return torch.device("cuda", torch.cuda.current_device())


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """In here, this rank is a world of one."""
    before, _State.alone = _State.alone, True
    try:
        yield
    finally:
        _State.alone = before


def remember(key: str, value: str) -> str:
    """The first value that this job gave for `key`, also if that was before a torchrun restart."""
    if _State.launcher_store is None:
        return value
    run = os.environ.get("TORCHELASTIC_RUN_ID", "")
    return _State.launcher_store.compare_set(f"trainkit/kept/{run}/{key}", "", value).decode()


def report_failures_to(folder: Path | None) -> None:
    _State.folder = folder


def stop(error: BaseException) -> NoReturn:
    """End the whole job because of `error`. The job's first error is printed, once."""
    dog = _State.watchdog
    failure.stop(error, dog.board if dog else failure.Board(dist.HashStore(), Link(), lambda: _State.folder))


def _device() -> torch.device:
    if _State.device is not None:
        return _State.device
    if compat.uses_nccl():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _choose_device(wanted: str | torch.device) -> torch.device:
    if wanted == "auto":
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
    if str(wanted).partition(":")[0] not in ("cpu", "cuda"):
        raise InputError(f"device must be auto, cpu or cuda, not {wanted!r}.")
    device = torch.device(wanted)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise InputError("device is cuda, but torch sees no GPU. Use auto or cpu.")
    if device.type == "cpu" or device.index is not None:
        return device
    if "LOCAL_RANK" not in os.environ or (dist.is_initialized() and torch.cuda.current_device() > 0):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def _join(device: torch.device, seconds: float) -> None:
    store: dist.Store = dist.HashStore()
    rank, size = 0, 1
    patience = max(seconds, 60)  # ranks start at different times
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=patience)))
        _State.launcher_store = store
        store = dist.PrefixStore(_attempt(store, rank, size, patience), store)
    # NCCL needs a GPU of its own for every rank, and all ranks must choose alike.
    store.set(f"gpu/{rank}", str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "")
    gpus = store.multi_get([f"gpu/{other}" for other in range(size)])
    backend = "nccl" if all(gpus) and len(set(gpus)) == size else "gloo"
    with patient_threads() if backend == "gloo" else contextlib.nullcontext():
        # Later than the watchdog's limit, so that its report comes first.
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=patience + 30)
        )
    _State.owned_group = dist.group.WORLD


def _attempt(store: dist.Store, rank: int, size: int, seconds: float) -> str:
    """A key prefix that all ranks share and no earlier attempt used.

    The store keeps stale addresses after a restart, and machines don't agree on the restart count. So each
    rank posts a fresh word, and rank 0 answers every word that it finds with its own.
    """
    word = uuid.uuid4().hex
    store.append("trainkit/words", f"{word} ")  # type: ignore[attr-defined]
    if rank > 0:
        word = store.get(f"trainkit/answer/{word}").decode()
        store.add(f"trainkit/heard/{word}", 1)
        return word
    answered, deadline = 0, time.monotonic() + seconds
    while (heard := store.add(f"trainkit/heard/{word}", 0)) < size - 1:
        if time.monotonic() > deadline:
            raise InputError(f"only {heard + 1} of {size} ranks called trainkit.init() within {seconds:.0f} s.")
        words = store.get("trainkit/words").decode().split()
        for other in words[answered:]:
            store.set(f"trainkit/answer/{other}", word)
        answered = len(words)
        time.sleep(0.01)
    return word


def _attach(group: object) -> None:
    if _State.watchdog:
        _State.watchdog.close()
    rank, size, store = dist.get_rank(), dist.get_world_size(), compat.default_store()
    generation = store.add(f"trainkit/generation/{rank}", 1)  # a later group may reuse the store
    store = dist.PrefixStore(f"trainkit/{generation}", store)
    _State.link, _State.pid = Link(rank, size, group), os.getpid()
    # The watchdog has a connection of its own: a store client serves one call at a time.
    _State.watchdog = Watchdog(
        failure.Board(store.clone(), _State.link, lambda: _State.folder), compat.timeout_of(group)
    )
    if size > 1:
        _State.link.connect(store)


@atexit.register
def _leave() -> None:
    if _State.pid != os.getpid() or failure.ending.locked():
        return
    if _State.watchdog:
        _State.watchdog.close()
    if dist.is_initialized() and dist.group.WORLD is _State.owned_group:
        dist.destroy_process_group()
    _State.link = _State.watchdog = _State.owned_group = None
