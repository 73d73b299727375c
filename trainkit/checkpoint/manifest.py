"""Turns a checkpoint's state into JSON and named tensors, and back, so that format 2 needs no pickle.

What JSON has no type for becomes an object with a key "$" that names its type. A tensor becomes such an object too,
which holds its key in the safetensors files. docs/checkpoints.md lists them.
"""

import base64
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.checkpoint.frozen import Frozen
from trainkit.checkpoint.io import PLAIN_STATES
from trainkit.comm.transport import is_plain
from trainkit.errors import InputError
from trainkit.parallel.chunks import Chunk, Chunked
from trainkit.parallel.fsdp import copy_to_cpu
from trainkit.tree import Tree

Json = Any
_SEQUENCES = {"tuple": tuple, "set": set, "Size": torch.Size}
_MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}


class Encoder:
    """Turns a rank's state into JSON and chunks. All give a sharded tensor one key, and only rank 0's JSON is kept."""

    def __init__(self, is_main: bool) -> None:
        self.is_main = is_main
        self.chunks: dict[str, Chunk] = {}  # that this rank must write
        self._keys: dict[Chunked, str] = {}  # so that tied weights are stored once
        self._taken: set[str] = set()

    def encode(self, value: Tree, path: str = "") -> Json:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if isinstance(value, (Tensor, Chunked)):
            return self._tensor(value, path)
        if isinstance(value, Mapping):
            return self._mapping(value, path)
        if isinstance(value, (list, tuple, set)):
            items = [self.encode(item, _below(path, number)) for number, item in enumerate(value)]
            return items if isinstance(value, list) else {"$": _type_of(value, _SEQUENCES, "tuple"), "items": items}
        return _other(value, path)

    def _mapping(self, value: Mapping[Any, Tree], path: str) -> Json:
        encoded = {key: self.encode(child, _below(path, key)) for key, child in value.items()}
        if type(value) is dict and all(isinstance(key, str) and key != "$" for key in value):
            return encoded
        items = [[self.encode(key), child] for key, child in encoded.items()]
        node = {"$": _type_of(value, _MAPPINGS, "dict"), "items": items}
        if type(value) is OrderedDict and vars(value):  # a state dict keeps its layers' versions there
            node["attributes"] = self.encode(vars(value))
        return node

    def _tensor(self, value: Tensor | Chunked, path: str) -> Json:
        if isinstance(value, Frozen):
            return {"$": "frozen", "key": value.key}
        if isinstance(value, Chunked):
            if value not in self._keys:
                self._keys[value] = self._add(path, value.chunks)
            return {"$": "chunks", "key": self._keys[value]}
        if value.is_sparse:
            value = value.coalesce()
            return {"$": "sparse", "items": self.encode([value.indices(), value.values(), list(value.shape)], path)}
        if not is_plain(value):
            return _other(value, path)
        own = [Chunk([0] * value.dim(), copy_to_cpu(value))] if self.is_main else []
        return {"$": "tensor", "key": self._add(path, own)}

    def _add(self, key: str, chunks: list[Chunk]) -> str:
        while key in self._taken:
            key += "'"
        self._taken.add(key)
        for chunk in chunks:  # a rank has one at most
            self.chunks[key] = chunk
        return key


def _below(path: str, key: object) -> str:
    """Extend a key's path as torch.distributed.checkpoint does. A lone surrogate can't be in a key."""
    return (f"{path}.{key}" if path else str(key)).encode(errors="replace").decode()


def _type_of(value: object, types: Mapping[str, type], default: str) -> str:
    return next((name for name, kind in types.items() if type(value) is kind), default)


def _other(value: object, path: str) -> Json:
    if isinstance(value, (bytes, bytearray)):
        return {"$": "bytes", "base64": base64.b64encode(value).decode()}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufcSU":
        return _other(value.tobytes(), path) | {"$": "array", "dtype": value.dtype.str, "shape": value.shape}
    if isinstance(value, complex):
        return {"$": "complex", "items": [value.real, value.imag]}
    if isinstance(value, (torch.dtype, torch.device)):
        return {"$": type(value).__name__, "name": str(value).removeprefix("torch.")}
    raise InputError(f"a checkpoint can't hold the {type(value).__name__} at {path}. {PLAIN_STATES}")


def decode(node: Json, tensors: Mapping[str, Chunked], frozen: Mapping[str, Frozen]) -> Tree:
    """Rebuild a state from its JSON. The model's and optimisers' tensors stay `Chunked`, to be sharded later."""
    if isinstance(node, list):
        return [decode(item, tensors, frozen) for item in node]
    if not isinstance(node, dict):
        return node
    if "$" not in node:
        return {key: decode(child, tensors, frozen) for key, child in node.items()}

    kind, items = node["$"], decode(node.get("items"), tensors, frozen)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](items)
    if kind in _MAPPINGS:
        mapping = _MAPPINGS[kind](dict(items))
        for name, value in decode(node.get("attributes", {}), tensors, frozen).items():
            setattr(mapping, name, value)
        return mapping
    match kind:
        case "chunks":
            return tensors[node["key"]]
        case "tensor":
            return tensors[node["key"]].whole()
        case "frozen":
            return frozen[node["key"]]
        case "sparse":
            return torch.sparse_coo_tensor(*items, check_invariants=True).coalesce()
        case "bytes":
            return base64.b64decode(node["base64"])
        case "array":
            return np.frombuffer(bytearray(base64.b64decode(node["base64"])), node["dtype"]).reshape(node["shape"])
        case "complex":
            return complex(*items)
        case "dtype":
            return getattr(torch, node["name"])
        case "device":
            return torch.device(node["name"])
    raise InputError(f"the {node['name']} couldn't be saved.")
