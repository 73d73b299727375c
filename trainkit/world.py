"""`init`, and this process's membership of the job: the group of all ranks, and the monitor that watches over it.

The membership follows torch's default process group, whoever makes it: `init`, the script, or Lightning. It begins when
trainkit first needs it, and ends when that group is destroyed or the program exits. Public functions look the group up
here once, and pass it on to everything below.
"""

import atexit
import contextlib
import functools
import io
import math
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from trainkit import compat
from trainkit import device as devices
from trainkit.comm import launcher, rendezvous
from trainkit.comm.callsite import script_line
from trainkit.comm.context import context
from trainkit.comm.group import Group
from trainkit.comm.subgroup import Subgroup
from trainkit.errors import InputError
from trainkit.monitor import shutdown
from trainkit.monitor.local_ranks import LocalRanks
from trainkit.monitor.monitor import Monitor
from trainkit.monitor.shutdown import Shutdown
from trainkit.monitor.store import Store

DEFAULT_TIMEOUT = 600.0
LEAST_PATIENCE = 60.0  # seconds; ranks start at different times, however short the timeout
MOST_PATIENCE = 20 * 86_400.0  # torch counts some timeouts in milliseconds, with 32 bits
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

    def spare_memory(self) -> int:
        """Give the bytes that this rank could still allocate on its device, if the ranks that share it take as much."""
        is_own = devices.is_gpu(self.device) and (self.size == 1 or "nccl" in dist.get_backend())
        return devices.spare_memory(self.device, 1 if is_own else launcher.local_size() or 1)


@dataclass
class _Membership:
    group: Group
    monitor: Monitor
    store: dist.Store
    owns_torch_group: bool = False
    lasting_store: dist.Store | None = None


_membership: _Membership | None = None
_chosen_device: torch.device | None = None  # by `init`
_is_alone = False
_is_watching = False
_exit_site = ""


@compat.uncompiled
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
    if _membership and not _is_alone:
        _membership.monitor.compare_raw_collectives()
    if seconds:
        _set_timeout(seconds)
    return current()


def watch() -> None:
    """Monitor whatever process group this program makes, with no connection or collective of trainkit's own."""
    global _is_watching
    _is_watching = True
    _follow_the_default_group()


def monitor() -> Monitor | None:
    return _membership.monitor if _membership else None


def note_exit(site: str) -> None:
    """Record the line at which the program has called sys.exit."""
    global _exit_site
    _exit_site = site


def current() -> World:
    """Give this rank's place, or that of the virtual rank that it runs. It needs no `init` and doesn't communicate."""
    rank, size, local_rank = 0, 1, 0
    if dist.is_initialized() and not _is_alone:
        rank, size = dist.get_rank(), dist.get_world_size()
        given = launcher.local_rank()
        local_rank = rank if given is None else given
    played = context.whole_batch or context.virtual
    if played is not None:
        rank, size = played.rank, played.size
    return World(rank, size, local_rank, _device())


@compat.traced_with_its_caller
def is_alone() -> bool:
    """Tell whether this is a world of one. torch.compile can trace it, and compiles anew if the answer changes."""
    if context.virtual is not None:
        return context.virtual.size == 1
    everyone = dist.group.WORLD
    return _is_alone or everyone is None or everyone.size() == 1


@compat.constant_when_traced
def has_yet_to_join() -> bool:
    """Tell whether this is one rank of a larger job, and has no process group."""
    return not dist.is_initialized() and not _is_alone and launcher.size() > 1


def joined() -> World:
    """Give what `current` does, but refuse a rank of a larger job that would take itself for a world of one."""
    if has_yet_to_join():
        raise InputError("this is one rank of several, but it has no process group. Call trainkit.init() first.")
    return current()


def members(given: dist.ProcessGroup | None) -> list[int] | None:
    """Give the global ranks of a `group=` argument, or None if it stands for all. It doesn't communicate."""
    if given is None or given is dist.group.WORLD or _is_alone:
        return None
    if given is dist.GroupMember.NON_GROUP_MEMBER:
        raise InputError(
            f"rank {dist.get_rank()} isn't in the group that it passes. Only the members may call with it."
        )
    if not isinstance(given, dist.ProcessGroup) or compat.is_destroyed(given):
        raise InputError(
            "group must be a process group that hasn't been destroyed, as from torch.distributed.new_group or "
            f"DeviceMesh.get_group, not {str(given)[:100]}."
        )
    if context.virtual is not None:
        raise InputError("a process group holds real ranks, so group= doesn't work with train.virtual_ranks.")
    return dist.get_process_group_ranks(given)


