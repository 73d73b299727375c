"""Training loops on one model and data: by hand, with Fabric, Accelerate or Lightning's Trainer, and with trainkit."""

import cProfile
import functools
import itertools
import logging
import pstats
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, default_collate

import trainkit
from trainkit.train.recipe import defines
from trainkit_recipes.fpn import FPN

from .measure import Row, compare, judged, set_monitor, slowest

ADAMW = functools.partial(torch.optim.AdamW, lr=1e-3, fused=True)
PLAIN_SYNC = "by hand, with a plain synchronised layer"
COMPILED_BY_HAND = "by hand, compiled"
LIGHTNING = "Lightning's Trainer"
PEERS = ("by hand", "Fabric", "Accelerate", LIGHTNING)
WARM_UP = 2  # steps of each run that aren't timed


def constant(optimizer: torch.optim.Optimizer) -> Any:
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)


class Timed(trainkit.Recipe):
    """Every contender calls `loss` once a step, so the times between the calls are whole steps."""

    batch_size: int
    stamps: list[float]
    ours = False  # whether trainkit's loop is running

    def loss(self, model: Any, batch: Any) -> Any:
        self.stamp()
        return self.objective(model, batch)

    def stamp(self) -> None:
        self.stamps.append(time.perf_counter())

    def objective(self, model: Any, batch: Any) -> Any:
        raise NotImplementedError


class TinyWithoutACollate(Timed):
    batch_size = 64

    def dataset(self, split: str) -> Any:
        return [(torch.randn(32), torch.randn(1)) for _ in range(64 * 100)] if split == "train" else None

    def model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))

    def objective(self, model: Any, batch: Any) -> Any:
        return nn.functional.mse_loss(model(batch[0]), batch[1])


class Tiny(TinyWithoutACollate):
    """A recipe's own collate might drop samples, about which the ranks must ask each other in each step."""

    def collate(self, samples: list[Any]) -> Any:
        return super().collate(samples) if self.ours else default_collate(samples)


def collate_of(work: Timed) -> Any:
    return work.collate if defines(work, "collate") else default_collate


class Rows(torch.utils.data.Dataset):
    def __init__(self, samples: list[Any]) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, position: int) -> Any:
        return self.samples[position]


class TinyFromAClass(Tiny):
    """trainkit seeds a generator for each sample of a data set that might draw from it, which a list can't."""

    def dataset(self, split: str) -> Any:
        samples = super().dataset(split)
        return samples and Rows(samples)


class Counted(TinyFromAClass):
    """Counts the calls in the steps of its second and third epoch."""

    FIRST, LAST = 100, 300

    def stamp(self) -> None:
        self.stamps.append(0.0)
        if len(self.stamps) == self.FIRST:
            self.profile = cProfile.Profile()
            self.profile.enable()
        elif len(self.stamps) == self.LAST:
            self.profile.disable()

    def calls_in_a_step(self) -> float:
        return pstats.Stats(self.profile).total_calls / (self.LAST - self.FIRST)  # type: ignore[attr-defined]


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
        return losses if self.ours else sum(mean.total / max(1, mean.count) for mean in losses.loss.values())


