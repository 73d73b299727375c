"""Fitting weights that were trained on other classes to a new model."""

import logging
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

log = logging.getLogger("trainkit")


def refit(
    model: nn.Module, state: dict[str, Any], rows: Mapping[nn.Module, int], before: list[int | None], count: int
) -> None:
    """Change `state` so that `model` can load it. What doesn't fit keeps the model's own, fresh values.

    `rows` has the layers whose last rows belong to the classes, and how many each class has. `before` is each class's
    number among the `count` classes that `state` was trained on.
    """
    own = model.state_dict()
    by_class = {
        key: rows[layer]
        for name, layer in model.named_modules()
        if layer in rows
        for key, _ in layer.named_parameters(name, recurse=False)
    }
    afresh = []
    for key in own.keys() & state.keys():
        if key in by_class and own[key].shape[1:] == state[key].shape[1:]:
            state[key] = _with_known_rows(own[key], state[key], by_class[key], before, count)
        elif isinstance(own[key], Tensor) and own[key].shape != state[key].shape:
            state[key] = own[key].clone()
            afresh.append(key)
    if afresh:
        log.info(f"These have other shapes for this data, and start afresh: {', '.join(sorted(afresh))}.")


def _with_known_rows(fresh: Tensor, trained: Tensor, each: int, before: list[int | None], count: int) -> Tensor:
    result = fresh.clone()
    leading = len(trained) - each * count  # such as the background's
    result[:leading] = trained[:leading]
    new_rows, old_rows = (tensor[leading:].unflatten(0, (-1, each)) for tensor in (result, trained))
    for number, old_number in enumerate(before):
        if old_number is not None:
            new_rows[number] = old_rows[old_number]
    return result
