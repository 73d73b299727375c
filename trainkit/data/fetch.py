"""Reads the samples of a local batch and collates them, in a loader worker or else in the rank itself.

The generators are seeded for each sample, so that its augmentation is the same whoever reads it. A fetcher returns an
InputError and doesn't raise it, since DataLoader would put a traceback into its message.
"""

import contextlib
import copy
import functools
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, TensorDataset

from trainkit import compat, fingerprint, tree
from trainkit.comm.notices import warn_once
from trainkit.data import rng
from trainkit.data.collate import Collate, SampleError
from trainkit.data.rng import LazySeeding, Seeder
from trainkit.data.shared import SharedDataset
from trainkit.data.skips import BadSample
from trainkit.data.stream_state import StreamState
from trainkit.data.workers import WorkerStatus
from trainkit.errors import InputError, abbreviate, add_note
from trainkit.tree import Tree

AnyDataset: TypeAlias = Any  # with __len__ and __getitem__, or an IterableDataset
SAMPLE, ITEM = "dataset[{}]", "item {} of the stream"
ODDITIES = ("None", "rows")
COMPARED = 4  # samples of `__getitems__` that are also read singly, once
SECOND_LOOKS = 8  # samples that a worker reads twice, to see whether the data set has a generator of its own
# Seeding would take longer than reading a sample from these.
_DRAW_NOTHING = (list, tuple, range, torch.Tensor, np.ndarray, TensorDataset, SharedDataset)


@dataclass
class Microbatch:
    """This rank's local batch of one microbatch."""

    batch: Tree
    index: list[int]  # the samples' positions in the data set; none for a filler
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
        """For a pass that isn't the last over it, since the user's code may change its batch in place.

        A `deep` copy also takes in the objects that have a `.to` and no `.clone`, as far as they can be copied.
        """
        return replace(self, batch=tree.map_leaves(functools.partial(_cloned, deep), self.batch))

    def pin_memory(self) -> "Microbatch":
        """DataLoader calls this, and wouldn't look inside by itself."""
        return replace(self, batch=compat.pinned(self.batch))


def _cloned(deep: bool, leaf: Any) -> Any:
    """Tensors have the method, and so do PyTorch Geometric's batches."""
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

    def read(self, dataset: Any, positions: list[int], seed: int) -> list[Tree] | None:
        """None where they must be read one by one. That also finds a sample that raises."""
        if self._has_given_up or not _reads_batches(dataset):
            return None
        rng.seed_cpu(seed)
        before = rng.Generators()
        try:
            samples = dataset.__getitems__(list(positions))
            is_alike = isinstance(samples, list) and len(samples) == len(positions)
            is_alike = is_alike and self._equals_single_readings(dataset, positions, samples)
        except Exception:
            return None
        self._has_given_up = not is_alike or before.have_drawn()
        return None if self._has_given_up else samples

    def _equals_single_readings(self, dataset: Any, positions: list[int], samples: list[Tree]) -> bool:
        """A transform may pad to the longest of its batch, and a subclass may override `__getitem__` alone."""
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
    """For a data set with `__getitem__`."""

    dataset: AnyDataset
    collate: Collate
    seed: int
    worker_status: WorkerStatus
    keep_draws: bool = True  # leave the global generators as they were
    skips: bool = False  # leave out a sample that raises
    remedy: str = ""  # for one that is not left out
    keeper: "SampleKeeper | None" = None
    second_looks: int = 0
    batched_reader: BatchedReader = field(default_factory=BatchedReader)
    seeding: LazySeeding = field(default_factory=LazySeeding)

    def __getitem__(self, request: Request) -> Fetched:
        try:
            with rng.borrowed() if self.keep_draws else contextlib.nullcontext():
                return [self._microbatch(request.epoch, local) for local in request.local_batches]
        except InputError as error:
            return error
        finally:
            self.worker_status.note()

    def _microbatch(self, epoch: int, local: LocalBatch) -> Microbatch:
        """The collate's draws follow those of the last sample."""
        draws = type(self.dataset) not in _DRAW_NOTHING
        seeds = rng.of_samples(self.seed, epoch, local.draw_ids if draws else local.draw_ids[-1:])
        self.worker_status.note(local.positions[0])
        positions = local.positions
        bad: dict[int, BadSample] = {}
        samples = self.batched_reader.read(self.dataset, positions, seeds[-1]) if draws else None
        if not draws:
            rng.seed_cpu(seeds[-1])
            samples, bad = self._one_by_one(positions, seeds, None)
        elif samples is None:
            samples, bad = self.seeding.read(functools.partial(self._one_by_one, positions, seeds), seeds[-1])
        if bad:
            positions = [position for place, position in enumerate(positions) if place not in bad]
        reported = () if local.is_filler else tuple(bad.values())  # by the rank that the sample belongs to
        if not samples:
            return Microbatch(None, [], bad=reported, is_empty=True)
        batch = collated(self.collate, samples, positions, SAMPLE)
        if draws and self.second_looks:
            self._look_for_own_generator(epoch, positions)
        microbatch = Microbatch(batch, [] if local.is_filler else positions, bad=reported)
        microbatch.dropped = dropped_from(batch, samples)
        return self.keeper.note(microbatch, samples) if self.keeper else microbatch

    def _one_by_one(
        self, positions: list[int], seeds: Sequence[int], seed: Seeder | None
    ) -> tuple[list[Tree], dict[int, BadSample]]:
        """The samples that could be read, and the others by their place in the batch."""
        samples, bad = [], {}
        is_in_a_worker = self.worker_status.has_workers
        for place, position in enumerate(positions):
            if is_in_a_worker:
                self.worker_status.note(position)
            if seed:
                seed(seeds[place])
            try:
                samples.append(self.dataset[position])
            except Exception as error:
                if not self.skips:
                    raise _naming_the_sample(error, position, self.remedy)  # noqa: B904 (it is the same error)
                bad[place] = BadSample(position, f"{type(error).__name__}: {error}")
        return samples, bad

    def _sample(self, epoch: int, position: int) -> Tree:
        self.worker_status.note(position)
        rng.seed_cpu(*rng.of_samples(self.seed, epoch, [position]))
        return self.dataset[position]

    def _look_for_own_generator(self, epoch: int, positions: list[int]) -> None:
        worker = torch.utils.data.get_worker_info()
        if worker is None or worker.id != 0:
            return
        for position in positions[: self.second_looks]:
            self.second_looks -= 1
            try:
                first, second = (fingerprint.of(self._sample(epoch, position)) for _ in range(2))
            except Exception:  # it has been read once, which is all that the run needs
                continue
            changed = fingerprint.differing(first, second)
            if changed:
                warn_once(
                    f"{changed[0]} draws from a generator of its own. Each loader worker starts from a copy of it, so "
                    "the same draws come again in every epoch and worker, and on every rank that seeds it alike. "
                    "Use the global generators (torch.rand, np.random, random), which are seeded for each sample.",
                    about="own generator",
                )


