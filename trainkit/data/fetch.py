"""Reads the samples of a local batch and collates them, in a loader worker or else in the rank itself.

The generators are seeded for each sample, so that its augmentation is the same whoever reads it. A fetcher returns an
InputError and doesn't raise it, since DataLoader would put a traceback into its message.
"""

import contextlib
import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, TensorDataset

from trainkit import compat, fingerprint, tree
from trainkit.data import rng
from trainkit.data.collate import Collate, SampleError
from trainkit.data.collate import collate as default_collate
from trainkit.data.oddities import SampleKeeper, dropped_from
from trainkit.data.own_generators import OwnSeeding
from trainkit.data.rng import LazySeeding, Seeder
from trainkit.data.shared import SharedDataset
from trainkit.data.skips import BadSample
from trainkit.data.stream_state import StreamState
from trainkit.data.workers import WorkerStatus
from trainkit.errors import InputError, abbreviate, add_note
from trainkit.tree import Tree

AnyDataset: TypeAlias = Any  # with __len__ and __getitem__, or an IterableDataset
SAMPLE, ITEM = "dataset[{}]", "item {} of the stream"
COMPARED = 4  # samples of `__getitems__` that are also read singly, once
# Seeding would take longer than reading a sample from these.
_DRAW_NOTHING = (list, tuple, range, torch.Tensor, np.ndarray, TensorDataset, SharedDataset)


@dataclass
class Microbatch:
    """This rank's local batch of one microbatch."""

    batch: Tree
    index: list[int]  # the samples' positions in the data set; none for a filler
    global_size: int = 0  # the samples of this microbatch on all ranks
    is_uneven: bool = False  # skips or shards have left the ranks with unequal numbers of them
    digest: str | None = None  # of a stream that all ranks read: of the whole microbatch, for them to compare
    spare: Tree = None  # of a sharded stream: a sample to lend to a rank that has run out
    bad: tuple[BadSample, ...] = ()  # those that were left out of it
    is_empty: bool = False  # none was left, so there is no batch
    dropped: int = 0  # samples that are None, and that the collate has left out
    oddity: str = ""  # see `oddity_of`
    samples: Sequence[bytes] = ()  # pickled, now and then; see `SampleKeeper`
    first_samples: Sequence[bytes] = ()  # of a stream's first global batch, pickled
    stream_state: StreamState | None = None  # of a stream with a state: after the step that this one begins

    @property
    def is_filler(self) -> bool:
        return not self.index

    def copy(self, deep: bool = False) -> "Microbatch":
        """Copy it for a pass that isn't the last over it, since the user's code may change its batch in place.

        A `deep` copy also takes in the objects that have a `.to` and no `.clone`, as far as they can be copied.
        """
        return replace(self, batch=tree.map_leaves(functools.partial(_cloned, deep), self.batch))

    def pin_memory(self) -> "Microbatch":
        """Pin the batch. DataLoader calls this, and wouldn't look inside by itself."""
        return replace(self, batch=compat.pinned(self.batch))


def _cloned(deep: bool, leaf: Any) -> Any:
    """Copy a leaf, mostly by `clone`, which tensors and PyTorch Geometric's batches have."""
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    if isinstance(leaf, torch.Tensor) and torch.cuda.is_initialized() and leaf.is_pinned():
        return leaf  # moving it to the GPU copies it
    if callable(getattr(type(leaf), "clone", None)):
        return leaf.clone()
    if deep and callable(getattr(type(leaf), "to", None)):
        with contextlib.suppress(TypeError, RuntimeError, copy.Error):
            return copy.deepcopy(leaf)
    return leaf


class LocalBatch(NamedTuple):
    positions: list[int]
    draw_ids: list[int]  # these seed the draws; see sampler.py
    is_filler: bool
    global_size: int = 0


class Request(NamedTuple):
    """What to read for one step: a local batch of each microbatch."""

    epoch: int
    local_batches: list[LocalBatch]


Fetched = list[Microbatch] | InputError


def unwrap(fetched: Fetched) -> list[Microbatch]:
    if isinstance(fetched, InputError):
        raise fetched
    return fetched


class BatchedReader:
    """Reads a local batch with one call of `__getitems__`, where that gives what reading one by one would.

    It gives up for good on a data set that draws random numbers, or whose samples depend on their company.
    """

    def __init__(self) -> None:
        self._has_given_up = False
        self._has_compared = False

    def read(self, dataset: Any, positions: list[int], seed: int, own: OwnSeeding) -> list[Tree] | None:
        """Give the samples, or None where they must be read one by one. That also finds a sample that raises."""
        if self._has_given_up or not _reads_batches(dataset):
            return None
        rng.seed_cpu(seed)
        before = rng.Generators()
        generators = own.of(dataset)
        try:
            with generators.borrowed():
                states = generators.states()
                samples = dataset.__getitems__(list(positions))
                is_alike = isinstance(samples, list) and len(samples) == len(positions)
                is_alike = is_alike and self._equals_single_readings(dataset, positions, samples)
                is_alike = is_alike and not generators.moved_from(states)
        except Exception:
            return None
        self._has_given_up = not is_alike or before.have_drawn()
        return None if self._has_given_up else samples

    def _equals_single_readings(self, dataset: Any, positions: list[int], samples: list[Tree]) -> bool:
        """Compare with `__getitem__`, as a transform may pad to its batch, or a subclass override that alone."""
        if self._has_compared:
            return True
        for position, sample in zip(positions[:COMPARED], samples):
            single = dataset[position]
            if type(single) is not type(sample) or fingerprint.differing(
                fingerprint.of(single), fingerprint.of(sample)
            ):
                return False
        self._has_compared = len(positions) >= COMPARED
        return True


