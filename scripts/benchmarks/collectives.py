"""Gathering against torch's own, and what a step's handshakes come to on many ranks."""

import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import psutil
import torch
import torch.distributed as dist

import trainkit
from trainkit.comm.all_gather import hops
from trainkit.comm.unix_socket import Link

from .measure import Row, compare, in_turn, judged, peak_bytes, shown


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
