"""Finds the generators of random numbers that a data set or a collate holds, and seeds them for each sample.

albumentations' transforms, for one, don't draw from the global generators. Left alone, each rank and worker would draw
the same numbers from its copy, in every epoch. A generator's seed depends on the sample's and on where it is held, and
it is put back afterwards, since other code may draw from it too.
"""

import bisect
import collections
import contextlib
import functools
import inspect
import itertools
import pickle
import random
import sys
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from trainkit import tree
from trainkit.data import rng
from trainkit.data.collate import Collate

States = dict[str, Any]
MOST_ITEMS = 100  # that are searched, of a container of records
FEW_ITEMS = 8  # of one that has more, and so holds the samples
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_GLOBAL = [getattr(draw, "__self__", None) for draw in (random.random, np.random.rand)] + [torch.default_generator]
_LEAVES = (*tree.SCALARS, bytes, np.ndarray, np.generic, torch.Tensor, ModuleType, random.SystemRandom)
_WRAPPERS = (Subset.__getitem__, ConcatDataset.__getitem__)
_MACHINERY = {"trainkit", "logging", "threading", "multiprocessing"}  # whose objects aren't searched
_LIBRARIES = {"trainkit", "torch", "numpy", *sys.stdlib_module_names}  # whose code isn't


class OwnGenerators:
    """Those that can be reached from one object, by their paths. It may take only those `of_transforms`, or not."""

    def __init__(self, holder: object, of_transforms: bool | None = None, leave_out: tuple[type, ...] = ()) -> None:
        found = _search(holder, _LEAVES + leave_out)
        self._by_path = {path: generator for path, generator, inside in found if of_transforms in (None, inside)}
        keys: dict[bytes, int] = {}  # two that are seeded alike, as for an image and its mask, stay so
        self._keys = [keys.setdefault(pickle.dumps(state), rng.derive(path)) for path, state in self.states().items()]

    def __bool__(self) -> bool:
        return bool(self._by_path)

    def seed(self, seed: int) -> None:
        for generator, key in zip(self._by_path.values(), self._keys):
            _seed(generator, seed ^ key)

    def states(self) -> States:
        return {path: state_of(generator) for path, generator in self._by_path.items()}

    def moved_from(self, before: States) -> States:
        """Give the states of those that have drawn since, as plain values, which a checkpoint can hold."""
        now = self.states()
        moved = {path: now[path] for path in now if pickle.dumps(now[path]) != pickle.dumps(before[path])}
        return tree.map_leaves(lambda leaf: leaf.tolist() if isinstance(leaf, np.ndarray) else leaf, moved)

    def restore(self, states: States) -> None:
        for path in states.keys() & self._by_path.keys():
            set_state(self._by_path[path], states[path])

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        before = self.states()
        try:
            yield
        finally:
            self.restore(before)


class OwnSeeding:
    """Seeds the own generators of data sets and collates for their calls, during one epoch in one process."""

    def __init__(self, epoch: int | None = None) -> None:
        self.epoch = epoch
        self.has_none = False  # so the data set may be read directly
        self._found: dict[int, OwnGenerators] = {}  # by their holder's id
        self._rehearsed: set[int] = set()
        self._borrowed: dict[OwnGenerators, States] = {}

    def __enter__(self) -> None:
        """Begin a block, at whose end the generators are put back."""

    def __exit__(self, *_error: object) -> None:
        while self._borrowed:
            generators, states = self._borrowed.popitem()
            generators.restore(states)

    def of(self, holder: object, leave_out: tuple[type, ...] = ()) -> OwnGenerators:
        if id(holder) not in self._found:
            self._found[id(holder)] = OwnGenerators(holder, leave_out=leave_out)
        return self._found[id(holder)]

    def read(self, dataset: Any, position: int, seed: int) -> Any:
        """Give `dataset[position]`. The first sample that is asked of a data set with generators is read twice.

        The first reading finds them as they are, since it may set up what all ranks must have alike, such as a
        permutation, or may make a generator.
        """
        part = _part_with(dataset, position)
        if id(part) not in self._rehearsed:
            self.__exit__()  # it may share generators with a part that has been seeded
            before = rng.Generators()
            with self.of(part).borrowed():
                sample = dataset[position]
            self._rehearsed.add(id(part))
            del self._found[id(part)]
            if not self.of(part):
                return sample
            before.restore()
        if generators := self._found[id(part)]:
            self._seed(generators, seed)
        elif not self.of(dataset):
            self.has_none = True
        return dataset[position]

    def seeded(self, collate: Collate, seed: int) -> Collate:
        """Give a collate that is ready for its next call. The generators that its first call makes are found then."""
        if id(collate) in self._found and id(collate) not in self._rehearsed:
            self._rehearsed.add(id(collate))
            del self._found[id(collate)]
        if generators := self.of(collate, leave_out=(ConcatDataset,)):  # to which a recipe's method would lead
            self._seed(generators, rng.derive("collate", seed))
        return collate

    def _seed(self, generators: OwnGenerators, seed: int) -> None:
        if generators not in self._borrowed:
            self._borrowed[generators] = generators.states()
        generators.seed(seed)


