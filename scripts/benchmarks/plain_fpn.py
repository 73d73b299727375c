"""The fpn recipe's detector, data and schedule in plain torchvision: `plain_fpn.py DATA EPOCHS SIZE`. It prints AP50.

Like the recipe, it evaluates after each epoch. It saves only the last weights, and neither logs nor draws.
"""

import io
import math
import sys
from pathlib import Path
from typing import Any

import torch
import torchvision
from faster_coco_eval import COCO, COCOeval_faster
from PIL import Image
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import box_convert
from torchvision.ops.feature_pyramid_network import ExtraFPNBlock
from torchvision.transforms.v2 import functional as transforms

DATA, EPOCHS, SIZE = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])


class NoMoreLevels(ExtraFPNBlock):
    def forward(self, results: Any, x: Any, names: Any) -> Any:
        return results, names


class Photos(torch.utils.data.Dataset):
    def __init__(self, split: str) -> None:
        self.split = split
        self.coco = COCO(DATA / f"annotations/instances_{split}.json")
        self.ids, self.classes = sorted(self.coco.imgs), sorted(self.coco.cats)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, position: int) -> Any:
        image = Image.open(DATA / self.split / self.coco.imgs[self.ids[position]]["file_name"]).convert("RGB")
        flip, shrink, light = torch.rand(3).tolist() if self.split == "train" else (0, 0, 0.5)
        scale = SIZE / max(image.size) * (1 - 0.2 * shrink)
        small = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BILINEAR)
        pixels = transforms.adjust_brightness(transforms.pil_to_tensor(small), 0.85 + 0.3 * light) / 255
        objects = [each for each in self.coco.imgToAnns[self.ids[position]] if min(each["bbox"][2:]) > 0]
        boxes = box_convert(torch.tensor([each["bbox"] for each in objects]).view(-1, 4) * scale, "xywh", "xyxy")
        if flip > 0.5:
            pixels, boxes[:, [0, 2]] = pixels.flip(2), small.width - boxes[:, [2, 0]]
        labels = torch.tensor([self.classes.index(each["category_id"]) for each in objects], dtype=torch.int64)
        return pixels, {"boxes": boxes, "labels": labels}, self.ids[position], scale


@torch.no_grad()
def ap50(model: torch.nn.Module, val: Photos) -> float:
    model.eval()
    results = []
    for images, _, ids, scales in torch.utils.data.DataLoader(val, 8, collate_fn=columns):
        for found, image_id, scale in zip(model(images), ids, scales):
            boxes = box_convert(found["boxes"] / scale, "xyxy", "xywh").tolist()
            for box, score, label in zip(boxes, found["scores"].tolist(), found["labels"].tolist()):
                results.append({"image_id": image_id, "category_id": val.classes[label], "bbox": box, "score": score})
    model.train()
    evaluation = COCOeval_faster(val.coco, val.coco.loadRes(results), "bbox")
    evaluation.run()
    return float(evaluation.stats[1])


def columns(samples: list[Any]) -> Any:
    return [list(column) for column in zip(*samples)]


def main() -> None:
    torch.manual_seed(0)
    train, val = Photos("train"), Photos("val")
    resnet = torchvision.models.resnet18(zero_init_residual=True)
    backbone = BackboneWithFPN(resnet, {f"layer{k}": str(k) for k in (2, 3, 4)}, [128, 256, 512], 64, NoMoreLevels())
    head = FCOSHead(64, 1, len(train.classes), num_convs=2)
    torch.nn.init.constant_(head.regression_head.bbox_reg.bias, 1.0)
    anchors = AnchorGenerator([(8,), (16,), (32,)], [(1.0,)] * 3)
    options = {"score_thresh": 0.05, "nms_thresh": 0.5}
    model = FCOS(backbone, len(train.classes), anchor_generator=anchors, head=head, **options)
    model.transform.resize = lambda image, target: (image, target)  # the data set has done that
    model.to(memory_format=torch.channels_last)
    loader = torch.utils.data.DataLoader(train, 8, shuffle=True, collate_fn=columns)
    optimizer, steps = torch.optim.AdamW(model.parameters(), 2e-3, fused=True), EPOCHS * len(loader)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.05 * steps), (1 + math.cos(math.pi * step / steps)) / 2)
    )
    for _ in range(EPOCHS):
        for images, targets, _, _ in loader:
            optimizer.zero_grad()
            sum(model(images, targets).values()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 10.0)
            optimizer.step()
            schedule.step()
        score = ap50(model, val)
    torch.save(model.state_dict(), io.BytesIO())
    print(score)


main()
