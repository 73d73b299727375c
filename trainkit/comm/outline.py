"""The first half of `gather`: each rank outlines its tree, and all ranks make the same plan from the outlines."""

import functools
import pickle
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, unpack_sequence

from trainkit import tree
from trainkit.comm.calls import Call
from trainkit.comm.exchange import require_equal
from trainkit.comm.wire import require_plain
from trainkit.errors import InputError, name_ranks
from trainkit.tree import Path, Tree

PAD_OR_LIST = "Pass pad=0 to fill them out, or put the samples in a list."


class Place(NamedTuple):
    """One place in one rank's tree: a structure, or a leaf with rows."""

    kind: str  # "tensor", "array", "list", "object", "PackedSequence", "sparse tensor ...", or a structure's type name
    rows: int = 0  # of a structure: its number of fields
    dtype: str = ""  # only of what has numbers
    row_shape: tuple[int, ...] = ()
    is_single: bool = False  # a 0-d value or an object: one entry for the rank
    position: int | None = None  # among the rank's raw tensors; None: it is pickled
    keys: tuple[Hashable, ...] | None = None  # of a structure
    pickled_type: bytes | None = None  # of a structure, for ranks that lack it


class SparseRows(NamedTuple):
    indices: Tensor
    values: Tensor
    was_csr: bool


Places = dict[int, Place]  # the same place on each rank that fills it
Plan = dict[Path, Places]  # parents come before their children


def name(path: Path) -> str:
    return tree.name_path(path, "tree")


def all_keys(places: Places) -> list[Hashable]:
    """The fields that a structure has on any rank."""
    return list(dict.fromkeys(key for place in places.values() for key in place.keys or ()))


class Outline:
    """This rank's tree, cut into places, raw tensors and values to pickle. `rows` is what each leaf must have."""

    def __init__(self, root: Tree, rows: int | None, is_filler: bool) -> None:
        self.places: dict[Path, Place] = {}
        self.tensors: list[Tensor] = []
        self.pickled: dict[Path, Tree] = {}
        self.structures: dict[Path, Tree] = {}
        self._rows = rows
        self._is_filler = is_filler
        self._visit(root, (), ())

    def _visit(self, value: Tree, path: Path, parents: tuple[int, ...]) -> None:
        if value is None:
            return
        children = None if isinstance(value, PackedSequence) else tree.fields(value)
        if children is None:
            self.places[path] = self._leaf(value, path)
            self._check_rows(path)
            return
        if id(value) in parents:
            raise InputError(f"{name(path)} contains itself.")
        if len(path) >= tree.MAX_DEPTH:
            raise InputError(f"{name(path[:3])}... is nested more than {tree.MAX_DEPTH} levels deep.")
        if type(value) is tuple and value and all(isinstance(item, str) for item in value):
            raise InputError(
                f"{name(path)} is a tuple of strings, which could be fields or samples. Samples go in a list: "
                "pass list(...), or use trainkit.collate in place of torch's default_collate."
            )
        kind: type = type(value)
        self.places[path] = Place(kind.__qualname__, len(children), keys=tuple(children), pickled_type=_pickled(kind))
        self.structures[path] = value
        for key, child in children.items():
            self._visit(child, (*path, key), (*parents, id(value)))

    def _check_rows(self, path: Path) -> None:
        place = self.places[path]
        if self._rows is None or self._is_filler or (place.rows == self._rows and not place.is_single):
            return
        has = "is a single value" if place.is_single else f"has {place.rows} rows"
        raise InputError(f"{name(path)} {has}, but index has {self._rows}. Give every leaf one row per index.")

    def _leaf(self, value: Tree, path: Path) -> Place:
        if isinstance(value, Tensor) and value.layout != torch.strided and not value.is_nested:
            return self._sparse(value, path)
        if isinstance(value, (Tensor, np.ndarray)):
            return self._numbers(value, path)
        if isinstance(value, PackedSequence):  # its rows are in the order of time, so it travels as its sequences
            kind, items = "PackedSequence", list(unpack_sequence(value))
        elif isinstance(value, list):
            kind, items = "list", list(value)
        else:
            kind, items = "object", [value]
        if self._is_filler:
            items = []
        self.pickled[path] = items
        return Place(kind, len(items), is_single=kind == "object")

    def _sparse(self, value: Tensor, path: Path) -> Place:
        sparse = value.to_sparse_coo().coalesce()
        self.pickled[path] = SparseRows(sparse.indices(), sparse.values(), value.layout == torch.sparse_csr)
        kind = f"sparse tensor with {sparse.sparse_dim()} sparse dimensions"
        return Place(kind, 0 if self._is_filler else len(value), str(value.dtype), tuple(value.shape[1:]))

    def _numbers(self, value: Tensor | np.ndarray, path: Path) -> Place:
        is_single = value.ndim == 0
        if is_single:
            value = value[None]
        if self._is_filler:
            value = value[:0]
        if isinstance(value, Tensor):
            require_plain(value, name(path))
            kind, tensor = "tensor", value
        elif _torch_can_hold(value.dtype):
            kind, tensor = "array", torch.from_numpy(value if _torch_can_view(value) else value.copy())
        else:
            self.pickled[path] = value
            dtype = {"U": "str", "S": "bytes"}.get(value.dtype.kind, str(value.dtype))  # text of any width joins
            return Place("array", len(value), dtype, value.shape[1:], is_single)
        self.tensors.append(tensor)
        return Place(kind, len(value), str(value.dtype), tuple(value.shape[1:]), is_single, len(self.tensors) - 1)


