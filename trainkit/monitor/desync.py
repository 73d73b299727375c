"""Finds ranks that have made different raw collectives, also on different machines, and words the report.

Twice a second each rank posts its sequence number and a running hash for each process group, and compares them with
those of the rank before it and the rank after it. The first to see a difference asks for everyone's recent records, and
looks for the first mismatch in them. No rank waits for another meanwhile.
"""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from trainkit.comm.calls import SAME_ORDER
from trainkit.comm.context import context
from trainkit.comm.trace import Channel, Record
from trainkit.errors import at_step, rank_table
from trainkit.monitor.recorder import LEAVING, Recorder
from trainkit.monitor.store import Store

COLLECTING = 2.0  # seconds that the ranks get to post their traces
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
    """The end of one rank's trace in one group."""

    members: list[int]
    first: int  # the number of the first record
    records: list[Record]

    def at(self, number: int) -> Record | None:
        return self.records[number - self.first] if 0 <= number - self.first < len(self.records) else None


class DesyncCheck:
    def __init__(self, store: Store, recorder: Recorder) -> None:
        self.store = store
        self.recorder = recorder
        self._posted: dict[str, tuple[int, int]] | None = None

    def check(self) -> str:
        """The report, on the one rank that is to give it, if the ranks differ."""
        groups = self.recorder.groups()
        positions = {channel.name: (channel.length, channel.digest) for channel in groups}
        if positions != self._posted:
            self.store.post("positions", positions)
            self._posted = positions
        has_evidence = bool(self.recorder.differing) or self._differs_from_a_neighbour(groups)
        if has_evidence or self.is_open():
            self.post_trace()
        return self._collect() if has_evidence and self.store.claim("desync") else ""

    def is_open(self) -> bool:
        return self.store.has("desync")

    def post_trace(self) -> None:
        self.store.post("trace", {channel.name: _packed(channel) for channel in self.recorder.groups()})

    def report_alone(self) -> str:
        """From the local ranks' memory, where the store is gone."""
        rows = {rank: self.recorder.local_ranks.last_collective(rank) for rank in self.recorder.differing}
        assert self.recorder.trace.latest
        rows[self.store.rank] = str(self.recorder.trace.latest[1])
        return f"the ranks are in different collectives.\n{rank_table(rows)}\n{SAME_ORDER} {SAME_STEPS}"

    def _differs_from_a_neighbour(self, groups: list[Channel]) -> bool:
        beside = {channel.name: _beside(self.store.rank, channel.members) for channel in groups}
        notes = self.store.read_of("positions", sorted(set().union(*beside.values())))
        for channel in groups:
            for rank in beside[channel.name] & notes.keys():
                length, digest = notes[rank].get(channel.name, (0, 0))
                has_left = bool(channel.recent) and channel.recent[-1][2].operation == LEAVING
                if channel.contradicts(length, digest) or (has_left and length > channel.length):
                    return True
        return False

    def _collect(self) -> str:
        deadline = time.monotonic() + COLLECTING
        while True:
            traces = self.store.read("trace")
            mismatch = _first_mismatch(traces)
            is_late = time.monotonic() > deadline
            if mismatch and (is_late or mismatch.is_complete()):
                return mismatch.report()
            if is_late:
                return f"the ranks have made different collectives, too long ago to say where.\n{SAME_ORDER}"
            time.sleep(0.05 + self.store.size / 2000)


def _beside(rank: int, members: list[int]) -> set[int]:
    place = members.index(rank)
    return {members[place - 1], members[(place + 1) % len(members)]} - {rank}


def _packed(channel: Channel) -> list[Any]:
    """A loop has few distinct records."""
    recent = channel.recent.copy()
    distinct: dict[Record, int] = {}
    places = [distinct.setdefault(record, len(distinct)) for _, _, record in recent]
    return [channel.members, recent[0][0] if recent else 1, list(distinct), places]


def _unpacked(members: list[int], first: int, distinct: list[list[Any]], places: list[int]) -> _Recent:
    records = [Record(*fields) for fields in distinct]
    return _Recent(members, first, [records[place] for place in places])


class _Mismatch(NamedTuple):
    by_rank: dict[int, _Recent]
    number: int  # of the group's first collective that differs

    def records(self, number: int) -> dict[int, Record]:
        return {rank: record for rank, recent in self.by_rank.items() if (record := recent.at(number))}

    def absent(self) -> set[int]:
        return set(next(iter(self.by_rank.values())).members) - self.records(self.number).keys()

    def is_complete(self) -> bool:
        return not self.absent()

    def report(self) -> str:
        records = self.records(self.number)
        text = f"the ranks are in different collectives{at_step(context.step)}.\n{_table(records, self.absent())}"
        earlier = self.number
        while len({record.site for record in self.records(earlier - 1).values()}) > 1:
            earlier -= 1
        if earlier < self.number:
            text += f"\nBefore that, calls from different lines were paired:\n{_table(self.records(earlier), set())}"
        return f"{text}\n{_remedy(list(records.values()))}"


def _first_mismatch(traces: Mapping[int, Mapping[str, list[Any]]]) -> _Mismatch | None:
    for name in dict.fromkeys(name for groups in traces.values() for name in groups):
        by_rank = {rank: _unpacked(*groups[name]) for rank, groups in traces.items() if name in groups}
        first = min(recent.first for recent in by_rank.values())
        last = max(recent.first + len(recent.records) for recent in by_rank.values())
        for number in range(first, last):
            mismatch = _Mismatch(by_rank, number)
            if len({record.signature for record in mismatch.records(number).values()}) > 1:
                return mismatch
    return None


def _table(records: Mapping[int, Record], absent: set[int]) -> str:
    width = max(len(record.shown) for record in records.values())
    rows = {rank: f"{record.shown:<{width}}  {record.site}" for rank, record in records.items()}
    return rank_table(rows | dict.fromkeys(absent, "hasn't come this far"))


def _remedy(records: list[Record]) -> str:
    if len({(record.operation, record.site) for record in records}) == 1:
        return SAME_SIZES
    if len({record.operation for record in records}) == 1:
        return f"{SAME_ORDER} {NO_BRANCH} {SAME_STEPS}\nIf these lines are meant to meet: {SAME_SIZES}"
    return f"{SAME_ORDER} {NO_BRANCH} {SAME_STEPS}"
