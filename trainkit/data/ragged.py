"""Collates for samples that have different numbers of rows: sparse voxels and graphs.

The rows of all samples are joined end to end, with a column or vector that says which sample each came from, in the
layouts of MinkowskiEngine and PyTorch Geometric.
"""

import itertools
import operator
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit import tree
from trainkit.comm.transport import empty
from trainkit.data.collate import (
    Collate,
    SampleError,
    as_tensor,
    collate,
    columns_of,
    concatenate,
    is_numeric,
    require_samples,
)
from trainkit.data.sampler import cut, require_count
from trainkit.errors import InputError, suggest
from trainkit.tree import Tree

_RUN = 2**15  # points of small clouds that are converted together. They stay in the CPU's cache meanwhile


def sparse_collate(samples: Sequence[Tree]) -> Tree:
    """Batch `(coords, feats[, labels])` tuples, or dicts with those keys, as MinkowskiEngine and spconv take them.

    Coordinates are floored to int32, `[points, 1 + D]`, with the sample's number in this batch in column 0.
    Labels are per point, or one number a sample. Other fields are stacked where their shapes agree, else listed.
    """
    require_samples(samples)
    samples = [tuple(sample) if isinstance(sample, list) else sample for sample in samples]
    columns = columns_of(samples)
    keys: list[Any] = ["coords", "feats", "labels"] if isinstance(samples[0], Mapping) else list(columns)
    coords_key, feats_key, labels_key = [*keys, None, None, None][:3]
    if coords_key not in columns or feats_key not in columns:
        raise InputError("a sparse sample is a tuple (coords, feats[, labels]), or a dict with those keys.")

    coords = [as_tensor(value) for value in columns[coords_key]]
    feats = [as_tensor(value) for value in columns[feats_key]]
    lengths = [points.shape[0] if points.dim() else 0 for points in coords]
    joined = {coords_key: _numbered(coords, lengths), feats_key: _joined_rows(feats, lengths, "feats")}
    if any(label is not None for label in columns.get(labels_key, ())):
        labels = [as_tensor(value) for value in columns[labels_key]]
        joined[labels_key] = _joined_rows(labels, lengths, "labels", takes_numbers=True)

    batch = {key: joined[key] if key in joined else _stacked_or_listed(values) for key, values in columns.items()}
    return tree.rebuild(type(samples[0]), batch, samples[0])


def _joined_rows(column: list[Tensor], lengths: list[int], name: str, takes_numbers: bool = False) -> Tensor:
    """Join a row for each point, or with `takes_numbers` also one number for each sample."""
    for place, (values, length) in enumerate(zip(column, lengths)):
        if not values.dim():
            column[place] = values[None] if takes_numbers else values
        elif values.shape[0] != length:
            raise SampleError(f"sample {place} of the batch has {length} coords, but {len(values)} {name}.", place)
    return concatenate(column, 0, name)


