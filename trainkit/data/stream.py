"""Reading a stream and collating this rank's share of it, as fetch.py does for a data set with `__getitem__`."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from trainkit.comm import compat
from trainkit.data import bookmark as bookmarks
from trainkit.data import seeds, sketch
from trainkit.data.bookmark import Bookmark
from trainkit.data.collate import Collate
from trainkit.data.fetch import ITEM, Fetched, Minibatch, collated
from trainkit.data.sampler import RankSampler, cut, share_of
from trainkit.data.workers import Whereabouts
from trainkit.errors import InputError
from trainkit.tree import Tree


class _Item(NamedTuple):
    position: int
    sample: Tree


@dataclass
class StreamFetcher(IterableDataset):
    """Reads one epoch of a stream, from its beginning or a bookmark, and yields this rank's shares from step `start`.

    Each worker reads all of it too. They take turns at the steps, which keeps their order.
    """

    stream: IterableDataset
    collate: Collate
    sampler: RankSampler
    parts: int
    is_sharded: bool
    epoch: int
    start: int
    whereabouts: Whereabouts
    bookmark: Bookmark | None  # at `start`

    def __iter__(self) -> Iterator[Fetched]:
        try:
            yield from self._steps()
        except InputError as error:
            yield error
        self.whereabouts.note_the_end()

    def _steps(self) -> Iterator[list[Minibatch]]:
        worker = torch.utils.data.get_worker_info()
        turn, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        compat.hide_worker_info()
        wanted = self.sampler.batch_size
        if self.is_sharded:
            own = self._own(wanted)
            wanted = own.stop - own.start
        with seeds.borrowed():
            stream, items, first_step = self._open()
        # The collate's draws follow those of the batch's last item, so that mustn't be the one that is read ahead.
        is_marked = bookmarks.has_state(stream) and not self.is_sharded and wanted > 1
        ahead: list[_Item] = []
        for step in itertools.count(first_step):
            with seeds.borrowed():
                batch, ahead = ahead + list(itertools.islice(items, wanted - len(ahead))), []
                if not batch or (self.sampler.drop_last and len(batch) < wanted):
                    return
                if step < self.start or (step - self.start) % workers != turn:
                    continue
                minibatches = [self._minibatch(part) for part in cut(batch, self.parts)]
                if is_marked and len(batch) == wanted and (state := bookmarks.plain_state(stream)) is not None:
                    ahead = list(itertools.islice(items, 1))
                    next_item = bookmarks.hash_of([item.sample for item in ahead])
                    minibatches[0].bookmark = Bookmark(
                        state=state, position=batch[-1].position + 1, next_item=next_item
                    )
            yield minibatches

    def _open(self) -> tuple[Any, Iterator[_Item], int]:
        """The stream to ask for its state, its items, and the step that they begin with."""
        if self.bookmark is not None:
            self._seed(self.bookmark["position"])
            opened = bookmarks.opened_at(self.stream, self.bookmark)
            if opened:
                return opened[0], self._items(opened[1], self.bookmark["position"]), self.start
        return self.stream, self._items(self.stream, self.sampler.rank if self.is_sharded else 0), 0

    def _own(self, count: int) -> slice:
        return share_of(count, self.sampler.rank, self.sampler.world_size)

    def _seed(self, position: int) -> None:
        self.whereabouts.note(position)
        seeds.seed_cpu(seeds.derive(self.sampler.seed, self.epoch, position))

    def _items(self, samples: Any, first: int) -> Iterator[_Item]:
        """The generators are seeded before each item is drawn. Shards number their items as if dealt out in turn."""
        stride = self.sampler.world_size if self.is_sharded else 1
        self._seed(first)
        for position, sample in zip(itertools.count(first, stride), samples):
            self.whereabouts.note()
            yield _Item(position, sample)
            self._seed(position + stride)

    def _minibatch(self, items: list[_Item]) -> Minibatch:
        digest = spare = None
        if self.is_sharded:
            own, spare = items, items[0].sample
        else:
            own = items[self._own(len(items))]
            if self.sampler.world_size > 1:
                digest = sketch.digest([item.sample for item in items])
        read = own or items[:1]
        samples, positions = [item.sample for item in read], [item.position for item in read]
        batch = collated(self.collate, samples, positions, ITEM)
        return Minibatch(batch, [item.position for item in own], digest, spare)
