"""Decides which samples make each global batch, and which of them each rank takes as its local batch.

The order depends on the seed and the epoch alone, so every rank can work out all of it without communicating, and the
global batches are the same on any number of ranks.
"""

import heapq
import math
from collections.abc import Iterator, Sequence, Sized
from itertools import pairwise
from numbers import Integral
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from trainkit import world
from trainkit.errors import InputError

T = TypeVar("T")
Costs = Sequence[float] | np.ndarray | torch.Tensor


def require_count(value: object, name: str, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def split_slice(count: int, part: int, parts: int) -> slice:
    """Give part number `part` of `count` things in a row. The first parts take one more where they don't divide."""
    each, extra = divmod(count, parts)
    if part < extra:
        return slice(part * (each + 1), (part + 1) * (each + 1))
    return slice(part * each + extra, (part + 1) * each + extra)


class Turns(NamedTuple):
    """The ranks whose local batches this rank runs, one after another. Without virtual ranks, that is itself alone.

    All real ranks have equally many turns. A spare one gets rank 0's local batch as its filler, since a model that
    never meets a filler on real ranks may be unable to run a single sample.
    """

    size: int  # the number of ranks that each microbatch is dealt out to
    ranks: Sequence[int | None]  # None: a spare turn

    @staticmethod
    def of(size: int, real_rank: int, real_size: int) -> "Turns":
        """Give a real rank its turns, which are consecutive virtual ranks."""
        own = range(size)[split_slice(size, real_rank, real_size)]
        spare = math.ceil(size / real_size) - len(own)
        return Turns(size, [*own, *[None] * spare])

    def by_microbatch(self, local_batches: list[T]) -> list[list[T]]:
        """Split a step's list, which has the first microbatch's local batch for each turn, then the second's."""
        return cut(local_batches, len(local_batches) // len(self.ranks))


def cut(items: list[T], parts: int) -> list[list[T]]:
    """Cut the items into at most `parts` runs of nearly equal length, none of them empty."""
    if parts == 1 and items:
        return [items]
    return [items[split_slice(len(items), part, parts)] for part in range(min(parts, len(items)))]


def deal(costs: Sequence[float], ranks: int) -> list[int]:
    """Give each sample a rank: the dearest one left goes to the rank with the least work, then the fewest samples."""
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
    epoch and all ranks take equally many steps, so a local batch is empty where a batch has fewer samples than there
    are ranks. `cost`, a number per sample, gives the ranks equal work; `max_cost` also ends a batch at that
    budget. `drop_last` drops a last batch that has fewer than `batch_size` samples. With `weights`, a number per
    sample, an epoch draws as many samples as there are, with replacement.
    """

    def __init__(
        self,
        n: int | Sized,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        cost: Costs | None = None,
        max_cost: float | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        weights: Costs | None = None,
    ) -> None:
        self.n = len(n) if isinstance(n, Sized) else n
        is_known = torch.distributed.is_initialized()
        self._rank = world.current().rank if rank is None and is_known else rank
        self._world_size = world.current().size if world_size is None and is_known else world_size
        require_count(self.n, "n", least=0)
        require_count(batch_size, "batch_size", least=1)
        require_count(seed, "seed", least=0)
        if rank is not None or world_size is not None:
            require_count(self.rank, "rank", least=0)
            require_count(self.world_size, "world_size", least=self.rank + 1)
        if max_cost is not None and (cost is None or not max_cost > 0):
            raise InputError("max_cost must be positive, and needs a cost for each sample.")
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.seed = seed
        self.drop_last = drop_last
        self.cost = None if cost is None else _checked(cost, "cost", self.n)
        self.weights = None if weights is None else _checked(weights, "weights", self.n)
        if self.weights is not None and self.n and not self.weights.any():
            raise InputError("weights must be above 0 for at least one sample.")
        self.max_cost = max_cost
        self.epoch = 0

    # One that was made before the process group, as under Lightning, looks the world up at each use.

    @property
    def rank(self) -> int:
        return world.joined().rank if self._rank is None else self._rank

    @property
    def world_size(self) -> int:
        return world.joined().size if self._world_size is None else self._world_size

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return steps_in(self, self.epoch)

    def __iter__(self) -> Iterator[list[int]]:
        order, rank, size = _order(self, self.epoch), self.rank, self.world_size
        positions = order if self.weights is None else order % self.n
        return (local_batch(self, batch, rank, size) for batch in _batches(self, positions, 0))


# These are functions, since a method of RankSampler would be public for good.
# They deal in draw ids. A draw id is a sample's position, plus n for each time that this epoch has drawn it before.


def steps_in(sampler: RankSampler, epoch: int) -> int:
    order = None if sampler.max_cost is None else _order(sampler, epoch)  # only a budget depends on it
    return len(_bounds(sampler, order)) - 1


def global_batches(sampler: RankSampler, epoch: int, start: int = 0) -> Iterator[list[int]]:
    """Give the batches of an epoch, from step `start`."""
    return _batches(sampler, _order(sampler, epoch), start)


def _batches(sampler: RankSampler, order: np.ndarray, start: int) -> Iterator[list[int]]:
    return (order[begin:end].tolist() for begin, end in pairwise(_bounds(sampler, order)[start:]))


def local_batch(sampler: RankSampler, batch: list[int], rank: int, ranks: int) -> list[int]:
    if sampler.cost is None or ranks == 1:
        return batch[split_slice(len(batch), rank, ranks)]
    owners = deal(sampler.cost[np.remainder(batch, sampler.n)].tolist(), ranks)
    return [sample for sample, owner in zip(batch, owners) if owner == rank]


def is_uneven(sampler: RankSampler, batch: list[int]) -> bool:
    """Tell whether the ranks get unequal numbers of a global batch's samples."""
    ranks = sampler.world_size
    if sampler.cost is None or len(batch) % ranks:
        return len(batch) % ranks > 0
    owners = deal(sampler.cost[np.remainder(batch, sampler.n)].tolist(), ranks)
    return bool(np.bincount(owners).max() * ranks != len(batch))


def _order(sampler: RankSampler, epoch: int) -> np.ndarray:
    high, low = divmod(sampler.seed % 2**64, 2**32)
    # NumPy keeps RandomState's stream fixed across its versions, which a resumed run relies on.
    random = np.random.RandomState([high, low, epoch])
    if sampler.weights is None or not sampler.n:
        return random.permutation(sampler.n) if sampler.shuffle else np.arange(sampler.n)
    drawn = np.sort(random.choice(sampler.n, sampler.n, p=sampler.weights / sampler.weights.sum()))
    earlier_draws = np.arange(sampler.n) - drawn.searchsorted(drawn)
    draw_ids = drawn + sampler.n * earlier_draws
    return random.permutation(draw_ids) if sampler.shuffle else draw_ids


def _bounds(sampler: RankSampler, order: np.ndarray | None) -> list[int]:
    """Find where each batch begins in `order`, and where the last one ends."""
    if sampler.cost is None or sampler.max_cost is None or order is None:
        bounds = [*range(0, sampler.n, sampler.batch_size), sampler.n]
    else:
        bounds = _bounds_by_budget(sampler.cost[order % sampler.n], sampler.max_cost, sampler.batch_size)
    last_is_short = len(bounds) > 1 and bounds[-1] - bounds[-2] < sampler.batch_size
    if sampler.drop_last and last_is_short:
        bounds.pop()
    return bounds


def _bounds_by_budget(costs: np.ndarray, budget: float, batch_size: int) -> list[int]:
    spent = np.concatenate([[0.0], costs.cumsum()])
    # For each sample, where a batch that begins with it must end. A memoryview gives Python's ints quickly.
    affordable = (spent.searchsorted(spent[:-1] + budget, "right") - 1).data
    bounds = [0]
    begin = 0
    while begin < len(costs):
        end = min(affordable[begin], begin + batch_size)
        begin = max(end, begin + 1)  # a sample over the budget makes a batch of its own
        bounds.append(begin)
    return bounds


def _checked(given: Costs, name: str, n: int) -> np.ndarray:
    try:
        numbers = np.asarray(given.cpu().numpy() if isinstance(given, torch.Tensor) else given, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a sequence with a number for each sample ({error}).") from None
    if numbers.shape != (n,):
        raise InputError(f"{name} must have one number for each of the {n} samples, but its shape is {numbers.shape}.")
    bad = np.flatnonzero(~np.isfinite(numbers) | (numbers < 0))
    if len(bad):
        raise InputError(f"{name} must be finite and not negative, but sample {bad[0]} has {numbers[bad[0]]}.")
    return numbers
