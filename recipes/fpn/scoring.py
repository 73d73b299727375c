"""COCO's average precision."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from .data import Scene


def xywh(boxes: Any) -> list[list[float]]:
    return [[x0, y0, x1 - x0, y1 - y0] for x0, y0, x1, y1 in boxes.tolist()]


def average_precision(
    scenes: Sequence[Scene], found: Sequence[dict[str, Any]], numbers: dict[str, int], names: list[str]
) -> dict[str, float]:
    """The evaluator gets ids of its own, counted from 1: it takes 0 for "no match", and fails on text."""
    truths, guesses = [], []
    for image, (scene, detections) in enumerate(zip(scenes, found), 1):
        for name, box, area, crowd in zip(scene.names, xywh(scene.boxes), scene.areas.tolist(), scene.crowd.tolist()):
            truths.append(
                {"image_id": image, "category_id": numbers[name] + 1, "bbox": box, "area": area, "iscrowd": int(crowd)}
            )
        for label, box, score in zip(
            detections["labels"].tolist(), xywh(detections["boxes"]), detections["scores"].tolist()
        ):
            guesses.append(
                {"image_id": image, "category_id": label + 1, "bbox": box, "area": box[2] * box[3], "score": score}
            )
    if not any(not truth["iscrowd"] for truth in truths):
        return {}

    def coco(annotations: list[dict[str, Any]]) -> COCO:
        return COCO(
            {
                "images": [{"id": number + 1} for number in range(len(scenes))],
                "categories": [{"id": number + 1, "name": name} for number, name in enumerate(names)],
                "annotations": [entry | {"id": number} for number, entry in enumerate(annotations, 1)],
            }
        )

    evaluation = COCOeval_faster(coco(truths), coco(guesses), "bbox", print_function=lambda *_: None)
    evaluation.evaluate()
    evaluation.accumulate()
    precision = np.asarray(evaluation.eval["precision"])[:, :, :, 0, -1]  # [IoU, recall, class], any area, 100 boxes
    present = [number for number in range(len(names)) if (precision[:, :, number] >= 0).all()]
    scores = {
        "AP": precision[:, :, present].mean(),
        "AP50": precision[0][:, present].mean(),
        "AP75": precision[5][:, present].mean(),
    }
    return scores | {f"AP/{names[number]}": precision[:, :, number].mean() for number in present}
