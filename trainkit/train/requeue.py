"""`train.requeue`: puts a SLURM job back in the queue after a signal's save, where its script then resumes the run."""

import os
import subprocess

from trainkit.comm.notices import warn_once
from trainkit.errors import InputError
from trainkit.monitor.shutdown import say

NEEDS_OUT = "train.requeue needs out, so that the job finds its run again. Set it, as in out=runs/$SLURM_JOB_ID."


def check(has_a_folder_of_its_own: bool) -> None:
    if not has_a_folder_of_its_own:
        raise InputError(NEEDS_OUT)
    if "SLURM_JOB_ID" not in os.environ:
        warn_once("train.requeue does nothing, since this is no job of SLURM's.")


def requeue() -> None:
    """Requeue the job, from rank 0 and as its last act. One that was cancelled has had SIGTERM too, and stays so."""
    job = os.environ.get("SLURM_JOB_ID")
    if job is None:
        return
    try:
        fields = _scontrol("show", "job", job).split()
        if {"JobState=RUNNING", "Reason=TimeLimit"}.isdisjoint(fields):
            say(f"SLURM is ending job {job} itself, so it isn't put back in the queue.")
            return
        say(f"Job {job} goes back in the queue.")
        _scontrol("requeue", job)
    except (OSError, subprocess.SubprocessError) as error:
        reason = getattr(error, "stderr", "") or error
        raise InputError(f"the run is saved, but job {job} couldn't be requeued: {reason}") from None


def _scontrol(*arguments: str) -> str:
    return subprocess.run(["scontrol", *arguments], check=True, capture_output=True, text=True, timeout=60).stdout
