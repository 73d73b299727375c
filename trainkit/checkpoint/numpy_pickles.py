"""Reads NumPy's numbers and arrays from a checkpoint without NumPy's own unpickling, which can run code.

`torch.load(weights_only=True)` refuses NumPy's classes. Here it is given harmless stand-ins under their names.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from trainkit import tree
from trainkit.tree import Tree


class NotPlain(TypeError):
    """A NumPy value that holds objects or records."""


class _Dtype:
    def __init__(self, code: str, *_flags: object) -> None:
        self.dtype = np.dtype(str(code))
        if self.dtype.kind not in "biufcSU":
            raise NotPlain(self.dtype)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _version, byte_order, *_ = state
        self.dtype = self.dtype.newbyteorder(byte_order)


class _Array:
    def __init__(self, *_empty: object) -> None:
        self.array = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _version, shape, dtype, is_fortran, data = state
        self.array = np.frombuffer(data, dtype.dtype).reshape(shape, order="F" if is_fortran else "C").copy()


def _scalar(dtype: _Dtype, data: bytes) -> object:
    return np.frombuffer(data, dtype.dtype)[0].item() if data else ""


def _no_bytes() -> bytes:
    """Stand in for `bytes()`, which is how pickle writes the data of an empty array."""
    return b""


def _reconstruct(*_empty: object) -> _Array:
    return _Array()


STAND_INS: dict[str, Callable[..., object]] = {"numpy.dtype": _Dtype, "numpy.ndarray": _Array}
STAND_INS["builtins.bytes"] = _no_bytes
for _module in ("numpy.core.multiarray", "numpy._core.multiarray"):  # NumPy 1 and 2
    STAND_INS |= {f"{_module}.scalar": _scalar, f"{_module}._reconstruct": _reconstruct}


def allowed() -> contextlib.AbstractContextManager[object]:
    """Let torch.load(weights_only=True) take NumPy's values in the block. Pass its result through `with_arrays`."""
    return torch.serialization.safe_globals([(stand_in, name) for name, stand_in in STAND_INS.items()])


def with_arrays(loaded: Tree) -> Tree:
    if not any(isinstance(leaf, _Array) for _, leaf in tree.leaves(loaded)):
        return loaded
    return tree.map_leaves(lambda leaf: leaf.array if isinstance(leaf, _Array) else leaf, loaded)
