"""Enters the program's raw collectives in the trace, and notes when a thread waits for one.

A raw collective is one of torch.distributed's own, called by the script, DDP or FSDP. It has no handshake, and can't be
given one, since a sound program may leave it running while it does something else. So hooks only take note of it.

A thread can wait for a raw collective in four ways, and each sets a flag: in `Work.wait`, at the end of a backward
pass (DDP), in `new_group`, or inside the very call that launched it (DDP's broadcasts).
"""

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from trainkit import compat
from trainkit.comm.context import context
from trainkit.comm.group import Group
from trainkit.comm.trace import Blocked, Channel, Record, Wait, hashed
from trainkit.errors import InputError, name_ranks
from trainkit.monitor import records
from trainkit.monitor.local_ranks import LocalRanks

RAW = "a collective of DDP or torch.distributed"
LEAVING = "leaving"
SHORT_WAIT = timedelta(minutes=1)  # a program that waits less long may well mean to go on afterwards
_HOOK = hashed("trainkit")


class _Launch(NamedTuple):
    """A thread's last collective."""

    instruction: tuple[int, int] | None  # of the call that launched it; None inside a backward pass
    blocked: Blocked  # what waiting for it means
    is_on_gpu: bool


def instruction_of(frame: FrameType) -> tuple[int, int]:
    return id(frame), frame.f_lasti


def _refuse_a_counted_filler(record: Record) -> None:
    """Refuse a collective that counts a filler. A job does so at its step's end, where all ranks can stop together."""
    problem = (
        f"torch.distributed's {record.operation} ({record.site}) would count a sample twice: this rank's local batch "
        "is empty, so it runs a filler. Call trainkit's all_reduce, gather or Mean, which leave fillers out."
    )
    if context.filler_in_backward:
        raise InputError(
            f"{problem} Or give the Loader drop_last=True. If the call doesn't depend on the batch, move it out of "
            "`with loader.step():`."
        )
    context.counted_filler = context.counted_filler or problem


