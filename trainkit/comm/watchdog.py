"""A thread that notices what signatures can't: a rank that is slow, frozen or gone, a raw collective, a stalled GPU.

A rank that has stalled posts a short status to the store. One of the ranks that wait reads them all, says whom the job
waits for, and ends the job if the ranks wait for each other or the timeout has passed.
"""

import contextlib
import math
import os
import threading
import time
from typing import NoReturn

import torch
import torch.distributed as dist

from trainkit import device as devices
from trainkit.comm import compat, failure, launcher
from trainkit.comm.calls import mismatch_report, script_line
from trainkit.comm.cover import Cover
from trainkit.comm.group import Group
from trainkit.comm.outlook import GpuFailure, Outlook, stack_of
from trainkit.comm.scope import scope
from trainkit.comm.status import (
    BLOCKED,
    IN_OURS,
    Status,
    Statuses,
    cannot_connect,
    cause,
    deadlock,
    deadlocked_calls,
    frozen_ranks,
    ranks_in,
    waiting_report,
)
from trainkit.errors import at_step

TICK = 0.25  # seconds, like the rest
STALL = 0.75  # without progress, before a rank turns to the store
DEADLOCK = 1.5  # that a circular wait must last
NOTICE = 10.0  # before the first word about a slow rank; the gaps then double
CONNECT = 20.0  # for a connection between ranks that are both there
SILENT = 5.0  # without a new status, before a rank counts as not responding
CLOSING = 3.0  # for which the store's host waits, until the others have stopped using it
IDLE = 0.1  # of a core; a rank that uses less isn't computing
THAW = "Something sent it SIGSTOP, as Ctrl-Z does. To have the job wait for such a rank, give it a timeout."


