"""Turns Hydra's config into checked plain data, and builds the recipe, optimiser and scheduler from that.

Every key is checked against the signature that takes it, so that a typing error stops the job before any work is done.
"""

import contextlib
import copy
import dataclasses
import difflib
import importlib
import inspect
import re
from collections.abc import Callable, Iterator
from importlib import resources
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainkit import tree
from trainkit.errors import InputError, missing_path, suggest
from trainkit.train.config import Features, Settings
from trainkit.train.job import Config
from trainkit.train.signatures import check_arguments, checked
from trainkit.tree import SCALARS

MODES = ("train", "eval", "export", "extract", "verify")
# Each builds its `_target_`, whose arguments are its keys, apart from the first few, which the loop passes.
GROUPS = {"recipe": 0, "optimizer": 1, "scheduler": 2}
SECTIONS = {"train": Settings, "features": Features}
BUILT_IN = Path(str(resources.files("trainkit_configs")))
KEYS = ["mode", "out", "weights", "split", *GROUPS, *SECTIONS, "optimizer.lr", "recipe.data"]
KEYS += [f"{section}.{field.name}" for section, kind in SECTIONS.items() for field in dataclasses.fields(kind)]
HYDRAS_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError)
_IF_DELETED: Config = {"mode": "train", "out": None, "weights": None, "split": "val", "train": {}, "features": {}}
_IF_DELETED["scheduler"] = {"_target_": "trainkit.train.schedules.constant"}


@contextlib.contextmanager
def short_hydra_errors() -> Iterator[None]:
    try:
        yield
    except HYDRAS_ERRORS as error:
        first_paragraph, _, _ = str(error).partition("\n\n")
        raise InputError(first_paragraph) from None


def without_hydra(draft: DictConfig) -> DictConfig:
    return OmegaConf.masked_copy(draft, [str(key) for key in draft if key != "hydra"])


def resolved(draft: DictConfig) -> Config:
    """Resolve the config into plain data, and make it the one that `HydraConfig` gives."""
    HydraConfig.instance().set_config(draft)
    with short_hydra_errors():
        config = cast(Config, OmegaConf.to_container(without_hydra(draft), resolve=True, throw_on_missing=True))
    written = str(OmegaConf.to_container(draft))
    for key, value in config.items():
        is_interpolated = re.search(rf"\$\{{[^}}]*\b{re.escape(str(key))}\b", written)
        if key not in KEYS and not is_interpolated:
            _refuse_if_mistyped(str(key), value)
    return config | {key: copy.deepcopy(value) for key, value in _IF_DELETED.items() if config.get(key) is None}


def _refuse_if_mistyped(key: str, value: object) -> None:
    """Refuse a key that resembles ours, which would do nothing. One of the user's own, like wandb.project, stays."""
    for path, _ in tree.leaves(value):
        name = ".".join(map(str, (key, *path)))
        is_misplaced = any(ours.endswith(f".{name}") for ours in KEYS)
        is_swapped = any(sorted(ours) == sorted(name) for ours in KEYS)
        if is_misplaced or is_swapped or difflib.get_close_matches(name, KEYS, cutoff=0.9):
            raise no_such_key(name)


def no_such_key(key: str) -> InputError:
    last_word = key.rpartition(".")[2]
    same_end = [name for name in KEYS if name.endswith(f".{last_word}")]
    hint = f"Did you mean {same_end[0]}?" if same_end else suggest(key, KEYS)
    return InputError(f"there is no setting {key}. {hint}")


def check(config: Config, recipes: list[str]) -> Config:
    """Refuse what is mistyped, and give the config with the defaults of the recipe's constructor filled in."""
    if config["mode"] not in MODES:
        raise InputError(f"there is no mode {config['mode']!r}. {suggest(config['mode'], MODES)}")
    if not isinstance(config.get("recipe"), dict) or "_target_" not in config["recipe"]:
        raise InputError(
            f"choose a recipe with +recipe=NAME: {', '.join(recipes)}. The YAML file of your own "
            "begins with `# @package _global_` and sets recipe._target_."
        )
    if not config.get("optimizer"):
        raise InputError(
            "the config has no optimizer. Choose one with optimizer=NAME, and list `config` in the defaults of a "
            "primary config of your own."
        )
    for section, kind in SECTIONS.items():
        checked(kind, config[section], section)
    config = copy.deepcopy(config)
    recipe = config["recipe"]
    for group in GROUPS:
        _check_group(group, config[group])

    for name, default in defaults_of(recipe["_target_"]).items():
        recipe.setdefault(name, default)
    for key in declared(recipe["_target_"], "paths") if config["mode"] != "export" else ():
        if recipe.get(key) and not Path(recipe[key]).expanduser().exists():
            raise missing_path(f"recipe.{key}", Path(recipe[key]).expanduser())
    return config


def has_tracker(config: Config) -> bool:
    """Tell whether `tracker` builds trainkit's Tracker. Any other is a key of the user's own."""
    section = config.get("tracker")
    return isinstance(section, dict) and section.get("_target_") == "trainkit.metrics.trackers.Tracker"


def defaults_of(recipe: str) -> dict[str, object]:
    """Give the plain defaults of the constructor with that dotted name."""
    parameters = inspect.signature(_target(recipe, "recipe")).parameters
    return {name: parameter.default for name, parameter in parameters.items() if type(parameter.default) in SCALARS}


def declared(recipe: str, kind: str) -> tuple[str, ...]:
    """Give the arguments that the recipe with that dotted name lists in its `config_keys`."""
    return getattr(_target(recipe, "recipe"), "config_keys", {}).get(kind, ())


def _check_group(group: str, section: object) -> None:
    if not isinstance(section, dict):
        raise InputError(f"in a YAML file, choose the {group} with `defaults: [override /{group}: {section}]`.")
    if "_target_" not in section:
        raise InputError(f"{group} has keys but no _target_. Choose one with {group}=NAME.")
    target = _target(section["_target_"], group)
    arguments = {key: value for key, value in section.items() if not key.startswith("_")}
    passed_by_the_loop = list(inspect.signature(target).parameters)[: GROUPS[group]]
    check_arguments(target, arguments, group, given=passed_by_the_loop)


def _target(path: str, group: str) -> Callable[..., object]:
    module_name, _, name = str(path).rpartition(".")
    module_name = module_name or name
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        package = module_name.partition(".")[0]
        if error.name == package:
            raise InputError(
                f"{group}._target_ is {path}, but there is no module {package}. Run from the folder that holds it."
            ) from None
        return hydra.utils.get_object(path)  # an attribute of a class, or a module that is broken itself
    if not hasattr(module, name):
        public = [other for other in vars(module) if not other.startswith("_")]
        raise InputError(f"{group}._target_ is {path}, but {module.__name__} has no {name}. {suggest(name, public)}")
    return getattr(module, name)


def factory(section: Config) -> Callable[..., Any]:
    """Give a section's `_target_` as a partial, whose errors Hydra doesn't wrap. Nested ones are built now."""
    return hydra.utils.instantiate(section, _partial_=True, _convert_="all")
