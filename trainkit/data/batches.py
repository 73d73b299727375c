"""`Batches` steps through a data set's global batches, and gives this rank its part of each.

It keeps the position, which is the same on all ranks and so can be resumed on any number of them. The sampler says what
to read, and a fetcher reads it, under torch's DataLoader. Where ranks could fall out of step, as at the end of a stream
or after a bad sample, uneven_inputs.py has them agree. `Loader` and the training loop both stand on this class.
"""

from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch.utils.data import IterableDataset

from trainkit import world
from trainkit.comm.calls import Call
from trainkit.comm.callsite import user_line
from trainkit.comm.context import context
from trainkit.comm.group import Group
from trainkit.data import uneven_inputs
from trainkit.data.collate import Collate
from trainkit.data.fetch import (
    ITEM,
    SAMPLE,
    AnyDataset,
    Fetched,
    LocalBatch,
    MapFetcher,
    Microbatch,
    Request,
    unwrap,
)
from trainkit.data.oddities import SampleKeeper
from trainkit.data.own_generators import OwnSeeding, States
from trainkit.data.sampler import (
    Costs,
    RankSampler,
    Turns,
    cut,
    global_batches,
    is_uneven,
    local_batch,
    require_count,
    steps_in,
)
from trainkit.data.skips import BadSample
from trainkit.data.stream import EndOfStream, StreamFetcher, untouched_generators
from trainkit.data.stream_state import StreamState
from trainkit.data.uneven_inputs import Steps
from trainkit.data.workers import MAX_WORKERS, Workers, WorkerStatus
from trainkit.errors import InputError

SHARDED = "sharded=True is for an IterableDataset, with a batch_size of at least the number of ranks."


