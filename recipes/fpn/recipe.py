"""The `fpn` recipe."""

import json
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision.transforms.v2 import functional as transforms

import trainkit
from trainkit_recipes import Labelled, Reading, Record

from . import data as folders
from . import images, scenes, scoring
from .model import detector, resnet

PICTURES = 8


class FPN(Labelled):
    """configs/recipe/fpn.yaml says what the arguments mean."""

    def __init__(
        self,
        data: str | None = None,
        train_file: str | None = None,
        val_file: str | None = None,
        skip_missing: bool = False,
        image_size: int = 512,
        pad: Literal["batch", "rank"] = "batch",
        head: Literal["fcos", "faster_rcnn"] = "fcos",
        backbone: Literal["resnet18", "resnet34", "resnet50", "resnet101", "resnet152"] = "resnet18",
        backbone_weights: str | None = None,
        channels: int = 64,
    ) -> None:
        if image_size < 32 or channels < 32 or channels % 32:
            raise trainkit.InputError("recipe.image_size must be at least 32, and recipe.channels a multiple of 32.")
        self.data = data
        self.files = (train_file, val_file)
        self.skip_missing = skip_missing
        self.image_size = image_size
        self.pad = pad
        self.head = head
        self.backbone = backbone
        self.backbone_weights = backbone_weights
        self.channels = channels

    def read(self) -> Reading:
        if not self.data:
            return scenes.generate()
        only_val = self.run_mode == "eval" and self.run_split != "train"
        return folders.read(Path(self.data).expanduser(), *self.files, self.skip_missing, only_val, self.wanted)

    def cost(self, split: str) -> None:
        return None  # a rank's images are padded to one size, so they all cost the same

    def image(self, scene: folders.Scene, shrink: float = 1.0) -> Image.Image:
        scale = min(1.0, self.image_size / max(scene.size)) * shrink
        width, height = (max(1, round(side * scale)) for side in scene.size)
        if isinstance(scene.source, int):
            return scenes.draw(scene).resize((width, height), Image.Resampling.BILINEAR)
        return images.load(Path(scene.source), scene.size, (width, height))

    def sample(self, record: Record, split: str) -> dict[str, Any]:
        scene = record.data
        augment = split == "train" and self.run_mode not in ("eval", "extract")
        flip, shrink, light = torch.rand(3).tolist() if augment else (0.0, 0.0, 0.5)
        image = transforms.pil_to_tensor(self.image(scene, 1 - 0.2 * shrink))
        height, width = image.shape[1:]
        scale = np.tile([width / scene.size[0], height / scene.size[1]], 2)
        boxes = torch.from_numpy(scene.boxes * scale).float()
        labels = torch.tensor([self.number(name) for name in scene.names], dtype=torch.int64)
        if flip > 0.5:
            image = image.flip(2)
            x0, y0, x1, y1 = boxes.unbind(1)
            boxes = torch.stack([width - x1, y0, width - x0, y1], 1)
        if augment:
            image = transforms.adjust_brightness(image, 0.85 + 0.3 * light)
        keep = ~torch.from_numpy(scene.crowd) & (boxes[:, 2:] > boxes[:, :2]).all(1)  # a crowd is no object to learn
        return {"image": image, "target": {"boxes": boxes[keep], "labels": labels[keep]}, "scale": scale}

    def collate(self, samples: list[Any]) -> Any:
        return trainkit.collate(samples, {"image": "list", "target": "list"})

    def model(self) -> nn.Module:
        backbone = resnet(self.backbone, None if self.saved else self.backbone_weights)
        return detector(backbone, self.head, len(self.classes), self.channels, self.pad == "batch")

    def loss(self, model: Any, batch: Any) -> Any:
        return model(batch["image"], batch["target"])

    def predict(self, model: Any, batch: Any) -> Any:
        """A dict for each image, in the pixels of the annotations."""
        results = []
        for found, scale in zip(model(batch["image"]), batch["scale"]):
            boxes = found["boxes"].double() / scale
            real = (boxes[:, 2:] > boxes[:, :2]).all(1) & found["scores"].isfinite()  # not in the padding, nor NaN
            results.append({"boxes": boxes[real], "scores": found["scores"][real], "labels": found["labels"][real]})
        return results

    def score(self, predictions: Any) -> dict[str, float]:
        split = self.run_split
        val = [self.record(split, position).data for position in range(len(predictions))]
        self._write_predictions(val, predictions)
        (self.out / "pictures").mkdir(exist_ok=True)
        for number, position in enumerate(range(0, len(val), max(1, len(val) // PICTURES))[:PICTURES]):
            picture = scoring.picture(self.image(val[position]), val[position], predictions[position], self.classes)
            picture.save(self.out / "pictures" / f"{split}-{number}.png")
            self.writer.add_image(f"{split}/boxes/{number}", np.asarray(picture), self.global_step, dataformats="HWC")
        return scoring.average_precision(val, predictions, self.summary["numbers"], self.summary["names"])

    def _write_predictions(self, val: list[folders.Scene], predictions: Any) -> None:
        """COCO's results format, with the evaluated file's ids. A class that it doesn't list is left out."""
        listed = self.summary["facts"].get("ids") or self.facts.get("ids") or {name: name for name in self.classes}
        folded = {name.casefold(): id for name, id in listed.items()}
        ids = [listed.get(name, folded.get(name.casefold())) for name in self.classes]
        results = [
            {"image_id": scene.id, "category_id": ids[label], "bbox": box, "score": score}
            for scene, found in zip(val, predictions)
            for label, box, score in zip(
                found["labels"].tolist(), scoring.xywh(found["boxes"]), found["scores"].tolist()
            )
            if ids[label] is not None
        ]
        partial = self.out / "predictions.json.partial"
        partial.write_text(json.dumps(results), encoding="utf-8")
        partial.replace(self.out / "predictions.json")
