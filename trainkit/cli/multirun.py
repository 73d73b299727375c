"""The two ways to start a trial of a sweep: as a job of its own, or in ranks that are running already.

The `trainkit` command on one machine takes the first, so that a trial can fail in any way without ending the others,
and a launcher can send it to a cluster. Under torchrun there is only the second.
"""

import contextlib
import dataclasses
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch.distributed as dist
from omegaconf import DictConfig, OmegaConf

from trainkit import compat, world
from trainkit.cli import jobs
from trainkit.cli.composer import Composer
from trainkit.collectives.objects import barrier, broadcast
from trainkit.comm import launcher
from trainkit.comm.context import context
from trainkit.errors import headline_of
from trainkit.monitor.shutdown import say

PATIENCE = 3.0  # seconds for the other ranks to fail too
AFTER_SIGTERM = 600.0  # seconds within which a scheduler requeues or kills the job
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


@dataclasses.dataclass
class AsAJob:
    """Runs the `trainkit` command on a trial's config, and returns its exit code. A launcher may pickle it."""

    flags: list[str]

    def __call__(self, draft: DictConfig, to_resume: str) -> int:
        """Run the trial. A signal is passed on, and ends the sweep once the trial has saved."""
        received: list[int] = []

        def pass_on(number: int, _frame: object) -> None:
            received.append(number)
            job.send_signal(signal.SIGUSR1 if number == signal.SIGUSR2 else number)

        def prepare() -> None:
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)
            compat.end_with_the_parent()

        with tempfile.NamedTemporaryFile(prefix="trainkit-trial-") as file:
            pickle.dump((draft, to_resume), file)
            file.flush()
            command = [sys.executable, "-m", "trainkit.cli.launch", *self.flags, f"--trial={file.name}"]
            command += [f"{key}={OmegaConf.select(draft, key)}" for key in ("mode", "train.device")]  # for its ranks
            job = subprocess.Popen(command, cwd=draft.hydra.runtime.cwd, start_new_session=True, preexec_fn=prepare)
            wanted = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # nohup
            before = {number: signal.signal(number, pass_on) for number in wanted}
            exit_code = job.wait()
        for number, handler in before.items():
            signal.signal(number, handler)
        exit_code = exit_code if exit_code >= 0 else 128 - exit_code
        if signal.SIGUSR2 in received:  # submitit's, which requeues
            signal.raise_signal(signal.SIGUSR2)
        if signal.SIGTERM in received and callable(before[signal.SIGTERM]):  # submitit's, whose own signal may follow
            time.sleep(AFTER_SIGTERM)
        if received:
            sys.exit(exit_code)
        return exit_code


@dataclasses.dataclass
class InTheseRanks:
    """Rank 0 runs the sweep and calls this for each trial, while the other ranks `serve`."""

    hydra: Composer

    def __call__(self, draft: DictConfig, to_resume: str) -> int:
        os.chdir(draft.hydra.runtime.cwd)  # Hydra may have left it, on this rank alone
        broadcast((draft, to_resume))
        return self._run(draft, to_resume)

    def serve(self) -> int:
        """Run trials until rank 0 broadcasts the sweep's exit code, and return that."""
        message = broadcast(None)
        while isinstance(message, tuple):
            self._run(*message)
            message = broadcast(None)
        return int(message or 0)

    def _run(self, draft: DictConfig, to_resume: str) -> int:
        try:
            return jobs.run_trial(self.hydra, draft, to_resume)
        except Exception as error:
            if not _have_all_failed():
                world.stop(error)
            if world.current().is_main:
                out, headline = Path(draft.hydra.runtime.output_dir), headline_of(error, 0, context.step)
                say(f"{headline}\nThe job in {out} has failed, and the sweep goes on.\n")
                with contextlib.suppress(OSError):
                    (out / "failure.txt").write_text(headline, encoding="utf-8", errors="backslashreplace")
        context.step = None
        world.report_failures_to(None)
        return 1


def _have_all_failed() -> bool:
    """Tell whether all ranks have raised after the same collectives. If not, some may be in one still."""
    size = world.current().size
    if size == 1:
        return True
    store = compat.default_store()
    raw = compat.raw_collectives(dist.group.WORLD)
    key = f"trainkit/failed/{launcher.torchrun_restarts()} {world.handshakes_so_far()} {raw}"
    store.add(key, 1)
    deadline = time.monotonic() + PATIENCE
    while store.add(key, 0) < size and time.monotonic() < deadline:
        time.sleep(0.01)
    if store.add(key, 0) < size:
        return False
    barrier()  # so that the next failure has another key
    return True