class PlainSyncBatchNorm(nn.BatchNorm2d):
    """What one would write on torch's differentiable all-reduce."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        sums = torch.cat([x.sum((0, 2, 3)), x.square().sum((0, 2, 3)), x.new_full((1,), x.numel() // x.shape[1])])
        sums = torch.distributed.nn.all_reduce(sums)
        mean, square = (sums[:-1] / sums[-1]).chunk(2)
        variance = square - mean.square()
        assert self.running_mean is not None and self.running_var is not None
        self.running_mean.lerp_(mean.detach(), 0.1)
        self.running_var.lerp_(variance.detach(), 0.1)
        scale = self.weight * (variance + self.eps).rsqrt()
        return torch.addcmul((self.bias - mean * scale)[:, None, None], x, scale[:, None, None])


def with_trainkit(work: Timed, steps: int, out: Path, **settings: Any) -> None:
    work.ours = True
    if settings.get("compile"):  # or each step's stamp would make the compiler start again
        work.stamp = torch.compiler.disable(work.stamp)  # type: ignore[method-assign]
    trainkit.fit(work, out, ADAMW, constant, batch_size=work.batch_size, steps=steps, checkpoint_every=0, **settings)
    vars(work).pop("stamp", None)
    work.ours = False


def with_lightning(work: Timed, steps: int, out: Path) -> None:
    """It averages the loss over the ranks, and has no logger, progress bar or checkpoints."""
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = work.model()

        def training_step(self, batch: Any) -> Any:
            loss = work.loss(self.model, batch)
            self.log("loss", loss, sync_dist=True, batch_size=work.batch_size)
            return loss

        def configure_optimizers(self) -> Any:
            optimizer = ADAMW(self.parameters())
            return [optimizer], [{"scheduler": constant(optimizer), "interval": "step"}]

    size = dist.get_world_size()
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=size, strategy="ddp", max_steps=steps, default_root_dir=out, **off
    )
    trainer.fit(Module(), DataLoader(work.dataset("train"), work.batch_size // size, True, collate_fn=collate_of(work)))


def with_peer(name: str, work: Timed, steps: int, out: Path) -> None:
    """One loop for all. Each prepares the model and data, runs backward and averages the loss in its own way.

    None logs anything.
    """
    if name == LIGHTNING:
        return with_lightning(work, steps, out)
    model, dataset, size = work.model(), work.dataset("train"), dist.get_world_size()
    if name == PLAIN_SYNC:
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.__class__ = PlainSyncBatchNorm
    optimizer = ADAMW(model.parameters())
    batches = functools.partial(DataLoader, dataset, work.batch_size // size, collate_fn=collate_of(work))
    backward: Callable[[Any], None]
    if name in ("by hand", PLAIN_SYNC, COMPILED_BY_HAND):
        device = trainkit.init().device
        model, loader = DistributedDataParallel(model.to(device)), batches(sampler=DistributedSampler(dataset))
        backward = torch.Tensor.backward
        if name == COMPILED_BY_HAND:
            model.compile()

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
    scheduler = constant(getattr(optimizer, "optimizer", optimizer))

    def epochs() -> Iterator[Any]:
        for epoch in itertools.count():
            if isinstance(loader.sampler, DistributedSampler):
                loader.sampler.set_epoch(epoch)
            yield from loader

    for _, batch in zip(range(steps), epochs()):
        optimizer.zero_grad()
        backward(loss := work.loss(model, batch))
        optimizer.step()
        scheduler.step()
        mean(loss.detach()).item()


@functools.cache
def _fabric() -> Any:
    from lightning import Fabric

    fabric = Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy="ddp")
    fabric.launch()
    return fabric


def race(
    work: Timed,
    ours: dict[str, dict[str, Any]],
    steps: int,
    rounds: int,
    each_step: bool = False,
    peers: tuple[str, ...] = PEERS,
) -> dict[str, list[float]]:
    """Seconds a step: the mean of each run, or with `each_step` every step's own. The contenders take turns."""
    contenders = {name: functools.partial(with_peer, name) for name in peers}
    contenders |= {name: functools.partial(with_trainkit, **settings) for name, settings in ours.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    logging.disable(logging.INFO)
    for _, (name, contender) in itertools.product(range(rounds), contenders.items()):
        with tempfile.TemporaryDirectory() as folder:
            set_monitor(name in ours)  # the others' scripts wouldn't call trainkit.init()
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
    works = {
        "with the default collate": TinyWithoutACollate(),
        "with its own": Tiny(),
        "and a Dataset": TinyFromAClass(),
    }
    for kind, work in works.items():
        name = f"tiny MLP step, {kind}"
        times = race(work, {"trainkit": {}}, steps=300, rounds=9)
        yield from compare(name, times, "by hand", {"trainkit": 1.25})
        yield _against_the_best(name, times, list(PEERS[1:]), 1)


def calls() -> Iterator[Row]:
    """Unlike a time, this has no noise. cProfile also counts the calls of builtin functions."""
    for name in (*PEERS, "trainkit"):
        work, is_ours = Counted(), name == "trainkit"
        race(work, {name: {}} if is_ours else {}, work.LAST, rounds=1, peers=() if is_ours else (name,))
        count = work.calls_in_a_step()
        target = judged(count, most=950) if is_ours else ""
        yield Row("Python calls in a tiny MLP step, from a Dataset class", name, f"{count:,.0f}", "", target)


def skewed() -> Iterator[Row]:
    times = race(Skewed(), {"trainkit": {}}, steps=50, rounds=3)
    yield from compare("skewed samples, a step", times, "by hand", {}, faster=True)
    yield _against_the_best("skewed samples, a step", times, list(PEERS), 1.15)


def fpn() -> Iterator[Row]:
    local, synchronised = "trainkit, local BatchNorm", "trainkit, SyncBatchNorm"
    compiled = f"{synchronised}, compiled"
    ours: dict[str, dict[str, Any]] = {local: {"sync_bn": False}, synchronised: {}, compiled: {"compile": True}}
    times = race(Detection(), ours, steps=4, rounds=4, each_step=True, peers=("by hand", PLAIN_SYNC))
    yield from compare("fpn step", times, "by hand", {local: 1.03, compiled: 0.9})
    for name, other, most in (("local", local, 1.12), ("the plain layer", PLAIN_SYNC, 1.0)):
        ratio = statistics.median(times[synchronised]) / statistics.median(times[other])
        yield Row("fpn step", f"SyncBatchNorm against {name}", "", f"{ratio:.2f}x as long", judged(ratio, most=most))
