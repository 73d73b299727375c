"""Pools numbers over microbatches and ranks, so that their mean is the one that one process would compute.

A mean of the ranks' means is wrong when their counts differ, so totals and counts are added up separately. The values
stay on the device until they are all read at once. Losses and the values of `Recipe.log` both go through here.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainkit import device as devices
from trainkit.collectives.reduce import Mean
from trainkit.comm.calls import Call
from trainkit.comm.context import context
from trainkit.comm.group import Group
from trainkit.comm.handshake import all_gather_values
from trainkit.errors import InputError

Sums = dict[Any, tuple[float, float]]  # a total and a count for each key
ONCE = [0]  # stands for the samples of a method that is given none, so that each rank's value counts once


class Entry(NamedTuple):
    key: Any
    value: Tensor
    things: Tensor | float | None  # how many `value` is the sum of. None: it is the mean over `samples`
    samples: list[int]  # their positions in the data set
    turn: int = 0  # which of this rank's virtual ranks gave it


class Accumulator:
    """This rank's values, in one step or evaluation."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []

    @contextlib.contextmanager
    def collecting_logs(self, samples: list[int], turn: int = 0) -> Iterator[None]:
        """Take what the block passes to `Recipe.log`. A filler has no samples, and adds nothing."""
        logged: list[tuple[str, Tensor, Tensor | None]] = []
        context.logged = logged
        try:
            yield
        finally:
            context.logged = None
        if samples:
            self.entries += [Entry(*each, samples, turn) for each in logged]

    def tensors(self) -> list[Tensor]:
        return [each for entry in self.entries for each in (entry.value, entry.things) if isinstance(each, Tensor)]

    def sums(self, numbers: Iterable[float]) -> list[Sums]:
        """Add up `numbers`, the values of `tensors`. Turns stay apart, so they round alike on any number of ranks."""
        remaining = iter(numbers)
        by_turn: dict[int, Sums] = {}
        for key, _, things, samples, turn in self.entries:
            total = next(remaining)
            if things is None:
                total, things = total * len(samples), len(samples)
            count = next(remaining) if isinstance(things, Tensor) else things
            sums = by_turn.setdefault(turn, {})
            total_before, count_before = sums.get(key, (0.0, 0.0))
            sums[key] = (total_before + total, count_before + count)
        return [by_turn[turn] for turn in sorted(by_turn)]

    def pool(self, group: Group, call: Call) -> Sums:
        """Add up the entries of all ranks, which must all call it."""
        return added(all_gather_values(group, call, self.sums(devices.read(self.tensors()))))


def added(by_rank: Iterable[list[Sums]]) -> Sums:
    pooled: Sums = {}
    for sums in itertools.chain.from_iterable(by_rank):
        for key, (total, count) in sums.items():
            total_before, count_before = pooled.get(key, (0.0, 0.0))
            pooled[key] = (total_before + total, count_before + count)
    return pooled


def means(sums: Sums) -> dict[str, float]:
    """Divide each total by its count. A key whose count is 0 is left out."""
    return {key: total / count for key, (total, count) in sums.items() if count}


def log(values: Mapping[str, object]) -> None:
    """Collect the values of `Recipe.log`, or drop them outside `collecting_logs`."""
    if context.logged is None:
        return
    for name, value in values.items():
        if isinstance(value, Mean):
            context.logged.append((name, _number(name, value.total), _number(name, value.count)))
        else:
            context.logged.append((name, _number(name, value), None))


def _number(name: str, value: Any) -> Tensor:
    try:
        if not isinstance(value, Tensor):
            return torch.tensor(float(value), dtype=torch.float64, device=devices.CPU)
        return value.detach().reshape(()).to(torch.promote_types(value.dtype, torch.float32), copy=True)
    except (TypeError, ValueError, RuntimeError):
        found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise InputError(f"Recipe.log got {found} for {name!r}. Give it one number, or a Mean.") from None
