"""Finds each trial of a sweep its folder, so that a sweep with further values resumes the trials that are there.

Hydra numbers the trials by their place in the sweep, which a new value changes. So a trial takes the numbered folder
whose config.yaml has its settings, and else the first one that holds no work.
"""

import contextlib
import itertools
from collections.abc import Collection
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from trainkit.checkpoint import disk, listing
from trainkit.checkpoint.resume import ALTER_THE_RUN
from trainkit.checkpoint.run_config import config_beside
from trainkit.cli import arguments
from trainkit.cli.config import declared
from trainkit.metrics import runs

CLAIMS = ".trials"  # a folder in the sweep's, with a file for each trial, since they may run on several machines


def folder_of_trial(draft: DictConfig, offered: Path, swept: Collection[str]) -> Path:
    """Choose a folder in place of the one that Hydra has `offered`, and keep the sweep's other trials out of it."""
    settings: Any = OmegaConf.to_container(draft.hydra.sweep)
    if settings["subdir"] != "${hydra.job.num}":
        return offered
    root, deciding = offered.parent, _deciding_settings(draft, swept)
    numbers = sorted(int(name) for name in disk.names_in(root) if name.isdecimal())
    fitting = (folder for folder in [offered, *(root / str(each) for each in numbers)] if _has(folder, deciding))
    unused = filter(_holds_no_work, itertools.chain([offered], (root / str(each) for each in itertools.count())))
    return next(folder for folder in itertools.chain(fitting, unused) if _claim(folder, offered.name))


def _deciding_settings(draft: DictConfig, swept: Collection[str]) -> dict[str, object]:
    """Give the settings that tell trials apart: those that the sweep varies, and those that a resume must keep."""
    config: Any = OmegaConf.to_container(draft)
    given = set(map(arguments.key_of, draft.hydra.overrides.task))
    target = (config.get("recipe") or {}).get("_target_")
    may_change = ("data", *(declared(target, "output") if target else ()))

    def decides(key: str) -> bool:
        section, _, name = key.partition(".")
        if key in swept or config.get("mode", "train") != "train":
            return key in swept
        if section == "recipe":  # with `weights`, their run may give the others
            return name not in may_change and (key in given or not config.get("weights"))
        return section in ("optimizer", "scheduler") or (section == "train" and name in ALTER_THE_RUN)

    return {key: value for key, value in runs.flattened(config).items() if decides(key) and "${" not in str(value)}


def _has(folder: Path, settings: dict[str, object]) -> bool:
    stored = runs.flattened(config_beside(folder)) if folder.is_dir() else {}
    return bool(stored) and all(stored.get(key, value) == value for key, value in settings.items())


def _holds_no_work(folder: Path) -> bool:
    return not listing.paths_in(folder) and runs.read(folder).status != "finished"


def _claim(folder: Path, trial: str) -> bool:
    """Claim the folder, and tell whether the trial has it. One that a launcher has requeued finds its own claim."""
    path = folder.parent / CLAIMS / f"{folder.name}.claim"
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError), open(path, "x") as file:
        file.write(trial)
    return path.read_text() == trial
