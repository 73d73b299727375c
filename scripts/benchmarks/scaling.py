"""What must stay flat as jobs grow: the host's work beside NCCL, a save's delay, and a resume's reading."""

import logging
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import trainkit
from trainkit import world
from trainkit.checkpoint.manager import CheckpointManager
from trainkit.comm import rows
from trainkit.comm.calls import Call
from trainkit.comm.group import Group, Reduction
from trainkit.parallel.fsdp import whole

from .measure import Row, in_turn, judged, shown


class StoodIn(Group):
    """A rank whose peers all send what it does. Their messages are copied in, and NCCL takes the host no time."""

    has_nccl = True

    def _swap(self, sent: memoryview, destination: int, received: memoryview, source: int) -> None:
        received[: len(sent)] = sent

    _swap_on_gloo = _swap

    def open_nccl(self, device: torch.device) -> None:
        pass

    def stack_on_gpu(self, call: Call, row: Tensor) -> Tensor:
        """Two rows stand for all, since a GPU would do the arithmetic on them."""
        return torch.stack([row, row])

    def all_reduce(self, call: Call, data: Tensor, reduction: Reduction) -> None:
        pass


def _step(model: nn.Module, group: Group) -> None:
    with (
        mock.patch.multiple(world, microbatch_group=lambda _: group, is_alone=lambda: False),
        mock.patch.object(rows, "_is_for_nccl", lambda *_: True),
    ):
        model(torch.ones(2, 64, requires_grad=True)).sum().backward()


def layers() -> Iterator[Row]:
    if not trainkit.init().is_main:
        return
    model = trainkit.sync_batchnorm(nn.Sequential(*(nn.BatchNorm1d(64) for _ in range(20))))
    steps = {f"{size:,} ranks": partial(_step, model, StoodIn(0, size)) for size in (8, 1024)}
    times = in_turn(steps, rounds=40, together=False)
    few, many = (statistics.median(seconds) for seconds in times.values())
    work = "host time of 20 synchronised layers"
    yield Row(work, "8 ranks", shown(times["8 ranks"]), "", judged(1e3 * few, most=8, unit=" ms"))
    yield Row(
        work, "1,024 ranks", shown(times["1,024 ranks"]), f"{many / few:.2f}x as long", judged(many / few, most=3)
    )


class _Gigabyte:
    def __init__(self) -> None:
        self.tensors = {
            name: {str(k): torch.rand(2**21) for k in range(count)}
            for name, count in (("model", 43), ("optimizer", 85))
        }

    def state_dict(self) -> dict[str, Any]:
        return {"step": 1, "recipe": {}, "best": None, **whole(Group(), self.tensors)}


def saving() -> Iterator[Row]:
    if not trainkit.init().is_main:
        return
    held, entire = [], []
    with tempfile.TemporaryDirectory() as folder, world.alone():
        checkpoints = CheckpointManager(Group(), Path(folder))
        state = _Gigabyte()
        for _ in range(3):
            began = time.perf_counter()
            checkpoints.save(state.state_dict)
            held.append(time.perf_counter() - began)
            checkpoints.finish()
            entire.append(time.perf_counter() - began)
    share = statistics.median(held) / statistics.median(entire)
    yield Row("saving 1 GB", "the whole write", shown(entire))
    yield Row("saving 1 GB", "training is held up", shown(held), f"{share:.2f} of it", judged(share, most=0.25))


def stream() -> Iterator[Row]:
    import datasets

    logging.disable(logging.INFO)
    read = []

    def note(row: dict[str, int]) -> dict[str, int]:
        read.append(row["k"])
        return row

    def loader() -> trainkit.Loader:
        return trainkit.Loader(datasets.Dataset.from_dict({"k": range(2000)}).to_iterable_dataset(8).map(note), 10)

    first, second = loader(), loader()
    for _ in zip(range(150), first):
        pass
    second.load_state_dict(first.state_dict())
    read.clear()
    next(iter(second))
    again = sum(k < 1500 for k in read)
    yield Row(
        "resuming a Hugging Face stream at item 1,500", "Loader", f"{again} read again", "", judged(again, most=0)
    )
