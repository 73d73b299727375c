"""Checks that the ranks' copies of a model are still equal, and makes them so at the start.

DDP shares only gradients, so anything else that changes a weight on one rank goes unnoticed. The ranks compare
checksums first, so equal replicas cost one pass over the weights and one small handshake.
"""

import functools
import hashlib
import math
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trainkit import compat, fingerprint, world
from trainkit.collectives.objects import broadcast_over
from trainkit.comm.calls import Call
from trainkit.comm.callsite import user_line
from trainkit.comm.group import Group
from trainkit.comm.handshake import all_gather_values
from trainkit.comm.notices import warn_once
from trainkit.comm.transport import as_bytes, dense, is_plain
from trainkit.compat import uncompiled
from trainkit.errors import RankMismatch
from trainkit.nn.batchnorm import is_local_batchnorm
from trainkit.nn.capture import layers_of
from trainkit.parallel.fsdp import is_sharded, own_part

_WORDS_AT_ONCE = 2**19  # in a checksum, to bound its memory
_TENSORS_AT_ONCE = 32  # in a copy from rank 0, to bound its memory
_WORDS = {1: torch.int8, 2: torch.int16}  # by the size of an element; all others are whole int32s

UNKNOWN_CAUSE = (
    "Something changes it on some ranks only, or from this rank's data alone, or its gradient isn't shared. "
    "Make every change to the weights on all ranks alike, and take its data from trainkit.gather."
)
MAX_NORM = (
    "nn.Embedding(max_norm=...) rescales only the rows that this rank looks up. Drop max_norm, and rescale all rows on "
    "every rank, in Recipe.after_step: weight.data.renorm_(2, 0, max_norm)."
)


class Difference(NamedTuple):
    name: str
    size: float
    rank: int  # the one that is furthest from the other
    has_max_norm: bool
    other: int = 0

    def __str__(self) -> str:
        return f'"{self.name}" differs by {self.size:.3g} between rank {self.other} and rank {self.rank}.'

    @property
    def likely_cause(self) -> str:
        return MAX_NORM if self.has_max_norm else UNKNOWN_CAUSE

    @property
    def as_buffer(self) -> str:
        return (
            f"the buffer {self} It is probably updated from this rank's batch alone, so the result depends on the "
            "number of ranks. Update it from all ranks' rows, with trainkit.Mean(...).reduce() or trainkit.gather."
        )


class Differences(NamedTuple):
    """The first of each kind that is beyond rounding."""

    parameter: Difference | None = None
    buffer: Difference | None = None


class _Entry(NamedTuple):
    layer: nn.Module
    tensor: Tensor
    is_buffer: bool


def stop_or_warn(problem: str, strict: bool) -> None:
    """Stop because weights or data differ between the ranks, or else warn once."""
    if strict:
        raise RankMismatch(f"{problem}\nIf this is meant, train.strict=false makes it a warning.")
    warn_once(problem, about=problem.partition(":")[0])


@uncompiled
def check_replicas(model: nn.Module) -> None:
    """Raise RankMismatch on all ranks if a parameter differs between them by more than rounding.

    Every rank must call it. A buffer that differs gives one warning, unless it is a local BatchNorm's.
    """
    found = compare_replicas(world.group(), Call("check_replicas", user_line()), model)
    if found.parameter:
        raise RankMismatch(f"the ranks' weights differ.\n  {found.parameter}\n{found.parameter.likely_cause}")
    if found.buffer:
        warn_once(found.buffer.as_buffer, about=f"buffer {found.buffer.name}")


def compare_replicas(
    group: Group, call: Call, model: nn.Module, resync: bool = False, buffers: Container[str] | None = None
) -> Differences:
    """Compare the parameters, and the `buffers` of these names or else all. Every rank gets the same answer.

    With `resync`, parameters that differ by rounding become rank 0's, lest it grow.
    """
    if group.size == 1:
        return Differences()
    in_shards = _compare_shards(group, call, model)
    if in_shards:
        return Differences(in_shards)
    entries = {
        name: entry for name, entry in _entries(model) if not entry.is_buffer or buffers is None or name in buffers
    }
    own = checksums({name: entry.tensor for name, entry in entries.items()})
    overall = hashlib.blake2b(repr(own).encode(), digest_size=8).digest()
    if len(set(all_gather_values(group, call, overall))) == 1:
        return Differences()

    mains = broadcast_over(group, own)
    own_suspects = [name for name in {**mains, **own} if own.get(name) != mains.get(name)]
    suspects = dict.fromkeys(name for names in all_gather_values(group, call, own_suspects) for name in names)
    parameter = buffer = None
    for name in sorted(suspects, key=lambda name: list(mains).index(name) if name in mains else len(mains)):
        entry = entries.get(name)
        is_buffer = any(all_gather_values(group, call, entry is not None and entry.is_buffer))
        if is_buffer:
            buffer = buffer or _difference(group, call, name, entry, is_buffer, resync=False)
        else:
            parameter = parameter or _difference(group, call, name, entry, is_buffer, resync)
    return Differences(parameter, buffer)


