"""This process's place in the job: `init`, and the group that collectives use by default."""

import atexit
import contextlib
import io
import math
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from trainkit import device as devices
from trainkit.comm import compat, failure, launcher, rendezvous, sigterm
from trainkit.comm.board import Board
from trainkit.comm.calls import script_line
from trainkit.comm.cover import Cover
from trainkit.comm.group import Group
from trainkit.comm.watchdog import Watchdog
from trainkit.errors import InputError

DEFAULT_TIMEOUT = 600.0
LEAST_PATIENCE = 60.0  # seconds; ranks start at different times, however short the timeout
NOT_ALONE = (
    "trainkit.init() would make a world of one, but {evidence} says that this is one rank of several, which another "
    "launcher starts, such as Lightning's or mpirun. Leave init() out: trainkit works in the process group that "
    "Lightning or Accelerate makes. Or call it once that exists, or start the script with torchrun."
)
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
    store: dist.Store
    owns_torch_group: bool = False
    lasting_store: dist.Store | None = None
    pid: int = field(default_factory=os.getpid)


_membership: _Membership | None = None
_chosen_device: torch.device | None = None  # by `init`
_is_alone = False
_is_told_of_groups = False
_is_watching = False
_exit_site = ""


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
        if not launcher.has_rendezvous():
            _refuse_unjoined_peers()
        _chosen_device = devices.choose(device, launcher.local_rank())
        try:
            _join(seconds or DEFAULT_TIMEOUT)
        finally:  # not before, since torch would wrap the hook in one that holds its output back
            _end_the_job_on_exceptions(launcher.size())
    elif _chosen_device is None:
        _chosen_device = devices.choose(device, None if devices.has_chosen_a_gpu() else launcher.local_rank())
        _end_the_job_on_exceptions(dist.get_world_size())
    group().device = _chosen_device
    _cover()
    if seconds:
        _set_timeout(seconds)
    return current()


def watch() -> None:
    """Cover whatever process group this program makes, with no connection or collective of trainkit's own."""
    global _is_watching
    _is_watching = True
    _listen_to_torch()


def set_cover(is_on: bool) -> None:
    """For measuring what it costs. Every rank must call it, with no raw collective under way."""
    assert _membership and _membership.watchdog.cover
    cover = _membership.watchdog.cover
    cover.close()
    if is_on:
        cover.open()


def note_exit(site: str) -> None:
    """The program has called sys.exit at this line."""
    global _exit_site
    _exit_site = site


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
        membership = _stand_by(torch_group, compat.timeout_of(torch_group))
    if membership.pid != os.getpid() and membership.group.size > 1:
        raise InputError("a loader worker can't take part in a collective. Call it from the rank's own process.")
    if not membership.group.is_connected:
        membership.group.connect(membership.store)
        membership.group.stand_beside(torch_group, _backend_timeout(compat.timeout_of(torch_group)))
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
        sys.excepthook = _on_exception


def _on_exception(_kind: object, error: BaseException, _traceback: object) -> None:
    if isinstance(sys.stderr, io.StringIO):  # torch has wrapped this hook in one that holds its output back
        sys.stderr = sys.__stderr__
    stop(error)


def _refuse_unjoined_peers(_operation: object = None) -> None:
    evidence = launcher.unjoined_peers()
    if evidence:
        raise InputError(NOT_ALONE.format(evidence=evidence))


def _backend_timeout(seconds: float) -> float:
    return max(seconds, LEAST_PATIENCE) + BACKEND_GRACE


def _join(seconds: float) -> None:
    """Our own connections come first, since they can say what went wrong."""
    meeting = rendezvous.meet(max(seconds, LEAST_PATIENCE))
    membership = _become_a_member(meeting.rank, meeting.size, meeting.store, seconds)
    membership.lasting_store = meeting.lasting_store
    membership.owns_torch_group = True
    if meeting.size > 1:
        membership.group.connect(membership.store)
    rendezvous.make_torch_group(meeting, _device(), _backend_timeout(seconds))
    torch_group: Any = dist.group.WORLD
    membership.group.stand_beside(torch_group, _backend_timeout(seconds))
    if not launcher.has_rendezvous() and compat.has_collective_hooks():
        # Lightning's launcher may yet start other ranks, and would then take this group for theirs.
        torch_group.register_pre_hook(0, _refuse_unjoined_peers)
        atexit.register(torch_group.unregister_pre_hook, 0)


