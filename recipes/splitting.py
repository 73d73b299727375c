"""Chooses the samples to train on and those to score, so that none is both.

A run stores the keys of all that its weights were trained on, and of all that was held out from them. Each later job
splits its data by that `History`, whatever has become of the files.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from trainkit import InputError
from trainkit_recipes.identity import keys_of
from trainkit_recipes.records import Reading, Record

HELD_OUT = 0.2
FEW = 0.05  # up to this share of a given split may repeat training samples by chance, as short texts do
LEAST_LEFT = 0.2  # of the training data, once the validation samples are taken out. With less, the splits are one


class Keyed(NamedTuple):
    key: int
    record: Record


Splits = tuple[list[Keyed], list[Keyed]]  # to train on, and to score


@dataclass
class History:
    """The keys of the samples that some weights have met, in their own run and in those that it started from."""

    trained: set[int] = field(default_factory=set)
    held_out: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, state: dict[str, Any]) -> "History":
        return cls(set(state["trained"].tolist()), set(state["held_out"].tolist()))

    def after(self, train: list[Keyed], val: list[Keyed]) -> "History":
        trained = self.trained | _keys(train)
        return History(trained, (self.held_out | _keys(val)) - trained)

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {name: torch.tensor(sorted(keys), dtype=torch.int64) for name, keys in vars(self).items()}


def keyed(records: list[Record], split: str = "train") -> list[Keyed]:
    return list(map(Keyed, keys_of(records, split), records))


@dataclass
class Splitter:
    """Splits one job's data. It says what it did in the reading's `notes` and `dropped`."""

    reading: Reading
    history: History
    share: float  # to hold out
    mode: str  # the job's, or "resume"
    scored: int = 0  # how many samples the weights' run validated on

    def split(self, train: list[Keyed], val: list[Keyed] | None) -> Splits:
        if val is None:
            return self._without_a_split(train)
        if self.mode == "extract":  # nothing is scored
            return train, val
        if self.mode == "eval":
            return _without(train, _keys(val) - self.history.trained), self.unseen(val, self.history.trained)
        repeats = _keys(train) & _keys(val)
        if len(_without(train, repeats)) < LEAST_LEFT * len(train):
            if not _are_few(_without(val, repeats), val):  # the validation data is the whole, and train a part of it
                return train, self.unseen(val, self.history.trained | repeats, train)
            self.reading.notes.append("The training and validation data are the same samples, which is no split.")
            return self._without_a_split(train + _without(val, repeats))
        shared_files = _files(train) & _files(val)  # a file that is listed twice is no chance
        if _are_few(_among(val, repeats), val):
            repeats = {key for key, record in val if _file(record) in shared_files}
        kept = _without(train, repeats - self.history.trained)
        self.reading.dropped["samples not trained on because they are validation samples too"] += len(train) - len(kept)
        return kept, self.unseen(val, self.history.trained | _keys(kept), kept)

    def unseen(self, val: list[Keyed], trained: set[int], train: Collection[Keyed] = ()) -> list[Keyed]:
        """Leave the samples that were trained on out of a given split, unless they are a few natural repeats."""
        seen, files = _among(val, trained), _files(train)
        if not _are_few(seen, val) or any(_file(record) in files for _, record in seen):
            self.reading.dropped["samples not scored because the model is trained on them"] += len(seen)
            return _without(val, trained)
        if seen:
            self.reading.notes.append(f"Of the {len(val)} samples to score, {len(seen)} repeat a training sample.")
        return val

    def _without_a_split(self, samples: list[Keyed]) -> Splits:
        trained, notes = self.history.trained, self.reading.notes
        if self.mode in ("eval", "extract"):
            train, val = _among(samples, trained), _without(samples, trained)
            which = f"all but the {len(train)} samples that the model was trained on are" if train else "all of it is"
            notes.append(f"The data has no split for validation, so {which} evaluated.")
            return train, val
        held = self.history.held_out & _keys(samples)
        if self.mode != "resume" and 2 * len(_among(samples, held)) > len(samples):
            held = set()  # the job is meant to train on what was the validation data
        new = _without(samples, trained | held)
        if self.mode != "resume":
            distinct = list({each.key: each for each in new}.values())
            held.update(
                distinct[position].key for position in held_positions([each.record for each in distinct], self.share)
            )
        elif len(_among(samples, held)) + len(new) == self.scored:  # mended ones, such as a damaged image
            held |= _keys(new)
        if not held:
            notes.append("The data has no split for validation, and too few distinct new samples to hold any out.")
        elif len(new) == len(samples):
            how = "seeded, stratified" if any(record.classes for _, record in samples) else "seeded"
            notes.append(f"The data has no split for validation, so a {how} {self.share:.0%} is held out.")
        else:
            known = len(samples) - len(new)
            notes.append(f"The data has no split for validation. {known} samples keep the one that the weights had.")
        return _without(samples, held), _among(samples, held)


def held_positions(records: list[Record], share: float = HELD_OUT) -> set[int]:
    """Pick a share of each class, where a record counts for its rarest. `train.seed` has no say, so runs compare."""
    frequency = Counter(name for record in records for name in record.classes)
    groups: dict[str, list[int]] = {}
    for position in np.random.RandomState(0).permutation(len(records)).tolist():
        rarest = min(records[position].classes, key=lambda name: (frequency[name], name), default="")
        groups.setdefault(rarest, []).append(position)
    held: set[int] = set()
    owed = 0.5
    for _, members in sorted(groups.items()):
        owed += share * len(members)  # small classes pool their fractions, and each keeps a record to train on
        count = min(int(owed), len(members) - 1)
        held.update(members[:count])
        owed = min(owed - count, 1.0)
    return held


def nothing_to_score() -> InputError:
    return InputError(
        "the model was trained on every sample of this data, so none is left to score. Give other data as "
        "recipe.data, or ask for the training samples with split=train."
    )


def _keys(samples: list[Keyed]) -> set[int]:
    return {key for key, _ in samples}


def _among(samples: list[Keyed], keys: set[int]) -> list[Keyed]:
    return [each for each in samples if each.key in keys]


def _without(samples: list[Keyed], keys: set[int]) -> list[Keyed]:
    return [each for each in samples if each.key not in keys]


def _are_few(some: list[Keyed], of: list[Keyed]) -> bool:
    return len(some) <= FEW * len(of)


def _file(record: Record) -> Path | None:
    return record.identity if isinstance(record.identity, Path) else None


def _files(samples: Collection[Keyed]) -> set[Path]:
    return {file for _, record in samples if (file := _file(record))}
