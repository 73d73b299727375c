"""Capturing a model's features, beside torchextractor and a hook of one's own."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torchvision
from torch import nn

import trainkit

from .measure import Row, on_rank_0, versus

LAYERS = ["layer1", "layer2", "layer3", "layer4"]


def _by_hand(model: nn.Module, images: torch.Tensor) -> Any:
    kept: list[torch.Tensor] = []
    hooks = [model.get_submodule(name).register_forward_hook(lambda *call: kept.append(call[2])) for name in LAYERS]
    model(images)
    for hook in hooks:
        hook.remove()
    return kept


def _captured(model: nn.Module, images: torch.Tensor) -> Any:
    with trainkit.capture(model, LAYERS) as features:
        model(images)
    return features


@on_rank_0
def capture() -> Iterator[Row]:
    import torchextractor

    model, twin = (torchvision.models.resnet18().eval().requires_grad_(False) for _ in range(2))
    for ours, theirs in zip(model.parameters(), twin.parameters()):
        theirs.data = ours.data  # so that both find their weights in the same cache
    extractors = torchextractor.Extractor(twin, LAYERS), trainkit.Extractor(model, LAYERS)
    for shape in ((1, 3, 32, 32), (1, 3, 224, 224), (10, 3, 224, 224)):
        images, on = torch.rand(shape), f"on ResNet-18, {list(shape)}"
        yield versus(f"Extractor {on}", "torchextractor", *(partial(each, images) for each in extractors), seconds=1.5)
        yield versus(f"capture {on}", "hooks", partial(_by_hand, model, images), partial(_captured, model, images))
    names = partial(trainkit.layer_names, model)
    yield versus("layer_names of ResNet-18", "torchextractor", partial(torchextractor.list_module_names, model), names)
