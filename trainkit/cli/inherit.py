"""Gives a job the settings of the run that made its weights, so that nobody has to repeat them."""

import copy
import dataclasses
from collections.abc import Callable, Collection
from pathlib import Path

from trainkit import tree
from trainkit.checkpoint.listing import paths_in
from trainkit.checkpoint.run_config import config_beside
from trainkit.checkpoint.weights import is_hub_name
from trainkit.cli.config import declared, defaults_of
from trainkit.comm.group import Group
from trainkit.comm.handshake import on_main
from trainkit.train.config import Settings
from trainkit.train.job import Config

BEAR_ON_SCORES = ("batch_size", "accumulate", "max_cost", "precision", "seed", "virtual_ranks", "exact")


def with_the_weights_settings(
    group: Group, config: Config, out: Path | None, given: Collection[str], has_own_files: bool
) -> Config:
    """Give the config with the settings of the run that made its weights. Every rank must call it.

    Keys that are `given` on the command line stay, as do those in a user's own files.
    """
    is_training = config["mode"] in ("train", "verify")
    source = config["weights"] or (None if is_training else out)
    if not source and not out:
        return config
    stored = on_main(group, "reading the weights' config", lambda: _stored(source, out if is_training else None))
    config = copy.deepcopy(config)
    recipe = config.setdefault("recipe", {})
    if not stored or not isinstance(recipe, dict) or not isinstance(config["train"], dict):
        return config
    if "_target_" not in recipe and not is_training:
        recipe.update(stored["recipe"] | recipe)
        has_own_files = False
    target = recipe.get("_target_")
    if not target or target != stored["recipe"].get("_target_"):
        return config

    def take(section: str, defaults: Config, is_wanted: Callable[[str], bool]) -> None:
        for key, value in stored.get(section, {}).items():
            is_set_in_a_file = has_own_files and config[section].get(key, defaults.get(key)) != defaults.get(key)
            builds_something = any("_target_" in path for path, _ in tree.leaves(value))
            if is_wanted(key) and f"{section}.{key}" not in given and not is_set_in_a_file and not builds_something:
                config[section][key] = value

    defaults = defaults_of(target)
    stored["recipe"] = defaults | stored["recipe"]  # the run may be older than a key
    if is_training:
        take("recipe", defaults, lambda key: key in declared(target, "model"))
        return config
    is_data_given = "recipe.data" in given or (has_own_files and recipe.get("data"))
    is_other_data = is_data_given and recipe.get("data") != stored["recipe"].get("data")
    left = declared(target, "data") if is_other_data else ()
    for key in left:
        if f"recipe.{key}" not in given and key in defaults and not has_own_files:
            recipe[key] = defaults[key]
    take("recipe", defaults, lambda key: key not in left and (key in defaults or key in recipe))
    take("train", dataclasses.asdict(Settings()), lambda key: key in BEAR_ON_SCORES)
    if config["train"].get("accumulate") == "auto" and config["train"].get("strategy") in ("fsdp", "hsdp"):
        config["train"]["accumulate"] = 1
    return config


def _stored(source: object, out: Path | None) -> Config:
    """Read the weights' config. A run in `out` that began from weights has their settings, wherever they are now."""
    folder = Path(str(out)).expanduser()
    if out and paths_in(folder) and config_beside(folder).get("weights"):
        return config_beside(folder)
    path = Path(str(source)).expanduser()
    return {} if not source or is_hub_name(path) else config_beside(path)
