"""`mode=verify`: tests whether a recipe gives the same result on several ranks as in one process.

Ranks can agree with each other and still be wrong, as when a loss is divided by a local count. So this runs a few
float64 steps on the job's ranks, with unequal and empty local batches, and again on rank 0 alone. verdict.py compares
the two. With `train.virtual_ranks`, both runs play those ranks, and so keep their random draws.
"""

import dataclasses
import logging
import os
from pathlib import Path
from typing import cast

from trainkit import world
from trainkit.checkpoint.weights import Weights
from trainkit.comm.calls import Call
from trainkit.comm.group import Group
from trainkit.comm.handshake import all_gather_values, shared_errors
from trainkit.modes.short_run import STEPS, ShortRun
from trainkit.modes.verdict import FAILED, INCONCLUSIVE, PASSED, Verdict, verdict
from trainkit.optim.lr_scheduler import SchedulerFactory
from trainkit.optim.optimizer import OptimizerFactory
from trainkit.parallel.fsdp import whole
from trainkit.train import schedules
from trainkit.train.config import Settings
from trainkit.train.job import Job
from trainkit.train.recipe import Recipe
from trainkit.train.signatures import checked
from trainkit.train.verify.snapshot import Snapshot

log = logging.getLogger("trainkit")
_ALONE = Call("the one-process run")
ONE_RANK = (
    "INCONCLUSIVE: one rank has nothing to be compared with. Run the same arguments on two:\n"
    "  torchrun --nproc-per-node=2 -m trainkit.run mode=verify ...\n"
    "A script that calls trainkit.verify takes the place of -m trainkit.run."
)


@dataclasses.dataclass(frozen=True)
class Verification:
    """What `verify` has found. It prints as the report, and is true only if the recipe has passed."""

    exit_code: int
    report: str

    @property
    def passed(self) -> bool | None:
        """Whether the recipe has passed, or None where the result is inconclusive."""
        return None if self.exit_code == INCONCLUSIVE else self.exit_code == PASSED

    def __bool__(self) -> bool:
        return bool(self.passed)

    def __repr__(self) -> str:
        return self.report


def verify(
    recipe: Recipe,
    *,
    optimizer: OptimizerFactory | None = None,
    scheduler: SchedulerFactory | None = None,
    weights: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    **train_settings: object,
) -> Verification:
    """Test whether `recipe` trains on these ranks as in one process. Every rank must call it, and gets the result.

    The arguments are those of `fit`.
    """
    job = Job(recipe, checked(Settings, train_settings, "train"), "verify", out, weights)
    return run_verify(job, optimizer or schedules.adamw, scheduler or schedules.cosine)


def run_verify(job: Job, optimizer: OptimizerFactory, scheduler: SchedulerFactory) -> Verification:
    job.settings = dataclasses.replace(
        job.settings, precision="fp64", compile=False, exact=False, accumulate=job.settings.first_microbatches
    )
    with job.running():
        if job.group.size == 1:
            return _reported(INCONCLUSIVE, ONE_RANK)
        weights = job.read_weights()
        run = ShortRun(job, optimizer, scheduler)
        job.open_reports(optimizer=optimizer, scheduler=scheduler)
        if run.data_problem:
            return _reported(FAILED, f"FAILED: {run.data_problem}")
        log.info(
            f"Comparing {STEPS} steps in float64, with batches of {run.batch_size} in unequal local batches"
            + (", some of them empty." if run.has_fillers else ".")
        )
        found = _compare(job, run, weights)
        result = _reported(found.code, *found.lines, found.cause)
        if job.settings.virtual_ranks and found.code == PASSED:
            _compare_without_virtual_ranks(job, run, weights)
        return result


def _reported(exit_code: int, *lines: str) -> Verification:
    for line in filter(None, lines):
        log.info(line)
    return Verification(exit_code, "\n".join(filter(None, lines)))


def _compare(job: Job, run: ShortRun, weights: Weights | None) -> Verdict:
    found = _compare_once(job, run, weights)
    if found.may_be_rounding and not run.widens_all:
        run.widens_all = True
        found = _compare_once(job, run, weights)
    return found


def _compare_once(job: Job, run: ShortRun, weights: Weights | None) -> Verdict:
    """Make the run on all ranks, and then on rank 0 alone."""
    snapshot = Snapshot(job.recipe, None, [run.train, run.val])
    with snapshot.restoring():
        replica = job.build_replica()
        replica.distribute(weights)
        start = Weights(whole(job.group, replica.model.state_dict()), {}, Path("the start"))
        many = run.make(replica)
    job.show_all_warnings()

    found = None
    with shared_errors(job.group, _ALONE), world.alone(with_torch=True), snapshot.restoring():
        if job.group.is_main:
            reference = job.build_replica(Group(device=job.device))
            reference.distribute(start, wrap=False)
            one = run.make(reference, finds_the_draw=many.has_drawn)
            found = verdict(many, one, reference.model, job.group.size, job.settings.virtual_ranks)
    return cast(Verdict, all_gather_values(job.group, _ALONE, found)[0])


def _compare_without_virtual_ranks(job: Job, run: ShortRun, weights: Weights | None) -> None:
    """Compare again without virtual ranks and dropout, since virtual ranks make a wrong loss repeatable too."""
    job.settings = dataclasses.replace(job.settings, virtual_ranks=None)
    run.cut_for(job.group.size)
    found = _compare(job, run, weights)
    if found.code == FAILED:
        log.warning(
            "The result depends on how the batch is cut, so it isn't that of one process without virtual ranks. "
            f"train.virtual_ranks only makes that repeatable.\n{found.cause}"
        )
    elif found.code == PASSED:
        log.info("Without virtual ranks and dropout, the ranks equal one process too.")
    else:
        log.info("The model draws more than dropout, so it isn't checked whether the batch's cut changes the loss.")
