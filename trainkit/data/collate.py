"""From a list of samples to a batch: dense data, sparse voxels and graphs. None of it communicates."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit import tree
from trainkit.data.sampler import cut, require_count
from trainkit.errors import InputError, suggest

RULES = ("list", "pad", "cat")
_NUMBERS = (int, float, complex, np.number, np.bool_)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, (Tensor, *_NUMBERS)) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    array = np.asarray(value)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def _require_samples(samples: Sequence[Any]) -> None:
    if not len(samples):
        raise InputError(
            "there are no samples to collate. A rank's share is empty where a batch has fewer samples than there "
            "are ranks: use trainkit.Loader, which hands out a filler, or RankSampler(..., drop_last=True)."
        )


def _columns(samples: Sequence[Any], where: str) -> dict[Any, list[Any]]:
    """The samples' values, field by field."""
    if set(map(type, samples)) == {tuple} and len(set(map(len, samples))) == 1:
        return dict(enumerate(map(list, zip(*samples))))
    rows = [tree.fields(sample) or {} for sample in samples]
    for number, row in enumerate(rows):
        if row.keys() != rows[0].keys():
            raise InputError(f"{where} has the fields {list(rows[0])} in sample 0, but {list(row)} in sample {number}.")
    return {key: [row[key] for row in rows] for key in rows[0]}


def collate(samples: Sequence[Any], rules: Mapping[Any, str] | None = None) -> Any:
    """Stack tensors, arrays and numbers through dicts, tuples and dataclasses, and list all else.

    `rules` maps a field to "list" (leave the values as they are), "pad" (with zeros, to the largest) or "cat"
    (join on dim 0). A field is a key, a position in a tuple, or a dotted path such as "target.boxes".
    """
    _require_samples(samples)
    wanted = {str(field): rule for field, rule in (rules or {}).items()}
    for field, rule in wanted.items():
        if rule not in RULES:
            raise InputError(f"there is no collate rule {rule!r} (for {field}). {suggest(rule, RULES)}")
    seen: set[str] = set()

    def join(values: Sequence[Any], path: tuple[str, ...], rule: str | None) -> Any:
        field = ".".join(path)
        seen.update((field, *path[-1:]))
        rule = wanted.get(field) or wanted.get(path[-1] if path else "") or rule
        if rule == "list":
            return list(values)
        if len(path) > tree.MAX_DEPTH:
            raise InputError(f"a sample contains itself, or is nested more than {tree.MAX_DEPTH} levels deep.")
        where = f"field {field!r}" if path else "the batch"
        if tree.fields(values[0]) is None:
            return _join_leaves(values, rule, where, field)
        joined = {key: join(column, (*path, str(key)), rule) for key, column in _columns(values, where).items()}
        return tree.rebuild(type(values[0]), joined, values[0])

    batch = join(samples, (), None)
    for field in sorted(wanted.keys() - seen):
        raise InputError(
            f"the samples have no field {field!r}, which a rule names. {suggest(field, sorted(seen - {''}))}"
        )
    return batch


def _join_leaves(values: Sequence[Any], rule: str | None, where: str, field: str) -> Any:
    if rule is None and isinstance(values[0], Tensor):
        with contextlib.suppress(TypeError, RuntimeError):  # the slow way below finds out what is wrong
            return torch.stack(list(values))
    if rule is None and all(isinstance(value, _NUMBERS) for value in values):
        # Python's floats get torch's default dtype, like the model's weights; NumPy's keep their own.
        return _as_tensor(values) if isinstance(values[0], np.generic) else torch.tensor(values)
    if rule and all(isinstance(value, list) for value in values):
        if not all(isinstance(item, _NUMBERS) for value in values for _, item in tree.leaves(value)):
            return [item for value in values for item in value] if rule == "cat" else list(values)
        longest = torch.tensor(max(values, key=len) or [0])  # an empty list takes its dtype and row shape
        values = [torch.tensor(value) if value else longest[:0] for value in values]
    if not all(map(_is_numeric, values)):
        return list(values)
    tensors = [_as_tensor(value) for value in values]
    if rule == "cat":
        return _cat([torch.atleast_1d(tensor) for tensor in tensors], 0, where)
    shapes = [tensor.shape for tensor in tensors]
    if rule == "pad" and len(set(map(len, shapes))) == 1:
        largest = [max(sizes) for sizes in zip(*shapes)]
        margins = [[n for have, want in zip(shape[::-1], largest[::-1]) for n in (0, want - have)] for shape in shapes]
        return torch.stack([torch.nn.functional.pad(tensor, margin) for tensor, margin in zip(tensors, margins)])
    if len(set(shapes)) > 1:
        odd = next(number for number, shape in enumerate(shapes) if shape != shapes[0])
        raise InputError(
            f"{where} has shape {tuple(shapes[0])} in sample 0, but {tuple(shapes[odd])} in sample {odd}. "
            f'Give it a rule: collate(samples, rules={{{field!r}: "pad"}}), or "list" or "cat".'
        )
    return torch.stack(tensors)


def _cat(tensors: list[Tensor], dim: int, where: str) -> Tensor:
    """Empty tensors add nothing, whatever their shape or dtype."""
    filled = [tensor for tensor in tensors if tensor.numel()] or [max(tensors, key=Tensor.dim)]
    try:
        return torch.cat(filled if filled[0].numel() else [t for t in tensors if t.dim() == filled[0].dim()], dim)
    except (RuntimeError, IndexError):
        raise InputError(
            f"{where} can't be joined: the samples' shapes are {[tuple(t.shape) for t in tensors[:8]]}."
        ) from None


