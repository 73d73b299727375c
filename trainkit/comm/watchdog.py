"""A thread that notices what signatures can't: a rank that is slow, frozen or gone, a raw collective, a stalled GPU.

While collectives complete it reads two counters and sends nothing. A rank that has stalled posts a short
status to the store. One of the ranks that wait reads them all, says whom the job waits for, and ends the
job if the ranks wait for each other or the timeout has passed.
"""

import contextlib
import linecache
import os
import threading
import time
import traceback
from types import FrameType
from typing import NamedTuple

import torch
import torch.distributed as dist

from trainkit import device as devices
from trainkit.comm import compat, failure, launcher
from trainkit.comm.calls import Call, mismatch_report, user_line
from trainkit.comm.group import Group
from trainkit.comm.scope import scope
from trainkit.comm.status import (
    IN_OURS,
    RAW,
    Status,
    Statuses,
    cannot_connect,
    cause,
    deadlock,
    ranks_in,
    waiting_report,
)
from trainkit.errors import at_step

TICK = 0.25  # seconds, like the rest
STALL = 0.75  # without progress, before a rank turns to the store
DEADLOCK = 1.5  # that a circular wait must last
PARKED = 2.0  # at one instruction, before the GPU is asked whether it moves
NOTICE = 10.0  # before the first word about a slow rank; the gaps then double
CONNECT = 20.0  # for a connection between ranks that are both there
SILENT = 5.0  # without a new status, before a rank counts as frozen
IDLE = 0.1  # of a core; a rank that uses less isn't computing
_RAW_FOLDERS = tuple(
    os.path.join("torch", name, "") for name in ("distributed", "autograd", os.path.join("nn", "parallel"))
)


class Progress(NamedTuple):
    our_rounds: int
    raw_collectives: int


class GpuWatch:
    """Tells a host that waits for a stalled GPU from one that computes, though both keep a core busy.

    It asks the GPU only once the main thread has stood at one instruction for a while. At other times the question
    could spoil the capture of a CUDA graph.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.parked_since = time.monotonic()
        self.probe: devices.Probe | None = None
        self._instruction: tuple[int, int] | None = None

    def is_stalled(self, frame: FrameType | None, now: float) -> bool:
        """Raises the GPU's error if it has failed."""
        if self.probe is not None:
            if self.probe.is_alive():
                return True
            if self.probe.error:
                raise self.probe.error
            self.probe, self.parked_since = None, now
        instruction = (id(frame), frame.f_lasti) if frame else None
        if instruction != self._instruction:
            self._instruction, self.parked_since = instruction, now
        if now - self.parked_since >= PARKED:
            self.probe = devices.Probe(self.device)
            self.probe.start()
        return False


