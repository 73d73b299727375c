"""What the watchdog's thread can tell of its own rank, when that has stalled."""

import linecache
import os
import time
import traceback
from types import FrameType

import torch
import torch.distributed as dist

from trainkit import device as devices
from trainkit.comm import compat
from trainkit.comm.calls import script_line
from trainkit.comm.group import Group
from trainkit.comm.raw import Recorder
from trainkit.comm.scope import scope
from trainkit.comm.status import RAW, Standing, Status
from trainkit.comm.trail import Wait

PARKED = 2.0  # seconds at one instruction, before the GPU is asked whether it moves
_RAW_FOLDERS = tuple(
    os.path.join("torch", name, "") for name in ("distributed", "autograd", os.path.join("nn", "parallel"))
)


class GpuFailure(Exception):
    """Its cause is CUDA's error."""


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


class Outlook:
    """For one stall."""

    def __init__(self, group: Group, recorder: Recorder | None, device: torch.device) -> None:
        self.group = group
        self.recorder = recorder if compat.has_collective_hooks() else None
        self.gpu = GpuWatch(device) if devices.is_gpu(device) else None

    def status(self, frame: FrameType | None, now: float, is_busy: bool) -> Status:
        status = self._doing(frame, now, is_busy)
        return status._replace(standing=self._standing(status, frame))

    def _doing(self, frame: FrameType | None, now: float, is_busy: bool) -> Status:
        call, peer = self.group.waiting_in, self.group.connecting_to
        if peer:
            return Status("connecting", peer)
        if call:
            return Status("waiting", call.what, call.site, call.remedy)
        site = script_line(frame)
        if self._gpu_is_stalled(frame, now):
            return Status("gpu", self.last_queued(), site)
        loading = scope.loading
        workers = loading() if loading else ""
        if workers:
            return Status("idle", site=workers)
        if is_busy:
            return Status("busy", site=site)
        if self.group.size > 1 and _in_raw_collective(frame):
            return Status("raw", f"{RAW}: new_group" if _in_new_group(frame) else self._last_raw(site), site)
        return Status("idle", site=site)

    def _standing(self, status: Status, frame: FrameType | None) -> Standing:
        begun = {"ours": self.group.exchanges_begun, "new groups": dist.get_pg_count()}
        described = []
        if self.recorder is None:
            begun["raw"] = compat.raw_collectives(self.group.torch_group)
            waits, blocking = [Wait("raw", begun["raw"])], []
        else:
            self.recorder.groups()
            trail = self.recorder.trail
            begun |= trail.lengths()
            waits, blocking = trail.waits(), trail.blocking()
            if status.state == "gpu":
                described = [trail.describe(wait) for wait in blocking]
        if status.state == "waiting":
            waits = [Wait("ours", begun["ours"])]
        elif _in_new_group(frame):
            waits = [Wait("new groups", begun["new groups"])]
        return Standing(begun, waits, blocking, described)

    def _gpu_is_stalled(self, frame: FrameType | None, now: float) -> bool:
        try:
            return self.gpu is not None and self.gpu.is_stalled(frame, now)
        except RuntimeError as error:
            raise GpuFailure from error

    def _last_raw(self, shown_beside: str = "") -> str:
        latest = self.recorder and self.recorder.trail.latest
        if not latest:
            return RAW
        _, entry = latest
        return f"{RAW}: {entry.shown if entry.site == shown_beside else entry}"

    def last_queued(self) -> str:
        ours = self.group.last_on_gpu
        if not self.group.has_nccl and self.recorder and self.recorder.gpu:
            return self._last_raw()
        if self.group.raw_nccl_launches() > self.group.raw_before_last_on_gpu:
            return f"{self._last_raw()}, after {ours}" if ours else self._last_raw()
        return str(ours) if ours else "no collective"


def _in_raw_collective(frame: FrameType | None) -> bool:
    """Whether an idle thread is inside torch's distributed code, or waits for an asynchronous collective."""
    if frame is None:
        return False
    file = frame.f_code.co_filename
    if any(folder in file for folder in _RAW_FOLDERS):
        return True
    return ".wait()" in linecache.getline(file, frame.f_lineno)


def _in_new_group(frame: FrameType | None) -> bool:
    return frame is not None and any(each.f_code.co_name == "new_group" for each, _ in traceback.walk_stack(frame))


def stack_of(frame: FrameType | None) -> str:
    return "".join(traceback.format_stack(frame)) if frame else "has no stack\n"
