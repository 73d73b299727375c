"""Sums, means, maxima and minima over all ranks: `all_reduce`, `all_index_add`, `all_index_reduce` and `Mean`.

Two reductions of one shape that ranks called in opposite orders would add up without any error. So a reduction is known
by its line, or by its `name`, and every rank must call it from the same one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from trainkit import world
from trainkit.collectives import compiled
from trainkit.collectives.differentiable import (
    reduce_over,
    reduce_with_notes,
    unchanged,
    with_backward,
    zeros_after,
)
from trainkit.comm.calls import Call, reduction
from trainkit.comm.context import context
from trainkit.comm.group import Group, Reduction
from trainkit.comm.handshake import all_gather_values, require_equal, shared_errors
from trainkit.comm.transport import needs_gradient, require_plain
from trainkit.compat import assert_in_graph, traced_with_its_caller, uncompiled
from trainkit.device import CPU
from trainkit.errors import InputError, suggest

Index = Tensor | np.ndarray | Sequence[int]


def _require_choice(value: str, name: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"there is no {name} {value!r}. {suggest(value, choices)}")


def _none_of(gradient: Tensor) -> Tensor:
    return zeros_after(gradient, gradient.shape)


@traced_with_its_caller
def all_reduce(
    tensor: Tensor, op: str = "sum", *, name: str | None = None, group: ProcessGroup | None = None
) -> Tensor:
    """Give the `sum`, `mean`, `max` or `min` of the ranks' tensors, as a new tensor. `sum` and `mean` carry gradients.

    `sum` and `mean` leave out a rank with a filler. `max` and `min` needn't, since it repeats a sample of the batch.
    The mean is over ranks: for one over unequal local batches, use `Mean`.
    """
    if op in ("sum", "mean") and compiled.takes(tensor) and tensor.dtype != torch.bool:
        local = tensor / 1 if op == "mean" else tensor.clone()
        if compiled.needs_no_operator():
            return local
        return compiled.call(_all_reduce, (tensor,), (op, name), group, local)
    return _all_reduce(tensor, op, name, group)


@uncompiled
def _all_reduce(tensor: Tensor, op: str, name: str | None, group: ProcessGroup | None, site: str = "") -> Tensor:
    ranks = world.group(group)
    call = reduction(f"all_reduce({op})", name, site)
    with shared_errors(ranks, call):
        _require_choice(op, "op", ("sum", "mean", "max", "min"))
        require_plain(tensor, "tensor")
        if tensor.is_complex() and op in ("max", "min"):
            raise InputError(f"complex numbers have no {op}.")
        is_filler = op in ("sum", "mean") and context.is_filler()
    if op in ("max", "min"):
        return reduce_over(ranks, call, tensor, cast(Reduction, op))
    if op == "sum":
        return _sum(ranks, call, tensor, is_filler)[0]
    # The sum may not fit in a dtype where the mean does.
    is_whole = not (tensor.is_floating_point() or tensor.is_complex())
    wide = torch.int64 if is_whole else torch.promote_types(tensor.dtype, torch.float32)
    total, summands = _sum(ranks, call, tensor.to(wide), is_filler)
    return (total / max(1, summands)).to(torch.result_type(tensor, 1.0))


def _sum(group: Group, call: Call, tensor: Tensor, is_filler: bool) -> tuple[Tensor, int]:
    """Give the sum over the ranks that have no filler, and their number."""
    context.joined += 1
    mine = torch.zeros_like(tensor) if is_filler else tensor
    total, notes = reduce_with_notes(group, call, mine, (is_filler, needs_gradient(tensor)))
    assert total is not None
    fillers, wanted = zip(*notes)
    if any(wanted):
        total = with_backward(group, call, total, tensor, _none_of if is_filler else unchanged)
    return total, fillers.count(False)


@traced_with_its_caller
def all_index_add(
    size: int, index: Tensor, source: Tensor, *, name: str | None = None, group: ProcessGroup | None = None
) -> Tensor:
    """Compute `zeros(size, ...).index_add_(0, index, source)` over all ranks' rows, on every rank, with gradients."""
    if _are_traced(size, index, source):
        if compiled.needs_no_operator():
            assert_in_graph((index >= 0).all(), "all_index_add: index holds a negative number.")  # inductor wraps those
            return _local_index_add(size, index, source)
        like = _local_index_add(size, index, source)
        return compiled.call(_all_index_add, (source, index), (size, name), group, like)
    return _all_index_add(source, index, size, name, group)


def _are_traced(size: object, index: object, source: Tensor) -> bool:
    """Tell whether the call becomes part of the graph. Wrong arguments stay outside, to raise on all ranks."""
    if not (compiled.takes(source) and source.dim() > 0 and isinstance(size, int) and size > 0):
        return False
    return isinstance(index, Tensor) and index.dtype == torch.int64 and index.shape == source.shape[:1]


