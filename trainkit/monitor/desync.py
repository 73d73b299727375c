"""Finds ranks that have made different raw collectives, also on different machines, and words the report.

Twice a second each rank posts its sequence number and a running hash for each process group, and compares them with
those of the rank before it and the rank after it. The first to see a difference asks for everyone's recent records, and
looks for the first mismatch in them. No rank waits for another meanwhile.
"""

import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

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

History = dict[int, dict[int, Record]]  # the end of one group's traces, by sequence number and then by rank


class DesyncCheck:
    def __init__(self, store: Store, recorder: Recorder) -> None:
        self.store = store
        self.recorder = recorder
        self._posted: dict[str, tuple[int, int]] | None = None

    def check(self) -> str:
        """Compare with the neighbours. If the ranks differ, one of them gets the report."""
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
        """Word the mismatch from the local ranks' memory, where the store is gone."""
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
        """Word the first mismatch, once all of its group's ranks have posted their traces or the time is up."""
        deadline = time.monotonic() + COLLECTING
        while True:
            is_late = time.monotonic() > deadline
            report = _first_mismatch(self.store.read("trace"), needs_all_members=not is_late)
            if report:
                return report
            if is_late:
                return f"the ranks have made different collectives, too long ago to say where.\n{SAME_ORDER}"
            time.sleep(0.05 + self.store.size / 2000)


def _beside(rank: int, members: list[int]) -> set[int]:
    place = members.index(rank)
    return {members[place - 1], members[(place + 1) % len(members)]} - {rank}


def _packed(channel: Channel) -> list[Any]:
    """Give the members, the first record's number, and the records, of which a loop has few distinct ones."""
    recent = channel.recent.copy()
    distinct: dict[Record, int] = {}
    places = [distinct.setdefault(record, len(distinct)) for _, _, record in recent]
    return [channel.members, recent[0][0] if recent else 1, list(distinct), places]


def _first_mismatch(traces: Mapping[int, Mapping[str, list[Any]]], needs_all_members: bool) -> str:
    """Word the first collective in which the ranks of a group differ, if the posted traces show one."""
    histories: dict[str, History] = defaultdict(lambda: defaultdict(dict))
    members = {}
    for rank, groups in traces.items():
        for name, (ranks, first, distinct, places) in groups.items():
            members[name] = set(ranks)
            unpacked = [Record(*fields) for fields in distinct]
            for number, place in enumerate(places, first):
                histories[name][number][rank] = unpacked[place]
    for name, history in histories.items():
        for number, records in sorted(history.items()):
            if len({record.signature for record in records.values()}) > 1:
                absent = members[name] - records.keys()
                return "" if absent and needs_all_members else _report(history, number, absent)
    return ""


def _report(history: History, number: int, absent: set[int]) -> str:
    text = f"the ranks are in different collectives{at_step(context.step)}.\n{_table(history[number], absent)}"
    earlier = number
    while len({record.site for record in history[earlier - 1].values()}) > 1:
        earlier -= 1
    if earlier < number:
        text += f"\nBefore that, calls from different lines were paired:\n{_table(history[earlier], set())}"
    return f"{text}\n{_remedy(list(history[number].values()))}"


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
