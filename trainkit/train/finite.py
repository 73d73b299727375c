"""Finding the numbers that aren't finite, with one pass over them and one wait for the device."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from trainkit import device as devices
from trainkit.comm import compat
from trainkit.train.fsdp import own_part


def _own_values(tensor: Tensor) -> Tensor:
    tensor = own_part(tensor)
    return tensor if tensor.layout == torch.strided else tensor.to_sparse_coo().coalesce().values()


def norms(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Of this rank's part of each. A norm isn't finite if a value isn't, and also if the values are huge."""
    return compat.norms([_own_values(tensor) for tensor in tensors])


def kind_of_fault(tensor: Tensor) -> str:
    """NaN or infinity, in words, or nothing."""
    values = _own_values(tensor)
    if values.isnan().any():
        return "NaN"
    return "infinity" if values.isinf().any() else ""


@torch.no_grad()
def not_finite(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """The kind of fault of each tensor that has one."""
    floats = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point() and tensor.itemsize > 1}
    sizes = devices.read(norms(floats.values()))
    kinds = {name: kind_of_fault(floats[name]) for name, size in zip(floats, sizes) if not math.isfinite(size)}
    return {name: kind for name, kind in kinds.items() if kind}
