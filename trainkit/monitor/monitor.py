"""`Monitor`: the thread that watches over one rank, from when it joins a process group until it leaves.

Four times a second the thread looks at the rank's trace. It has the ranks' raw collectives compared (desync.py). When
the trace has stood still for a moment, it sets a watchdog on the stall (watchdog.py). Either may find that the job
can't go on, and shutdown.py then ends it.
"""

import contextlib
import os
import signal
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from trainkit import compat
from trainkit.comm import launcher
from trainkit.comm.context import context
from trainkit.comm.group import Group
from trainkit.errors import traceback_of
from trainkit.monitor import shutdown
from trainkit.monitor.desync import DesyncCheck
from trainkit.monitor.drift import Drift
from trainkit.monitor.local_ranks import LocalRanks
from trainkit.monitor.recorder import Recorder
from trainkit.monitor.relay import Relay
from trainkit.monitor.shutdown import EndTheJob, Shutdown, dead_ranks, lost_report
from trainkit.monitor.store import Store, Unreachable
from trainkit.monitor.watchdog import Limits, Watchdog

TICK = 0.25  # seconds, like the rest
STALL = 0.75  # without progress, before the watchdog is set on it
CLOSING = 3.0  # for which the store's host waits, until the others have stopped using it
HOSTS_LEAD = 0.1  # that the others then give it, so that they don't take its old store for a new one