class Batches:
    """Each step is a list of this rank's microbatches, equally many on all ranks and not yet on the device.

    A global batch is cut into `parts` microbatches at most. With `keep_draws`, reading leaves the global generators
    as they were. `on_difference` hears if the ranks read different items from a stream.
    With `skips`, samples that raise are left out and listed in `bad`, and a step may be left with no microbatch.
    With `keeps_samples`, a few microbatches also hold their samples, for `train.verify`.
    With `virtual`, a step has a local batch of each microbatch for each of those turns.
    `get_group` is called only where the ranks must talk, and `members` are that group's, unless it has all ranks.
    The other arguments are `Loader`'s.
    """

    def __init__(
        self,
        dataset: AnyDataset,
        batch_size: int,
        *,
        get_group: Callable[[], Group],
        collate: Collate,
        shuffle: bool,
        seed: int,
        workers: int,
        cost: Costs | None,
        max_cost: float | None,
        sharded: bool,
        device: torch.device,
        members: list[int] | None = None,
        drop_last: bool = False,
        weights: Costs | None = None,
        parts: int = 1,
        virtual: Turns | None = None,
        keep_draws: bool = True,
        skips: bool = False,
        keeps_samples: bool = False,
        bad_sample_remedy: str = "",
        on_difference: Callable[[str], None] = uneven_inputs.refuse,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        require_count(workers, "workers", least=0)
        if workers > MAX_WORKERS:
            raise InputError(f"workers can't be {workers}. Each is a process, and a rank may have {MAX_WORKERS}.")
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
            rank=members.index(world.current().rank) if members else None,
            world_size=len(members) if members else None,
        )
        if sharded and not (self.is_stream and batch_size >= len(members or range(world.current().size))):
            raise InputError(SHARDED)
        self.get_group = get_group
        self.members = members
        self.dataset = dataset
        self.collate = collate
        self.is_sharded = sharded
        self.workers = workers
        self.parts = parts
        self.virtual = virtual
        self.on_difference = on_difference
        self.epoch = 0
        self.step = 0  # within the epoch
        self.bad: list[BadSample] = []  # all ranks', of the step that was read last
        self._worker_status = WorkerStatus(workers, ITEM if self.is_stream else SAMPLE)
        self._fetcher = MapFetcher(dataset, collate, seed, self._worker_status, keep_draws, skips, bad_sample_remedy)
        self._fetcher.keeper = SampleKeeper() if keeps_samples else None
        self._device = device
        self._options = dict(options or {})
        self._requests = _Requests()
        self._map_workers: Workers | None = None
        self._streams_epoch = 0  # as we last set it
        self._stream_state: StreamState | None = None  # at the position
        self._next_stream_state: StreamState | None = None  # after the step that was read last
        self._generators: States = {}  # a stream's own, as the last epoch left them
        self._next_generators: States = {}  # and as this one did
        self._seeds_all_in: int | None = None  # an epoch of a stream that was begun without `LazySeeding`
        self._reader: Steps | None = None
        self._next: list[Microbatch] | None = None

    @property
    def turns(self) -> Turns:
        return self.virtual or Turns(self.sampler.world_size, [self.sampler.rank])

    def replace_dataset(self, dataset: AnyDataset) -> None:
        """Read another data set, of the same kind and length, from the next pass on."""
        is_stream = isinstance(dataset, IterableDataset)
        if is_stream != self.is_stream or not (is_stream or len(dataset) == self.sampler.n):
            raise InputError(
                "a loader's data set can be replaced only by one of its kind and length. Make a new Loader."
            )
        self.dataset = dataset
        self._map_workers = None

    # ---- The position ----

    def peek(self) -> list[Microbatch] | None:
        """Give the step at the position, again and again until `advance`, or None at the end of the epoch."""
        if self._reader is None:
            self._reader = self.read()
        if self._next is None:
            self._next = next(self._reader, None)
        return self._next

    def advance(self) -> None:
        self.step += 1
        self._stream_state = self._next_stream_state
        self._next = None

    def seek(self, epoch: int, step: int = 0) -> None:
        if (epoch, step) != (self.epoch, self.step):
            self._stream_state = None
        if epoch != self.epoch:
            self._generators = self._next_generators
        self.epoch = epoch
        self.step = step
        self.close()

    def close(self) -> None:
        """End the workers of `peek`, which would take seconds to go if the garbage collector found them."""
        self._reader = self._next = None
        self._worker_status.forget()

    def state_dict(self) -> dict[str, Any]:
        position: dict[str, Any] = {"epoch": self.epoch, "step": self.step}
        if self.is_stream and self._seeds_all_in != self.epoch:
            position["lazy_seeding"] = True
        if self._generators and not self.is_sharded:
            position["generators"] = self._generators
        return position | {"stream": self._stream_state} if self._stream_state else position

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.seek(state["epoch"], state["step"])
        self._seeds_all_in = self.epoch if self.step and "lazy_seeding" not in state else None
        self._stream_state = state.get("stream") if self.is_stream and not self.is_sharded else None
        if self.is_stream and not self.is_sharded:
            self._generators = state.get("generators", {})
            self._hand_the_stream(self._generators)

    def _hand_the_stream(self, generators: States) -> None:
        self._next_generators = generators
        if generators:
            untouched_generators(self.dataset, self.is_sharded).restore(generators)

    def steps_in(self, epoch: int) -> int | None:
        """Count an epoch's steps, or give None for a stream that doesn't say."""
        if not self.is_stream:
            return steps_in(self.sampler, epoch)
        if self.is_sharded or not isinstance(self.dataset, Sized):
            return None
        try:
            whole, rest = divmod(len(self.dataset), self.sampler.batch_size)
        except TypeError:  # torch's ChainDataset and data pipes find out only now that they have no length
            return None
        return whole + 1 if rest and not self.sampler.drop_last else whole

    def will_be_uneven(self, epoch: int, start: int) -> bool:
        """Tell whether the plan gives the ranks unequal numbers of samples, in a step from `start` on."""
        sampler, ranks = self.sampler, self.sampler.world_size
        if not self.is_stream:
            return any(is_uneven(sampler, batch) for batch in global_batches(sampler, epoch, start))
        has_a_rest = self.steps_in(epoch) is not None and not sampler.drop_last
        return has_a_rest and len(self.dataset) % sampler.batch_size % ranks > 0

    # ---- Reading ----

    def read(self) -> Steps:
        """Give the steps from the position to the end of the epoch, without moving the position."""
        self._worker_status.forget()
        return self._read_stream() if self.is_stream else self._read_map()

    def _read_map(self) -> Steps:
        epoch = self.epoch
        self._requests.source = (
            self._request(epoch, batch) for batch in global_batches(self.sampler, epoch, self.step)
        )
        self._fetcher.own = OwnSeeding()  # it knows objects by their ids, which a spawned worker's copies don't have
        if self._map_workers is None:
            self._fetcher.dataset = self.dataset
            self._map_workers = Workers(self._fetcher, self.workers, self._device, self._options, self._requests)
        steps = self._watched(iter(self._map_workers))
        return map(self._without_bad_samples, steps) if self._fetcher.skips else steps

    def _watched(self, fetching: Iterator[Fetched | EndOfStream]) -> Steps:
        """Yield the steps, while the watchdog can tell what the workers are reading and an error names a dead one."""
        while True:
            context.loading = self._worker_status.busy if self.workers else None
            try:
                fetched = next(fetching, None)
            except Exception as error:
                self.blame_a_dead_worker(error)
                raise
            finally:
                context.loading = None
                context.batches_loaded += 1
            if fetched is None:
                self._worker_status.forget()
                return
            if isinstance(fetched, EndOfStream):
                self._hand_the_stream(fetched.generators)
                continue
            microbatches = unwrap(fetched)
            self._next_stream_state = microbatches[0].stream_state
            yield microbatches

    def blame_a_dead_worker(self, error: Exception) -> None:
        """Name a dead worker. torch raises for one wherever the rank is, in words that may be those of a lost peer."""
        if isinstance(error, (OSError, EOFError)):
            self._worker_status.await_a_death()
        dead = self._worker_status.dead() if isinstance(error, (RuntimeError, OSError, EOFError)) else ""
        if dead:
            self._worker_status.forget()
            raise RuntimeError(dead) from error

    def _without_bad_samples(self, step: list[Microbatch]) -> list[Microbatch]:
        kept, self.bad = uneven_inputs.without_bad_samples(self.get_group(), self.turns.by_microbatch(step))
        return kept

    def _request(self, epoch: int, batch: list[int]) -> Request:
        size, ranks = self.turns
        local_batches = []
        for microbatch in cut(batch, self.parts):
            for rank in ranks:
                own = local_batch(self.sampler, microbatch, rank or 0, size)
                draw_ids = own or microbatch[:1]
                positions = draw_ids if self.sampler.weights is None else [each % self.sampler.n for each in draw_ids]
                local_batches.append(LocalBatch(positions, draw_ids, rank is None or not own, len(microbatch)))
        return Request(epoch, local_batches)

    def _read_stream(self) -> Steps:
        if self.is_sharded and self.sampler.batch_size < self.sampler.world_size:
            raise InputError(SHARDED)
        self._tell_the_stream_its_epoch()
        ours = self.sampler
        sampler = RankSampler(  # with its place spelt out, since a spawned worker couldn't look the world up
            0, ours.batch_size, seed=ours.seed, drop_last=ours.drop_last, rank=ours.rank, world_size=ours.world_size
        )
        fetcher = StreamFetcher(
            self.dataset,
            self.collate,
            sampler,
            self.parts,
            self.turns,
            self.is_sharded,
            self.epoch,
            self.step,
            self._worker_status,
            self._stream_state,
            self._fetcher.keeper,
            self._seeds_all_in == self.epoch,
        )
        options: dict[str, Any] = self._options | {"persistent_workers": False}  # each pass has its own fetcher
        steps = self._watched(iter(Workers(fetcher, self.workers, self._device, options)))
        call = Call("the next batch of a stream", user_line())
        if self.is_sharded:
            return uneven_inputs.evened_out(self.get_group, call, steps, self.collate)
        return uneven_inputs.compared(self.get_group, call, steps, self.step, self.on_difference)

    def _tell_the_stream_its_epoch(self) -> None:
        """Call `set_epoch`, by which Hugging Face's streams shuffle, unless the user has set the stream's epoch."""
        is_ours_to_set = getattr(self.dataset, "epoch", self._streams_epoch) in (self._streams_epoch, None)
        if hasattr(self.dataset, "set_epoch") and is_ours_to_set and self.epoch != self._streams_epoch:
            self.dataset.set_epoch(self.epoch)
            self._streams_epoch = self.epoch


class _Requests:
    """DataLoader's sampler. It stays the same object from pass to pass, so that workers can persist."""

    source: Iterator[Request]

    def __iter__(self) -> Iterator[Request]:
        return self.source
