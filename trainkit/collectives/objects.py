"""Sending Python objects between ranks, and waiting for one another.

Objects are pickled (pickling.py), so the ranks must trust each other. A public function takes a process group of
torch's, and has a twin that takes trainkit's `Group`. Both take global ranks.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from torch.distributed import ProcessGroup

from trainkit import world
from trainkit.collectives.pickling import Packed, pack, unpack
from trainkit.comm import network
from trainkit.comm.calls import Call
from trainkit.comm.callsite import user_line
from trainkit.comm.context import context
from trainkit.comm.group import Group
from trainkit.comm.handshake import all_gather_values, handshake, on_main, shared_errors
from trainkit.comm.transport import Transfer
from trainkit.compat import uncompiled
from trainkit.errors import InputError

T = TypeVar("T")


@uncompiled
def barrier(*, group: ProcessGroup | None = None) -> None:
    """Wait until every rank has called it, from any line."""
    handshake(world.group(group), Call("barrier", user_line()))


@uncompiled
def all_gather_object(obj: T, *, group: ProcessGroup | None = None) -> list[T]:
    """Give a copy of every rank's object, in rank order. Every rank must call it, from any line.

    Tensors come without gradients, and one from a GPU arrives on this rank's device.
    """
    context.joined += 1
    return all_gather_over(world.group(group), obj)


def all_gather_over(group: Group, obj: T) -> list[T]:
    call = Call("all_gather_object", user_line())
    with shared_errors(group, call):
        packed = pack(obj, "obj")
    transfer = Transfer(group, call, packed.stream, packed.buffers)
    return [
        unpack(Packed(transfer.notes[rank], buffers, []), copy=rank == group.rank)
        for rank, buffers in enumerate(transfer.receive())
    ]


@uncompiled
def broadcast(obj: T, src: int = 0, *, group: ProcessGroup | None = None) -> T:
    """Give every rank a copy of rank `src`'s object. Every rank must call it; the others' `obj` is ignored."""
    return broadcast_over(world.group(group), obj, src)


def broadcast_over(group: Group, obj: T, src: int = 0) -> T:
    call = Call(f"broadcast(src={src})", user_line())
    with shared_errors(group, call):
        src = group_rank(group, src, "src")
        packed = pack(obj, "obj") if group.rank == src else Packed(None, [], [])
    transfer = Transfer(group, call, packed.stream, packed.buffers)
    buffers = transfer.receive(src=src)[src]
    return unpack(Packed(transfer.notes[src], buffers, []), copy=group.rank == src)


def load_on_main(group: Group, what: str, read: Callable[[], T]) -> T:
    """Call `read` on rank 0, and give all ranks its result, of any size. Other machines needn't see the file."""
    loaded: list[T] = []
    on_main(group, what, lambda: loaded.append(read()))
    if group.size > 1:
        loaded = broadcast_over(group, loaded)
    return loaded[0]


def group_rank(group: Group, global_rank: int, name: str) -> int:
    """Turn a global rank into its number within the group. `name` is the argument that gave it."""
    if not hasattr(global_rank, "__index__") or global_rank not in group.members:
        wanted = f"a global rank{group.label}" if group.label else f"a rank from 0 to {group.size - 1}"
        raise InputError(f"{name} must be {wanted}, not {global_rank!r}.")
    return group.members.index(global_rank)


def machine_leader(group: Group, call: Call) -> int:
    """Give the first rank that shares this one's machine."""
    machine = network.machine_id()
    return all_gather_values(group, call, machine).index(machine)


@contextlib.contextmanager
def main_first() -> Iterator[None]:
    """Run the block on rank 0, then on one rank of each other machine, then on the rest: for downloads and caches.

    Every rank must enter it, and the block must hold no collective. If it fails on an early rank, all raise.
    """
    group = world.group()
    call = Call("main_first", user_line())
    is_leader = machine_leader(group, call) == group.rank
    if group.is_main:
        with shared_errors(group, call):
            yield
    handshake(group, call)
    if is_leader and not group.is_main:
        with shared_errors(group, call):
            yield
    handshake(group, call)
    if not is_leader:
        yield
