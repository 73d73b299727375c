"""Reading samples and collating them. It runs in a loader worker, or in the rank itself where there are none.

A fetcher returns an InputError and doesn't raise it, since DataLoader would put a traceback into its message.
"""

import contextlib
import functools
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset

from trainkit import tree
from trainkit.comm import compat
from trainkit.comm.notices import warn_once
from trainkit.data import seeds, sketch
from trainkit.data.at_once import AtOnce
from trainkit.data.bookmark import Bookmark
from trainkit.data.collate import Collate, SampleError
from trainkit.data.drawing import Drawing, Seeder
from trainkit.data.shared import SharedDataset
from trainkit.data.skips import BadSample
from trainkit.data.workers import Whereabouts
from trainkit.errors import InputError, abbreviate, add_note
from trainkit.tree import Tree

AnyDataset: TypeAlias = Any  # with __len__ and __getitem__, or an IterableDataset
SAMPLE, ITEM = "dataset[{}]", "item {} of the stream"
SECOND_LOOKS = 8  # samples that a worker reads twice, to see whether the data set has a generator of its own
# Seeding would take longer than reading a sample from these.
_DRAW_NOTHING = (list, tuple, range, torch.Tensor, np.ndarray, TensorDataset, SharedDataset)


@dataclass
class Minibatch:
    """This rank's share of one minibatch."""

    batch: Tree
    index: list[int]  # the samples' positions in the data set; none for a filler
    digest: str | None = None  # of a stream that all ranks read: of the whole minibatch, for them to compare
    spare: Tree = None  # of a sharded stream: a sample to lend to a rank that has run out
    bad: tuple[BadSample, ...] = ()  # those that were left out of it
    is_empty: bool = False  # none was left, so there is no batch
    bookmark: Bookmark | None = None  # of a stream with a state: after the step that this one begins

    @property
    def is_filler(self) -> bool:
        return not self.index

    def copy(self) -> "Minibatch":
        """For a pass that isn't the last over it, since the user's code may change its batch in place."""
        return replace(self, batch=tree.map_leaves(_cloned, self.batch))

    def pin_memory(self) -> "Minibatch":
        """DataLoader calls this, and wouldn't look inside by itself."""
        return replace(self, batch=compat.pinned(self.batch))


def _cloned(leaf: Any) -> Any:
    """Tensors have the method, and so do PyTorch Geometric's batches."""
    return leaf.clone() if callable(getattr(type(leaf), "clone", None)) else leaf


class Share(NamedTuple):
    positions: list[int]
    tickets: list[int]  # these seed the draws; see sampler.py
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


@dataclass
class MapFetcher(Dataset):
    """For a data set with `__getitem__`."""

    dataset: AnyDataset
    collate: Collate
    seed: int
    whereabouts: Whereabouts
    keep_draws: bool = True  # leave the global generators as they were
    skips: bool = False  # leave out a sample that raises
    remedy: str = ""  # for one that is not left out
    second_looks: int = 0
    at_once: AtOnce = field(default_factory=AtOnce)
    drawing: Drawing = field(default_factory=Drawing)

    def __getitem__(self, request: Request) -> Fetched:
        try:
            with seeds.borrowed() if self.keep_draws else contextlib.nullcontext():
                return [self._minibatch(request.epoch, share) for share in request.shares]
        except InputError as error:
            return error
        finally:
            self.whereabouts.note()

    def _minibatch(self, epoch: int, share: Share) -> Minibatch:
        draws = type(self.dataset) not in _DRAW_NOTHING
        last_seed = seeds.derive(self.seed, epoch, share.tickets[-1])  # the collate's draws follow that sample's
        if not draws:
            seeds.seed_cpu(last_seed)
        self.whereabouts.note(share.positions[0])
        samples = self.at_once.read(self.dataset, share.positions, last_seed) if draws else None
        if samples is None:
            read = functools.partial(self._one_by_one, epoch, share)
            positions, samples, bad = self.drawing.read(read, last_seed) if draws else read(None)
        else:
            positions, bad = share.positions, []
        if share.is_filler:  # the rank that it belongs to reports it
            bad = []
        if not samples:
            return Minibatch(None, [], bad=tuple(bad), is_empty=True)
        batch = collated(self.collate, samples, positions, SAMPLE)
        if draws and self.second_looks:
            self._look_for_own_generator(epoch, positions)
        return Minibatch(batch, [] if share.is_filler else positions, bad=tuple(bad))

    def _one_by_one(
        self, epoch: int, share: Share, seed: Seeder | None
    ) -> tuple[list[int], list[Tree], list[BadSample]]:
        positions, samples, bad = [], [], []
        for position, ticket in zip(share.positions, share.tickets):
            try:
                samples.append(self._sample(epoch, position, ticket, seed) if seed else self.dataset[position])
                positions.append(position)
            except Exception as error:
                if not self.skips:
                    raise _naming_the_sample(error, position, self.remedy)  # noqa: B904 (it is the same error)
                bad.append(BadSample(position, f"{type(error).__name__}: {error}"))
        return positions, samples, bad

    def _sample(self, epoch: int, position: int, ticket: int, seed: Seeder = seeds.seed_cpu) -> Tree:
        self.whereabouts.note(position)
        seed(seeds.of_sample(self.seed, epoch, ticket))
        return self.dataset[position]

    def _look_for_own_generator(self, epoch: int, positions: list[int]) -> None:
        worker = torch.utils.data.get_worker_info()
        if worker is None or worker.id != 0:
            return
        for position in positions[: self.second_looks]:
            self.second_looks -= 1
            try:
                first, second = (sketch.sketch(self._sample(epoch, position, position)) for _ in range(2))
            except Exception:  # it has been read once, which is all that the run needs
                continue
            changed = sketch.differing(first, second)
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
