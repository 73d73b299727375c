"""This process's place in the job: `init`, and the group that collectives use by default."""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from trainkit import device as devices
from trainkit.comm import compat, failure, launcher, rendezvous
from trainkit.comm.board import Board
from trainkit.comm.group import Group
from trainkit.comm.watchdog import Watchdog
from trainkit.errors import InputError

DEFAULT_TIMEOUT = 600.0
LEAST_PATIENCE = 60.0  # seconds; ranks start at different times, however short the timeout
BACKEND_GRACE = 30.0  # by which gloo's and NCCL's own timeouts come later than the watchdog's, whose report says more


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_rank: int
    device: torch.device

    @property
    def is_main(self) -> bool:
        return self.rank == 0


@dataclass
class _Membership:
    """A group of ranks that this process has joined, and what watches over it."""

    group: Group
    watchdog: Watchdog
    owns_torch_group: bool = False
    lasting_store: dist.Store | None = None
    pid: int = field(default_factory=os.getpid)


_membership: _Membership | None = None
_chosen_device: torch.device | None = None  # by `init`
_is_alone = False


def init(device: str | torch.device = "auto", timeout: float | timedelta | None = None) -> World:
    """Join the job and return this rank's place in it. Every rank must call it; a second call is harmless.

    It uses NCCL on GPUs, and gloo on CPUs or where ranks share a GPU. A process group that exists is kept.
    `timeout` is how many seconds ranks wait for one another before the job ends (600, or that group's own).
    """
    global _chosen_device
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if seconds is not None and not seconds > 0:
        raise InputError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if not dist.is_initialized():
        launcher.adopt_srun()
        _chosen_device = devices.choose(device, launcher.local_rank())
        try:
            _join(seconds or DEFAULT_TIMEOUT)
        finally:  # not before, since torch would wrap the hook in one that holds its output back
            _end_the_job_on_exceptions(launcher.size())
    elif _chosen_device is None:
        _chosen_device = devices.choose(device, None if devices.has_chosen_a_gpu() else launcher.local_rank())
        _end_the_job_on_exceptions(dist.get_world_size())
    group().device = _chosen_device
    if seconds:
        _set_timeout(seconds)
    return current()


def current() -> World:
    """This rank's place. It needs no `init` and doesn't communicate."""
    if _is_alone or not dist.is_initialized():
        return World(0, 1, 0, _device())
    local_rank = launcher.local_rank()
    return World(
        dist.get_rank(), dist.get_world_size(), dist.get_rank() if local_rank is None else local_rank, _device()
    )


def joined() -> World:
    """As `current`, but refuses a rank of a larger job that would take itself for a world of one."""
    if not dist.is_initialized() and not _is_alone and launcher.size() > 1:
        raise InputError("this is one rank of several, but it has no process group. Call trainkit.init() first.")
    return current()


def group() -> Group:
    """The group of all ranks. Beside a process group that someone else made, the first call connects it."""
    torch_group = dist.group.WORLD
    if _is_alone or torch_group is None:
        joined()
        return Group(device=_chosen_device)
    membership = _membership
    if membership is None or membership.group.torch_group is not torch_group:
        membership = _attach(torch_group)
    if membership.pid != os.getpid() and membership.group.size > 1:
        raise InputError("a loader worker can't take part in a collective. Call it from the rank's own process.")
    return membership.group


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """In here, this rank is a world of one."""
    global _is_alone
    before, _is_alone = _is_alone, True
    try:
        yield
    finally:
        _is_alone = before


def exchanges_so_far() -> int:
    """Unlike `group`, it never connects."""
    return _membership.group.exchanges if _membership else 0


def lasting_store() -> dist.Store | None:
    """The launcher's store. torchrun keeps it over a restart, as long as rank 0 stays on its machine."""
    return _membership.lasting_store if _membership else None


def report_failures_to(folder: Path | None) -> None:
    if _membership:
        _membership.watchdog.ending.folder = folder


def before_ending(last_act: Callable[[], None] | None) -> None:
    """What the watchdog's thread should do before it ends this process for another rank's fault."""
    if _membership:
        _membership.watchdog.ending.last_act = last_act


def stop(error: BaseException) -> NoReturn:
    """End the whole job because of `error`. The job's first error is printed, once."""
    if _membership:
        _membership.watchdog.ending.because_of(error)
    failure.Ending(Board(dist.HashStore(), 0, 1)).because_of(error)


def has_tried_to_join() -> bool:
    return _chosen_device is not None


def _device() -> torch.device:
    if _chosen_device is not None:
        return _chosen_device
    return devices.current_gpu() if compat.uses_nccl() else devices.CPU


def _end_the_job_on_exceptions(size: int) -> None:
    if size > 1:
        sys.excepthook = lambda _kind, error, _traceback: stop(error)


def _backend_timeout(seconds: float) -> float:
    return max(seconds, LEAST_PATIENCE) + BACKEND_GRACE


def _join(seconds: float) -> None:
    """Our own connections come first, since they can say what went wrong."""
    meeting = rendezvous.meet(max(seconds, LEAST_PATIENCE))
    membership = _connect(meeting.rank, meeting.size, meeting.store, seconds)
    membership.lasting_store = meeting.lasting_store
    rendezvous.make_torch_group(meeting, _device(), _backend_timeout(seconds))
    assert dist.group.WORLD is not None
    membership.owns_torch_group = True
    membership.group.stand_beside(dist.group.WORLD, _backend_timeout(seconds))


def _attach(torch_group: dist.ProcessGroup) -> _Membership:
    seconds = compat.timeout_of(torch_group)
    membership = _connect(dist.get_rank(), dist.get_world_size(), compat.default_store(), seconds)
    membership.group.stand_beside(torch_group, _backend_timeout(seconds))
    return membership


def _connect(rank: int, size: int, store: dist.Store, seconds: float) -> _Membership:
    global _membership
    if _membership:
        _membership.watchdog.close()
    generation = store.add(f"trainkit/generation/{rank}", 1)  # a later group may reuse the store
    store = dist.PrefixStore(f"trainkit/{generation}", store)
    new = Group(rank, size, _chosen_device, dist.group.WORLD)
    # The watchdog has a connection of its own: a store client serves one call at a time.
    ending = failure.Ending(Board(store.clone(), rank, size))
    _membership = _Membership(new, Watchdog(new, ending, _device(), seconds))
    if size > 1:
        new.connect(store)
    return _membership


def _set_timeout(seconds: float) -> None:
    if _membership is None:
        return
    _membership.watchdog.timeout = seconds
    _membership.group.set_nccl_timeout(_backend_timeout(seconds))
    if _membership.owns_torch_group and _membership.group.torch_group is not None:
        compat.set_timeout(_membership.group.torch_group, _backend_timeout(seconds))


@atexit.register
def _leave() -> None:
    global _membership
    if _membership is None or _membership.pid != os.getpid() or failure.ending.locked():
        return
    try:
        devices.wait_for(_membership.watchdog.device)  # while the watchdog can still tell that it has stalled
    except RuntimeError as error:
        stop(error)
    _membership.watchdog.close()
    if _membership.owns_torch_group and dist.group.WORLD is _membership.group.torch_group:
        dist.destroy_process_group()
    _membership = None