def _compare_shards(group: Group, call: Call, model: nn.Module) -> Difference | None:
    """Compare HSDP's copies of each shard. They get the same bits of its gradient, so no rounding is allowed."""
    shards = {name: each for name, each in model.named_parameters() if is_sharded(each) and _has_copies(each)}
    if not shards:
        return None
    own = checksums({name: own_part(tensor.detach()) for name, tensor in shards.items()})
    first: Any = next(iter(shards.values()))
    by_rank = all_gather_values(
        group, call, (first.device_mesh.get_coordinate()[-1], fingerprint.digest(list(own.values())))
    )
    holders: dict[int, int] = {}  # the first of each shard
    for rank, (place, digest) in enumerate(by_rank):
        other = holders.setdefault(place, rank)
        if digest != by_rank[other][1]:
            theirs, ours = (broadcast_over(group, own, src) for src in (other, rank))
            name = next(name for name in ours if ours[name] != theirs[name])
            one, two = (broadcast_over(group, own_part(shards[name].detach()), src) for src in (other, rank))
            return Difference(name, float((one - two).abs().max()), rank, has_max_norm=False, other=other)
    return None


def _has_copies(sharded: Any) -> bool:
    return any(each.is_replicate() for each in sharded.placements)


def copy_from_main(group: Group, tensors: dict[str, Tensor]) -> None:
    """Give this rank's tensors the values of rank 0's, in place. Every rank must call it."""
    if group.size == 1:
        return
    names = broadcast_over(group, list(tensors))
    for start in range(0, len(names), _TENSORS_AT_ONCE):
        own = {name: tensors[name].detach() for name in names[start : start + _TENSORS_AT_ONCE] if name in tensors}
        for name, value in broadcast_over(group, own).items():
            if name in own and own[name].shape == value.shape:  # a cache may have grown to this rank's longest input
                own[name].copy_(value)


def stored_buffers(model: nn.Module, syncs_norms: bool) -> dict[str, tuple[nn.Module, str]]:
    """Find the buffers of the state dict that all ranks must have alike, with their layers and their names in those."""
    return {
        f"{prefix}.{name}".removeprefix("."): (layer, name)
        for prefix, layer in layers_of(model)
        if not is_local_batchnorm(layer) and (syncs_norms or not isinstance(layer, compat.NormBase))
        for name in compat.stored_buffers(layer)
    }


def _entries(model: nn.Module) -> Iterator[tuple[str, _Entry]]:
    """Yield what should be equal. FSDP's shards aren't, nor are the statistics of a BatchNorm that was left local."""
    seen = set()
    for prefix, layer in layers_of(model):
        tensors: dict[str, Tensor] = dict(layer.named_parameters(prefix, recurse=False))
        if not is_local_batchnorm(layer):
            tensors.update(layer.named_buffers(prefix, recurse=False))
        for name, tensor in tensors.items():
            if id(tensor) not in seen and not nn.parameter.is_lazy(tensor) and is_plain(tensor):
                seen.add(id(tensor))
                yield name, _Entry(layer, tensor.detach(), is_buffer=not isinstance(tensor, nn.Parameter))


def checksums(tensors: dict[str, Tensor]) -> dict[str, bytes]:
    """Hash each tensor's bits on its device, with one wait for a GPU."""
    sums = [_weighted_sums(tensor) for tensor in tensors.values()]
    if not sums:
        return {}
    on_cpu = torch.cat([each.to(sums[0].device) for each in sums]).cpu().split([len(each) for each in sums])
    return {name: hashlib.blake2b(own.numpy().data, digest_size=8).digest() for name, own in zip(tensors, on_cpu)}


def _weighted_sums(tensor: Tensor) -> Tensor:
    """Sum each stretch of words, each times a random factor for its place. So values that change places show too."""
    words = as_bytes(dense(tensor)).view(_WORDS.get(tensor.itemsize, torch.int32))
    factors = _factors(words.device)
    return torch.stack([(stretch * factors[: len(stretch)]).sum() for stretch in words.split(_WORDS_AT_ONCE)])


@functools.cache
def _factors(device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.PCG64(0).random_raw(_WORDS_AT_ONCE).view(np.int64)).to(device)


def _difference(
    group: Group, call: Call, name: str, entry: _Entry | None, is_buffer: bool, resync: bool
) -> Difference | None:
    mains = broadcast_over(group, entry.tensor if entry and group.is_main else None)
    if entry is None or mains is None or mains.shape != entry.tensor.shape:
        own_gap = 0.0 if is_buffer else math.inf  # a cache may have grown to this rank's longest input
    else:
        own_gap = gap_between(entry.tensor, mains.to(entry.tensor.device))
    gaps = all_gather_values(group, call, own_gap)
    size = max(gaps)
    if size > 0:
        has_max_norm = entry is not None and getattr(entry.layer, "max_norm", None) is not None
        return Difference(name, size, gaps.index(size), has_max_norm)
    if resync and entry and mains is not None:
        entry.tensor.copy_(mains)
    return None


def gap_between(own: Tensor, mains: Tensor) -> float:
    """Give the largest difference, or 0 where that is rounding: beyond two thirds of the largest value's digits."""
    if not own.numel():
        return 0.0
    is_rounded = own.is_floating_point() or own.is_complex()
    wide = torch.promote_types(own.dtype, torch.float32) if is_rounded else torch.float64
    tolerance = torch.finfo(own.dtype).eps ** (2 / 3) if is_rounded else 0.0
    own, mains = own.to(wide), mains.to(wide)
    is_same = (own == mains) | (own.isnan() & mains.isnan())
    gap = float((own - mains).abs().nan_to_num(math.inf, math.inf).masked_fill(is_same, 0).max())
    return gap if gap > tolerance * float(mains.abs().nan_to_num(0, 0).max()) else 0.0
