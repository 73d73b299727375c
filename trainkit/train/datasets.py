"""The recipe's data, as batches: one data set for training, and one or several named ones for evaluation."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sized
from typing import NamedTuple

import torch
from torch.utils.data import IterableDataset

from trainkit.comm.calls import Call
from trainkit.comm.exchange import exchange_values, require_equal
from trainkit.comm.group import Group
from trainkit.data import seeds
from trainkit.data.batches import Batches
from trainkit.data.fetch import AnyDataset
from trainkit.errors import InputError
from trainkit.train.checks import stop_or_warn
from trainkit.train.recipe import Recipe, defines
from trainkit.train.samples import data_problem
from trainkit.train.settings import Settings

_SKIP_REMEDY = "train.skip=N leaves out up to N such samples."
SetName = str | None  # None: the split's only data set


class DataSets(NamedTuple):
    """Those of one split, for evaluation. There may be none."""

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
    """Every rank must call its methods alike."""

    def __init__(
        self, recipe: Recipe, settings: Settings, group: Group, device: torch.device, clean_up: contextlib.ExitStack
    ) -> None:
        self.recipe = recipe
        self.settings = settings
        self.group = group
        self.device = device
        self._clean_up = clean_up

    def read(self, split: str, required: bool) -> dict[SetName, AnyDataset]:
        """The split's data sets that have samples."""
        seeds.seed_alike(self.device, self.settings.seed, "dataset", split)  # so that all ranks split at random alike
        given = self.recipe.dataset(split)
        is_named = isinstance(given, Mapping) and all(isinstance(key, str) for key in given)
        found: dict[SetName, AnyDataset] = dict(given) if is_named else {None: given}
        sizes = {name: _size_of(dataset) for name, dataset in found.items()}
        summary = ", ".join(size if name is None else f"{name}: {size}" for name, size in sizes.items())
        call = Call(f"Recipe.dataset({split!r})")
        summaries = dict(enumerate(exchange_values(self.group, call, summary)))
        remedy = "Every rank must return the whole data set, so every machine needs the same files."
        require_equal(call, "the ranks have different data", summaries, remedy)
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
        """Outside training, a batch is as large as a training minibatch. A training step seeds itself anyway."""
        settings, recipe = self.settings, self.recipe
        cost = recipe.cost(split)
        if isinstance(cost, Mapping):
            cost = cost.get(recipe.run_split)
        batches = Batches(
            dataset,
            settings.batch_size if training else math.ceil(settings.batch_size / settings.first_minibatches),
            parts=settings.first_minibatches if training else 1,
            keep_draws=not training,
            collate=recipe.collate,
            shuffle=training,
            drop_last=training and settings.drop_last,
            weights=recipe.sample_weights(split) if training and defines(recipe, "sample_weights") else None,
            seed=settings.seed,
            workers=settings.workers,
            cost=cost,
            max_cost=settings.max_cost if training or cost is not None else None,
            sharded=_shards_itself(dataset),
            device=self.device,
            skips=training and settings.skip > 0,
            bad_sample_remedy=_SKIP_REMEDY if training else f"Leaving out a {split} sample would change the result.",
            on_difference=self._on_different_stream,
        )
        self._clean_up.callback(batches.close)
        return batches

    def compare(self, sets: DataSets) -> None:
        """Whether the ranks would read the same samples."""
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
        return f"{len(dataset)} samples"
    return "a stream"


def _shards_itself(dataset: AnyDataset) -> bool:
    return isinstance(dataset, IterableDataset) and getattr(dataset, "sharded", False)
