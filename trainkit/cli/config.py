"""From overrides to a checked config, through Hydra's compose API, and from the config to objects.

`@hydra.main` isn't used: it would make a folder, a log and an error message on every rank.
"""

import copy
import dataclasses
import importlib
import inspect
import os
import re
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainkit.errors import InputError, missing_path, suggest
from trainkit.train.job import Config
from trainkit.train.settings import Features, Settings
from trainkit.train.validation import check_arguments, checked

MODES = ("train", "eval", "export", "extract", "verify")
# Each builds its `_target_`, whose arguments are its keys, apart from the first few, which the loop passes.
GROUPS = {"recipe": 0, "optimizer": 1, "scheduler": 2}
SECTIONS = {"train": Settings, "features": Features}
BUILT_IN = Path(str(resources.files("trainkit_configs")))
_KEYS = ["mode", "out", "weights", "split", *GROUPS, *SECTIONS, "optimizer.lr", "recipe.data"]
_KEYS += [f"{section}.{field.name}" for section, kind in SECTIONS.items() for field in dataclasses.fields(kind)]
_HYDRAS_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError)


def folders(config_dir: str | None) -> list[Path]:
    return [BUILT_IN, Path(config_dir)] if config_dir else [BUILT_IN]


def options(group: str, config_dir: str | None) -> list[str]:
    return sorted({path.stem for folder in folders(config_dir) for path in (folder / group).glob("*.yaml")})


def compose(overrides: list[str], config_dir: str | None, resolve: bool = True) -> Config:
    if config_dir and not os.path.isdir(config_dir):
        raise missing_path("--config-dir", Path(config_dir))
    for override in overrides:
        _check_choice(override, config_dir)
    try:
        composed = _compose(overrides, config_dir)
        config = cast(Config, OmegaConf.to_container(composed, resolve=resolve, throw_on_missing=resolve))
    except _HYDRAS_ERRORS as error:
        unknown = _unknown_key(overrides, config_dir)
        if unknown:
            raise _no_such_key(unknown) from None
        first_paragraph, _, _ = str(error).partition("\n\n")
        raise InputError(first_paragraph) from None

    written = str(OmegaConf.to_container(composed))
    for key in map(str, config):  # a key of the user's own is fine where an interpolation uses it
        if key not in _KEYS and not re.search(rf"\$\{{[^}}]*\b{re.escape(key)}\b", written):
            raise _no_such_key(key)
    return config


def _compose(overrides: list[str], config_dir: str | None) -> DictConfig:
    if config_dir:
        overrides = [f"hydra.searchpath=['file://{os.path.abspath(config_dir)}']", *overrides]
    with hydra.initialize_config_module("trainkit_configs", version_base="1.3"):
        return hydra.compose("config", overrides)


def _check_choice(override: str, config_dir: str | None) -> None:
    group, _, choice = override.lstrip("+").partition("=")
    if group not in GROUPS or "/" in choice or choice in options(group, config_dir):
        return
    message = f"there is no {group} {choice!r}. {suggest(choice, options(group, config_dir))}"
    if group == "recipe" and not config_dir:
        message += " Your own are found with --config-dir."
    raise InputError(message)


def _unknown_key(overrides: list[str], config_dir: str | None) -> str | None:
    """The key of the first override that Hydra can't apply, unless it is one of ours or the fault lies elsewhere."""
    for count in range(len(overrides) + 1):
        try:
            _compose(overrides[:count], config_dir)
        except _HYDRAS_ERRORS:
            key = overrides[count - 1].partition("=")[0] if count else ""
            is_plain = re.fullmatch(r"[\w./]+", key) and not options(key, config_dir)
            return key if is_plain and key not in _KEYS else None
    return None


def _no_such_key(key: str) -> InputError:
    last_word = key.rpartition(".")[2]
    same_end = [name for name in _KEYS if name.endswith(f".{last_word}")]
    hint = f"Did you mean {same_end[0]}?" if same_end else suggest(key, _KEYS)
    return InputError(f"there is no setting {key}. {hint}")


def check(config: Config, config_dir: str | None) -> Config:
    """Refuse what is mistyped. Returns the config with the defaults of the recipe's constructor filled in."""
    if config["mode"] not in MODES:
        raise InputError(f"there is no mode {config['mode']!r}. {suggest(config['mode'], MODES)}")
    if not isinstance(config.get("recipe"), dict) or "_target_" not in config["recipe"]:
        raise InputError(
            f"choose a recipe with +recipe=NAME: {', '.join(options('recipe', config_dir))}. The YAML file of your own "
            "begins with `# @package _global_` and sets recipe._target_."
        )
    for section, kind in SECTIONS.items():
        checked(kind, config[section], section)
    for group in GROUPS:
        _check_group(group, config[group])

    config = copy.deepcopy(config)
    recipe = config["recipe"]
    for name, parameter in inspect.signature(_target(recipe["_target_"], "recipe")).parameters.items():
        if type(parameter.default) in (bool, int, float, str, type(None)):
            recipe.setdefault(name, parameter.default)
    # A recipe of the user's may mean something else by `data`, or download it.
    if recipe["_target_"].startswith("trainkit_recipes.") and recipe.get("data") and config["mode"] != "export":
        data = Path(recipe["data"]).expanduser()
        if not data.exists():
            raise missing_path("recipe.data", data)
    return config


def _check_group(group: str, section: object) -> None:
    if not isinstance(section, dict):
        raise InputError(f"in a YAML file, choose the {group} with `defaults: [override /{group}: {section}]`.")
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
    """Nested `_target_`s are built now. An error in the outer constructor comes later, without Hydra's wrapping."""
    return hydra.utils.instantiate(section, _partial_=True, _convert_="all")
