"""Works out what this rank is doing when it has made no progress for a while.

The watchdog's thread asks, and posts the answer as a `RankState` for the other ranks to read. It comes from flags that
are set where a wait happens: in trainkit's collectives, in raw ones (recorder.py), and in waiting for a loader worker.
A wait for a GPU sets no flag, so the GPU itself is asked.
"""

import time
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch

from trainkit import compat
from trainkit import device as devices
from trainkit.comm.callsite import script_line
from trainkit.comm.context import context
from trainkit.comm.group import Group
from trainkit.comm.trace import Blocked, Wait
from trainkit.errors import at_step
from trainkit.monitor.recorder import RAW, Recorder, instruction_of
from trainkit.monitor.shutdown import EndTheJob

PARKED = 2.0  # seconds at one instruction, before the GPU is asked whether it moves
BUSY = 0.1  # of a core. It only chooses between the words "computing" and "sleeping"

Activity = Literal["waiting", "connecting", "raw", "gpu", "loading", "busy", "idle", "silent", "left"]
IN_OURS = ("waiting", "connecting")
BLOCKED = ("waiting", "raw", "gpu")  # by other ranks, as far as it can tell
RUNNING = ("busy", "idle")  # in the program's own code
_WORDS: dict[Activity, str] = {
    "waiting": "waiting in {what}   {site}",
    "connecting": "connecting to {what}",
    "raw": "waiting in {what}   {site}",
    "gpu": "its GPU makes no progress   {site}   last queued: {what}",
    "loading": "sleeping, or waiting for input or output   {what}",
    "busy": "computing   {site}",
    "idle": "sleeping, or waiting for input or output   {site}",
    "silent": "not responding: frozen, dead, not started, or in a call that holds the GIL",
    "left": "has left the program",
}


class RankState(NamedTuple):
    activity: Activity
    what: str = ""
    site: str = ""
    remedy: str = ""
    sequence_numbers: Mapping[str, int] = {}  # of the last operation that it has begun, by channel
    waits: Sequence[Sequence[Wait]] = ()  # of each thread that has communicated. One that isn't waiting has none
    queued: Sequence[Wait] = ()  # on a stalled GPU, in the order of their launch
    described: Sequence[str] = ()  # each of those with its line
    stopped: Sequence[tuple[int, str]] = ()  # its machine's stopped ranks, and their last collectives
    beat: int = 0  # it changes with every state that a rank posts

    @staticmethod
    def from_json(fields: list[Any]) -> "RankState":
        state = RankState(*fields)
        waits = [[Wait(*wait) for wait in of_thread] for of_thread in state.waits]
        return state._replace(waits=waits, queued=[Wait(*wait) for wait in state.queued])

    def __str__(self) -> str:
        return _WORDS[self.activity].format(what=self.what, site=self.site)


class Inspector:
    """Finds this rank's state. Each stall gets a new one, since it remembers what it saw the last time."""

    def __init__(self, group: Group, recorder: Recorder, device: torch.device) -> None:
        self.group = group
        self.recorder = recorder
        self.device = device
        self._probe: devices.Probe | None = None
        self._instruction: tuple[int, int] | None = None  # at which the main thread stands, and since when
        self._parked_since = time.monotonic()
        self._clocks = time.monotonic(), time.process_time()

    def seconds_parked(self) -> float:
        """Tell for how long the main thread may have been waiting for its GPU, unnoticed."""
        return time.monotonic() - self._parked_since if devices.is_gpu(self.device) else 0

    def rank_state(self) -> RankState:
        frames = compat.frames_by_thread()
        main = compat.main_thread()
        state = self._activity(frames.get(main))
        if state.activity not in BLOCKED:
            return state

        self.recorder.groups()  # so that the trace has the groups in which nothing has happened yet
        trace = self.group.trace
        queued = list(trace.awaited_on_gpu.copy().values()) if state.activity == "gpu" else []
        waits = []
        for thread in {main, *trace.threads.copy()} & frames.keys():
            blocked = self._blocked(thread, frames[thread])
            waits.append(blocked.waits if blocked else queued if thread == main else [])
        described = [str(trace.channels[wait.channel].record_at(wait.number) or "") for wait in queued]
        numbers = trace.sequence_numbers()
        return state._replace(sequence_numbers=numbers, waits=waits, queued=queued, described=described)

    def _blocked(self, thread: int, frame: FrameType | None) -> Blocked | None:
        for group in (self.group, *self.group.subgroups.copy().values()):
            call = group.waiting_in
            if call and group.waiting_thread == thread:
                return Blocked(call.what, group.waits())
        return self.recorder.blocked(thread, frame)

    def _activity(self, frame: FrameType | None) -> RankState:
        is_busy = self._is_busy()
        group = self.group.in_a_call()
        call, peer = group.waiting_in, group.connecting_to
        if peer:
            return RankState("connecting", peer)
        if call:
            return RankState("waiting", call.what + group.label, call.site, call.remedy)
        site = script_line(frame)
        if devices.is_gpu(self.device) and self._has_gpu_stalled(frame):
            return RankState("gpu", self._last_queued(), site)
        blocked = self.recorder.blocked(compat.main_thread(), frame)
        if blocked:
            return RankState("raw", blocked.what.removesuffix(f"   {site}"), site)
        loading = context.loading
        if loading:
            return RankState("loading", loading(), site)
        return RankState("busy" if is_busy else "idle", site=site)

    def _has_gpu_stalled(self, frame: FrameType | None) -> bool:
        """Tell a host that waits for a stalled GPU from one that computes, though both keep a core busy.

        It asks the GPU only once the main thread has stood at one instruction for a while. At other times the question
        could spoil the capture of a CUDA graph.
        """
        now = time.monotonic()
        if self._probe is not None:
            if self._probe.is_alive():
                return True
            if self._probe.error:
                where = f"The GPU of rank {self.group.rank} failed{at_step(context.step)}, in {script_line(frame)}."
                raise EndTheJob(f"{where} It had last queued {self._last_queued()}.\n{self._probe.error}")
            self._probe, self._parked_since = None, now
        instruction = instruction_of(frame) if frame else None
        if instruction != self._instruction:
            self._instruction, self._parked_since = instruction, now
        if now - self._parked_since >= PARKED:
            self._probe = devices.Probe(self.device)
            self._probe.start()
        return False

    def _is_busy(self) -> bool:
        then, cpu_then = self._clocks
        now, cpu_now = self._clocks = time.monotonic(), time.process_time()
        return cpu_now - cpu_then > BUSY * (now - then)

    def _last_queued(self) -> str:
        ours, latest = self.group.last_on_gpu, self.group.trace.latest
        raw = f"{RAW}: {latest[1]}" if latest else RAW
        if not self.group.has_nccl and self.recorder.gpu:
            return raw
        if self.group.raw_nccl_launches() > self.group.raw_before_last_on_gpu:
            return f"{raw}, after {ours}" if ours else raw
        return str(ours) if ours else "no collective"
