"""Gathering against torch's own, and what a step's handshakes come to on many ranks."""

import statistics
from collections.abc import Iterator
from functools import cache, partial
from typing import Any
from unittest import mock

import psutil
import torch
import torch.distributed as dist
from torch import nn

import trainkit
from trainkit.comm.all_gather import hops
from trainkit.comm.unix_socket import Link

from .loops import PlainSyncBatchNorm
from .measure import Row, compare, in_turn, judged, peak_bytes, set_monitor, shown, versus


def records(count: int) -> list[dict[str, Any]]:
    return [{"id": k, "boxes": torch.rand(5 + k % 20, 4), "scores": torch.rand(5 + k % 20)} for k in range(count)]


def gather() -> Iterator[Row]:
    payloads = [
        ("a small dict", {"loss": 0.5, "step": 7, "example": "something"}, 400, 1.8),
        ("three small tensors", {name: torch.rand(8, 4) for name in "abc"}, 400, 3),
        ("1,000 records", records(1000), 9, 10),
        ("32 MB", torch.rand(8 * 2**20), 7, 5),
    ]
    for name, payload, rounds, target in payloads:
        contenders = {
            "torch": partial(dist.all_gather_object, [None] * dist.get_world_size(), payload),
            "all_gather_object": partial(trainkit.all_gather_object, payload),
            "gather": partial(trainkit.gather, payload),
        }
        yield from compare(
            f"gathering {name}", in_turn(contenders, rounds), "torch", {"all_gather_object": target}, faster=True
        )
    times = in_turn({f"{count:,}": partial(trainkit.gather, records(count)) for count in (1000, 10_000)}, 7)
    growth = statistics.median(times["10,000"]) / statistics.median(times["1,000"])
    yield Row("gathering 10,000 records", "gather", shown(times["10,000"]), f"{growth:.1f}x 1,000")
    mine = torch.ones(2**26 // dist.get_world_size())
    extra = max(trainkit.all_gather_object(peak_bytes(partial(trainkit.gather, mine)))) / 2**28
    yield Row(
        "gathering 256 MB in all",
        "gather",
        f"{extra * 256:.0f} MB more",
        f"{extra:.2f}x the result",
        judged(extra, most=1.5),
    )


@cache
def _stock() -> Any:
    """Make a gloo group as a script without trainkit would have it, whose threads aren't tuned."""
    return dist.new_group(backend="gloo")


def _listed(tensor: torch.Tensor, group: Any) -> torch.Tensor:
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor, group)
    return torch.cat(parts)


def calls_in_a_row() -> Iterator[Row]:
    """torch's calls run without the monitor's hooks, as in a script that doesn't use trainkit."""
    set_monitor(False)
    timed = partial(versus, together=True)
    small = {"loss": 0.5, "step": 7, "example": "something"}
    for name, obj, target in (
        ("a small dict", small, 12),
        ("100 records", records(100), 2),
        ("1,000", records(1000), 2),
    ):
        theirs = partial(dist.all_gather_object, [None] * dist.get_world_size(), obj, _stock())
        yield timed(
            f"all_gather_object of {name}",
            "torch's",
            theirs,
            partial(trainkit.all_gather_object, obj),
            target,
            calls=50 if obj is small else None,
        )
        theirs = partial(dist.broadcast_object_list, [obj], 0, _stock())
        yield timed(f"broadcast of {name}", "broadcast_object_list", theirs, partial(trainkit.broadcast, obj))
    for shape, target in (((16, 8), 3), ((256, 512), 1), ((2560, 512), 1)):
        rows = torch.rand(shape)
        ours = partial(trainkit.gather, rows)
        yield timed(
            f"gather of {list(shape)}",
            "dist.all_gather",
            partial(_listed, rows, _stock()),
            ours,
            target,
            calls=50 if target > 1 else None,
        )
    tuned, rows = "the same with tuned threads", torch.rand(16, 8)
    theirs = partial(dist.all_gather_object, [None] * dist.get_world_size(), small)
    yield timed(
        "all_gather_object of a small dict", tuned, theirs, partial(trainkit.all_gather_object, small), calls=50
    )
    yield timed("gather of [16, 8]", tuned, partial(_listed, rows, None), partial(trainkit.gather, rows), calls=50)
    yield timed("barrier", "torch's", partial(dist.barrier, _stock()), trainkit.barrier)

    def two_barriers() -> None:
        dist.barrier(_stock())
        dist.barrier(_stock())

    def main_first() -> None:
        with trainkit.main_first():
            pass

    yield timed("main_first", "two barriers", two_barriers, main_first)