@uncompiled
def _all_index_add(
    source: Tensor, index: Tensor, size: int, name: str | None, group: ProcessGroup | None, site: str = ""
) -> Tensor:
    ranks = world.group(group)
    call = reduction(f"all_index_add({size})", name, site)
    with shared_errors(ranks, call):
        index, source = _own_rows(size, index, source)
    return _index_add(ranks, call, size, index, source)


class _Source(NamedTuple):
    """What the other ranks must know of one rank's rows."""

    rows: int
    dtype: torch.dtype
    row_shape: tuple[int, ...]
    needs_gradient: bool


@traced_with_its_caller
def all_index_reduce(
    size: int, index: Tensor, source: Tensor, reduce: str, *, name: str | None = None, group: ProcessGroup | None = None
) -> Tensor:
    """Merge rows as `all_index_add` does, but by `mean`, `amax`, `amin` or `copy`. Rows that nobody names are 0."""
    if _are_traced(size, index, source):
        like = _local_index_add(size, index, source)
        return compiled.call(_all_index_reduce, (source, index), (size, reduce, name), group, like)
    return _all_index_reduce(source, index, size, reduce, name, group)


@uncompiled
def _all_index_reduce(
    source: Tensor, index: Tensor, size: int, reduce: str, name: str | None, group: ProcessGroup | None, site: str = ""
) -> Tensor:
    ranks = world.group(group)
    call = reduction(f"all_index_reduce({size}, {reduce})", name, site)
    with shared_errors(ranks, call):
        _require_choice(reduce, "reduce", ("mean", "amax", "amin", "copy"))
        index, source = _own_rows(size, index, source)
        if source.is_complex() and reduce in ("amax", "amin"):
            raise InputError(f"complex numbers have no {reduce}.")

    mine = _Source(len(index), source.dtype, tuple(source.shape[1:]), needs_gradient(source))
    counts, sources = reduce_with_notes(ranks, call, torch.bincount(index, minlength=size), mine)
    assert counts is not None
    filled = {rank: each for rank, each in enumerate(sources) if each.rows} or {0: sources[0]}
    layouts = {rank: (each.dtype, each.row_shape) for rank, each in filled.items()}
    require_equal(ranks, call, "the dtypes or row shapes of source differ", layouts)
    dtype, row_shape = layouts[min(layouts)]
    counts = _by_row(counts, row_shape)

    if reduce == "copy":
        _refuse_repeats(ranks, call, index, counts)
        return _index_add(ranks, call, size, index, source).to(dtype)
    if reduce == "mean":
        rounding = None if dtype.is_floating_point or dtype.is_complex else "floor"
        return _index_add(ranks, call, size, index, source).div(counts.clamp(min=1), rounding_mode=rounding).to(dtype)

    rows = source.detach() if len(index) else source.new_zeros((0, *row_shape), dtype=dtype)
    lowest, highest = _extremes(dtype)
    best = rows.new_full((size, *row_shape), lowest if reduce == "amax" else highest)
    best.scatter_reduce_(0, _by_row(index, row_shape).expand_as(rows), rows, reduce)
    best = reduce_over(ranks, call, best, "max" if reduce == "amax" else "min").masked_fill(counts == 0, 0)
    if not any(each.needs_gradient for each in sources):
        return best
    # Rows that tie share the gradient, across ranks too.
    wins = (rows == best[index]).to(dtype)
    ties = reduce_over(ranks, call, torch.zeros_like(best).index_add_(0, index, wins))
    weights = wins / ties[index].clamp(min=1)
    return with_backward(ranks, call, best, source, lambda gradient: gradient[index] * weights)


def _by_row(values: Tensor, row_shape: tuple[int, ...]) -> Tensor:
    """View one value for each row in a shape that broadcasts over the rows."""
    return values.view(-1, *[1] * len(row_shape))


def _refuse_repeats(group: Group, call: Call, index: Tensor, counts: Tensor) -> None:
    repeated = (counts.flatten() > 1).nonzero()
    if len(repeated):
        row = int(repeated[0])
        names_it = all_gather_values(group, call, bool((index == row).any()))
        ranks = group.name_ranks(rank for rank in range(group.size) if names_it[rank])
        raise InputError(f"{call.label}: index {row} is repeated, on {ranks}. Use mean, amax or amin to merge rows.")


def _extremes(dtype: torch.dtype) -> tuple[float, float]:
    if dtype.is_floating_point:
        return -torch.inf, torch.inf
    if dtype == torch.bool:
        return False, True
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def _own_rows(size: int, given: Index, source: Tensor) -> tuple[Tensor, Tensor]:
    """Check the index and the source, and give them. Both are empty for a filler."""
    require_plain(source, "source")
    if not hasattr(size, "__index__") or size < 0:
        raise InputError(f"size must be a number of rows, not {size!r}.")
    index = as_index(given).to(source.device)
    if source.dim() == 0 or len(index) != len(source):
        raise InputError(f"index has {len(index)} entries, but source has shape {tuple(source.shape)}.")
    for extreme in torch.stack(index.aminmax()).tolist() if index.numel() else ():
        if not 0 <= extreme < size:
            raise InputError(f"index holds {extreme}, which is out of range for size {size}.")
    context.joined += 1
    if context.is_filler():
        return index[:0], source[:0]
    return index, source