class Watchdog:
    def __init__(self, group: Group, ending: failure.Ending, device: torch.device, timeout: float) -> None:
        self.group = group
        self.ending = ending
        self.board = ending.board
        self.timeout = timeout
        self.is_timeout_chosen = False  # by the user, and then it holds for a frozen rank too
        self.cover: Cover | None = None
        self._device = device
        self._period = TICK * max(1.0, group.size / 250)  # at most 1,000 posts a second in all
        self._torchrun = os.getppid() if launcher.torchrun_id() is not None else None
        self._can_stall = group.size > 1 or devices.is_gpu(device)
        self._has_store = True
        self._closed = threading.Event()
        self._beat = 0
        self._note_progress()
        self._thread = threading.Thread(target=self._watch, name="trainkit-watchdog", daemon=True)
        if self._can_stall or self._torchrun:
            self._thread.start()

    @property
    def device(self) -> torch.device:
        """A script that is only watched has named none, but its collectives show it."""
        return (self.cover and self.cover.recorder.gpu) or self._device

    def close(self, words: str = "the end of the program", site: str = "") -> None:
        """This rank leaves the group. If others are in a collective that it hasn't made, the job ends instead."""
        if not self._thread.is_alive():
            return
        if self.cover:
            self.cover.recorder.leave(words, site)
        self._closed.set()
        self._thread.join(2 * failure.ROLL_CALL)
        if self.cover:
            self.cover.close()
        if self.group.size > 1 and self._has_store:
            with contextlib.suppress(RuntimeError):
                self._take_leave()

    def _take_leave(self) -> None:
        if self.cover:
            self.cover.inquest.hand_in()
            self._end_if(self.cover.review())
            if self.cover.inquest.is_open():
                self.board.wait("reported", 2 * failure.ROLL_CALL)
                failure.leave()
        self.board.post("left", True)
        if self.group.is_main and not launcher.hosts_the_store():
            self.board.claim("closing")
            deadline = time.monotonic() + CLOSING
            while len(self.board.read("left")) < self.group.size and time.monotonic() < deadline:
                time.sleep(0.02)

    def on_sigterm(self) -> None:
        """The signal may be the launcher's answer to another rank's end, which nobody has reported yet."""
        if self.cover is None or not self._has_store or self._closed.is_set():
            return
        if failure.ending.locked() or self.ending.has_begun():
            self._end("")
        self._end_if(self.cover.lost(only_if_awaited=False) or self.cover.review())
        self.board.post("left", True)

    def _end(self, headline: str, show_stacks: bool = False) -> NoReturn:
        self.ending.now(headline, stack_of(compat.main_threads_frame()), show_stacks)

    def _end_if(self, headline: str) -> None:
        if headline:
            self._end(headline)

    def _note_progress(self) -> None:
        now = time.monotonic()
        self._moved = now
        self._blocked_since = now  # waiting for something else, rather than working
        self._sound_until = now  # the last time that the ranks weren't seen waiting for each other
        self._next_notice = NOTICE
        self._heard: dict[int, tuple[int, float]] = {}  # rank -> its last beat, and when we first saw it
        self._outlook = Outlook(self.group, self.cover.recorder if self.cover else None, self.device)
        if self.cover:
            self.cover.neighbours.forget_stops()

    def _progress(self) -> tuple[int, ...]:
        raw = self.cover.recorder.trail.length if self.cover else -1
        return self.group.rounds, compat.raw_collectives(self.group.torch_group), raw

    def _watch(self) -> None:
        progress: tuple[int, ...] = ()
        polled, cpu_time = time.monotonic(), time.process_time()
        while not self._closed.wait(TICK):
            if self._torchrun and os.getppid() != self._torchrun:
                failure.leave()
            if not self._can_stall or dist.group.WORLD is not self.group.torch_group:
                continue
            if self._progress() != progress:
                progress = self._progress()
                self._note_progress()
            now = time.monotonic()
            if now - polled < self._period:
                continue
            is_busy = time.process_time() - cpu_time > IDLE * (now - polled)
            polled, cpu_time = now, time.process_time()
            try:
                self._poll(now, is_busy, progress)
            except RuntimeError:  # the store's host has exited; a rank that still needs it will say so
                if self._torchrun:
                    time.sleep(failure.ROLL_CALL)
                self._has_store = self._torchrun is not None
            if self.cover and self.cover.recorder.objectors and not self._has_store:
                self._end(f"RankMismatch: {self.cover.inquest.report_alone()}")

    def _poll(self, now: float, is_busy: bool, progress: tuple[int, ...]) -> None:
        has_stalled = now - self._moved >= STALL
        is_review_due = self.cover is not None and self.cover.is_review_due(now, 2 * self._period)
        if not self._has_store or not (has_stalled or is_review_due):
            return
        if has_stalled and self.ending.has_begun():
            self._end("")
        if self.cover and is_review_due:
            self._end_if(self.cover.review())
        if not launcher.hosts_the_store() and self.board.has("closing"):
            self._has_store = False
            self.board.post("left", True)
        elif has_stalled:
            self._on_stall(now, is_busy, progress)

    def _on_stall(self, now: float, is_busy: bool, progress: tuple[int, ...]) -> None:
        self._beat += 1
        status = self._own_status(now, is_busy)._replace(beat=self._beat)
        if self.cover and status.state in BLOCKED:
            status = status._replace(frozen=self.cover.frozen())
            if now - self._blocked_since >= DEADLOCK and status.state != "waiting":
                self._end_if(self.cover.lost(only_if_awaited=True))
        self.board.post("status", status)
        if status.state in ("busy", "idle"):
            gpu = self._outlook.gpu
            self._blocked_since = gpu.parked_since if gpu else now
            self._sound_until = now
            return
        # Of the ranks that wait alike, only the first reads all statuses.
        is_in_ours = status.state in IN_OURS
        if not self.board.claim(f"reporter/{'ours' if is_in_ours else status.state}/{progress}"):
            return
        statuses = self._statuses(now)
        if is_in_ours or not ranks_in(statuses, *IN_OURS):  # a rank in one of our collectives knows most
            self._report(statuses, now)

    def _own_status(self, now: float, is_busy: bool) -> Status:
        frame = compat.main_threads_frame()
        try:
            return self._outlook.status(frame, now, is_busy)
        except GpuFailure as error:
            where = f"The GPU of rank {self.group.rank} failed{at_step(scope.step)}, in {script_line(frame)}."
            self._end(f"{where} It had last queued {self._outlook.last_queued()}.\n{error.__cause__}")

    def _report(self, statuses: Statuses, now: float) -> None:
        is_deadlock = deadlock(statuses)
        if not (is_deadlock or cannot_connect(statuses)):
            self._sound_until = now
        if is_deadlock and now - self._sound_until >= DEADLOCK:
            self._end(f"RankMismatch: {mismatch_report(deadlocked_calls(statuses), scope.step)}")

        waited = now - self._blocked_since
        report = waiting_report(statuses, waited, scope.step)
        if frozen_ranks(statuses) and not self.is_timeout_chosen:
            self._end(f"Frozen: the job {report}\n{THAW}")
        if waited >= self.timeout or now - self._sound_until >= CONNECT:
            _, remedy = cause(statuses)
            self._end(f"Timeout: the job {report}\n{remedy}", show_stacks=True)
        if waited >= self._next_notice:
            self._next_notice *= 2
            limit = f", for {self.timeout:.0f} s in all" if math.isfinite(self.timeout) else ""
            failure.say(f"trainkit: the job has {report}\nIt goes on waiting{limit}.")

    def _statuses(self, now: float) -> Statuses:
        """Each rank's status. One counts only once its beat has changed, since it may be from an earlier stall."""
        statuses = dict.fromkeys(range(self.group.size), Status("silent"))
        for rank, note in self.board.read("status").items():
            status = Status.from_json(note)
            beat, since = self._heard.setdefault(rank, (status.beat, -SILENT))
            if beat != status.beat:
                since = now
                self._heard[rank] = (status.beat, since)
            if now - since < max(SILENT, 3 * self._period):
                statuses[rank] = status
        for rank in self.board.read("left"):
            statuses[rank] = Status("left")
        return statuses
