"""Brings a checkpoint of any release up to date, so that nothing else needs to know of old ones."""

from pathlib import Path
from typing import Any

from trainkit.checkpoint.listing import paths_in
from trainkit.checkpoint.run_config import config_beside, settings_beside
from trainkit.data.oddities import ODDITIES

# What held for every run from before these could be chosen.
_FIRST_FACTS = {
    "train.drop_last": False,
    "train.ema": None,
    "the list of phases": [None],
    "the number of optimisers": 1,
    "the sampling weights' hash": None,
}
_UNKNOWN_RANKS = {"began_on": None, "virtual": None, "has_drawn": False, "has_moved": False}


def migrate(state: dict[str, Any], out: Path) -> dict[str, Any]:
    """Give the keys that a checkpoint of the run in `out` lacks, with the values that its release went by."""
    added: dict[str, Any] = {"identity": _FIRST_FACTS | state["identity"]}
    added["ranks"] = _UNKNOWN_RANKS | state.get("ranks", {})
    added["stale"] = state.get("stale", 0)
    if of_the_recipe := migrate_recipe(state.get("recipe"), out):
        added["recipe"] = state["recipe"] | of_the_recipe
    if "verified" not in state:  # it isn't stopped for a cut that it has been making all along
        ranks = added["ranks"]["virtual"] or added["ranks"]["began_on"]
        cuts = {"ranks": ranks, "microbatches": state["identity"].get("train.accumulate", 1)}
        made = [name for name, parts in cuts.items() if parts != 1]
        added["verified"] = made and [*made, *ODDITIES]
    if "origin" not in state:
        if (state["identity"].get("recipe"), state["identity"].get("recipe.max_tokens")) == ("LanguageModel", 1024):
            del added["identity"]["recipe.max_tokens"]  # that was its default, which null stands for
        added["origin"] = {"weights": config_beside(out).get("weights"), "hash": None, "data": {}}
        added["places"] = {}
    if "keep" not in state:
        told = settings_beside(out).get("keep_checkpoints", 2)
        added["keep"] = {"newest": told and max(told, len(paths_in(out))), "until": -1}
    return added


def migrate_recipe(state: object, weights: Path) -> dict[str, Any]:
    """Give the keys that a recipe's state lacks. A `Labelled` without a list of its samples needs its data's path."""
    if not isinstance(state, dict) or state.keys() != {"classes", "facts", "source"}:
        return {}
    arguments = config_beside(weights).get("recipe", {})
    return {"data": arguments["data"]} if "data" in arguments else {}
