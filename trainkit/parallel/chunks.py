"""`Chunked`: a tensor of which this rank holds rectangular pieces, which torch.distributed.checkpoint calls chunks.

A rank's copy of its own shard is one such. So is a stored tensor, whose chunks are mapped from the files of the ranks
that wrote them, and take no memory until they are read. Any rank can cut its own shard from those, however the tensor
was sharded before, and without a collective.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainkit import compat, tree
from trainkit.comm.group import Group
from trainkit.device import CPU
from trainkit.parallel.fsdp import copy_to_cpu, is_sharded, own_part
from trainkit.tree import Tree


class Chunk(NamedTuple):
    offsets: Sequence[int]  # of its first value in the whole tensor
    values: Tensor


class Chunked:
    def __init__(self, shape: Sequence[int], dtype: torch.dtype, chunks: list[Chunk]) -> None:
        self.shape = torch.Size(shape)
        self.dtype = dtype
        self.chunks = chunks

    @torch.no_grad()
    def copy_into(self, tensor: Tensor) -> Tensor:
        """Fill this rank's part of `tensor`, which may be sharded."""
        self._fill(own_part(tensor), offsets_of(tensor))
        return tensor

    def whole(self) -> Tensor:
        return self.copy_into(torch.empty(self.shape, dtype=self.dtype, device=CPU))

    def part_like(self, tensor: Tensor) -> "Chunked":
        """Copy to the CPU the part that this rank holds of `tensor`."""
        chunk = Chunk(offsets_of(tensor), torch.empty(own_part(tensor).shape, dtype=self.dtype, device=CPU))
        self._fill(chunk.values, chunk.offsets)
        return Chunked(self.shape, self.dtype, [chunk])

    def _fill(self, target: Tensor, offsets: Sequence[int]) -> None:
        for chunk in self.chunks:
            source, destination = chunk.values, target
            for dim, (theirs, ours) in enumerate(zip(chunk.offsets, offsets)):
                start = max(theirs, ours)
                length = min(theirs + source.shape[dim], ours + destination.shape[dim]) - start
                if length <= 0:
                    break
                source = source.narrow(dim, start - theirs, length)
                destination = destination.narrow(dim, start - ours, length)
            else:
                destination.copy_(source)


def offsets_of(tensor: Tensor) -> Sequence[int]:
    """Give where this rank's part begins in the whole."""
    return compat.shard_offsets(tensor) if is_sharded(tensor) else (0,) * tensor.dim()


def is_first_holder(group: Group, tensor: Any) -> bool:
    """Tell whether this rank is the one that saves its part, of all that hold the same."""
    if not is_sharded(tensor):
        return group.is_main
    coordinates = tensor.device_mesh.get_coordinate()
    return not any(place for place, placement in zip(coordinates, tensor.placements) if placement.is_replicate())


def own_copy(group: Group, tensor: Any) -> Chunked:
    """Copy to the CPU what this rank saves of the tensor. An empty shard adds nothing to the first."""
    if is_sharded(tensor) and any(placement.is_partial() for placement in tensor.placements):
        tensor = tensor.full_tensor()  # the ranks hold summands
    values = own_part(tensor.detach())
    if not is_first_holder(group, tensor) or not (values.numel() or group.is_main):
        return Chunked(tensor.shape, tensor.dtype, [])
    return Chunked(tensor.shape, tensor.dtype, [Chunk(offsets_of(tensor), copy_to_cpu(values))])


def as_chunked(value: Tensor | Chunked) -> Chunked:
    """Wrap what this rank holds of it, without a copy."""
    if isinstance(value, Chunked):
        return value
    return Chunked(value.shape, value.dtype, [Chunk(offsets_of(value), own_part(value.detach()))])


def joined(value: Tree) -> Tree:
    """Give the tree with a whole tensor in place of each `Chunked`."""
    if not any(isinstance(leaf, Chunked) for _, leaf in tree.leaves(value)):
        return value
    return tree.map_leaves(lambda leaf: leaf.whole() if isinstance(leaf, Chunked) else leaf, value)


def laid_out_like(value: Any, parameter: Tensor) -> Any:
    """Shard or stride stored state as its parameter is, if it has that shape. Fused optimisers rely on the strides."""
    is_dense = isinstance(value, Chunked) or (isinstance(value, Tensor) and not value.is_sparse)
    if not is_dense or not value.shape or value.shape != parameter.shape:
        return joined(value)
    return as_chunked(value).copy_into(torch.empty_like(parameter, dtype=value.dtype))
