"""`Group`: a set of ranks, and trainkit's private connections between them.

Handshakes travel on a Unix socket within a machine, and on gloo between machines. gloo also carries CPU tensors, and
NCCL carries GPU tensors. All are separate from torch's default process group, so nothing sent here can pair up with a
collective of DDP's or the user's. These methods only move bytes: `handshake.py` makes sure that the ranks agree first.
"""

import functools
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from trainkit import compat
from trainkit import device as devices
from trainkit.comm import all_gather, launch_order, network, unix_socket
from trainkit.comm.calls import ONE_THREAD, Call
from trainkit.comm.notices import warn_once
from trainkit.comm.trace import Trace, Wait
from trainkit.errors import InputError, name_ranks

Reduction = Literal["sum", "max", "min"]
_REDUCTIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_MESSAGES, _DATA, _GREETING = range(3)  # gloo's tags
_wait = dist.Work.wait  # as it is before the monitor wraps it: `waiting_in` says more


class PeerBuffer(NamedTuple):
    peer: int
    data: Tensor  # flat, of bytes


class Group:
    shares_failures = True  # an exception on the way into a collective is sent in its handshake

    def __init__(
        self,
        rank: int = 0,
        size: int = 1,
        device: torch.device | None = None,
        torch_group: dist.ProcessGroup | None = None,
    ) -> None:
        self.rank = rank
        self.size = size
        self.members = list(range(size))  # their global ranks, which arguments and reports use
        self.label = ""  # that follows a call's name in reports
        self.subgroups: dict[dist.ProcessGroup, Group] = {}
        self.message_size = all_gather.message_size(size)
        self.needs_handshakes = size > 1
        self.carried: list[Sequence[Tensor]] = []  # by rank; see `carry`
        self.device = device  # as `init` chose it
        self.torch_group = torch_group  # of the same ranks: the one that DDP and the user call
        self.trace = Trace()
        self.handshakes = self.trace.channel("trainkit", self.members)  # its length is the same on every rank
        # Launches on `torch_group` that wait until all ranks have them ready. See parallel/gradient_buckets.py.
        self.held: list[Callable[[], None]] = []
        # Asked on every rank when their calls differ. True: it has resolved something, and they try again.
        self.mediator: Callable[[Call], bool] | None = None
        # Whether, at the last handshake, all ranks had launched equally many collectives on `torch_group`'s NCCL.
        self.launches_match = True
        # Set from a handshake until its tensors have moved. The other ranks then wait for those, and for no handshake.
        self.owes_tensors = False

        # For the watchdog.
        self.rounds = 0  # completed
        self.seconds_waited = 0.0  # in all rounds
        self.waiting_in: Call | None = None
        self.waiting_thread = 0
        self.connecting_to = ""
        self.last_on_gpu: Call | None = None
        self.raw_before_last_on_gpu = 0

        self._links: dict[int, unix_socket.Link] = {}  # by peer
        self._turn = threading.RLock()
        self._connected = {rank}
        self._nccl: dist.ProcessGroup | None = None
        self._their_nccl: dist.ProcessGroup | None = None
        self._nccl_is_open = False

    @functools.cached_property
    def _messages(self) -> all_gather.Messages:
        return all_gather.Messages(self.rank, self.size, self.message_size)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def has_nccl(self) -> bool:
        return self._nccl is not None

    @property
    def is_connected(self) -> bool:
        return self.size == 1 or len(self._connected) > 1

    def connect(self, store: dist.Store) -> None:
        """Connect to this rank's partners in a handshake. Every rank must call it. Other pairs wait until they talk."""
        self._store = store
        with _Waiting(self, Call("trainkit's first collective")):
            self._listen()
            self._greet_partners()

    def _listen(self) -> None:
        self._gloo: Any
        self._gloo, place = network.listen(dist.PrefixStore("gloo", self._store), self.rank, self.size)
        self._address = f"rank {self.members[self.rank]} {place}"
        self._store.set(f"address/{self.rank}", self._address)

    def _greet_partners(self) -> None:
        partners = {peer for hop in all_gather.hops(self.rank, self.size) for peer in (hop.destination, hop.source)}
        self._greet(partners)
        for peer in sorted(partners):
            link = unix_socket.link(self.rank < peer, functools.partial(self._trade, peer), self._messages.longest)
            if link is not None:
                self._links[peer] = link

    def _trade(self, peer: int, sent: bytes) -> bytes:
        heard = bytearray(len(sent))
        self._swap_on_gloo(memoryview(bytearray(sent)), peer, memoryview(heard), peer, _GREETING)
        return bytes(heard)

    def create_nccl_group(self, torch_group: dist.ProcessGroup, timeout: float) -> None:
        """Make an NCCL group of our own, if torch's group uses NCCL. Every rank must call it."""
        self.torch_group = torch_group
        if self.size == 1 or not compat.uses_nccl():
            return
        own = bytes([launch_order.IS_SET_IN_TIME])
        if not all(row[0] for row in self.all_gather_bytes(Call("trainkit's first collective"), own, [1] * self.size)):
            warn_once(launch_order.TOO_LATE)
            return
        self._their_nccl = compat.nccl_backend(torch_group)
        self._nccl = cast(dist.ProcessGroup, dist.new_group(backend="nccl", timeout=timedelta(seconds=timeout)))

    def owns(self, torch_group: dist.ProcessGroup) -> bool:
        """Tell whether a collective that is launched on it now is trainkit's own."""
        subgroup = self.subgroups.get(torch_group)
        return torch_group is self._nccl or (subgroup is not None and subgroup.waiting_in is not None)

    def in_a_call(self) -> "Group":
        """Give the subgroup in whose collective this rank is waiting, or else this group."""
        return next((group for group in self.subgroups.copy().values() if group.waiting_in), self)

    def waits(self) -> list[Wait]:
        """Say what the other ranks must have begun before this one's call can end."""
        return [Wait(self.handshakes.name, self.handshakes.length)]

    def name_ranks(self, ranks: Iterable[int]) -> str:
        return name_ranks(self.members[rank] for rank in ranks)

    def close(self) -> None:
        """Let go of the store, whose port the program may want again."""
        while self.subgroups:
            self.subgroups.popitem()[1].close()
        while self._links:
            self._links.popitem()[1].close()
        self._store = self._gloo = self._nccl = self._their_nccl = self.torch_group = None  # type: ignore[assignment]

    def set_nccl_timeout(self, seconds: float) -> None:
        if self._nccl is not None:
            compat.set_timeout(self._nccl, seconds)

    def raw_nccl_launches(self) -> int:
        """Tell how many collectives this rank has launched on the NCCL of torch's group."""
        return 0 if self._their_nccl is None else compat.raw_collectives(self._their_nccl)

    def arrival_gpu(self) -> torch.device:
        """Say where a tensor from another rank's GPU arrives."""
        if self.device is not None:
            return self.device
        return devices.current_gpu() if torch.cuda.is_available() else devices.CPU

    def _greet(self, peers: Iterable[int]) -> None:
        """Make the missing connections. Each rank takes its peers in ascending order, so none wait in a ring."""
        for peer in sorted(set(peers) - self._connected):
            self._store.wait([f"address/{peer}"], network.FOREVER)
            self.connecting_to = self._store.get(f"address/{peer}").decode()
            try:
                self._trade(peer, b"1")
            except RuntimeError as error:
                problem = f"{self._address} can't connect to {self.connecting_to}."
                raise InputError(f"{problem}\n{network.CHOOSE_INTERFACE}\ngloo said: {error}") from None
            finally:
                self.connecting_to = ""
            self._connected.add(peer)

    def take_turn(self, call: Call) -> None:
        """Keep other threads out, until `end_turn`."""
        if not self._turn.acquire(blocking=False):
            raise InputError(f"{call.label}: another thread is in a collective already. {ONE_THREAD}")

    def end_turn(self) -> None:
        self._turn.release()

    def _swap_on_gloo(
        self, sent: memoryview, destination: int, received: memoryview, source: int, tag: int = _MESSAGES
    ) -> None:
        """Send and receive at once. An empty side is left out."""
        departure = self._gloo.send([torch.frombuffer(sent, dtype=torch.uint8)], destination, tag) if sent else None
        if received:
            _wait(self._gloo.recv([torch.frombuffer(received, dtype=torch.uint8)], source, tag))
        if departure is not None:
            _wait(departure)

    def _swap(self, sent: memoryview, destination: int, received: memoryview, source: int) -> None:
        """Make one hop of a handshake, on a Unix socket where there is one."""
        outward, inward = self._links.get(destination), self._links.get(source)
        if outward:
            outward.send(sent)
        if not (outward and inward):
            self._swap_on_gloo(sent[:0] if outward else sent, destination, received[:0] if inward else received, source)
        if inward:
            inward.receive(received)

    def carry(self, tensors: Sequence[Tensor], is_summand: bool) -> bool:
        """Send tensors beside the next message, into every rank's `carried`. Only a virtual group can."""
        return False

    def swap_messages(self, call: Call, message: bytes) -> np.ndarray:
        """Give every rank's message, as a row of bytes. Any two of up to `message_size` can meet safely."""
        with _Waiting(self, call):
            self.trace.add(self.handshakes, self.waiting_thread)
            if not self.is_connected:
                self._connect_in_a_handshake()
            return self._messages.all_gather(message, self._swap)

    def _connect_in_a_handshake(self) -> None:
        """Make the first connections, which only a `Subgroup` leaves until now."""

    def all_gather_bytes(self, call: Call, mine: bytes, lengths: list[int]) -> list[memoryview]:
        """Give every rank's bytes, by way of the same few partners as the messages."""
        with _Waiting(self, call):
            return all_gather.all_gather_blocks(self.rank, mine, lengths, self._swap_on_gloo)

    def note_gpu_call(self, call: Call) -> None:
        self.last_on_gpu = call
        self.raw_before_last_on_gpu = self.raw_nccl_launches()

    def open_nccl(self, device: torch.device) -> None:
        """Connect NCCL before its first use. Every rank must call it, since all must join the first operation."""
        if not self._nccl_is_open:
            dist.all_reduce(torch.zeros(1, device=device), group=self._nccl)
            self._nccl_is_open = True

    def transfer(self, call: Call, sends: list[PeerBuffer], receives: list[PeerBuffer]) -> None:
        """Move buffers between pairs of ranks. Both ends list them in the same order."""
        with _Waiting(self, call):
            self._greet(peer for peer, data in [*sends, *receives] if data.is_cpu)
            members, nccl = self.members, self._nccl
            on_gpu = [dist.P2POp(dist.irecv, data, members[peer], nccl) for peer, data in receives if data.is_cuda]
            on_gpu += [dist.P2POp(dist.isend, data, members[peer], nccl) for peer, data in sends if data.is_cuda]
            works = dist.batch_isend_irecv(on_gpu) if on_gpu else []
            works += [self._gloo.recv([data], peer, _DATA) for peer, data in receives if data.is_cpu]
            works += [self._gloo.send([data], peer, _DATA) for peer, data in sends if data.is_cpu]
            for work in works:
                work.wait()  # on NCCL this orders the streams and doesn't hold up the host

    def broadcast(self, call: Call, data: Tensor, src: int) -> None:
        with _Waiting(self, call):
            if data.is_cuda:
                dist.broadcast(data, self.members[src], group=self._nccl)
            else:
                self._gloo.broadcast(data, src).wait()

    def all_gather_on_gpu(self, call: Call, outputs: list[Tensor], data: Tensor) -> None:
        with _Waiting(self, call):
            dist.all_gather(outputs, data, group=self._nccl)

    def stack_on_gpu(self, call: Call, row: Tensor) -> Tensor:
        rows = row.new_empty(self.size * len(row))
        with _Waiting(self, call):
            compat.all_gather_into_one(rows, row, self._nccl)
        return rows.view(self.size, -1)

    def all_reduce(self, call: Call, data: Tensor, reduction: Reduction) -> None:
        with _Waiting(self, call):
            if data.is_cuda:
                dist.all_reduce(data, _REDUCTIONS[reduction], group=self._nccl)
            else:
                options = dist.AllreduceOptions()
                options.reduceOp = _REDUCTIONS[reduction]  # type: ignore[assignment]
                self._gloo.allreduce([data], options).wait()


class _Waiting:
    """In here, the rank waits for the others, and the watchdog can see in which call."""

    def __init__(self, group: Group, call: Call) -> None:
        self.group = group
        self.call = call

    def __enter__(self) -> None:
        group = self.group
        group.take_turn(self.call)
        group.waiting_thread = compat.responsible_thread()
        group.waiting_in = self.call
        self.began = time.perf_counter()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        group = self.group
        if kind is None:
            group.owes_tensors = False
        group.seconds_waited += time.perf_counter() - self.began
        group.rounds += 1
        group.waiting_in = None
        group.end_turn()
