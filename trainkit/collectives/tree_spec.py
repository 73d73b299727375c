"""The first half of `gather`: works out how the ranks' trees fit together.

Trees may differ between ranks, since one may lack a key or have no rows. So each rank describes its own tree in a
`TreeSpec`, which travels with the handshake. From all the specs, every rank then makes the same plan of who fills which
node of the result, or raises the same error.
"""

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
from trainkit.comm.group import Group
from trainkit.comm.handshake import require_equal
from trainkit.comm.transport import require_plain
from trainkit.errors import InputError
from trainkit.tree import Path, Tree

PAD_OR_LIST = "Pass pad=0 to fill them out, or put the samples in a list."


class NodeSpec(NamedTuple):
    """One node in one rank's tree: a structure, or a leaf with rows."""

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


NodeSpecs = dict[int, NodeSpec]  # the same node on each rank that fills it
Plan = dict[Path, NodeSpecs]  # parents come before their children


def name(path: Path) -> str:
    return tree.name_path(path, "tree")


def all_keys(nodes: NodeSpecs) -> list[Hashable]:
    """List the fields that a structure has on any rank."""
    return list(dict.fromkeys(key for node in nodes.values() for key in node.keys or ()))


class TreeSpec:
    """This rank's tree, cut into nodes, raw tensors and values to pickle. `rows` is what each leaf must have."""

    def __init__(self, root: Tree, rows: int | None, is_filler: bool) -> None:
        self.nodes: dict[Path, NodeSpec] = {}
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
            self.nodes[path] = self._leaf(value, path)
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
        self.nodes[path] = NodeSpec(kind.__qualname__, len(children), keys=tuple(children), pickled_type=_pickled(kind))
        self.structures[path] = value
        for key, child in children.items():
            self._visit(child, (*path, key), (*parents, id(value)))

    def _check_rows(self, path: Path) -> None:
        node = self.nodes[path]
        if self._rows is None or self._is_filler or (node.rows == self._rows and not node.is_single):
            return
        has = "is a single value" if node.is_single else f"has {node.rows} rows"
        raise InputError(f"{name(path)} {has}, but index has {self._rows}. Give every leaf one row per index.")

    def _leaf(self, value: Tree, path: Path) -> NodeSpec:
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
        return NodeSpec(kind, len(items), is_single=kind == "object")

    def _sparse(self, value: Tensor, path: Path) -> NodeSpec:
        sparse = value.to_sparse_coo().coalesce()
        self.pickled[path] = SparseRows(sparse.indices(), sparse.values(), value.layout == torch.sparse_csr)
        kind = f"sparse tensor with {sparse.sparse_dim()} sparse dimensions"
        return NodeSpec(kind, 0 if self._is_filler else len(value), str(value.dtype), tuple(value.shape[1:]))

    def _numbers(self, value: Tensor | np.ndarray, path: Path) -> NodeSpec:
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
            return NodeSpec("array", len(value), dtype, value.shape[1:], is_single)
        self.tensors.append(tensor)
        return NodeSpec(kind, len(value), str(value.dtype), tuple(value.shape[1:]), is_single, len(self.tensors) - 1)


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
    """Finds the ranks that fill each node of the joined tree. It raises on all ranks if their tree specs clash."""

    def __init__(
        self, group: Group, call: Call, tree_specs: list[dict[Path, NodeSpec]], indexed: list[int], can_pad: bool
    ) -> None:
        self.group = group
        self.call = call
        self.tree_specs = tree_specs
        self.indexed = indexed  # the ranks whose `index` has rows, which must then fill every leaf
        self.can_pad = can_pad
        self._plan: Plan = {}

    def plan(self) -> Plan:
        ranks, first = range(len(self.tree_specs)), self.tree_specs[0]
        if all(tree_spec == first for tree_spec in self.tree_specs) and all(node.rows for node in first.values()):
            return {path: dict.fromkeys(ranks, node) for path, node in first.items()}  # the usual case, quickly
        self._visit((), ranks)
        return self._plan

    def _visit(self, path: Path, ranks: Iterable[int]) -> None:
        present = {rank: self.tree_specs[rank][path] for rank in ranks if path in self.tree_specs[rank]}
        if not present:
            return
        # What is empty adds nothing, so it can't clash. Where all are empty, the most telling one stands.
        nodes = {rank: node for rank, node in present.items() if node.rows}
        if not nodes:
            rank = max(present, key=lambda rank: (bool(present[rank].dtype), len(present[rank].row_shape)))
            nodes = {rank: present[rank]}
        self._plan[path] = nodes

        kinds = {rank: _kind(node) for rank, node in nodes.items()}
        require_equal(
            self.group, self.call, f"{name(path)} is of different kinds", kinds, "Give all ranks the same structure."
        )
        if nodes[min(nodes)].keys is None:
            self._check_leaves(name(path), nodes)
            return
        self._check_structures(name(path), nodes)
        for key in all_keys(nodes):
            self._visit((*path, key), nodes)

    def _check_structures(self, where: str, nodes: NodeSpecs) -> None:
        first = nodes[min(nodes)]
        if first.kind == "tuple":
            lengths = {rank: node.rows for rank, node in nodes.items()}
            require_equal(
                self.group, self.call, f"{where} is a tuple of different lengths", lengths, "Samples go in a list."
            )
        if first.pickled_type is None and len(nodes) < len(self.tree_specs):
            raise InputError(
                f"{self.call.label}: only {self.group.name_ranks(nodes)} gave {where}, "
                f"and its class {first.kind} can't be pickled."
            )

    def _check_leaves(self, where: str, nodes: NodeSpecs) -> None:
        dtypes = {rank: node.dtype for rank, node in nodes.items()}
        if not _are_whole_beside_fractions(set(dtypes.values())) or any(p.position is None for p in nodes.values()):
            require_equal(self.group, self.call, f"{where} has different dtypes", dtypes, "Convert them to one dtype.")

        row_shapes = {node.row_shape for node in nodes.values()}
        shapes = {rank: (node.rows, *node.row_shape) for rank, node in nodes.items()}
        problem = f"{where} has shapes that differ after the first dimension"
        if self.can_pad and len(set(map(len, row_shapes))) > 1:
            require_equal(self.group, self.call, problem, shapes, "pad can't add dimensions.")
        if not self.can_pad and len(row_shapes) > 1:
            require_equal(self.group, self.call, problem, shapes, PAD_OR_LIST)

        lacking = [rank for rank in self.indexed if rank not in nodes]
        if lacking:
            raise InputError(
                f"{self.call.label}: {where} is missing on {self.group.name_ranks(lacking)}, where index isn't empty."
            )


def _kind(node: NodeSpec) -> str:
    return f"0-d {node.kind}" if node.is_single and node.dtype else node.kind


def _are_whole_beside_fractions(dtypes: set[str]) -> bool:
    """Tell whether int64 meets one float dtype, as where ranks collated 1 and 2.5. One process would have floats."""
    others = {dtype.removeprefix("torch.") for dtype in dtypes} - {"int64"}
    return len(dtypes) == 2 and others in ({"float32"}, {"float64"})
