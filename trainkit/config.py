"""From the command line to checked configs, through Hydra's compose API.

`@hydra.main` isn't used: it would make a folder, a log and an error message on every rank.
"""

import argparse
import copy
import importlib
import inspect
import itertools
import os
import re
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any, NoReturn

import hydra
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainkit.errors import InputError, missing_path, suggest
from trainkit.train.settings import Features, Settings, check_arguments

MODES = ("train", "eval", "extract", "verify")
GROUPS = ("recipe", "optimizer", "scheduler")  # each builds its `_target_`, whose arguments are its keys
SECTIONS = {"train": Settings, "features": Features}
PATHS = (
    "out",
    "weights",
    "recipe.data",
    "recipe.train_file",
    "recipe.val_file",
    "recipe.backbone_weights",
    "recipe.encoder",
)
_KEYS = ["mode", "out", "weights", *GROUPS, *SECTIONS, "optimizer.lr", "recipe.data"]
_KEYS += [f"{section}.{key}" for section, kind in SECTIONS.items() for key in inspect.signature(kind).parameters]
_BUILT_IN = Path(str(resources.files("trainkit_configs")))


class Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        usage = "%(prog)s [torchrun's flags] +recipe=NAME [key=value ...]"
        super().__init__(
            "trainkit",
            usage,
            "Or: torchrun [torchrun's flags] -m trainkit.run +recipe=NAME ...",
            add_help=False,
            allow_abbrev=False,
        )
        self.add_argument("overrides", nargs="*", help="settings, in Hydra's syntax")
        self.add_argument(
            "--help", "-h", action="store_true", help="show this, with the recipe's settings if one is given"
        )
        self.add_argument("--cfg", "-c", choices=["job"], help="show the config and stop")
        self.add_argument("--resolve", action="store_true", help="with --cfg: fill in interpolations")
        self.add_argument("--config-dir", "-cd", help="a folder of your own with recipe/, optimizer/ or scheduler/")
        self.add_argument("--multirun", "-m", action="store_true", help="run a job for each of key=a,b,c in turn")

    def error(self, message: str) -> NoReturn:
        flag = re.search(r"unrecognized arguments: (-[\w-]+)", message)
        hint = (
            f" {suggest(flag[1], self._option_string_actions)} torchrun's flags go before -m trainkit.run."
            if flag
            else ""
        )
        raise InputError(f"{message}.{hint}")


def options(group: str, config_dir: str | None) -> list[str]:
    folders = [_BUILT_IN, *([Path(config_dir)] if config_dir else [])]
    return sorted({path.stem for folder in folders for path in (folder / group).glob("*.yaml")})


def help_text(args: argparse.Namespace) -> str:
    groups = "\n".join(f"  {group}: {', '.join(options(group, args.config_dir))}" for group in GROUPS)
    keys = (_BUILT_IN / "config.yaml").read_text().partition("- _self_\n")[2]
    text = f"{Parser().format_help()}\ngroups:\n{groups}\n\nsettings and their defaults:\n{keys}"
    chosen = [override.partition("=")[2] for override in args.overrides if override.lstrip("+").startswith("recipe=")]
    for folder in (_BUILT_IN, Path(args.config_dir or _BUILT_IN)):
        if chosen and (path := folder / "recipe" / f"{chosen[-1]}.yaml").is_file():
            return f"{text}\n{path.read_text().replace('@package _global_', f'+recipe={chosen[-1]}')}"
    return text


def sweep(args: argparse.Namespace) -> list[list[str]]:
    """The overrides of each job."""
    choices = []
    for text in args.overrides:
        key, equals, value = text.partition("=")
        name = key.lstrip("+")
        if not equals and not key.startswith("~"):
            raise InputError(
                f"{text!r} is no setting. Write key=value, such as +recipe=fpn; a value with spaces needs quotes."
            )
        if name in PATHS and value not in ("", "null") and value[0] not in "'\"" and "${" not in value:
            # A path is text, whatever Hydra's grammar would make of its commas, brackets or accents.
            paths = value.split(",") if args.multirun and name != "out" else [value]
            value = ",".join(
                "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + "\\'" * bool(m[2]), path) + "'" for path in paths
            )
        # Arguments that the YAML leaves out can be set too. They are checked against the signature afterwards.
        if "." in key and key.partition(".")[0] in (*GROUPS, *SECTIONS):
            key = f"++{key}"
        elif key == "recipe":
            key = "+recipe"
        quoting = f"To pass the value as text, quote it twice: \"{name}='{value}'\""
        try:
            (override,) = OverridesParser.create().parse_overrides([key + equals + value])
        except HydraException:
            raise InputError(f"can't read {text}. {quoting}") from None
        if not override.is_sweep_override():
            choices.append([key + equals + value])
        elif args.multirun and override.is_discrete_sweep():
            choices.append([f"{key}={choice}" for choice in override.sweep_string_iterator()])
        else:
            raise InputError(
                f"{text} gives several values. To run each, add --multirun; a list is {name}=[{value}]. {quoting}"
            )
    return [list(overrides) for overrides in itertools.product(*choices)]


