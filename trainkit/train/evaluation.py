"""Evaluation, which counts each sample once."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from trainkit import device as devices
from trainkit import tree
from trainkit.comm.calls import ALONE, Call
from trainkit.comm.exchange import exchange_values, on_main
from trainkit.comm.gather import gather
from trainkit.comm.notices import warn_once
from trainkit.comm.outline import PAD_OR_LIST
from trainkit.data import seeds
from trainkit.data.batches import Batches
from trainkit.data.fetch import Minibatch
from trainkit.errors import InputError
from trainkit.train.datasets import DataSets
from trainkit.train.logged import Logged
from trainkit.train.losses import Losses, terms_of
from trainkit.train.phases import in_phase, joined_losses, parameters_by_phase
from trainkit.train.recipe import defines
from trainkit.train.replica import Replica
from trainkit.tree import Tree

_NEXT_BATCH = Call("the next batch of the evaluation")
_AS_A_LIST = "Return such rows as a list, with list(tokens) in place of tokens."
_END = Call("the end of the evaluation")
_AFTER_EVAL = Call("the end of Recipe.after_eval")


def evaluate(
    replica: Replica, sets: DataSets, is_interrupted: Callable[[], bool] = lambda: False
) -> dict[str, float] | None:
    """The scores, such as `val/accuracy`, on every rank; None if some rank `is_interrupted`."""
    scores: dict[str, float] = {}
    with replica.evaluating():
        for name, batches in sets.by_name.items():
            with sets.in_hand(replica.recipe, name):
                own = _evaluate_one(replica, batches, is_interrupted)
            if own is None:
                return None
            stem = sets.split if name is None else f"{sets.split}/{name}"
            scores |= {f"{stem}/{key.removeprefix('val/')}": value for key, value in own.items()}
    return scores


def call_after_eval(replica: Replica, split: str, scores: dict[str, float]) -> dict[str, float]:
    """It returns what the method has logged."""
    if not defines(replica.recipe, "after_eval"):
        return {}
    seeds.seed_alike(replica.device, replica.settings.seed, "after evaluation", replica.recipe.global_step)
    logged = Logged()
    with replica.evaluating(), logged.collecting(samples=1):
        replica.recipe.after_eval(replica.model, dict(scores))
    return {f"{split}/{key}": value for key, value in logged.pool(replica.group, _AFTER_EVAL).items()}


def _evaluate_one(replica: Replica, batches: Batches, is_interrupted: Callable[[], bool]) -> dict[str, float] | None:
    recipe, group = replica.recipe, replica.group
    is_scored = defines(recipe, "score")
    losses = {} if is_scored else {name: Losses(group) for name in parameters_by_phase(replica)}
    predicted = []
    logged = Logged()
    seeds.seed_alike(replica.device, replica.settings.seed, "evaluation")  # the same draws every time
    for (minibatch,) in batches.read():
        if any(exchange_values(group, _NEXT_BATCH, is_interrupted())):
            return None
        if is_scored:
            with logged.collecting(len(minibatch.index)):
                predicted.append(predictions(replica, minibatch))
        for name, own in losses.items():
            with in_phase(recipe, name), logged.collecting(len(minibatch.index)):
                _add_loss(replica, minibatch, own)
    if is_scored:
        with logged.collecting(samples=1):
            scores = on_main(group, "Recipe.score", lambda: _numbers(recipe.score(_concatenate(predicted))), ALONE)
    else:
        scores = joined_losses({name: _mean_losses(own) for name, own in losses.items()})
    return scores | {key: value for key, value in logged.pool(group, _END).items() if key not in scores}


def _add_loss(replica: Replica, minibatch: Minibatch, losses: Losses) -> None:
    result = replica.infer(replica.recipe.loss, minibatch)
    try:
        terms = terms_of(result)
    except InputError as error:
        raise InputError(
            f"{error}\nThat was in evaluation, where the model is in eval mode, and a detector of torchvision's gives "
            'boxes in place of losses. Define predict and score, or return None from dataset("val").'
        ) from None
    if minibatch.is_filler:
        terms = {}
    numbers = dict(zip(terms, devices.read([term.value for term in terms.values()])))
    losses.add(losses.count(terms, len(minibatch.index), numbers))


def _mean_losses(losses: Losses) -> dict[str, float]:
    """A mean of nothing would be 0, and so the best of all losses."""
    for key in losses.without_count():
        del losses.totals[key]
        warn_once(f"The count of the Mean {key!r} is 0 in all of the validation data, so it gives no score.")
    if losses.totals:
        return losses.means()
    if not losses.counts:
        warn_once("Recipe.loss gave nothing for any of the validation data, so there is no score.")
    return {}


def predictions(replica: Replica, minibatch: Minibatch) -> Tree:
    """One global batch's predictions on rank 0's CPU, in data set order."""
    own = replica.infer(replica.recipe.predict, minibatch)
    return rows_on_main(own, minibatch, "Recipe.predict must give one row or list entry per sample")


def rows_on_main(own: Tree, minibatch: Minibatch, rule: str) -> Tree:
    """`rule` is what the user's code has broken if the rows can't be joined."""
    try:
        joined = gather(None if minibatch.is_filler else own, index=minibatch.index, dst=0)
    except InputError as error:
        details = str(error).replace(PAD_OR_LIST, _AS_A_LIST)
        raise InputError(
            f"{rule}, of one shape; samples whose shapes differ go in a list. Below, "
            f"`tree` is that result and `index` lists the samples.\n{details}"
        ) from None
    return tree.map_tensors(torch.Tensor.cpu, joined)


def _concatenate(batches: list[Tree]) -> Tree:
    batches = [batch for batch in batches if batch is not None]
    if not batches:
        return None
    first = batches[0]
    if isinstance(first, list):
        return [item for batch in batches for item in batch]
    fields = tree.fields(first)
    if fields is not None:
        rows = [tree.fields(batch) or {} for batch in batches]
        if any(row.keys() != fields.keys() for row in rows):
            raise InputError("Recipe.predict must give the same fields for every batch.")
        joined = {key: _concatenate([row[key] for row in rows]) for key in fields}
        return tree.rebuild(type(first), joined, first)
    if len({batch.shape[1:] for batch in batches}) > 1:
        raise InputError("Recipe.predict gave rows whose shape differs from batch to batch. " + _AS_A_LIST)
    return np.concatenate(batches) if isinstance(first, np.ndarray) else torch.cat(batches)


def _numbers(scores: Mapping[str, float]) -> dict[str, float]:
    try:
        return {str(name): float(value) for name, value in scores.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise InputError(f"Recipe.score must return a dict of numbers, not {str(scores)[:200]}.") from None
