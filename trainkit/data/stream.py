"""Reads an IterableDataset and collates this rank's local batches, as fetch.py does for a data set with `__getitem__`.

A stream can't be read at a chosen position. So every rank and worker reads all of it and keeps its own part, unless the
stream shards itself by rank.
"""

import contextlib
import copy
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset

from trainkit import compat, fingerprint
from trainkit.data import rng
from trainkit.data import stream_state as stream_states
from trainkit.data.collate import Collate
from trainkit.data.fetch import ITEM, Fetched, Microbatch, collated
from trainkit.data.oddities import SampleKeeper, dropped_from, pickled
from trainkit.data.own_generators import OwnGenerators, OwnSeeding, States
from trainkit.data.sampler import RankSampler, Turns, cut, split_slice
from trainkit.data.stream_state import StreamState
from trainkit.data.workers import WorkerStatus
from trainkit.errors import InputError
from trainkit.tree import Tree

KEPT = 32  # samples of the first step, for `train.verify`, since a stream may not bear being read twice
_AT_ONCE = 4096  # items whose seeds are worked out together. A batch_size may be far above the stream's length


@dataclass
class EndOfStream:
    generators: States  # those of the stream's own that have drawn in this pass


_Item = tuple[int, Tree]  # a position and its sample


@dataclass
class StreamFetcher(IterableDataset):
    """Reads one epoch of a stream, from its beginning or a saved state, and yields the steps from `start` on.

    Each worker reads all of it too. They take turns at the steps, which keeps their order.
    """

    stream: IterableDataset
    collate: Collate
    sampler: RankSampler
    parts: int
    turns: Turns
    is_sharded: bool
    epoch: int
    start: int
    worker_status: WorkerStatus
    stream_state: StreamState | None  # at `start`
    keeper: SampleKeeper | None
    seeds_all: bool  # the global generators for each item, even if the stream doesn't seem to draw

    def __iter__(self) -> Iterator[Fetched | EndOfStream]:
        generators = untouched_generators(self.stream, self.is_sharded)
        before = generators.states()
        try:
            yield from self._steps()
            yield EndOfStream(generators.moved_from(before))
        except InputError as error:
            yield error
        self.worker_status.note_the_end()

    def _steps(self) -> Iterator[list[Microbatch]]:
        worker = torch.utils.data.get_worker_info()
        turn, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        compat.hide_worker_info()
        self._own = OwnSeeding()
        self._transforms = OwnGenerators(None if self.is_sharded else self.stream, of_transforms=True)
        wanted = self.sampler.batch_size
        if self.is_sharded:
            own = split_slice(wanted, self.sampler.rank, self.sampler.world_size)
            wanted = own.stop - own.start
        with rng.borrowed(), self._transforms.borrowed():
            stream, first_step = self._open()
        # The collate's draws follow those of the batch's last item, so that mustn't be the one that is read ahead.
        keeps_state = stream_states.has_state(stream) and not self.is_sharded and wanted > 1
        # A stream that resumes from its state wouldn't have the earlier items, which show whether it draws.
        key = (self.sampler.seed, self.epoch, self._position)
        self._seeding = rng.LazySeeding(*key, seeds_all=self.seeds_all or stream_states.has_state(stream))
        ahead: list[_Item] = []
        for step in itertools.count(first_step):
            with rng.borrowed(), self._transforms.borrowed(), self._own:
                batch, ahead = ahead + self._take(wanted - len(ahead)), []
                if not batch or (self.sampler.drop_last and len(batch) < wanted):
                    return
                if step < self.start or (step - self.start) % workers != turn:
                    continue
                kept = [pickled(sample) for _, sample in batch[:KEPT]] if self.keeper and step == self.start else []
                microbatches = self._local_batches(cut(batch, self.parts))
                microbatches[0].first_samples = list(filter(None, kept))
                if keeps_state and len(batch) == wanted and (state := stream_states.plain_state(stream)) is not None:
                    position, ahead = self._position, self._take(1)
                    next_item = stream_states.hash_of([sample for _, sample in ahead])
                    microbatches[0].stream_state = StreamState(state=state, position=position, next_item=next_item)
            yield microbatches

    def _open(self) -> tuple[Any, int]:
        """Give the stream to ask for its state, and the step that its items begin with."""
        if self.stream_state is not None:
            self._position = self.stream_state["position"]
            self._prepare(rng.seed_cpu, self._position, rng.derive(self.sampler.seed, self.epoch, self._position))
            if opened := stream_states.opened_at(self.stream, self.stream_state):
                stream, self._samples = opened
                return stream, self.start
        self._position = self.sampler.rank if self.is_sharded else 0
        self._samples = itertools.chain(self.stream)  # which calls __iter__ only once the generators are seeded
        return self.stream, 0

    def _take(self, count: int) -> list[_Item]:
        items: list[_Item] = []
        for start in range(0, count, _AT_ONCE):
            items += self._read(min(count - start, _AT_ONCE))
            if len(items) < start + _AT_ONCE:
                break
        return items

    def _read(self, count: int) -> list[_Item]:
        """Seed the generators before each of the next items. Shards number their items as if dealt out in turn."""
        stride = self.sampler.world_size if self.is_sharded else 1
        positions = range(self._position, self._position + count * stride, stride)
        seeds = rng.of_samples(self.sampler.seed, self.epoch, positions)
        self._position = positions.stop

        def read(seed: rng.Seeder) -> list[_Item]:
            seeding: Iterator[object] = map(seed, seeds)
            if self._transforms or self.worker_status.has_workers:
                seeding = map(functools.partial(self._prepare, seed), positions, seeds)
            return [(position, sample) for position, _, sample in zip(positions, seeding, self._samples)]

        items = self._seeding.read(read, seeds[-1], can_repeat=False)
        if len(items) < count and not self._seeding.seeds_all:  # the collate follows the item that didn't come
            rng.seed_python_and_numpy(seeds[len(items)])
        self.worker_status.note()
        return items

    def _prepare(self, seed_globals: rng.Seeder, position: int, seed: int) -> None:
        self.worker_status.note(position)
        seed_globals(seed)
        self._transforms.seed(seed)

    def _local_batches(self, microbatches: list[list[_Item]]) -> list[Microbatch]:
        """Collate each turn's local batches. They share no item, and draw and find what a real rank's would."""
        are_compared = not self.is_sharded and self.sampler.world_size > 1
        wholes = [(len(items), _digest(items) if are_compared else None) for items in microbatches]
        dealt = [[self._deal(items, rank) for items in microbatches] for rank in self.turns.ranks]
        by_turn = []
        for own in dealt:
            with rng.borrowed() if len(dealt) > 1 else contextlib.nullcontext():
                by_turn.append([self._collate(*local, *whole) for local, whole in zip(own, wholes)])
        return [local for local_batches in zip(*by_turn) for local in local_batches]

    def _deal(self, items: list[_Item], rank: int | None) -> tuple[list[_Item], bool]:
        """Give that rank's items, and whether they are a filler."""
        if self.is_sharded:
            return items, False
        own = items[split_slice(len(items), rank or 0, self.turns.size)]
        if own and rank is not None:
            return own, False
        filler = own or items[:1]
        return copy.deepcopy(filler) if len(self.turns.ranks) > 1 else filler, True

    def _collate(self, items: list[_Item], is_filler: bool, global_size: int, digest: str | None) -> Microbatch:
        positions, samples = map(list, zip(*items))
        spare = samples[0] if self.is_sharded else None
        collate = self._own.seeded(self.collate, rng.derive(self.sampler.seed, self.epoch, positions[-1]))
        batch = collated(collate, samples, positions, ITEM)
        microbatch = Microbatch(batch, [] if is_filler else positions, global_size, digest=digest, spare=spare)
        microbatch.dropped = dropped_from(batch, samples)
        return self.keeper.note(microbatch, samples) if self.keeper else microbatch


def untouched_generators(stream: IterableDataset, is_sharded: bool) -> OwnGenerators:
    """Give those that aren't seeded for each item, since they may decide the order, a split or the ranks' shards.

    They go on from epoch to epoch as in one plain process, also where a worker has read the stream.
    """
    return OwnGenerators(stream, of_transforms=None if is_sharded else False)


def _digest(items: list[_Item]) -> str:
    return fingerprint.sampled_digest([sample for _, sample in items])
