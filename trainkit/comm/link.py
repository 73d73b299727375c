"""trainkit's own connections to the other ranks: gloo for signatures and CPU data, NCCL for GPU data.

They are private, so nothing sent here can pair with a collective of DDP's or the user's.
"""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from trainkit.comm import compat
from trainkit.comm.calls import Call

Transfers = list[tuple[int, torch.Tensor]]  # (the other rank, a flat tensor of bytes)
_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_FOREVER = timedelta(days=30)  # the watchdog keeps the time


def frame_size(ranks: int) -> int:
    """Bytes in a rank's frame. 16 KiB travels as fast as 1 byte; frames shrink so that large jobs stay cheap."""
    return max(512, min(2**14 + 256, 2**18 // ranks))


def hops(ranks: int) -> list[tuple[int, int]]:
    """Bruck's all-gather, as (distance to the partners, frames passed). It has log2(ranks) hops."""
    return [(1 << k, min(1 << k, ranks - (1 << k))) for k in range((ranks - 1).bit_length())]


@contextlib.contextmanager
def patient_threads() -> Iterator[None]:
    """Threads started in here don't preempt others when they wake.

    gloo's network thread spins on a lock that the sending thread holds. Where it has taken that thread's
    core, both lose a time slice, which makes a small exchange several times slower on busy cores.
    """
    changed = False
    with contextlib.suppress(AttributeError, OSError):  # Linux only
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


class Link:
    def __init__(self, rank: int = 0, size: int = 1, group: Any = None) -> None:
        self.rank, self.size, self.group = rank, size, group
        self.frame_size = frame_size(size)
        self.rounds = 0  # completed; the watchdog reads it as progress
        self.count = 0  # checked exchanges so far: the same number on every rank
        self.waiting: Call | None = None
        self.step: int | None = None  # the training step, for reports
        self.has_nccl = size > 1 and compat.uses_nccl()
        self._nccl: Any = None
        self._nccl_ready = False

    def connect(self, store: dist.Store) -> None:
        with self.round(Call("trainkit's first collective")), patient_threads():
            self._gloo: Any = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), self.rank, self.size, _FOREVER)
        if self.has_nccl:
            self._nccl = dist.new_group(backend="nccl", timeout=_FOREVER)
        self._frames = memoryview(bytearray(self.size * self.frame_size))  # frame i is that of rank + i
        rows = torch.frombuffer(self._frames, dtype=torch.uint8).view(self.size, -1)
        self._hops = [
            ((self.rank - gap) % self.size, [rows[:n]], (self.rank + gap) % self.size, [rows[gap : gap + n]])
            for gap, n in hops(self.size)
        ]

    @contextlib.contextmanager
    def round(self, call: Call) -> Iterator[None]:
        self.waiting = call
        try:
            yield
        finally:
            self.rounds += 1
            self.waiting = None

    def swap_frames(self, call: Call, frame: bytes) -> list[memoryview]:
        """Every rank's frame, valid until the next call. Its fixed size lets any two calls meet safely."""
        self._frames[: len(frame)] = frame
        with self.round(call):
            for target, outgoing, source, incoming in self._hops:
                departure = self._gloo.send(outgoing, target, 0)
                self._gloo.recv(incoming, source, 0).wait()
                departure.wait()
        starts = [(rank - self.rank) % self.size * self.frame_size for rank in range(self.size)]
        return [self._frames[start : start + self.frame_size] for start in starts]

    def nccl(self, device: torch.device) -> Any:
        """The NCCL group. Every rank must ask for it at once, since all must join its first operation."""
        if not self._nccl_ready:
            dist.all_reduce(torch.zeros(1, device=device), group=self._nccl)
            self._nccl_ready = True
        return self._nccl

    def transfer(self, call: Call, sends: Transfers, receives: Transfers) -> None:
        """Move buffers between pairs of ranks. Both ends list them in the same order."""
        with self.round(call):
            on_gpu = [dist.P2POp(dist.irecv, data, peer, self._nccl) for peer, data in receives if data.is_cuda]
            on_gpu += [dist.P2POp(dist.isend, data, peer, self._nccl) for peer, data in sends if data.is_cuda]
            works = dist.batch_isend_irecv(on_gpu) if on_gpu else []
            works += [self._gloo.recv([data], peer, 1) for peer, data in receives if not data.is_cuda]
            works += [self._gloo.send([data], peer, 1) for peer, data in sends if not data.is_cuda]
            for work in works:
                work.wait()  # on NCCL this orders the streams and doesn't hold up the host

    def broadcast(self, call: Call, data: torch.Tensor, src: int) -> None:
        with self.round(call):
            if data.is_cuda:
                dist.broadcast(data, src, group=self._nccl)
            else:
                self._gloo.broadcast(data, src).wait()

    def all_gather_on_gpu(self, call: Call, outputs: list[torch.Tensor], data: torch.Tensor) -> None:
        with self.round(call):
            dist.all_gather(outputs, data, group=self._nccl)

    def all_reduce(self, call: Call, data: torch.Tensor, op: str) -> None:
        with self.round(call):
            if data.is_cuda:
                dist.all_reduce(data, _OPS[op], group=self.nccl(data.device))
            else:
                options = dist.AllreduceOptions()
                options.reduceOp = _OPS[op]  # type: ignore[assignment]
                self._gloo.allreduce([data], options).wait()
