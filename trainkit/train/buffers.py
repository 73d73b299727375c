"""A model's buffers, such as BatchNorm's statistics, as they were before an attempt."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from trainkit.comm import compat
from trainkit.errors import InputError

LARGE = 2**26  # bytes from which a buffer is copied only if the run has asked for rollbacks


class _Kept(NamedTuple):
    layer: nn.Module
    name: str
    buffer: Tensor | None
    version: int
    values: Tensor | None


class Buffers:
    def __init__(self, model: nn.Module, copies_large_ones: bool) -> None:
        self._layers = [layer for layer in model.modules() if compat.own_buffers(layer)]
        self._copies_large_ones = copies_large_ones
        self._kept: list[_Kept] = []
        self._attributes: list[dict[str, object]] = []  # by layer. A cache has its length in one

    def remember(self) -> None:
        self.forget()
        self._attributes = [vars(layer).copy() for layer in self._layers]
        for layer in self._layers:
            for name, buffer in compat.own_buffers(layer).items():
                if buffer is None:
                    self._kept.append(_Kept(layer, name, None, 0, None))
                    continue
                is_copied = self._copies_large_ones or buffer.numel() * buffer.itemsize < LARGE
                values = buffer.detach().clone() if is_copied else None
                self._kept.append(_Kept(layer, name, buffer, compat.version(buffer), values))

    def forget(self) -> None:
        self._kept = []
        self._attributes = []

    def restore(self) -> None:
        """A forward pass may have changed a buffer in place, or put another in its place."""
        for layer, attributes in zip(self._layers, self._attributes):
            vars(layer).update(attributes)
        for layer, name, buffer, version, values in self._kept:
            setattr(layer, name, buffer)
            if buffer is None:
                continue
            if values is None:
                if compat.version(buffer) != version:
                    raise InputError(f"the large buffer {name} has changed, and only train.skip keeps a copy of it.")
            elif buffer.shape == values.shape and buffer.layout == torch.strided and buffer.is_contiguous():
                buffer.detach().copy_(values)
            else:
                buffer.data = values.clone()

    def are_restored(self) -> bool:
        """Another thread's forward pass may have gone on since `restore`."""
        for layer, name, buffer, _, values in self._kept:
            if getattr(layer, name) is not buffer:
                return False
            if buffer is not None and values is not None and not _is_same(buffer, values):
                return False
        return True


def _is_same(one: Tensor, other: Tensor) -> bool:
    return one.layout != torch.strided or torch.equal(one, other)
