"""Turns any Python object into a pickle plus a few flat tensors, and back.

Pickling a tensor is slow, and a GPU tensor would come back on the sender's GPU. So tensors are taken out of the pickle,
small ones are joined by dtype, and `transport.py` sends them as they are.
"""

import gc
import io
import math
import pickle
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from trainkit import compat, tree
from trainkit.comm.transport import as_bytes, dense, empty, is_plain
from trainkit.errors import InputError

LARGE = 2**16  # bytes from which a tensor travels alone, without a copy into a bundle
LONG_STREAM = 2**13  # bytes from which the stream travels as a tensor too
_BUNDLED = b"B"  # begins a stream that has tensors, and first says how they are bundled

T = TypeVar("T")
Reduced = Any  # what pickle takes from a reducer: a function and its arguments, or NotImplemented


class Packed(NamedTuple):
    stream: bytes | None  # None: it is the last of the buffers
    buffers: list[Tensor]
    with_gradients: list[Tensor]  # where the caller asked to send these itself


@dataclass
class _Bundle:
    """Small tensors of one dtype and device, which travel end to end; or one large tensor, which keeps its shape."""

    numbers: list[int] = field(default_factory=list)
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)

    def joined(self) -> Tensor:
        if len(self.tensors) == 1:
            return self.tensors[0]
        return torch.cat([tensor.flatten() for tensor in self.tensors])


def _tensor(number: int) -> Tensor:
    """Stand for a tensor in the stream, and `_Unpickler` replaces it. Those with gradients count down from -1."""
    raise NotImplementedError


def _array(data: Tensor, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    return data.numpy().view(dtype).reshape(shape)


def by_value(tensor: Tensor) -> Reduced:
    """Reduce a plain CPU tensor to its bytes. Its own pickle is slow, and holds all of a view's storage."""
    if not tensor.numel():
        return NotImplemented
    return _from_bytes, (as_bytes(dense(tensor)).numpy(), tensor.dtype, tuple(tensor.shape))


def _from_bytes(data: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(data).view(dtype).view(shape)


class _Pickler(pickle.Pickler):
    """Takes every tensor out of the stream. One that stayed in it would arrive on the sender's GPU."""

    def __init__(self, file: io.BytesIO, keep_gradients: bool) -> None:
        super().__init__(file, 4)
        self.keep_gradients = keep_gradients
        self.bundles: dict[Hashable, _Bundle] = {}
        self.with_gradients: list[Tensor] = []
        self.count = 0

    def reducer_override(self, obj: object) -> Reduced:
        if type(obj) is Tensor:
            return self._reduce_tensor(obj)
        if type(obj) is np.ndarray:
            return self._reduce_array(obj)
        if isinstance(obj, Tensor):
            return self._reduce_subclass(obj)
        if isinstance(obj, (torch.TypedStorage, torch.UntypedStorage)):
            return self._reduce_storage(obj)
        return NotImplemented

    def _reduce_tensor(self, tensor: Tensor) -> Reduced:
        if not is_plain(tensor):
            return tensor.detach().__reduce_ex__(4)  # into plain tensors or storages
        if tensor.requires_grad:
            if self.keep_gradients:
                self.with_gradients.append(tensor)
                return _tensor, (-len(self.with_gradients),)
            tensor = tensor.detach()
        key = self.count if tensor.nbytes >= LARGE else (tensor.dtype, tensor.get_device())
        if key not in self.bundles:
            self.bundles[key] = _Bundle()
        bundle = self.bundles[key]
        bundle.numbers.append(self.count)
        bundle.shapes.append(tuple(tensor.shape))
        bundle.tensors.append(tensor)
        self.count += 1
        return _tensor, (self.count - 1,)

    def _reduce_subclass(self, tensor: Tensor) -> Reduced:
        if not is_plain(tensor):
            return NotImplemented
        if type(tensor).__reduce_ex__ is Tensor.__reduce_ex__:
            return compat.as_subclass, (tensor.as_subclass(Tensor), type(tensor), compat.subclass_state(tensor))
        if self.keep_gradients and tensor.requires_grad:  # a Parameter, whose own pickle would cut the graph
            return self._reduce_tensor(tensor.as_subclass(Tensor))
        return NotImplemented

    def _reduce_storage(self, storage: torch.TypedStorage | torch.UntypedStorage) -> Reduced:
        memory = compat.untyped(storage)
        if memory.device.type != "cuda":
            return NotImplemented
        data = torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)
        return compat.storage_of, (data, getattr(storage, "dtype", None))

    def _reduce_array(self, array: np.ndarray) -> Reduced:
        if array.nbytes < LARGE or array.dtype.hasobject:
            return NotImplemented
        data = np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8)
        return _array, (torch.from_numpy(data), array.dtype, array.shape)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: dict[int, Tensor]) -> None:
        super().__init__(file)
        self.tensors = tensors

    def find_class(self, module: str, name: str) -> object:
        if name == "_tensor" and module == __name__:
            return self.tensors.__getitem__
        return super().find_class(module, name)