def _summed(tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> torch.Tensor:
    dist.all_reduce(tensor, op, _stock())
    return tensor


def _reductions_of(rows: int) -> Iterator[Row]:
    timed, size = partial(versus, together=True), max(4, rows // 8)
    source, index = torch.rand(rows, 64), torch.randint(size, (rows,))
    of = f"of [{rows}, 64]"
    yield timed(f"all_reduce {of}", "torch's", lambda: _summed(source.clone()), lambda: trainkit.all_reduce(source))
    yield timed(
        f"Mean.reduce {of}",
        "two all-reduces",
        lambda: _summed(source.sum(0)) / _summed(torch.tensor(rows)),
        lambda: trainkit.Mean(source.sum(0), rows).reduce(),
    )
    yield timed(
        f"all_index_add {of}",
        "index_add_ and all-reduce",
        lambda: _summed(torch.zeros(size, 64).index_add_(0, index, source)),
        lambda: trainkit.all_index_add(size, index, source),
    )

    def largest() -> torch.Tensor:
        own = torch.full((size, 64), -torch.inf).scatter_reduce_(0, index[:, None].expand_as(source), source, "amax")
        return _summed(own, dist.ReduceOp.MAX).nan_to_num_(neginf=0)

    ours = partial(trainkit.all_index_reduce, size, index, source, "amax")
    yield timed(f"all_index_reduce {of}", "scatter_reduce_ and all-reduce", largest, ours)


def reductions() -> Iterator[Row]:
    set_monitor(False)
    for rows in (16, 4096, 40_960):
        yield from _reductions_of(rows)

    def equals_rank_0s(model: nn.Module) -> bool:
        own = nn.utils.parameters_to_vector(model.parameters()).detach()
        dist.broadcast(mains := own.clone(), 0, _stock())
        return bool(_summed(torch.tensor(int(own.equal(mains))), dist.ReduceOp.MIN))

    for width in (32, 512, 1620):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(10)))
        theirs, ours = partial(equals_rank_0s, model), partial(trainkit.check_replicas, model)
        yield versus(f"check_replicas of 10 layers of {width}", "a broadcast", theirs, ours, together=True)


def batchnorm() -> Iterator[Row]:
    """Forward and backward. torch's SyncBatchNorm needs GPUs."""
    set_monitor(False)

    def step(layer: nn.Module, x: torch.Tensor) -> None:
        layer(x).backward(x.detach())

    for shape in ((4, 16, 4, 4), (8, 64, 32, 32), (80, 64, 32, 32)):
        x = torch.randn(shape, requires_grad=True)
        layers = (
            PlainSyncBatchNorm(shape[1]),
            trainkit.sync_batchnorm(nn.BatchNorm2d(shape[1])),
            nn.BatchNorm2d(shape[1]),
        )
        plain, ours, local = (partial(step, layer, x) for layer in layers)
        yield versus(f"SyncBatchNorm on {list(shape)}", "a layer on torch's all-reduce", plain, ours, together=True)
        yield versus(f"SyncBatchNorm on {list(shape)}", "a local layer", local, ours, together=True)._replace(target="")


def sent() -> Iterator[Row]:
    """Count the bytes that go into the Unix socket, with those that the process writes for gloo."""
    tensor, calls = torch.ones(8), 1000
    before = psutil.Process().io_counters().write_chars
    with mock.patch.object(Link, "send", autospec=True, side_effect=Link.send) as send:
        for _ in range(calls):
            trainkit.all_reduce(tensor)
    written = psutil.Process().io_counters().write_chars - before
    written += sum(8 + len(call.args[1]) for call in send.call_args_list)  # each message has its number
    each = max(trainkit.all_gather_object(written)) / calls
    yield Row("an all-reduce of 32 bytes", "what a rank sends", f"{each:,.0f} bytes", "", judged(each, most=2000))


def scale() -> Iterator[Row]:
    """Calculated from the handshake's own schedule, for a BatchNorm layer whose statistics go by NCCL."""
    message = 73
    for ranks in (2, 8, 64, 256, 1024):
        length = sum(hop.blocks for hop in hops(0, ranks)) * message
        figure = f"messages: {len(hops(0, ranks))}, KiB: {length / 1024:,.1f}"
        yield Row("what a rank sends in one handshake (calculated)", f"{ranks:,} ranks", figure)
