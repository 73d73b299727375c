"""Honours the `hydra.*` keys that make sense when torchrun has started many ranks, and refuses the others by name."""

import contextlib
import os
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from trainkit.checkpoint.run_folder import lasting_choice
from trainkit.cli.config import short_hydra_errors, without_hydra
from trainkit.comm.group import Group
from trainkit.errors import InputError

_ONE_LOG = "Rank 0 writes the job's one log, train.log, and shows it on the console."
_IN_A_SWEEP = "It works with `trainkit --multirun`, where one process starts the ranks of each trial."
_IMPOSSIBLE = {
    "launcher": _IN_A_SWEEP,
    "sweeper._target_": _IN_A_SWEEP,
    "callbacks": f"They would run on every rank. {_IN_A_SWEEP} In a job, use Recipe.after_step and Recipe.after_eval.",
    "job_logging": _ONE_LOG,
    "hydra_logging": _ONE_LOG,
    "verbose": _ONE_LOG,
}


def change_the_sweepers_defaults() -> None:
    """Have Optuna's direction follow the score, a failed trial end no others, and a seed make the same trials again."""
    sweepers = ConfigStore.instance().repo["hydra"]["sweeper"]
    sweepers["basic.yaml"].node.params = {}  # OmegaConf crashes as it merges a dict into None
    if "optuna.yaml" in sweepers:
        optuna = sweepers["optuna.yaml"].node
        optuna.params, optuna.direction, optuna.max_failure_rate = {}, None, 1.0
        for sampler in sweepers["sampler"].values():
            if "seed" in sampler.node:
                sampler.node.seed = 0


def refuse_the_impossible(settings: DictConfig, defaults: DictConfig) -> None:
    for name in _IMPOSSIBLE:
        is_turned_off = settings.runtime.choices.get(f"hydra/{name}") in ("none", "disabled")
        if _written(settings, name) != _written(defaults, name) and not is_turned_off:
            key = name.removesuffix("._target_")
            raise InputError(f"hydra.{key} (or hydra/{key}) can't be honoured in a job's ranks. {_IMPOSSIBLE[name]}")


def _written(settings: DictConfig, name: str) -> object:
    node: Any = OmegaConf.to_container(settings)
    for key in name.split("."):
        node = node.get(key)
    return node


def fix_the_time(group: Group) -> None:
    """Make `${now:...}` the same on all ranks, and again after torchrun has restarted them."""
    began = datetime.fromisoformat(lasting_choice(group, "the time", lambda: datetime.now().isoformat()))
    OmegaConf.register_new_resolver("now", lambda pattern: began.strftime(pattern), replace=True)


def set_job_number(draft: DictConfig, job: int | None) -> None:
    """Give the config its job's number in a multirun, or None, and the folder that Hydra would."""
    with short_hydra_errors():
        _update(draft, "mode", RunMode.RUN if job is None else RunMode.MULTIRUN)
        if job is None:
            set_output_dir(draft, Path(draft.hydra.run.dir))
            return
        _update(draft, "job.num", job)
        _update(draft, "job.id", str(job))
        set_output_dir(draft, Path(draft.hydra.sweep.dir, str(draft.hydra.sweep.subdir)))


def set_output_dir(draft: DictConfig, out: Path) -> None:
    _update(draft, "runtime.output_dir", os.path.abspath(out).replace("${", "\\${"))


def _update(draft: DictConfig, key: str, value: object) -> None:
    with read_write(draft.hydra):
        OmegaConf.update(draft.hydra, key, value)
    HydraConfig.instance().set_config(draft)


def given_folder(draft: DictConfig, defaults: DictConfig, key: str) -> Path | None:
    """Give `run.dir` or `sweep.dir`, if the user has set it. The default stays under runs/."""
    if _written(draft.hydra, key) == _written(defaults, key):
        return None
    return Path(OmegaConf.select(draft.hydra, key))


def environment(draft: DictConfig) -> contextlib.AbstractContextManager[object]:
    with short_hydra_errors():
        return env_override(dict(draft.hydra.job.env_set))


@contextlib.contextmanager
def working_folder(draft: DictConfig, out: Path) -> Iterator[Path]:
    """Work in `out` during the block if hydra.job.chdir is set, and give `out` as seen from the working folder."""
    if not draft.hydra.job.chdir:
        yield out
        return
    before, out = os.getcwd(), out.absolute()
    out.mkdir(parents=True, exist_ok=True)
    os.chdir(out)
    try:
        yield out
    finally:
        os.chdir(before)


def files(draft: DictConfig) -> dict[str, str]:
    """Give the texts that Hydra keeps in a run's folder, by path."""
    folder = draft.hydra.output_subdir
    if folder is None:
        return {}
    parts = {
        "config": without_hydra(draft),
        "hydra": OmegaConf.masked_copy(draft, "hydra"),
        "overrides": draft.hydra.overrides.task,
    }
    return {f"{folder}/{name}.yaml": OmegaConf.to_yaml(part) for name, part in parts.items()}
