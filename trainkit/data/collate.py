"""`collate` joins a list of samples into one batch.

Unlike torch's `default_collate` it keeps strings and objects in lists, which `gather` can join, and takes rules for
fields of unequal shapes. It doesn't communicate. ragged.py has the collates for sparse voxels and graphs.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit import tree
from trainkit.errors import InputError, suggest
from trainkit.tree import Tree

Collate = Callable[[list[Tree]], Tree]
RULES = ("list", "pad", "cat")
_NUMBERS = (int, float, complex, np.number, np.bool_)


class SampleError(InputError):
    """Some samples don't fit. A collate knows only their `places` in its batch; a loader can say which they are."""

    def __init__(self, message: str, *places: int) -> None:
        super().__init__(message)
        self.places = places


def is_numeric(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc"
    return isinstance(value, (Tensor, *_NUMBERS))


def as_tensor(value: object) -> Tensor:
    if isinstance(value, Tensor):
        return value
    array = np.asarray(value)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def require_samples(samples: Sequence[Tree]) -> None:
    if not len(samples):
        raise InputError(
            "there are no samples to collate. A rank's local batch is empty where a batch has fewer samples than "
            "there are ranks: use trainkit.Loader, which hands out a filler, or RankSampler(..., drop_last=True)."
        )


def columns_of(samples: Sequence[Tree], where: str) -> dict[Any, list[Tree]]:
    """The samples' values, field by field."""
    if set(map(type, samples)) == {tuple} and len(set(map(len, samples))) == 1:  # the usual case, quickly
        return {position: list(column) for position, column in enumerate(zip(*samples))}
    rows = [tree.fields(sample) or {} for sample in samples]
    for place, row in enumerate(rows):
        if row.keys() != rows[0].keys():
            problem = f"{where} has the fields {list(rows[0])} in sample 0, but {list(row)} in sample {place}."
            raise SampleError(problem, 0, place)
    return {key: [row[key] for row in rows] for key in rows[0]}


def collate(samples: Sequence[Tree], rules: Mapping[Any, str] | None = None) -> Tree:
    """Stack tensors, arrays and numbers through dicts, tuples and dataclasses, and list all else.

    A sample that is a list of tensors, of two floats, or of values of several types, stands for a tuple, as in torch.
    `rules` maps a field to "list" (leave the values as they are), "pad" (with zeros, to the largest) or "cat"
    (join on dim 0). A field is a key, a position in a tuple, or a dotted path such as "target.boxes".
    """
    require_samples(samples)
    wanted = {str(field): rule for field, rule in (rules or {}).items()}
    for field, rule in wanted.items():
        if rule not in RULES:
            raise InputError(f"there is no collate rule {rule!r} (for {field}). {suggest(rule, RULES)}")
    are_lists = "" not in wanted and isinstance(samples[0], list)
    if are_lists and (any(map(_holds_fields, samples)) or all(map(_is_a_pair, samples))):
        samples = _as_tuples(samples)
    seen: set[str] = set()

    def join(values: Sequence[Tree], path: tuple[str, ...], outer_rule: str | None) -> Tree:
        field = ".".join(path)
        rule = outer_rule
        if wanted:
            key = path[-1] if path else ""
            seen.update((field, key))
            rule = wanted.get(field) or wanted.get(key) or outer_rule
        if rule == "list":
            return list(values)
        if len(path) > tree.MAX_DEPTH:
            raise InputError(f"a sample contains itself, or is nested more than {tree.MAX_DEPTH} levels deep.")
        if tree.fields(values[0]) is None:
            return _join_leaves(values, rule, field)
        columns = columns_of(values, _where(field))
        joined = {key: join(column, (*path, str(key)), rule) for key, column in columns.items()}
        return tree.rebuild(type(values[0]), joined, values[0])

    batch = join(samples, (), None)
    unknown = wanted.keys() - seen
    if unknown:
        field = min(unknown)
        hint = suggest(field, sorted(seen - {""}))
        raise InputError(f"the samples have no field {field!r}, which a rule names. {hint}")
    return batch


def _holds_fields(sample: Tree) -> bool:
    """Tell `[x, y]` from tokens, words or messages, by types alone: lengths may agree by chance in a local batch."""
    kinds = set(map(type, sample)) if isinstance(sample, list) else set()
    is_a_row_of_numbers = kinds == {int, float} and len(sample) > 2
    return (len(kinds) > 1 and not is_a_row_of_numbers) or any(issubclass(kind, (Tensor, np.ndarray)) for kind in kinds)


def _is_a_pair(sample: Tree) -> bool:
    return isinstance(sample, list) and len(sample) == 2 and isinstance(sample[0], (float, np.floating))


def _as_tuples(samples: Sequence[Tree]) -> list[tuple[Tree, ...]]:
    for place, sample in enumerate(samples):
        if not isinstance(sample, (list, tuple)) or len(sample) != len(samples[0]):
            raise SampleError(
                f"sample 0 is a list of {len(samples[0])} fields, as in [x, y], but sample {place} isn't. To keep each "
                'sample\'s list as it is, put it in a dict, as {"items": [...]}, or use `list` as the collate.',
                0,
                place,
            )
    return list(map(tuple, samples))


def _where(field: str) -> str:
    return f"field {field!r}" if field else "the batch"


def _join_leaves(values: Sequence[Any], rule: str | None, field: str) -> Tree:
    if rule is None and isinstance(values[0], Tensor):
        try:
            return torch.stack(list(values))
        except (TypeError, RuntimeError):
            pass  # the slow way below finds out what is wrong
    if rule is None and all(isinstance(value, _NUMBERS) for value in values):
        # Python's floats get torch's default dtype, like the model's weights; NumPy's keep their own.
        return as_tensor(values) if isinstance(values[0], np.generic) else torch.tensor(values)
    if rule and all(isinstance(value, list) for value in values):
        if all(isinstance(item, _NUMBERS) for _, item in tree.leaves(list(values))):
            values = _lists_as_tensors(values)
        elif rule == "cat":
            return [item for value in values for item in value]
    if not all(map(is_numeric, values)):
        return list(values)

    tensors = [as_tensor(value) for value in values]
    if rule == "cat":
        return concatenate([torch.atleast_1d(tensor) for tensor in tensors], 0, _where(field))
    if rule == "pad" and len({tensor.dim() for tensor in tensors}) == 1:
        tensors = _padded(tensors)
    for place, tensor in enumerate(tensors):
        if tensor.shape != tensors[0].shape:
            raise SampleError(
                f"{_where(field)} has shape {tuple(tensors[0].shape)} in sample 0, but {tuple(tensor.shape)} in sample "
                f'{place}. Give it a rule: collate(samples, rules={{{field!r}: "pad"}}), or "list" or "cat".',
                0,
                place,
            )
    return torch.stack(tensors)


def _lists_as_tensors(lists: Sequence[list[Any]]) -> list[Tensor]:
    """An empty list takes its dtype and row shape from the longest."""
    longest = torch.tensor(max(lists, key=len) or [0])
    return [torch.tensor(numbers) if numbers else longest[:0] for numbers in lists]


def _padded(tensors: list[Tensor]) -> list[Tensor]:
    largest = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors))]
    padded = []
    for tensor in tensors:
        margins: list[int] = []  # before and after each dimension, from the last to the first
        for size, wanted in zip(reversed(tensor.shape), reversed(largest)):
            margins += [0, wanted - size]
        padded.append(torch.nn.functional.pad(tensor, margins))
    return padded


def concatenate(tensors: list[Tensor], dim: int, where: str) -> Tensor:
    """Empty tensors add nothing, whatever their shape or dtype."""
    parts = [tensor for tensor in tensors if tensor.numel()]
    if not parts:
        most_dimensions = max(tensor.dim() for tensor in tensors)
        parts = [tensor for tensor in tensors if tensor.dim() == most_dimensions]
    try:
        return torch.cat(parts, dim)
    except (RuntimeError, IndexError):
        shapes = [tuple(tensor.shape) for tensor in tensors[:8]]
        raise InputError(f"{where} can't be joined: the samples' shapes are {shapes}.") from None
