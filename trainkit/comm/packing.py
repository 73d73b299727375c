"""Any object as a pickle stream plus a few flat tensors that hold the bytes of all its tensors."""

import contextlib
import copyreg
import gc
import io
import math
import pickle
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainkit import tree
from trainkit.comm.parcels import empty, is_plain
from trainkit.errors import InputError

LARGE = 2**16  # bytes from which a tensor travels alone, without a copy into a bundle
LONG_STREAM = 2**13  # bytes from which the stream travels as a tensor too


class Packed(NamedTuple):
    stream: bytes | None  # None: it is the last of the buffers
    buffers: list[Tensor]
    live: list[Tensor]  # those that carry gradients, where the caller asked to send them itself


def _tensor(slot: int) -> Tensor:
    raise NotImplementedError("stands for a tensor in the stream; `unpack` replaces it")


def _array(data: Tensor, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    return data.numpy().view(dtype).reshape(shape)


def _reduce_array(array: np.ndarray) -> Any:
    if array.nbytes < LARGE or array.dtype.hasobject:
        return array.__reduce__()
    data = np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8)
    return _array, (torch.from_numpy(data), array.dtype, array.shape)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Making many objects sets off collections that find nothing, and their cost grows faster than the payload."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_without_collections()
def pack(obj: Any, name: str, keep_gradients: bool = False) -> Packed:
    """Raises an InputError that names the part of `obj`, called `name`, which can't be pickled."""
    bundles: dict[Any, tuple[list[int], list[Any], list[Tensor]]] = {}  # slots, shapes, flat tensors
    live: list[Tensor] = []
    slots = 0

    def reduce_tensor(tensor: Tensor) -> Any:
        nonlocal slots
        if not is_plain(tensor):
            return tensor.detach().__reduce_ex__(4)
        if tensor.requires_grad:
            if keep_gradients:
                live.append(tensor)
                return _tensor, (-len(live),)
            tensor = tensor.detach()
        key = slots if tensor.nbytes >= LARGE else (tensor.dtype, tensor.get_device())
        members, shapes, flats = bundles.get(key) or bundles.setdefault(key, ([], [], []))
        members.append(slots)
        shapes.append(tuple(tensor.shape))
        flats.append(tensor if key == slots else tensor.flatten())
        slots += 1
        return _tensor, (slots - 1,)

    file = io.BytesIO()
    pickler = pickle.Pickler(file, 4)
    pickler.dispatch_table = {**copyreg.dispatch_table, Tensor: reduce_tensor, np.ndarray: _reduce_array}
    if keep_gradients:
        pickler.dispatch_table = {**pickler.dispatch_table, torch.nn.Parameter: reduce_tensor}
    try:
        pickler.dump(obj)
    except Exception as error:
        raise InputError(
            f"{_culprit(obj, name, error)} can't be pickled ({error}). Send plain data instead."
        ) from error
    layout = [(members, None if isinstance(key, int) else shapes) for key, (members, shapes, _) in bundles.items()]
    stream = pickle.dumps((slots, layout)) + file.getvalue()
    buffers = [flats[0] if len(flats) == 1 else torch.cat(flats) for _, _, flats in bundles.values()]
    if len(stream) < LONG_STREAM:
        return Packed(stream, buffers, live)
    return Packed(None, [*buffers, torch.frombuffer(bytearray(stream), dtype=torch.uint8)], live)


class _Unpickler(pickle.Unpickler):
    tensors: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if name == "_tensor" and module == __name__:
            return self.tensors.__getitem__
        return super().find_class(module, name)


@_without_collections()
def unpack(stream: bytes | None, buffers: Sequence[Tensor], copy: bool, live: Sequence[Tensor] = ()) -> Any:
    """The object again, each tensor in memory of its own. `copy` says that the buffers are still the sender's."""
    file = io.BytesIO(buffers[-1].numpy().data if stream is None else stream)
    slots, layout = pickle.load(file)
    tensors: list[Any] = [None] * slots + list(reversed(live))
    for (members, shapes), buffer in zip(layout, buffers):
        if shapes is None:
            tensors[members[0]] = empty(buffer.shape, buffer.dtype, buffer.device).copy_(buffer) if copy else buffer
            continue
        sizes = [math.prod(shape) for shape in shapes]
        pieces: Any = torch.split_with_sizes_copy(buffer, sizes)  # type: ignore[func-returns-value]
        for slot, shape, piece in zip(members, shapes, pieces):
            tensors[slot] = piece if len(shape) == 1 else piece.resize_(shape)
    unpickler = _Unpickler(file)
    unpickler.tensors = tensors
    return unpickler.load()


def _culprit(obj: Any, name: str, error: Exception) -> str:
    if not isinstance(error, RecursionError):
        for path, leaf in tree.leaves(obj):
            try:
                pickle.dumps(None if isinstance(leaf, Tensor) else leaf)
            except Exception:
                return tree.name_path(path, name)
    return name