class Monitor:
    def __init__(self, group: Group, store: dist.Store, device: torch.device, timeout: float) -> None:
        self.group = group
        self.limits = Limits(timeout)
        self.store = Store(store, group.rank, group.size)
        self.local_ranks = LocalRanks(self.store)
        self.recorder = Recorder(group, self.local_ranks)
        self.desync = DesyncCheck(self.store, self.recorder)
        self.shutdown: Shutdown = Shutdown(self.store, self.local_ranks)
        self.relay = Relay(self.store)
        self.compares_replicas = True  # except under `trainkit check`, which does that itself
        self._drift = Drift(self.store)
        self._ddp_hook: RemovableHandle | None = None
        self._device = device
        self._period = TICK * max(1.0, group.size / 250)  # at most 1,000 posts a second in all
        self._torchrun = os.getppid() if launcher.torchrun_id() is not None else None
        self._pid = os.getpid()
        self._is_closed = False
        if group.size > 1:
            self.recorder.open()
        self._thread = threading.Thread(target=self._run, name="trainkit-watchdog", daemon=True)
        self._thread.start()

    @property
    def device(self) -> torch.device:
        """This rank's device. A script that is only watched has named none, but its collectives show it."""
        return self.recorder.gpu or self._device

    @property
    def is_in_a_fork(self) -> bool:
        return os.getpid() != self._pid

    def compare_raw_collectives(self) -> None:
        """Begin to compare raw collectives and DDP's replicas. Every rank must call it at the same point."""
        if self._ddp_hook is None and self.group.size > 1:
            self.recorder.compares = True
            self._ddp_hook = nn.modules.module.register_module_module_registration_hook(self._on_submodule)

    def _on_submodule(self, owner: nn.Module, name: str, model: nn.Module) -> None:
        """Watch a model that DDP wraps. Without hooks on collectives, a parameter must announce each backward pass."""
        if not isinstance(owner, nn.parallel.DistributedDataParallel) or name != "module":
            return
        if self.compares_replicas:
            self._drift.watch(owner)
        trainable = [each for each in model.parameters() if each.requires_grad and not nn.parameter.is_lazy(each)]
        if trainable and not compat.has_collective_hooks():
            trainable[0].register_post_accumulate_grad_hook(lambda _: self.recorder.note_backward_pass())

    def unhook(self) -> None:
        self.recorder.compares = False
        self.recorder.close()
        self._drift.close()
        if self._ddp_hook:
            self._ddp_hook.remove()
            self._ddp_hook = None

    # ---- Leaving ----

    def close(self, words: str, site: str) -> None:
        """Leave the group. If other ranks are in a collective that this one hasn't made, end the job instead."""
        if self._is_closed or self.is_in_a_fork or shutdown.in_progress.locked():
            self.unhook()
            return
        if self.recorder.compares:
            self.recorder.leave(words, site)
        self._is_closed = True
        self.local_ranks.wake()
        self._thread.join()
        self.relay.close()
        if self.group.size > 1:
            with contextlib.suppress(Unreachable):
                self._take_leave()
        self.unhook()
        self.store.close()
        self.local_ranks.close()

    def _take_leave(self) -> None:
        if self.recorder.compares:
            self.desync.post_trace()
            try:
                self._compare()
            except EndTheJob as end:
                self.shutdown.now(end)
            if self.desync.is_open():
                self.store.wait("reported", 2 * shutdown.COLLECTING)
                self.shutdown.now(EndTheJob())
        self.store.post("left", self.group.trace.sequence_numbers())
        if launcher.hosts_the_store():
            return
        if not self.group.is_main:
            time.sleep(HOSTS_LEAD)
            return
        self.store.claim("closing")
        deadline = time.monotonic() + CLOSING
        while len(self.store.read("left")) < self.group.size and time.monotonic() < deadline:
            time.sleep(0.005)

    # ---- The thread ----

    def _run(self) -> None:
        try:
            self._watch()
        except EndTheJob as end:
            self.shutdown.now(end)
        except Exception as error:
            self.recorder.stop_comparing()
            problem = f"the watchdog of rank {self.group.rank} has failed, so the job goes on unwatched"
            shutdown.say(f"trainkit: warning: {problem}.\n{traceback_of(error)}")

    def _watch(self) -> None:
        progress, watchdog = self._progress(), self._new_watchdog()
        moved_at = looked_at = compared_at = time.monotonic()
        while True:
            self._sleep()
            if self._is_closed:
                return
            now = time.monotonic()
            if self._progress() != progress:
                progress, watchdog, moved_at = self._progress(), self._new_watchdog(), now
            if now - looked_at < self._period:
                continue
            looked_at = now
            self.recorder.forget_work()
            self.local_ranks.look_for_more()
            self.relay.pass_on()
            has_stalled = now - moved_at >= STALL

            try:
                if has_stalled and self.shutdown.has_begun():
                    raise EndTheJob
                if self.recorder.compares and (self.recorder.differing or now - compared_at >= 2 * self._period):
                    compared_at = now
                    self._compare()
                self._leave_a_closing_store()
            except Unreachable:
                if self.recorder.differing:
                    raise EndTheJob(f"RankMismatch: {self.desync.report_alone()}") from None
            if has_stalled:
                watchdog.look(stall=str(progress[:2]))

    def _sleep(self) -> None:
        """Sleep for a tick, and end the job if this rank's torchrun, or another rank of that one, has died."""
        crashed = self.local_ranks.wait_for_a_crash(TICK)
        if self._torchrun and os.getppid() != self._torchrun:
            shutdown.exit_now()
        if self._torchrun and crashed and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            shutdown.exit_within(shutdown.REPORTING)  # before torchrun's SIGTERM comes
            raise EndTheJob(lost_report(crashed, self.local_ranks))

    def _progress(self) -> tuple[object, ...]:
        """Give counts that change whenever this rank gets on. The first two are equal on ranks at one point."""
        raw = 0 if compat.has_collective_hooks() else compat.raw_collectives(self.group.torch_group)
        return self.group.trace.length + raw, context.step, context.batches_loaded, self.group.rounds

    def _new_watchdog(self) -> Watchdog:
        return Watchdog(self.group, self.store, self.recorder, self.device, self.limits, self._period)

    def _compare(self) -> None:
        report = self.desync.check()
        if not report:
            return
        dead = dead_ranks(self.store, self.local_ranks)  # a death can put the others out of step
        if dead:
            raise EndTheJob(lost_report(dead, self.local_ranks))
        raise EndTheJob(f"RankMismatch: {report}")

    def _leave_a_closing_store(self) -> None:
        """Stop using a store that rank 0 is about to close, or torch would print an error for each request."""
        if self.group.size > 1 and not launcher.hosts_the_store() and self.store.has("closing"):
            self.store.post("left", {})  # it may go on, so it has no last sequence numbers
            self.store.close()
