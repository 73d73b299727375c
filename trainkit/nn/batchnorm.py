"""BatchNorm over the rows of all ranks, on ATen's own kernels, with one checked exchange each way."""

import sys
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from trainkit.comm import step, world
from trainkit.comm.calls import SAME_LAYERS, Call, user_line
from trainkit.comm.combine import combine, needs_gradient, refuse_second_derivatives
from trainkit.comm.compat import uncompiled
from trainkit.comm.exchange import prefix, require_equal, shared_errors
from trainkit.comm.parcels import Parcels
from trainkit.errors import InputError

M = TypeVar("M", bound=nn.Module)


class SyncBatchNorm(_BatchNorm):
    """BatchNorm with the statistics of the joined batch, on CPU and GPU. It takes BatchNorm's arguments.

    Inputs have 2 to 5 dimensions, with any number of rows (0 too) and any spatial size on each rank. Where it
    uses batch statistics, every rank must call it; in eval mode with running statistics it doesn't communicate.
    """

    _built = 0

    def __init__(self, num_features: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(num_features, *args, **kwargs)
        self._identify(None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._identify(self._name)  # a copy is another layer

    def _identify(self, name: str | None) -> None:
        SyncBatchNorm._built += 1
        self._name, self._serial = name, SyncBatchNorm._built

    def _check_input_dim(self, input: Tensor) -> None:
        if not 2 <= input.dim() <= 5:
            raise ValueError(f"expected 2D to 5D input (got {input.dim()}D input)")

    def forward(self, input: Tensor) -> Tensor:
        if (not self.training and self.running_mean is not None) or not torch.distributed.is_initialized():
            return super().forward(input)
        return self._synchronised(input)

    @uncompiled
    def _synchronised(self, input: Tensor) -> Tensor:
        link = world.link()
        if link.size == 1:
            return super().forward(input)
        if self._name is None:
            self._name = _name_in_caller(self)
        what = f'SyncBatchNorm "{self._name}"' if self._name else f"SyncBatchNorm({self.num_features})"
        call = Call(what, user_line(), str(self.num_features), SAME_LAYERS, (self._serial, SyncBatchNorm._built))
        with shared_errors(call):
            self._check_input_dim(input)
            if input.shape[1] != self.num_features:
                raise InputError(f"it has {self.num_features} channels, but the input's shape is {tuple(input.shape)}.")
            rows = 0 if step.is_filler() else input.numel() // self.num_features
        wanted = needs_gradient(input)
        with torch.no_grad():
            mean, variance, total, wanted = _statistics(call, input, rows, wanted)
            if total == 1:
                raise InputError(f"{prefix(call)}expected more than 1 value per channel when training, over all ranks.")
            self._track(mean, variance, total)
        # The backward pass needs the other ranks only for the input's gradient, so only if some rank wants that.
        backward = call.backward(link.count) if wanted and total else None
        anchor = step.anchor() if backward else None
        output, token = _Normalise.apply(
            input, self.weight, self.bias, anchor, mean, variance, self.eps, rows, total, backward
        )
        if backward:
            step.keep(token)
        return output

    def _track(self, mean: Tensor, variance: Tensor, total: int) -> None:
        if not (self.training and self.track_running_stats) or self.running_mean is None or self.running_var is None:
            return
        factor: Any = self.momentum or 0.0
        if self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                factor = self.num_batches_tracked.to(self.running_mean.dtype).reciprocal()  # stays on the device
        if total:
            self.running_mean.lerp_(mean.to(self.running_mean.dtype), factor)
            self.running_var.lerp_((variance * (total / (total - 1))).to(self.running_var.dtype), factor)


def _statistics(call: Call, input: Tensor, rows: int, gradient: bool) -> tuple[Tensor, Tensor, int, bool]:
    """The joined batch's mean and biased variance, its rows, and whether any rank's input needs a gradient."""
    dtype = torch.promote_types(input.dtype, torch.float32)
    if rows:
        values = input if input.is_cuda else input.to(dtype)  # the CPU kernel would answer in half precision
        local = torch.stack(torch.batch_norm_update_stats(values, None, None, 0.0)).to(dtype)
    else:
        local = input.new_zeros((2, input.shape[1]), dtype=dtype)
    parcels = Parcels(call, (rows, gradient), [local])
    require_equal(call, "the inputs' dtypes differ", {rank: specs[0].dtype for rank, specs in enumerate(parcels.specs)})
    counts = [count for count, _ in parcels.notes]
    total = sum(counts)
    means, variances = torch.stack([tensors[0] for tensors in parcels.receive()], 1)
    weights = torch.tensor([count / max(total, 1) for count in counts], dtype=dtype, device="cpu")
    weights = weights.to(local.device, non_blocking=True)[:, None]
    mean = (means * weights).sum(0)
    # Variances about each rank's own mean are merged; sums of squares would cancel where the mean is large.
    variance = ((means - mean).square_().add_(variances).mul_(weights)).sum(0)
    return mean, variance, total, any(flag for _, flag in parcels.notes)


def _scale(
    input: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """(input - mean) / sqrt(variance + eps) * weight + bias, in one pass."""
    if not input.numel():
        return torch.empty_like(input)
    weight, bias = (None if value is None else value.to(mean.dtype) for value in (weight, bias))
    return torch.native_batch_norm(input, weight, bias, mean, variance, False, 0.0, eps)[0]


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Any, bias: Any, _anchor: Any, mean: Tensor, variance: Tensor, *settings: Any
    ) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(input, weight, mean, variance)
        ctx.settings = settings
        return _scale(input, mean, variance, weight, bias, settings[0]), input.new_empty(0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _token: Tensor | None) -> Any:
        refuse_second_derivatives("SyncBatchNorm")
        input, weight, mean, variance = ctx.saved_tensors
        eps, rows, total, call = ctx.settings
        inverse = (variance + eps).rsqrt()
        weight = torch.ones_like(mean) if weight is None else weight.to(mean.dtype)
        local = None  # sum(gradient * normalised input) and sum(gradient): the gradients of weight and bias
        if gradient is not None and rows:
            mask = [False, True, True]
            sums = torch.ops.aten.native_batch_norm_backward(
                gradient, input, weight, None, None, mean, inverse, True, eps, mask
            )
            local = torch.stack(sums[1:])
        elif gradient is not None:
            local = mean.new_zeros((2, len(mean)))
        joined = combine(call, local)[0] if call else None

        of_input = None
        if ctx.needs_input_grad[0] and joined is not None and rows:
            # scale * (gradient - mean(gradient) - normalised * mean(gradient * normalised))
            scale = weight * inverse
            slope, shift = joined * (scale / -total)
            of_input = _scale(input, mean, variance, slope, shift, eps)
            if gradient is not None:
                of_input.addcmul_(gradient, scale.view(-1, *[1] * (input.dim() - 2)))
        elif ctx.needs_input_grad[0] and (gradient is not None or joined is not None):
            of_input = torch.zeros_like(input)
        of_weight, of_bias = (local[k] if local is not None and ctx.needs_input_grad[1 + k] else None for k in (0, 1))
        return of_input, of_weight, of_bias, *[None] * 7


def _name_in_caller(layer: nn.Module) -> str:
    """The name of a layer that wasn't converted, in the outermost module that is calling it."""
    name, frame = "", sys._getframe(1)
    while frame.f_back is not None:
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
        if isinstance(owner, nn.Module):
            name = next((found for found, module in owner.named_modules() if module is layer), name)
        frame = frame.f_back
    return name


# Converted layers stay instances of their class, so that code which freezes BatchNorm2d layers still finds them.
class SyncBatchNorm1d(SyncBatchNorm, nn.BatchNorm1d):
    _check_input_dim = nn.BatchNorm1d._check_input_dim


class SyncBatchNorm2d(SyncBatchNorm, nn.BatchNorm2d):
    _check_input_dim = nn.BatchNorm2d._check_input_dim


class SyncBatchNorm3d(SyncBatchNorm, nn.BatchNorm3d):
    _check_input_dim = nn.BatchNorm3d._check_input_dim


_COUNTERPARTS: dict[type, type[SyncBatchNorm]] = {
    nn.BatchNorm1d: SyncBatchNorm1d,
    nn.BatchNorm2d: SyncBatchNorm2d,
    nn.BatchNorm3d: SyncBatchNorm3d,
    nn.SyncBatchNorm: SyncBatchNorm,
    _BatchNorm: SyncBatchNorm,
}
_HARMLESS = {"__init__", "extra_repr", "__repr__", "reset_parameters", "_check_input_dim", "__annotate_func__"}


def sync_batchnorm(model: M) -> M:
    """Turn every BatchNorm in `model` into a `SyncBatchNorm`, in place, with its parameters, hooks and mode.

    A layer that would then compute something else is a TypeError, and the model is left as it was.
    """
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, _BatchNorm)}
    counterparts = {name: _counterpart(name, layer) for name, layer in layers.items()}
    for name, layer in layers.items():
        layer.__class__ = counterparts[name]
        layer._identify(name)  # type: ignore[operator]
    return model


def _counterpart(name: str, layer: nn.Module) -> type[SyncBatchNorm]:
    if isinstance(layer, SyncBatchNorm):
        return type(layer)
    lineage = type(layer).__mro__
    base = next(kind for kind in lineage if kind in _COUNTERPARTS)
    added = [kind for kind in lineage if kind not in base.__mro__]
    own = {key for kind in added for key, value in vars(kind).items() if hasattr(value, "__get__")}
    own = own - _HARMLESS - {"__dict__", "__weakref__"} | vars(layer).keys() & {"forward"}
    if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
        reason = "is lazy; run the model once before converting it"
    elif getattr(layer, "process_group", None) not in (None, torch.distributed.group.WORLD):
        reason = "synchronises over a process group of its own"
    elif own:
        reason = f"has its own {'forward' if 'forward' in own else min(own)}; base its class on trainkit.SyncBatchNorm"
    else:
        return _COUNTERPARTS[base]
    raise TypeError(f'Can\'t synchronise layer "{name}" ({type(layer).__name__}): it {reason}.')
