"""`Snapshot`: puts a recipe and its model back as they were, so that trying the loss out leaves no trace.

A loss may change whatever it can reach: a counter, a queue, a buffer or a weight. So this walks through their
attributes and containers, and restores each in place. It doesn't enter data sets, functions or what threads share.
"""

import collections
import contextlib
import io
import random
import threading
from collections.abc import Callable, Iterable, Iterator, MutableSequence
from types import MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from trainkit import compat, tree
from trainkit import device as devices
from trainkit.comm import launcher
from trainkit.comm.transport import as_bytes, dense, is_plain
from trainkit.parallel.fsdp import copy_to_cpu, is_sharded, own_part

MOST_ITEMS = 10_000  # of a container whose items are entered. A longer one holds data, and no objects that change
_NOT_ENTERED = (*tree.SCALARS, bytes, type, ModuleType, Dataset, io.IOBase)
_MACHINERY = ("trainkit.", "torch.distributed", "torch._", "logging", "threading")  # by their classes' modules
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition)


class Snapshot:
    def __init__(self, roots: Iterable[object], leave_out: Iterable[object] = ()) -> None:
        """Raise MemoryError if the tensors' copies wouldn't fit on the CPU with ease."""
        self.has_an_iterator = False  # which can't be taken back
        self._undo: list[Callable[[], object]] = []
        self._rewind: list[Callable[[], object]] = []  # for generators of random numbers
        tensors = []
        seen = {id(each): each for each in leave_out}
        waiting = [*roots, *(value for root in roots for value in _class_attributes(root))]
        while waiting:
            value = waiting.pop()
            if id(value) in seen or isinstance(value, _NOT_ENTERED):
                continue
            seen[id(value)] = value
            if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.flags.writeable):
                tensors.append(value)
            else:
                waiting += self._keep(value)
        size = sum(own_part(each).nbytes for each in tensors if not isinstance(each, Tensor) or _is_copied(each))
        if 2 * size * (launcher.local_size() or 1) > devices.spare_memory(devices.CPU):
            raise MemoryError("there is no room for a copy of the weights")
        self._undo += [_keep_tensor(each) if isinstance(each, Tensor) else _keep_array(each) for each in tensors]

    def _keep(self, value: Any) -> Iterable[object]:
        """Note how to restore one object, and give the objects that it holds."""
        if rewind := _keep_generator(value):
            self._rewind.append(rewind)
            return ()
        held: list[object] = []
        if isinstance(value, (dict, list, set, collections.deque)):
            self._undo.append(_keep_container(value))
        if isinstance(value, (dict, list, tuple, collections.deque)) and len(value) <= MOST_ITEMS:
            held += value.values() if isinstance(value, dict) else value
        attributes = getattr(value, "__dict__", {})
        is_machinery = type(value).__module__.startswith(_MACHINERY) and not _is_the_users(value)
        if is_machinery or any(isinstance(each, _LOCKS) for each in attributes.values()):
            return held
        self.has_an_iterator |= isinstance(value, Iterator) and not attributes
        for slot in (each for each in vars(type(value)).values() if isinstance(each, MemberDescriptorType)):
            if hasattr(type(value), "__slots__") and hasattr(value, slot.__name__):
                held.append(kept := getattr(value, slot.__name__))
                self._undo.append(lambda slot=slot, kept=kept: slot.__set__(value, kept))  # type: ignore[misc]
        return [*held, attributes] if hasattr(value, "__dict__") else held

    @torch.no_grad()
    def restore(self) -> None:
        """Put all back but the generators of random numbers, whose draws may then be seen to differ."""
        for undo in self._undo:
            undo()

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.restore()
            for rewind in self._rewind:
                rewind()


def _is_the_users(value: object) -> bool:
    """Some of trainkit's classes stand in a user's model or recipe."""
    return isinstance(value, nn.Module) or hasattr(value, "run_mode")


def _class_attributes(root: object) -> list[object]:
    """`self.queue.append(...)` changes a list that was written in the class's body, too."""
    return [value for kind in type(root).__mro__ for name, value in vars(kind).items() if not name.startswith("__")]


def _keep_generator(value: object) -> Callable[[], object] | None:
    state: Any
    if isinstance(value, np.random.Generator):
        state = value.bit_generator.state
        return lambda: setattr(value.bit_generator, "state", state)
    if isinstance(value, (torch.Generator, np.random.RandomState)):
        state = value.get_state()
        return lambda: value.set_state(state)
    if type(value) is random.Random:
        state = value.getstate()
        return lambda: value.setstate(state)
    return None


def _keep_container(container: Any) -> Callable[[], None]:
    def contents() -> list[Any]:
        return [*container, *container.values()] if isinstance(container, dict) else list(container)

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


def _keep_array(array: np.ndarray) -> Callable[[], None]:
    kept = array.copy()
    return lambda: np.copyto(array, kept, where=array != kept)


def _is_copied(tensor: Tensor) -> bool:
    return is_plain(own_part(tensor))


def _keep_tensor(tensor: Tensor) -> Callable[[], None]:
    """Keep its memory, values, gradient and hooks. Values that haven't changed aren't written: they may be a file's."""
    if not tensor.is_leaf or not _is_copied(tensor):
        return lambda: None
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
