"""Reductions over all ranks. Every rank must call each from the same line, or with the same `name`."""

from typing import Any

import torch
from torch import Tensor

from trainkit.comm import step
from trainkit.comm.calls import Call, reduction
from trainkit.comm.combine import attach, combine, needs_gradient
from trainkit.comm.compat import uncompiled
from trainkit.comm.exchange import prefix, require_equal, shared_errors
from trainkit.comm.parcels import require_plain
from trainkit.errors import InputError, name_ranks, suggest


def _require_choice(value: str, name: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"there is no {name} {value!r}. {suggest(value, choices)}")


@uncompiled
def all_reduce(tensor: Tensor, op: str = "sum", *, name: str | None = None) -> Tensor:
    """The `sum`, `mean`, `max` or `min` of the ranks' tensors, as a new tensor. `sum` and `mean` carry gradients.

    It reduces over ranks and knows nothing of samples: for a mean over unequal shares, use `Mean`.
    """
    call = reduction(f"all_reduce({op})", name)
    with shared_errors(call):
        _require_choice(op, "op", ("sum", "mean", "max", "min"))
        require_plain(tensor, "tensor")
        if tensor.is_complex() and op in ("max", "min"):
            raise InputError(f"complex numbers have no {op}.")
    if op in ("max", "min"):
        return combine(call, tensor, op)[0]
    dtype = torch.result_type(tensor, 1.0)
    if op == "mean":  # the sum may not fit where the mean does
        tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32) if dtype == tensor.dtype else torch.int64)
    result, flags = combine(call, tensor, "sum", needs_gradient(tensor))
    if any(flags):
        result = attach(call, result, tensor, lambda gradient: gradient)
    return (result / len(flags)).to(dtype) if op == "mean" else result


@uncompiled
def all_index_add(size: int, index: Tensor, source: Tensor, *, name: str | None = None) -> Tensor:
    """`zeros(size, ...).index_add_(0, index, source)` over all ranks' rows, on every rank, with gradients."""
    call = reduction(f"all_index_add({size})", name)
    with shared_errors(call):
        index, source = _own_rows(size, index, source)
    return _index_add(call, size, index, source)


@uncompiled
def all_index_reduce(size: int, index: Tensor, source: Tensor, reduce: str, *, name: str | None = None) -> Tensor:
    """As `all_index_add`, for `mean`, `amax`, `amin` and `copy`. Rows that nobody names are 0."""
    call = reduction(f"all_index_reduce({size}, {reduce})", name)
    with shared_errors(call):
        _require_choice(reduce, "reduce", ("mean", "amax", "amin", "copy"))
        index, source = _own_rows(size, index, source)
        if source.is_complex() and reduce in ("amax", "amin"):
            raise InputError(f"complex numbers have no {reduce}.")
    note = (len(index), source.dtype, tuple(source.shape[1:]), needs_gradient(source))
    counts, notes = combine(call, torch.bincount(index, minlength=size), note=note)
    layouts = {rank: note[1:3] for rank, note in enumerate(notes) if note[0]} or {0: notes[0][1:3]}
    require_equal(call, "the dtypes or row shapes of source differ", layouts)
    dtype, shape = next(iter(layouts.values()))
    counts = counts.view(-1, *[1] * len(shape))

    if reduce == "copy" and (counts > 1).any():
        row = int((counts > 1).nonzero()[0, 0])
        _, named = combine(call, None, note=bool((index == row).any()))
        ranks = name_ranks(rank for rank, flag in enumerate(named) if flag)
        raise InputError(f"{prefix(call)}index {row} is repeated, on {ranks}. Use mean, amax or amin to merge rows.")
    if reduce in ("copy", "mean"):
        total = _index_add(call, size, index, source)
        rounding = None if dtype.is_floating_point or dtype.is_complex else "floor"
        return (total if reduce == "copy" else total.div(counts.clamp(min=1), rounding_mode=rounding)).to(dtype)

    rows = source.detach() if len(index) else source.new_zeros((0, *shape), dtype=dtype)
    low, high = _extremes(dtype)
    best = rows.new_full((size, *shape), low if reduce == "amax" else high)
    best.scatter_reduce_(0, index.view(-1, *[1] * len(shape)).expand_as(rows), rows, reduce)
    best = combine(call, best, reduce[1:])[0].masked_fill(counts == 0, 0)
    if not any(note[3] for note in notes):
        return best
    wins = (rows == best[index]).to(dtype)  # rows that tie share the gradient, across ranks too
    ties = combine(call, torch.zeros_like(best).index_add_(0, index, wins))[0]
    share = wins / ties[index].clamp(min=1)
    return attach(call, best, source, lambda gradient: gradient[index] * share)


