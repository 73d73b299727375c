"""Training loops on one model, data and logging: by hand, with Fabric, with Accelerate, and with trainkit."""

import functools
import itertools
import json
import logging
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from torch.utils.tensorboard import SummaryWriter

import trainkit
from trainkit_recipes.fpn import FPN

from .measure import Row, compare, judged, slowest

ADAMW = functools.partial(torch.optim.AdamW, lr=1e-3, fused=True)
WARM_UP = 2  # steps of each run that aren't timed


def constant(optimizer: torch.optim.Optimizer) -> Any:
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)


class Timed(trainkit.Recipe):
    """Every contender calls `loss` once a step, so the times between the calls are whole steps."""

    batch_size: int
    stamps: list[float]
    ours = False  # whether trainkit's loop is running

    def loss(self, model: Any, batch: Any) -> Any:
        self.stamps.append(time.perf_counter())
        return self.objective(model, batch)

    def objective(self, model: Any, batch: Any) -> Any:
        raise NotImplementedError


class Tiny(Timed):
    batch_size = 64

    def dataset(self, split: str) -> Any:
        return [(torch.randn(32), torch.randn(1)) for _ in range(64 * 100)] if split == "train" else None

    def collate(self, samples: list[Any]) -> Any:
        return super().collate(samples) if self.ours else torch.utils.data.default_collate(samples)

    def model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))

    def objective(self, model: Any, batch: Any) -> Any:
        return nn.functional.mse_loss(model(batch[0]), batch[1])


class TinyWithSeeding(Tiny):
    """trainkit seeds the generators for each sample of a data set that might draw from them, which a list can't."""

    def dataset(self, split: str) -> Any:
        samples = super().dataset(split)
        return samples and torch.utils.data.Subset(samples, range(len(samples)))


class Skewed(Timed):
    """Log-normal sizes with sigma 1, four samples a rank."""

    batch_size = 8
    sizes = np.random.RandomState(0).lognormal(6.5, 1, 8 * (50 + WARM_UP)).astype(int) + 1

    def dataset(self, split: str) -> Any:
        return [torch.ones(size, 16) for size in self.sizes] if split == "train" else None

    def cost(self, split: str) -> Any:
        return self.sizes

    def collate(self, samples: list[Any]) -> Any:
        return torch.cat(samples)

    def model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(16, 128), *[nn.Linear(128, 128), nn.Tanh()] * 6, nn.Linear(128, 1))

    def objective(self, model: Any, batch: Any) -> Any:
        return model(batch).square().mean()


class Detection(Timed):
    """The fpn recipe's model on 256 x 192 images."""

    batch_size = 8

    def __init__(self) -> None:
        self.fpn = FPN()
        self.fpn.load_state_dict({"classes": ["a", "b", "c"]})

    def dataset(self, split: str) -> Any:
        target = {"boxes": torch.tensor([[20.0, 30, 90, 80], [100, 60, 140, 170]]), "labels": torch.tensor([0, 2])}
        sample = {"image": torch.randint(0, 256, (3, 192, 256), dtype=torch.uint8), "target": target}
        return [sample] * 200 if split == "train" else None

    def collate(self, samples: list[Any]) -> Any:
        return self.fpn.collate(samples)

    def model(self) -> nn.Module:
        self.fpn.pad = "batch" if self.ours else "rank"
        return self.fpn.model()

    def objective(self, model: Any, batch: Any) -> Any:
        losses = self.fpn.loss(model, batch)
        return losses if self.ours else sum(mean.total / max(1, mean.count) for mean in losses.values())


def with_trainkit(work: Timed, steps: int, out: Path, **settings: Any) -> None:
    work.ours = True
    trainkit.fit(work, out, ADAMW, constant, batch_size=work.batch_size, steps=steps, checkpoint_every=0, **settings)
    work.ours = False


