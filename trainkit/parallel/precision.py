"""What `train.precision` does: to the model's weights, to each batch, to the forward call, and to the loss's scale.

bfloat16 has under three digits, so most updates are too small to change such a weight. Trainable weights in half
precision are therefore kept in float32, as master weights. Under `bf16` and `fp16` the passes run under autocast, and
under `fp32` such a layer computes in the dtype of its input. `bf16-true` keeps no such copy.
"""

import contextlib
import copy
import logging
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from trainkit import compat, tree
from trainkit import device as devices
from trainkit.errors import add_note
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
        self._built_in_half: set[nn.Module] = set()

    @property
    def gathered_dtype(self) -> torch.dtype | None:
        """The dtype in which FSDP gathers the weights, or None for their own."""
        return _AUTOCAST.get(self.name)

    def convert(self, model: nn.Module, trains: bool) -> None:
        """Cast the weights. Buffers keep their dtype, since rotary frequencies or a running mean need their digits."""
        for layer in model.modules():
            if any(each.dtype in _HALVES for owner in _owners(layer) for each in owner.parameters(recurse=False)):
                self._built_in_half.add(layer)
        if self.name == "fp64":
            model.double()
        elif self.name == "bf16-true":
            self._cast(model, [each for each in model.parameters() if each.is_floating_point()], torch.bfloat16)
        elif self.gathered_dtype is not None or trains:
            self._cast(model, _trainable_in_half(model), torch.float32)

    def make_room_for(self, model: nn.Module, state: Mapping[str, Any]) -> None:
        """Keep a run's master weights unrounded where they are only evaluated, so that they give the run's scores."""
        halves = set(_trainable_in_half(model)) if self.name == "fp32" else set()
        stored = [getattr(state.get(name), "dtype", None) for name, each in model.named_parameters() if each in halves]
        if torch.float32 in stored:
            self.convert(model, trains=True)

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
        """Say, before training, what becomes of weights that were built in half precision."""
        if self.has_converted and self.name != "bf16-true":
            log.info(
                "The trainable half-precision weights get float32 master weights, and frozen ones stay as they are. "
                "train.precision=bf16-true would keep no such copy."
            )

    def match_weights_to_inputs(self, model: nn.Module, is_sharded: bool, undo: contextlib.ExitStack) -> None:
        """Let layers run whose weights no longer have the dtype that the recipe gave them."""
        if not (self.has_converted or (is_sharded and self.gathered_dtype)):
            return
        for layer in model.modules():
            may_differ = layer in self._built_in_half if self.name == "fp32" else compat.own_parameters(layer)
            if may_differ and not isinstance(layer, torch.jit.ScriptModule):
                # The older weight and spectral norms read the weights in a hook. FSDP's must gather them first.
                is_first = not is_sharded and any(
                    name.endswith(("_orig", "_g")) for name in compat.own_parameters(layer)
                )
                undo.enter_context(layer.register_forward_pre_hook(_cast_weights, prepend=is_first, with_kwargs=True))
                undo.enter_context(layer.register_forward_hook(_drop_cast_weights, always_call=True))

    def widen(self, model: nn.Module) -> None:
        """Add hooks with which layers that have half-precision weights compute in float32, from copies of those."""
        size = sum(each.numel() for each in model.parameters() if each.dtype in _HALVES or fsdp.is_sharded(each))
        if 8 * size > devices.spare_memory(self.device):
            raise MemoryError("there is no room for the weights in float32")
        for layer in model.modules():
            if size and compat.own_parameters(layer) and not isinstance(layer, torch.jit.ScriptModule):
                layer.register_forward_pre_hook(_cast_weights, with_kwargs=True)
                layer.register_forward_hook(_drop_cast_weights, always_call=True)
                layer.register_forward_hook(_widened_output)

    def place_batch(self, batch: Tree) -> Tree:
        batch = devices.move(batch, self.device)
        return tree.map_leaves(_doubled, batch) if self.name == "fp64" else batch

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        if self.name in _AUTOCAST:
            return torch.autocast(self.device.type, _AUTOCAST[self.name])
        return _explaining_dtypes() if self.has_converted else contextlib.nullcontext()

    def scaler(self) -> torch.amp.GradScaler:
        """Make the loss's scaler, which does nothing except under fp16."""
        return torch.amp.GradScaler(self.device.type, enabled=self.name == "fp16")


@contextlib.contextmanager
def _explaining_dtypes() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if type(error) is RuntimeError:  # as torch raises for unlike dtypes
            add_note(
                error,
                "The trainable weights were built in half precision, and are now float32. If dtypes differ here, "
                "build the model and its inputs in float32, or set train.precision=bf16.",
            )
        raise


def _trainable_in_half(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad and parameter.dtype in _HALVES]


def _cast_weights(layer: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> None:
    """Match a layer's weights to its input where autocast doesn't: in torch's norms, and where it is off.

    There, copies stand in for the weights during the call. Gradients pass through them.
    """
    given = inputs[0] if inputs else next(iter(named.values()), None)
    if isinstance(given, PackedSequence):
        given = given.data
    if not (isinstance(given, Tensor) and given.is_floating_point()):
        return
    statistics = getattr(layer, "running_mean", None) if isinstance(layer, _NORMS) else None
    if statistics is not None:
        dtype = statistics.dtype
    elif not torch.is_autocast_enabled(given.device.type):
        dtype = given.dtype
    elif isinstance(layer, _NORMS):
        dtype = torch.promote_types(given.dtype, torch.float32)
    else:
        return
    for owner in _owners(layer):
        for name, weight in compat.own_parameters(owner).items():
            if weight is not None and weight.is_floating_point() and weight.dtype != dtype:
                vars(owner)[name] = weight.to(dtype)


def _drop_cast_weights(layer: nn.Module, _inputs: object, _output: object) -> None:
    for owner in _owners(layer):
        for name in compat.own_parameters(owner):
            vars(owner).pop(name, None)


def _owners(layer: nn.Module) -> list[nn.Module]:
    """Give the layers whose weights a call of this one reads. Attention doesn't call its last projection."""
    if nn.utils.parametrize.is_parametrized(layer):
        return [layer, *layer.get_submodule("parametrizations").children()]
    return [layer, layer.out_proj] if isinstance(layer, nn.MultiheadAttention) else [layer]


def _widened_output(_layer: nn.Module, _inputs: object, output: object) -> object:
    return output.float() if isinstance(output, Tensor) and output.dtype in _HALVES else output


def _doubled(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.double() if leaf.is_floating_point() else leaf
    if all(callable(getattr(type(leaf), method, None)) for method in ("apply", "to_dict", "to")):
        return copy.copy(leaf).apply(_doubled)  # PyTorch Geometric's graphs and batches
    return leaf
