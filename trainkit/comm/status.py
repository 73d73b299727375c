"""What a stalled rank says of itself, and what the statuses of all ranks mean together."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from trainkit.comm.calls import Call
from trainkit.comm.network import CHOOSE_INTERFACE
from trainkit.comm.trail import Wait
from trainkit.errors import at_step, name_ranks, rank_table

RAW = "a collective of DDP or torch.distributed"

State = Literal["waiting", "connecting", "raw", "gpu", "busy", "idle", "silent", "left"]
IN_OURS = ("waiting", "connecting")
BLOCKED = ("waiting", "raw", "gpu")
_WORDS: dict[State, str] = {
    "waiting": "waiting in {what}   {site}",
    "connecting": "connecting to {what}",
    "raw": "waiting in {what}   {site}",
    "gpu": "its GPU makes no progress   {site}   last queued: {what}",
    "busy": "computing   {site}",
    "idle": "sleeping, or waiting for input or output   {site}",
    "silent": "not responding: frozen, dead, not started, or in a call that holds the GIL",
    "left": "has left the program",
}


class Standing(NamedTuple):
    """A rank's place in each channel of `trail.py`. trainkit's own collectives are one more."""

    begun: Mapping[str, int] = {}
    waits: Sequence[Wait] = ()
    blocking: Sequence[Wait] = ()  # in the order of their launch
    described: Sequence[str] = ()  # each of those with its line, where the GPU is stalled


class Status(NamedTuple):
    state: State
    what: str = ""
    site: str = ""
    remedy: str = ""
    standing: Standing = Standing()
    frozen: Sequence[tuple[int, str]] = ()  # the ranks on its machine that are, and their last collectives
    beat: int = 0  # it changes with every status that a rank posts

    @staticmethod
    def from_json(fields: list[Any]) -> "Status":
        status = Status(*fields)
        begun, *lists, described = fields[Status._fields.index("standing")]
        waits, blocking = ([Wait(*wait) for wait in each] for each in lists)
        return status._replace(standing=Standing(begun, waits, blocking, described))

    def __str__(self) -> str:
        return _WORDS[self.state].format(what=self.what, site=self.site)


Statuses = dict[int, Status]


def ranks_in(statuses: Statuses, *states: str) -> list[int]:
    return [rank for rank, status in statuses.items() if status.state in states]


def deadlock(statuses: Statuses) -> bool:
    """Whether no rank is working, and some wait for each other."""
    blocked = {rank: statuses[rank].standing for rank in ranks_in(statuses, *BLOCKED)}
    if len(blocked) + len(ranks_in(statuses, "left")) < len(statuses):
        return False
    return _wait_in_a_ring(blocked) or _have_crossed([blocked[rank] for rank in ranks_in(statuses, "gpu")])


def _wait_in_a_ring(blocked: dict[int, Standing]) -> bool:
    """Ranks that wait for none of the rest are set aside, until none is left or all wait for one another."""
    while blocked:
        least = _least_begun(blocked)
        stuck = {rank: own for rank, own in blocked.items() if any(_is_held(w, blocked, least) for w in own.waits)}
        if len(stuck) == len(blocked):
            return True
        blocked = stuck
    return False


def _least_begun(standings: dict[int, Standing]) -> dict[str, int]:
    least: dict[str, int] = {}
    for standing in standings.values():
        for channel, count in standing.begun.items():
            least[channel] = min(count, least.get(channel, count))
    return least


def _is_held(wait: Wait, blocked: dict[int, Standing], least: dict[str, int]) -> bool:
    if wait.peer is None:
        return least.get(wait.channel, wait.number) < wait.number
    return wait.peer in blocked and blocked[wait.peer].begun.get(wait.channel, 0) < wait.number


def _have_crossed(standings: list[Standing]) -> bool:
    """On NCCL the hosts run ahead, so ranks that wait for each other may have begun what the others wait for.

    A rank's GPU runs its collectives in the order of their launch, and those that it hasn't begun come last.
    """
    orders = {pair for standing in standings for pair in itertools.combinations(standing.blocking, 2)}
    begun_by_some = {wait for standing in standings for wait in standing.blocking if wait.peer is None}
    for standing in standings:
        to_come = [wait for wait in begun_by_some if standing.begun.get(wait.channel, wait.number) < wait.number]
        orders.update(itertools.product(standing.blocking, to_come))
    return any((second, first) in orders for first, second in orders)


def deadlocked_calls(statuses: Statuses) -> dict[int, Call]:
    """A GPU is stuck in the first collective that another rank hasn't begun, whatever its host has queued since."""
    blocked = {rank: statuses[rank].standing for rank in ranks_in(statuses, *BLOCKED)}
    least = _least_begun(blocked)
    calls = {}
    for rank, status in statuses.items():
        queued = zip(status.standing.blocking, status.standing.described)
        held = next((f"{RAW}: {text}" for wait, text in queued if text and _is_held(wait, blocked, least)), "")
        calls[rank] = Call(held or status.what or str(status), status.site, remedy=status.remedy)
    return calls


def cannot_connect(statuses: Statuses) -> bool:
    """Whether some ranks are still connecting though none is late, which leaves only the network to blame."""
    return bool(ranks_in(statuses, "connecting")) and len(ranks_in(statuses, *IN_OURS)) == len(statuses)


def cause(statuses: Statuses) -> tuple[str, str]:
    """What the job waits for, and the remedy. A GPU also stands still while it waits for a rank that is late."""
    late = ranks_in(statuses, "busy", "idle", "silent", "left")
    if late:
        return name_ranks(late), "If that rank is only slow, raise train.timeout, or the timeout of trainkit.init()."
    stalled = ranks_in(statuses, "gpu")
    if stalled:
        return f"the GPU of {name_ranks(stalled)}", (
            "One GPU or link that hangs holds up all the others. Look at nvidia-smi and dmesg, and run again with "
            "NCCL_DEBUG=INFO."
        )
    if ranks_in(statuses, "connecting"):
        return "a connection", CHOOSE_INTERFACE
    return "a collective", "If it is only slow, raise train.timeout, or the timeout of trainkit.init()."


def frozen_ranks(statuses: Statuses) -> dict[int, str]:
    return {rank: last for status in statuses.values() for rank, last in status.frozen}


def waiting_report(statuses: Statuses, seconds: float, step: int | None) -> str:
    awaited, _ = cause(statuses)
    rows = {rank: str(status) for rank, status in statuses.items()}
    for rank, last in frozen_ranks(statuses).items():
        rows[rank] = "not responding: a signal has stopped its process" + (f"   last in {last}" if last else "")
    table = rank_table(rows)
    return f"waited {seconds:.0f} s for {awaited}{at_step(step)}.\n{table}"
