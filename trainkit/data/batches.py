"""`Batches`: the run of global batches, and a position in it. `Loader` and the training loop both stand on it."""

from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from trainkit.comm import world
from trainkit.comm.calls import Call, user_line
from trainkit.comm.exchange import exchange_values
from trainkit.comm.objects import broadcast
from trainkit.data.collate import Collate
from trainkit.data.fetch import AnyDataset, MapFetcher, Minibatch, Request, Share, StreamFetcher, unwrap
from trainkit.data.sampler import Costs, RankSampler, cut, global_batches, own_share, require_count, steps_in
from trainkit.data.workers import loader_options
from trainkit.errors import InputError, rank_table

SAME_STREAM = (
    "If it shards itself by rank, declare that: Loader(..., sharded=True), or `sharded = True` on a recipe's data set. "
    "Otherwise seed its shuffling and augmentation alike on all ranks, and sort any listing of files."
)
Steps = Iterator[list[Minibatch]]


def _refuse(problem: str) -> None:
    raise InputError(problem)


class Batches:
    """Each step is a list of this rank's minibatches, equally many on all ranks and not yet on the device.

    A global batch is cut into `parts` minibatches at most. With `keep_draws`, reading leaves the global generators
    as they were. `on_difference` hears if the ranks read different items from a stream.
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
        parts: int = 1,
        keep_draws: bool = True,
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
        length = 0 if self.is_stream else len(dataset)
        self.sampler = RankSampler(
            length, batch_size, shuffle=shuffle, seed=seed, drop_last=drop_last, cost=cost, max_cost=max_cost
        )
        if sharded and not (self.is_stream and batch_size >= self.sampler.world_size):
            raise InputError(
                "sharded=True is for an IterableDataset, with a batch_size of at least the number of ranks."
            )
        self.dataset = dataset
        self.collate = collate
        self.is_sharded = sharded
        self.workers = workers
        self.parts = parts
        self.on_difference = on_difference
        self.epoch = 0
        self.step = 0  # within the epoch
        self._keep_draws = keep_draws
        self._options = loader_options(workers, device, options or {})
        self._requests = _Requests()
        self._torch_loader: DataLoader | None = None
        self._streams_epoch = 0  # as we last set it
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
        self._next = None

    def seek(self, epoch: int, step: int = 0) -> None:
        self.epoch = epoch
        self.step = step
        self.close()

    def close(self) -> None:
        """End the workers of `peek`, which would take seconds to go if the garbage collector found them."""
        self._reader = self._next = None

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "step": self.step}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.seek(state["epoch"], state["step"])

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
        return self._read_stream() if self.is_stream else self._read_map()

    def _read_map(self) -> Steps:
        epoch = self.epoch
        self._requests.source = (
            self._request(epoch, batch) for batch in global_batches(self.sampler, epoch, self.step)
        )
        if self._torch_loader is None:
            self._fetcher = MapFetcher(self.dataset, self.collate, self.sampler.seed, self._keep_draws)
            self._fetcher.looks_twice = self.sampler.rank == 0
            self._torch_loader = DataLoader(self._fetcher, sampler=self._requests, **self._options)
        else:
            self._fetcher.looks_twice = False
        return map(unwrap, self._torch_loader)

    def _request(self, epoch: int, batch: list[int]) -> Request:
        shares = []
        for minibatch in cut(batch, self.parts):
            own = own_share(self.sampler, minibatch)
            shares.append(Share(own or minibatch[:1], is_filler=not own))
        return Request(epoch, shares)

    def _read_stream(self) -> Steps:
        self._tell_the_stream_its_epoch()
        fetcher = StreamFetcher(
            self.dataset, self.collate, self.sampler, self.parts, self.is_sharded, self.epoch, self.step
        )
        options: dict[str, Any] = self._options | {"persistent_workers": False}  # each pass has its own fetcher
        steps = map(unwrap, DataLoader(fetcher, **options))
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
