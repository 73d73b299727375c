"""Writes and reads a run's config.yaml, from which later commands and `load` learn how its model was built."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainkit.checkpoint import disk, sharded
from trainkit.errors import override

log = logging.getLogger("trainkit")


def write_config(folder: Path, config: Mapping[str, object]) -> None:
    import yaml

    disk.write_text(folder / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))


def config_beside(weights: Path) -> dict[str, Any]:
    """Read the config of the run behind a weights file, folder or checkpoint. It is empty unless a command made it."""
    return _config_in(run_of(weights), whose_recipe_has="_target_")


def settings_beside(weights: Path) -> dict[str, Any]:
    """Read the `train.*` keys of the run behind the weights, whether a command or `fit` made it."""
    return (config_beside(weights) or _config_in(run_of(weights), whose_recipe_has="class")).get("train", {})


def run_of(weights: Path) -> Path:
    if weights.is_dir() and not sharded.is_checkpoint(weights):
        return weights
    return sharded.run_of(weights)


def may_record_a_call(folder: Path) -> bool:
    """Tell whether `fit` may write config.yaml. It replaces only its own, since a command's still builds the recipe."""
    return not (folder / "config.yaml").exists() or bool(_config_in(folder, whose_recipe_has="class"))


def _config_in(folder: Path, whose_recipe_has: str) -> dict[str, Any]:
    import yaml

    try:
        config = yaml.safe_load((folder / "config.yaml").read_text(encoding="utf-8"))
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    recipe = config.get("recipe") if isinstance(config, dict) else None
    return config if isinstance(recipe, dict) and whose_recipe_has in recipe else {}


def point_out_changes(weights: Path, arguments: Mapping[str, object]) -> None:
    """Log the arguments that differ from the weights' run. A forgotten image size, for one, changes no shape."""
    before = config_beside(weights).get("recipe", {})
    changed = [key for key, old in before.items() if key != "data" and arguments.get(key, old) != old]
    if changed:
        settings = " ".join(override(f"recipe.{key}", before[key]) for key in changed)
        log.info(f"Unlike this job, the weights' run had {settings}.")
