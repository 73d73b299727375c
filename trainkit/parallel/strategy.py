"""Wraps a model in DDP or FSDP, as `train.strategy` says, and hides the difference from the training step.

The wrapper goes around an `Outer` module and not around the model, so that a recipe can call any part of its model, as
often as it likes. `Replicated` (ddp.py) and `Sharded` (fsdp.py) then drive the wrapper, with the same few methods.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainkit import compat, world
from trainkit.comm import launcher, network
from trainkit.comm.calls import Call
from trainkit.comm.group import Group
from trainkit.comm.handshake import all_gather_values, require_same
from trainkit.comm.notices import warn_once
from trainkit.errors import InputError
from trainkit.parallel import fsdp
from trainkit.parallel.ddp import Replicated
from trainkit.parallel.fsdp import Sharded

T = TypeVar("T")
Strategy = Literal["ddp", "fsdp", "hsdp"]
Parallel = Replicated | Sharded


class Wrapping(NamedTuple):
    """What the default of `Recipe.wrap` must know."""

    strategy: Strategy
    device: torch.device
    shard_ranks: int
    gathered_dtype: torch.dtype | None
    reuses_gradients: bool  # no code keeps a step's gradients, so those of the next may take their memory


class Outer(nn.Module):
    """What DDP or FSDP wraps. Its forward runs any code on the model, so a recipe never sees the wrapper."""

    def __init__(self, model: nn.Module, wrapping: Wrapping) -> None:
        super().__init__()
        self.model = model
        self.wrapping = wrapping

    def forward(self, work: Callable[[], T]) -> T:
        return work()


def wrap(module: nn.Module) -> nn.Module:
    """Wrap an `Outer`, or what a recipe has put around one, in DDP or FSDP. It is the default of `Recipe.wrap`."""
    outer = next((inner for inner in module.modules() if isinstance(inner, Outer)), None)
    if outer is not None and outer.wrapping.strategy != "ddp":
        wrapping = outer.wrapping
        return fsdp.shard(module, outer.model, wrapping.device, wrapping.shard_ranks, wrapping.gathered_dtype)
    if world.current().size == 1:
        return module
    return compat.ddp_without_buffer_sync(module, outer is not None and outer.wrapping.reuses_gradients)


def ranks_that_shard(group: Group, strategy: Strategy, shard_ranks: int | None) -> int:
    """Count the ranks that hold one copy of a sharded model's weights between them. Every rank must call it."""
    if strategy != "hsdp":
        if shard_ranks is not None:
            warn_once(f"train.shard_ranks is for train.strategy=hsdp, and does nothing under {strategy}.")
        return group.size
    if shard_ranks is None:
        call = Call("train.strategy=hsdp")
        machines = all_gather_values(group, call, network.machine_id())
        shard_ranks = launcher.local_size() or machines.count(network.machine_id())
        require_same(group, call, {"the machines' numbers of ranks differ": shard_ranks}, "Set train.shard_ranks.")
    if group.size % shard_ranks:
        divisors = ", ".join(str(number) for number in range(1, group.size + 1) if group.size % number == 0)
        raise InputError(
            f"train.shard_ranks={shard_ranks} doesn't divide the number of ranks, {group.size}. Choose from {divisors}."
        )
    return shard_ranks


def adopt(group: Group, wrapped: nn.Module, model: nn.Module) -> Parallel:
    """Take charge of whatever `Recipe.wrap` has returned."""
    other = _other_parallelism(group, wrapped)
    if other:
        raise InputError(
            f"Recipe.wrap gave {other}, as tensor or pipeline parallelism does. Those need the same samples on "
            "several ranks, and trainkit gives each rank its own. Use DDP or fully_shard over all ranks."
        )
    if fsdp.units_in(wrapped):
        return Sharded(group, wrapped, model)
    return Replicated(group, wrapped, model)


def _other_parallelism(group: Group, wrapped: nn.Module) -> str:
    """Describe anything that isn't data parallelism over all ranks."""
    if group.size == 1:
        return ""
    has_fsdp = bool(fsdp.units_in(wrapped))
    for name, parameter in wrapped.named_parameters():
        if fsdp.is_sharded(parameter) and not (has_fsdp and _is_data_parallel(parameter, group.size)):
            return f"a model whose {name.removeprefix('module.').removeprefix('model.')} isn't sharded by FSDP alone"
    for module in wrapped.modules():
        if isinstance(module, DistributedDataParallel) and module.process_group.size() != group.size:
            return f"a DDP over {module.process_group.size()} of the {group.size} ranks"
    return ""


def _is_data_parallel(parameter: Any, ranks: int) -> bool:
    """Tell whether it is sharded as by FSDP, over its mesh's last dimension, and replicated over any before that."""
    *outer, last = parameter.placements
    return parameter.device_mesh.size() == ranks and last.is_shard() and all(each.is_replicate() for each in outer)
