"""`collate` joins a list of samples into one batch.

Unlike torch's `default_collate` it keeps strings and objects in lists, which `gather` can join, and takes rules for
fields of unequal shapes. It doesn't communicate. ragged.py has the collates for sparse voxels and graphs.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from operator import countOf
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainkit import tree
from trainkit.errors import InputError, suggest
from trainkit.tree import Path, Tree

Collate = Callable[[list[Tree]], Tree]
RULES = ("list", "pad", "cat")
_NUMBERS = (int, float, complex, np.number, np.bool_)
_LEAVES = {Tensor, int, float, str}  # the usual ones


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
    return torch.from_numpy(np.require(array.ravel(), array.dtype.newbyteorder("="), ["W", "A"]).reshape(array.shape))


def require_samples(samples: Sequence[Tree]) -> None:
    if not len(samples):
        raise InputError(
            "there are no samples to collate. A rank's local batch is empty where a batch has fewer samples than "
            "there are ranks: use trainkit.Loader, which hands out a filler, or RankSampler(..., drop_last=True)."
        )


def columns_of(samples: Sequence[Tree], path: Path = ()) -> dict[Any, list[Tree]]:
    """Give the samples' values, field by field."""
    kind, count = type(samples[0]), len(samples)
    can_be_indexed = kind in (dict, tuple) and countOf(map(type, samples), kind) == count
    rows = samples if can_be_indexed else [tree.fields(sample) or {} for sample in samples]
    keys = tree.fields(rows[0]) or {}
    if sum(map(len, rows)) == len(keys) * count:
        try:
            return {key: [row[key] for row in rows] for key in keys}
        except LookupError:
            pass
    fields = [tree.fields(row) or {} for row in rows]
    place = next(place for place, own in enumerate(fields) if own.keys() != keys.keys())
    problem = f"{_where(path)} has the fields {list(keys)} in sample 0, but {list(fields[place])} in sample {place}."
    raise SampleError(problem, 0, place)


def collate(samples: Sequence[Tree], rules: Mapping[Any, str] | None = None) -> Tree:
    """Stack tensors, arrays and numbers through dicts, tuples and dataclasses, and list all else.

    A sample that is a list of tensors, of two floats, or of values of several types, stands for a tuple, as in torch.
    `rules` maps a field to "list" (leave the values as they are), "pad" (with zeros, to the largest) or "cat"
    (join on dim 0). A field is a key, a position in a tuple, or a dotted path such as "target.boxes".
    """
    require_samples(samples)
    wanted = {str(field): rule for field, rule in rules.items()} if rules else {}
    for field, rule in wanted.items():
        if rule not in RULES:
            raise InputError(f"there is no collate rule {rule!r} (for {field}). {suggest(rule, RULES)}")
    are_lists = isinstance(samples[0], list) and "" not in wanted
    if are_lists and (any(map(_holds_fields, samples)) or all(map(_is_a_pair, samples))):
        samples = _as_tuples(samples)
    seen: set[str] = set()

    def join(values: Sequence[Tree], path: Path, rule: str | None) -> Tree:
        if wanted:
            field, key = _dotted(path), str(path[-1]) if path else ""
            seen.update((field, key))
            rule = wanted.get(field) or wanted.get(key) or rule
        first = values[0]
        if rule == "list":
            return list(values)
        if type(first) in _LEAVES or tree.fields(first) is None:
            return _join_leaves(values, rule, path)
        if len(path) >= tree.MAX_DEPTH:
            raise InputError(f"a sample contains itself, or is nested more than {tree.MAX_DEPTH} levels deep.")
        joined = {key: join(column, (*path, key), rule) for key, column in columns_of(values, path).items()}
        return tree.rebuild(type(first), joined, first)

    batch = join(samples, (), None)
    if not seen.issuperset(wanted):
        field = min(wanted.keys() - seen)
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


def _dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _where(path: Path) -> str:
    return f"field {_dotted(path)!r}" if path else "the batch"


