"""Evaluates a model on all ranks, so that every sample counts exactly once.

With `Recipe.score`, the ranks' predictions are gathered on rank 0 in the data set's order, and scored there. Without
it, the loss is pooled over the ranks as in training.
"""

import contextlib
import itertools
from collections.abc import Callable, Mapping

import numpy as np
import torch

from trainkit import tree
from trainkit.collectives.gather import gather_over
from trainkit.collectives.tree_spec import PAD_OR_LIST
from trainkit.comm.calls import ALONE, Call
from trainkit.comm.context import EvalWeights, context
from trainkit.comm.handshake import all_gather_values, on_main
from trainkit.comm.notices import warn_once
from trainkit.data import rng
from trainkit.data.batches import Batches
from trainkit.data.fetch import Microbatch
from trainkit.errors import InputError
from trainkit.metrics.accumulator import ONCE, Accumulator, means
from trainkit.train.datasets import DataSets
from trainkit.train.recipe import defines, in_phase, parameters_by_phase
from trainkit.train.replica import Method, Replica
from trainkit.train.step.loss import (
    END_OF_LOSS,
    LossCounts,
    Term,
    enter_values,
    joined_losses,
    local_counts,
    terms_of,
)
from trainkit.tree import Tree

ROW_PER_SAMPLE = "Recipe.predict must give one row or list entry per sample"
_NEXT_BATCH = Call("the next batch of the evaluation")
_AS_A_LIST = "Return such rows as a list, with list(tokens) in place of tokens."
_END = Call("the end of the evaluation")
_AFTER_EVAL = Call("the end of Recipe.after_eval")


def evaluate(
    replica: Replica, sets: DataSets, is_interrupted: Callable[[], bool] = lambda: False
) -> dict[str, float] | None:
    """Give every rank the scores, such as `val/accuracy`, or None if some rank `is_interrupted`."""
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


def call_after_eval(
    replica: Replica, split: str, scores: dict[str, float], eval_weights: EvalWeights = contextlib.nullcontext
) -> dict[str, float]:
    """Call the hook, and return what it has logged. Outside training, the model has no other eval weights."""
    if not defines(replica.recipe, "after_eval"):
        return {}
    rng.seed_alike(replica.device, replica.settings.seed, "after evaluation", replica.recipe.global_step)
    logged = Accumulator()
    with (
        replica.evaluating(),
        replica.parallel.callable_directly(),
        logged.collecting_logs(replica.once),
        context.offering_eval_weights(eval_weights),
    ):
        replica.recipe.after_eval(replica.model, dict(scores))
    return {f"{split}/{key}": value for key, value in means(logged.pool(replica.group, _AFTER_EVAL)).items()}


def _evaluate_one(replica: Replica, batches: Batches, is_interrupted: Callable[[], bool]) -> dict[str, float] | None:
    recipe, group = replica.recipe, replica.group
    is_scored = defines(recipe, "score")
    phases = [] if is_scored else parameters_by_phase(recipe, replica.model)
    losses = {name: (LossCounts(group), Accumulator()) for name in phases}
    predicted = []
    logged = Accumulator()
    replica.seed_alike("evaluation")  # the same draws every time
    for local_batches in batches.read():
        if any(all_gather_values(group, _NEXT_BATCH, is_interrupted())):
            return None
        if is_scored:
            predicted.append(predictions(replica, local_batches, logged))
        for name, (counts, values) in losses.items():
            with in_phase(recipe, name):
                _add_loss(replica, local_batches, counts, values, logged)
    if is_scored:
        with logged.collecting_logs(ONCE):
            scores = on_main(group, "Recipe.score", lambda: _numbers(recipe.score(_concatenate(predicted))), ALONE)
    else:
        scores = joined_losses({name: _mean_losses(*own) for name, own in losses.items()})
    return scores | {key: value for key, value in means(logged.pool(group, _END)).items() if key not in scores}


def _infer(replica: Replica, method: Method, local_batches: list[Microbatch], logged: Accumulator) -> dict[int, Tree]:
    """Give the method's result for each of this rank's turns."""

    def work(turn: int) -> tuple[Tree, Accumulator]:
        own = Accumulator()
        with own.collecting_logs(local_batches[turn].index, turn):
            return replica.infer(method, local_batches[turn]), own

    results = {}
    for turn, (result, own) in replica.in_turn(work).items():
        results[turn] = result
        logged.entries += own.entries
    return results


def _add_loss(
    replica: Replica, local_batches: list[Microbatch], counts: LossCounts, values: Accumulator, logged: Accumulator
) -> None:
    own_counts = []
    for turn, result in _infer(replica, replica.recipe.loss, local_batches, logged).items():
        local = local_batches[turn]
        terms = _terms_of(result)
        if local.is_filler:
            terms = {}
        rows = local.index[local.dropped :]  # by whose number a plain loss is weighted
        enter_values(values, terms, rows, turn)
        own_counts.append(local_counts(terms, len(rows)))
    counts.enter(itertools.chain.from_iterable(all_gather_values(replica.group, END_OF_LOSS, own_counts)))


def _terms_of(result: Tree) -> dict[str, Term]:
    try:
        return terms_of(result)
    except InputError as error:
        raise InputError(
            f"{error}\nThat was in evaluation, where the model is in eval mode, and a detector of torchvision's gives "
            'boxes in place of losses. Define predict and score, or return None from dataset("val").'
        ) from None


def _mean_losses(counts: LossCounts, values: Accumulator) -> dict[str, float]:
    """Pool the losses, and leave out a mean of nothing, which would be 0 and so the best of all."""
    sums = values.pool(counts.group, _END)
    uncounted = counts.without_count()
    for key in uncounted:
        warn_once(f"The count of the Mean {key!r} is 0 in all of the validation data, so it gives no score.")
    if not sums:
        warn_once("Recipe.loss gave nothing for any of the validation data, so there is no score.")
    counted = {entry: total for entry, total in sums.items() if entry[0] not in uncounted}
    return counts.means(counted) if counted else {}


def predictions(replica: Replica, local_batches: list[Microbatch], logged: Accumulator) -> Tree:
    """Gather one global batch's predictions on rank 0's CPU, in data set order."""
    own = _infer(replica, replica.recipe.predict, local_batches, logged)
    return rows_on_main(replica, own, local_batches, ROW_PER_SAMPLE)


def rows_on_main(replica: Replica, own: dict[int, Tree], local_batches: list[Microbatch], rule: str) -> Tree:
    """Join each turn's rows on rank 0. `rule` is what the user's code has broken if they can't be joined."""

    def join(turn: int) -> Tree:
        local = local_batches[turn]
        group = context.virtual or replica.group
        return gather_over(group, None if local.is_filler else own[turn], index=local.index, dst=0)

    try:
        joined = replica.in_turn(join, runs_the_model=False).get(0)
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
