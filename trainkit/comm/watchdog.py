"""A thread that notices what signatures can't: a rank that is slow, frozen, gone, or in a raw collective.

While collectives complete it reads two counters and sends nothing. A rank that has stalled posts a short
status to the store. One of the ranks that wait reads them all, says whom the job waits for, and ends the
job if the ranks wait for each other or the timeout has passed.
"""

import contextlib
import linecache
import os
import sys
import threading
import time
import traceback
from types import FrameType
from typing import NamedTuple

import torch.distributed as dist

from trainkit.comm import compat, failure
from trainkit.comm.calls import Call, at_step, mismatch_report, user_line
from trainkit.errors import name_ranks, rank_table

TICK = 0.25  # seconds, like the rest
STALL = 0.75  # without progress, before a rank turns to the store
DEADLOCK = 1.5  # that a circular wait must last
NOTICE = 10.0  # before the first word about a slow rank; the gaps then double
SILENT = 5.0  # without a new status, before a rank counts as frozen
IDLE = 0.1  # of a core; a rank that uses less isn't computing
RAW = "a collective of DDP or torch.distributed"
_RAW_FOLDERS = tuple(
    os.path.join("torch", name, "") for name in ("distributed", "autograd", os.path.join("nn", "parallel"))
)


class Status(NamedTuple):
    state: str  # "waiting" in a collective of ours, in a "raw" one, "busy", "idle", "silent" or "left"
    what: str = ""
    site: str = ""
    remedy: str = ""
    raw_count: int = 0  # collectives begun: torch's, and ours
    our_count: int = 0
    beat: int = 0

    def __str__(self) -> str:
        return {
            "waiting": f"waiting in {self.what}   {self.site}",
            "raw": f"waiting in {RAW}   {self.site}",
            "busy": f"computing   {self.site}",
            "idle": f"sleeping, or waiting for input or output   {self.site}",
            "silent": "not responding: frozen, dead, not started, or in a call that holds the GIL",
            "left": "has left the program",
        }[self.state]


def deadlock(statuses: dict[int, Status]) -> bool:
    """Whether two ranks each wait in a collective, one ours and one raw, that the other hasn't begun."""
    ours = [status for status in statuses.values() if status.state == "waiting"]
    raw = [status for status in statuses.values() if status.state == "raw"]
    if not (ours and raw) or len(ours) + len(raw) < len(statuses):
        return False
    raw_ahead = min(status.raw_count for status in raw) > max(status.raw_count for status in ours)
    return raw_ahead and min(status.our_count for status in raw) < max(status.our_count for status in ours)


def waiting_report(statuses: dict[int, Status], seconds: float, step: int | None) -> str:
    late = [rank for rank, status in statuses.items() if status.state not in ("waiting", "raw")]
    table = rank_table({rank: str(status) for rank, status in statuses.items()})
    return f"waited {seconds:.0f} s for {name_ranks(late) if late else 'a collective'}{at_step(step)}.\n{table}"


