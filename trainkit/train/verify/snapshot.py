"""`Snapshot`: puts a recipe and its model back as they were, so that trying the loss out leaves no trace.

A loss may change whatever it can reach: a counter, a queue, a buffer or a weight. So this walks through the attributes
and containers of the two, and restores each in place. It then walks through what lies outside them: the data sets, and
the globals, closures and classes of the user's own code. It leaves alone what threads share.
"""

import collections
import contextlib
import functools
import io
import random
import threading
from collections.abc import Callable, Iterable, Iterator, MutableSequence
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from trainkit import compat, tree
from trainkit import device as devices
from trainkit.comm import launcher
from trainkit.comm.callsite import is_installed
from trainkit.comm.transport import as_bytes, dense, is_plain
from trainkit.data.own_generators import GENERATORS, names_in, set_state, state_of
from trainkit.parallel.fsdp import copy_to_cpu, is_sharded, own_part
from trainkit.train.recipe import Recipe
from trainkit.world import World

MOST_ITEMS = 1000  # of a container whose items are entered. A longer one holds data, and no objects that change
MOST_BYTES = 2**26  # of a tensor outside the recipe and the model that is copied, for the same reason
_NOT_ENTERED = (*tree.SCALARS, bytes, ModuleType, IterableDataset, io.IOBase, random.SystemRandom)
_OUTSIDE = (Dataset, type, FunctionType, MethodType, functools.partial)
_MACHINERY = ("trainkit.", "torch.distributed", "torch._", "logging", "threading")  # by their classes' modules
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition)
_NOT_IN_A_STEP = {"__init__", *vars(Recipe)} - {"loss", "collate"}
Undo = Callable[[], object]


class Place(NamedTuple):
    """Where a value is kept, and that value."""

    put: Callable[[Any], object]
    value: object


class Snapshot:
    def __init__(self, recipe: Recipe, model: nn.Module | None, data_sets: Iterable[object]) -> None:
        """Copy all that the loss can reach. Raise MemoryError if the tensors wouldn't fit on the CPU with ease."""
        self.has_an_iterator = False  # which can't be taken back
        self._outside: list[Any] = [each for each in data_sets if isinstance(each, Dataset)]
        self._seen = {id(each): each for each in data_sets if not isinstance(each, Dataset)}
        self._rewind: list[Undo] = []  # for generators of random numbers, and caches
        self._undo_own, self.numbers_in_the_model = self._walk([] if model is None else [model], is_outside=False)
        undo, self.other_numbers = self._walk([recipe, type(recipe)], is_outside=False)
        self._undo_own += undo
        self._undo_outside, numbers = self._walk(self._outside, is_outside=True)
        self.other_numbers += numbers

    def _walk(self, waiting: list[Any], is_outside: bool) -> tuple[list[Undo], list[Place]]:
        """Give what restores all that these objects hold, and the places of their whole numbers."""
        undo: list[Undo] = []
        self._numbers: list[Place] = []
        tensors = []
        while waiting:
            value = waiting.pop()
            if id(value) in self._seen or isinstance(value, _NOT_ENTERED):
                continue
            if isinstance(value, _OUTSIDE) and not is_outside:
                self._outside.append(value)
                continue
            self._seen[id(value)] = value
            if not isinstance(value, (Tensor, np.ndarray)):
                waiting += self._enter(value, undo)
            elif _can_copy(value) and not (is_outside and own_part(value).nbytes > MOST_BYTES):
                tensors.append(value)
        size = sum(own_part(each).nbytes for each in tensors)
        if 2 * size > devices.spare_memory(devices.CPU, launcher.local_size() or 1):
            raise MemoryError("there is no room for a copy of the weights")
        undo += [_keep_tensor(each) if isinstance(each, Tensor) else _keep_array(each) for each in tensors]
        return undo, self._numbers

    def _enter(self, value: Any, undo: list[Undo]) -> list[object]:
        """Note how to restore one object, and give the objects that it holds."""
        if rewind := _keep_generator_or_cache(value):
            self._rewind.append(rewind)
            return []
        places = _variables_of(value)
        undo += [functools.partial(place.put, place.value) for place in places]
        if isinstance(value, (dict, list, set, collections.deque)):
            undo.append(_keep_container(value))
        if isinstance(value, dict) and len(value) <= MOST_ITEMS:
            places += [Place(functools.partial(value.__setitem__, key), each) for key, each in dict.items(value)]
        self._numbers += [place for place in places if type(place.value) is int]
        self.has_an_iterator |= isinstance(value, Iterator) and not hasattr(value, "__dict__")
        return [*(place.value for place in places), *_parts_of(value)]

    @torch.no_grad()
    def restore(self) -> None:
        """Put the recipe and the model back. The generators go on, so that their draws are seen to differ."""
        for undo in self._undo_own:
            undo()

    @torch.no_grad()
    def restore_outside(self) -> None:
        for undo in self._undo_outside:
            undo()

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.restore()
            for rewind in self._rewind:
                rewind()