class Recorder:
    def __init__(self, group: Group, local_ranks: LocalRanks) -> None:
        self.group = group
        self.rank = group.rank
        self.trace = group.trace
        self.local_ranks = local_ranks
        self.compares = False  # whether a rank that differs from another is held back
        self.gpu: torch.device | None = None  # the one that the collectives use
        self.differing: list[int] = []  # local ranks that are in another collective than this one
        self.listener: Callable[[str, list[torch.Tensor], FrameType | None], None] | None = None  # of each launch
        self._released = threading.Event()
        self._groups: dict[dist.ProcessGroup, tuple[Channel, str] | None] = {}  # with the words for each, once known
        self._launches: dict[int, _Launch] = {}  # by thread
        self._works: weakref.WeakKeyDictionary[dist.Work, _Launch] = weakref.WeakKeyDictionary()
        self._newest_work: dist.Work | None = None
        self._backward_pass = -1
        self._in_backward: dict[str, _Launch] = {}  # each channel's last asynchronous launch in that pass
        self._undo = contextlib.ExitStack()

    def open(self) -> None:
        for torch_group in compat.process_groups():
            self._hook(torch_group)
        self._undo.callback(compat.wrap_in_c10d(compat.REGISTER_GROUP, self._register_group))
        self._undo.callback(compat.wrap_in_c10d(compat.UNREGISTER_GROUP, self._unregister_group))
        self._undo.callback(compat.wrap_in_c10d(compat.NEW_GROUP, self._new_group))
        self._wrap_wait()

    def close(self) -> None:
        """Remove all hooks. One that outlived the interpreter would crash the process."""
        self._undo.close()
        for torch_group in list(self._groups):
            self._unhook(torch_group)
        self.forget_work()

    def stop_comparing(self) -> None:
        self.compares = False
        self._released.set()

    def forget_work(self) -> None:
        """Let go of the newest `Work`, which keeps its tensors alive."""
        self._newest_work = None

    def groups(self) -> list[Channel]:
        """Give the channel of each process group that this rank belongs to."""
        channels = []
        for torch_group in list(self._groups):
            with contextlib.suppress(KeyError, ValueError, RuntimeError):  # it is still being made, or is destroyed
                channel, _ = self._channel_of(torch_group)
                if not compat.has_collective_hooks():
                    channel.length = compat.raw_collectives(torch_group)
                channels.append(channel)
        return channels

    def leave(self, words: str, site: str) -> None:
        """Make a last record in every group, which differs from any collective that another rank goes on to."""
        if not compat.has_collective_hooks():
            return
        if not site and self.trace.latest:
            site = f"after {self.trace.latest[1].site}"
        for channel in self.groups():
            self._enter(channel, Record(LEAVING, hashed(LEAVING), words, site), compat.responsible_thread())

    def blocked(self, thread: int, frame: FrameType | None) -> Blocked | None:
        """Give what the thread, which stands at `frame`, is waiting in."""
        launch = self._launches.get(thread)
        if launch and frame and launch.instruction == instruction_of(frame):
            return launch.blocked
        return self.trace.blocked.get(thread)

    # ---- Process groups come and go ----

    def _register_group(self, register: Callable[..., None], name: str, torch_group: Any, *rest: Any) -> None:
        register(name, torch_group, *rest)
        self._hook(torch_group)

    def _unregister_group(self, unregister: Callable[..., None], name: str, *rest: Any) -> None:
        for torch_group in list(self._groups):
            if torch_group.group_name == name:
                self._unhook(torch_group)
        unregister(name, *rest)

    def _hook(self, torch_group: Any) -> None:
        if torch_group in self._groups:
            return
        self._groups[torch_group] = None
        if compat.has_collective_hooks():
            torch_group.register_pre_hook(_HOOK, functools.partial(self._before_launch, torch_group))
            torch_group.register_post_hook(_HOOK, self._after_launch)

    def _unhook(self, torch_group: Any) -> None:
        del self._groups[torch_group]
        if compat.has_collective_hooks():
            torch_group.unregister_pre_hook(_HOOK)
            torch_group.unregister_post_hook(_HOOK)

    def _channel_of(self, torch_group: dist.ProcessGroup) -> tuple[Channel, str]:
        known = self._groups[torch_group]
        if known is None:
            members = dist.get_process_group_ranks(torch_group)
            name = torch_group.group_name
            label = "" if torch_group is dist.group.WORLD else f", in group {name[:8]} of {name_ranks(members)}"
            known = self.trace.channel(f"{name} {hashed(str(members))}", members), label
            self._groups[torch_group] = known
        return known

    # ---- A collective is launched ----

    @compat.uncompiled  # or torch.compile would take these hooks for part of the model
    def _before_launch(self, torch_group: dist.ProcessGroup, arguments: Any) -> None:
        hook = inspect.currentframe()
        caller = (hook and hook.f_back) or compat.main_threads_frame()  # autograd's thread has no frames of its own
        del hook  # or the frame would refer to itself, and keep the tensors until a collection
        thread = compat.responsible_thread()
        self._launches.pop(thread, None)
        operation = records.operation_of(arguments)
        if operation and context.before_raw_collective:
            context.before_raw_collective(torch_group, operation, caller)
        if operation and self.listener:
            self.listener(operation, arguments.input_tensors, caller)
        if operation:
            self._record_launch(torch_group, operation, arguments, caller, thread)

    @compat.needed_for(records.COMPARING)
    def _record_launch(
        self, torch_group: dist.ProcessGroup, operation: str, arguments: Any, caller: FrameType | None, thread: int
    ) -> None:
        channel, label = self._channel_of(torch_group)
        tensors = records.tensors_of(operation, arguments)
        is_on_gpu = bool(tensors) and tensors[0].is_cuda
        if is_on_gpu and self.gpu is None:
            self.gpu = tensors[0].device
        root = channel.members[arguments.root] if arguments.root >= 0 else None
        record = records.record_of(operation, tensors, root, label, caller)
        if (
            context.filler
            and not self.group.owns(torch_group)
            and records.counts_own_values(operation, arguments, caller)
        ):
            _refuse_a_counted_filler(record)
        if operation in ("send", "recv"):
            waits = self._enter_transfer(channel, record, root, thread)
        else:
            self._enter(channel, record, thread)
            waits = [Wait(channel.name, channel.length)]

        is_in_backward = compat.in_backward()
        instruction = None if is_in_backward or caller is None else instruction_of(caller)
        launch = self._launches[thread] = _Launch(instruction, Blocked(f"{RAW}: {record}", waits), is_on_gpu)
        if is_on_gpu and not arguments.async_op:
            self._await_on_gpu(launch)
        if is_in_backward and arguments.async_op:
            self.note_backward_pass()
            self._in_backward[channel.name] = launch

    @compat.uncompiled
    def _after_launch(self, arguments: Any) -> None:
        """Note whose `Work` this is. The caller gets the same Python object, if it is kept alive until then."""
        work, launch = getattr(arguments, "work", None), self._launches.get(compat.responsible_thread())
        if work is not None and launch is not None:
            self._works[work] = launch
            self._newest_work = work

    def _enter(self, channel: Channel, record: Record, thread: int) -> None:
        """Add a record. If a local rank is in another collective, hold this one back until the job is ended."""
        self.trace.add(channel, thread, record)
        self.local_ranks.note(record)
        differing = self.local_ranks.differing(channel, record) if self.compares else []
        if differing:
            self.differing = differing
            self._released.wait()

    def _enter_transfer(self, group: Channel, record: Record, peer: int | None, thread: int) -> list[Wait]:
        """Count a send or receive. They aren't compared, since tags may pair them in any order."""
        self.local_ranks.note(record)
        for other in group.members if peer is None else [peer]:
            ends = [self.rank, other] if record.operation == "send" else [other, self.rank]
            channel = self.trace.channel(f"{group.name} {ends}", ends)
            self.trace.add(channel, thread, record)
        if peer is None:  # it receives from any rank, which all count as heard, and none as awaited
            return []
        return [Wait(channel.name, channel.length, peer)]

    # ---- A thread waits ----

    @contextlib.contextmanager
    def _waiting(self, blocked: Blocked) -> Iterator[None]:
        thread = compat.responsible_thread()
        self.trace.blocked[thread] = blocked
        try:
            yield
        finally:
            self.trace.blocked.pop(thread, None)

    def _wrap_wait(self) -> None:
        original = dist.Work.wait

        @compat.uncompiled
        def wait(work: dist.Work, *args: Any, **kwargs: Any) -> bool:
            with self._waiting(self._waiting_for(work, *args, *kwargs.values())):
                return original(work, *args, **kwargs)

        self._undo.enter_context(compat.replaced(dist.Work, "wait", wait))

    def _waiting_for(self, work: dist.Work, timeout: object = None) -> Blocked:
        launch = self._works.get(work)
        self.forget_work()
        if launch is None:
            launch = self._launches.get(compat.responsible_thread())
            if launch is None or not launch.is_on_gpu:  # NCCL gives one new `Work` for a batch of launches
                return self._waiting_without_hooks()
        if launch.is_on_gpu:
            self._await_on_gpu(launch)
        if isinstance(timeout, timedelta) and timedelta(0) < timeout < SHORT_WAIT:
            return launch.blocked._replace(waits=[])
        return launch.blocked

    def _waiting_without_hooks(self) -> Blocked:
        """Describe a wait for an unknown launch. An older torch only counts, so the default group's last stands in."""
        if compat.has_collective_hooks() or dist.group.WORLD not in self._groups:
            return Blocked(RAW, [])
        channel, _ = self._channel_of(dist.group.WORLD)  # type: ignore[arg-type]
        return Blocked(RAW, [Wait(channel.name, compat.raw_collectives(dist.group.WORLD))])

    def _await_on_gpu(self, launch: _Launch) -> None:
        for wait in launch.blocked.waits:
            self.trace.await_on_gpu(wait)

    def note_backward_pass(self) -> None:
        """Put callbacks before and after the one in which DDP waits for its buckets, at the end of the pass."""
        if self._backward_pass != compat.backward_pass_id():
            self._backward_pass = compat.backward_pass_id()
            self._in_backward = {}
            compat.after_backward(self._before_ddp_waits)

    @compat.uncompiled
    def _before_ddp_waits(self) -> None:
        thread = compat.responsible_thread()
        launches = list(self._in_backward.values())
        blocked = self._waiting_without_hooks()
        if launches:
            blocked = Blocked(launches[-1].blocked.what, [wait for each in launches for wait in each.blocked.waits])
        for launch in launches:
            if launch.is_on_gpu:
                self._await_on_gpu(launch)
        self.trace.blocked[thread] = blocked
        compat.after_backward(lambda: self._after_ddp_waits(thread))

    def _after_ddp_waits(self, thread: int) -> None:
        self.trace.blocked.pop(thread, None)
        self.forget_work()

    def _new_group(self, new_group: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(new_group).bind(*args, **kwargs).arguments
        waits = []
        if not given.get("use_local_synchronization"):  # with that, only the members call it
            channel = self.trace.channel("new_group", [])
            self.trace.add(channel, compat.responsible_thread())
            members = given.get("ranks") or range(dist.get_world_size())
            waits = [Wait(channel.name, channel.length, int(member)) for member in members]
        with self._waiting(Blocked(f"{RAW}: new_group", waits)):
            return new_group(*args, **kwargs)
