"""The `fpn` recipe."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision.transforms.v2 import functional as transforms

import trainkit
from trainkit_recipes import Labelled, Reading, Record

from . import augmentation, drawing, images, scenes, scoring
from . import data as folders
from .export import write_onnx
from .model import LAYERS, class_rows, detector, freeze, resnet

IN_TENSORBOARD = 8  # pictures at most


class FPN(Labelled):
    """configs/recipe/fpn.yaml says what the arguments mean."""

    config_keys: ClassVar = {
        "paths": ("data",),
        "data": ("train_file", "val_file", "encoding"),
        "model": ("head", "backbone", "channels", "min_stride", "max_stride"),
        "output": ("pictures",),
    }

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
        min_stride: Literal[4, 8, 16] = 8,
        max_stride: Literal[8, 16, 32] = 32,
        frozen: Literal[0, 1, 2, 3, 4, 5] = 0,
        backbone_lr: float | None = None,
        augment: Literal["light", "strong"] = "light",
        pictures: int | Literal["all"] = 8,
        encoding: str | None = None,
    ) -> None:
        if image_size < 32 or channels < 32 or channels % 32:
            raise trainkit.InputError("recipe.image_size must be at least 32, and recipe.channels a multiple of 32.")
        if min_stride > max_stride:
            raise trainkit.InputError("recipe.min_stride can't be above recipe.max_stride.")
        if (pictures != "all" and pictures < 0) or (backbone_lr or 0) < 0:
            raise trainkit.InputError("recipe.pictures and recipe.backbone_lr can't be negative.")
        self.data = data
        self.files = (train_file, val_file)
        self.skip_missing = skip_missing
        self.image_size = image_size
        self.pad = pad
        self.head = head
        self.backbone = backbone
        self.backbone_weights = backbone_weights
        self.channels = channels
        self.strides = [stride for stride in LAYERS if min_stride <= stride <= max_stride]
        self.frozen = frozen
        self.backbone_lr = backbone_lr
        self.augment = augment
        self.pictures = pictures
        self.encoding = encoding

    def read(self) -> Reading:
        if not self.data:
            return scenes.generate()
        only_val = self.run_mode == "eval" and self.run_split != "train"
        return folders.read(Path(self.data).expanduser(), *self.files, self.skip_missing, only_val, self.wanted)

    def cost(self, split: str) -> None:
        return None  # a rank's images are padded to one size, so they all cost the same

    def _size(self, scene: folders.Scene, zoom: float = 1.0) -> tuple[int, int]:
        scale = min(1.0, self.image_size / max(scene.size)) * zoom
        width, height = (max(1, round(side * scale)) for side in scene.size)
        return width, height

    def image(self, scene: folders.Scene, shrink: float = 1.0) -> Image.Image:
        width, height = self._size(scene, shrink)
        if isinstance(scene.source, int):
            return scenes.draw(scene).resize((width, height), Image.Resampling.BILINEAR)
        return images.load(Path(scene.source), scene.size, (width, height))

    def sample(self, record: Record, split: str) -> dict[str, Any]:
        scene = record.data
        augment = split == "train" and self.run_mode not in ("eval", "extract")
        flip, shrink, light = torch.rand(3).tolist() if augment else (0.0, 0.0, 0.5)
        is_strong = augment and self.augment == "strong"
        image = transforms.pil_to_tensor(self.image(scene, 1.35 - 0.6 * shrink if is_strong else 1 - 0.2 * shrink))
        height, width = image.shape[1:]
        scale = np.tile([width / scene.size[0], height / scene.size[1]], 2)
        boxes = torch.from_numpy(scene.boxes * scale).float()
        labels = torch.tensor([self.number(name) for name in scene.names], dtype=torch.int64)
        if flip > 0.5:
            image, boxes = augmentation.flipped(image, boxes)
        if is_strong:
            image, boxes = augmentation.cropped(image, boxes, self._size(scene))
            image = augmentation.recoloured(image)
        if augment:
            image = transforms.adjust_brightness(image, 0.85 + 0.3 * light)
        keep = ~torch.from_numpy(scene.crowd) & (boxes[:, 2:] > boxes[:, :2]).all(1)  # a crowd is no object to learn
        return {"image": image, "target": {"boxes": boxes[keep], "labels": labels[keep]}, "scale": scale}

    def collate(self, samples: list[Any]) -> Any:
        return trainkit.collate(samples, {"image": "list", "target": "list"})

    def model(self) -> nn.Module:
        backbone = resnet(self.backbone, None if self.saved else self.backbone_weights)
        model = detector(backbone, self.head, len(self.classes), self.channels, self.pad == "batch", self.strides)
        freeze(model, self.frozen)
        return self.tunable(model, class_rows(model))

    def parameters(self, model: Any) -> Any:
        trainable = super().parameters(model)
        of_backbone = set(model.backbone.body.parameters())
        if self.backbone_lr is None or of_backbone.isdisjoint(trainable):
            return trainable
        return [
            {"name": "head", "params": [each for each in trainable if each not in of_backbone]},
            {"name": "backbone", "params": [each for each in trainable if each in of_backbone], "lr": self.backbone_lr},
        ]

    def export(self, model: Any, folder: Path) -> None:
        write_onnx(model, self.image_size, self.classes, folder / "model.onnx")

    @torch.compiler.disable(recursive=False)  # see model.py
    def loss(self, model: Any, batch: Any) -> Any:
        losses = model(batch["image"], batch["target"])
        return trainkit.Local(losses) if self.pad == "rank" else losses  # the rank's images then decide the padding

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
        self._draw(val, predictions)
        return scoring.average_precision(val, predictions, self.summary["numbers"], self.summary["names"])

    def _draw(self, val: list[folders.Scene], predictions: Any) -> None:
        """Evenly spread ones are numbered. All of them are named after their images too."""
        split, count = self.run_split, len(val) if self.pictures == "all" else self.pictures
        if not count:
            return
        (self.out / "pictures").mkdir(exist_ok=True)
        shown = []
        for number, position in enumerate(range(0, len(val), max(1, len(val) // count))[:count]):
            picture = drawing.picture(self.image(val[position]), val[position], predictions[position], self.classes)
            name = f"-{Path(self.record(split, position).name).stem[:200]}" if self.pictures == "all" else ""
            picture.save(self.out / "pictures" / f"{split}-{number}{name}.png", compress_level=1)
            if number < IN_TENSORBOARD:
                shown.append(np.asarray(picture))

        def show(number: int, pixels: np.ndarray) -> None:
            self.writer.add_image(f"{split}/boxes/{number}", pixels, self.global_step, dataformats="HWC")

        with ThreadPoolExecutor() as threads:  # TensorBoard's compression takes longer than all of the above
            list(threads.map(show, range(len(shown)), shown))

    def _write_predictions(self, val: list[folders.Scene], predictions: Any) -> None:
        """COCO's results format, with the evaluated file's ids. A class that it doesn't list is left out."""
        listed = self.summary["facts"].get("ids") or self.facts.get("ids") or {name: name for name in self.classes}
        folded = {name.casefold(): id for name, id in listed.items()}
        ids = [listed.get(name, folded.get(name.casefold())) for name in self.classes]
        is_unlabelled = self.summary["facts"].get("unlabelled")  # then no file says what the ids stand for
        names = [{"category_name": name} if is_unlabelled else {} for name in self.classes]
        results = [
            {"image_id": scene.id, "category_id": ids[label], "bbox": box, "score": score} | names[label]
            for scene, found in zip(val, predictions)
            for label, box, score in zip(
                found["labels"].tolist(), scoring.xywh(found["boxes"]), found["scores"].tolist()
            )
            if ids[label] is not None
        ]
        partial = self.out / "predictions.json.partial"
        partial.write_text(json.dumps(results), encoding="utf-8")
        partial.replace(self.out / "predictions.json")