def _stand_by(torch_group: dist.ProcessGroup, seconds: float) -> _Membership:
    return _become_a_member(torch_group.rank(), torch_group.size(), compat.default_store(), seconds)


def _become_a_member(rank: int, size: int, store: dist.Store, seconds: float) -> _Membership:
    """It isn't connected yet."""
    global _membership
    if _membership and _membership.pid == os.getpid():
        _membership.watchdog.close()
    generation = store.add(f"trainkit/generation/{rank}", 1)  # a later group may reuse the store
    store = dist.PrefixStore(f"trainkit/{generation}", store)
    new = Group(rank, size, _chosen_device, dist.group.WORLD)
    # The watchdog has a connection of its own: a store client serves one call at a time.
    ending = failure.Ending(Board(store.clone(), rank, size))
    device = devices.CPU if _is_watching and _chosen_device is None else _device()  # asking would open a GPU
    _membership = _Membership(new, Watchdog(new, ending, device, seconds), store)
    return _membership


def _cover() -> None:
    if _is_alone or _membership is None or _membership.watchdog.cover or _membership.group.size == 1:
        return
    _listen_to_torch()
    watchdog = _membership.watchdog
    watchdog.cover = Cover(watchdog.board)
    watchdog.ending.neighbours = watchdog.cover.neighbours
    sigterm.before_dying(watchdog.on_sigterm)


def _listen_to_torch() -> None:
    global _is_told_of_groups
    if not _is_told_of_groups:
        _is_told_of_groups = True
        compat.tell_of_groups(_on_new_group, _on_new_world)


def _current_cover() -> Cover | None:
    is_current = _membership is not None and _membership.group.torch_group is dist.group.WORLD
    return _membership.watchdog.cover if _membership and is_current else None


def _on_new_group(torch_group: dist.ProcessGroup) -> None:
    cover = _current_cover()
    if cover:
        cover.recorder.tap(torch_group)


def _on_new_world(torch_group: dist.ProcessGroup | None) -> None:
    if torch_group is None:
        _on_destruction()
        return
    is_joining = _membership is not None and _membership.owns_torch_group and _membership.group.torch_group is None
    if _is_watching and not is_joining and torch_group.size() > 1:
        _stand_by(torch_group, math.inf)  # the script's own timeouts stay in charge
        _cover()
        _end_the_job_on_exceptions(torch_group.size())


def _on_destruction() -> None:
    """In a `finally`, an exception may be on its way out. That is then the job's news, and not this rank's leaving."""
    cover = _current_cover()
    if cover is None or _membership is None:
        return
    if isinstance(sys.exc_info()[1], Exception) or failure.ending.locked() or _membership.pid != os.getpid():
        cover.close()
    else:
        _membership.watchdog.close("destroy_process_group", script_line())


def _set_timeout(seconds: float) -> None:
    if _membership is None:
        return
    _membership.watchdog.timeout = seconds
    _membership.watchdog.is_timeout_chosen = True
    _membership.watchdog.ending.kills_the_frozen = False
    _membership.group.set_nccl_timeout(_backend_timeout(seconds))
    if _membership.owns_torch_group and _membership.group.torch_group is not None:
        compat.set_timeout(_membership.group.torch_group, _backend_timeout(seconds))


@atexit.register
def _leave() -> None:
    global _membership
    if _membership is None or failure.ending.locked():
        return
    watchdog = _membership.watchdog
    if _membership.pid != os.getpid():
        if watchdog.cover:
            watchdog.cover.close()
        return
    try:
        devices.wait_for(watchdog.device)  # while the watchdog can still tell that it has stalled
    except RuntimeError as error:
        stop(error)
    watchdog.close(site=_exit_site)
    if _membership.owns_torch_group and dist.is_initialized() and dist.group.WORLD is _membership.group.torch_group:
        dist.destroy_process_group()
    _membership = None
