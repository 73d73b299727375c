"""What each simulated process did to the devices, and the checks that every job on them must pass."""

import itertools
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Launch(NamedTuple):
    communicator: str
    peer: str  # "all", or the rank at the other end of a transfer
    operation: str


@dataclass
class Journal:
    opened: list[int] = field(default_factory=list)
    ranks: dict[str, str] = field(default_factory=dict)  # this process's, by communicator
    launches: list[Launch] = field(default_factory=list)
    has_implicit_order: bool = False  # NCCL_LAUNCH_ORDER_IMPLICIT, as it was when the first communicator was made

    def launches_with(self, other):
        """The launches in which the other process has a part."""
        return [
            (launch.communicator, launch.operation)
            for launch in self.launches
            if launch.communicator in other.ranks and launch.peer in ("all", other.ranks[launch.communicator])
        ]


def read(path):
    journal = Journal()
    for kind, *words in map(str.split, Path(path).read_text().splitlines()):
        if kind == "open":
            journal.opened.append(int(words[0]))
        elif kind == "join":
            journal.ranks[words[0]] = words[1]
        elif kind == "implicit_order":
            journal.has_implicit_order = words[0] == "1"
        else:
            journal.launches.append(Launch(*words))
    return journal


def own():
    """This process's journal so far."""
    return read(Path(os.environ["SIMULATOR_FOLDER"]) / f"journal-{os.getpid()}")


def check(folder, finished=True):
    """No process opened two devices or let NCCL reorder two communicators, and any two launched what they share
    in one order. In a job that hasn't `finished`, a process may lack the last launches.
    """
    journals = [read(path) for path in sorted(Path(folder).glob("journal-*"))]
    for journal in journals:
        assert len(journal.opened) <= 1, f"one process opened the devices {journal.opened}"
        used = {launch.communicator for launch in journal.launches}
        assert journal.has_implicit_order or len(used) <= 1, (
            f"{len(used)} communicators were used, and NCCL_LAUNCH_ORDER_IMPLICIT wasn't set when NCCL read it"
        )
    for one, other in itertools.combinations(journals, 2):
        pair_up = itertools.zip_longest if finished else zip
        for number, (mine, theirs) in enumerate(pair_up(one.launches_with(other), other.launches_with(one))):
            assert mine == theirs, (
                f"NCCL launch {number} is {mine} on device {one.opened}, but {theirs} on device {other.opened}"
            )
