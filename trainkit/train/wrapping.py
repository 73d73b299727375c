"""DDP or FSDP2 around the model, and sharded tensors to and from whole ones."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainkit import tree
from trainkit.comm import compat, world

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class Outer(nn.Module):
    """What DDP or FSDP wraps. Its forward runs any code on the model, so a recipe never sees the wrapper."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def wrap(module: nn.Module, strategy: str) -> nn.Module:
    if strategy == "ddp":
        return compat.ddp_without_buffer_sync(module) if world.current().size > 1 else module
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, world.current().device.type)  # type: ignore[arg-type]
    for parameter in module.parameters():  # FSDP refuses channels-last weights
        parameter.data = parameter.data.contiguous()
    uses = Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
    for unit in _units(module.model, _size(module) // 4):  # type: ignore[arg-type]
        if all(uses[id(parameter)] == 1 for parameter in unit.parameters()):  # tied weights stay with the root
            fully_shard(unit, mesh=mesh)
    return fully_shard(module, mesh=mesh)  # type: ignore[return-value]


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _units(module: nn.Module, limit: int) -> Iterator[nn.Module]:
    """The blocks to shard: the outermost with at most `limit` parameters, or with no blocks inside them.

    A single layer outside a container is none, since its owner may read its weights without calling it.
    """
    for child in module.children():
        inner = list(_units(child, limit))
        is_block = any(True for _ in child.children()) or isinstance(module, _CONTAINERS)
        can_be_called = type(child).forward is not nn.Module.forward and not isinstance(child, nn.ParameterList)
        if is_block and can_be_called and _size(child) and (_size(child) <= limit or not inner):
            yield child
        else:
            yield from inner


def is_sharded(value: Any) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "full_tensor")


def whole(value: Any) -> Any:
    """A tree on rank 0's CPU, with sharded tensors joined. Every rank must call it; the others get no tensors."""

    def fetch(tensor: Any) -> Tensor | None:
        tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
        layout = torch.preserve_format if tensor.is_sparse else torch.contiguous_format
        return tensor.detach().to("cpu", copy=True, memory_format=layout) if world.current().is_main else None

    return tree.map_tensors(fetch, value)


def laid_out_like(value: Any, parameter: Any) -> Any:
    """Optimiser state of a parameter's shape, sharded or strided as that is. Fused optimisers rely on the strides."""
    if not (isinstance(value, Tensor) and value.dim() and value.shape == parameter.shape) or value.is_sparse:
        return value
    if not is_sharded(parameter):
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(
        value.to(parameter.device), parameter.device_mesh, parameter.placements, src_data_rank=None
    )