def _part_with(dataset: Any, position: Any) -> Any:
    """Give the part of a ConcatDataset that has the sample, since seeding all parts would take long."""
    while (method := type(dataset).__getitem__) in _WRAPPERS:
        if method is Subset.__getitem__:
            dataset, position = dataset.dataset, dataset.indices[position]
        else:
            position, ends = int(position) % len(dataset), dataset.cumulative_sizes
            number = bisect.bisect_right(ends, position)
            dataset, position = dataset.datasets[number], position - (ends[number - 1] if number else 0)
    return dataset


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.Generator) and type(generator.bit_generator) is np.random.PCG64:
        numbers: Any = {"state": seed << 64 | seed, "inc": seed << 1 | 1}  # far quicker than making a new one
        generator.bit_generator.state = {"bit_generator": "PCG64", "state": numbers, "has_uint32": 0, "uinteger": 0}
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        try:
            generator.seed(seed >> 32)
        except TypeError:  # it isn't a Mersenne Twister
            kind = getattr(np.random, state_of(generator)["bit_generator"])
            generator.set_state(state_of(np.random.RandomState(kind(seed))))


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.as_tensor(state, dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _search(root: object, leaves: tuple[type, ...]) -> Iterator[tuple[str, Any, bool]]:
    """Give each generator with the shortest path to it, and whether that leads through a transform."""
    seen = {id(each): each for each in _GLOBAL}
    waiting = collections.deque([("", root, False)])
    while waiting:
        path, value, is_in_a_transform = waiting.popleft()
        kind = type(value)  # isinstance would wake a lazy proxy
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if issubclass(kind, GENERATORS):
            yield path, value, is_in_a_transform
            continue
        is_in_a_transform |= callable(value) and _is_a_transform(kind)
        for name, held in _held_by(value):
            if not issubclass(type(held), leaves):
                waiting.append((f"{path}.{name}", held, is_in_a_transform))


def _is_a_transform(kind: type) -> bool:
    """Tell a callable object that takes one sample from a function, a stream, or a stage that yields items."""
    is_plain = _package(kind) in sys.stdlib_module_names
    return not (is_plain or issubclass(kind, Dataset) or inspect.isgeneratorfunction(kind.__call__))


def _held_by(value: Any) -> Iterator[tuple[object, object]]:
    """Give what an object refers to, by names that are the same in every process."""
    kind = type(value)
    if issubclass(kind, type):
        for base in value.__mro__:
            yield from list(vars(base).items()) if _package(base) not in _LIBRARIES else ()
    elif kind is FunctionType:
        yield from _used_by(value)
    elif kind in (MethodType, BuiltinMethodType):
        yield from [("self", value.__self__), ("function", getattr(value, "__func__", None))]
    elif _package(kind) not in _MACHINERY:
        yield from _items(value)
        if kind not in (dict, list, tuple):
            yield from _attributes(value)


def _items(value: Any) -> Iterable[tuple[object, object]]:
    if issubclass(type(value), dict):
        items: Any = (
            (key if type(key) in (str, int) else place, item) for place, (key, item) in enumerate(dict.items(value))
        )
    elif issubclass(type(value), (list, tuple)):
        items = enumerate((list if isinstance(value, list) else tuple).__iter__(value))  # type: ignore[arg-type]
    else:
        return ()
    first = list(itertools.islice(items, MOST_ITEMS))
    if first and not _is_a_record(first[0][1]):
        return [*first, *items]
    return first if len(first) < MOST_ITEMS or isinstance(first[0][1], GENERATORS) else first[:FEW_ITEMS]


def _is_a_record(value: object) -> bool:
    """Tell a sample from a transform or a data set. PyTorch Geometric's graphs are callable, but have keys."""
    return not issubclass(type(value), Dataset) and (not callable(value) or hasattr(type(value), "keys"))


def _attributes(value: Any) -> Iterator[tuple[object, object]]:
    """Give those in its dict and its slots, such as a partial's arguments, and its class."""
    with contextlib.suppress(AttributeError):
        yield from list(object.__getattribute__(value, "__dict__").items())
    for name, slot in _slots(type(value)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):
            yield name, slot.__get__(value)
    yield "class", type(value)


@functools.lru_cache(1024)
def _slots(kind: type) -> list[tuple[str, MemberDescriptorType]]:
    return [each for base in kind.__mro__ for each in vars(base).items() if type(each[1]) is MemberDescriptorType]


def _used_by(function: FunctionType) -> Iterator[tuple[object, object]]:
    """Give its closure, its defaults, and the globals that it names, apart from other modules' code."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # it is empty
            yield name, cell.cell_contents
    yield from enumerate(function.__defaults__ or ())
    yield from (function.__kwdefaults__ or {}).items()
    for name in names_in(function.__code__) if _package(function) not in _LIBRARIES else ():
        value = function.__globals__.get(name)
        if not issubclass(type(value), (type, FunctionType)) or value.__module__ == function.__module__:
            yield name, value


@functools.lru_cache(4096)
def names_in(code: CodeType) -> tuple[str, ...]:
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return tuple(dict.fromkeys(itertools.chain(code.co_names, *inner)))


def _package(code: Any) -> str:
    return str(code.__module__).partition(".")[0]
