"""Short stand-ins for large values, so that ranks can find out cheaply whether they hold the same data.

`digest` hashes every value of a tree. `of` keeps the shape and a few values of each field of a sample, so that
`differing` can name the field and forgive rounding. Checkpoints store digests, so what they hash must never change.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from numbers import Number
from typing import NamedTuple

import numpy as np
import torch

from trainkit import tree
from trainkit.tree import Tree

MAX_VALUES = 256  # of a field, evenly spread
MAX_FIELDS = 256
_PATH = re.compile(r"(?:[A-Za-z]:|~|\.{0,2}|[\w.-]+)[/\\](?:[^\n]*[/\\])?([^/\\\n]*)")


class Numbers(NamedTuple):
    shape: tuple[int, ...]
    values: np.ndarray

    def __str__(self) -> str:
        shown = np.array2string(self.values, threshold=6, precision=4)
        return shown.strip("[]") if not self.shape else f"{shown} of shape {self.shape}"


Field = Numbers | str
Fingerprint = dict[str, Field]  # by a name such as sample['label']


def of(sample: Tree) -> Fingerprint:
    """Keep a few values of each field. Objects other than numbers and text may differ by address, and are left out."""
    return {tree.name_path(path, "sample"): field for path, field in _fields(sample)}


def _fields(sample: Tree) -> list[tuple[tree.Path, Field]]:
    fields = []
    for path, leaf in _leaves(sample, ()):
        if (field := _field(leaf)) is not None:
            fields.append((path, field))
        if len(fields) == MAX_FIELDS:
            break
    return fields


def _leaves(node: Tree, path: tree.Path) -> Iterator[tuple[tree.Path, object]]:
    is_numbers = isinstance(node, list) and len(node) > 8 and all(isinstance(item, (int, float)) for item in node)
    if is_numbers:  # such as tokens
        yield path, np.array(node)
        return
    if callable(getattr(type(node), "to_dict", None)):  # such as PyTorch Geometric's Data
        node = node.to_dict()
    children = dict(enumerate(node)) if isinstance(node, list) else tree.fields(node)
    if children is None or len(path) > tree.MAX_DEPTH:
        yield path, node
        return
    for key, child in children.items():
        yield from _leaves(child, (*path, key))


def _field(leaf: object) -> Field | None:
    if isinstance(leaf, torch.Tensor):
        return _of_tensor(leaf)
    if isinstance(leaf, os.PathLike):
        return os.path.basename(leaf)
    if isinstance(leaf, str):
        path = _PATH.fullmatch(leaf)
        return path[1] if path else leaf  # a file's folder may differ by machine
    if isinstance(leaf, bytes):
        return digest(leaf)
    if not (isinstance(leaf, Number) or hasattr(leaf, "__array_interface__")):
        return None
    array = np.asarray(leaf)
    if array.dtype.kind not in "biufc":
        return None
    return Numbers(array.shape, array.flat[:: _stride(array.size)])


def _of_tensor(tensor: torch.Tensor) -> Numbers | None:
    if tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        return None
    values = tensor if tensor.layout == torch.strided else tensor.detach().to_sparse_coo().coalesce().values()
    if values.numel() > MAX_VALUES:
        values = values.flatten()[:: _stride(values.numel())]
    if values.is_floating_point() and values.itemsize < 4:  # NumPy lacks some of these
        values = values.double()
    array = values.cpu().numpy(force=True).flatten()
    return Numbers(tuple(tensor.shape), array.astype(np.float64) if array.dtype.kind == "f" else array)


def _stride(size: int) -> int:
    """Give an odd step between values. An even one could keep to one column of an image."""
    return (size // MAX_VALUES) | 1


def differing(one: Fingerprint, other: Fingerprint) -> list[str]:
    """Name the fields that differ by more than rounding, as two machines' decoders may."""
    return [name for name in {**one, **other} if not _is_alike(one.get(name), other.get(name))]


def _is_alike(one: Field | None, other: Field | None) -> bool:
    if not (isinstance(one, Numbers) and isinstance(other, Numbers)):
        return type(one) is type(other) and one == other
    if one.shape != other.shape or one.values.shape != other.values.shape:
        return False
    if one.values.dtype.kind in "biu":
        return bool(np.array_equal(one.values, other.values))
    largest = np.abs(one.values[np.isfinite(one.values)]).max(initial=0)
    return bool(np.allclose(one.values, other.values, rtol=0, atol=1e-5 * largest, equal_nan=True))


def sampled_digest(samples: list[Tree]) -> str:
    """Give the `digest` of the samples' fingerprints, which is quick however large the samples are."""
    hashed = hashlib.blake2b(digest_size=8)
    for sample in samples:
        for _, field in _fields(sample):
            if isinstance(field, Numbers):
                hashed.update("".join(map(str, field.shape)).encode() + field.values.tobytes())
            elif isinstance(field, np.str_):  # `digest` takes it for an array
                hashed.update(np.asarray(field).tobytes())
            else:
                hashed.update(repr(field).encode())
    return hashed.hexdigest()


def digest(node: Tree) -> str:
    """Hash a tree's tensors, arrays, text and numbers. Other objects may differ by address alone."""
    hashed = hashlib.blake2b(digest_size=8)
    for _, leaf in tree.leaves(node):
        if isinstance(leaf, torch.Tensor):
            wide = torch.promote_types(leaf.dtype, torch.float64)  # NumPy lacks some of torch's dtypes
            leaf = leaf.detach().to_dense().to("cpu", wide).numpy()
        if hasattr(leaf, "__array_interface__") and not np.asarray(leaf).dtype.hasobject:
            hashed.update(np.asarray(leaf).tobytes())
        elif isinstance(leaf, (str, bytes, int, float)):
            hashed.update(repr(leaf).encode())
    return hashed.hexdigest()