class Watchdog:
    def __init__(self, board: failure.Board, timeout: float) -> None:
        self.board, self.link, self.timeout = board, board.link, timeout
        self._period = TICK * max(1.0, self.link.size / 250)  # at most 1,000 posts a second in all
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._closed = threading.Event()
        self._beat = 0
        self._restart()
        self._thread = threading.Thread(target=self._watch, name="trainkit-watchdog", daemon=True)
        if self.link.size > 1 or self._launcher:
            self._thread.start()

    def close(self) -> None:
        if self._thread.is_alive():
            self._closed.set()
            self._thread.join(2.0)
            # Only torchrun's store is sure to outlive rank 0.
            if self._launcher and self.link.size > 1:
                with contextlib.suppress(RuntimeError):
                    self.board.post("left", True)

    def _restart(self) -> None:
        self._moved = self._free = self._no_deadlock = time.monotonic()
        self._notice = NOTICE
        self._heard: dict[int, tuple[int, float]] = {}  # rank -> its last beat, and when we first saw it

    def _watch(self) -> None:
        progress, polled, cpu = (0, 0), time.monotonic(), time.process_time()
        while not self._closed.wait(TICK):
            if self._launcher and os.getppid() != self._launcher:
                failure.leave()
            if self.link.size == 1 or dist.group.WORLD is not self.link.group:
                continue
            now, latest = time.monotonic(), (self.link.rounds, compat.raw_collectives(self.link.group))
            if latest != progress:
                progress = latest
                self._restart()
            if now - polled < self._period:
                continue
            busy = time.process_time() - cpu > IDLE * (now - polled)
            polled, cpu = now, time.process_time()
            if now - self._moved >= STALL:
                try:
                    self._stalled(now, busy, progress)
                except RuntimeError:  # the store's host has exited; a rank that still needs it will say so
                    if self._launcher:
                        time.sleep(failure.ROLL_CALL)
                        continue
                    return

    def _stalled(self, now: float, busy: bool, progress: tuple[int, int]) -> None:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        if self.board.has("failure"):
            failure.end_job(self.board, "", _stack(frame))
        self._beat += 1
        call = self.link.waiting
        state = "waiting" if call else "busy" if busy else "raw" if _in_raw_collective(frame) else "idle"
        what, site, remedy = (call.what, call.site, call.remedy) if call else (RAW, user_line(frame), "")
        self.board.post("status", Status(state, what, site, remedy, progress[1], self.link.count, self._beat))
        if state not in ("waiting", "raw"):
            self._free = self._no_deadlock = now
        elif self.board.claim(f"reporter/{state}/{progress}"):
            self._report(now, state, frame)

    def _report(self, now: float, state: str, frame: FrameType | None) -> None:
        statuses = self._statuses(now)
        if state == "raw" and any(status.state == "waiting" for status in statuses.values()):
            return  # that rank reports
        waited = now - self._free
        if not deadlock(statuses):
            self._no_deadlock = now
        if now - self._no_deadlock >= DEADLOCK:
            calls = {rank: Call(status.what, status.site, remedy=status.remedy) for rank, status in statuses.items()}
            failure.end_job(self.board, f"RankMismatch: {mismatch_report(calls, self.link.step)}", _stack(frame))
        if waited >= self.timeout:
            headline = (
                f"Timeout: the job {waiting_report(statuses, waited, self.link.step)}\n"
                "If that rank is only slow, raise train.timeout, or the timeout of trainkit.init()."
            )
            failure.end_job(self.board, headline, _stack(frame), stacks=True)
        if waited >= self._notice:
            self._notice *= 2
            report = waiting_report(statuses, waited, self.link.step)
            failure.say(f"trainkit: the job has {report}\nIt goes on waiting, for {self.timeout:.0f} s in all.")

    def _statuses(self, now: float) -> dict[int, Status]:
        """Each rank's status. One counts only once its beat has changed, since it may be from an earlier stall."""
        statuses = dict.fromkeys(range(self.link.size), Status("silent"))
        for rank, note in self.board.read("status").items():
            status = Status(*note)
            beat, when = self._heard.setdefault(rank, (status.beat, -SILENT))
            if beat != status.beat:
                self._heard[rank] = (status.beat, when := now)
            if now - when < max(SILENT, 3 * self._period):
                statuses[rank] = status
        return statuses | dict.fromkeys(self.board.read("left"), Status("left"))


def _in_raw_collective(frame: FrameType | None) -> bool:
    """Whether an idle thread is inside torch's distributed code, or waits for an asynchronous collective."""
    if frame is None:
        return False
    file = frame.f_code.co_filename
    if any(folder in file for folder in _RAW_FOLDERS):
        return True
    return ".wait()" in linecache.getline(file, frame.f_lineno)


def _stack(frame: FrameType | None) -> str:
    return "".join(traceback.format_stack(frame)) if frame else "has no stack\n"
