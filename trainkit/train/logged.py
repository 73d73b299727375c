"""The values of `Recipe.log`, pooled over ranks and minibatches."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainkit import device as devices
from trainkit.comm.calls import Call
from trainkit.comm.exchange import exchange_values
from trainkit.comm.group import Group
from trainkit.comm.reduce import Mean
from trainkit.comm.scope import scope
from trainkit.errors import InputError

Sums = dict[str, tuple[float, float]]  # one rank's total and count, by name


class _Entry(NamedTuple):
    name: str
    total: Tensor
    things: Tensor | None  # the count of a Mean


def note(values: Mapping[str, object]) -> None:
    """They stay on the device, to be read with the losses. Where nothing collects them, they are dropped."""
    if scope.logged is None:
        return
    for name, value in values.items():
        if isinstance(value, Mean):
            scope.logged.append(_Entry(name, _number(name, value.total), _number(name, value.count)))
        else:
            scope.logged.append(_Entry(name, _number(name, value), None))


def _number(name: str, value: Any) -> Tensor:
    try:
        if not isinstance(value, Tensor):
            return torch.tensor(float(value), dtype=torch.float64, device=devices.CPU)
        return value.detach().reshape(()).to(torch.promote_types(value.dtype, torch.float32), copy=True)
    except (TypeError, ValueError, RuntimeError):
        found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise InputError(f"Recipe.log got {found} for {name!r}. Give it one number, or a Mean.") from None


class Logged:
    """This rank's, in one step or evaluation."""

    def __init__(self) -> None:
        self._entries: list[tuple[_Entry, int]] = []

    @contextlib.contextmanager
    def collecting(self, samples: int) -> Iterator[None]:
        """A plain number counts as the mean over so many samples. A filler has none, and adds nothing."""
        entries: list[_Entry] = []
        scope.logged = entries
        try:
            yield
        finally:
            scope.logged = None
        if samples:
            self._entries += [(entry, samples) for entry in entries]

    def tensors(self) -> list[Tensor]:
        return [tensor for entry, _ in self._entries for tensor in (entry.total, entry.things) if tensor is not None]

    def sums(self, numbers: Iterable[float]) -> Sums:
        """From the values of `tensors`."""
        remaining = iter(numbers)
        sums: Sums = {}
        for entry, samples in self._entries:
            total = next(remaining)
            if entry.things is None:
                total, count = total * samples, float(samples)
            else:
                count = next(remaining)
            total_before, count_before = sums.get(entry.name, (0.0, 0.0))
            sums[entry.name] = (total_before + total, count_before + count)
        return sums

    def pool(self, group: Group, call: Call) -> dict[str, float]:
        """Every rank must call it."""
        return means(exchange_values(group, call, self.sums(devices.read(self.tensors()))))


def means(by_rank: list[Sums]) -> dict[str, float]:
    """A name whose count is 0 has none."""
    pooled = {}
    for name in dict.fromkeys(name for sums in by_rank for name in sums):
        totals, counts = zip(*(sums[name] for sums in by_rank if name in sums))
        if math.fsum(counts):
            pooled[name] = sum(totals) / math.fsum(counts)
    return pooled