def group(given: dist.ProcessGroup | None = None) -> Group:
    """Give the group of all ranks and microbatches, or else the ranks of a `group=` argument."""
    if context.whole_batch is not None and members(given) is None:
        return context.whole_batch
    return microbatch_group(given)


def microbatch_group(given: dist.ProcessGroup | None = None) -> Group:
    """Give the ranks that share one microbatch, as BatchNorm sees them. The first call connects them."""
    is_subgroup = given is not None and members(given) is not None
    if context.virtual is not None:
        return context.virtual
    torch_group = dist.group.WORLD
    if _is_alone or torch_group is None:
        joined()
        return Group(device=_chosen_device)
    membership = _membership
    if membership is None or membership.group.torch_group is not torch_group:
        membership = _stand_by(torch_group, compat.timeout_of(torch_group))
    if membership.monitor.is_in_a_fork and membership.group.size > 1:
        raise InputError("a loader worker can't take part in a collective. Call it from the rank's own process.")
    if given is not None and is_subgroup:
        return _subgroup(membership, given)
    if not membership.group.is_connected:
        membership.group.connect(membership.store)
        membership.group.create_nccl_group(torch_group, _backend_timeout(compat.timeout_of(torch_group)))
    return membership.group


def _subgroup(membership: _Membership, given: dist.ProcessGroup) -> Group:
    known = membership.group.subgroups
    if given not in known:
        for destroyed in list(filter(compat.is_destroyed, known)):
            known.pop(destroyed).close()
        known[given] = Subgroup(membership.group, given, membership.store)
    return known[given]


@contextlib.contextmanager
def alone(with_torch: bool = False) -> Iterator[None]:
    """Make this rank a world of one in the block. `with_torch`, it is so to torch too, and every rank must enter."""
    global _is_alone
    with contextlib.ExitStack() as undo:
        if with_torch and dist.get_world_size() > 1:
            own: Any = dist.new_group([dist.get_rank()], use_local_synchronization=True)
            undo.callback(dist.destroy_process_group, own)
            undo.callback(setattr, dist.group, "WORLD", dist.group.WORLD)
            dist.group.WORLD = own
        before, _is_alone = _is_alone, True
        try:
            yield
        finally:
            _is_alone = before


def handshakes_so_far() -> int:
    """Count this rank's handshakes with all ranks. Unlike `group`, it never connects."""
    return _membership.group.handshakes.length if _membership else 0


def lasting_store() -> dist.Store | None:
    """Give the launcher's store. torchrun keeps it over a restart, as long as rank 0 stays on its machine."""
    return _membership.lasting_store if _membership else None


def report_failures_to(folder: Path | None) -> None:
    if _membership:
        _membership.monitor.shutdown.folder = folder


def note_error(error: BaseException | None) -> None:
    """Make `error` this rank's report, should the watchdog end the job before it has been raised."""
    if _membership:
        _membership.monitor.shutdown.error = error


def stop(error: BaseException) -> NoReturn:
    """End the whole job because of `error`. The job's first error is printed, once."""
    if _membership:
        _membership.monitor.shutdown.because_of(error)
    store = Store(dist.HashStore(), 0, 1)
    Shutdown(store, LocalRanks(store)).because_of(error)


def has_tried_to_join() -> bool:
    return _chosen_device is not None


def _device() -> torch.device:
    if _chosen_device is not None:
        return _chosen_device
    return devices.current_gpu() if compat.uses_nccl() else devices.CPU


def _end_the_job_on_exceptions(size: int) -> None:
    before = compat.excepthook_under_torchs()
    if size > 1 and getattr(before, "func", None) is not _on_exception:
        sys.excepthook = functools.partial(_on_exception, os.getpid(), before)


def _on_exception(
    pid: int,
    before: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    frames: TracebackType | None,
) -> None:
    if os.getpid() != pid:  # a forked child is no rank
        before(kind, error, frames)
        return
    if before is not sys.__excepthook__:  # such as a crash reporter's, which then runs after ours, with a deadline
        atexit.register(before, kind, error, frames)
    if isinstance(sys.stderr, io.StringIO):  # torch has wrapped this hook in one that holds its output back
        sys.stderr = sys.__stderr__
    stop(error)


def _refuse_unjoined_peers(_operation: object = None) -> None:
    evidence = launcher.unjoined_peers()
    if evidence:
        raise InputError(NOT_ALONE.format(evidence=evidence))


