"""Reads the weights that a job starts from, and puts them into a model or says how they don't fit."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from trainkit.checkpoint import io
from trainkit.errors import InputError, abbreviate


class Weights(NamedTuple):
    model: Mapping[str, Tensor]
    recipe: dict[str, Any]  # the state that was saved with them, such as the classes
    source: Path


def read(path: Path, averaged: bool) -> Weights:
    """From a state dict with a recipe.pt beside it, a checkpoint, or a run's folder.

    With `averaged`, the last two give the weights of `train.ema` where the run had that.
    """
    if path.is_dir():
        path /= "ema.pt" if averaged and (path / "ema.pt").is_file() else "model.pt"
    content = io.load(path)
    if isinstance(content, dict) and {"format", "model", "recipe"} <= content.keys():
        return Weights(averaged_model(content) if averaged else plain_model(content), content["recipe"], path)
    if not isinstance(content, Mapping) or not any(isinstance(value, Tensor) for value in content.values()):
        raise InputError(f"{path} holds no state dict. Save one with torch.save(model.state_dict(), ...).")
    beside = path.with_name("recipe.pt")
    return Weights(content, io.load(beside) if beside.is_file() else {}, path)


def plain_model(checkpoint: Mapping[str, Any]) -> Mapping[str, Tensor]:
    """What model.pt holds. With a schedule-free optimiser, that is its eval weights."""
    return _replaced(checkpoint["model"], checkpoint.get("eval_weights", {}))


def averaged_model(checkpoint: Mapping[str, Any]) -> Mapping[str, Tensor]:
    return _replaced(plain_model(checkpoint), checkpoint.get("ema", {}))


def _replaced(model: Any, others: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    state = copy.copy(model)
    for name, tensor in others.items():
        if name in state:
            state[name] = tensor.to(state[name].dtype)
    return state


def fill(model: nn.Module, state: Mapping[str, Tensor], source: object) -> None:
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        problems = "\n  ".join(_differences(model.state_dict(), state)) or str(error)
        remedy = "Give the recipe the settings in that run's config.yaml."
        raise InputError(f"{source} doesn't fit the model. {remedy}\n  {problems}") from None


def _differences(wanted: Mapping[str, object], given: Mapping[str, object]) -> list[str]:
    other_shapes = []
    for key, own in wanted.items():
        theirs = given.get(key)
        if isinstance(own, Tensor) and isinstance(theirs, Tensor) and own.shape != theirs.shape:
            other_shapes.append(f"{key} {tuple(theirs.shape)} where the model has {tuple(own.shape)}")
    kinds = {
        "It lacks": [key for key in wanted if key not in given],
        "The model lacks": [key for key in given if key not in wanted],
        "It has": other_shapes,
    }
    return [f"{words} {abbreviate(keys, limit=3)}" for words, keys in kinds.items() if keys]
