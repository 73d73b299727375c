"""Synchronises BatchNorm subclasses that have a forward of their own, such as timm's with an activation.

Replacing such a layer's class would lose that code. So the layer keeps its class and runs as it is, and where it calls
torch's `batch_norm`, the synchronised version answers.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainkit import world
from trainkit.comm import callsite
from trainkit.comm.handshake import shared_errors
from trainkit.compat import uncompiled
from trainkit.errors import InputError
from trainkit.nn import batchnorm_compiled
from trainkit.nn.batchnorm_op import Operands, Tag, announce, own_rows, synchronised

_ARGUMENTS: dict[object, tuple[str, ...]] = {
    torch.nn.functional.batch_norm: (
        "input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps",
    ),
    torch.batch_norm: ("input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps"),
}  # fmt: skip


class _InPlaceOfBatchNorm(TorchFunctionMode):
    """In here, `normalise` takes every call that would use the statistics of a batch."""

    def __init__(self, normalise: Callable[[Tensor, Operands], Tensor]) -> None:
        super().__init__()
        self.normalise = normalise

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        given = dict(zip(_ARGUMENTS[func], args)) | kwargs if func in _ARGUMENTS else {}
        if not given.get("training"):
            return func(*args, **kwargs)
        operands = Operands(**{name: given[name] for name in Operands._fields if name != "counter"})
        return self.normalise(given["input"], operands)


class OwnForward:
    """It becomes the layer's attribute `forward`, and so comes before the method of the layer's class."""

    def __init__(self, layer: Any, tag: Tag) -> None:
        self.layer = layer
        self.tag = tag
        self.patched = vars(layer).get("forward")  # by the user, on this layer alone

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if world.is_alone():
            return self._forward(*args, **kwargs)
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        site = callsite.traced_line() if torch.compiler.is_dynamo_compiling() else callsite.user_line()
        with _InPlaceOfBatchNorm(functools.partial(self._normalise, site, tensors[0] if tensors else None)):
            return self._forward(*args, **kwargs)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.patched:
            return self.patched(*args, **kwargs)
        return type(self.layer).forward(self.layer, *args, **kwargs)

    def _normalise(self, site: str, given: Tensor | None, input: Tensor, operands: Operands) -> Tensor:
        """Answer a call of `batch_norm` with `input`. `given` is the input of the layer itself."""
        channels = self.layer.num_features
        takes_parts = given is not None and input.numel() * channels != given.numel() * input.shape[1]
        if batchnorm_compiled.takes(input, channels) and not takes_parts:
            return batchnorm_compiled.synchronised(self.tag, site, input, operands)
        return self._synchronised(site, input, operands, takes_parts)

    @uncompiled
    def _synchronised(self, site: str, input: Tensor, operands: Operands, takes_parts: bool) -> Tensor:
        layer = self.layer
        group = world.microbatch_group(self.tag.group)
        call = announce(layer, self.tag.call(layer.num_features, site))
        with shared_errors(group, call):
            if takes_parts:
                raise InputError(
                    f"{type(layer).__name__} normalises parts of this rank's batch, which are others in one "
                    "process. Use a plain BatchNorm, or leave it local with train.sync_bn=false."
                )
            rows = own_rows(input, input.shape[1])
        output, counts = synchronised(group, call, input, rows, operands)
        if not counts and operands.running_mean is not None and layer.num_batches_tracked is not None:
            layer.num_batches_tracked.sub_(1)  # only fillers took this branch
        return output


@torch.no_grad()
def mixes_samples_by_hand(layer: Any) -> bool:
    """Tell whether a sample's output depends on the others even without `batch_norm`, by trying a copy of the layer."""
    random = torch.Generator().manual_seed(0)
    for spatial in ((2, 2), (), (2,), (2, 2, 2)):
        one, other = torch.randn(2, 4, layer.num_features, *spatial, generator=random, device="cpu")
        other[0] = one[0]
        try:
            return not torch.allclose(_first_output(layer, one), _first_output(layer, other), atol=1e-5, equal_nan=True)
        except Exception:  # it takes another shape, or further arguments
            continue
    return False


def _first_output(layer: Any, input: Tensor) -> Tensor:
    trial = copy.deepcopy(layer)
    if any(tensor.is_meta for tensor in [*trial.parameters(), *trial.buffers()]):
        trial.to_empty(device="cpu").reset_parameters()
    trial.to("cpu", torch.float32).train()
    with torch.random.fork_rng(devices=[]), _InPlaceOfBatchNorm(lambda rows, _operands: rows.clone()):
        return trial.forward(input)[0]
