"""The modes other than training, from the call to its return, beside a short script that does the same."""

import copy
import logging
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import trainkit
from trainkit.modes.extract import run_extract
from trainkit.train.config import Features, Settings
from trainkit.train.job import Job

from .measure import Row, in_turn, judged, outside_the_job, shown, versus

BATCH = 64


class Probe(trainkit.Recipe):
    def __init__(self, samples: int, width: int = 512) -> None:
        torch.manual_seed(0)
        self.rows, self.width = TensorDataset(torch.randn(samples, 256), torch.randint(10, (samples,))), width

    def dataset(self, split: str) -> Any:
        return self.rows

    def model(self) -> nn.Module:
        layers = [nn.Linear(256, self.width), nn.BatchNorm1d(self.width), nn.ReLU(), nn.Linear(self.width, self.width)]
        return nn.Sequential(*layers, nn.Linear(self.width, 10))

    def loss(self, model: Any, batch: Any) -> Any:
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def predict(self, model: Any, batch: Any) -> Any:
        return model(batch[0]).argmax(1) == batch[1]

    def score(self, predictions: Any) -> dict[str, float]:
        return {"accuracy": predictions.float().mean()}

    def export(self, model: Any, folder: Path) -> None:
        torch.save(model, folder / "whole.pt")


def _loaded(recipe: Probe, weights: Path) -> nn.Module:
    model = recipe.model().eval()
    model.load_state_dict(torch.load(weights))
    return model


@torch.no_grad()
def _gathered(recipe: Probe, work: Any) -> torch.Tensor:
    loader = DataLoader(recipe.rows, BATCH // 2, sampler=DistributedSampler(recipe.rows, shuffle=False))
    pieces: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(pieces, torch.cat([work(batch) for batch in loader]))
    return torch.stack(pieces, 1).flatten(0, 1)[: len(recipe.rows)]


def _of_data(recipe: Probe, weights: Path) -> Iterator[Row]:
    out, of = weights.parent, f"of {len(recipe.rows):,} samples"

    def evaluate() -> Any:
        return recipe.score(_gathered(recipe, partial(recipe.predict, _loaded(recipe, weights))))

    def extract() -> None:
        body = _loaded(recipe, weights)[:4]  # type: ignore[index]
        features = _gathered(recipe, lambda batch: body(batch[0]))
        if dist.get_rank() == 0:
            np.save(out / "features.npy", features.numpy())

    def ours() -> None:
        run_extract(Job(recipe, Settings(batch_size=BATCH), "extract", out / "extract", weights), Features(["3"]))

    evaluation = partial(trainkit.evaluate, recipe, weights, out=out / "eval", batch_size=BATCH)
    yield versus(f"evaluate, {of}", "a loop", evaluate, evaluation, together=True)
    yield versus(f"mode=extract, {of}", "a loop", extract, ours, together=True)


def _of_a_model(recipe: Probe, weights: Path) -> Iterator[Row]:
    timed, of = partial(versus, together=True), f"of {weights.stat().st_size / 1e6:.1f} MB"
    yield timed(f"load, {of}", "torch.load", partial(_loaded, recipe, weights), partial(trainkit.load, weights, recipe))

    def export() -> None:
        if dist.get_rank() == 0:
            recipe.export(_loaded(recipe, weights), weights.parent)

    ours = partial(trainkit.export, recipe, weights, weights.parent / "exported")
    yield timed(f"export, {of}", "torch.load and torch.save", export, ours)
    times = in_turn({"": partial(trainkit.verify, recipe, out=weights.parent / "verify", batch_size=BATCH)}, 2)
    yield Row(f"verify, {of}", "it has no peer", shown(times[""]))


def modes() -> Iterator[Row]:
    logging.disable(logging.WARNING)
    works = [(_of_data, Probe(samples)) for samples in (640, 6400, 64_000)]
    for work, recipe in [*works, *((_of_a_model, Probe(640, width)) for width in (128, 1500, 5000))]:
        with tempfile.TemporaryDirectory() as folder:
            torch.save(recipe.model().state_dict(), Path(folder, "model.pt"))
            yield from work(recipe, Path(trainkit.broadcast(folder), "model.pt"))
            trainkit.barrier()
    model = nn.Sequential(*(nn.BatchNorm2d(64) for _ in range(50)))
    theirs, ours = nn.SyncBatchNorm.convert_sync_batchnorm, trainkit.sync_batchnorm
    converting = [lambda convert=convert: convert(copy.deepcopy(model)) for convert in (theirs, ours)]
    yield versus("sync_batchnorm of 50 layers, after a copy", "torch's", *converting, together=True)


def commands() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        logging.disable(logging.WARNING)
        trainkit.fit(Probe(640), trainkit.broadcast(folder))
        program = str(Path(sys.executable).with_name("trainkit"))
        lines = {"trainkit --help": [program, "--help"], "trainkit compare": [program, "compare", folder]}
        lines["importing torch alone"] = [sys.executable, "-c", "import torch"]
        run = partial(subprocess.run, env=outside_the_job(), check=True, capture_output=True)
        if trainkit.init().is_main:
            for name, seconds in in_turn({name: partial(run, line) for name, line in lines.items()}, 3, False).items():
                target = judged(min(seconds), most=0.5, unit=" s") if name.startswith("trainkit") else ""
                yield Row("a command, from start to exit", name, shown(seconds), "", target)
