"""Finds tensors that hold NaN or infinity, whole or sharded, with one pass over them and one wait for the device."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from trainkit import compat
from trainkit.parallel.fsdp import own_part


def _own_values(tensor: Tensor) -> Tensor:
    tensor = own_part(tensor)
    return tensor if tensor.layout == torch.strided else tensor.to_sparse_coo().coalesce().values()


def norms(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Give the norm of this rank's part of each. It isn't finite if a value isn't, and also if the values are huge."""
    return compat.norms([_own_values(tensor) for tensor in tensors])


def kind_of_fault(tensor: Tensor) -> str:
    """Say whether the tensor holds NaN or infinity, or give nothing."""
    values = _own_values(tensor)
    if values.isnan().any():
        return "NaN"
    return "infinity" if values.isinf().any() else ""


def not_finite(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Give the kind of fault of each tensor that has one."""
    floats = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point() and tensor.itemsize > 1}
    on_gpu_first = sorted(map(_own_values, floats.values()), key=lambda tensor: tensor.is_cpu)  # it sums on the first's
    if torch.nn.utils.get_total_norm(on_gpu_first).isfinite():
        return {}
    return {name: kind for name, tensor in floats.items() if (kind := kind_of_fault(tensor))}
