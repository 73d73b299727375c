"""The lines with which a training job begins and ends: what it is about to do, and where its results are."""

import logging

from torch import nn

from trainkit.errors import override, printable
from trainkit.metrics.best import Scores
from trainkit.metrics.reporter import describe
from trainkit.train.job import Job
from trainkit.train.progress import Progress

log = logging.getLogger("trainkit")


def start(job: Job, progress: Progress, model: nn.Module, is_resuming: bool) -> None:
    if is_resuming and progress.is_finished:
        limit = "train.patience" if progress.is_out_of_patience else "train.epochs or train.steps"
        log.info(f"This run is finished; raise {limit} to extend it.")
    elif is_resuming:
        log.info(f"Resuming after step {progress.step}, in epoch {progress.batches.epoch + 1}.")
    size = sum(parameter.numel() for parameter in model.parameters())
    log.info(
        f"{type(job.recipe).__name__}: {size:,} parameters, {progress.total or 'an unknown number of'} steps, "
        f"{job.settings.precision}, {job.settings.strategy}"
    )


def end(job: Job, progress: Progress, scores: Scores, steps_made: int, seconds: float) -> None:
    if progress.is_stopping:
        log.info(f"Saved and stopped after step {progress.step}. {job.how_to_resume}")
        return
    if progress.is_out_of_patience:
        log.info(f"The run ends after step {progress.step}: {scores.stale} evaluations brought no better score.")
    log.info(f"Done: {steps_made} steps in {seconds:.0f} s. {describe(scores.last)}")

    line, prefix = f"The weights are {job.out / 'model.pt'}.", ""
    if progress.checkpoints.sharded:  # it has no such files, but `weights` and `load` take their names
        line, prefix = f"The weights are in {job.out}.", override("weights", job.out) + "/"
    if job.settings.ema is not None:
        line += f" Their average{', which was evaluated,' if scores.last else ''} is {prefix}ema.pt."
    best = scores.best
    if best and scores.followed and scores.followed.sign:
        line += f" The best {printable(best.name)}, {best.score:.4g} at step {best.step}, is {prefix}best.pt."
    log.info(line)
