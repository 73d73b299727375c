"""The detectors, from torchvision's parts, with padding and losses that don't depend on the number of ranks.

Under `train.compile`, only FCOS's convolutions are compiled. The code around them loops over images and boxes, and
would be compiled anew for each batch.
"""

import re
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models.detection import FCOS, FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.fcos import FCOSHead
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import MultiScaleRoIAlign
from torchvision.ops.feature_pyramid_network import ExtraFPNBlock

import trainkit
from trainkit import InputError, Mean

LAYERS = {4: "layer1", 8: "layer2", 16: "layer3", 32: "layer4"}  # of a ResNet, by stride
MULTIPLE = 32  # of which a padded image's sides are


def _full(tensor: Tensor) -> Tensor:
    """Under autocast, pixel coordinates and summed losses need more than half precision."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class Pad(nn.Module):
    """Takes the place of torchvision's transform: uint8 images of any size in, one normalised batch out."""

    mean: Tensor
    std: Tensor

    def __init__(self, whole_batch: bool) -> None:
        super().__init__()
        self.whole_batch = whole_batch
        self.register_buffer("mean", 255 * torch.tensor([0.485, 0.456, 0.406])[:, None, None], persistent=False)
        self.register_buffer("std", 255 * torch.tensor([0.229, 0.224, 0.225])[:, None, None], persistent=False)

    @torch.compiler.disable
    def forward(self, images: list[Tensor], targets: Any = None) -> tuple[ImageList, Any]:
        sizes = [(image.shape[1], image.shape[2]) for image in images]
        largest = torch.tensor(sizes).amax(0)
        if self.whole_batch:  # padding enters BatchNorm's statistics, so it must be what one process would use
            largest = trainkit.all_reduce(largest, "max")
        height, width = (-(-side // MULTIPLE) * MULTIPLE for side in largest.tolist())
        batch = self.mean.new_zeros(len(images), height, width, 3).permute(0, 3, 1, 2)  # channels last is faster
        for slot, image in zip(batch, images):
            slot[:, : image.shape[1], : image.shape[2]] = (image - self.mean) / self.std
        return ImageList(batch, sizes), targets

    def postprocess(self, detections: Any, *_sizes: Any) -> Any:
        return detections


class Levels(ExtraFPNBlock):
    """Adds no level to the pyramid."""

    def forward(self, results: list[Tensor], x: list[Tensor], names: list[str]) -> tuple[list[Tensor], list[str]]:
        return [_full(level) for level in results], names


class Anchors(AnchorGenerator):
    forward = torch.compiler.disable(AnchorGenerator.forward)


class GlobalFCOS(FCOS):
    forward = torch.compiler.disable(FCOS.forward, recursive=False)
    compute_loss = torch.compiler.disable(FCOS.compute_loss)


class GlobalFCOSHead(FCOSHead):
    def forward(self, x: list[Tensor]) -> dict[str, Tensor]:
        return {key: _full(value) for key, value in super().forward(x).items()}

    def compute_loss(self, targets: Any, outputs: Any, anchors: Any, matched: list[Tensor]) -> Any:
        """torchvision divides by this rank's foreground count. A Mean divides by the whole batch's."""
        foreground = int((torch.stack(matched) >= 0).sum())
        losses = super().compute_loss(targets, outputs, anchors, matched)
        return {key: Mean(loss * max(1, foreground), foreground) for key, loss in losses.items()}


class Counting:
    """Wraps a sampler of anchors or proposals, and remembers how many it drew."""

    def __init__(self, sampler: Any) -> None:
        self.sampler, self.count = sampler, 0

    def __call__(self, labels: list[Tensor]) -> Any:
        positive, negative = self.sampler(labels)
        self.count = int(torch.cat([*positive, *negative]).count_nonzero())
        return positive, negative


class GlobalFasterRCNN(FasterRCNN):
    """Each stage's losses are means over what it sampled. Classes count from 0 outside, as for FCOS."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for stage in (self.rpn, self.roi_heads):
            stage.fg_bg_sampler = Counting(stage.fg_bg_sampler)
        self.rpn.head.register_forward_hook(_full_outputs)
        self.roi_heads.box_predictor.register_forward_hook(_full_outputs)

    def forward(self, images: list[Tensor], targets: Any = None) -> Any:
        if not self.training:
            return [found | {"labels": found["labels"] - 1} for found in super().forward(images)]
        losses = super().forward(images, [target | {"labels": target["labels"] + 1} for target in targets])
        stages = {key: self.rpn if key in ("loss_objectness", "loss_rpn_box_reg") else self.roi_heads for key in losses}
        counts = {key: stage.fg_bg_sampler.count for key, stage in stages.items()}
        return {key.removeprefix("loss_"): Mean(loss * counts[key], counts[key]) for key, loss in losses.items()}


def _full_outputs(_layer: nn.Module, _inputs: Any, outputs: Any) -> Any:
    return tuple([_full(level) for level in part] if isinstance(part, list) else _full(part) for part in outputs)


def detector(resnet: nn.Module, head: str, classes: int, channels: int, whole_batch: bool, strides: list[int]) -> Any:
    levels = {LAYERS[stride]: f"p{stride.bit_length() - 1}" for stride in strides}
    widths = [resnet.fc.in_features * stride // 32 for stride in strides]  # type: ignore[union-attr, operator]
    backbone = BackboneWithFPN(resnet, levels, widths, channels, Levels())
    if head == "fcos":
        anchors = Anchors([(stride,) for stride in strides], [(1.0,)] * len(strides))
        fcos_head = GlobalFCOSHead(channels, 1, classes, num_convs=2)
        nn.init.constant_(fcos_head.regression_head.bbox_reg.bias, 1.0)  # from 0, its ReLU often stays shut
        model = GlobalFCOS(
            backbone, classes, anchor_generator=anchors, head=fcos_head, score_thresh=0.05, nms_thresh=0.5
        )
    else:
        model = GlobalFasterRCNN(
            backbone,
            rpn_anchor_generator=AnchorGenerator(
                [(3 * s, 4 * s + s // 2) for s in strides], [(0.5, 1.0, 2.0)] * len(strides)
            ),
            rpn_pre_nms_top_n_train=500,
            rpn_pre_nms_top_n_test=500,
            rpn_post_nms_top_n_train=300,
            rpn_post_nms_top_n_test=200,
            box_roi_pool=MultiScaleRoIAlign(list(levels.values()), 7, 2),
            box_head=TwoMLPHead(channels * 49, 4 * channels),
            box_predictor=FastRCNNPredictor(4 * channels, classes + 1),
            box_batch_size_per_image=64,
        )
    model.transform = Pad(whole_batch)
    return model.to(memory_format=torch.channels_last)


def class_rows(model: Any) -> dict[nn.Module, int]:
    """The layers with rows for each class, and how many."""
    if isinstance(model, FCOS):
        return {model.head.classification_head.cls_logits: 1}
    return {model.roi_heads.box_predictor.cls_score: 1, model.roi_heads.box_predictor.bbox_pred: 4}


def freeze(model: Any, stages: int) -> None:
    """The stem is the first stage, and each of the ResNet's four layers is one more. Their statistics stay too."""
    names = ["conv1", "bn1", *LAYERS.values()][: stages + 1] if stages else []
    for name, block in model.backbone.body.items():
        if name in names:
            block.requires_grad_(False).eval()


def resnet(name: str, weights: str | None) -> nn.Module:
    """`weights` is a file or a Hugging Face name, with torchvision's or timm's keys."""
    model = torchvision.models.get_model(name, weights=None, zero_init_residual=True)
    if weights:
        with trainkit.main_first():
            state = _read_weights(weights)
        wanted = {key: value for key, value in model.state_dict().items() if not key.startswith("fc.")}
        given = {
            key.removeprefix("module."): value for key, value in state.items() if not re.match(r"(module\.)?fc\.", key)
        }
        odd = [
            key
            for key in {**wanted, **given}
            if getattr(given.get(key), "shape", None) != getattr(wanted.get(key), "shape", ())
        ]
        if odd := [key for key in odd if not key.endswith("num_batches_tracked")]:
            raise InputError(
                f"{weights} doesn't fit recipe.backbone={name}: {len(odd)} entries differ, such as {odd[0]}."
            )
        model.load_state_dict(given, strict=False)
    return model


def _read_weights(source: str) -> dict[str, Tensor]:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    path = Path(source).expanduser()
    is_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and path.suffix not in (".pt", ".pth", ".bin", ".safetensors")
    try:
        if is_name and not path.is_file():
            path = Path(hf_hub_download(source, "model.safetensors"))
        state = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        return dict(state.get("state_dict", state))
    except Exception as error:
        reason = str(error).strip().split("\n")[0][:200]
        raise InputError(
            f"recipe.backbone_weights: can't load {source} as a file or a Hugging Face name: {reason}"
        ) from None
