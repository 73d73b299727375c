"""Nested data. Dicts, tuples and dataclasses are structure, with fields; a list holds samples."""

import copy
import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

MAX_DEPTH = 64


def fields(node: Any) -> dict[Any, Any] | None:
    """The fields of a structure by key, or None for anything else."""
    if type(node) is dict or type(node) is tuple:  # the usual ones, quickly
        return node if type(node) is dict else dict(enumerate(node))
    if isinstance(node, (torch.Tensor, list, str, int, float, torch.Size, type)):
        return None
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, tuple):
        return dict(zip(getattr(node, "_fields", range(len(node))), node))
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    return None


def rebuild(kind: Any, values: dict[Any, Any], like: Any = None) -> Any:
    """A structure of type `kind`. An instance `like` it lends what isn't a field, such as a default factory."""
    if kind is dict:
        return values
    if issubclass(kind, tuple):
        return kind._make(values.values()) if hasattr(kind, "_make") else kind(list(values.values()))
    if not issubclass(kind, Mapping):
        node = object.__new__(kind) if like is None else copy.copy(like)  # __post_init__ has run already
        for key, value in values.items():
            object.__setattr__(node, key, value)
        return node
    if dataclasses.is_dataclass(kind):
        return kind(**values)  # type: ignore[operator]
    if not issubclass(kind, MutableMapping):
        return kind(values)
    node = kind() if like is None else copy.copy(like)
    if getattr(like, "__dict__", None) is like is not None:  # its keys are its attributes
        node.__dict__ = node
    elif not isinstance(node, dict):  # the copy still shares whatever holds the items
        held = getattr(node, "__dict__", {})
        held.update({name: copy.copy(value) for name, value in held.items() if isinstance(value, (Mapping, list))})
    node.clear()
    for key, value in values.items():
        node[key] = value
    return node


def name_path(path: tuple[Any, ...], root: str) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def map_leaves(function: Callable[[Any], Any], node: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """The same tree with `function` applied to all that is neither a structure nor a list."""
    if is_leaf is not None and is_leaf(node):
        return function(node)
    if isinstance(node, list):
        return [map_leaves(function, item, is_leaf) for item in node]
    children = fields(node)
    if children is None:
        return function(node)
    return rebuild(type(node), {key: map_leaves(function, child, is_leaf) for key, child in children.items()}, node)


def map_tensors(function: Callable[[torch.Tensor], Any], node: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, node)


def leaves(node: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each leaf with its path, through structures and lists."""
    children = dict(enumerate(node)) if isinstance(node, list) else fields(node)
    if children is None or len(path) > MAX_DEPTH:
        yield path, node
    else:
        for key, child in children.items():
            yield from leaves(child, (*path, key))


def tensors(node: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(node) if isinstance(leaf, torch.Tensor)]


def digest(node: Any) -> str:
    """A hash of a tree's tensors, arrays, text and numbers. Other objects may differ by address alone."""
    hashed = hashlib.blake2b(digest_size=8)
    for _, leaf in leaves(node):
        if isinstance(leaf, torch.Tensor):
            leaf = leaf.detach().to_dense().to("cpu", torch.promote_types(leaf.dtype, torch.float64)).numpy()
        if hasattr(leaf, "__array_interface__") and not np.asarray(leaf).dtype.hasobject:
            hashed.update(np.asarray(leaf).tobytes())
        elif isinstance(leaf, (str, bytes, int, float)):
            hashed.update(repr(leaf).encode())
    return hashed.hexdigest()
