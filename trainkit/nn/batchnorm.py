"""`SyncBatchNorm`, and turning a model's BatchNorm layers into it. `normalise.py` has the arithmetic."""

import inspect
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainkit.comm import world
from trainkit.comm.calls import SAME_BATCHNORMS, Call, user_line
from trainkit.comm.compat import BatchNorm, uncompiled
from trainkit.comm.exchange import shared_errors
from trainkit.comm.group import Group
from trainkit.comm.scope import scope
from trainkit.errors import InputError
from trainkit.nn.normalise import Statistics, normalise, pool_statistics

M = TypeVar("M", bound=nn.Module)


class SyncBatchNorm(BatchNorm):
    """BatchNorm with the statistics of the joined batch, on CPU and GPU. It takes BatchNorm's arguments.

    Inputs have 2 to 5 dimensions, with any number of rows (0 too) and any spatial size on each rank. Where it
    uses batch statistics, every rank must call it; in eval mode with running statistics it doesn't communicate.
    """

    _built = 0  # layers so far, in this process

    def __init__(self, num_features: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(num_features, *args, **kwargs)
        self._identify(None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._identify(self._name)  # a copy is another layer

    def _identify(self, name: str | None) -> None:
        SyncBatchNorm._built += 1
        self._name = name
        self._serial = SyncBatchNorm._built

    def _check_input_dim(self, input: Tensor) -> None:
        if not 2 <= input.dim() <= 5:
            raise ValueError(f"expected 2D to 5D input (got {input.dim()}D input)")

    def forward(self, input: Tensor) -> Tensor:
        uses_running_statistics = not self.training and self.running_mean is not None
        if uses_running_statistics or not dist.is_initialized():
            return super().forward(input)
        return self._synchronised(input)

    @uncompiled
    def _synchronised(self, input: Tensor) -> Tensor:
        group = world.group()
        if group.size == 1:
            return super().forward(input)
        if self._name is None:
            self._name = _name_in_caller(self)
        call = call_of(self)
        if scope.skipping:
            call = scope.skipping.announce(self, call)
        with shared_errors(group, call):
            self._check_input_dim(input)
            if input.shape[1] != self.num_features:
                raise InputError(f"it has {self.num_features} channels, but the input's shape is {tuple(input.shape)}.")
            local_rows = 0 if scope.is_filler() else input.numel() // self.num_features
        return synchronised(group, self, call, input, local_rows)


def call_of(layer: SyncBatchNorm) -> Call:
    name, number, built = layer._name, layer._serial, SyncBatchNorm._built  # noqa: SLF001 (a class of this module)
    what = f'SyncBatchNorm "{name}"' if name else f"SyncBatchNorm({layer.num_features})"
    return Call(what, user_line(), str(layer.num_features), SAME_BATCHNORMS, number, built)


def synchronised(
    group: Group, layer: SyncBatchNorm, call: Call, input: Tensor, local_rows: int, is_stand_in: bool = False
) -> Tensor:
    """The layer's output. A rank that only stands in leaves the layer's parameters out of its graph."""
    statistics = pool_statistics(group, call, input, local_rows)
    refusal = ""
    if statistics.global_rows == 1:
        refusal = f"{call.what}: expected more than 1 value per channel when training, over all ranks."
    counts = True
    if scope.skipping:
        counts = scope.skipping.has_met(refusal)
    elif refusal:
        raise InputError(f"{call.site}: {refusal}")
    if counts and layer.training and layer.track_running_stats:
        _track(layer, statistics)
    weight, bias = (None, None) if is_stand_in else (layer.weight, layer.bias)
    return normalise(group, call, input, weight, bias, layer.eps, statistics)


@torch.no_grad()
def _track(layer: SyncBatchNorm, statistics: Statistics) -> None:
    if layer.running_mean is None or layer.running_var is None:
        return
    factor: Any = layer.momentum or 0.0
    if layer.num_batches_tracked is not None:
        layer.num_batches_tracked.add_(1)
        if layer.momentum is None:
            factor = layer.num_batches_tracked.to(layer.running_mean.dtype).reciprocal()  # stays on the device
    rows = statistics.global_rows
    if rows > 1:
        unbiased = statistics.variance * (rows / (rows - 1))
        layer.running_mean.lerp_(statistics.mean.to(layer.running_mean.dtype), factor)
        layer.running_var.lerp_(unbiased.to(layer.running_var.dtype), factor)


def _name_in_caller(layer: nn.Module) -> str:
    """The name of a layer that wasn't converted, in the outermost module that is calling it."""
    name = ""
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
        if isinstance(owner, nn.Module):
            names = {module: found for found, module in owner.named_modules()}
            name = names.get(layer, name)
        frame = frame.f_back
    return name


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


def sync_batchnorm(model: M) -> M:
    """Turn every BatchNorm in `model` into a `SyncBatchNorm`, in place, with its parameters, hooks and mode.

    A layer that would then compute something else is a TypeError, and the model is left as it was.
    """
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, BatchNorm)}
    counterparts = {name: _counterpart(name, layer) for name, layer in layers.items()}
    for name, layer in layers.items():
        layer.__class__ = counterparts[name]
        assert isinstance(layer, SyncBatchNorm)
        layer._identify(name)  # noqa: SLF001 (a class of this module)
    return model


def _counterpart(name: str, layer: nn.Module) -> type[SyncBatchNorm]:
    if isinstance(layer, SyncBatchNorm):
        return type(layer)
    base = next(kind for kind in type(layer).__mro__ if kind in _COUNTERPARTS)
    own = _own_methods(layer, base)
    if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
        reason = "is lazy; run the model once before converting it"
    elif getattr(layer, "process_group", None) not in (None, dist.group.WORLD):
        reason = "synchronises over a process group of its own"
    elif own:
        method = "forward" if "forward" in own else min(own)
        reason = f"has its own {method}; base its class on trainkit.SyncBatchNorm"
    else:
        return _COUNTERPARTS[base]
    raise TypeError(f'Can\'t synchronise layer "{name}" ({type(layer).__name__}): it {reason}.')


def _own_methods(layer: nn.Module, base: type) -> set[str]:
    """The methods and properties that the layer has beyond `base`'s, and would lose with its class."""
    names: set[str] = set()
    for kind in type(layer).__mro__:
        if kind not in base.__mro__:
            names.update(name for name, value in vars(kind).items() if hasattr(value, "__get__"))
    if "forward" in vars(layer):
        names.add("forward")
    return names - _HARMLESS - _ADDED_BY_PYTHON
