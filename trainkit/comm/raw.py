"""Hooks on torch's process groups, which enter every raw collective in the trail before it is launched."""

import contextlib
import functools
import inspect
import os
import threading
from types import CodeType, FrameType
from typing import Any

import torch
import torch.distributed as dist

from trainkit.comm import compat, failure
from trainkit.comm.calls import script_line
from trainkit.comm.neighbours import Neighbours
from trainkit.comm.trail import Channel, Entry, Head, Trail, hashed
from trainkit.errors import name_ranks

LEAVING = "leaving"
_HOOK = hashed("trainkit")
_NAMES = {"ALLREDUCE": "all_reduce", "ALLGATHER": "all_gather", "ALLTOALL": "all_to_all"}
_REDUCING = ("all_reduce", "reduce", "reduce_scatter")
_SIZED_BY_OUTPUT = ("all_gather", "scatter", "recv")
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_MAKERS = {
    "distributed/fsdp": "of FSDP",
    "nn/parallel": "of DDP",
    "autograd": "in the backward pass",
}


class Recorder:
    def __init__(self, rank: int, neighbours: Neighbours) -> None:
        self.trail = Trail(rank)
        self.neighbours = neighbours
        self.gpu: torch.device | None = None  # the one that the collectives use
        self.objectors: list[int] = []  # neighbours that are in another collective. Then this rank launches no more
        self._taps: list[_Tap] = []

    def tap(self, torch_group: dist.ProcessGroup) -> None:
        if compat.has_collective_hooks() and all(tap.torch_group is not torch_group for tap in self._taps):
            self._taps.append(_Tap(self, torch_group))

    def close(self) -> None:
        """A hook that outlived the interpreter would crash the process."""
        while self._taps:
            self._taps.pop().close()

    def groups(self) -> list[Channel]:
        for tap in self._taps.copy():
            with contextlib.suppress(KeyError, ValueError, RuntimeError):  # it is still being made, or is destroyed
                tap.channel()
        return list(self.trail.groups.copy().values())

    def enter(self, channel: Channel, entry: Entry, is_async: bool) -> None:
        """If a neighbour is in another collective, it never returns: the watchdog ends the job."""
        self.trail.add(channel, entry, is_async)
        self.neighbours.note(entry)
        if channel.name in self.trail.groups and not failure.ending.locked():
            objectors = self.neighbours.object_to(channel, entry)
            if objectors:
                self.objectors = objectors
                threading.Event().wait()

    def leave(self, words: str, site: str) -> None:
        """The last entry in every group."""
        if not site and self.trail.latest:
            site = f"after {self.trail.latest[1].site}"
        for channel in self.groups():
            self.enter(channel, Entry(LEAVING, hashed(LEAVING), words, site), is_async=True)


class _Tap:
    def __init__(self, recorder: Recorder, torch_group: Any) -> None:
        self.recorder = recorder
        self.torch_group = torch_group
        self._channel: Channel | None = None
        self._label = ""
        torch_group.register_pre_hook(_HOOK, self._on_operation)

    def close(self) -> None:
        self.torch_group.unregister_pre_hook(_HOOK)

    def channel(self) -> Channel:
        if self._channel is None:
            members = dist.get_process_group_ranks(self.torch_group)
            name = f"{self.torch_group.group_name} {hashed(str(members))}"
            if self.torch_group is not dist.group.WORLD:
                self._label = f", in group {self.torch_group.group_name[:8]} of {name_ranks(members)}"
            self._channel = self.recorder.trail.groups.setdefault(name, Channel(name, members))
        return self._channel

    def _on_operation(self, arguments: Any) -> None:
        operation = _operation(arguments.name)
        if not operation:
            return
        channel = self._channel or self.channel()
        tensors = arguments.output_tensors if operation in _SIZED_BY_OUTPUT else arguments.input_tensors
        if self.recorder.gpu is None and tensors and tensors[0].is_cuda:
            self.recorder.gpu = tensors[0].device
        root = channel.members[arguments.root] if arguments.root >= 0 else None
        caller = _caller()
        entry = _entry(
            operation,
            _reduction(caller) if operation in _REDUCING else "",
            tuple((tensor.dtype, tensor.shape) for tensor in tensors),
            root,
            _maker(caller) + self._label,
            script_line(caller),
        )
        if operation in ("send", "recv"):
            self._enter_transfer(channel, entry, root)
        else:
            self.recorder.enter(channel, entry, arguments.async_op)

    def _enter_transfer(self, group: Channel, entry: Entry, peer: int | None) -> None:
        """Transfers are only counted, since tags may pair them in any order."""
        rank, transfers = self.recorder.trail.rank, self.recorder.trail.transfers
        for other in group.members if peer is None else [peer]:
            ends = [rank, other] if entry.operation == "send" else [other, rank]
            name = f"{group.name} {ends}"
            channel = transfers.setdefault(name, Channel(name, ends))
            if peer is None:  # from any rank, so no sender can be said to wait for this one
                channel.head = Head(2**40, 0)
            else:
                self.recorder.enter(channel, entry, is_async=True)
        if peer is None:
            self.recorder.trail.latest = None


