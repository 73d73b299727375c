"""Evaluation, which counts each sample once."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from trainkit import tree
from trainkit.comm.calls import Call
from trainkit.comm.exchange import on_main, share
from trainkit.comm.gather import gather
from trainkit.data.fetch import Part
from trainkit.data.loader import Loader
from trainkit.errors import InputError
from trainkit.train.engine import Engine, seed_all
from trainkit.train.job import Job
from trainkit.train.losses import Ledger, terms_of
from trainkit.train.recipe import defines
from trainkit.train.report import describe

log = logging.getLogger("trainkit")
_NEXT_BATCH = Call("the next batch of the evaluation")


def run_eval(job: Job) -> dict[str, float]:
    """`mode=eval`."""
    with job.running():
        load = job.read_weights(required=True)
        loader = job.loader("val", required=True)
        assert loader is not None
        engine = Engine(job.recipe, job.settings, load, wrap=job.settings.strategy == "fsdp")
        job.open_reports()
        scores = evaluate(engine, loader) or {}
        job.reporter.record(0, scores)
        log.info(f"Done: {describe(scores) or 'no scores'}\nFiles are in {job.folder}")
    return scores


def evaluate(engine: Engine, loader: Loader, interrupted: Callable[[], bool] = bool) -> dict[str, float] | None:
    """The scores, as `val/...`, on every rank; None if some rank was `interrupted`."""
    recipe, ledger, batches = engine.recipe, Ledger(), []
    scored = defines(recipe, "score")
    loader.load_state_dict({"epoch": 0, "step": 0})  # the same draws every time
    seed_all(engine.settings.seed, "evaluation")
    with engine.evaluating():
        for (part,) in loader._steps():
            if any(share(_NEXT_BATCH, interrupted())):
                return None
            if scored:
                batches.append(predictions(engine, part))
            else:
                terms = terms_of(engine.infer(recipe.loss, part))
                ledger.add(terms if part.index else {}, len(part.index))
        if scored:
            scores = on_main("Recipe.score", lambda: _numbers(recipe.score(_concatenate(batches))))
        else:
            scores = ledger.means()
    return {name if name.startswith("val/") else f"val/{name}": value for name, value in scores.items()}


def predictions(engine: Engine, part: Part) -> Any:
    """One global batch's predictions on rank 0's CPU, in data set order."""
    mine = engine.infer(engine.recipe.predict, part)
    return rows_on_main(mine, part, "Recipe.predict must give one row or list entry per sample")


def rows_on_main(mine: Any, part: Part, rule: str) -> Any:
    try:
        joined = gather(mine if part.index else None, index=part.index, dst=0)
    except InputError as error:
        raise InputError(
            f"{rule}, of one shape; samples whose shapes differ go in a list. Below, "
            f"`tree` is that result and `index` lists the samples.\n{error}"
        ) from None
    return tree.map_tensors(torch.Tensor.cpu, joined)


def _concatenate(batches: list[Any]) -> Any:
    batches = [batch for batch in batches if batch is not None]
    if not batches:
        return None
    if (fields := tree.fields(batches[0])) is not None:
        rows = [tree.fields(batch) or {} for batch in batches]
        if any(row.keys() != fields.keys() for row in rows):
            raise InputError("Recipe.predict must give the same fields for every batch.")
        return tree.rebuild(
            type(batches[0]), {key: _concatenate([row[key] for row in rows]) for key in fields}, batches[0]
        )
    if isinstance(batches[0], list):
        return [item for batch in batches for item in batch]
    if len({batch.shape[1:] for batch in batches}) > 1:
        raise InputError(
            "Recipe.predict gave rows whose shape differs from batch to batch. Put such samples in a list."
        )
    return np.concatenate(batches) if isinstance(batches[0], np.ndarray) else torch.cat(batches)


def _numbers(scores: Any) -> dict[str, float]:
    try:
        return {str(name): float(value) for name, value in scores.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise InputError(f"Recipe.score must return a dict of numbers, not {str(scores)[:200]}.") from None
