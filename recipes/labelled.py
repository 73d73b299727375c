"""What the recipes share: data read once per machine, a split where it has none, and classes known by name."""

import contextlib
import contextvars
import copy
import gc
import logging
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

import trainkit
from trainkit_recipes import decoding, first_splits, splitting, transfer
from trainkit_recipes.records import Reading, Record
from trainkit_recipes.splitting import HELD_OUT, History, Splits, Splitter, keyed

log = logging.getLogger("trainkit")


class Summary(TypedDict):
    """What every rank knows of the data without reading a record."""

    classes: list[str]  # the model's
    names: list[str]  # those, and then the classes that only this data has
    numbers: dict[str, int]  # the position in `names` of every spelling
    facts: dict[str, Any]
    history: dict[str, Any]  # for the state: what the weights are trained on, and what is held out
    positions: dict[str, range]  # of each split's records in the shared data set
    costs: dict[str, np.ndarray]
    contents: dict[str, np.ndarray]  # a hash of each record's identity and classes
    lines: list[tuple[int, str]]  # to log, with their levels


class Labelled(trainkit.Recipe):
    """A subclass reads its files into records, and turns a record into a sample."""

    config_keys: ClassVar[Mapping[str, tuple[str, ...]]] = {"data": ("encoding",)}
    has_classes = True  # False: the records are their own labels, as a language model's are
    validation_share = HELD_OUT  # the share that is kept for validation, where the data has no split
    saved: dict[str, Any] | None = None  # from the run that made the weights
    encoding: str | None = None  # of the data's text files; None: find out
    _is_resuming = False
    _read_for: tuple[str, str] | None = None  # the mode and split of the last reading

    def read(self) -> Reading:
        """Called on one rank of each machine."""
        raise NotImplementedError

    def read_as_at_first(self) -> Reading:
        """Give the records of a run that stored only their outline. A recipe that has changed them defines it."""
        return self.read()

    def sample(self, record: Record, split: str) -> Any:
        """What `collate` gets for the record. Augmentation belongs here."""
        raise NotImplementedError

    def dataset(self, split: str) -> Any:
        purpose = (self.run_mode, self.run_split if self.run_mode in ("eval", "extract") else "")
        if self._read_for not in (None, purpose):  # the same recipe, in another job
            vars(self).pop("summary", None)
            vars(self).pop("_shared", None)
        self._read_for = purpose
        return Samples(self, split) if split in self.summary["positions"] else None

    @property
    def wanted(self) -> str:
        """The split that `read` should give as `val`."""
        return "test" if self.run_split == "test" else "val"

    def cost(self, split: str) -> Any:
        return self.summary["costs"][split]

    def state_dict(self) -> dict[str, Any]:
        return {"classes": self.classes, "facts": self.facts, **self.summary["history"]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.saved = state
        self._is_resuming = self.global_step > 0
        self._read_for = self._read_for and ("", "")  # these weights may call for another split

    @property
    def classes(self) -> list[str]:
        """The model's. `number` gives higher numbers to others, so that they count as mistakes."""
        return self.summary["classes"] if self._has_new_classes() or not self.saved else self.saved["classes"]

    @property
    def facts(self) -> dict[str, Any]:
        return self.summary["facts"] if self._has_new_classes() or not self.saved else self.saved["facts"]

    def _has_new_classes(self) -> bool:
        """Whether this job fine-tunes weights that had others. A job that needs no data never does."""
        return bool(self.saved and "summary" in vars(self) and self.summary["classes"] != self.saved["classes"])

    def tunable(self, model: nn.Module, class_rows: Mapping[nn.Module, int]) -> nn.Module:
        """`model`, made to take weights that were trained on other classes.

        `class_rows` has the layers whose last rows belong to the classes, and how many rows each class has there.
        """
        if self.saved and self._has_new_classes():
            count, before = len(self.saved["classes"]), _numbers_in(self.saved["classes"], self.classes)
            model.register_load_state_dict_pre_hook(
                lambda module, state, *_: transfer.refit(module, state, class_rows, before, count)
            )
            kept = [name for name, number in zip(self.classes, before) if number is not None]
            fresh = [name for name, number in zip(self.classes, before) if number is None]
            log.info(f"Fine-tuning. Classes kept: {_listed(kept) or 'none'}. Started afresh: {_listed(fresh)}.")
        return model

    def number(self, name: str) -> int:
        """A class's number, for a label."""
        return self.summary["numbers"][name]

    def record(self, split: str, position: int) -> Record:
        return self._shared[self.summary["positions"][split][position]]

    @cached_property
    def summary(self) -> "Summary":
        summary = self._shared[0]
        for level, line in summary["lines"]:
            log.log(level, line)
        return summary

    @cached_property
    def _shared(self) -> trainkit.SharedDataset:
        return trainkit.SharedDataset(self._build)

    def _read_in_its_encoding(self, read: Callable[[], Reading]) -> Reading:
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            remedy = "Give one of Python's names, such as cp1251 or gbk."
            raise trainkit.InputError(f"recipe.encoding can't be {self.encoding!r}. {remedy}") from None
        found: dict[str, Path] = {}
        context = contextvars.copy_context()
        context.run(decoding.in_use.set, decoding.Encodings(self.encoding, found))
        reading = context.run(read)
        for encoding, path in found.items():
            reading.notes.append(f"{path} is read as {encoding}. If that is wrong, set recipe.encoding.")
        if reading.val and _classes_in(reading.val) == ["-1"] and "-1" not in _classes_in(reading.train):
            reading.dropped["evaluation samples dropped because all are labelled -1"] += len(reading.val)
            reading.val = None
        return reading

    def _build(self) -> Iterator[Any]:
        gc.disable()  # reading makes millions of objects and no cycles, so collections would only take time
        try:
            yield from self._summary_and_records()
        finally:
            gc.enable()

    def _summary_and_records(self) -> Iterator[Any]:
        reading = self._read_in_its_encoding(self.read)
        splits, history = self._splits(reading)
        train, val = ([Record(*record[:4]) for _, record in part] for part in splits)  # without their identities
        classes = self._model_classes(train, val)
        names, numbers = _numbered(classes, _classes_in(train) + _classes_in(val))

        kind = "test" if self.wanted == "test" else "validation"
        counts = f"Read {len(train)} training and {len(val)} {kind} samples"
        if self.has_classes:
            counts += f"; {len(classes)} classes: {_listed(classes)}"
        lines = [(logging.INFO, line) for line in [counts, *reading.notes]]
        problems = self._problems(reading, classes, unknown=names[len(classes) :])
        if problems:
            lines.append((logging.WARNING, "; ".join(problems)))
        first_val = 1 + len(train)  # the summary comes first
        yield Summary(
            classes=classes,
            names=names,
            numbers=numbers,
            facts=reading.facts,
            history=history,
            positions={"train": range(1, first_val), self.wanted: range(first_val, first_val + len(val))},
            costs={"train": _costs(train), self.wanted: _costs(val)},
            contents={"train": _contents(splits[0]), self.wanted: _contents(splits[1])},
            lines=lines,
        )
        yield from train
        yield from val

    def _splits(self, reading: Reading) -> tuple[Splits, dict[str, Any]]:
        """Give the samples to train on and to score, and what the run stores of them."""
        if self.wanted == "test" and (reading.split != "test" or not reading.val):
            raise trainkit.InputError(
                "split=test needs labelled data in a file or folder that is called test. To use other data, "
                "give that as recipe.data, and ask for the split val."
            )
        train = keyed(reading.train)
        val = None if reading.val is None else keyed(reading.val, self.wanted)
        saved, first = self.saved or {}, None
        history = History.of(saved) if "trained" in saved else History()
        if self.has_classes and val and not train and not _classes_in(reading.val or []):  # predicted, and not scored
            return ([], val), history.state_dict()
        mode = "resume" if self._is_resuming else self.run_mode
        if mode == "eval" and val is None and self.has_classes and self.saved is None and _classes_in(reading.train):
            raise trainkit.InputError(
                "these weights have no recipe.pt beside them, which lists the samples that they were trained on, so "
                "this data may hold some. Copy it from their run. Or, if they never saw this data, call its file or "
                "folder test, and evaluate with split=test."
            )
        if saved.get("source"):
            history, first = first_splits.recall(
                saved, reading, train, self._read_again, self.validation_share, history
            )
        splitter = Splitter(reading, history, self.validation_share, mode, saved.get("scored", 0))
        if first and mode in ("resume", "eval", "extract") and self.wanted == "val":
            splits = first if mode == "extract" else (first[0], splitter.unseen(first[1], history.trained))
        else:
            splits = splitter.split(train, val)
        if mode == "extract" and self.run_split == "train" and val is None and not history.trained:
            raise trainkit.InputError(
                "the data has no split, and no run has trained on any of it, so all of it counts as val. Extract "
                "that, and split its rows yourself."
            )
        if not splits[1] and (val or train) and history.trained:
            if mode not in ("eval", "extract"):
                reading.notes.append("No sample is left for validation that the weights weren't trained on.")
            elif self.run_split != "train":
                raise splitting.nothing_to_score()
        stays = {key: saved.get(key) for key in ("source", "data")} if first and mode == "resume" else {}
        return splits, history.after(*splits).state_dict() | {"scored": len(splits[1])} | stays

    def _read_again(self, split: str, **changes: object) -> Reading | None:
        """Read as a training job with these other attributes would, or give None if that fails."""
        other = copy.copy(self)
        vars(other).update(run_mode="train", run_split=split, **changes)
        with contextlib.suppress(trainkit.InputError):
            return other._read_in_its_encoding(other.read_as_at_first)  # noqa: SLF001
        return None

    def _model_classes(self, train: list[Record], val: list[Record]) -> list[str]:
        classes = self.saved["classes"] if self.saved else _classes_in(train) or _classes_in(val)
        found = _classes_in(train)
        added = [name for name, number in zip(found, _numbers_in(classes, found)) if number is None]
        if added and self._is_resuming:
            raise trainkit.InputError(
                f"the run knows the classes {_listed(classes)}, and the data adds {_listed(added)}. "
                "Fine-tune its weights into another out."
            )
        if added and self.run_mode in ("train", "verify"):
            return found
        if not classes and self.has_classes:
            raise trainkit.InputError(
                "the data has no labels. Without them, only mode=eval with a run's weights works."
            )
        return classes

    def _problems(self, reading: Reading, classes: list[str], unknown: list[str]) -> list[str]:
        problems = [f"{what}: {count}" for what, count in reading.dropped.items() if count]
        spellings = Counter(_plain(name) for name in classes)
        alike = [name for name in classes if spellings[_plain(name)] > 1]
        if alike:
            problems.append(f"classes kept apart though they look alike: {_listed(sorted(alike, key=_plain))}")
        if unknown:
            problems.append(f"classes that the model isn't trained on, which count as misses: {_listed(unknown)}")
        return problems

    def __getstate__(self) -> dict[str, Any]:
        """Spawned loader workers get the recipe, and need no TensorBoard writer."""
        return {key: value for key, value in vars(self).items() if key != "writer"}

    def confusion(self, predicted: Tensor, actual: Tensor) -> Tensor:
        """Counts with a row per true class and a column per predicted one. It draws them in TensorBoard too."""
        size = len(self.summary["names"])
        counts = torch.bincount(actual * size + predicted, minlength=size * size).view(size, size)
        shade = counts / counts.sum(1, keepdim=True).clamp(min=1)
        zoom = max(1, 320 // size)
        picture = torch.stack([1 - shade, 1 - 0.7 * shade, 1 - 0.3 * shade])
        self.writer.add_image(
            "val/confusion", picture.repeat_interleave(zoom, 1).repeat_interleave(zoom, 2), self.global_step
        )
        return counts


class Classifier(Labelled):
    """For samples with one "label" each."""

    def logits(self, model: Any, batch: Any) -> Tensor:
        raise NotImplementedError

    def loss(self, model: Any, batch: Any) -> Tensor:
        return torch.nn.functional.cross_entropy(self.logits(model, batch), batch["label"])

    def predict(self, model: Any, batch: Any) -> dict[str, Tensor]:
        return {"predicted": self.logits(model, batch).argmax(1), "actual": batch["label"]}

    def score(self, predictions: Any) -> dict[str, float]:
        self.confusion(**predictions)
        return {"accuracy": float((predictions["predicted"] == predictions["actual"]).double().mean())}


class Samples(torch.utils.data.Dataset):
    def __init__(self, recipe: Labelled, split: str) -> None:
        self.recipe = recipe
        self.split = split
        self.length = len(recipe.summary["positions"][split])
        self.contents = recipe.summary["contents"][split]  # by which a resume sees one changed row

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, position: int) -> Any:
        return self.recipe.sample(self.recipe.record(self.split, position), self.split)


def _contents(samples: list[splitting.Keyed]) -> np.ndarray:
    return np.array([key ^ zlib.crc32(ascii(list(record.classes)).encode()) for key, record in samples], np.int64)


def _classes_in(records: list[Record]) -> list[str]:
    return sorted({name for record in records for name in record.classes}, key=_natural)


def _numbered(classes: list[str], found: list[str]) -> tuple[list[str], dict[str, int]]:
    """A name that the model lacks is the class that it matches in another letter case, or else a new one."""
    names = list(classes)
    numbers = {name: number for number, name in enumerate(classes)}
    by_folded_name = {name.casefold(): number for name, number in numbers.items()}
    for name in found:
        if name in numbers:
            continue
        numbers[name] = by_folded_name.get(name.casefold(), len(names))
        if numbers[name] == len(names):
            names.append(name)
    return names, numbers


def _numbers_in(classes: list[str], names: list[str]) -> list[int | None]:
    _, numbers = _numbered(classes, names)
    return [numbers[name] if numbers[name] < len(classes) else None for name in names]


def _costs(records: list[Record]) -> np.ndarray:
    return np.array([record.cost for record in records])


def _plain(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def _natural(name: str) -> tuple[int, str]:
    number = re.match(r"-?\d{1,18}", name)
    return int(number[0]) if number else 0, name


def _listed(names: Sequence[str]) -> str:
    shown = [name if name.isprintable() else repr(name) for name in names[:12]]
    if len(names) > len(shown):
        shown.append("...")
    return ", ".join(shown)
