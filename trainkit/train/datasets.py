"""Asks the recipe for its data sets, checks that all ranks have the same ones, and turns them into `Batches`.

Training takes one data set. Evaluation takes one, or several with names.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sized
from typing import NamedTuple

import torch
from torch.utils.data import ChainDataset, IterableDataset

from trainkit.comm.calls import Call
from trainkit.comm.group import Group
from trainkit.comm.handshake import require_same
from trainkit.data import rng
from trainkit.data.batches import Batches
from trainkit.data.checks import data_problem
from trainkit.data.collate import collate
from trainkit.data.fetch import AnyDataset
from trainkit.errors import InputError
from trainkit.parallel.replica_check import stop_or_warn
from trainkit.train.config import Settings
from trainkit.train.recipe import Recipe, defines
from trainkit.train.virtual_ranks import turns_of

_SKIP_REMEDY = "train.skip=N leaves out up to N such samples."
SetName = str | None  # None: the split's only data set


class DataSets(NamedTuple):
    """One split's data sets, for evaluation. There may be none."""

    split: str
    by_name: dict[SetName, Batches]

    @contextlib.contextmanager
    def in_hand(self, recipe: Recipe, name: SetName) -> Iterator[None]:
        before, recipe.run_split = recipe.run_split, name or self.split
        try:
            yield
        finally:
            recipe.run_split = before


class Data:
    """Makes batches of the recipe's data sets. Every rank must call its methods alike."""

    def __init__(
        self, recipe: Recipe, settings: Settings, group: Group, device: torch.device, clean_up: contextlib.ExitStack
    ) -> None:
        self.recipe = recipe
        self.settings = settings
        self.group = group
        self.device = device
        self._clean_up = clean_up

    def read(self, split: str, required: bool) -> dict[SetName, AnyDataset]:
        """Give the split's data sets that have samples."""
        rng.seed_alike(self.device, self.settings.seed, "dataset", split)  # so that all ranks split at random alike
        given = self.recipe.dataset(split)
        is_named = isinstance(given, Mapping) and all(isinstance(key, str) for key in given)
        found: dict[SetName, AnyDataset] = dict(given) if is_named else {None: given}
        sizes = {name: _size_of(dataset) for name, dataset in found.items()}
        summary = ", ".join(size if name is None else f"{name}: {size}" for name, size in sizes.items())
        remedy = "Every rank must return the whole data set, so every machine needs the same files."
        require_same(self.group, Call(f"Recipe.dataset({split!r})"), {"the ranks have different data": summary}, remedy)
        found = {name: dataset for name, dataset in found.items() if sizes[name] not in ("none", "0 samples")}
        if required and not found:
            raise InputError(
                f"mode={self.recipe.run_mode} needs the {split!r} data set, and the recipe has no samples for it."
            )
        return found

    def training_set(self) -> AnyDataset:
        found = self.read("train", required=True)
        if None not in found:
            raise InputError("training takes one data set, not a dict of them. Join them with ConcatDataset.")
        return found[None]

    def for_training(self) -> Batches:
        batches = self.batches(self.training_set(), "train", training=True)
        if batches.steps_in(0) == 0 and self.settings.drop_last:
            raise InputError("train.drop_last leaves no batch, since train.batch_size is above the number of samples.")
        return batches

    def for_evaluation(self, split: str, required: bool) -> DataSets:
        sets = DataSets(split, {})
        for name, dataset in self.read(split, required).items():
            with sets.in_hand(self.recipe, name):
                sets.by_name[name] = self.batches(dataset, split, training=False)
        return sets

    def batches(self, dataset: AnyDataset, split: str, training: bool) -> Batches:
        """Make a data set's batches. Outside training, a batch is as large as a training microbatch."""
        settings, recipe = self.settings, self.recipe
        cost = recipe.cost(split)
        if isinstance(cost, Mapping):
            cost = cost.get(recipe.run_split)
        virtual = turns_of(settings, self.group)
        if virtual is not None and virtual.size != self.group.size and _shards_itself(dataset):
            raise InputError(
                f"the {split} stream shards itself by the real rank (sharded = True), so it can't give the batches of "
                f"train.virtual_ranks={virtual.size}. Let every rank read the whole stream, "
                f"or run on {virtual.size} ranks."
            )
        batches = Batches(
            dataset,
            settings.batch_size if training else math.ceil(settings.batch_size / settings.first_microbatches),
            get_group=lambda: self.group,
            parts=settings.first_microbatches if training else 1,
            virtual=virtual,
            keep_draws=not training,
            collate=recipe.collate if defines(recipe, "collate") else collate,  # a worker then needs no recipe
            shuffle=training,
            drop_last=training and settings.drop_last,
            weights=recipe.sample_weights(split) if training and defines(recipe, "sample_weights") else None,
            seed=settings.seed,
            workers=settings.workers,
            cost=cost,
            max_cost=settings.max_cost if training or cost is not None else None,
            sharded=_shards_itself(dataset),
            device=self.device,
            keeps_samples=training
            and settings.verify
            and (defines(recipe, "collate") or isinstance(dataset, IterableDataset)),
            skips=training and settings.skip > 0,
            bad_sample_remedy=_SKIP_REMEDY if training else f"Leaving out a {split} sample would change the result.",
            on_difference=self._on_different_stream,
        )
        self._clean_up.callback(batches.close)
        return batches

    def compare(self, sets: DataSets) -> None:
        """Check that the ranks would read the same samples."""
        for name, batches in sets.by_name.items():
            problem = data_problem(self.group, batches, name or sets.split)
            if problem:
                stop_or_warn(problem, self.settings.strict)

    def _on_different_stream(self, problem: str) -> None:
        if self.settings.strict:
            raise InputError(problem)
        stop_or_warn(problem, strict=False)


def _size_of(dataset: AnyDataset | None) -> str:
    if dataset is None:
        return "none"
    if isinstance(dataset, Sized) and not _shards_itself(dataset):
        with contextlib.suppress(TypeError):  # a chain of streams finds out only now that it has no length
            return f"{len(dataset)} samples"
    return "a stream"


def _shards_itself(dataset: AnyDataset) -> bool:
    if isinstance(dataset, ChainDataset) and not hasattr(dataset, "sharded") and isinstance(dataset.datasets, Sized):
        kinds = set(map(_shards_itself, dataset.datasets))
        if len(kinds) > 1:
            raise InputError(
                "only some streams of the chain shard themselves. Give all of them sharded = True, or none."
            )
        return any(kinds)
    return isinstance(dataset, IterableDataset) and getattr(dataset, "sharded", False)