def collated(collate: Collate, samples: list[Tree], positions: list[int], name: str) -> Tree:
    try:
        return collate(samples)
    except StopIteration as error:
        raise _stopped(f"the collate of the samples {abbreviate(positions, limit=16)}") from error
    except SampleError as error:
        places = [place for place in error.places if place < len(positions)]
        lines = [f"Sample {place} of this batch is {name.format(positions[place])}." for place in places]
        raise InputError("\n".join([str(error), *lines])) from None


def oddity_of(batch: Tree, samples: list[Tree]) -> str:
    """Name a sign that the collate may have dropped or added rows, which is a reason to verify the loss."""
    if type(None) in map(type, samples):
        return "None"
    return "" if _rows_of(batch) in (None, len(samples)) else "rows"


def _rows_of(batch: Tree) -> int | None:
    """Give the length of the batch's first array, or else of its first list."""
    while fields := tree.fields(batch):
        batch = next(filter(_is_an_array, fields.values()), next(iter(fields.values())))
    return len(batch) if isinstance(batch, list) or _is_an_array(batch) else None


def _is_an_array(value: object) -> bool:
    return isinstance(value, (torch.Tensor, np.ndarray)) and value.ndim > 0 and not getattr(value, "is_nested", False)


def dropped_from(batch: Tree, samples: list[Tree]) -> int:
    """Count the samples that are None, if the batch has a row for each of the others."""
    nones = list(map(type, samples)).count(type(None))
    return nones if nones and _rows_of(batch) == len(samples) - nones else 0


def pickled(sample: Tree) -> bytes:
    """Give nothing for one that can't be pickled. A view is cloned, since pickle would take all of its base."""
    with contextlib.suppress(Exception):
        return pickle.dumps(tree.map_tensors(torch.clone, sample))
    return b""


class SampleKeeper:
    """Gives `train.verify` the samples of the first local batch that shows each oddity."""

    def __init__(self) -> None:
        self._seen = {""}

    def note(self, local: Microbatch, samples: list[Tree]) -> Microbatch:
        local.oddity = "" if local.is_filler else oddity_of(local.batch, samples)
        if local.oddity not in self._seen:
            self._seen.add(local.oddity)
            local.samples = list(filter(None, map(pickled, samples)))
        return local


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
    """A StopIteration that got out would end the pass without a word."""
    return RuntimeError(f"{what} raised StopIteration: a next() in it has run out.")
