"""`trainkit.load` rebuilds a run's model from its weights and the config.yaml beside them."""

import os
from pathlib import Path

from torch import nn

from trainkit import world
from trainkit.checkpoint import weights as weights_files
from trainkit.checkpoint.run_config import config_beside, settings_beside
from trainkit.data import rng
from trainkit.device import CPU
from trainkit.errors import InputError
from trainkit.modes.export import trained_model
from trainkit.train.recipe import Recipe


def load(path: str | os.PathLike[str], recipe: Recipe | None = None) -> nn.Module:
    """Load the trained model of a run's folder or weights file: whole, on the CPU and in eval mode.

    It is no collective. Without `recipe` it builds the one that the run's config.yaml names, so load only folders that
    you trust.
    """
    with world.alone():
        weights = weights_files.read(world.group(), Path(path).expanduser(), averaged=True)
    config = config_beside(weights.source)
    settings = settings_beside(weights.source)
    seed = settings.get("seed", 0)
    if recipe is None:
        if "recipe" not in config:
            raise InputError(
                f"no config.yaml beside {weights.source} builds a recipe, as after fit. Pass it: load(path, Mine())."
            )
        from trainkit.cli.config import factory  # `import trainkit` needn't wait for Hydra

        with world.alone(), rng.borrowed():
            rng.seed_alike(CPU, seed, "recipe")
            recipe = factory(config["recipe"])()
        recipe.run_mode = "export"
    recipe.run_precision = settings.get("precision", recipe.run_precision)
    if weights.recipe:
        recipe.load_state_dict(weights.recipe)
    return trained_model(recipe, weights, seed)