def as_index(index: Index) -> Tensor:
    try:
        tensor = torch.as_tensor(index)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"index must hold integers ({error}).") from None
    holds_integers = not (tensor.is_floating_point() or tensor.dtype == torch.bool)
    if tensor.dim() != 1 or (len(tensor) and not holds_integers):
        raise InputError(f"index must be one dimension of integers, not {tensor.dtype} of shape {tuple(tensor.shape)}.")
    return tensor.to(torch.int64, copy=True)


def _local_index_add(size: int, index: Tensor, source: Tensor) -> Tensor:
    return source.new_zeros((size, *source.shape[1:])).index_add_(0, index, source)


def _index_add(group: Group, call: Call, size: int, index: Tensor, source: Tensor) -> Tensor:
    local = _local_index_add(size, index, source.detach())
    total, wanted = reduce_with_notes(group, call, local if len(index) else None, needs_gradient(source))
    if total is None:
        total = local
    if not any(wanted):
        return total
    return with_backward(group, call, total, source, lambda gradient: gradient[index])


class _Summand(NamedTuple):
    things: float  # its count
    needs_gradient: bool
    dtype: torch.dtype | None  # None: the total is whole or a Python number, which leaves the choice to other ranks


class Mean:
    """A sum and the number of things summed (tokens, boxes, points), so that unequal local batches weigh rightly."""

    __slots__ = ("_filler", "count", "total")

    def __init__(self, total: Tensor | float, count: Tensor | float) -> None:
        self.total = total
        self.count = count
        self._filler = context.filler

    def __repr__(self) -> str:
        return f"Mean(total={self.total!r}, count={self.count!r})"

    @traced_with_its_caller
    def reduce(self, *, name: str | None = None, group: ProcessGroup | None = None) -> Tensor:
        """Divide all ranks' totals by their counts (by 1 where that is 0): right to log and to call backward on."""
        total: Any = self.total
        if not (compiled.takes(total) and total.is_floating_point() and _is_one_number(self.count)):
            return _mean(total, self.count, self._filler, name, group)
        count = (torch.zeros((), dtype=torch.float64, device=CPU) + self.count).detach().reshape(())
        local = (total.double() / count.masked_fill(count == 0, 1)).to(torch.promote_types(total.dtype, torch.float32))
        if compiled.needs_no_operator():
            assert_in_graph((count >= 0) & count.isfinite(), "the count of a Mean must be finite and not negative.")
            return local
        return compiled.call(_mean, (total, count), (self._filler, name), group, local)


def _is_one_number(value: object) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, (int, float))


@uncompiled
def _mean(
    given: Tensor | float,
    things: Tensor | float,
    was_filler: bool,
    name: str | None,
    group: ProcessGroup | None,
    site: str = "",
) -> Tensor:
    ranks = world.group(group)
    call = reduction("Mean.reduce", name, site)
    with shared_errors(ranks, call):
        is_filler = context.is_filler() or was_filler
        total, count = unpack_mean(Mean(given, things))
    context.joined += 1
    mine = torch.zeros_like(total) if is_filler else total
    dtype = None
    if isinstance(given, Tensor) and total.is_floating_point():
        dtype = torch.promote_types(total.dtype, torch.float32)
        mine = mine.to(dtype)
    summand = _Summand(0 if is_filler else count, needs_gradient(total), dtype)

    # A bare 0 stands for "nothing" beside totals of any shape.
    is_nothing = isinstance(given, (int, float)) and given == 0
    result, summands = reduce_with_notes(ranks, call, None if is_nothing else mine, summand, promote=True)
    if result is None:
        result = mine
    if any(each.needs_gradient for each in summands):
        result = with_backward(ranks, call, result, total, _none_of if is_filler else unchanged)
    global_count = sum(each.things for each in summands) or 1
    dtypes = [each.dtype for each in summands if each.dtype]
    widest = max(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float64)
    return (result.double() / global_count).to(widest)


def unpack_mean(mean: Mean) -> tuple[Tensor, float]:
    """Give the total as a tensor and the count as a number."""
    try:
        count = float(mean.count.detach() if isinstance(mean.count, Tensor) else mean.count)
        total = mean.total if isinstance(mean.total, Tensor) else torch.tensor(mean.total, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"a Mean takes a total and one number as its count ({error}).") from None
    if not 0 <= count < torch.inf:
        raise InputError(f"the count of a Mean must be finite and not negative, not {count}.")
    return total, count
