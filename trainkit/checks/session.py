"""`Session`: checks one process, from each process group's start to its end."""

import contextlib
import multiprocessing
import multiprocessing.util
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from trainkit import compat, world
from trainkit.checks import data, inputs, notes, replicas, updates
from trainkit.checks.findings import line_of, still_suspected
from trainkit.checks.hooks import Hooks
from trainkit.checks.run import Check, Run
from trainkit.comm import launcher
from trainkit.monitor import shutdown
from trainkit.monitor.store import Store, Unreachable

CHECKS: list[type[Check]] = [
    *(replicas.Replicas, updates.StaleOptimizer, updates.Plateau, updates.OnePath),
    *(data.SameOrder, inputs.SameInputs, data.WholeData, data.Splitting, data.Workers),
    *(notes.SameNoise, notes.SameAugmentation, notes.PaddedEvaluation, notes.UnjoinedEvaluation),
    *(notes.LocalCount, notes.LocalBuffers, notes.SmallBatchNorm, notes.GatheredWithoutGradient),
]
PATIENCE = 3.0  # seconds that rank 0 waits for the others' last findings, where they may wait for it in turn
STOPPED = line_of("stopped", "")


class Session:
    def __init__(self, file: Path, steps: int | None, is_a_child: bool) -> None:
        """Prepare to check this process. Rank 0 adds the ledger to `file`. A child is a rank that the script began."""
        self.file = file
        self.steps = steps
        self.is_a_child = is_a_child
        self.hooks = Hooks(self._on_update)
        self.is_main = launcher.rank() == 0
        self._run: Run | None = None

    def open(self) -> None:
        self.hooks.install()
        compat.wrap_in_c10d(compat.SET_DEFAULT_GROUP, self._set_default_group)
        shutdown.last_words.append(lambda _code: self.close(0))

    def _set_default_group(self, set_it: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
        """Begin a run with each default group. End it with the group if rank 0 has the store, to free its port."""
        if group is not None or not launcher.hosts_the_store():  # torchrun's store outlasts the group
            self.close(PATIENCE)
        set_it(group, *args, **kwargs)
        if group is not None and group.size() > 1:
            self.begin(group.rank(), group.size())
            if self.is_a_child or multiprocessing.parent_process():  # a forked one runs no exit handlers but these
                multiprocessing.util.Finalize(None, self.leave, (PATIENCE,), exitpriority=-100)

    def begin(self, rank: int, size: int) -> None:
        shared = compat.default_store()
        store = Store(dist.PrefixStore(f"check/{shared.add(f'check/{rank}', 1)}", shared).clone(), rank, size)
        kinds = [kind for kind in CHECKS if compat.has_collective_hooks() or not kind.needs_collectives]
        self._run, self.is_main = Run(store, kinds), rank == 0
        self.hooks.begin(self._run)
        if monitor := world.monitor():
            monitor.recorder.listener = self.hooks.collective
            monitor.compares_replicas = False
        if self.is_main and not compat.has_collective_hooks():
            off = ", ".join(kind.what for kind in CHECKS if kind.needs_collectives)
            text = f"with torch {torch.__version__}, the checks of {off}. Unshared gradients are only a note."
            store.ask("append", "ledger", line_of("off", text))

    def leave(self, patience: float) -> None:
        """End with the process. The monitor goes first, since another rank may be waiting for this one."""
        world.leave_at_exit()
        self.close(patience)

    def close(self, patience: float) -> None:
        """Make the last comparisons. Rank 0 waits for the others' and takes the ledger."""
        run, self._run = self._run, None
        if run is None:
            return
        self.hooks.end()
        if monitor := world.monitor():
            monitor.compares_replicas = True
        ledger = ""
        with contextlib.suppress(Unreachable):
            ended, deadline = run.store.ask("add", "ended", 1), time.monotonic() + patience
            while self.is_main and ended < run.store.size and time.monotonic() < deadline:
                time.sleep(0.02)
                ended = run.store.ask("add", "ended", 0)
            ledger = run.store.ask("get", "ledger").decode() if self.is_main and run.store.has("ledger") else ""
        for finding in still_suspected(ledger):
            shutdown.say(str(finding))
            ledger += line_of("found", finding)
        if self.is_main:
            self._write(ledger + line_of("reached", run.reached))
        run.store.close()

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError), open(self.file, "a", encoding="utf-8") as file:
            file.write(text)

    def _on_update(self, count: int) -> None:
        """End the process at `--steps`, with none of the script's code after it, which might save."""
        if count != self.steps or self._run is None:
            return
        with contextlib.suppress(Unreachable):
            if self._run.store.ask("add", "stopping", 1) == self._run.store.size:
                self._run.store.claim("stopped")
            self._run.store.wait("stopped", 20 * PATIENCE)
        self.close(PATIENCE)
        if monitor := world.monitor():
            monitor.close("the end of --steps", "")
        if self.is_main:
            self._write(STOPPED)
        if multiprocessing.parent_process():  # which would go on with the script, and ends this process instead
            time.sleep(2 * PATIENCE)
        shutdown.exit_now(0)
