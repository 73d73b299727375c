"""Which samples make each global batch, and which rank takes which. It needs no communication."""

import heapq
from collections.abc import Iterator, Sequence, Sized
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np
import torch

from trainkit.comm import world
from trainkit.errors import InputError


def require_count(value: Any, name: str, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def share_of(count: int, part: int, parts: int) -> slice:
    """Part number `part` of `count` things in a row. The first parts take one more where they don't divide."""
    each, extra = divmod(count, parts)
    start = part * each + min(part, extra)
    return slice(start, start + each + (part < extra))


def cut(items: list[Any], parts: int) -> list[list[Any]]:
    """At most `parts` runs of nearly equal length, none of them empty."""
    return [items[share_of(len(items), part, parts)] for part in range(min(parts, len(items)))]


def deal(costs: Sequence[float], ranks: int) -> list[int]:
    """A rank for each sample: the dearest sample left goes to the rank with the least work, then the fewest samples."""
    owners = [0] * len(costs)
    loads = [(0.0, 0, rank) for rank in range(min(ranks, len(costs)))]
    for sample in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, count, rank = loads[0]
        owners[sample] = rank
        heapq.heapreplace(loads, (load + costs[sample], count + 1, rank))
    return owners


class RankSampler:
    """A batch sampler that yields this rank's indices for each step. `batch_size` is global.

    The global batches depend on `seed` and the epoch, never on the number of ranks. Every sample comes once an
    epoch and all ranks take equally many steps, so a share is empty where a batch has fewer samples than there
    are ranks. `cost`, a number per sample, gives the ranks equal work; `max_cost` also ends a batch at that
    budget. `drop_last` drops a last batch that has fewer than `batch_size` samples.
    """

    def __init__(
        self,
        n: int | Sized,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        cost: Any = None,
        max_cost: float | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self.n = len(n) if isinstance(n, Sized) else n
        self.rank = world.joined().rank if rank is None else rank
        self.world_size = world.joined().size if world_size is None else world_size
        self.batch_size, self.shuffle, self.seed, self.drop_last = batch_size, shuffle, seed, drop_last
        for name, least in (("n", 0), ("batch_size", 1), ("seed", 0), ("rank", 0), ("world_size", self.rank + 1)):
            require_count(getattr(self, name), name, least)
        if max_cost is not None and (cost is None or not max_cost > 0):
            raise InputError("max_cost must be positive, and needs a cost for each sample.")
        self.cost, self.max_cost = None if cost is None else _costs(cost, self.n), max_cost
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self._steps(self.epoch)

    def __iter__(self) -> Iterator[list[int]]:
        return map(self._share, self._batches(self.epoch))

    def _steps(self, epoch: int) -> int:
        return len(self._bounds(None if self.max_cost is None else self._order(epoch))) - 1

    def _batches(self, epoch: int, start: int = 0) -> Iterator[list[int]]:
        """The global batches of an epoch, from step `start`."""
        order = self._order(epoch)
        return (order[begin:end].tolist() for begin, end in pairwise(self._bounds(order)[start:]))

    def _share(self, batch: list[int]) -> list[int]:
        if self.cost is None or self.world_size == 1:
            return batch[share_of(len(batch), self.rank, self.world_size)]
        owners = deal(self.cost[batch].tolist(), self.world_size)
        return [sample for sample, owner in zip(batch, owners) if owner == self.rank]

    def _order(self, epoch: int) -> np.ndarray:
        if not self.shuffle:
            return np.arange(self.n)
        # NumPy keeps RandomState's stream fixed across its versions, which a resumed run relies on.
        return np.random.RandomState([*divmod(self.seed % 2**64, 2**32), epoch]).permutation(self.n)

    def _bounds(self, order: np.ndarray | None) -> list[int]:
        """Where each batch begins in `order`, and where the last one ends."""
        if self.cost is None or self.max_cost is None:
            bounds = [*range(0, self.n, self.batch_size), self.n]
        else:
            spent = np.concatenate([[0.0], self.cost[order].cumsum()])
            affordable = (spent.searchsorted(spent[:-1] + self.max_cost, "right") - 1).data
            bounds, begin = [0], 0
            while begin < self.n:  # a sample over the budget makes a batch of its own
                bounds.append(begin := max(begin + 1, min(affordable[begin], begin + self.batch_size)))
        short = len(bounds) > 1 and bounds[-1] - bounds[-2] < self.batch_size
        return bounds[:-1] if self.drop_last and short else bounds


def _costs(cost: Any, n: int) -> np.ndarray:
    try:
        costs = np.asarray(cost.cpu().numpy() if isinstance(cost, torch.Tensor) else cost, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"cost must be a sequence with a number for each sample ({error}).") from None
    if costs.shape != (n,):
        raise InputError(f"cost must have one number for each of the {n} samples, but its shape is {costs.shape}.")
    if len(bad := np.flatnonzero(~(np.isfinite(costs) & (costs >= 0)))):
        raise InputError(f"cost must be finite and not negative, but sample {bad[0]} has {costs[bad[0]]}.")
    return costs