def _patience(seconds: float) -> float:
    return min(max(seconds, LEAST_PATIENCE), MOST_PATIENCE)


def _backend_timeout(seconds: float) -> float:
    return _patience(seconds) + BACKEND_GRACE


def _join(seconds: float) -> None:
    """Meet the other ranks and make torch's group. Our own connections come first, since they can say what failed."""
    rendezvous.allow_groups_of_members_only()
    meeting = rendezvous.meet(_patience(seconds))
    membership = _become_a_member(meeting.rank, meeting.size, meeting.store, seconds)
    membership.lasting_store = meeting.lasting_store
    membership.owns_torch_group = True
    if meeting.size > 1:
        membership.group.connect(membership.store)
    rendezvous.make_torch_group(meeting, _device(), _backend_timeout(seconds))
    torch_group: Any = dist.group.WORLD
    membership.group.create_nccl_group(torch_group, _backend_timeout(seconds))
    if not launcher.has_rendezvous() and compat.has_collective_hooks():
        # Lightning's launcher may yet start other ranks, and would then take this group for theirs.
        torch_group.register_pre_hook(0, _refuse_unjoined_peers)
        atexit.register(torch_group.unregister_pre_hook, 0)


def _stand_by(torch_group: dist.ProcessGroup, seconds: float) -> _Membership:
    return _become_a_member(torch_group.rank(), torch_group.size(), compat.default_store(), seconds)


def _become_a_member(rank: int, size: int, store: dist.Store, seconds: float) -> _Membership:
    """Begin a new membership and its monitor, in place of any other. Its group isn't connected yet."""
    global _membership
    _leave()
    _follow_the_default_group()
    generation = store.add(f"trainkit/generation/{rank}", 1)  # a later group may reuse the store
    store = dist.PrefixStore(f"trainkit/{generation}", store)
    new = Group(rank, size, _chosen_device, dist.group.WORLD)
    device = devices.CPU if _is_watching and _chosen_device is None else _device()  # asking would open a GPU
    # The monitor has a connection of its own: a store client serves one call at a time.
    _membership = _Membership(new, Monitor(new, store.clone(), device, seconds), store)
    return _membership


def _leave(words: str = "the end of the program", site: str = "") -> None:
    global _membership
    if _membership is None:
        return
    _membership.monitor.close(words, site)
    if not (_membership.monitor.is_in_a_fork or shutdown.in_progress.locked()):
        _membership.group.close()
        _membership = None


@functools.cache
def _follow_the_default_group() -> None:
    compat.wrap_in_c10d(compat.SET_DEFAULT_GROUP, _set_default_group)


def _set_default_group(set_it: Callable[..., None], torch_group: Any, *args: Any, **kwargs: Any) -> None:
    if torch_group is None:
        _on_destruction()
    set_it(torch_group, *args, **kwargs)
    is_joining = _membership is not None and _membership.owns_torch_group and _membership.group.torch_group is None
    if _is_watching and torch_group is not None and not is_joining and torch_group.size() > 1:
        membership = _stand_by(torch_group, math.inf)  # the script's own timeouts stay in charge
        membership.monitor.compare_raw_collectives()
        _end_the_job_on_exceptions(torch_group.size())


def _on_destruction() -> None:
    """Leave the job, unless an exception is on its way out, as in a `finally`. That is then the job's news."""
    if _membership and isinstance(sys.exc_info()[1], Exception):
        _membership.monitor.unhook()
    else:
        _leave("destroy_process_group", script_line())


def _set_timeout(seconds: float) -> None:
    if _membership is None:
        return
    _membership.monitor.limits.timeout = seconds
    _membership.monitor.limits.is_chosen = True
    _membership.group.set_nccl_timeout(_backend_timeout(seconds))
    if _membership.owns_torch_group and _membership.group.torch_group is not None:
        compat.set_timeout(_membership.group.torch_group, _backend_timeout(seconds))


@atexit.register
def leave_at_exit() -> None:
    membership = _membership
    if membership is None or shutdown.in_progress.locked():
        return
    if membership.monitor.is_in_a_fork:
        membership.monitor.unhook()
        return
    try:
        devices.wait_for(membership.monitor.device)  # while the watchdog can still tell that it has stalled
    except RuntimeError as error:
        stop(error)
    is_ours_to_destroy = membership.owns_torch_group and dist.group.WORLD is membership.group.torch_group
    _leave(site=_exit_site)
    if is_ours_to_destroy and dist.is_initialized():
        dist.destroy_process_group()
