"""Puts weights into a model, whole or sharded, or says how they don't fit it."""

import copy
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trainkit.checkpoint.run_config import settings_beside
from trainkit.checkpoint.weights import Weights
from trainkit.comm.notices import warn_once
from trainkit.errors import InputError, abbreviate
from trainkit.parallel.chunks import Chunked, as_chunked, joined

log = logging.getLogger("trainkit")
_OF_TRANSFORMERS = ("model.safetensors", "model.safetensors.index.json")  # what from_pretrained reads first
_OF_A_RUN = "Give the recipe the settings in that run's config.yaml."
_OF_ANOTHER_MODEL = "`weights` fills the whole model. Load those of a part, such as a backbone, in Recipe.model."
_NEW_LAYERS = "A layer that the weights lack must be built outside the meta device, and then keeps its own values."


def fill(model: nn.Module, weights: Weights) -> None:
    """Load the weights into a model that isn't sharded yet. Its own hooks may change what doesn't fit."""
    state = joined(_by_the_models_names(model, weights))
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise _misfit(weights, _differences(model.state_dict(), state) or [str(error)]) from None


def fill_shards(model: nn.Module, weights: Weights, has_values: Collection[Tensor]) -> None:
    """Copy this rank's part of each tensor into the model. The weights may lack what `has_values`."""
    own = model.state_dict(keep_vars=True)
    state = _by_the_models_names(model, weights)
    kept = [
        name for name, value in own.items() if name not in state and isinstance(value, Tensor) and value in has_values
    ]
    differences = _differences(own, {name: own[name] for name in kept} | dict(state))
    if differences:
        raise _misfit(weights, differences, "" if state.keys() >= own.keys() else _NEW_LAYERS)
    if kept:
        log.info(f"The weights lack {abbreviate(kept, limit=3)}, so those keep the values from Recipe.model.")

    for name, value in state.items():
        if _is_tensor(name, value) and isinstance(own[name], Tensor) and not own[name].is_sparse:
            as_chunked(value).copy_into(own[name])
        else:
            own[name] = joined(value)
    model.load_state_dict(own)  # for its hooks and extra state


def _is_tensor(name: str, value: object) -> bool:
    return isinstance(value, (Tensor, Chunked)) and not name.endswith("_extra_state")


def _by_the_models_names(model: nn.Module, weights: Weights) -> Mapping[str, Any]:
    """Key the weights as the model does. Safetensors has tied weights once, and transformers has names of its own."""
    state: Any = copy.copy(weights.model)
    names: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    for tied in names.values():
        stored = [state[name] for name in tied if name in state]
        for name in tied if stored else []:
            state.setdefault(name, stored[0])

    is_its_folder = weights.source.name in _OF_TRANSFORMERS and weights.source.with_name("config.json").is_file()
    if is_its_folder and hasattr(type(model), "base_model_prefix") and state.keys() != model.state_dict().keys():
        return _as_transformers_reads(model, weights.source.parent)
    return state


def _as_transformers_reads(model: Any, folder: Path) -> Mapping[str, Tensor]:
    """Read a folder with transformers, which maps the files too. Leave out the missing weights that it makes up."""
    try:
        loaded, report = type(model).from_pretrained(
            folder, config=copy.deepcopy(model.config), dtype="auto", output_loading_info=True
        )
    except (RuntimeError, ValueError, OSError) as error:
        raise InputError(f"{folder} doesn't fit the model: {error}") from None
    if report["unexpected_keys"]:
        warn_once(f"The model has no use for {abbreviate(sorted(report['unexpected_keys']), limit=3)} of {folder}.")
    return {name: value for name, value in loaded.state_dict().items() if name not in report["missing_keys"]}


def _differences(wanted: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    other_shapes = []
    for key, own in wanted.items():
        theirs = given.get(key)
        if isinstance(own, Tensor) and _is_tensor(key, theirs) and own.shape != given[key].shape:
            other_shapes.append(f"{key} {tuple(given[key].shape)} where the model has {tuple(own.shape)}")
    kinds = {
        "It lacks": [key for key in wanted if key not in given],
        "The model lacks": [key for key in given if key not in wanted],
        "It has": other_shapes,
    }
    return [f"{words} {abbreviate(keys, limit=3)}" for words, keys in kinds.items() if keys]


def _misfit(weights: Weights, problems: list[str], advice: str = "") -> InputError:
    remedy = _OF_A_RUN if settings_beside(weights.source) else _OF_ANOTHER_MODEL
    return InputError("\n  ".join([f"{weights.source} doesn't fit the model. {remedy} {advice}".strip(), *problems]))