def _extremes(dtype: torch.dtype) -> tuple[Any, Any]:
    if dtype.is_floating_point:
        return -torch.inf, torch.inf
    return (False, True) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _own_rows(size: int, index: Any, source: Tensor) -> tuple[Tensor, Tensor]:
    require_plain(source, "source")
    if not hasattr(size, "__index__") or size < 0:
        raise InputError(f"size must be a number of rows, not {size!r}.")
    index = as_index(index).to(source.device)
    if source.dim() == 0 or len(index) != len(source):
        raise InputError(f"index has {len(index)} entries, but source has shape {tuple(source.shape)}.")
    if len(outside := index[(index < 0) | (index >= size)]):
        raise InputError(f"index holds {int(outside[0])}, which is out of range for size {size}.")
    return (index[:0], source[:0]) if step.is_filler() else (index, source)


def as_index(index: Any) -> Tensor:
    try:
        tensor = torch.as_tensor(index)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"index must hold integers ({error}).") from None
    if tensor.dim() != 1 or (len(tensor) and (tensor.is_floating_point() or tensor.dtype == torch.bool)):
        raise InputError(f"index must be one dimension of integers, not {tensor.dtype} of shape {tuple(tensor.shape)}.")
    return tensor.to(torch.int64, copy=True)


def _index_add(call: Call, size: int, index: Tensor, source: Tensor) -> Tensor:
    local = source.new_zeros((size, *source.shape[1:])).index_add_(0, index, source.detach())
    result, flags = combine(call, local if len(index) else None, note=needs_gradient(source))
    result = local if result is None else result
    return attach(call, result, source, lambda gradient: gradient[index]) if any(flags) else result


class Mean:
    """A sum and the number of things summed (tokens, boxes, points), so that unequal shares weigh rightly."""

    __slots__ = ("_filler", "count", "total")

    def __init__(self, total: Tensor | float, count: Tensor | float) -> None:
        self.total, self.count, self._filler = total, count, step.State.filler

    def __repr__(self) -> str:
        return f"Mean(total={self.total!r}, count={self.count!r})"

    @uncompiled
    def reduce(self, *, name: str | None = None) -> Tensor:
        """All ranks' totals over all ranks' counts (over 1 where that is 0): right to log and to call backward on."""
        call = reduction("Mean.reduce", name)
        with shared_errors(call):
            filler = step.is_filler() or self._filler
            total, count = unpack_mean(self)
        mine = torch.zeros_like(total) if filler else total
        mine = mine.to(torch.promote_types(mine.dtype, torch.float32) if mine.is_floating_point() else mine.dtype)
        is_tensor = isinstance(self.total, Tensor) and total.is_floating_point()
        note = (0 if filler else count, needs_gradient(total), mine.dtype if is_tensor else None)
        # A bare 0 stands for "nothing" beside totals of any shape.
        nothing = isinstance(self.total, (int, float)) and self.total == 0
        result, notes = combine(call, None if nothing else mine, note=note, promote=True)
        result = mine if result is None else result
        if any(note[1] for note in notes):
            result = attach(call, result, total, torch.zeros_like if filler else lambda gradient: gradient)
        dtypes = [note[2] for note in notes if note[2]] or [torch.float64]
        return (result.double() / (sum(note[0] for note in notes) or 1)).to(max(dtypes, key=lambda d: d.itemsize))


def unpack_mean(mean: Mean) -> tuple[Tensor, float]:
    """The total as a tensor and the count as a number."""
    try:
        count = float(mean.count.detach() if isinstance(mean.count, Tensor) else mean.count)
        total = mean.total if isinstance(mean.total, Tensor) else torch.tensor(mean.total, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"a Mean takes a total and one number as its count ({error}).") from None
    if not 0 <= count < torch.inf:
        raise InputError(f"the count of a Mean must be finite and not negative, not {count}.")
    return total, count
