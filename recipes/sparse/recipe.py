"""The `sparse` recipe."""

import math
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

import trainkit
from trainkit_recipes import Labelled, Reading, Record

from . import data as clouds
from .model import VoxelNet


class Sparse(Labelled):
    """configs/recipe/sparse.yaml says what the arguments mean."""

    config_keys: ClassVar = {"paths": ("data",), "data": ("encoding",), "model": ("width",)}

    def __init__(
        self,
        data: str | None = None,
        voxel: float = 0.5,
        width: int = 16,
        ignore_label: int | None = None,
        encoding: str | None = None,
    ) -> None:
        if not voxel > 0 or width < 1:
            raise trainkit.InputError("recipe.voxel and recipe.width must be above 0.")
        self.data = data
        self.voxel = voxel
        self.width = width
        self.ignore_label = ignore_label
        self.encoding = encoding

    def read(self) -> Reading:
        if not self.data:
            return clouds.generate()
        is_a_class = self.saved and "-1" in self.saved["classes"]  # a model keeps the classes that it has
        ignored = {self.ignore_label} if is_a_class else {self.ignore_label, -1}
        reading = clouds.read(Path(self.data).expanduser(), self.voxel, ignored, self.wanted)
        records = reading.train + (reading.val or [])
        if unlabelled := sum(int((record.data.labels < 0).sum()) for record in records):
            reading.notes.append(f"{unlabelled:,} points are unlabelled, and are neither trained on nor scored.")
            classes = {name for record in records for name in record.classes}
            if len(classes) == 1 and self.ignore_label is None and not self.saved:
                raise trainkit.InputError(
                    f"the clouds have only the class {min(classes)}, since -1 marks a point without a label. If -1 is "
                    "a class, number the classes from 0. If it isn't, set recipe.ignore_label=-1."
                )
        return reading

    def sample(self, record: Record, split: str) -> dict[str, Any]:
        points, feats, positions = map(torch.from_numpy, record.data)
        if feats.shape[1] != len(self.facts["mean"]):
            raise trainkit.InputError(
                f"{record.name} has {feats.shape[1]} feats, and the model takes {len(self.facts['mean'])}."
            )
        if split == "train" and self.run_mode != "eval":  # turn it about the vertical
            angle = 2 * math.pi * torch.rand(()).item()
            points = points @ torch.tensor(
                [[math.cos(angle), math.sin(angle), 0], [-math.sin(angle), math.cos(angle), 0], [0, 0, 1]]
            )
        coords = (points - points.amin(0)) / self.voxel
        height = coords[:, 2:]
        standardised = (feats - torch.tensor(self.facts["mean"])) / torch.tensor(self.facts["std"])
        feats = torch.cat([standardised, height.log1p(), height / 20, height % 1], 1)
        labels = torch.tensor([*map(self.number, record.classes), -1])[positions.long()]
        return {"coords": coords, "feats": feats, "labels": labels}

    def collate(self, samples: list[Any]) -> Any:
        return trainkit.sparse_collate(samples)

    def model(self) -> nn.Module:
        model = VoxelNet(len(self.facts["mean"]) + 3, len(self.classes), self.width)
        return self.tunable(model, {model.classify: 1})

    def loss(self, model: Any, batch: Any) -> trainkit.Mean:
        logits = model(batch["coords"], batch["feats"])
        total = nn.functional.cross_entropy(logits, batch["labels"], ignore_index=-1, reduction="sum")
        return trainkit.Mean(total, (batch["labels"] >= 0).sum())

    def predict(self, model: Any, batch: Any) -> Any:
        """Clouds differ in length, so each is a list entry."""
        predicted = model(batch["coords"], batch["feats"]).argmax(1)
        sizes = batch["coords"][:, 0].bincount().tolist()
        return {"predicted": list(predicted.split(sizes)), "actual": list(batch["labels"].split(sizes))}

    def score(self, predictions: Any) -> dict[str, float]:
        predicted, actual = torch.cat(predictions["predicted"]), torch.cat(predictions["actual"])
        counts = self.confusion(predicted[actual >= 0], actual[actual >= 0]).double()
        overlap = counts.diag() / (counts.sum(0) + counts.sum(1) - counts.diag())
        self._draw(predictions["actual"][0], predictions["predicted"][0])
        each = {
            f"IoU/{self.facts['titles'].get(name, name)}": value
            for name, value in zip(self.summary["names"], overlap.tolist())
            if not math.isnan(value)
        }
        return {"accuracy": float(counts.trace() / counts.sum()), "mIoU": float(overlap.nanmean()), **each}

    def _draw(self, *labellings: torch.Tensor, side: int = 32) -> None:
        """The first cloud from above: its labels, then the prediction."""
        points = torch.from_numpy(self.record(self.run_split, 0).data.points)
        cells = (points[:, :2] / points[:, :2].max().clamp(min=1e-6) * (side - 1)).long() @ torch.tensor([1, side])
        top = torch.full((side * side,), -1.0).scatter_reduce(0, cells, points[:, 2], "amax")[cells] == points[:, 2]
        hues = torch.arange(len(self.summary["names"]) + 1)[:, None] * 2.4 + torch.tensor([0, 2.1, 4.2])
        views = [
            torch.zeros(side * side, 3).index_put_((cells[top],), (0.55 + 0.45 * hues.cos())[labels[top]])
            for labels in labellings
        ]
        picture = (
            torch.cat([view.view(side, side, 3) for view in views], 1).repeat_interleave(8, 0).repeat_interleave(8, 1)
        )
        self.writer.add_image("val/labels and prediction", picture, self.global_step, dataformats="HWC")
