"""How the ranks share a model's gradients. `Replicated` is DDP and `Sharded` is FSDP, with the same few methods."""

from collections.abc import Callable
from typing import TypeVar

from torch import nn

from trainkit.comm import compat, world
from trainkit.comm.group import Group
from trainkit.train import fsdp
from trainkit.train.ddp import Replicated
from trainkit.train.fsdp import Sharded
from trainkit.train.settings import Strategy

T = TypeVar("T")
Parallel = Replicated | Sharded


class Outer(nn.Module):
    """What DDP or FSDP wraps. Its forward runs any code on the model, so a recipe never sees the wrapper."""

    def __init__(self, model: nn.Module, strategy: Strategy) -> None:
        super().__init__()
        self.model = model
        self.strategy = strategy

    def forward(self, work: Callable[[], T]) -> T:
        return work()


def wrap(module: nn.Module) -> nn.Module:
    """The default of `Recipe.wrap`. `module` is an `Outer`, or what a recipe has put around one."""
    outer = next((inner for inner in module.modules() if isinstance(inner, Outer)), None)
    here = world.current()
    if outer is not None and outer.strategy == "fsdp":
        return fsdp.shard(module, outer.model, here.device)
    return compat.ddp_without_buffer_sync(module) if here.size > 1 else module


def adopt(group: Group, wrapped: nn.Module, model: nn.Module) -> Parallel:
    """Take charge of whatever `Recipe.wrap` has returned."""
    if fsdp.units_in(wrapped):
        return Sharded(group, wrapped, model)
    return Replicated(group, wrapped, model)
