"""Has Hydra compose each job's config from the command line, and shortens its errors to one message.

`@hydra.main` would go on to make a folder, a log and an error message on every rank, so this calls the steps before it.
"""

import argparse
import contextlib
import functools
import os
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import yaml
from hydra import version
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from trainkit.cli import arguments, hydra_keys
from trainkit.cli.config import BUILT_IN, GROUPS, HYDRAS_ERRORS, KEYS, SECTIONS, briefly, no_such_key
from trainkit.data import rng
from trainkit.errors import InputError, missing_path, suggest

_OWN_PRIMARY = "_own_config_"


class Sweep(NamedTuple):
    is_multirun: bool
    jobs: list[list[str]]  # each one's overrides


@contextlib.contextmanager
def opened(args: argparse.Namespace) -> Iterator["Composer"]:
    try:
        yield Composer(args)
    finally:
        GlobalHydra.instance().clear()


class Composer:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.name: str = args.config_name or "config"
        own_primary, own_extra = _folder("--config-path", args.config_path), _folder("--config-dir", args.config_dir)
        self.folders = [*own_primary, BUILT_IN, *own_extra]
        hiding = [path for folder in own_primary if (path := folder / "config.yaml").is_file()]
        if hiding and self.name in ("config", "config.yaml") and _lists_itself(hiding[0]):  # and so means ours
            ConfigStore.instance().store(_OWN_PRIMARY, OmegaConf.load(hiding[0]))
            self.name, self.folders = _OWN_PRIMARY, [BUILT_IN, *own_primary, *own_extra]

        version.setbase("1.3")
        search_path = create_config_search_path(f"file://{self.folders[0]}")
        for folder in self.folders[1:]:
            search_path.prepend("trainkit", f"file://{folder}", SearchPathQuery(provider="schema"))
        GlobalHydra.instance().clear()
        self.hydra = Hydra.create_main_hydra2("trainkit", search_path)
        self.untouched = self.hydra.compose_config(None, [], RunMode.RUN).hydra  # its own default settings

    def options(self, group: str) -> list[str]:
        return self.hydra.config_loader.get_group_options(group)

    def help_text(self) -> str:
        chosen = [text.partition("=")[2] for text in self.args.overrides if arguments.key_of(text) == "recipe"]
        files = [folder / "recipe" / f"{name}.yaml" for name in chosen[-1:] for folder in self.folders]
        recipe = next((path.read_text(encoding="utf-8") for path in files if path.is_file()), "")
        recipe = recipe.replace("@package _global_", f"+recipe={''.join(chosen[-1:])}")
        return arguments.help_text({group: self.options(group) for group in GROUPS}, recipe)

    def sweep(self) -> Sweep:
        """The config itself may ask for a multirun, and add to its sweep."""
        given = self._rewritten(self.args.overrides, self.args.multirun)
        self._parsed(given)
        settings = self._compose(given, RunMode.MULTIRUN).hydra
        hydra_keys.refuse_the_impossible(settings, self.untouched)
        if not (self.args.multirun or settings.mode == RunMode.MULTIRUN):
            for text, override in zip(self.args.overrides, self._parsed(given)):
                if override.is_sweep_override():
                    name, value = arguments.key_of(text), text.partition("=")[2]
                    remedy = f"To run each, add --multirun; a list is {name}=[{value}]. {_quoting(text)}"
                    raise InputError(f"{text} gives several values. {remedy}")
            return Sweep(False, [given])

        params = [f"{key}={value}" for key, value in (settings.sweeper.params or {}).items()]
        given = self._rewritten([*params, *self.args.overrides], is_multirun=True)
        with briefly(), rng.borrowed():
            random.seed(0)  # so that all ranks shuffle() alike
            overrides = self._parsed(given)
            of_hydra = [text for text, override in zip(given, overrides) if override.is_hydra_override()]
            (jobs,) = BasicSweeper.split_arguments([each for each in overrides if not each.is_hydra_override()], None)
        return Sweep(True, [[*of_hydra, *job] for job in jobs])

    def compose(self, overrides: list[str]) -> DictConfig:
        """One job's config, unresolved and with its `hydra` node."""
        return self._compose(overrides, RunMode.RUN)

    def show(self, overrides: list[str]) -> None:
        """What --cfg or --info asks for."""
        self.compose(overrides)  # for its errors
        with briefly():
            if self.args.info:
                self.hydra.show_info(self.args.info, self.name, overrides)
            else:
                self.hydra.show_cfg(self.name, overrides, self.args.cfg, self.args.package, self.args.resolve)

    @functools.cached_property
    def _lists_a_recipe(self) -> bool:
        """Whether the primary config has chosen one, so that `recipe=NAME` overrides it and needs no plus."""
        if self.folders[0] == BUILT_IN and self.name == "config":
            return False
        with briefly():
            defaults = self.hydra.config_loader.compute_defaults_list(self.name, [], RunMode.MULTIRUN)
        return "recipe" in defaults.overrides.known_choices

    def _rewritten(self, overrides: list[str], is_multirun: bool) -> list[str]:
        texts = [arguments.for_hydra(text, is_multirun) for text in overrides]
        return [f"+{text}" if text.startswith("recipe=") and not self._lists_a_recipe else text for text in texts]

    def _parsed(self, overrides: list[str]) -> list[Override]:
        parser = OverridesParser.create(self.hydra.config_loader)
        parsed = []
        for text in overrides:
            try:
                parsed += parser.parse_overrides([text])
            except HydraException:
                raise InputError(f"can't read {text.lstrip('+')}. {_quoting(text)}") from None
        return parsed

    def _compose(self, overrides: list[str], mode: RunMode) -> DictConfig:
        with briefly():
            try:
                return self._compose_and_delete(overrides, mode)
            except HYDRAS_ERRORS:
                self._explain(overrides, mode)
                raise

    def _compose_and_delete(self, overrides: list[str], mode: RunMode) -> DictConfig:
        """Hydra takes a key whose value is null for absent, and won't delete it."""
        deleted = [arguments.key_of(text) for text in overrides if re.fullmatch(r"~\w+\.[\w.]+(=None|=null)?", text)]
        ours = [key for key in deleted if key.partition(".")[0] in (*GROUPS, *SECTIONS)]
        kept = [text for text in overrides if not (text.startswith("~") and arguments.key_of(text) in ours)]
        draft = self.hydra.compose_config(self.name, kept, mode)
        for key in ours:
            section, _, name = key.rpartition(".")
            node = OmegaConf.select(draft, section)
            if not isinstance(node, DictConfig) or name not in node:
                raise no_such_key(key)
            with open_dict(node):
                del node[name]
        draft.hydra.overrides.task.extend([text for text in overrides if text not in kept])
        return draft

    def _explain(self, overrides: list[str], mode: RunMode) -> None:
        """Raise for the first override that Hydra can't apply, if that is a mistyped key or choice."""
        for count in range(len(overrides) + 1):
            try:
                self._compose_and_delete(overrides[:count], mode)
            except HYDRAS_ERRORS:
                break
        if count == 0:  # the fault lies in the files
            return
        key, _, choice = overrides[count - 1].partition("=")
        group = key.lstrip("+")
        if group in GROUPS and "/" not in choice and choice not in self.options(group):
            message = f"there is no {group} {choice!r}. {suggest(choice, self.options(group))}"
            if group == "recipe" and len(self.folders) == 1:
                message += " Your own are found with --config-dir."
            raise InputError(message) from None
        if key in ("hydra/launcher", "hydra/sweeper"):
            raise hydra_keys.refusal(key.replace("/", ".")) from None
        is_plain = re.fullmatch(r"[\w./]+", key) and not self.options(key) and not key.startswith("hydra")
        if is_plain and key not in KEYS:
            raise no_such_key(key) from None


def _folder(flag: str, given: str | None) -> list[Path]:
    if given and not os.path.isdir(given):
        raise missing_path(flag, Path(given))
    return [Path(os.path.abspath(given))] if given else []


def _lists_itself(path: Path) -> bool:
    with briefly():
        content = yaml.safe_load(path.read_bytes())
    defaults = content.get("defaults") if isinstance(content, dict) else None
    return any(entry in ("config", "/config", "config.yaml") for entry in defaults or ())


def _quoting(text: str) -> str:
    return f"To pass the value as text, quote it twice: \"{arguments.key_of(text)}='{text.partition('=')[2]}'\""