def _torch_can_hold(dtype: np.dtype) -> bool:
    is_long_double = dtype.char in "gG"
    return dtype.kind in "biufc" and dtype.isnative and not is_long_double


def _torch_can_view(array: np.ndarray) -> bool:
    return array.flags.writeable and array.flags.c_contiguous and min(array.strides) > 0


@functools.lru_cache(maxsize=256)
def _pickled(kind: type) -> bytes | None:
    try:
        return pickle.dumps(kind)
    except (pickle.PicklingError, AttributeError):  # a class defined inside a function
        return None


class Planner:
    """Finds the ranks that fill each place of the joined tree. It raises on all ranks if their outlines clash."""

    def __init__(self, call: Call, outlines: list[dict[Path, Place]], indexed: list[int], can_pad: bool) -> None:
        self.call = call
        self.outlines = outlines
        self.indexed = indexed  # the ranks whose `index` has rows, which must then fill every leaf
        self.can_pad = can_pad
        self._plan: Plan = {}

    def plan(self) -> Plan:
        ranks, first = range(len(self.outlines)), self.outlines[0]
        if all(outline == first for outline in self.outlines) and all(place.rows for place in first.values()):
            return {path: dict.fromkeys(ranks, place) for path, place in first.items()}  # the usual case, quickly
        self._visit((), ranks)
        return self._plan

    def _visit(self, path: Path, ranks: Iterable[int]) -> None:
        present = {rank: self.outlines[rank][path] for rank in ranks if path in self.outlines[rank]}
        if not present:
            return
        # What is empty adds nothing, so it can't clash. Where all are empty, the most telling one stands.
        places = {rank: place for rank, place in present.items() if place.rows}
        if not places:
            rank = max(present, key=lambda rank: (bool(present[rank].dtype), len(present[rank].row_shape)))
            places = {rank: present[rank]}
        self._plan[path] = places

        kinds = {rank: _kind(place) for rank, place in places.items()}
        require_equal(self.call, f"{name(path)} is of different kinds", kinds, "Give all ranks the same structure.")
        if places[min(places)].keys is None:
            self._check_leaves(name(path), places)
            return
        self._check_structures(name(path), places)
        for key in all_keys(places):
            self._visit((*path, key), places)

    def _check_structures(self, where: str, places: Places) -> None:
        first = places[min(places)]
        if first.kind == "tuple":
            lengths = {rank: place.rows for rank, place in places.items()}
            require_equal(self.call, f"{where} is a tuple of different lengths", lengths, "Samples go in a list.")
        if first.pickled_type is None and len(places) < len(self.outlines):
            raise InputError(
                f"{self.call.label}: only {name_ranks(places)} gave {where}, "
                f"and its class {first.kind} can't be pickled."
            )

    def _check_leaves(self, where: str, places: Places) -> None:
        dtypes = {rank: place.dtype for rank, place in places.items()}
        if not _are_whole_beside_fractions(set(dtypes.values())) or any(p.position is None for p in places.values()):
            require_equal(self.call, f"{where} has different dtypes", dtypes, "Convert them to one dtype.")

        row_shapes = {place.row_shape for place in places.values()}
        shapes = {rank: (place.rows, *place.row_shape) for rank, place in places.items()}
        problem = f"{where} has shapes that differ after the first dimension"
        if self.can_pad and len(set(map(len, row_shapes))) > 1:
            require_equal(self.call, problem, shapes, "pad can't add dimensions.")
        if not self.can_pad and len(row_shapes) > 1:
            require_equal(self.call, problem, shapes, PAD_OR_LIST)

        lacking = [rank for rank in self.indexed if rank not in places]
        if lacking:
            raise InputError(
                f"{self.call.label}: {where} is missing on {name_ranks(lacking)}, where index isn't empty."
            )


def _kind(place: Place) -> str:
    return f"0-d {place.kind}" if place.is_single and place.dtype else place.kind


def _are_whole_beside_fractions(dtypes: set[str]) -> bool:
    """As where a collate has found 1 and 2 on one rank, and 2.5 on another. One process would have made all floats."""
    others = {dtype.removeprefix("torch.") for dtype in dtypes} - {"int64"}
    return len(dtypes) == 2 and others in ({"float32"}, {"float64"})