def _join_leaves(values: Sequence[Any], rule: str | None, path: Path) -> Tree:
    if rule is None:
        try:
            return _stacked(values)
        except (TypeError, ValueError, RuntimeError):
            pass  # they are converted one by one, which also finds out what is wrong
    kinds = set(map(type, values))
    if rule and isinstance(values[0], list) and all(issubclass(kind, list) for kind in kinds):
        if all(isinstance(item, _NUMBERS) for _, item in tree.leaves(list(values))):
            values = _lists_as_tensors(values)
        elif rule == "cat":
            return [item for value in values for item in value]
    if kinds != {Tensor} and not all(map(is_numeric, values)):
        return list(values)

    tensors = list(values if kinds == {Tensor} else map(as_tensor, values))
    if rule == "cat":
        return concatenate([tensor if tensor.dim() else tensor[None] for tensor in tensors], 0, _where(path))
    shapes = [tensor.shape for tensor in tensors]
    if rule == "pad" and shapes.count(shapes[0]) < len(shapes) and len(set(map(len, shapes))) == 1:
        return _padded(tensors, shapes)
    for place, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise SampleError(
                f"{_where(path)} has shape {tuple(shapes[0])} in sample 0, but {tuple(shape)} in sample {place}. "
                f'Give it a rule: collate(samples, rules={{{_dotted(path)!r}: "pad"}}), or "list" or "cat".',
                0,
                place,
            )
    return torch.stack(tensors)


def _stacked(values: Sequence[Any]) -> Tree:
    """Join values of one kind with one call, or else raise."""
    first, kind = values[0], type(values[0])
    if kind in (int, float) and countOf(map(type, values), kind) == len(values):
        # NumPy reads a list four times as fast as torch. Python's floats get torch's default dtype, like the weights.
        numbers = torch.from_numpy(np.fromiter(values, np.int64 if kind is int else np.float64, len(values)))
        return numbers if kind is int else numbers.type(torch.get_default_dtype())
    if isinstance(first, Tensor):
        return torch.stack(tuple(values))
    if not is_numeric(first):
        return list(values)
    kinds = set(map(type, values))
    if all(issubclass(kind, _NUMBERS) for kind in kinds):
        return as_tensor(values) if isinstance(first, np.generic) else torch.tensor(values)
    if kinds == {np.ndarray} and len({value.dtype for value in values}) == 1:
        return as_tensor(values)
    raise TypeError("the values are of several kinds")


def _lists_as_tensors(lists: Sequence[list[Any]]) -> list[Tensor]:
    """Convert each list. An empty list takes its dtype and row shape from the longest."""
    longest = torch.tensor(max(lists, key=len) or [0])
    return [torch.tensor(numbers) if numbers else longest[:0] for numbers in lists]


def _padded(tensors: list[Tensor], shapes: list[torch.Size]) -> Tensor:
    """Stack them, with zeros up to the largest. `pad_sequence` does the first dimension, in the first one's dtype."""
    _, *later = zip(*shapes)
    if later and any(min(sizes) < max(sizes) for sizes in later):
        largest = list(map(max, later))
        for place, shape in enumerate(shapes):
            margins = [side for size, most in zip(shape[1:], largest) for side in (most - size, 0)]
            tensors[place] = torch.nn.functional.pad(tensors[place], margins[::-1])
    if len(dtypes := {tensor.dtype for tensor in tensors}) > 1:
        tensors[0] = tensors[0].to(functools.reduce(torch.promote_types, dtypes))
    return pad_sequence(tensors, batch_first=True)


def concatenate(tensors: list[Tensor], dim: int, where: str) -> Tensor:
    """Join the tensors along `dim`. Empty tensors add nothing, whatever their shape or dtype."""
    parts = [tensor for tensor in tensors if tensor.numel()]
    if not parts:
        most_dimensions = max(tensor.dim() for tensor in tensors)
        parts = [tensor for tensor in tensors if tensor.dim() == most_dimensions]
    try:
        return torch.cat(parts, dim)
    except (RuntimeError, IndexError):
        shapes = [tuple(tensor.shape) for tensor in tensors[:8]]
        raise InputError(f"{where} can't be joined: the samples' shapes are {shapes}.") from None