def _without_collections(function: Callable[..., T], *arguments: object) -> T:
    """Call it with the garbage collector off, since many new objects set off slow collections that find nothing."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        return function(*arguments)
    finally:
        if enabled:
            gc.enable()


def pack(obj: object, name: str, keep_gradients: bool = False) -> Packed:
    """Pickle `obj`, with its tensors apart. An InputError names any part that can't be pickled, from `name` down."""
    file = io.BytesIO()
    pickler = _Pickler(file, keep_gradients)
    try:
        _without_collections(pickler.dump, obj)
    except Exception as error:
        culprit = name if isinstance(error, RecursionError) else _culprit(obj, name)
        raise InputError(f"{culprit} can't be pickled ({error}). Send plain data instead.") from error
    stream, buffers = file.getvalue(), []
    if pickler.bundles or pickler.with_gradients:
        bundles = pickler.bundles.values()
        stream = _BUNDLED + pickle.dumps([(bundle.numbers, bundle.shapes) for bundle in bundles]) + stream
        buffers = [bundle.joined() for bundle in bundles]
    if len(stream) < LONG_STREAM:
        return Packed(stream, buffers, pickler.with_gradients)
    buffers.append(torch.frombuffer(bytearray(stream), dtype=torch.uint8))
    return Packed(None, buffers, pickler.with_gradients)


def unpack(packed: Packed, copy: bool) -> tree.Tree:
    """Give the object again, each tensor in memory of its own. `copy` says that the buffers are still the sender's."""
    stream = packed.buffers[-1].numpy().data if packed.stream is None else packed.stream
    if stream[:1] != _BUNDLED:
        return _without_collections(pickle.loads, stream)
    return _without_collections(_with_tensors, io.BytesIO(stream[1:]), packed, copy)


def _with_tensors(file: io.BytesIO, packed: Packed, copy: bool) -> tree.Tree:
    tensors = {-1 - position: tensor for position, tensor in enumerate(packed.with_gradients)}
    for (numbers, shapes), buffer in zip(pickle.load(file), packed.buffers):
        if len(numbers) > 1:
            tensors.update(zip(numbers, _split(buffer, shapes)))
        elif copy:
            tensors[numbers[0]] = empty(buffer.shape, buffer.dtype, buffer.device).copy_(buffer)
        else:
            tensors[numbers[0]] = buffer
    return _Unpickler(file, tensors).load()


def _split(buffer: Tensor, shapes: Sequence[tuple[int, ...]]) -> Iterator[Tensor]:
    pieces: Any = torch.split_with_sizes_copy(buffer, list(map(math.prod, shapes)))  # type: ignore[func-returns-value]
    for piece, shape in zip(pieces, shapes):
        yield piece if len(shape) == 1 else piece.resize_(shape)


def _culprit(obj: object, name: str) -> str:
    for path, leaf in tree.leaves(obj):
        if isinstance(leaf, Tensor):
            continue
        try:
            pickle.dumps(leaf)
        except Exception:
            return tree.name_path(path, name)
    return name