def sparse_collate(samples: Sequence[Any]) -> Any:
    """Batch `(coords, feats[, labels])` tuples, or dicts with those keys, as MinkowskiEngine and spconv take them.

    Coordinates are floored to int32, `[points, 1 + D]`, with the sample's number in this batch in column 0.
    Labels are per point, or one number a sample. Other fields are stacked where their shapes agree, else listed.
    """
    _require_samples(samples)
    samples = [tuple(sample) if isinstance(sample, list) else sample for sample in samples]
    columns = _columns(samples, "the batch")
    keys: list[Any] = (
        ["coords", "feats", "labels"] if isinstance(samples[0], Mapping) else [*columns, None, None, None][:3]
    )
    if not set(keys[:2]) <= columns.keys():
        raise InputError("a sparse sample is a tuple (coords, feats[, labels]), or a dict with those keys.")
    if all(label is None for label in columns.get(keys[2], ())):
        keys[2] = None
    coords, feats, labels = ([_as_tensor(value) for value in columns.get(key, ())] for key in keys)
    for number, points in enumerate(coords):
        for name, values in (("feats", feats), ("labels", labels)):
            if values and values[number].dim() and len(values[number]) != len(points):
                raise InputError(
                    f"sample {number} of the batch has {len(points)} coords, but {len(values[number])} {name}."
                )
        if points.numel() and (points.dim() != 2 or not points.double().abs().max() < 2**31):
            raise InputError(
                f"sample {number} of the batch needs coords of shape [points, D], finite and within int32."
            )
    joined = _cat(coords, 0, "coords")
    joined = (joined.floor() if joined.is_floating_point() else joined).int()
    numbers = torch.arange(len(coords), dtype=torch.int32).repeat_interleave(torch.tensor([len(c) for c in coords]))
    batch = {keys[0]: torch.column_stack([numbers.to(joined.device), joined]), keys[1]: _cat(feats, 0, "feats")}
    if labels:
        batch[keys[2]] = _cat([torch.atleast_1d(label) for label in labels], 0, "labels")
    return tree.rebuild(
        type(samples[0]), {k: batch[k] if k in batch else _other(v) for k, v in columns.items()}, samples[0]
    )


def _other(values: list[Any]) -> Any:
    try:
        return collate(values)
    except InputError:
        return values


def graph_collate(
    samples: Sequence[Mapping[str, Any]], *, nodes: str = "x", offset: Sequence[str] = ("edge_index",)
) -> dict[str, Any]:
    """Batch dicts as PyTorch Geometric does, adding `batch` (each node's graph) and `ptr` (each graph's first node).

    `nodes` names the field with a row per node. The fields in `offset` hold node numbers: they are shifted, and
    joined on their last dimension. Other tensors are joined on dim 0, numbers are stacked, and the rest is listed.
    """
    _require_samples(samples)
    columns = _columns(samples, "the batch")
    offset = (offset,) if isinstance(offset, str) else offset
    for field in (nodes, *offset):
        if field not in columns:
            raise InputError(f"the graphs have no field {field!r}. {suggest(field, columns)}")
    if clash := {"batch", "ptr"} & columns.keys():
        raise InputError(f"graph_collate writes the field {clash.pop()!r}, so a sample can't have one of that name.")
    counts = np.array([value.shape[0] if hasattr(value, "shape") else len(value) for value in columns[nodes]])
    ptr = np.concatenate([[0], counts.cumsum()])
    batch: dict[str, Any] = {}
    for field, values in columns.items():
        if field in offset:
            batch[field] = _shift([_as_tensor(value) for value in values], counts, ptr, field)
        elif isinstance(values[0], (Tensor, np.ndarray)) and values[0].ndim and _is_numeric(values[0]):
            batch[field] = _cat([_as_tensor(value) for value in values], 0, f"field {field!r}")
        else:
            batch[field] = _other(values)
    return batch | {"batch": torch.from_numpy(np.arange(len(counts)).repeat(counts)), "ptr": torch.from_numpy(ptr)}


def _shift(tensors: list[Tensor], counts: np.ndarray, ptr: np.ndarray, field: str) -> Tensor:
    tensors = [tensor if tensor.dim() else tensor[None] for tensor in tensors]
    if field == "edge_index":  # no edges, however that was written
        tensors = [tensor if tensor.numel() else tensor.new_zeros((2, 0), dtype=torch.int64) for tensor in tensors]
    joined = _cat(tensors, -1, f"field {field!r}")
    if joined.numel() and joined.is_floating_point():
        raise InputError(f"field {field!r} must hold node numbers, not {joined.dtype}.")
    graph = np.arange(len(counts)).repeat([tensor.shape[-1] if tensor.numel() else 0 for tensor in tensors])
    numbers = joined.long().cpu().numpy()
    if (outside := (numbers < 0) | (numbers >= counts[graph])).any():  # it would link to the next graph
        where = tuple(np.argwhere(outside)[0])
        sample = graph[where[-1]]
        raise InputError(
            f"sample {sample} of the batch has {counts[sample]} nodes, but its {field} names node {numbers[where]}."
        )
    return torch.from_numpy(numbers + ptr[graph]).to(joined.device)


def minibatch_collate(
    samples: Sequence[Any], parts: int, collate: Callable[[list[Any]], Any] = sparse_collate
) -> list[Any]:
    """At most `parts` minibatches of whole samples, none empty, each numbered from 0.

    It is local, so ranks may get different numbers of them; `train.accumulate` gives all ranks the same.
    """
    require_count(parts, "parts", 1)
    return [collate(part) for part in cut(list(samples), parts)]
