"""`Buffers`: a snapshot of a model's buffers, which can be put back.

A forward pass may change a buffer in place, or put another in its place. A layer with buffers may also keep plain
attributes that go with them, such as the length of a cache, so those are part of the snapshot.
"""

import copy
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trainkit import compat
from trainkit import device as devices
from trainkit.comm.transport import as_bytes, dense, is_plain
from trainkit.errors import InputError

Place = tuple[nn.Module, str]  # a layer, and a name in it


class _Kept(NamedTuple):
    buffer: Tensor | None
    version: int = 0
    values: Tensor | None = None  # None: the buffer is too large to copy


def layers_with_buffers(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if compat.own_buffers(layer)]


class Buffers:
    def __init__(self, layers: list[nn.Module], largest: float = math.inf, like: "Buffers | None" = None) -> None:
        """Copy the buffers of fewer than `largest` bytes, but share with `like` those that haven't changed."""
        self._attributes = {layer: vars(layer).copy() for layer in layers}
        self._kept: dict[Place, _Kept] = {}
        unchanged = like.unchanged() if like else {}
        for layer in layers:
            for name, buffer in compat.own_buffers(layer).items():
                self._kept[layer, name] = unchanged.get((layer, name)) or _keep(buffer, largest)

    def unchanged(self) -> dict[Place, _Kept]:
        """Find the buffers that the model still holds as they were, with one wait for a GPU."""
        verdicts = {
            (layer, name): _is_unchanged(kept)
            for (layer, name), kept in self._kept.items()
            if compat.own_buffers(layer).get(name) is kept.buffer
        }
        answers = devices.read(list(verdicts.values()))
        return {place: self._kept[place] for place, is_unchanged in zip(verdicts, answers) if is_unchanged}

    def restore(self, over: "Buffers | None" = None) -> None:
        """Put the snapshot back. `over` is what the model holds now, and what the two share needn't be copied."""
        for layer, attributes in self._attributes.items():
            vars(layer).update(attributes)
        for (layer, name), kept in self._kept.items():
            if over is None or over._kept.get((layer, name)) is not kept:
                _put_back(layer, name, kept)

    def is_restored(self) -> bool:
        """Tell whether the model holds the snapshot. It compares on the CPU, since a GPU would need memory for it."""
        for (layer, name), (buffer, _, values) in self._kept.items():
            if getattr(layer, name) is not buffer:
                return False
            is_comparable = buffer is not None and values is not None and buffer.layout == torch.strided
            if is_comparable and not torch.equal(buffer.cpu(), values.cpu()):  # type: ignore[union-attr]
                return False
        return True

    def with_changes(self, before: "Buffers", after: "Buffers") -> "Buffers":
        """Give a copy that has taken over all in which `after` differs from `before`."""
        changed = copy.copy(self)
        changed._kept = self._kept | _changes(before._kept, after._kept)
        changed._attributes = {
            layer: attributes | _changes(before._attributes[layer], after._attributes[layer])
            for layer, attributes in self._attributes.items()
        }
        return changed

    def with_values_of(self, other: "Buffers") -> "Buffers":
        """Give a copy that has taken over those buffers that have the same shape. A cache may have grown."""
        changed = copy.copy(self)
        fitting = {place: kept for place, kept in other._kept.items() if _shape(kept) == _shape(self._kept.get(place))}
        changed._kept = self._kept | fitting
        return changed

    def without(self, places: Iterable[Place]) -> "Buffers":
        """Leave those buffers out of the snapshot, with the attributes of their layers."""
        for layer, name in places:
            self._kept.pop((layer, name), None)
            self._attributes.pop(layer, None)
        return self

    def differing(self) -> list[Place]:
        """Find the buffers that now have other bits."""
        return [place for place, values in self.copies().items() if not _has_the_bits(getattr(*place), values)]

    def copies(self) -> dict[Place, Tensor]:
        """Give the copies of the dense buffers."""
        copied = {place: kept.values for place, kept in self._kept.items() if kept.values is not None}
        return {place: values for place, values in copied.items() if is_plain(values)}


def _shape(kept: _Kept | None) -> torch.Size | None:
    return None if kept is None or kept.values is None else kept.values.shape


def _changes(before: dict, after: dict) -> dict:
    return {key: value for key, value in after.items() if key not in before or before[key] is not value}


def _keep(buffer: Tensor | None, largest: float) -> _Kept:
    if buffer is None:
        return _Kept(None)
    is_copied = buffer.numel() * buffer.itemsize < largest
    return _Kept(buffer, compat.version(buffer), buffer.detach().clone() if is_copied else None)


def _is_unchanged(kept: _Kept) -> Tensor:
    """Compare a buffer by its bits, since BatchNorm's kernels and writes to `.data` leave the version as it is."""
    buffer, version, values = kept
    if buffer is None or values is None or not is_plain(buffer):
        return torch.tensor(buffer is None or compat.version(buffer) == version)
    return _has_the_bits(buffer, values)


def _has_the_bits(buffer: Tensor | None, values: Tensor) -> Tensor:
    if buffer is None or (buffer.shape, buffer.dtype) != (values.shape, values.dtype):
        return torch.tensor(False)
    return (as_bytes(dense(buffer)) == as_bytes(dense(values))).all()


def _put_back(layer: nn.Module, name: str, kept: _Kept) -> None:
    buffer, version, values = kept
    setattr(layer, name, buffer)
    if buffer is None:
        return
    if values is None:
        if compat.version(buffer) != version:
            raise InputError(f"the large buffer {name} has changed, and only train.skip keeps a copy of it.")
    elif buffer.shape == values.shape and buffer.layout == torch.strided and buffer.is_contiguous():
        buffer.detach().copy_(values)
    else:
        buffer.data = values.clone()
