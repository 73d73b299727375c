"""Has Hydra compose each job's config from the command line, and shortens its errors to one message.

`@hydra.main` would go on to make a folder, a log and an error message on every rank, so this calls the steps before it.
"""

import argparse
import contextlib
import functools
import os
import random
import re
import shlex
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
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
from trainkit.cli.config import BUILT_IN, GROUPS, HYDRAS_ERRORS, KEYS, SECTIONS, no_such_key, short_hydra_errors
from trainkit.data import rng
from trainkit.errors import InputError, missing_path, suggest

_OWN_PRIMARY = "_own_config_"


class Sweep(NamedTuple):
    is_multirun: bool
    jobs: list[list[str]]  # each one's overrides. Of a sweeper that chooses its own, one that it might
    swept: Collection[str] = ()  # the keys that have several values
    overrides: Collection[str] = ()  # of the whole sweep, with those of `hydra.sweeper.params`


class _Loader(ConfigLoaderImpl):
    """Takes overrides as trainkit lets users write them, wherever Hydra composes a config, and records them so."""

    def load_configuration(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode, *args: Any, **kwargs: Any
    ) -> DictConfig:
        # Hydra takes a key whose value is null for absent, and won't delete it.
        deletions = [text for text in overrides if re.fullmatch(r"~\w+\.[\w.]+(=None|=null)?", text)]
        ours = [text for text in deletions if text[1:].partition(".")[0] in (*GROUPS, *SECTIONS)]
        given = [text for text in overrides if text not in ours]
        for_hydra = [arguments.with_plus(text) for text in given]
        as_written = dict(zip(for_hydra, given))
        draft = super().load_configuration(config_name, for_hydra, run_mode, *args, **kwargs)
        for key in map(arguments.key_of, ours):
            section, _, name = key.rpartition(".")
            node = OmegaConf.select(draft, section)
            if not isinstance(node, DictConfig) or name not in node:
                raise no_such_key(key)
            with open_dict(node):
                del node[name]

        written: Any = OmegaConf.to_container(draft.hydra.overrides.task)
        task = [*(as_written[text] for text in written), *ours]
        draft.hydra.overrides.task = task
        naming = draft.hydra.job.config.override_dirname
        named = sorted(text for text in task if arguments.key_of(text) not in ("out", *naming.exclude_keys))
        draft.hydra.job.override_dirname = naming.item_sep.join(named).replace("=", naming.kv_sep)
        return draft


@contextlib.contextmanager
def opened(args: argparse.Namespace, starts_the_ranks: bool = False) -> Iterator["Composer"]:
    """Set Hydra up for the block. Only the process that `starts_the_ranks` can have any sweeper and launcher."""
    try:
        yield Composer(args, starts_the_ranks)
    finally:
        GlobalHydra.instance().clear()


