"""The first half of `gather`: each rank describes its tree, and all ranks check the descriptions alike."""

import functools
import pickle
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainkit import tree
from trainkit.comm.calls import Call
from trainkit.comm.combine import needs_gradient
from trainkit.comm.exchange import prefix, require_equal
from trainkit.comm.parcels import require_plain
from trainkit.errors import InputError, name_ranks

Path = tuple[Any, ...]


class Node(NamedTuple):
    """One place in one rank's tree."""

    kind: str  # "tensor", "array", "list", "object", or a structure's type name
    rows: int = 0  # of a structure: its number of fields
    dtype: str = ""
    shape: tuple[int, ...] = ()  # after the first dimension
    single: bool = False  # a 0-d value or an object: one entry for the rank
    slot: int | None = None  # its position among the raw tensors; None: it is pickled
    gradient: bool = False
    keys: tuple[Any, ...] | None = None  # of a structure
    pickled_type: bytes | None = None  # of a structure, for ranks that lack it


class Outline:
    """This rank's tree, cut into descriptions, raw tensors and values to pickle."""

    def __init__(self, root: Any, rows: int | None, filler: bool) -> None:
        self.nodes: dict[Path, Node] = {}
        self.tensors: list[Tensor] = []
        self.pickled: dict[Path, Any] = {}
        self.structures: dict[Path, Any] = {}
        self._rows, self._filler = rows, filler
        self._visit(root, (), ())

    def _visit(self, value: Any, path: Path, parents: tuple[int, ...]) -> None:
        if value is None:
            return
        children = tree.fields(value)
        if children is None:
            node = self.nodes[path] = self._leaf(value, path)
            if self._rows is not None and not self._filler and (node.single or node.rows != self._rows):
                has = "is a single value" if node.single else f"has {node.rows} rows"
                raise InputError(f"{name(path)} {has}, but index has {self._rows}. Give every leaf one row per index.")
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
        pickled_type = _pickled(type(value))  # type: ignore[arg-type]
        self.nodes[path] = Node(
            type(value).__qualname__, len(children), keys=tuple(children), pickled_type=pickled_type
        )
        self.structures[path] = value
        for key, child in children.items():
            self._visit(child, (*path, key), (*parents, id(value)))

    def _leaf(self, value: Any, path: Path) -> Node:
        if not isinstance(value, (Tensor, np.ndarray)):
            is_list = isinstance(value, list)
            self.pickled[path] = [] if self._filler else list(value) if is_list else [value]
            return Node("list" if is_list else "object", len(self.pickled[path]), single=not is_list)
        single = value.ndim == 0
        if isinstance(value, Tensor) and value.layout != torch.strided and not value.is_nested:
            sparse = value.to_sparse_coo().coalesce()
            self.pickled[path] = (sparse.indices(), sparse.values(), value.layout == torch.sparse_csr)
            kind = f"sparse tensor with {sparse.sparse_dim()} sparse dimensions"
            return Node(kind, 0 if self._filler else len(value), str(value.dtype), tuple(value.shape[1:]))
        value = value[None] if single else value
        value = value[:0] if self._filler else value
        kind, dtype = "tensor", str(value.dtype)
        if isinstance(value, np.ndarray):
            kind = "array"
            if value.dtype.kind not in "biufc" or not value.dtype.isnative or value.dtype.char in "gG":
                self.pickled[path] = value
                dtype = {"U": "str", "S": "bytes"}.get(value.dtype.kind, dtype)  # of any width
                return Node(kind, len(value), dtype, value.shape[1:], single)
            value = torch.from_numpy(
                value if value.flags.writeable and min(value.strides) > 0 and value.flags.c_contiguous else value.copy()
            )
        require_plain(value, name(path))
        self.tensors.append(value)
        return Node(
            kind, len(value), dtype, tuple(value.shape[1:]), single, len(self.tensors) - 1, needs_gradient(value)
        )


@functools.lru_cache(maxsize=256)
def _pickled(kind: type) -> bytes | None:
    try:
        return pickle.dumps(kind)
    except (pickle.PicklingError, AttributeError):  # a class defined inside a function
        return None


def name(path: Path) -> str:
    return tree.name_path(path, "tree")


def agree(
    call: Call, outlines: list[dict[Path, Node]], index_rows: list[int] | None, pad: bool
) -> dict[Path, dict[int, Node]]:
    """For each place in the joined tree, parents first, the ranks that fill it. Raises on all ranks if they clash."""
    if all(outline == outlines[0] for outline in outlines) and all(node.rows for node in outlines[0].values()):
        return {path: dict.fromkeys(range(len(outlines)), node) for path, node in outlines[0].items()}
    plan: dict[Path, dict[int, Node]] = {}

    def visit(path: Path, ranks: Any) -> None:
        present = {rank: outlines[rank][path] for rank in ranks if path in outlines[rank]}
        if not present:
            return
        # What is empty adds nothing, so it can't clash. Where all are empty, the most telling one stands.
        nodes = {rank: node for rank, node in present.items() if node.rows} or dict(
            [max(present.items(), key=lambda item: (bool(item[1].dtype), len(item[1].shape)))]
        )
        plan[path], first, where = nodes, next(iter(nodes.values())), name(path)
        kinds = {rank: "0-d " * (node.single and bool(node.dtype)) + node.kind for rank, node in nodes.items()}
        require_equal(call, f"{where} is of different kinds", kinds, "Give all ranks the same structure.")
        if first.keys is not None:
            if first.kind == "tuple":
                require_equal(
                    call,
                    f"{where} is a tuple of different lengths",
                    {r: n.rows for r, n in nodes.items()},
                    "Samples go in a list.",
                )
            if first.pickled_type is None and len(nodes) < len(outlines):
                raise InputError(
                    f"{prefix(call)}only {name_ranks(nodes)} gave {where}, and its class {first.kind} can't be pickled."
                )
            for key in dict.fromkeys(key for node in nodes.values() for key in node.keys or ()):
                visit((*path, key), nodes)
            return
        require_equal(
            call, f"{where} has different dtypes", {r: n.dtype for r, n in nodes.items()}, "Convert them to one dtype."
        )
        if len({len(node.shape) if pad else node.shape for node in nodes.values()}) > 1:
            shapes = {rank: (node.rows, *node.shape) for rank, node in nodes.items()}
            remedy = (
                "pad can't add dimensions." if pad else "Pass pad=0 to fill them out, or put the samples in a list."
            )
            require_equal(call, f"{where} has shapes that differ after the first dimension", shapes, remedy)
        if index_rows and (lacking := [rank for rank, rows in enumerate(index_rows) if rows and rank not in nodes]):
            raise InputError(f"{prefix(call)}{where} is missing on {name_ranks(lacking)}, where index isn't empty.")

    visit((), range(len(outlines)))
    return plan
