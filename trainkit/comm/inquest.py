"""Comparing the ranks' trails through the store, and the report of where they part.

Twice a second each rank posts where it stands in each group, and checks that against its two neighbours in the group.
The first to see a difference calls for all trails. Nothing here makes a rank wait for another.
"""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from trainkit.comm.board import Board
from trainkit.comm.calls import SAME_ORDER
from trainkit.comm.raw import LEAVING, Recorder
from trainkit.comm.scope import scope
from trainkit.comm.trail import Channel, Entry, Head
from trainkit.errors import at_step, rank_table

HEARING = 2.0  # seconds that the ranks get to hand in their trails
SAME_SIZES = (
    "Every rank must pass the same number of values, of one dtype, with the same reduction and root. For unequal "
    "sizes, pad them or use trainkit.gather."
)
SAME_STEPS = (
    "If one rank has run out of batches first, give all ranks equally many (DistributedSampler, trainkit.Loader), or "
    "put the loop in DDP's `with model.join():`."
)
NO_BRANCH = "Move the call out of the branch that only some ranks take."


class _Recent(NamedTuple):
    """The end of one rank's trail in one group."""

    members: list[int]
    first: int  # the number of the first entry
    entries: list[Entry]

    def at(self, number: int) -> Entry | None:
        return self.entries[number - self.first] if 0 <= number - self.first < len(self.entries) else None


class Inquest:
    def __init__(self, board: Board, recorder: Recorder) -> None:
        self.board = board
        self.recorder = recorder
        self._posted: dict[str, Head] | None = None

    def review(self) -> str:
        """The report, on the one rank that is to give it, if the ranks have parted."""
        groups = self.recorder.groups()
        heads = {channel.name: channel.head for channel in groups}
        if heads != self._posted:
            self.board.post("heads", heads)
            self._posted = heads
        has_evidence = bool(self.recorder.objectors) or self._differs_from_the_next(groups)
        if has_evidence or self.is_open():
            self.hand_in()
        return self._hold() if has_evidence and self.board.claim("inquest") else ""

    def is_open(self) -> bool:
        return self.board.has("inquest")

    def hand_in(self) -> None:
        self.board.post("trail", {channel.name: _packed(channel) for channel in self.recorder.groups()})

    def report_alone(self) -> str:
        """From the neighbours' memory, where the store is gone."""
        rows = {rank: self.recorder.neighbours.last_collective(rank) for rank in self.recorder.objectors}
        assert self.recorder.trail.latest
        rows[self.board.rank] = str(self.recorder.trail.latest[1])
        return f"the ranks are in different collectives.\n{rank_table(rows)}\n{SAME_ORDER} {SAME_STEPS}"

    def _differs_from_the_next(self, groups: list[Channel]) -> bool:
        beside = {channel.name: _beside(self.board.rank, channel.members) for channel in groups}
        notes = self.board.read_of("heads", sorted(set().union(*beside.values())))
        for channel in groups:
            for rank in beside[channel.name] & notes.keys():
                theirs = Head(*notes[rank].get(channel.name, (0, 0)))
                has_left = bool(channel.recent) and channel.recent[-1][1].operation == LEAVING
                if channel.contradicts(theirs) or (has_left and theirs.length > channel.head.length):
                    return True
        return False

    def _hold(self) -> str:
        deadline = time.monotonic() + HEARING
        while True:
            trails = self.board.read("trail")
            parting = _first_parting(trails)
            is_late = time.monotonic() > deadline
            if parting and (is_late or parting.is_complete()):
                return parting.report()
            if is_late:
                return f"the ranks have made different collectives, too long ago to say where.\n{SAME_ORDER}"
            time.sleep(0.05 + self.board.size / 2000)


def _beside(rank: int, members: list[int]) -> set[int]:
    place = members.index(rank)
    return {members[place - 1], members[(place + 1) % len(members)]} - {rank}


def _packed(channel: Channel) -> list[Any]:
    """A loop has few distinct entries."""
    recent = channel.recent.copy()
    distinct: dict[Entry, int] = {}
    places = [distinct.setdefault(entry, len(distinct)) for _, entry in recent]
    return [channel.members, recent[0][0].length if recent else 1, list(distinct), places]


def _unpacked(members: list[int], first: int, distinct: list[list[Any]], places: list[int]) -> _Recent:
    entries = [Entry(*fields) for fields in distinct]
    return _Recent(members, first, [entries[place] for place in places])


class _Parting(NamedTuple):
    by_rank: dict[int, _Recent]
    number: int  # of the group's first collective that differs

    def entries(self, number: int) -> dict[int, Entry]:
        return {rank: entry for rank, recent in self.by_rank.items() if (entry := recent.at(number))}

    def absent(self) -> set[int]:
        return set(next(iter(self.by_rank.values())).members) - self.entries(self.number).keys()

    def is_complete(self) -> bool:
        return not self.absent()

    def report(self) -> str:
        entries = self.entries(self.number)
        text = f"the ranks are in different collectives{at_step(scope.step)}.\n{_table(entries, self.absent())}"
        earlier = self.number
        while len({entry.site for entry in self.entries(earlier - 1).values()}) > 1:
            earlier -= 1
        if earlier < self.number:
            text += f"\nBefore that, calls from different lines were paired:\n{_table(self.entries(earlier), set())}"
        return f"{text}\n{_remedy(list(entries.values()))}"


def _first_parting(trails: Mapping[int, Mapping[str, list[Any]]]) -> _Parting | None:
    for name in dict.fromkeys(name for groups in trails.values() for name in groups):
        by_rank = {rank: _unpacked(*groups[name]) for rank, groups in trails.items() if name in groups}
        first = min(recent.first for recent in by_rank.values())
        last = max(recent.first + len(recent.entries) for recent in by_rank.values())
        for number in range(first, last):
            parting = _Parting(by_rank, number)
            if len({entry.signature for entry in parting.entries(number).values()}) > 1:
                return parting
    return None


def _table(entries: Mapping[int, Entry], absent: set[int]) -> str:
    width = max(len(entry.shown) for entry in entries.values())
    rows = {rank: f"{entry.shown:<{width}}  {entry.site}" for rank, entry in entries.items()}
    return rank_table(rows | dict.fromkeys(absent, "hasn't come this far"))


def _remedy(entries: list[Entry]) -> str:
    if len({(entry.operation, entry.site) for entry in entries}) == 1:
        return SAME_SIZES
    if len({entry.operation for entry in entries}) == 1:
        return f"{SAME_ORDER} {NO_BRANCH} {SAME_STEPS}\nIf these lines are meant to meet: {SAME_SIZES}"
    return f"{SAME_ORDER} {NO_BRANCH} {SAME_STEPS}"
