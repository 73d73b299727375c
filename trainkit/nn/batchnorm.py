"""`SyncBatchNorm`, and `sync_batchnorm`, which converts a model's BatchNorm layers in place.

torch's own SyncBatchNorm needs GPUs, hangs when ranks call it unequally often, and silently swaps the statistics of two
layers of one width. This one runs anywhere, and names its layer in each handshake. batchnorm_op.py has the arithmetic.
"""

from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn

from trainkit import world
from trainkit.comm import callsite, launcher
from trainkit.comm.handshake import shared_errors
from trainkit.compat import BatchNorm, uncompiled
from trainkit.nn import batchnorm_compiled
from trainkit.nn.batchnorm_op import Tag, announce, operands_of, own_rows, synchronised
from trainkit.nn.own_forward import OwnForward, mixes_samples_by_hand

M = TypeVar("M", bound=nn.Module)


class SyncBatchNorm(BatchNorm):
    """BatchNorm with the statistics of the joined batch, on CPU and GPU. It takes BatchNorm's arguments.

    Inputs have 2 to 5 dimensions, with any number of rows (0 too) and any spatial size on each rank. Where it
    uses batch statistics, every rank must call it; in eval mode with running statistics it doesn't communicate.
    """

    def __init__(self, num_features: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(num_features, *args, **kwargs)
        self._tag = Tag(None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_tag" not in state:  # an earlier release pickled it
            self._tag = Tag(state.get("_name"))

    def _check_input_dim(self, input: Tensor) -> None:
        if not 2 <= input.dim() <= 5:
            raise ValueError(f"expected 2D to 5D input (got {input.dim()}D input)")

    def forward(self, input: Tensor) -> Tensor:
        uses_running_statistics = not self.training and self.running_mean is not None
        if uses_running_statistics or world.is_alone():
            return super().forward(input)
        if batchnorm_compiled.takes(input, self.num_features):
            self._check_input_dim(input)
            return batchnorm_compiled.synchronised(self._tag, callsite.traced_line(), input, operands_of(self))
        return self._synchronised(input)

    @uncompiled
    def _synchronised(self, input: Tensor) -> Tensor:
        group = world.microbatch_group(self._tag.group)
        if group.size == 1:
            return super().forward(input)
        call = announce(self, self._tag.call(self.num_features))
        with shared_errors(group, call):
            self._check_input_dim(input)
            rows = own_rows(input, self.num_features)
        output, _ = synchronised(group, call, input, rows, operands_of(self))
        return output


def tag_of(layer: nn.Module) -> Tag | None:
    """Give the tag of a synchronised BatchNorm layer, and None for any other."""
    forward = vars(layer).get("forward")
    if isinstance(forward, OwnForward):
        return forward.tag
    return vars(layer)["_tag"] if isinstance(layer, SyncBatchNorm) else None


def is_local_batchnorm(layer: nn.Module) -> bool:
    return isinstance(layer, BatchNorm) and tag_of(layer) is None


# Converted layers stay instances of their class, so that code which freezes BatchNorm2d layers still finds them.
# Each also keeps its class's check of the input, which is the next after SyncBatchNorm's.
class _Converted(SyncBatchNorm):
    def _check_input_dim(self, input: Tensor) -> None:
        super(SyncBatchNorm, self)._check_input_dim(input)


class SyncBatchNorm1d(_Converted, nn.BatchNorm1d):
    pass


class SyncBatchNorm2d(_Converted, nn.BatchNorm2d):
    pass


class SyncBatchNorm3d(_Converted, nn.BatchNorm3d):
    pass


_COUNTERPARTS: dict[type, type[SyncBatchNorm]] = {
    nn.BatchNorm1d: SyncBatchNorm1d,
    nn.BatchNorm2d: SyncBatchNorm2d,
    nn.BatchNorm3d: SyncBatchNorm3d,
    nn.SyncBatchNorm: SyncBatchNorm,
    BatchNorm: SyncBatchNorm,
}
# What a subclass may define and still compute what its base does.
_HARMLESS = {"__init__", "extra_repr", "__repr__", "reset_parameters", "_check_input_dim"}
_ADDED_BY_PYTHON = {"__annotate_func__", "__dict__", "__weakref__"}


def sync_batchnorm(model: M, *, group: dist.ProcessGroup | None = None) -> M:
    """Synchronise every BatchNorm in `model`, in place, with its parameters, hooks and mode.

    torch's own become a `SyncBatchNorm`, and a subclass with methods of its own keeps its class. In a job of several
    ranks, a layer that would compute something else than in one process is a TypeError, and the model stays as it was.
    With `group`, the statistics are those of its ranks.
    """
    members = world.members(group)
    return sync_batchnorm_over(model, world.current().size, None if members is None else group)


def sync_batchnorm_over(model: M, ranks: int, group: dist.ProcessGroup | None = None) -> M:
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, BatchNorm)}
    obstacles = {name: reason for name, layer in layers.items() if (reason := _obstacle(layer, group))}
    if obstacles and max(ranks, launcher.size()) > 1:
        name, reason = next(iter(obstacles.items()))
        raise TypeError(f'Can\'t synchronise layer "{name}" ({type(layers[name]).__name__}): it {reason}.')
    for name, layer in layers.items():
        if name not in obstacles:
            _convert(name, layer, group)
    return model


def _obstacle(layer: nn.Module, group: dist.ProcessGroup | None) -> str:
    if tag_of(layer):
        return ""
    if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
        return "is lazy; run the model once before converting it"
    if getattr(layer, "process_group", None) not in (None, group or dist.group.WORLD):
        return "synchronises over a process group of its own"
    if not _own_methods(layer):
        return ""
    if isinstance(layer, nn.SyncBatchNorm):
        return "synchronises by itself, unchecked; build the model with plain BatchNorm"
    if mixes_samples_by_hand(layer):
        return "takes batch statistics by hand; take them with trainkit.Mean(...).reduce() in a plain nn.Module"
    return ""


def _convert(name: str, layer: nn.Module, group: dist.ProcessGroup | None) -> None:
    """Synchronise one layer in place. A layer that has a group keeps it, unless another is given."""
    before = tag_of(layer)
    tag = Tag(name, group or (before.group if before else None))
    if isinstance(layer, SyncBatchNorm) or not _own_methods(layer):
        if not isinstance(layer, SyncBatchNorm):
            layer.__class__ = _COUNTERPARTS[_base_of(layer)]
        vars(layer)["_tag"] = tag
    elif before:
        before.group = tag.group
    else:
        vars(layer)["forward"] = OwnForward(layer, tag)


def _base_of(layer: nn.Module) -> type:
    return next(kind for kind in type(layer).__mro__ if kind in _COUNTERPARTS)


def _own_methods(layer: nn.Module) -> set[str]:
    """Name the methods and properties that the layer has beyond torch's, and would lose with its class."""
    base = _base_of(layer)
    names: set[str] = set()
    for kind in type(layer).__mro__:
        if kind not in base.__mro__:
            names.update(name for name, value in vars(kind).items() if hasattr(value, "__get__"))
    if "forward" in vars(layer):
        names.add("forward")
    return names - _HARMLESS - _ADDED_BY_PYTHON
