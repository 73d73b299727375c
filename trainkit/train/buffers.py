"""A model's buffers, such as BatchNorm's statistics, as they were before an attempt."""

from typing import NamedTuple

from torch import Tensor, nn


class _Kept(NamedTuple):
    layer: nn.Module
    name: str
    buffer: Tensor
    values: Tensor


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        self._layers = [layer for layer in model.modules() if list(layer.buffers(recurse=False))]
        self._kept: list[_Kept] = []

    def remember(self) -> None:
        self._kept = [
            _Kept(layer, name, buffer, buffer.detach().clone())
            for layer in self._layers
            for name, buffer in layer.named_buffers(recurse=False)
        ]

    def restore(self) -> None:
        """A forward pass may have changed a buffer in place, or put another in its place."""
        for layer, name, buffer, values in self._kept:
            buffer.data = values.clone()
            setattr(layer, name, buffer)
