"""Reads the states of all ranks together: are they deadlocked, and if not, whom is the job waiting for?

A rank that waits in operation number n of a channel can't go on until the other members have begun number n. If every
rank is blocked, and some are held up only by each other, that proves a deadlock. A handshake needs every member, so
ranks that wait in trainkit's collectives prove it among themselves, whatever other groups do. Anything less may just be
slow.
"""

import itertools
from collections.abc import Mapping

from trainkit.comm.calls import Call
from trainkit.comm.network import CHOOSE_INTERFACE
from trainkit.comm.trace import Wait
from trainkit.errors import at_step, name_ranks, rank_table
from trainkit.monitor.rank_state import BLOCKED, IN_OURS, RUNNING, RankState
from trainkit.monitor.recorder import RAW

States = Mapping[int, RankState]
_RAISE_THE_TIMEOUT = "raise train.timeout, or the timeout of trainkit.init()."


def ranks_in(states: States, *activities: str) -> list[int]:
    return [rank for rank, state in states.items() if state.activity in activities]


def is_deadlock(states: States) -> bool:
    blocked = {rank: states[rank] for rank in ranks_in(states, *BLOCKED)}
    gone = {rank: states[rank] for rank in ranks_in(states, "left") if states[rank].sequence_numbers}
    if _wait_in_a_ring({rank: states[rank] for rank in ranks_in(states, "waiting")}, gone):
        return True
    if len(blocked) + len(ranks_in(states, "left")) < len(states):
        return False
    return _wait_in_a_ring(blocked, {}) or _have_crossed([states[rank] for rank in ranks_in(states, "gpu")])


def _wait_in_a_ring(blocked: States, gone: States) -> bool:
    """Tell whether some ranks wait only for one another or the gone. Any with a thread that may go on are set aside."""
    while blocked:
        least = _least_begun(blocked)
        standing = {**blocked, **gone}
        stuck = {rank: state for rank, state in blocked.items() if _is_stuck(state, standing, least)}
        if len(stuck) == len(blocked):
            return True
        blocked = stuck
    return False


def _least_begun(states: States) -> dict[str, int]:
    least: dict[str, int] = {}
    for state in states.values():
        for channel, number in state.sequence_numbers.items():
            least[channel] = min(number, least.get(channel, number))
    return least


def _is_stuck(state: RankState, blocked: States, least: dict[str, int]) -> bool:
    are_held = [any(_is_held(wait, blocked, least) for wait in of_thread) for of_thread in state.waits]
    return bool(are_held) and all(are_held)


def _is_held(wait: Wait, blocked: States, least: dict[str, int]) -> bool:
    if wait.peer is None:
        return least.get(wait.channel, wait.number) < wait.number
    return wait.peer in blocked and blocked[wait.peer].sequence_numbers.get(wait.channel, 0) < wait.number


def _have_crossed(states: list[RankState]) -> bool:
    """Tell whether two GPUs have two collectives in opposite orders, which sequence numbers alone don't show.

    On NCCL the hosts run ahead. A GPU runs its collectives in the order of their launch, and those not begun come last.
    """
    orders = {pair for state in states for pair in itertools.combinations(state.queued, 2)}
    begun_by_some = {wait for state in states for wait in state.queued if wait.peer is None}
    for state in states:
        numbers = state.sequence_numbers
        to_come = [wait for wait in begun_by_some if numbers.get(wait.channel, wait.number) < wait.number]
        orders.update(itertools.product(state.queued, to_come))
    return any((second, first) in orders for first, second in orders)


def deadlocked_calls(states: States) -> dict[int, Call]:
    """Give the call that each rank is stuck in. For a GPU, that is the first which another rank hasn't begun."""
    blocked = {rank: states[rank] for rank in ranks_in(states, *BLOCKED)}
    least = _least_begun(blocked)
    calls = {}
    for rank, state in states.items():
        queued = zip(state.queued, state.described)
        held = next((f"{RAW}: {text}" for wait, text in queued if text and _is_held(wait, blocked, least)), "")
        calls[rank] = Call(held or state.what or str(state), state.site, remedy=state.remedy)
    return calls


def cannot_connect(states: States) -> bool:
    """Tell whether some ranks are still connecting though none is late, which leaves only the network to blame."""
    return bool(ranks_in(states, "connecting")) and len(ranks_in(states, *IN_OURS)) == len(states)


def cause(states: States) -> tuple[str, str]:
    """Give what the job waits for, and the remedy. Late ranks come first, since they make a GPU stand still too."""
    late = ranks_in(states, *RUNNING, "loading", "silent", "left")
    if len(ranks_in(states, "loading")) == len(states):
        return "its loader workers", (
            "Look at that sample. A batch that doesn't fit in shared memory never arrives either: enlarge /dev/shm, or "
            f"use no workers. If they are only slow, {_RAISE_THE_TIMEOUT}"
        )
    if late:
        return name_ranks(late), f"If that rank is only slow, {_RAISE_THE_TIMEOUT}"
    stalled = ranks_in(states, "gpu")
    if stalled:
        return f"the GPU of {name_ranks(stalled)}", (
            "One GPU or link that hangs holds up all the others. Look at nvidia-smi and dmesg, and run again with "
            "NCCL_DEBUG=INFO."
        )
    if ranks_in(states, "connecting"):
        return "a connection", CHOOSE_INTERFACE
    return "a collective", f"If it is only slow, {_RAISE_THE_TIMEOUT}"


def waiting_report(states: States, seconds: float, step: int | None) -> str:
    awaited, _ = cause(states)
    rows = {rank: str(state) for rank, state in states.items()}
    for state in states.values():
        for rank, last in state.stopped:
            rows[rank] = "not responding: a signal has stopped its process" + (f"   last in {last}" if last else "")
    return f"waited {seconds:.0f} s for {awaited}{at_step(step)}.\n{rank_table(rows)}"
