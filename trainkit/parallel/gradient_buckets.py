"""Launches DDP's gradient all-reduces in the same order, relative to trainkit's collectives, on every rank.

Two NCCL communicators can deadlock unless all ranks use them in one order. DDP launches a bucket of gradients as soon
as this rank has them. A rank with a filler, or one that left a parameter out, gets there later than the others, and in
between lie the collectives of BatchNorm's backward pass.

So a ready bucket is held, and the rank joins the others' next handshake. After each handshake, all ranks launch the
buckets that all of them hold. In an even step that is at once, and the all-reduce overlaps with the backward pass.

No rank then waits for another except in a handshake, so on any backend this also lets them abandon a backward pass.
"""

import functools
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from trainkit import compat
from trainkit.comm.calls import REACH_LOSS, Call
from trainkit.comm.group import Group
from trainkit.comm.handshake import handshake, join_next_handshake

_BUCKET = Call("a bucket of DDP's gradients")
_END = Call("the end of the backward pass", remedy=REACH_LOSS)


class _Reduction(NamedTuple):
    work: dist.Work
    gradients: Tensor
    result: torch.futures.Future[Tensor]  # what DDP waits for


class Buckets:
    """A communication hook for `ddp`. Set `must_agree` alike on all ranks, before each backward pass."""

    def __init__(self, group: Group, ddp: DistributedDataParallel) -> None:
        self.group = group
        self.must_agree = False  # whether this backward pass may have collectives of ours
        self._running: list[_Reduction] = []
        ddp.register_comm_hook(None, self._on_ready)

    @staticmethod
    def can_order(group: Group, ddp: DistributedDataParallel) -> bool:
        """Tell whether the hook is free and DDP launches no collectives of its own, which could overtake buckets."""
        launches_more = ddp.find_unused_parameters or ddp.static_graph
        is_ours = ddp.process_group is group.torch_group and not compat.comm_hook(ddp)
        return is_ours and not launches_more

    def discard(self) -> None:
        """Drop an abandoned backward pass's buckets. What was launched was launched by all ranks, and will finish."""
        self.group.held.clear()
        for reduction in self._running:
            reduction.work.wait()
        self._running.clear()

    @compat.uncompiled
    def _on_ready(self, _state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        gradients = bucket.buffer()
        on_gpu: list[int | str | torch.device] = [gradients.device] if gradients.is_cuda else []
        result: torch.futures.Future[Tensor] = torch.futures.Future(devices=on_gpu)
        launch = functools.partial(self._launch, gradients, result)
        if self.must_agree:
            self.group.held.append(launch)
        else:
            launch()
        if bucket.is_last():
            compat.after_backward(self._finish)  # DDP adds its own wait for the results just after this
        elif self.must_agree:
            join_next_handshake(self.group, _BUCKET)
        return result

    def _launch(self, gradients: Tensor, result: torch.futures.Future[Tensor]) -> None:
        gradients.mul_(1 / self.group.size)
        work = dist.all_reduce(gradients, group=self.group.torch_group, async_op=True)
        self._running.append(_Reduction(work, gradients, result))

    def _finish(self) -> None:
        if self.must_agree:
            handshake(self.group, _END)  # all ranks now hold all that is left
        for work, gradients, result in self._running:
            work.wait()  # on NCCL it orders the streams, and doesn't hold up the host
            result.set_result(gradients)
        self._running.clear()
