"""Python objects between ranks. They are pickled, so the ranks must trust each other."""

import contextlib
import os
import socket
from collections.abc import Iterator
from typing import Any, TypeVar

from trainkit.comm import world
from trainkit.comm.calls import Call, user_line
from trainkit.comm.exchange import exchange, share, shared_errors
from trainkit.comm.packing import Packed, pack, unpack
from trainkit.comm.parcels import Parcels
from trainkit.errors import InputError

T = TypeVar("T")


def all_gather_object(obj: T) -> list[T]:
    """A copy of every rank's object, in rank order. Every rank must call it, from any line.

    Tensors come without gradients, and one from a GPU arrives on this rank's device.
    """
    call = Call("all_gather_object", user_line())
    with shared_errors(call):
        packed = pack(obj, "obj")
    parcels = Parcels(call, packed.stream, packed.buffers)
    received = enumerate(zip(parcels.notes, parcels.receive()))
    return [unpack(stream, buffers, copy=rank == parcels.link.rank) for rank, (stream, buffers) in received]


def broadcast(obj: T, src: int = 0) -> T:
    """A copy of rank `src`'s object, on every rank. Every rank must call it; the others' `obj` is ignored."""
    call, rank = Call(f"broadcast(src={src})", user_line()), world.link().rank
    with shared_errors(call):
        require_rank(src, "src")
        packed = pack(obj, "obj") if rank == src else Packed(None, [], [])
    parcels = Parcels(call, packed.stream, packed.buffers)
    return unpack(parcels.notes[src], parcels.receive(src=src)[src], copy=rank == src)


def require_rank(value: Any, name: str) -> None:
    size = world.link().size
    if not hasattr(value, "__index__") or not 0 <= value < size:
        raise InputError(f"{name} must be a rank from 0 to {size - 1}, not {value!r}.")


def machine_leaders(call: Call) -> list[int]:
    """For each rank, the first rank that shares its machine: its kernel and, in containers, its processes."""
    machine = [socket.gethostname()]
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        machine += [boot.read(), os.readlink("/proc/self/ns/pid")]
    first: dict[str, int] = {}
    return [first.setdefault(name, rank) for rank, name in enumerate(share(call, " ".join(machine)))]


@contextlib.contextmanager
def main_first() -> Iterator[None]:
    """Run the block on rank 0, then on one rank of each other machine, then on the rest: for downloads and caches.

    Every rank must enter it, and the block must hold no collective. If it fails on an early rank, all raise.
    """
    call, rank = Call("main_first", user_line()), world.link().rank
    leader = machine_leaders(call)[rank]
    turn = 0 if rank == 0 else 1 if rank == leader else 2
    for _ in range(turn):
        exchange(call)
    with shared_errors(call) if turn < 2 else contextlib.nullcontext():
        yield
    for _ in range(turn, 2):
        exchange(call)