def _numbered(coords: list[Tensor], lengths: list[int]) -> Tensor:
    """Join the coordinates as int32, behind their samples' numbers."""
    shapes = [points.shape for points in coords]
    widths = {shape[1:] for shape in shapes if not shape or shape[0]}
    widths = widths or {shape[1:] for shape in shapes if len(shape) > 1} or {torch.Size([1])}  # all are empty
    if len(widths) > 1 or len(width := widths.pop()) != 1:
        _refuse_the_first_unfit(coords)
        raise InputError(f"coords can't be joined: the samples' shapes are {list(map(tuple, shapes[:8]))}.")
    starts = [0, *itertools.accumulate(lengths)]
    numbered = empty((starts[-1], 1 + width[0]), torch.int32, coords[lengths.index(max(lengths))].device)
    with_points = itertools.compress(range(len(coords)), lengths)
    for _, run in itertools.groupby(with_points, lambda place: starts[place + 1] // _RUN):
        first, end = (places := list(run))[0], places[-1] + 1
        points = concatenate(coords[first:end], 0, "coords").detach()
        if not _fits_int32(points):
            _refuse_the_first_unfit(coords)
        numbers = torch.from_numpy(np.arange(first, end, dtype=np.int32).repeat(lengths[first:end]))
        columns = [numbers, *(points.floor_() if points.is_floating_point() else points).unbind(-1)]
        for target, column in zip(numbered[starts[first] : starts[end]].unbind(1), columns):
            target.copy_(column)  # twice as fast as a copy of such short rows
    return numbered


def _fits_int32(points: Tensor) -> bool:
    if not points.numel():
        return True
    least, most = (points if points.dtype.is_signed else points.double()).aminmax()
    return least.item() > -(2**31) and most.item() < 2**31


def _refuse_the_first_unfit(coords: list[Tensor]) -> None:
    for place, points in enumerate(coords):
        if points.numel() and (points.dim() != 2 or not _fits_int32(points)):
            problem = f"sample {place} of the batch needs coords of shape [points, D], finite and within int32."
            raise SampleError(problem, place)


def _stacked_or_listed(values: list[Tree]) -> Tree:
    try:
        return collate([(value,) for value in values])[0]  # as a field, in which a list stays one
    except InputError:
        return values


def graph_collate(
    samples: Sequence[Mapping[str, Tree]], *, nodes: str = "x", offset: Sequence[str] | None = None
) -> dict[str, Tree]:
    """Batch dicts as PyTorch Geometric does, adding `batch` (each node's graph) and `ptr` (each graph's first node).

    `nodes` names the field with a row per node, or their number. The fields in `offset` hold node numbers: they are
    shifted, and joined on their last dimension. By default they are those that PyTorch Geometric shifts. Other tensors
    are joined on dim 0, numbers are stacked, and the rest is listed.
    """
    require_samples(samples)
    geometric = sys.modules.get("torch_geometric.data")
    if geometric and isinstance(samples[0], geometric.Data):  # its class says how each field is joined
        return geometric.Batch.from_data_list(list(samples)).to_dict()
    columns = columns_of(samples)
    numbered = []  # fields such as `x_batch`, whose numbers go on from graph to graph
    if offset is None:
        numbered = [field for field, values in columns.items() if "batch" in str(field) and _are_whole(values)]
        offset = [field for field in _node_numbers(columns) if field not in numbered]
    elif isinstance(offset, str):
        offset = (offset,)
    for field in (nodes, *offset):
        if field not in columns:
            raise InputError(f"the graphs have no field {field!r}. {suggest(field, columns)}")
    for field in ("batch", "ptr"):
        if field in columns:
            raise InputError(f"graph_collate writes the field {field!r}, so a sample can't have one of that name.")

    counts = np.array([_node_count(value, nodes) for value in columns[nodes]])
    ptr = np.concatenate([[0], counts.cumsum()])
    batch: dict[str, Tree] = {}
    for field, values in columns.items():
        if field in offset:
            batch[field] = _shifted([as_tensor(value) for value in values], counts, ptr, field)
        elif field in numbered and isinstance(values[0], Tensor):
            starts = np.cumsum([0, *(int(value.max()) + 1 if value.numel() else 0 for value in values)])
            batch[field] = torch.cat([torch.atleast_1d(value) + start for value, start in zip(values, starts)])
        elif field == "num_nodes" == nodes:
            batch[field] = int(ptr[-1])
        elif "adj" in str(field) and isinstance(values[0], Tensor) and values[0].layout != torch.strided:
            batch[field] = _block_diagonal(values)
        elif isinstance(values[0], (Tensor, np.ndarray)) and values[0].ndim and is_numeric(values[0]):
            batch[field] = concatenate([as_tensor(value) for value in values], 0, f"field {field!r}")
        else:
            batch[field] = _stacked_or_listed(values)
    batch["batch"] = torch.from_numpy(np.arange(len(counts)).repeat(counts))
    batch["ptr"] = torch.from_numpy(ptr)
    return batch


def _node_numbers(columns: dict[Any, list[Tree]]) -> list[str]:
    """Name the fields that PyTorch Geometric shifts. It insists on edges, which another name would leave unshifted."""
    named = [field for field in columns if field != "edge_index" and ("index" in str(field) or field == "face")]
    has_other_edges = "edge_index" not in columns and any("adj" in str(field) or field == "face" for field in columns)
    return [*([] if has_other_edges else ["edge_index"]), *(field for field in named if _are_whole(columns[field]))]


def _are_whole(values: list[Tree]) -> bool:
    tensors = [as_tensor(value) for value in values if is_numeric(value)]
    filled = [tensor for tensor in tensors if tensor.numel()] or tensors
    is_whole = (not (each.is_floating_point() or each.dtype == torch.bool or each.is_sparse) for each in filled)
    return len(tensors) == len(values) and all(is_whole)


def _node_count(value: Any, field: str) -> int:
    if getattr(value, "ndim", 0):
        return value.shape[0]
    try:
        return len(value) if isinstance(value, Sequence) else operator.index(value)
    except TypeError:
        raise InputError(f"field {field!r} must have a row per node, or be their number; not {value!r}.") from None


def _block_diagonal(matrices: list[Tensor]) -> Tensor:
    """Join sparse adjacency matrices as one, in their layout."""
    blocks = [matrix.to_sparse_coo().coalesce() for matrix in matrices]
    corners = torch.tensor([(0, 0), *(block.shape[:2] for block in blocks)]).cumsum(0)
    indices = [block.indices() + corner[:, None].to(block.device) for block, corner in zip(blocks, corners)]
    values = torch.cat([block.values() for block in blocks])
    shape = (*corners[-1].tolist(), *values.shape[1:])
    joined = torch.sparse_coo_tensor(torch.cat(indices, 1), values, shape, check_invariants=False).coalesce()
    return joined.to_sparse(layout=matrices[0].layout)


def _shifted(tensors: list[Tensor], counts: np.ndarray, ptr: np.ndarray, field: str) -> Tensor:
    tensors = [tensor if tensor.dim() else tensor[None] for tensor in tensors]
    if field == "edge_index":  # no edges, however that was written
        tensors = [tensor if tensor.numel() else tensor.new_zeros((2, 0), dtype=torch.int64) for tensor in tensors]
    joined = concatenate(tensors, -1, f"field {field!r}")
    if joined.numel() and joined.is_floating_point():
        raise InputError(f"field {field!r} must hold node numbers, not {joined.dtype}.")

    lengths = [tensor.shape[-1] if tensor.numel() else 0 for tensor in tensors]
    graph = np.arange(len(counts)).repeat(lengths)
    numbers = joined.long().cpu().numpy()
    outside = (numbers < 0) | (numbers >= counts[graph])
    if outside.any():  # it would link to the next graph
        where = tuple(np.argwhere(outside)[0])
        place = int(graph[where[-1]])
        problem = f"sample {place} of the batch has {counts[place]} nodes, but its {field} names node {numbers[where]}."
        remedy = " If that field holds no node numbers, name those that do in graph_collate's `offset`."
        raise SampleError(problem if field == "edge_index" else problem + remedy, place)
    return torch.from_numpy(numbers + ptr[graph]).to(joined.device)


def minibatch_collate(samples: Sequence[Tree], parts: int, collate: Collate = sparse_collate) -> list[Tree]:
    """Collate at most `parts` microbatches of whole samples, none empty, each numbered from 0.

    It is local, so ranks may get different numbers of them; `train.accumulate` gives all ranks the same.
    """
    require_count(parts, "parts", least=1)
    return [collate(part) for part in cut(list(samples), parts)]
