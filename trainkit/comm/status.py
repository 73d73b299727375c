"""What a stalled rank says of itself, and what the statuses of all ranks mean together."""

from typing import Literal, NamedTuple

from trainkit.comm.network import CHOOSE_INTERFACE
from trainkit.errors import at_step, name_ranks, rank_table

RAW = "a collective of DDP or torch.distributed"

State = Literal["waiting", "connecting", "raw", "gpu", "busy", "idle", "silent", "left"]
IN_OURS = ("waiting", "connecting")
_WORDS: dict[State, str] = {
    "waiting": "waiting in {what}   {site}",
    "connecting": "connecting to {what}",
    "raw": f"waiting in {RAW}   {{site}}",
    "gpu": "its GPU makes no progress   {site}   last queued: {what}",
    "busy": "computing   {site}",
    "idle": "sleeping, or waiting for input or output   {site}",
    "silent": "not responding: frozen, dead, not started, or in a call that holds the GIL",
    "left": "has left the program",
}


class Status(NamedTuple):
    state: State
    what: str = ""
    site: str = ""
    remedy: str = ""
    raw_count: int = 0  # collectives begun: torch's, and ours
    our_count: int = 0
    beat: int = 0  # it changes with every status that a rank posts

    def __str__(self) -> str:
        return _WORDS[self.state].format(what=self.what, site=self.site)


Statuses = dict[int, Status]


def ranks_in(statuses: Statuses, *states: str) -> list[int]:
    return [rank for rank, status in statuses.items() if status.state in states]


def deadlock(statuses: Statuses) -> bool:
    """Whether two ranks each wait in a collective, one ours and one raw, that the other hasn't begun."""
    ours = [status for status in statuses.values() if status.state == "waiting"]
    raw = [status for status in statuses.values() if status.state == "raw"]
    if not (ours and raw) or len(ours) + len(raw) < len(statuses):
        return False
    raw_is_ahead = min(status.raw_count for status in raw) > max(status.raw_count for status in ours)
    ours_is_ahead = min(status.our_count for status in raw) < max(status.our_count for status in ours)
    return raw_is_ahead and ours_is_ahead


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
            "NCCL_DEBUG=INFO. Ranks that are in different collectives of torch.distributed look the same."
        )
    if ranks_in(statuses, "connecting"):
        return "a connection", CHOOSE_INTERFACE
    return "a collective", "If it is only slow, raise train.timeout, or the timeout of trainkit.init()."


def waiting_report(statuses: Statuses, seconds: float, step: int | None) -> str:
    awaited, _ = cause(statuses)
    table = rank_table({rank: str(status) for rank, status in statuses.items()})
    return f"waited {seconds:.0f} s for {awaited}{at_step(step)}.\n{table}"
