"""`Trial`: what Hydra calls for each job of a sweep, in the launching process or wherever a launcher has put it.

It finds the trial's folder, starts it on the config that Hydra has composed (multirun.py), and returns the best score.
"""

import contextlib
import dataclasses
import json
import os
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from trainkit.checkpoint import disk
from trainkit.checkpoint.run_folder import folder_of, holds_training
from trainkit.cli import hydra_keys
from trainkit.cli.trial_folders import folder_of_trial
from trainkit.comm import launcher
from trainkit.errors import InputError, override
from trainkit.metrics import runs
from trainkit.metrics.best import Monitored

LAST_RECORDS = 30.0  # seconds for the tracker of a trial that has failed
Start = Callable[[DictConfig, str], int]  # takes the config and the command that resumes it, and gives the exit code


class TrialFailed(Exception):
    pass


def require_direction(sign: int | None, monitor: Monitored) -> None:
    """Refuse a sweep that has no direction, or two. `sign` is that of hydra.sweeper.direction, if it is set."""
    if sign is None:
        monitor.require_a_sign("the sweeper")
    elif sign == -monitor.sign:
        asked, word, mark = ("maximize", "lower", "+") if sign > 0 else ("minimize", "higher", "-")
        turned = override("train.monitor", mark + monitor.name.removeprefix("val/"))
        raise InputError(
            f"hydra.sweeper.direction is {asked}, but a {word} {monitor.name} is better, so the sweep would look for "
            f"the worst trial. Leave the direction out, or set {turned}."
        )


def _wait_for_the_tracker(folder: Path) -> None:
    deadline = time.monotonic() + LAST_RECORDS
    with contextlib.suppress(OSError), open(folder / ".tracker.lock", "r+") as file:
        while not disk.try_lock(file) and time.monotonic() < deadline:
            time.sleep(0.05)


@dataclasses.dataclass
class Trial:
    """Runs one job of a sweep, and gives its score. A launcher may pickle it."""

    start: Start
    to_resume: str
    outcomes: Path
    swept: Collection[str]
    output_subdir: str | None  # as the user has set it
    wants_scores: bool  # the basic sweeper doesn't, and would end at an exception
    sign: int | None  # of the direction that the user has set
    sets_the_sign: bool  # Optuna maximises, so a score that should be low is negated

    def __call__(self, config: DictConfig) -> float | None:
        of_hydra: Any = HydraConfig.get()
        draft = config.copy()
        with open_dict(draft):
            draft.hydra = of_hydra
        with read_write(draft.hydra):  # as plain data, since Hydra loads a plugin's classes twice, which stops pickle
            for plugin in ("launcher", "sweeper"):
                settings = OmegaConf.to_container(draft.hydra[plugin], enum_to_str=True)
                draft.hydra[plugin] = None
                draft.hydra[plugin] = settings
            draft.hydra.output_subdir = self.output_subdir
        out = folder_of_trial(draft, Path(of_hydra.runtime.output_dir), self.swept)
        hydra_keys.set_output_dir(draft, out)
        exit_code = self.start(draft, self.to_resume)
        folder = folder_of(draft.get("mode") or "train", out, holds_training(out))
        if exit_code:
            _wait_for_the_tracker(folder)

        run, refusal = runs.read(folder), ""
        best = run.monitor and run.best(run.monitor._replace(sign=self.sign or run.monitor.sign))
        try:
            if self.wants_scores and not exit_code:
                self._require_a_score(run.monitor)
        except InputError as error:
            refusal = str(error)
        shown = os.path.relpath(folder, of_hydra.runtime.cwd) if folder.is_relative_to(of_hydra.runtime.cwd) else folder
        outcome = {"folder": str(shown), "exit_code": exit_code, "refusal": refusal}
        if launcher.rank() == 0:
            (self.outcomes / f"{of_hydra.job.num}.json").write_text(json.dumps(outcome), encoding="ascii")
        if refusal:
            sys.exit(f"InputError: {refusal}")  # a sweeper would take an exception for one more failed trial
        if not self.wants_scores:
            return None
        if exit_code or best is None or run.monitor is None:
            raise TrialFailed(f"the trial in {shown} has failed")
        return best * run.monitor.sign if self.sets_the_sign else best

    def _require_a_score(self, monitor: Monitored | None) -> None:
        if monitor is None:
            raise InputError('the sweeper needs a score, and the trial has none. Give the recipe a dataset("val").')
        require_direction(self.sign, monitor)