def compose(overrides: list[str], config_dir: str | None, resolve: bool = True) -> dict[str, Any]:
    if config_dir and not os.path.isdir(config_dir):
        raise missing_path("--config-dir", Path(config_dir))
    for key, _, value in (override.lstrip("+").partition("=") for override in overrides):
        if key in GROUPS and value not in (names := options(key, config_dir)) and "/" not in value:
            own = " Your own are found with --config-dir." * (key == "recipe" and not config_dir)
            raise InputError(f"there is no {key} {value!r}. {suggest(value, names)}{own}")
    search = [f"hydra.searchpath=['file://{os.path.abspath(config_dir)}']"] if config_dir else []
    try:
        with hydra.initialize_config_module("trainkit_configs", version_base="1.3"):
            composed = hydra.compose("config", [*search, *overrides])
        config: Any = OmegaConf.to_container(composed, resolve=resolve, throw_on_missing=resolve)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        unknown = re.search(r"Could not (?:override|find) '([\w./]+)'", str(error))
        if unknown and unknown[1] not in _KEYS:
            raise _no_such_key(unknown[1]) from None
        raise InputError(str(error).split("\n\n")[0]) from None
    written = str(OmegaConf.to_container(composed))
    for key in config:  # a key of the user's own is fine where an interpolation uses it
        if key not in _KEYS and not re.search(rf"\$\{{[^}}]*\b{re.escape(str(key))}\b", written):
            raise _no_such_key(str(key))
    return config


def _no_such_key(key: str) -> InputError:
    same_end = [name for name in _KEYS if name.endswith(f".{key.rpartition('.')[2]}")]
    hint = f"Did you mean {same_end[0]}?" if same_end else suggest(key, _KEYS)
    return InputError(f"there is no setting {key}. {hint}")


def check(config: dict[str, Any], config_dir: str | None) -> dict[str, Any]:
    """Refuse what is mistyped. Returns the config with the defaults of the recipe's constructor filled in."""
    if config["mode"] not in MODES:
        raise InputError(f"there is no mode {config['mode']!r}. {suggest(config['mode'], MODES)}")
    if not isinstance(config.get("recipe"), dict) or "_target_" not in config["recipe"]:
        raise InputError(
            f"choose a recipe with +recipe=NAME: {', '.join(options('recipe', config_dir))}. The YAML file of your own "
            "begins with `# @package _global_` and sets recipe._target_."
        )
    for section, kind in SECTIONS.items():
        check_arguments(kind, config[section], section)
        kind(**config[section])
    config = copy.deepcopy(config)
    for group in GROUPS:
        if not isinstance(config[group], dict):
            raise InputError(
                f"in a YAML file, choose the {group} with `defaults: [override /{group}: {config[group]}]`."
            )
        target = _target(config[group]["_target_"], group)
        arguments = {key: value for key, value in config[group].items() if not key.startswith("_")}
        parameters = inspect.signature(target).parameters
        check_arguments(target, arguments, group, given=list(parameters)[: GROUPS.index(group)])
        for name, parameter in parameters.items() if group == "recipe" else ():
            if type(parameter.default) in (bool, int, float, str, type(None)):
                config[group].setdefault(name, parameter.default)
    # A recipe of the user's may mean something else by `data`, or download it.
    data = config["recipe"].get("data") if config["recipe"]["_target_"].startswith("trainkit_recipes.") else None
    if data and not (path := Path(data).expanduser()).exists():
        raise missing_path("recipe.data", path)
    return config


def _target(path: str, group: str) -> Callable[..., Any]:
    module, _, name = str(path).rpartition(".")
    try:
        found = importlib.import_module(module or name)
    except ModuleNotFoundError as error:
        if error.name and f"{module or name}.".startswith(f"{error.name}.") and "." not in error.name:
            raise InputError(
                f"{group}._target_ is {path}, but there is no module {error.name}. Run from the folder that holds it."
            ) from None
        return hydra.utils.get_object(path)  # an attribute of a class, or a module that is broken itself
    if not hasattr(found, name):
        raise InputError(
            f"{group}._target_ is {path}, but {found.__name__} has no {name}. "
            f"{suggest(name, (n for n in vars(found) if n[0] != '_'))}"
        )
    return getattr(found, name)


def build(section: dict[str, Any], partial: bool = False) -> Any:
    """Nested `_target_`s are built too. An error in the constructor comes as it is, without Hydra's wrapping."""
    factory = hydra.utils.instantiate(section, _partial_=True, _convert_="all")
    return factory if partial else factory()
