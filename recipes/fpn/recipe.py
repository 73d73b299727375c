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
        "output": ("pictures", "min_score"),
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
        min_score: float | None = None,
    ) -> None:
        if image_size < 32 or channels < 32 or channels % 32:
            raise trainkit.InputError("recipe.image_size must be at least 32, and recipe.channels a multiple of 32.")
        if min_stride > max_stride:
            raise trainkit.InputError("recipe.min_stride can't be above recipe.max_stride.")
        if (pictures != "all" and pictures < 0) or (backbone_lr or 0) < 0:
            raise trainkit.InputError("recipe.pictures and recipe.backbone_lr can't be negative.")
        if not 0 <= (min_score or 0) <= 1:
            raise trainkit.InputError(f"recipe.min_score must be from 0 to 1, not {min_score}.")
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
        self.min_score = min_score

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
        pixels, problem = self._image_or_a_blank(scene, 1.35 - 0.6 * shrink if is_strong else 1 - 0.2 * shrink)
        image = transforms.pil_to_tensor(pixels)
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
        sample = {"image": image, "target": {"boxes": boxes[keep], "labels": labels[keep]}, "scale": scale}
        return sample | {"problem": problem} if self._passes_over_bad_images else sample

    @property
    def _passes_over_bad_images(self) -> bool:
        """Whether it predicts for unlabelled images, so that no score depends on having all of them."""
        are_ours = all(getattr(type(self), name) is getattr(FPN, name) for name in ("collate", "predict", "score"))
        return self.run_mode == "eval" and "unlabelled" in self.summary["facts"] and are_ours

    def _image_or_a_blank(self, scene: folders.Scene, shrink: float) -> tuple[Image.Image, str]:
        try:
            return self.image(scene, shrink), ""
        except trainkit.InputError as error:
            if not self._passes_over_bad_images:
                raise
            return Image.new("RGB", self._size(scene)), str(error)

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
        """Give a dict for each image, in the pixels of the annotations, or else why it can't be read."""
        results: list[Any] = []
        for found, scale in zip(model(batch["image"]), batch["scale"]):
            boxes = found["boxes"].double() / scale
            real = (boxes[:, 2:] > boxes[:, :2]).all(1) & found["scores"].isfinite()  # not in the padding, nor NaN
            results.append({"boxes": boxes[real], "scores": found["scores"][real], "labels": found["labels"][real]})
        for position, problem in enumerate(batch.get("problem", ())):
            if problem:
                results[position] = problem
        return results

    def score(self, predictions: Any) -> dict[str, float]:
        problems = [found for found in predictions if isinstance(found, str)]
        records = [self.record(self.run_split, k) for k, found in enumerate(predictions) if not isinstance(found, str)]
        val, predictions = [each.data for each in records], [each for each in predictions if not isinstance(each, str)]
        self._write_predictions(val, predictions)
        self._draw(records, predictions)
        if problems:
            raise trainkit.InputError(
                f"{len(problems)} of {len(problems) + len(val)} images got no prediction, and those of the others are "
                f"in {self.out / 'predictions.json'}.\n" + "\n".join(f"  {problem}" for problem in problems)
            )
        return scoring.average_precision(val, predictions, self.summary["numbers"], self.summary["names"])

    def _draw(self, val: list[Record], predictions: Any) -> None:
        """Evenly spread ones are numbered. All of them are named after their images too."""
        split, count = self.run_split, len(val) if self.pictures == "all" else self.pictures
        if not count:
            return
        (self.out / "pictures").mkdir(exist_ok=True)
        shown, least = [], drawing.SHOWN if self.min_score is None else self.min_score
        for number, position in enumerate(range(0, len(val), max(1, len(val) // count))[:count]):
            scene = val[position].data
            picture = drawing.picture(self.image(scene), scene, predictions[position], self.classes, least)
            name = f"-{Path(val[position].name).stem[:200]}" if self.pictures == "all" else ""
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
            if ids[label] is not None and score >= (self.min_score or 0)
        ]
        partial = self.out / "predictions.json.partial"
        partial.write_text(json.dumps(results), encoding="utf-8")
        partial.replace(self.out / "predictions.json")
