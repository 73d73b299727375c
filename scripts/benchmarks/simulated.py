"""Counts on three simulated GPUs: a step's waits, and the memory that building an FSDP model takes."""

import itertools
import json
import logging
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

import trainkit
from tests.gpu import simulator

from .measure import Row, judged, outside_the_job

BLOCKS = 6
WIDTH = 3072  # so that torch's allocator doesn't round a shard up


class TwoLosses(trainkit.Recipe):
    def __init__(self) -> None:
        self.forward: list[int] = []
        self.backward: list[int] = []

    def dataset(self, split: str) -> Any:
        return torch.randn(6 * 30, 8) if split == "train" else None

    def model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))

    def loss(self, model: Any, batch: Any) -> Any:
        self.forward.append(simulator.syncs())
        output, is_chosen = model(batch).square(), batch[:, 0] > 0
        output.register_hook(lambda _: self.backward.append(simulator.syncs()))
        return {"one": output[:, 0].mean(), "other": trainkit.Mean((output[:, 1] * is_chosen).sum(), is_chosen.sum())}


class Blocks(TwoLosses):
    def model(self) -> nn.Module:
        torch.cuda.reset_peak_memory_stats()
        self.before = torch.cuda.memory_allocated()
        return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False)) for _ in range(BLOCKS)))

    def parameters(self, model: Any) -> Any:
        self.peak = torch.cuda.max_memory_allocated() - self.before
        return model.parameters()

    def loss(self, model: Any, batch: Any) -> Any:
        return model(batch.new_ones(1, WIDTH)).mean()


def _count() -> None:
    logging.disable(logging.INFO)
    trainkit.init()
    with tempfile.TemporaryDirectory() as own:
        folder = trainkit.broadcast(own)
        trainkit.fit(losses := TwoLosses(), f"{folder}/a", batch_size=6, clip_norm=1.0)
        trainkit.fit(blocks := Blocks(), f"{folder}/b", batch_size=3, steps=1, strategy="fsdp")
    after_ddps_own = slice(10, None)  # it times its first ten steps, with waits
    waits = statistics.mean(later - earlier for earlier, later in itertools.pairwise(losses.forward[after_ddps_own]))
    between = max(end - start for start, end in list(zip(losses.forward, losses.backward))[after_ddps_own])
    if trainkit.init().is_main:
        print(json.dumps([waits, between, blocks.peak / (4 * WIDTH**2)]))


def gpus() -> Iterator[Row]:
    if not trainkit.init().is_main:
        return
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3", "-m", __name__]
    command = [sys.executable, "-m", "tests.gpu.simulator.build", "3", *torchrun]
    waits, between, blocks = json.loads(subprocess.check_output(command, env=outside_the_job()).splitlines()[-1])
    work = "waits for the simulated GPU, with two losses"
    yield Row(work, "in a step", f"{waits:.2g}", "", judged(waits, most=1))
    yield Row(work, "between forward and backward", str(between), "", judged(between, most=0))
    work, most = f"device memory while FSDP builds {BLOCKS} blocks on 3 simulated GPUs", BLOCKS / 3 + 1
    yield Row(work, "trainkit", f"{blocks:.2f} blocks", "", judged(round(blocks, 1), most=most))


if __name__ == "__main__":
    _count()
