"""Evaluation, which counts each sample once."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from trainkit import device as devices
from trainkit import tree
from trainkit.comm.calls import Call
from trainkit.comm.exchange import exchange_values, on_main
from trainkit.comm.gather import gather
from trainkit.comm.notices import warn_once
from trainkit.data import seeds
from trainkit.data.batches import Batches
from trainkit.data.fetch import Minibatch
from trainkit.errors import InputError
from trainkit.train.losses import Losses, terms_of
from trainkit.train.recipe import defines
from trainkit.train.replica import Replica
from trainkit.tree import Tree

_NEXT_BATCH = Call("the next batch of the evaluation")


def evaluate(
    replica: Replica, batches: Batches, is_interrupted: Callable[[], bool] = lambda: False
) -> dict[str, float] | None:
    """The scores, as `val/...`, on every rank; None if some rank `is_interrupted`."""
    recipe, group = replica.recipe, replica.group
    is_scored = defines(recipe, "score")
    losses = Losses(group)
    predicted = []
    seeds.seed_alike(replica.device, replica.settings.seed, "evaluation")  # the same draws every time
    with replica.evaluating():
        for (minibatch,) in batches.read():
            if any(exchange_values(group, _NEXT_BATCH, is_interrupted())):
                return None
            if is_scored:
                predicted.append(predictions(replica, minibatch))
                continue
            terms = terms_of(replica.infer(recipe.loss, minibatch))
            if minibatch.is_filler:
                terms = {}
            numbers = dict(zip(terms, devices.read([term.value for term in terms.values()])))
            losses.add(losses.count(terms, len(minibatch.index), numbers))
        if is_scored:
            scores = on_main(group, "Recipe.score", lambda: _numbers(recipe.score(_concatenate(predicted))))
        else:
            scores = _mean_losses(losses)
    return {"val/" + name.removeprefix("val/"): value for name, value in scores.items()}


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
        raise InputError(
            f"{rule}, of one shape; samples whose shapes differ go in a list. Below, "
            f"`tree` is that result and `index` lists the samples.\n{error}"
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
        raise InputError(
            "Recipe.predict gave rows whose shape differs from batch to batch. Put such samples in a list."
        )
    return np.concatenate(batches) if isinstance(first, np.ndarray) else torch.cat(batches)


def _numbers(scores: Mapping[str, float]) -> dict[str, float]:
    try:
        return {str(name): float(value) for name, value in scores.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise InputError(f"Recipe.score must return a dict of numbers, not {str(scores)[:200]}.") from None