def with_peer(name: str, work: Timed, steps: int, out: Path) -> None:
    """One loop for all three. Each prepares the model and data, runs backward and averages the loss in its own way."""
    model, dataset, size = work.model(), work.dataset("train"), dist.get_world_size()
    optimizer = ADAMW(model.parameters())
    batches = functools.partial(DataLoader, dataset, work.batch_size // size, collate_fn=work.collate)
    backward: Callable[[Any], None]
    if name == "by hand":
        device = trainkit.init().device
        model, loader = DistributedDataParallel(model.to(device)), batches(sampler=DistributedSampler(dataset))
        backward = torch.Tensor.backward

        def mean(loss: torch.Tensor) -> Any:
            dist.all_reduce(loss)
            return loss / size

    elif name == "Fabric":
        model, optimizer = _fabric().setup(model, optimizer)
        loader, backward, mean = (
            _fabric().setup_dataloaders(batches(shuffle=True)),
            _fabric().backward,
            _fabric().all_reduce,
        )
    else:
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True)
        model, optimizer, loader = accelerator.prepare(model, optimizer, batches(shuffle=True))
        backward, mean = accelerator.backward, functools.partial(accelerator.reduce, reduction="mean")
    scheduler, is_main = constant(getattr(optimizer, "optimizer", optimizer)), dist.get_rank() == 0
    with SummaryWriter(out) as writer, open(out / f"metrics-{dist.get_rank()}.jsonl", "w") as file:
        for step, batch in zip(range(steps), itertools.chain.from_iterable(itertools.repeat(loader))):
            optimizer.zero_grad()
            backward(loss := work.loss(model, batch))
            optimizer.step()
            scheduler.step()
            value = mean(loss.detach()).item()
            if is_main:
                writer.add_scalar("train/loss", value, step)
                file.write(json.dumps({"step": step, "train/loss": value}) + "\n")


@functools.cache
def _fabric() -> Any:
    from lightning_fabric import Fabric

    logging.getLogger("lightning_fabric").setLevel(logging.ERROR)
    fabric = Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy="ddp")
    fabric.launch()
    return fabric


def race(
    work: Timed, ours: dict[str, dict[str, Any]], steps: int, rounds: int, each_step: bool = False
) -> dict[str, list[float]]:
    """Seconds a step: the mean of each run, or with `each_step` every step's own. The contenders take turns."""
    contenders = {name: functools.partial(with_peer, name) for name in ("by hand", "Fabric", "Accelerate")}
    contenders |= {name: functools.partial(with_trainkit, **settings) for name, settings in ours.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    logging.disable(logging.INFO)
    for _, (name, contender) in itertools.product(range(rounds), contenders.items()):
        with tempfile.TemporaryDirectory() as folder:
            work.stamps = []
            torch.manual_seed(0)
            contender(work, WARM_UP + steps, Path(trainkit.broadcast(folder)))
            gaps = np.diff(work.stamps[WARM_UP - 1 :]).tolist()
            times[name] += slowest(gaps if each_step else [statistics.mean(gaps)])
    return times


def _against_the_best(work: str, times: dict[str, list[float]], peers: list[str], least: float) -> Row:
    ratio = min(statistics.median(times[peer]) for peer in peers) / statistics.median(times["trainkit"])
    return Row(
        work,
        f"against the best of the {len(peers)} above",
        "",
        f"{ratio:.2f}x as fast",
        judged(ratio, least=least),
    )


def tiny() -> Iterator[Row]:
    times = race(Tiny(), {"trainkit": {}}, steps=400, rounds=5)
    yield from compare("tiny MLP step", times, "by hand", {"trainkit": 1.25})
    yield _against_the_best("tiny MLP step", times, ["Fabric", "Accelerate"], 1)


def seeding() -> Iterator[Row]:
    times = race(TinyWithSeeding(), {"trainkit": {}}, steps=400, rounds=3)
    yield from compare("tiny MLP step, from a Dataset class", times, "by hand", {})


def skewed() -> Iterator[Row]:
    times = race(Skewed(), {"trainkit": {}}, steps=50, rounds=3)
    yield from compare("skewed samples, a step", times, "by hand", {}, faster=True)
    yield _against_the_best("skewed samples, a step", times, ["by hand", "Fabric", "Accelerate"], 1.15)


def fpn() -> Iterator[Row]:
    local, synchronised = "trainkit, local BatchNorm", "trainkit, SyncBatchNorm"
    times = race(Detection(), {local: {"sync_bn": False}, synchronised: {}}, steps=4, rounds=6, each_step=True)
    yield from compare("fpn step", times, "by hand", {local: 1.03, synchronised: 1.2})
    ratio = statistics.median(times[synchronised]) / statistics.median(times[local])
    yield Row("fpn step", "SyncBatchNorm against local", "", f"{ratio:.2f}x as long", judged(ratio, most=1.2))
