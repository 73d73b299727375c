"""What `train.precision` does: to the model's weights, to each batch, to the forward call, and to the loss's scale.

bfloat16 has under three digits, so most updates are too small to change such a weight. Under `bf16` and `fp16`, the
trainable weights are therefore kept in float32, as master weights, and only the forward and backward passes use half
precision. `bf16-true` keeps no such copy.
"""

import contextlib
import copy
import logging
from typing import Any, Literal

import torch
from torch import Tensor, nn

from trainkit import compat, tree
from trainkit import device as devices
from trainkit.comm.notices import warn_once
from trainkit.parallel import fsdp
from trainkit.tree import Tree

log = logging.getLogger("trainkit")
PrecisionName = Literal["fp32", "fp64", "bf16", "fp16", "bf16-true"]
_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16, "bf16-true": torch.bfloat16}
_HALVES = (torch.bfloat16, torch.float16)
_NORMS = (compat.NormBase, nn.LayerNorm, nn.GroupNorm)


class Precision:
    def __init__(self, name: PrecisionName, device: torch.device) -> None:
        self.name = name
        self.device = device
        self.has_converted = False

    @property
    def gathered_dtype(self) -> torch.dtype | None:
        """In which FSDP gathers the weights. None: their own."""
        return _AUTOCAST.get(self.name)

    def convert(self, model: nn.Module) -> None:
        """Buffers keep their dtype, since a rotary embedding's frequencies or a running mean need their digits."""
        if self.name == "fp64":
            model.double()
        elif self.name == "bf16-true":
            self._cast(model, [each for each in model.parameters() if each.is_floating_point()], torch.bfloat16)
        elif self.gathered_dtype is not None:
            self._cast(model, _trainable_in_half(model), torch.float32)

    def _cast(self, model: nn.Module, parameters: list[nn.Parameter], dtype: torch.dtype) -> None:
        if not parameters:
            return
        for parameter in parameters:
            parameter.data = parameter.data.to(dtype)
        for layer in model.modules():
            if isinstance(layer, _NORMS):  # their running statistics must go with inputs of either dtype
                for buffer in layer.buffers(recurse=False):
                    if buffer.dtype in _HALVES:
                        buffer.data = buffer.data.float()
        self.has_converted = True

    def explain(self, model: nn.Module) -> None:
        """Before training, say what becomes of weights that were built in half precision."""
        if self.name == "bf16-true":
            return
        if self.has_converted:
            log.info(
                "The trainable half-precision weights get float32 master weights, and frozen ones stay as they are. "
                "train.precision=bf16-true would keep no such copy."
            )
        elif _trainable_in_half(model):
            remedy = "Build the model in float32, or set train.precision=bf16, which keeps float32 master weights."
            warn_once(f"The model has trainable weights in half precision, which small updates don't change. {remedy}")

    def match_weights_to_inputs(self, model: nn.Module, is_sharded: bool, undo: contextlib.ExitStack) -> None:
        """Let layers run whose weights no longer have the dtype that the recipe gave them."""
        if not (self.has_converted or (is_sharded and self.gathered_dtype)):
            return
        for layer in model.modules():
            if compat.own_parameters(layer):
                undo.enter_context(layer.register_forward_pre_hook(_cast_weights))
                undo.enter_context(layer.register_forward_hook(_drop_cast_weights, always_call=True))

    def widen(self, model: nn.Module) -> None:
        """Add hooks with which layers that have half-precision weights compute in float32, from copies of those."""
        size = sum(each.numel() for each in model.parameters() if each.dtype in _HALVES or fsdp.is_sharded(each))
        if 8 * size > devices.spare_memory(self.device):
            raise MemoryError("there is no room for the weights in float32")
        for layer in model.modules():
            if size and compat.own_parameters(layer) and not isinstance(layer, torch.jit.ScriptModule):
                layer.register_forward_pre_hook(_cast_weights)
                layer.register_forward_hook(_drop_cast_weights, always_call=True)
                layer.register_forward_hook(_widened_output)

    def place_batch(self, batch: Tree) -> Tree:
        batch = devices.move(batch, self.device)
        return tree.map_leaves(_doubled, batch) if self.name == "fp64" else batch

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        if self.name in _AUTOCAST:
            return torch.autocast(self.device.type, _AUTOCAST[self.name])
        return contextlib.nullcontext()

    def scaler(self) -> torch.amp.GradScaler:
        """Only fp16 needs its loss scaled; otherwise the scaler does nothing."""
        return torch.amp.GradScaler(self.device.type, enabled=self.name == "fp16")


def _trainable_in_half(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad and parameter.dtype in _HALVES]


def _cast_weights(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
    """Autocast reconciles the dtypes of a layer's weights and input, but not in torch's norms, nor where it is off.

    There, copies stand in for the weights during the call. Gradients pass through them.
    """
    given = inputs[0] if inputs else None
    if not (isinstance(given, Tensor) and given.is_floating_point()):
        return
    if isinstance(layer, _NORMS):
        statistics = getattr(layer, "running_mean", None)
        dtype = torch.promote_types(given.dtype, torch.float32) if statistics is None else statistics.dtype
    elif not torch.is_autocast_enabled(given.device.type):
        dtype = given.dtype
    else:
        return
    for name, weight in compat.own_parameters(layer).items():
        if weight is not None and weight.is_floating_point() and weight.dtype != dtype:
            vars(layer)[name] = weight.to(dtype)


def _drop_cast_weights(layer: nn.Module, _inputs: object, _output: object) -> None:
    for name in compat.own_parameters(layer):
        vars(layer).pop(name, None)


def _widened_output(_layer: nn.Module, _inputs: object, output: object) -> object:
    return output.float() if isinstance(output, Tensor) and output.dtype in _HALVES else output


def _doubled(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.double() if leaf.is_floating_point() else leaf
    if all(callable(getattr(type(leaf), method, None)) for method in ("apply", "to_dict", "to")):
        return copy.copy(leaf).apply(_doubled)  # PyTorch Geometric's graphs and batches
    return leaf
