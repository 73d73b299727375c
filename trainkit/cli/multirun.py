"""`--multirun` where the ranks are running already, as under torchrun: they make the basic sweeper's jobs in turn.

Under the `trainkit` command on one machine, Hydra itself runs the sweep instead (sweep.py).
"""

import contextlib
import functools
import shutil
import time
from collections.abc import Collection, Mapping
from pathlib import Path

import torch.distributed as dist
from omegaconf import DictConfig

from trainkit import compat, world
from trainkit.checkpoint.run_folder import folder_of, holds_training, new_folder
from trainkit.cli import compare, hydra_keys, jobs
from trainkit.cli.composer import Composer
from trainkit.cli.trial_folders import CLAIMS, folder_of_trial
from trainkit.collectives.objects import barrier
from trainkit.comm import launcher
from trainkit.comm.context import context
from trainkit.comm.handshake import on_main
from trainkit.errors import headline_of
from trainkit.metrics import runs
from trainkit.monitor.shutdown import say

PATIENCE = 3.0  # seconds for the other ranks to fail too


def run_each(hydra: Composer, drafts: list[DictConfig], swept: Collection[str], argv: list[str]) -> int:
    """Returns the exit code."""
    roots = checked_roots(hydra, drafts)
    root = roots[0] or new_folder(world.group(), "multirun")
    command = jobs.command_to_resume(argv, root if len(set(roots)) == 1 else None)

    for each in dict.fromkeys(roots):
        on_main(world.group(), "the sweep's folder", functools.partial(shutil.rmtree, (each or root) / CLAIMS, True))
    exit_codes = {}
    for number, draft in enumerate(drafts):
        hydra_keys.number(draft, number)
        offered = (roots[number] or root) / str(draft.hydra.sweep.subdir)
        out = on_main(world.group(), "the trial's folder", functools.partial(folder_of_trial, draft, offered, swept))
        exit_code = _run_one(hydra, draft, out, command)
        exit_codes[folder_of(draft.get("mode") or "train", out, holds_training(out))] = exit_code
    on_main(world.group(), "the sweep's table", lambda: report(root, exit_codes))
    return next(filter(None, exit_codes.values()), 0)


def checked_roots(hydra: Composer, drafts: list[DictConfig]) -> list[Path | None]:
    """Each job's choice of the sweep's folder, if any. A mistake in one job shows before the first begins."""
    roots = []
    for number, draft in enumerate(drafts):
        hydra_keys.number(draft, number)
        config = jobs.configured(hydra, draft)
        roots.append(jobs.chosen_folder(hydra, draft, config, "sweep.dir"))
    return roots


def _run_one(hydra: Composer, draft: DictConfig, out: Path, command: str) -> int:
    try:
        return jobs.run_in(hydra, draft, out, command)
    except Exception as error:
        if not _have_all_failed():
            raise
        if world.current().is_main:
            headline = headline_of(error, 0, context.step)
            say(f"{headline}\nThe job in {out} has failed, and the sweep goes on.\n")
            with contextlib.suppress(OSError):
                (out / "failure.txt").write_text(headline, encoding="utf-8", errors="backslashreplace")
        context.step = None
        world.report_failures_to(None)
        return 1


def _have_all_failed() -> bool:
    """Only ranks that have all raised after the same collectives can go on together. Others may be in one still."""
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


def report(root: Path, exit_codes: Mapping[Path, int]) -> None:
    """Print the sweep's table, and keep it in scores.txt."""
    found = []
    for folder, exit_code in exit_codes.items():
        run = runs.read(folder)
        status = "failed" if exit_code else "stopped" if run.status == "stopped" else "finished"
        found.append(run._replace(status=status))
    table = compare.table(found)
    root.mkdir(parents=True, exist_ok=True)
    (root / "scores.txt").write_text(table, encoding="utf-8")
    print(f"\n{table}", end="", flush=True)