def _reads_batches(dataset: Any) -> bool:
    while isinstance(dataset, Subset):  # it has the method, but only passes the call on
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))


@dataclass
class MapFetcher(Dataset):
    """Reads and collates the steps of a data set with `__getitem__`."""

    dataset: AnyDataset
    collate: Collate
    seed: int
    worker_status: WorkerStatus
    keep_draws: bool = True  # leave the global generators as they were
    skips: bool = False  # leave out a sample that raises
    remedy: str = ""  # for one that is not left out
    keeper: SampleKeeper | None = None
    batched_reader: BatchedReader = field(default_factory=BatchedReader)
    seeding: LazySeeding = field(default_factory=LazySeeding)
    own: OwnSeeding = field(default_factory=OwnSeeding)

    def __getitem__(self, request: Request) -> Fetched:
        if self.own.epoch != request.epoch:  # the data set may have got other transforms
            self.own = OwnSeeding(request.epoch)
        borrows = self.keep_draws and self._may_draw and not self.worker_status.has_workers
        try:
            with rng.borrowed() if borrows else contextlib.nullcontext(), self.own:
                return [self._microbatch(request.epoch, local) for local in request.local_batches]
        except InputError as error:
            return error
        finally:
            self.worker_status.note()

    @property
    def _may_draw(self) -> bool:
        return type(self.dataset) not in _DRAW_NOTHING or self.collate is not default_collate

    def _microbatch(self, epoch: int, local: LocalBatch) -> Microbatch:
        """Read and collate a local batch. The collate's draws follow those of the last sample."""
        draws = type(self.dataset) not in _DRAW_NOTHING
        seeds = rng.of_samples(self.seed, epoch, local.draw_ids if draws else local.draw_ids[-1:])
        positions = local.positions
        self.worker_status.note(positions[0])
        bad: dict[int, BadSample] = {}
        samples = self.batched_reader.read(self.dataset, positions, seeds[-1], self.own) if draws else None
        if not draws:
            if self._may_draw:
                rng.seed_cpu(seeds[-1])
            samples, bad = self._one_by_one(positions, seeds, None)
        elif samples is None:
            samples, bad = self.seeding.read(functools.partial(self._one_by_one, positions, seeds), seeds[-1])
        if bad:
            positions = [position for place, position in enumerate(positions) if place not in bad]
        reported = () if local.is_filler else tuple(bad.values())  # by the rank that the sample belongs to
        if not samples:
            return Microbatch(None, [], bad=reported, is_empty=True)
        batch = collated(self.own.seeded(self.collate, seeds[-1]), samples, positions, SAMPLE)
        microbatch = Microbatch(batch, [] if local.is_filler else positions, local.global_size, bad=reported)
        microbatch.dropped = dropped_from(batch, samples)
        return self.keeper.note(microbatch, samples) if self.keeper else microbatch

    def _one_by_one(
        self, positions: list[int], seeds: Sequence[int], seed: Seeder | None
    ) -> tuple[list[Tree], dict[int, BadSample]]:
        """Give the samples that could be read, and the others by their place in the batch."""
        samples, bad = [], {}
        dataset, own = self.dataset, self.own
        is_in_a_worker = self.worker_status.has_workers
        for place, position in enumerate(positions):
            if is_in_a_worker:
                self.worker_status.note(position)
            if seed:
                seed(seeds[place])
            try:
                is_plain = not seed or own.has_none
                samples.append(dataset[position] if is_plain else own.read(dataset, position, seeds[place]))
            except Exception as error:
                if not self.skips:
                    raise _naming_the_sample(error, position, self.remedy)  # noqa: B904 (it is the same error)
                bad[place] = BadSample(position, f"{type(error).__name__}: {error}")
        return samples, bad


def collated(collate: Collate, samples: list[Tree], positions: list[int], name: str) -> Tree:
    try:
        return collate(samples)
    except StopIteration as error:
        raise _stopped(f"the collate of the samples {abbreviate(positions, limit=16)}") from error
    except SampleError as error:
        places = [place for place in error.places if place < len(positions)]
        lines = [f"Sample {place} of this batch is {name.format(positions[place])}." for place in places]
        raise InputError("\n".join([str(error), *lines])) from None


def _naming_the_sample(error: Exception, position: int, remedy: str) -> Exception:
    note = f"That was in reading sample {position}, {SAMPLE.format(position)}. {remedy}".rstrip()
    if isinstance(error, StopIteration):
        error = _stopped(SAMPLE.format(position))
    if type(error) is InputError:  # a job prints only its message
        error.args = (f"{error}\n{note}",)
    else:
        add_note(error, note)
    return error


def _stopped(what: str) -> RuntimeError:
    """Make an error in place of a StopIteration, which would end the pass without a word."""
    return RuntimeError(f"{what} raised StopIteration: a next() in it has run out.")
