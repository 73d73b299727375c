"""Walks the nested data that users pass around: batches, predictions and state dicts.

Dicts, tuples and dataclasses are structures, whose parts are called fields. A list holds samples. Anything else is a
leaf. torch's pytree doesn't make the distinction between a tuple and a list, on which `gather` and `collate` depend.
"""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from typing import Any, TypeAlias

import torch

Tree: TypeAlias = Any  # whatever a user nests: structures, lists and leaves
Fields: TypeAlias = dict[Any, Tree]
Path: TypeAlias = tuple[Hashable, ...]  # the keys from a tree's root to one place in it

MAX_DEPTH = 64
SCALARS = (bool, int, float, str, type(None))  # the leaves that any config or file can hold


def fields(node: Tree) -> Fields | None:
    """Give the fields of a structure by key, or None for anything else."""
    if type(node) is dict:  # the usual ones first, for speed
        return node
    if type(node) is tuple:
        return dict(enumerate(node))
    if isinstance(node, (torch.Tensor, list, str, int, float, torch.Size, type)):
        return None
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, tuple):
        names = getattr(node, "_fields", range(len(node)))
        return dict(zip(names, node))
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    return None


def rebuild(kind: Any, values: Fields, like: Tree = None) -> Tree:
    """Build a structure of type `kind`. An instance `like` it lends what isn't a field, such as a default factory."""
    if kind is dict:
        return values
    if issubclass(kind, tuple):
        make = getattr(kind, "_make", kind)  # a namedtuple's own constructor takes the values one by one
        return make(list(values.values()))
    if not issubclass(kind, Mapping):
        return _rebuild_dataclass(kind, values, like)
    if dataclasses.is_dataclass(kind):  # both at once, as Hugging Face's outputs are
        return kind(**values)  # type: ignore[operator]
    if not issubclass(kind, MutableMapping):
        return kind(values)
    node = kind() if like is None else _emptied_copy(like)
    for key, value in values.items():
        node[key] = value
    return node


def _rebuild_dataclass(kind: type, values: Fields, like: Tree) -> Tree:
    """Build it without its constructor: __post_init__ has run on these values already."""
    node = object.__new__(kind) if like is None else copy.copy(like)
    for key, value in values.items():
        object.__setattr__(node, key, value)
    return node


def _emptied_copy(mapping: MutableMapping[Any, Tree]) -> MutableMapping[Any, Tree]:
    node = copy.copy(mapping)
    if getattr(mapping, "__dict__", None) is mapping:  # its keys are its attributes
        node.__dict__ = node  # type: ignore[assignment]
    elif not isinstance(node, dict):  # the copy still shares whatever holds the items
        attributes = getattr(node, "__dict__", {})
        for name, value in attributes.items():
            if isinstance(value, (Mapping, list)):
                attributes[name] = copy.copy(value)
    node.clear()
    return node


def name_path(path: Path, root: str) -> str:
    """Name a place in a tree, as in `root['a'][0]`."""
    return root + "".join(f"[{key!r}]" for key in path)


def map_leaves(function: Callable[[Any], object], node: Tree, is_leaf: Callable[[Tree], bool] | None = None) -> Tree:
    """Give the same tree with `function` applied to all that is neither a structure nor a list."""
    if is_leaf is not None and is_leaf(node):
        return function(node)
    if isinstance(node, list):
        return [map_leaves(function, item, is_leaf) for item in node]
    children = fields(node)
    if children is None:
        return function(node)
    mapped = {key: map_leaves(function, child, is_leaf) for key, child in children.items()}
    return rebuild(type(node), mapped, node)


def map_tensors(function: Callable[[torch.Tensor], object], node: Tree) -> Tree:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, node)


def leaves(node: Tree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Give each leaf with its path, through structures and lists."""
    children = dict(enumerate(node)) if isinstance(node, list) else fields(node)
    if children is None or len(path) > MAX_DEPTH:
        yield path, node
        return
    for key, child in children.items():
        yield from leaves(child, (*path, key))


def tensors(node: Tree) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(node) if isinstance(leaf, torch.Tensor)]
