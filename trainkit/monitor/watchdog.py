"""Reports a hang: decides what to say, and when to end the job, once this rank has made no progress for a while.

A stalled rank posts its state to the store several times a second. One of the waiting ranks reads all the states, and
gives notices that name whom the job waits for. It ends the job only on proof that it can't go on: a deadlock, a failed
GPU, a dead rank, or a timeout that has passed. The timeout holds even if the store is lost, since each rank keeps its
own time.
"""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from trainkit import compat
from trainkit.comm.calls import mismatch_report
from trainkit.comm.context import context
from trainkit.comm.group import Group
from trainkit.errors import at_step, rank_table
from trainkit.monitor import deadlock
from trainkit.monitor.deadlock import States, ranks_in
from trainkit.monitor.rank_state import BLOCKED, IN_OURS, RUNNING, Inspector, RankState
from trainkit.monitor.recorder import Recorder
from trainkit.monitor.shutdown import EndTheJob, dead_ranks, lost_report, say
from trainkit.monitor.store import Store, Unreachable

# Durations by `clock`, which tests can set so that they needn't wait.
clock: Callable[[], float] = time.monotonic
NOTICE = 10.0  # seconds before the first word about a slow rank; the gaps then double
STOPPED = 10.0  # the timeout for a rank that a signal has stopped, unless the user has chosen one
CONNECT = 20.0  # for a connection between ranks that are both there
AFTER_SIGTERM = 10.0  # the timeout once the job has been told to end, unless it waits for ranks that are running
STAND_IN = 3.0  # past the timeout, after which a rank stops counting on another to end the job

# Durations in real seconds, which depend on how soon the other ranks' threads answer.
DEADLOCK = 1.5  # that a circular wait must last
SILENT = 5.0  # without a new state, before a rank counts as not responding

THAW = "Something sent it SIGSTOP, as Ctrl-Z does. To have the job wait for such a rank, give it a timeout."
NO_STORE = "That machine holds the job's store, which doesn't answer. It has frozen or failed, or its link is cut."
_REPORTS_FIRST = (IN_OURS, ("raw", "gpu"), ("loading",))  # ranks in an earlier entry know more


@dataclass
class Limits:
    timeout: float  # seconds that a rank waits for another, for its GPU or for a loader worker
    is_chosen: bool = False  # by the user, and then it holds for a stopped rank too
    is_told_to_end: Callable[[], bool] = bool  # by a signal that the program has caught


