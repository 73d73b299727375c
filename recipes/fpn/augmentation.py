"""Random changes to a training image and its boxes. They draw from torch's generator, which is seeded per sample."""

import torch
from torch import Tensor
from torchvision.ops import box_area, clip_boxes_to_image
from torchvision.transforms.v2 import functional as transforms

VISIBLE = 0.3  # of its area, that a box needs after a crop


def flipped(image: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    width = image.shape[2]
    x0, y0, x1, y1 = boxes.unbind(1)
    return image.flip(2), torch.stack([width - x1, y0, width - x0, y1], 1)


def cropped(image: Tensor, boxes: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """A random part of at most that width and height. Boxes that are mostly outside get no area."""
    width, height = min(size[0], image.shape[2]), min(size[1], image.shape[1])
    left, top = (int(torch.randint(spare + 1, ())) for spare in (image.shape[2] - width, image.shape[1] - height))
    inside = clip_boxes_to_image(boxes - torch.tensor([left, top, left, top]), (height, width))
    is_visible = box_area(inside) >= VISIBLE * box_area(boxes)
    return image[:, top : top + height, left : left + width].contiguous(), inside * is_visible[:, None]


def recoloured(image: Tensor) -> Tensor:
    contrast, saturation = (0.7 + 0.6 * torch.rand(2)).tolist()
    return transforms.adjust_saturation(transforms.adjust_contrast(image, contrast), saturation)