class Watchdog:
    def __init__(self, group: Group, ending: failure.Ending, device: torch.device, timeout: float) -> None:
        self.group = group
        self.ending = ending
        self.board = ending.board
        self.device = device
        self.timeout = timeout
        self._period = TICK * max(1.0, group.size / 250)  # at most 1,000 posts a second in all
        self._torchrun = os.getppid() if launcher.torchrun_id() is not None else None
        self._can_stall = group.size > 1 or devices.is_gpu(device)
        self._closed = threading.Event()
        self._beat = 0
        self._note_progress()
        self._thread = threading.Thread(target=self._watch, name="trainkit-watchdog", daemon=True)
        if self._can_stall or self._torchrun:
            self._thread.start()

    def close(self) -> None:
        if not self._thread.is_alive():
            return
        self._closed.set()
        self._thread.join(2.0)
        if self._torchrun and self.group.size > 1:  # only torchrun's store is sure to outlive rank 0
            with contextlib.suppress(RuntimeError):
                self.board.post("left", True)

    def _note_progress(self) -> None:
        now = time.monotonic()
        self._moved = now
        self._blocked_since = now  # waiting for something else, rather than working
        self._sound_until = now  # the last time that the ranks weren't seen waiting for each other
        self._next_notice = NOTICE
        self._heard: dict[int, tuple[int, float]] = {}  # rank -> its last beat, and when we first saw it
        self._gpu = GpuWatch(self.device) if devices.is_gpu(self.device) else None

    def _watch(self) -> None:
        progress = Progress(0, 0)
        polled, cpu_time = time.monotonic(), time.process_time()
        while not self._closed.wait(TICK):
            if self._torchrun and os.getppid() != self._torchrun:
                failure.leave()
            if not self._can_stall or dist.group.WORLD is not self.group.torch_group:
                continue
            latest = Progress(self.group.rounds, compat.raw_collectives(self.group.torch_group))
            if latest != progress:
                progress = latest
                self._note_progress()
            now = time.monotonic()
            if now - polled < self._period:
                continue
            is_busy = time.process_time() - cpu_time > IDLE * (now - polled)
            polled, cpu_time = now, time.process_time()
            if now - self._moved < STALL:
                continue
            try:
                self._on_stall(now, is_busy, progress)
            except RuntimeError:  # the store's host has exited; a rank that still needs it will say so
                if not self._torchrun:
                    return
                time.sleep(failure.ROLL_CALL)

    def _on_stall(self, now: float, is_busy: bool, progress: Progress) -> None:
        frame = compat.main_threads_frame()
        if self.ending.has_begun():
            self.ending.now("", _stack(frame))
        self._beat += 1
        status = self._own_status(frame, now, is_busy)
        status = status._replace(raw_count=progress.raw_collectives, our_count=self.group.exchanges, beat=self._beat)
        self.board.post("status", status)
        if status.state in ("busy", "idle"):
            self._blocked_since = self._gpu.parked_since if self._gpu else now
            self._sound_until = now
            return
        # Of the ranks that wait alike, only the first reads all statuses.
        is_in_ours = status.state in IN_OURS
        if not self.board.claim(f"reporter/{'ours' if is_in_ours else status.state}/{progress}"):
            return
        statuses = self._statuses(now)
        if is_in_ours or not ranks_in(statuses, *IN_OURS):  # a rank in one of our collectives knows most
            self._report(statuses, now, frame)

    def _own_status(self, frame: FrameType | None, now: float, is_busy: bool) -> Status:
        call, peer = self.group.waiting_in, self.group.connecting_to
        if peer:
            return Status("connecting", peer)
        if call:
            return Status("waiting", call.what, call.site, call.remedy)
        site = user_line(frame)
        if self._gpu_is_stalled(frame, now):
            return Status("gpu", self._last_queued(), site)
        loading = scope.loading
        workers = loading() if loading else ""
        if workers:
            return Status("idle", site=workers)
        if is_busy:
            return Status("busy", site=site)
        if self.group.size > 1 and _in_raw_collective(frame):
            return Status("raw", RAW, site)
        return Status("idle", site=site)

    def _gpu_is_stalled(self, frame: FrameType | None, now: float) -> bool:
        try:
            return self._gpu is not None and self._gpu.is_stalled(frame, now)
        except RuntimeError as error:
            where = f"The GPU of rank {self.group.rank} failed{at_step(scope.step)}, in {user_line(frame)}."
            self.ending.now(f"{where} It had last queued {self._last_queued()}.\n{error}", _stack(frame))

    def _last_queued(self) -> str:
        ours = self.group.last_on_gpu
        if self.group.raw_nccl_launches() > self.group.raw_before_last_on_gpu:
            return f"{RAW}, after {ours}" if ours else RAW
        return str(ours) if ours else "no collective"

    def _report(self, statuses: Statuses, now: float, frame: FrameType | None) -> None:
        if not (deadlock(statuses) or cannot_connect(statuses)):
            self._sound_until = now
        if deadlock(statuses) and now - self._sound_until >= DEADLOCK:
            calls = {rank: Call(status.what, status.site, remedy=status.remedy) for rank, status in statuses.items()}
            self.ending.now(f"RankMismatch: {mismatch_report(calls, scope.step)}", _stack(frame))

        waited = now - self._blocked_since
        report = waiting_report(statuses, waited, scope.step)
        if waited >= self.timeout or now - self._sound_until >= CONNECT:
            _, remedy = cause(statuses)
            self.ending.now(f"Timeout: the job {report}\n{remedy}", _stack(frame), show_stacks=True)
        if waited >= self._next_notice:
            self._next_notice *= 2
            failure.say(f"trainkit: the job has {report}\nIt goes on waiting, for {self.timeout:.0f} s in all.")

    def _statuses(self, now: float) -> Statuses:
        """Each rank's status. One counts only once its beat has changed, since it may be from an earlier stall."""
        statuses = dict.fromkeys(range(self.group.size), Status("silent"))
        for rank, note in self.board.read("status").items():
            status = Status(*note)
            beat, since = self._heard.setdefault(rank, (status.beat, -SILENT))
            if beat != status.beat:
                since = now
                self._heard[rank] = (status.beat, since)
            if now - since < max(SILENT, 3 * self._period):
                statuses[rank] = status
        for rank in self.board.read("left"):
            statuses[rank] = Status("left")
        return statuses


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