class Watchdog:
    """Follows one stall. `look` raises `EndTheJob` when that is called for."""

    def __init__(
        self, group: Group, store: Store, recorder: Recorder, device: torch.device, limits: Limits, period: float
    ) -> None:
        self.group = group
        self.store = store
        self.local_ranks = recorder.local_ranks
        self.limits = limits
        self.inspector = Inspector(group, recorder, device)
        self._silent_after = max(SILENT, 3 * period)
        self._began = clock()
        # The last time that ...
        self._ran_at = self._began  # this rank was running
        self._was_connected_at = self._began  # the job wasn't waiting for a connection alone
        self._was_untold_at = self._began  # no signal had told it to end
        self._deadlock_since = math.inf
        self._stopped_since: dict[int, float] = {}
        self._notices = 0
        self._heard: dict[int, tuple[int, float]] = {}  # rank -> its last beat, and when we first saw that
        self._listening_since = math.inf

    def look(self, stall: str) -> None:
        """Post this rank's state, and act on all ranks'. `stall` is equal on those that have stalled at one point."""
        own = self._own_state()
        with contextlib.suppress(Unreachable):
            self.store.post("state", own)
        if not self.limits.is_told_to_end():
            self._was_untold_at = clock()
        if own.activity in RUNNING:
            self._while_running(own, stall)
        else:
            self._while_waiting(own, stall)

    def _own_state(self) -> RankState:
        state = self.inspector.rank_state()
        stopped = self.local_ranks.stopped() if state.activity in BLOCKED else []
        self._stopped_since = {rank: self._stopped_since.get(rank, clock()) for rank in stopped}
        last_seen = [(rank, self.local_ranks.last_collective(rank)) for rank in stopped]
        return state._replace(stopped=last_seen, beat=time.monotonic_ns())

    # ---- This rank waits ----

    def _while_waiting(self, own: RankState, stall: str) -> None:
        waited = clock() - self._ran_at
        timeout = self.limits.timeout
        is_frozen = (
            not self.limits.is_chosen and clock() - min(self._stopped_since.values(), default=math.inf) >= STOPPED
        )
        is_told_to_end = min(waited, clock() - self._was_untold_at) >= AFTER_SIGTERM
        if own.activity in ("raw", "gpu") and waited >= DEADLOCK:
            self._look_for_the_dead(own)

        # Of the ranks that wait alike, only the first reads all states, so that a large job's store can keep up.
        must_act = is_frozen or is_told_to_end or waited >= timeout + STAND_IN
        try:
            is_first = self.store.claim(f"reporter/{'ours' if own.activity in IN_OURS else own.activity}/{stall}")
            if not (is_first or must_act):
                return
            states = self._states(own)
            if not self._has_heard_enough(states):
                return
            _, remedy = deadlock.cause(states)
        except Unreachable:
            is_first = True
            hosts = [] if self.store.is_closed else self.local_ranks.on_first_machine
            states = dict.fromkeys(hosts, RankState("silent")) | {self.group.rank: own}
            remedy = NO_STORE if len(states) > 1 else deadlock.cause(states)[1]
        best_informed = next(ranks for activities in _REPORTS_FIRST if (ranks := ranks_in(states, *activities)))
        is_reporter = is_first and self.group.rank in best_informed
        is_deadlock = len(states) == self.group.size and deadlock.is_deadlock(states)
        self._deadlock_since = min(self._deadlock_since, time.monotonic()) if is_deadlock else math.inf
        if not deadlock.cannot_connect(states):
            self._was_connected_at = clock()
        if not (is_reporter or must_act):
            return

        report = deadlock.waiting_report(states, waited, context.step)
        if time.monotonic() - self._deadlock_since >= DEADLOCK:
            raise EndTheJob(f"RankMismatch: {mismatch_report(deadlock.deadlocked_calls(states), context.step)}")
        if is_frozen:
            raise EndTheJob(f"Frozen: the job {report}\n{THAW}")
        if is_told_to_end and not ranks_in(states, *RUNNING):
            raise EndTheJob(f"Stopped: a signal told the job to end, and it {report}", shows_stacks=True)
        if waited >= timeout or clock() - self._was_connected_at >= CONNECT:
            raise EndTheJob(f"Timeout: the job {report}\n{remedy}", shows_stacks=True)
        ends_soon = self._stopped_since and not self.limits.is_chosen
        if is_reporter and not ends_soon and waited >= NOTICE * 2**self._notices:
            self._notices += 1
            limit = f", for {timeout:.0f} s in all" if math.isfinite(timeout) else ""
            say(f"trainkit: the job has {report}\nIt goes on waiting{limit}.")

    def _look_for_the_dead(self, own: RankState) -> None:
        """End the job if this rank waits for a dead one, which NCCL would do without a word."""
        trace = self.group.trace
        awaited = {rank for waits in own.waits for wait in waits for rank in trace.channels[wait.channel].members}
        if own.activity == "gpu":  # it is long past most of what it was given
            awaited = set(trace.latest[0].members if trace.latest else range(self.group.size))
        dead = dead_ranks(self.store, self.local_ranks)
        if awaited.intersection(dead):
            raise EndTheJob(lost_report(dead, self.local_ranks))

    # ---- This rank runs the program's own code ----

    def _while_running(self, own: RankState, stall: str) -> None:
        """Give a notice if all ranks have run for long. Nothing shows that the program is stuck, so it goes on."""
        self._ran_at = max(self._began, clock() - self.inspector.seconds_parked())
        self._was_connected_at, self._deadlock_since = clock(), math.inf

        timeout = self.limits.timeout
        if math.isinf(timeout) and self.group.torch_group is not None:
            timeout = compat.timeout_of(self.group.torch_group)
        seconds = clock() - self._began
        shows_progress = self.group.size > 1 or context.step is not None  # by its collectives or its steps
        if not shows_progress or seconds < timeout * 2**self._notices:
            return
        with contextlib.suppress(Unreachable):
            if not self.store.claim(f"reporter/running/{stall}"):
                return
            states = self._states(own)
            if self._has_heard_enough(states) and not ranks_in(states, *IN_OURS, *BLOCKED, "loading"):
                self._notices += 1
                table = rank_table({rank: str(state) for rank, state in states.items()})
                say(
                    f"trainkit: the job has made no progress for {seconds:.0f} s{at_step(context.step)}.\n{table}\n"
                    "No rank waits for another, so it goes on."
                )

    # ---- The other ranks ----

    def _states(self, own: RankState) -> States:
        """Read each rank's state. One counts only once its beat has changed, since it may be from an earlier stall."""
        now = time.monotonic()
        self._listening_since = min(self._listening_since, now)
        states = dict.fromkeys(range(self.group.size), RankState("silent"))
        for rank, note in self.store.read("state").items():
            state = RankState.from_json(note)
            beat, since = self._heard.setdefault(rank, (state.beat, -math.inf))
            if beat != state.beat:
                since = now
                self._heard[rank] = (state.beat, since)
            if now - since < self._silent_after:
                states[rank] = state
        for rank, last_numbers in self.store.read("left").items():
            states[rank] = RankState("left", sequence_numbers=last_numbers)
        return states | {self.group.rank: own}

    def _has_heard_enough(self, states: States) -> bool:
        """Tell whether the silent ranks have had time to answer. At first every rank seems silent."""
        return not ranks_in(states, "silent") or time.monotonic() - self._listening_since >= self._silent_after / 3
