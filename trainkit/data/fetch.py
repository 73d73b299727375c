"""Reading samples and collating them. It runs in a loader worker, or in the rank itself where there are none.

A fetcher returns an InputError and doesn't raise it, since DataLoader would put a traceback into its message.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from trainkit import tree
from trainkit.comm import compat
from trainkit.data import seeds
from trainkit.data.collate import Collate, SampleError
from trainkit.data.sampler import RankSampler, cut, share_of
from trainkit.data.shared import SharedDataset
from trainkit.errors import InputError
from trainkit.tree import Tree

AnyDataset: TypeAlias = Any  # with __len__ and __getitem__, or an IterableDataset
# Seeding would take longer than reading a sample from these.
_DRAW_NOTHING = (list, tuple, range, torch.Tensor, np.ndarray, TensorDataset, SharedDataset)


@dataclass
class Minibatch:
    """This rank's share of one minibatch."""

    batch: Tree
    index: list[int]  # the samples' positions in the data set; none for a filler
    digest: str | None = None  # of a stream that all ranks read: of the whole minibatch, for them to compare
    spare: Tree = None  # of a sharded stream: a sample to lend to a rank that has run out

    @property
    def is_filler(self) -> bool:
        return not self.index

    def pin_memory(self) -> "Minibatch":
        """DataLoader calls this, and wouldn't look inside by itself."""
        return Minibatch(compat.pinned(self.batch), self.index, self.digest, self.spare)


class Share(NamedTuple):
    positions: list[int]
    is_filler: bool


class Request(NamedTuple):
    """What to read for one step: a share of each minibatch."""

    epoch: int
    shares: list[Share]


Fetched = list[Minibatch] | InputError


def unwrap(fetched: Fetched) -> list[Minibatch]:
    if isinstance(fetched, InputError):
        raise fetched
    return fetched


class MapFetcher(Dataset):
    """For a data set with `__getitem__`. With `keep_draws`, the global generators are left as they were."""

    def __init__(self, dataset: AnyDataset, collate: Collate, seed: int, keep_draws: bool = True) -> None:
        self.dataset = dataset
        self.collate = collate
        self.seed = seed
        self.keep_draws = keep_draws

    def __getitem__(self, request: Request) -> Fetched:
        try:
            with seeds.borrowed() if self.keep_draws else contextlib.nullcontext():
                return [self._minibatch(request.epoch, share) for share in request.shares]
        except InputError as error:
            return error

    def _minibatch(self, epoch: int, share: Share) -> Minibatch:
        samples = self._read(epoch, share.positions)
        batch = _collated(self.collate, samples, share.positions, "dataset[{}]")
        return Minibatch(batch, [] if share.is_filler else share.positions)

    def _read(self, epoch: int, positions: list[int]) -> list[Tree]:
        if type(self.dataset) in _DRAW_NOTHING:
            seeds.seed_cpu(seeds.derive(self.seed, epoch, positions[-1]))  # for the collate
            return [self.dataset[position] for position in positions]
        samples = []
        for position in positions:
            seeds.seed_cpu(seeds.derive(self.seed, epoch, position))
            samples.append(self.dataset[position])
        return samples


class _Item(NamedTuple):
    position: int
    sample: Tree


@dataclass
class StreamFetcher(IterableDataset):
    """Reads one epoch of a stream, from its beginning, and yields this rank's shares from step `start`.

    Each worker reads all of it too. They take turns at the steps, which keeps their order.
    """

    stream: IterableDataset
    collate: Collate
    sampler: RankSampler
    parts: int
    is_sharded: bool
    epoch: int
    start: int

    def __iter__(self) -> Iterator[Fetched]:
        try:
            yield from self._steps()
        except InputError as error:
            yield error

    def _steps(self) -> Iterator[list[Minibatch]]:
        worker = torch.utils.data.get_worker_info()
        turn, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        compat.hide_worker_info()
        wanted = self.sampler.batch_size
        if self.is_sharded:
            own = self._own(wanted)
            wanted = own.stop - own.start
        items = self._items()
        for step in itertools.count():
            with seeds.borrowed():
                batch = list(itertools.islice(items, wanted))
                if not batch or (self.sampler.drop_last and len(batch) < wanted):
                    return
                if step < self.start or (step - self.start) % workers != turn:
                    continue
                minibatches = [self._minibatch(part, step == self.start) for part in cut(batch, self.parts)]
            yield minibatches

    def _own(self, count: int) -> slice:
        return share_of(count, self.sampler.rank, self.sampler.world_size)

    def _items(self) -> Iterator[_Item]:
        """The generators are seeded before each item is drawn. Shards number their items as if dealt out in turn."""
        first, stride = (self.sampler.rank, self.sampler.world_size) if self.is_sharded else (0, 1)
        seeds.seed_cpu(seeds.derive(self.sampler.seed, self.epoch, first))
        for position, sample in zip(itertools.count(first, stride), self.stream):
            yield _Item(position, sample)
            seeds.seed_cpu(seeds.derive(self.sampler.seed, self.epoch, position + stride))

    def _minibatch(self, items: list[_Item], is_first: bool) -> Minibatch:
        digest = spare = None
        if self.is_sharded:
            own, spare = items, items[0].sample
        else:
            own = items[self._own(len(items))]
            if is_first:
                digest = tree.digest([item.sample for item in items])
        read = own or items[:1]
        samples, positions = [item.sample for item in read], [item.position for item in read]
        batch = _collated(self.collate, samples, positions, "item {} of the stream")
        return Minibatch(batch, [item.position for item in own], digest, spare)


def _collated(collate: Collate, samples: list[Tree], positions: list[int], name: str) -> Tree:
    try:
        return collate(samples)
    except SampleError as error:
        places = [place for place in error.places if place < len(positions)]
        lines = [f"Sample {place} of this batch is {name.format(positions[place])}." for place in places]
        raise InputError("\n".join([str(error), *lines])) from None
