"""What `train.precision` does: to the model's weights, to each batch, to the forward call, and to the loss's scale."""

import contextlib
import copy
from typing import Any, Literal

import torch
from torch import Tensor, nn

from trainkit import device as devices
from trainkit import tree
from trainkit.tree import Tree

PrecisionName = Literal["fp32", "fp64", "bf16", "fp16"]
_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Precision:
    def __init__(self, name: PrecisionName, device: torch.device) -> None:
        self.name = name
        self.device = device

    def convert(self, model: nn.Module) -> None:
        if self.name == "fp64":
            model.double()

    def place_batch(self, batch: Tree) -> Tree:
        batch = devices.move(batch, self.device)
        return tree.map_leaves(_doubled, batch) if self.name == "fp64" else batch

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        if self.name in _HALVES:
            return torch.autocast(self.device.type, _HALVES[self.name])
        return contextlib.nullcontext()

    def scaler(self) -> torch.amp.GradScaler:
        """Only fp16 needs its loss scaled; otherwise the scaler does nothing."""
        return torch.amp.GradScaler(self.device.type, enabled=self.name == "fp16")


def _doubled(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.double() if leaf.is_floating_point() else leaf
    if all(callable(getattr(type(leaf), method, None)) for method in ("apply", "to_dict", "to")):
        return copy.copy(leaf).apply(_doubled)  # PyTorch Geometric's graphs and batches
    return leaf