@functools.cache
def _operation(kind: Any) -> str:
    """By torch's name for the function. Asking its enum for a name takes longer than all the rest."""
    if kind.name in ("SPLIT", "NEW_WINDOW", "UNKNOWN"):
        return ""
    return _NAMES.get(kind.name) or kind.name.lower()


def _caller() -> FrameType | None:
    """Autograd's thread for a GPU has no Python frames of its own, while the main one waits in `backward`."""
    frame = inspect.currentframe()
    hook = frame and frame.f_back
    return (hook and hook.f_back) or compat.main_threads_frame()


def _reduction(caller: FrameType | None) -> str:
    """The hook isn't told, but torch's functions have it as their argument `op`."""
    if caller is None or not caller.f_code.co_filename.endswith("distributed_c10d.py"):
        return "sum"
    given = caller.f_locals.get("op")
    return _name_of_reduction(getattr(given, "op", given))


@functools.cache
def _name_of_reduction(kind: object) -> str:
    return str(getattr(kind, "name", "sum")).lower()


def _maker(frame: FrameType | None) -> str:
    """Which part of torch made the call, where that says more than the operation does."""
    while frame is not None and frame.f_code.co_filename.startswith(_TORCH):
        words = _maker_in(frame.f_code)
        if words:
            return f", {words}"
        frame = frame.f_back
    return ""


@functools.cache
def _maker_in(code: CodeType) -> str:
    if "_object" in code.co_name:
        return f"of {code.co_name}"
    file = code.co_filename.removeprefix(_TORCH)
    return next((words for folder, words in _MAKERS.items() if file.startswith(folder)), "")


@functools.lru_cache(maxsize=4096)
def _entry(
    operation: str,
    reduction: str,
    tensors: tuple[tuple[torch.dtype, torch.Size], ...],
    root: int | None,
    origin: str,
    site: str,
) -> Entry:
    """Shapes may differ where the number of values doesn't, and all_to_all's sizes may differ altogether."""
    shown = f"{operation}({reduction})" if reduction else operation
    if root is not None:
        shown += f" from rank {root}" if operation in ("broadcast", "scatter", "recv") else f" to rank {root}"
    must_be_equal = shown
    if tensors:
        dtype = str(tensors[0][0]).removeprefix("torch.")
        values = sum(shape.numel() for _, shape in tensors)
        if operation != "all_to_all":
            must_be_equal += f" {dtype} {values}"
        shapes = {shape for _, shape in tensors}
        sizes = str(list(shapes.pop())) if len(shapes) == 1 else f"{values} values"
        if len(tensors) > 1 and not shapes:
            sizes = f"{len(tensors)} x {sizes}"
        shown += f" of {dtype} {sizes}"
    return Entry(operation, hashed(must_be_equal), shown + origin, site)
