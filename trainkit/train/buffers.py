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
    buffer: Tensor
    version: int
    values: Tensor | None


class Buffers:
    def __init__(self, model: nn.Module, copies_large_ones: bool) -> None:
        self._layers = [layer for layer in model.modules() if list(layer.buffers(recurse=False))]
        self._copies_large_ones = copies_large_ones
        self._kept: list[_Kept] = []

    def remember(self) -> None:
        self.forget()
        for layer in self._layers:
            for name, buffer in layer.named_buffers(recurse=False):
                is_copied = self._copies_large_ones or buffer.numel() * buffer.itemsize < LARGE
                values = buffer.detach().clone() if is_copied else None
                self._kept.append(_Kept(layer, name, buffer, compat.version(buffer), values))

    def forget(self) -> None:
        self._kept = []

    def restore(self) -> None:
        """A forward pass may have changed a buffer in place, or put another in its place."""
        for layer, name, buffer, version, values in self._kept:
            setattr(layer, name, buffer)
            if values is None:
                if compat.version(buffer) != version:
                    raise InputError(f"the large buffer {name} has changed, and only train.skip keeps a copy of it.")
            elif buffer.shape == values.shape and buffer.layout == torch.strided and buffer.is_contiguous():
                buffer.detach().copy_(values)
            else:
                buffer.data = values.clone()

    def are_restored(self) -> bool:
        """Another thread's forward pass may have gone on since `restore`."""
        return all(
            getattr(kept.layer, kept.name) is kept.buffer
            and (kept.values is None or _is_same(kept.buffer, kept.values))
            for kept in self._kept
        )


def _is_same(one: Tensor, other: Tensor) -> bool:
    return one.layout != torch.strided or torch.equal(one, other)