class Composer:
    def __init__(self, args: argparse.Namespace, starts_the_ranks: bool) -> None:
        self.args = args
        self.starts_the_ranks = starts_the_ranks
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
        self.hydra = Hydra("trainkit", _Loader(search_path))
        GlobalHydra.instance().initialize(self.hydra)
        hydra_keys.change_the_sweepers_defaults()
        self.defaults = self.hydra.compose_config(None, [], RunMode.RUN).hydra  # of the `hydra` node

    def options(self, group: str) -> list[str]:
        return self.hydra.config_loader.get_group_options(group)

    def help_text(self) -> str:
        """Give the usage, each group's choices, and the texts of the default settings and of the recipe's file."""
        groups = "\n".join(f"  {group}: {', '.join(self.options(group))}" for group in GROUPS)
        _, _, keys = (BUILT_IN / "config.yaml").read_text().partition("- _self_\n")
        chosen = {arguments.key_of(text): text.partition("=")[2] for text in self.args.overrides}.get("recipe")
        files = [folder / "recipe" / f"{chosen}.yaml" for folder in self.folders if chosen]
        recipe = next((path.read_text(encoding="utf-8") for path in files if path.is_file()), "")
        recipe = recipe.replace("@package _global_", f"+recipe={chosen}")
        return f"{arguments.USAGE}\ngroups:\n{groups}\n\nsettings and their defaults:\n{keys}\n{recipe}"

    def sweep(self) -> Sweep:
        """Work out the jobs that the command asks for. The config itself may ask for a multirun, and add to it."""
        given = self._rewritten(self.args.overrides, self.args.multirun)
        overrides = self._parsed(given)
        settings = self.compose(given, RunMode.MULTIRUN).hydra
        is_multirun = self.args.multirun or settings.mode == RunMode.MULTIRUN
        if not (is_multirun and self.starts_the_ranks):
            hydra_keys.refuse_the_impossible(settings, self.defaults)
        if not is_multirun:
            for text, override in zip(self.args.overrides, overrides):
                if override.is_sweep_override():
                    name, value = arguments.key_of(text), text.partition("=")[2]
                    remedy = f"To run each, add --multirun; a list is {name}=[{value}]. {_quoting(text)}"
                    raise InputError(f"{text} gives several values. {remedy}")
            return Sweep(False, [given])

        params = [f"{key}={value}" for key, value in (settings.sweeper.get("params") or {}).items()]
        given = self._rewritten([*params, *self.args.overrides], is_multirun=True)
        with short_hydra_errors(), rng.borrowed():
            random.seed(0)  # so that all ranks shuffle() alike
            overrides = self._parsed(given)
            of_hydra = [text for text, override in zip(given, overrides) if override.is_hydra_override()]
            of_jobs = [each for each in overrides if not each.is_hydra_override()]
            swept = [each.key_or_group for each in of_jobs if each.is_sweep_override()]
            if not is_basic(settings.sweeper):
                return Sweep(True, [[*of_hydra, *map(_first_choice, of_jobs)]], swept, given)
            (jobs,) = BasicSweeper.split_arguments(of_jobs, None)
        return Sweep(True, [[*of_hydra, *job] for job in jobs], swept, given)

    def compose(self, overrides: list[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        """Compose one job's config, unresolved and with its `hydra` node."""
        with short_hydra_errors():
            try:
                return self.hydra.compose_config(self.name, overrides, mode)
            except HYDRAS_ERRORS:
                self._explain(overrides, mode)
                raise

    def show(self, overrides: list[str]) -> None:
        """Print what --cfg or --info asks for."""
        self.compose(overrides)  # for its errors
        with short_hydra_errors():
            if self.args.info:
                self.hydra.show_info(self.args.info, self.name, overrides)
            else:
                self.hydra.show_cfg(self.name, overrides, self.args.cfg, self.args.package, self.args.resolve)

    @functools.cached_property
    def _chosen_groups(self) -> Collection[str]:
        """The groups in which the primary config has chosen, so that `recipe=NAME` overrides it and needs no plus."""
        if self.folders[0] == BUILT_IN and self.name == "config":
            return ()
        with short_hydra_errors():
            defaults = self.hydra.config_loader.compute_defaults_list(self.name, [], RunMode.MULTIRUN)
        return defaults.overrides.known_choices

    def _rewritten(self, overrides: list[str], is_multirun: bool) -> list[str]:
        texts = [arguments.for_hydra(text, is_multirun) for text in overrides]
        return [f"+{text}" if self._needs_a_plus(text) else text for text in texts]

    def _needs_a_plus(self, text: str) -> bool:
        """Tell whether it chooses a recipe or tracker where the config has none. `tracker` may be the user's key."""
        group, _, choices = text.partition("=")
        is_ours = group == "recipe" or (
            group == "tracker" and (self.name == "config" or choices in ("mlflow", "wandb"))
        )
        return is_ours and group not in self._chosen_groups

    def _parsed(self, overrides: list[str]) -> list[Override]:
        parser = OverridesParser.create(self.hydra.config_loader)
        parsed = []
        for text in overrides:
            try:
                parsed += parser.parse_overrides([text])
            except HydraException:
                raise InputError(f"can't read {text.lstrip('+')}. {_quoting(text)}") from None
        return parsed

    def _explain(self, overrides: list[str], mode: RunMode) -> None:
        """Raise for the first override that Hydra can't apply, if that is a mistyped key or choice."""
        for count in range(len(overrides) + 1):
            try:
                self.hydra.compose_config(self.name, overrides[:count], mode)
            except HYDRAS_ERRORS:
                break
        if count == 0:  # the fault lies in the files
            return
        key, _, choice = overrides[count - 1].partition("=")
        group = key.lstrip("+")
        if group in (*GROUPS, "tracker") and "/" not in choice and choice not in self.options(group):
            message = f"there is no {group} {choice!r}. {suggest(choice, self.options(group))}"
            if group == "recipe" and len(self.folders) == 1:
                message += " Your own are found with --config-dir."
            raise InputError(message) from None
        if key in ("hydra/launcher", "hydra/sweeper"):
            plugin = f"hydra-{choice.partition('_')[0]}-{key.removeprefix('hydra/')}"
            raise InputError(
                f"there is no {key} {choice!r}. Hydra's plugins are packages: pip install {plugin}"
            ) from None
        is_plain = re.fullmatch(r"[\w./]+", key) and not self.options(key) and not key.startswith("hydra")
        if is_plain and key not in KEYS:
            raise no_such_key(key) from None


def is_basic(sweeper: DictConfig) -> bool:
    return str(sweeper["_target_"]).endswith(".BasicSweeper")


def _first_choice(override: Override) -> str:
    if override.is_interval_sweep():
        value: Any = override.value()
        return f"{override.get_key_element()}={value.start}"
    if override.is_sweep_override():
        return f"{override.get_key_element()}={next(override.sweep_string_iterator())}"
    return str(override.input_line)


def _folder(flag: str, given: str | None) -> list[Path]:
    if given and not os.path.isdir(given):
        raise missing_path(flag, Path(given))
    return [Path(os.path.abspath(given))] if given else []


def _lists_itself(path: Path) -> bool:
    with short_hydra_errors():
        content = yaml.safe_load(path.read_bytes())
    defaults = content.get("defaults") if isinstance(content, dict) else None
    return any(entry in ("config", "/config", "config.yaml") for entry in defaults or ())


def _quoting(text: str) -> str:
    """Advise quotes for Hydra inside quotes for the shell, so that neither finds anything to evaluate."""
    value = re.sub(r"(\\*)\$\{", r"\1\1\\${", text.partition("=")[2])
    override = f"{arguments.key_of(text)}={arguments.quoted(value)}"
    for_the_shell = shlex.quote(override) if re.search(r'[$`"\\!]', override) else f'"{override}"'
    return f"To pass the value as text, quote it twice: {for_the_shell}"
