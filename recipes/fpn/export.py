"""The detector as one ONNX file, from an image's bytes to boxes in its pixels."""

import importlib.util
import io
import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.image_list import ImageList

from trainkit import InputError

from .model import MULTIPLE, Pad

OPSET = 18  # the first whose Resize smooths as Pillow does


class _Resize(torch.autograd.Function):
    """The exporter knows no antialiased interpolation."""

    @staticmethod
    def forward(_ctx: Any, images: Tensor, shape: Tensor) -> Tensor:
        return nn.functional.interpolate(images, shape[2:].tolist(), mode="bilinear", antialias=True)

    @staticmethod
    def symbolic(graph: Any, images: Any, shape: Any) -> Any:
        absent = graph.op("prim::Constant")
        absent.setType(torch.OptionalType.ofTensor())  # type: ignore[attr-defined]
        return graph.op("Resize", images, absent, absent, shape, mode_s="linear", antialias_i=1, exclude_outside_i=1)


class _Prepare(nn.Module):
    """What the recipe's `sample` and `Pad` do, for one image, in operations that a trace keeps for any size."""

    def __init__(self, pad: Pad, image_size: int) -> None:
        super().__init__()
        self.pad = pad
        self.image_size = image_size

    def forward(self, images: list[Tensor], _targets: None = None) -> tuple[ImageList, None]:
        (image,) = images
        size = _size_of(image).double()
        shrunk = (size * (self.image_size / size.max()).clamp(max=1)).round().clamp(min=1).long()
        pixels = _Resize.apply(image[None].float(), torch.cat([torch.tensor([1, 3]), shrunk])).round()
        spare = (shrunk + MULTIPLE - 1).div(MULTIPLE, rounding_mode="trunc") * MULTIPLE - shrunk
        margins: Any = (0, spare[1], 0, spare[0])
        batch = nn.functional.pad((pixels - self.pad.mean) / self.pad.std, margins)
        sizes: Any = [(shrunk[0], shrunk[1])]
        self.scale = (size / shrunk).flip(0).repeat(2).float()
        return ImageList(batch, sizes), None

    def postprocess(self, detections: Any, *_sizes: Any) -> Any:
        return detections


def _size_of(image: Tensor) -> Tensor:
    """While tracing, a tensor's sizes are tensors."""
    sides: Any = image.shape
    return torch.stack([sides[1], sides[2]])


class _Whole(nn.Module):
    def __init__(self, model: Any, image_size: int) -> None:
        super().__init__()
        self.model = model.float()
        model.transform = _Prepare(model.transform, image_size)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (found,) = self.model([image.permute(2, 0, 1)])
        boxes = found["boxes"] * self.model.transform.scale
        real = ((boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])).nonzero()[:, 0]
        return boxes[real], found["scores"][real], found["labels"][real]


def write_onnx(model: nn.Module, image_size: int, classes: list[str], path: Path) -> None:
    if importlib.util.find_spec("onnx") is None:
        raise InputError('exporting a detector needs onnx. In the checkout, run: pip install ".[export]"')
    import onnx

    example = torch.zeros(96, 128, 3, dtype=torch.uint8)
    outputs = ["boxes", "scores", "labels"]
    axes = {"image": {0: "height", 1: "width"}} | {name: {0: "detections"} for name in outputs}
    written: Any = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of each Python value that the trace fixes
        torch.onnx.export(
            _Whole(model, image_size).eval(),
            (example,),
            written,
            input_names=["image"],
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,  # torchvision's detectors are written for tracing
        )
    graph = onnx.load_from_string(written.getvalue())
    onnx.helper.set_model_props(graph, {"classes": json.dumps(classes, ensure_ascii=False)})
    onnx.save(graph, path)