def _parts_of(value: Any) -> list[object]:
    parts: list[object] = []
    if isinstance(value, (list, tuple, collections.deque)) and len(value) <= MOST_ITEMS:
        parts += value
    if isinstance(value, (functools.partial, MethodType)):
        parts += [getattr(value, name, None) for name in ("func", "args", "keywords", "__func__", "__self__")]
    if isinstance(value, type):
        methods = [each for name, each in vars(value).items() if name not in _NOT_IN_A_STEP]
        return [*value.__bases__, *methods] if _is_the_users(value) else []
    if isinstance(value, nn.Module):  # a scripted one keeps these to itself
        parts += [type(value), *value.children(), *value.parameters(recurse=False), *value.buffers(recurse=False)]
    attributes = getattr(value, "__dict__", None)
    is_machinery = type(value).__module__.startswith(_MACHINERY) and not isinstance(value, (nn.Module, Recipe, World))
    if attributes is None or is_machinery or any(isinstance(each, _LOCKS) for each in attributes.values()):
        return parts
    return [*parts, attributes]


def _is_the_users(kind: type) -> bool:
    functions = [each for each in vars(kind).values() if isinstance(each, FunctionType)]
    return kind is not Recipe and not any(is_installed(each.__code__.co_filename) for each in functions)


def _variables_of(value: Any) -> list[Place]:
    """List the variables that no object's dict holds: a function's globals and closure, class attributes, slots."""
    if isinstance(value, FunctionType):
        if is_installed(value.__code__.co_filename) or value.__module__.startswith(_MACHINERY):
            return []
        names = set(names_in(value.__code__)) & value.__globals__.keys()
        places = [Place(functools.partial(value.__globals__.__setitem__, key), value.__globals__[key]) for key in names]
        return places + [place for cell in value.__closure__ or () for place in _variables_of(cell)]
    if isinstance(value, type):
        names = {name for name in vars(value) if not name.startswith("__")} if _is_the_users(value) else set()
        plain = {name: vars(value)[name] for name in names if not hasattr(vars(value)[name], "__get__")}
        return [Place(functools.partial(_set_if_changed, value, name), each) for name, each in plain.items()]
    names = {"cell_contents"} if isinstance(value, CellType) else set()
    if isinstance(value, torch.jit.ScriptModule):
        names = {"training"}
    elif hasattr(type(value), "__slots__"):
        names = {name for name, each in vars(type(value)).items() if isinstance(each, MemberDescriptorType)}
    places = []
    for name in names:
        with contextlib.suppress(AttributeError, ValueError):  # it has no value yet
            places.append(Place(functools.partial(_set_if_changed, value, name), getattr(value, name)))
    return places


def _set_if_changed(owner: object, name: str, value: object) -> None:
    """Set an attribute, unless it has that value. Many that can't change can't be set either."""
    if getattr(owner, name, None) is not value:
        setattr(owner, name, value)


def _keep_generator_or_cache(value: Any) -> Undo | None:
    if isinstance(value, GENERATORS):
        return functools.partial(set_state, value, state_of(value))
    if hasattr(type(value), "cache_clear") and not value.cache_info().currsize:  # functools.cache
        return value.cache_clear
    return None


def _keep_container(container: Any) -> Undo:
    def contents() -> list[Any]:
        if not isinstance(container, dict):
            return list(container)
        kind: Any = collections.OrderedDict if isinstance(container, collections.OrderedDict) else dict
        return [*kind.keys(container), *kind.values(container)]  # a subclass's own methods may make up new objects

    kept = contents()

    def undo() -> None:
        if list(map(id, contents())) == list(map(id, kept)):
            return
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(kept, kept[len(kept) // 2 :]):
                container[key] = value
        elif isinstance(container, MutableSequence):
            container.extend(kept)
        else:
            container.update(kept)

    return undo


def _can_copy(value: Tensor | np.ndarray) -> bool:
    if isinstance(value, np.ndarray):
        return type(value) is np.ndarray and value.dtype.kind in "biufc"
    return value.is_leaf and is_plain(own_part(value))


def _keep_array(array: np.ndarray) -> Undo:
    kept = array.copy()

    def undo() -> None:
        if array.flags.writeable and not np.array_equal(array, kept):
            np.copyto(array, kept)

    return undo


def _keep_tensor(tensor: Tensor) -> Undo:
    """Keep its memory, values, gradient and hooks. Values that haven't changed aren't written: they may be a file's."""
    memory, values = tensor.data, copy_to_cpu(own_part(tensor.data))
    gradient, requires_grad, hooks = tensor.grad, tensor.requires_grad, set(compat.gradient_hooks(tensor))

    def undo() -> None:
        if not is_sharded(tensor):
            tensor.data = memory
        own = own_part(tensor.data)
        if not np.array_equal(as_bytes(dense(own.cpu())).numpy(), as_bytes(dense(values)).numpy()):
            own.copy_(values)
        tensor.requires_grad, tensor.grad = requires_grad, gradient
        for added in compat.gradient_hooks(tensor).keys() - hooks:
            del compat.gradient_hooks(tensor)[added]

    return undo
