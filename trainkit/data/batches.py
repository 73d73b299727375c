"""`Batches`: the run of global batches, and a position in it. `Loader` and the training loop both stand on it."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from trainkit.comm import world
from trainkit.comm.calls import Call, user_line
from trainkit.comm.exchange import exchange_values
from trainkit.comm.objects import broadcast
from trainkit.comm.scope import scope
from trainkit.data.bookmark import Bookmark
from trainkit.data.collate import Collate
from trainkit.data.fetch import (
    ITEM,
    SAMPLE,
    SECOND_LOOKS,
    AnyDataset,
    Fetched,
    MapFetcher,
    Minibatch,
    Request,
    Share,
    unwrap,
)
from trainkit.data.sampler import Costs, RankSampler, cut, global_batches, own_share, require_count, steps_in
from trainkit.data.skips import BadSample
from trainkit.data.stream import StreamFetcher
from trainkit.data.workers import Whereabouts, loader_options
from trainkit.errors import InputError, rank_table

SAME_STREAM = (
    "If it shards itself by rank, declare that: Loader(..., sharded=True), or `sharded = True` on a recipe's data set. "
    "Otherwise seed its shuffling and augmentation alike on all ranks, and sort any listing of files."
)
SHARDED = "sharded=True is for an IterableDataset, with a batch_size of at least the number of ranks."
Steps = Iterator[list[Minibatch]]


def _refuse(problem: str) -> None:
    raise InputError(problem)


class Batches:
    """Each step is a list of this rank's minibatches, equally many on all ranks and not yet on the device.

    A global batch is cut into `parts` minibatches at most. With `keep_draws`, reading leaves the global generators
    as they were. `on_difference` hears if the ranks read different items from a stream.
    With `skips`, samples that raise are left out and listed in `bad`, and a step may be left with no minibatch.
    The other arguments are `Loader`'s.
    """

    def __init__(
        self,
        dataset: AnyDataset,
        batch_size: int,
        *,
        collate: Collate,
        shuffle: bool,
        seed: int,
        workers: int,
        cost: Costs | None,
        max_cost: float | None,
        sharded: bool,
        device: torch.device,
        drop_last: bool = False,
        weights: Costs | None = None,
        parts: int = 1,
        keep_draws: bool = True,
        skips: bool = False,
        bad_sample_remedy: str = "",
        on_difference: Callable[[str], None] = _refuse,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        require_count(workers, "workers", least=0)
        self.is_stream = isinstance(dataset, IterableDataset)
        if not self.is_stream and not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise InputError(
                f"a data set needs __len__ and __getitem__, or is an IterableDataset; not {type(dataset).__name__}."
            )
        if self.is_stream and cost is not None:
            raise InputError("cost needs a data set with __getitem__; a stream has none.")
        if self.is_stream and weights is not None:
            raise InputError("weights need a data set with __getitem__; a stream has none.")
        length = 0 if self.is_stream else len(dataset)
        self.sampler = RankSampler(
            length,
            batch_size,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            cost=cost,
            max_cost=max_cost,
            weights=weights,
        )
        if sharded and not (self.is_stream and batch_size >= world.current().size):
            raise InputError(SHARDED)
        self.dataset = dataset
        self.collate = collate
        self.is_sharded = sharded
        self.workers = workers
        self.parts = parts
        self.on_difference = on_difference
        self.epoch = 0
        self.step = 0  # within the epoch
        self.bad: list[BadSample] = []  # all ranks', of the step that was read last
        self._whereabouts = Whereabouts(workers, ITEM if self.is_stream else SAMPLE)
        self._fetcher = MapFetcher(dataset, collate, seed, self._whereabouts, keep_draws, skips, bad_sample_remedy)
        self._options = loader_options(workers, device, options or {})
        self._requests = _Requests()
        self._torch_loader: DataLoader | None = None
        self._streams_epoch = 0  # as we last set it
        self._bookmark: Bookmark | None = None  # at the position
        self._next_bookmark: Bookmark | None = None  # after the step that was read last
        self._reader: Steps | None = None
        self._next: list[Minibatch] | None = None

    # ---- The position ----

    def peek(self) -> list[Minibatch] | None:
        """The step at the position, again and again until `advance`; None at the end of the epoch."""
        if self._reader is None:
            self._reader = self.read()
        if self._next is None:
            self._next = next(self._reader, None)
        return self._next

    def advance(self) -> None:
        self.step += 1
        self._bookmark = self._next_bookmark
        self._next = None

    def seek(self, epoch: int, step: int = 0) -> None:
        if (epoch, step) != (self.epoch, self.step):
            self._bookmark = None
        self.epoch = epoch
        self.step = step
        self.close()

    def close(self) -> None:
        """End the workers of `peek`, which would take seconds to go if the garbage collector found them."""
        self._reader = self._next = None
        self._whereabouts.forget()

    def state_dict(self) -> dict[str, Any]:
        position = {"epoch": self.epoch, "step": self.step}
        return position | {"stream": self._bookmark} if self._bookmark else position

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.seek(state["epoch"], state["step"])
        self._bookmark = state.get("stream") if self.is_stream and not self.is_sharded else None

    def steps_in(self, epoch: int) -> int | None:
        """None for a stream that doesn't say."""
        if not self.is_stream:
            return steps_in(self.sampler, epoch)
        if self.is_sharded or not isinstance(self.dataset, Sized):
            return None
        try:
            whole, rest = divmod(len(self.dataset), self.sampler.batch_size)
        except TypeError:  # torch's ChainDataset and data pipes find out only now that they have no length
            return None
        return whole + 1 if rest and not self.sampler.drop_last else whole

    # ---- Reading ----

    def read(self) -> Steps:
        """The steps from the position to the end of the epoch. It doesn't move the position."""
        self._whereabouts.forget()
        return self._read_stream() if self.is_stream else self._read_map()

    def _read_map(self) -> Steps:
        epoch = self.epoch
        self._requests.source = (
            self._request(epoch, batch) for batch in global_batches(self.sampler, epoch, self.step)
        )
        is_first_pass = self._torch_loader is None
        self._fetcher.second_looks = SECOND_LOOKS if is_first_pass and self.sampler.rank == 0 else 0
        if self._torch_loader is None:
            self._fetcher.dataset = self.dataset
            self._torch_loader = DataLoader(self._fetcher, sampler=self._requests, **self._options)
        steps = self._watched(iter(self._torch_loader))
        return map(self._without_bad_samples, steps) if self._fetcher.skips else steps

    def _watched(self, fetching: Iterator[Fetched]) -> Steps:
        """The watchdog can tell what the workers are reading, and an error says if one of them has died."""
        while True:
            scope.loading = self._whereabouts.busy
            try:
                fetched = next(fetching, None)
            except Exception as error:
                self.blame_a_dead_worker(error)
                raise
            finally:
                scope.loading = None
            if fetched is None:
                self._whereabouts.forget()
                return
            yield unwrap(fetched)

    def blame_a_dead_worker(self, error: Exception) -> None:
        """torch raises for one wherever the rank happens to be, in words that may be those of a lost peer."""
        if isinstance(error, (OSError, EOFError)):
            self._whereabouts.await_a_death()
        dead = self._whereabouts.dead() if isinstance(error, (RuntimeError, OSError, EOFError)) else ""
        if dead:
            self._whereabouts.forget()
            raise RuntimeError(dead) from error

    def _without_bad_samples(self, minibatches: list[Minibatch]) -> list[Minibatch]:
        """A minibatch with nothing left on any rank is dropped. Otherwise a rank with nothing borrows a filler."""
        own = [(minibatch.bad, minibatch.is_filler, minibatch.is_empty) for minibatch in minibatches]
        everyone = exchange_values(world.group(), Call("the next batch of a loader that skips"), own)
        self.bad = []
        kept = []
        for minibatch, by_rank in zip(minibatches, zip(*everyone)):
            bad, is_filler, is_empty = zip(*by_rank)
            self.bad += [sample for samples in bad for sample in samples]
            if all(is_filler):
                continue
            if any(is_empty):
                lent = broadcast(minibatch.batch, src=is_filler.index(False))
                minibatch = Minibatch(lent, []) if minibatch.is_empty else minibatch
            kept.append(minibatch)
        return kept

    def _request(self, epoch: int, batch: list[int]) -> Request:
        shares = []
        for minibatch in cut(batch, self.parts):
            own = own_share(self.sampler, minibatch)
            tickets = own or minibatch[:1]
            shares.append(Share([ticket % self.sampler.n for ticket in tickets], tickets, is_filler=not own))
        return Request(epoch, shares)

    def _read_stream(self) -> Steps:
        if self.is_sharded and self.sampler.batch_size < self.sampler.world_size:
            raise InputError(SHARDED)
        self._tell_the_stream_its_epoch()
        sampler = copy.copy(self.sampler)  # a spawned worker couldn't look the world up
        sampler.rank, sampler.world_size = sampler.rank, sampler.world_size
        fetcher = StreamFetcher(
            self.dataset,
            self.collate,
            sampler,
            self.parts,
            self.is_sharded,
            self.epoch,
            self.step,
            self._whereabouts,
            self._bookmark,
        )
        options: dict[str, Any] = self._options | {"persistent_workers": False}  # each pass has its own fetcher
        steps = self._watched(iter(DataLoader(fetcher, **options)))
        call = Call("the next batch of a stream", user_line())
        return self._evened_out(call, steps) if self.is_sharded else self._compared(call, steps)

    def _tell_the_stream_its_epoch(self) -> None:
        """Such as Hugging Face's, which shuffles by it. One whose epoch the user has set is left alone."""
        is_ours_to_set = getattr(self.dataset, "epoch", self._streams_epoch) in (self._streams_epoch, None)
        if hasattr(self.dataset, "set_epoch") and is_ours_to_set and self.epoch != self._streams_epoch:
            self.dataset.set_epoch(self.epoch)
            self._streams_epoch = self.epoch

    def _compared(self, call: Call, steps: Steps) -> Steps:
        """Each rank reads the whole stream, and all must find the same items in the same order."""
        number = self.step
        while True:
            number += 1
            minibatches = next(steps, [])
            own = f"items with the hash {minibatches[0].digest}" if minibatches else "no more items"
            seen = exchange_values(world.group(), call, (own, [minibatch.digest for minibatch in minibatches]))
            if any(each != seen[0] for each in seen):
                table = rank_table({rank: words for rank, (words, _) in enumerate(seen)})
                problem = f"the ranks read different items from the stream: in batch {number},\n{table}\n{SAME_STREAM}"
                if len({len(digests) for _, digests in seen}) > 1:  # they can't go on together
                    _refuse(problem)
                self.on_difference(problem)
            if not minibatches:
                return
            self._next_bookmark = minibatches[0].bookmark
            yield minibatches

    def _evened_out(self, call: Call, steps: Steps) -> Steps:
        """Shards end at different times. A rank that has run out borrows fillers until all have."""
        while True:
            minibatches: list[Minibatch] = next(steps, [])
            counts = exchange_values(world.group(), call, len(minibatches))
            most = max(counts)
            if most == 0:
                return
            if min(counts) < most:
                spare = broadcast(minibatches[0].spare if minibatches else None, src=counts.index(most))
                while len(minibatches) < most:
                    minibatches.append(Minibatch(self.collate([spare]), []))
            yield minibatches


class _Requests:
    """DataLoader's sampler. It stays the same object from pass to pass, so that workers can persist."""

    source: Iterator[Request]

    def __iter__(self) -> Iterator[Request]:
        return self.source
