"""Records what a model's constructor does to tensors on the meta device, and repeats that for one of them on the CPU.

A meta tensor has no values, so `nn.init.zeros_(layer.weight)` would be lost. Calls are kept by the storages that they
read and write, which views and `.data` share.
"""

import inspect
import traceback
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from trainkit import compat, tree
from trainkit.data import rng
from trainkit.device import CPU

_WITHOUT_VALUES = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty)
_IS_META = Tensor.is_meta.__get__  # type: ignore[attr-defined]
_RESETTERS = ("reset_parameters", "_reset_parameters")


class _View:
    """A meta tensor as it was at one call. It may get another storage later."""

    def __init__(self, tensor: Tensor) -> None:
        self.storage = tensor.untyped_storage()
        self.dtype = tensor.dtype
        self.layout = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def on_cpu(self, memory: dict[UntypedStorage, UntypedStorage]) -> Tensor:
        if self.storage not in memory:  # all bits are set, which is NaN in a float
            memory[self.storage] = torch.full((self.storage.nbytes(),), 255, dtype=torch.uint8).untyped_storage()
        return torch.empty(0, dtype=self.dtype, device=CPU).set_(memory[self.storage], *self.layout)  # type: ignore[call-overload]


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Any  # positional and named, with a `_View` for each meta tensor
    read: set[UntypedStorage]
    written: set[UntypedStorage]
    made: list[_View | None]  # for each tensor of the result
    is_in_a_reset: bool


class Recorded(NamedTuple):
    """A tensor that the constructor wrote last outside any `reset_parameters`."""

    calls: list[_Call]
    view: _View

    def replay(self, seed: int) -> Tensor:
        """Make the calls that led to it. Each has a seed of its own, so the values don't depend on the ranks."""
        needed, calls = {self.view.storage}, []
        for number, call in reversed(list(enumerate(self.calls))):
            if call.written & needed:
                needed |= call.read
                calls.append((number, call))
        memory: dict[UntypedStorage, UntypedStorage] = {}

        def on_cpu(leaf: object) -> object:
            if isinstance(leaf, (str, torch.device)) and str(leaf) == "meta":
                return CPU
            return leaf.on_cpu(memory) if isinstance(leaf, _View) else leaf

        with rng.borrowed(), torch.no_grad(), CPU:
            for number, call in reversed(calls):
                torch.default_generator.manual_seed(rng.derive(seed, "constructor", number))
                args, kwargs = tree.map_leaves(on_cpu, call.arguments)
                for view, values in zip(call.made, _tensors_among([call.function(*args, **kwargs)])):
                    if view is not None:
                        view.on_cpu(memory).copy_(values)
        return self.view.on_cpu(memory)


# By layer and attribute, until the model is filled.
recorded: weakref.WeakKeyDictionary[nn.Module, dict[str, Recorded]] = weakref.WeakKeyDictionary()


class Recorder(TorchFunctionMode):
    """Records the calls that write to meta tensors. Build the model inside it, and then call `keep`."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[_Call] = []

    def keep(self, model: nn.Module) -> None:
        """Enter the model's tensors in `recorded`."""
        last = {storage: call for call in self._calls for storage in call.written}
        for layer in model.modules():
            for name, tensor in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
                call = last.get(tensor.untyped_storage()) if _is_recorded(tensor) else None
                if call and not call.is_in_a_reset:
                    recorded.setdefault(layer, {})[name] = Recorded(self._calls, _View(tensor))

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        versions = {
            each: compat.version(each) for each in filter(_is_recorded, _tensors_among([*args, *kwargs.values()]))
        }
        result = func(*args, **kwargs)
        written = [tensor for tensor, version in versions.items() if compat.version(tensor) != version]
        read = {tensor.untyped_storage() for tensor in versions}
        made = [
            _View(each) if _is_recorded(each) and each.untyped_storage() not in read else None
            for each in _tensors_among([result])
        ]
        if versions and func == _IS_META:
            caller = next(frame for frame in _stack() if frame.f_code.co_name != "__torch_function__")
            if caller.f_globals is vars(nn.init):  # such as trunc_normal_, which now returns without doing anything
                func = getattr(nn.init, caller.f_code.co_name)
                args, written = [caller.f_locals[name] for name in inspect.signature(func).parameters], list(versions)
        elif func is Tensor.__deepcopy__:
            func, args = Tensor.clone, args[:1]
        if written or (any(made) and func not in _WITHOUT_VALUES):
            arguments = tree.map_tensors(lambda each: _View(each) if _is_recorded(each) else each, (args, kwargs))
            storages = {each.untyped_storage() for each in written} | {view.storage for view in made if view}
            is_in_a_reset = any(frame.f_code.co_name in _RESETTERS for frame in _stack())
            self._calls.append(_Call(func, arguments, read, storages, made, is_in_a_reset))
        return result


def _stack() -> list[FrameType]:
    """Give the frames above this one, the innermost first."""
    return [frame for frame, _ in traceback.walk_stack(inspect.currentframe())][1:]


def _is_recorded(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_meta and tensor.layout == torch.strided


def _tensors_among(values: list[Any]) -> list[Tensor]:
    """Find the tensors, also in lists of them. A long list of numbers isn't walked through."""
    lists = [each if isinstance(each, (list, tuple)) else [each] for each in values]
    return [
        each for items in lists if items and isinstance(items[0], Tensor) for each in items if isinstance(each, Tensor)
    ]
