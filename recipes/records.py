"""What a recipe's reader gives: records, in a `Reading`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Record(NamedTuple):
    """One sample as it was read. It must be fit to be pickled."""

    name: str
    classes: Sequence[str]  # those that occur in it
    cost: float
    data: Any
    # What makes it this sample, whatever its name and labels: a file's Path, or a text, bytes, an array or JSON's data,
    # or a tuple of those four. Records that share it stay in one split.
    identity: Any = None


@dataclass
class Reading:
    """All that `Labelled.read` found."""

    train: list[Record]
    val: list[Record] | None = None  # None: the data has no split
    facts: dict[str, Any] = field(default_factory=dict)  # what the model depends on; a run keeps its first
    notes: list[str] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)  # what was left out or changed -> how often
    split: str = "val"  # what `val` holds: "test" where `Labelled.wanted` asks for that
