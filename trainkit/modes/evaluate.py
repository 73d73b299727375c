"""`mode=eval` and `trainkit.evaluate`: scores stored weights on a data set, without training."""

import dataclasses
import logging
import os
from pathlib import Path

from trainkit import world
from trainkit.checkpoint.run_config import settings_beside
from trainkit.comm.handshake import on_main
from trainkit.metrics.best import Monitored, monitored
from trainkit.metrics.reporter import describe
from trainkit.train import evaluate as evaluation
from trainkit.train.config import Settings
from trainkit.train.job import Job
from trainkit.train.recipe import Recipe
from trainkit.train.signatures import checked

log = logging.getLogger("trainkit")


def evaluate(
    recipe: Recipe,
    weights: str | os.PathLike[str],
    split: str = "val",
    *,
    out: str | os.PathLike[str] | None = None,
    **train_settings: object,
) -> dict[str, float]:
    """Score `weights`, a file or a run's folder, on `recipe.dataset(split)`. Every rank must call it.

    `train_settings` are the `train.*` keys. The log and the recipe's files go to `out`, by default a new folder.
    """
    settings = checked(Settings, train_settings, "train")
    if "seed" not in train_settings:  # the run's, with which the data set may be generated or split
        world.init(settings.device, settings.timeout)
        stored = on_main(
            world.group(), "reading the weights' config", lambda: settings_beside(Path(weights).expanduser())
        )
        settings = dataclasses.replace(settings, seed=stored.get("seed", settings.seed))
    return run_eval(Job(recipe, settings, "eval", out, weights), split)


def run_eval(job: Job, split: str) -> dict[str, float]:
    with job.running():
        job.recipe.run_split = split
        weights = job.read_weights(required=True)
        sets = job.data.for_evaluation(split, required=True)
        job.data.compare(sets)
        replica = job.build_replica()
        replica.distribute(weights, wrap=job.settings.shards)
        job.open_reports()
        scores = evaluation.evaluate(replica, sets) or {}
        job.monitored = _followed(job.settings.monitor, split, scores, list(sets.by_name))
        values = evaluation.call_after_eval(replica, split, scores) | scores
        job.reporter.record(0, values)
        on_main(job.group, "writing the metrics", job.reporter.flush)
        job.call_on_metrics(0, values)
        log.info(f"Done: {describe(scores) or 'no scores'}\nFiles are in {job.folder}")
    return scores


def _followed(
    setting: str | None, split: str, scores: dict[str, float], set_names: list[str | None]
) -> Monitored | None:
    """Choose the score that a sweep follows. `train.monitor` names it as for "val", and may name none of these."""
    if not scores:
        return None
    name, sign = monitored(setting, next(iter(scores)), set_names)
    name = name.replace("val/", f"{split}/", 1) if setting else name
    return Monitored(name, sign) if name in scores else monitored(None, next(iter(scores)), set_names)
