"""Signals to the `trainkit` command, and jobs under a real SLURM."""

import os
import shlex
import shutil
import signal
import time

import pytest

from tests.cli.test_run import TOY, assert_equals_one_process
from tests.cli.test_sweeps import rows_of
from tests.ranks import BIN, ROOT, Job, metrics
from tests.test_docs import blocks
from tests.toy import Toy

pytestmark = pytest.mark.slow
has_slurm = os.geteuid() == 0 and all(map(shutil.which, ["slurmctld", "slurmd", "sbatch", "munged", "ip"]))
needs_slurm = pytest.mark.skipif(not has_slurm, reason="needs root, slurmctld, slurmd, slurm-client and munge")
LONG = ["recipe.samples=120", "recipe.pause=0.1"]


class LongStep(Toy):
    def loss(self, model, batch):
        if self.global_step == 1 and model.training:
            print("IN THE STEP", flush=True)
            time.sleep(int(os.environ["STEP_SECONDS"]))
        return super().loss(model, batch)


def in_a_long_step(folder, seconds):
    arguments = [*TOY, f"recipe._target_={__name__}.LongStep", "out=run"]
    job = Job(folder, "trainkit", "--nproc-per-node=2", *arguments, env={"STEP_SECONDS": str(seconds)})
    job.until(lambda: "IN THE STEP" in job.output)
    return job


@pytest.mark.parametrize(
    ("number", "seconds"), [(signal.SIGUSR1, 1), pytest.param(signal.SIGTERM, 35, marks=pytest.mark.exhaustive)]
)
def test_the_command_waits_for_the_save_and_then_exits_with_0(tmp_path, number, seconds):
    job = in_a_long_step(tmp_path, seconds)
    job.process.send_signal(number)
    assert job.finish().code == 0 and "Saved and stopped after step 2" in job.output, job.output


def test_a_run_that_is_killed_before_its_save_has_said_so(tmp_path):
    job = in_a_long_step(tmp_path, 1000)
    job.process.send_signal(signal.SIGUSR1)
    time.sleep(3)
    job.process.send_signal(signal.SIGTERM)
    job.until(lambda: "a second signal has come, so the ranks have 30 s left" in job.output, 10)
    job.kill()
    assert "If the job is killed before it says that it has saved" in (tmp_path / "run/train.log").read_text()


@pytest.mark.parametrize("flags", [[], ["-m"]], ids=["a run", "a sweep"])
def test_requeue_needs_a_folder_that_it_can_find_again(tmp_path, flags):
    job = Job(tmp_path, "trainkit", *TOY, *flags, "train.requeue=true").finish()
    assert job.code == 1 and "train.requeue needs out" in job.output, job.output


def under_slurm(folder, script, deadline=180):
    prologue = """
    set -eu
    when() { until eval "$1"; do sleep 0.2; done; }
    has_ended() { [ -z "$(squeue --noheader)" ]; }
    """
    path = {"PATH": f"{BIN}:{os.environ['PATH']}"}
    job = Job(folder, ROOT / "tests/cli/slurm.sh", "bash", "-c", prologue + script, env=path).finish(deadline)
    output = job.output + "".join(path.read_text() for path in sorted(folder.glob("slurm-*.out")))
    assert job.code == 0, output
    return output


def the_manuals_script(folder, *more):
    """On this cluster's one node, with the toy recipe."""
    (script,) = (text for text in blocks(ROOT / "docs/clusters.md", "text") if text.startswith("#!/bin/bash"))
    changes = {
        "--nodes=2": "--nodes=1",
        "--gpus-per-node=8 --cpus-per-task=64": "--cpus-per-task=2",
        "+recipe=fpn recipe.data=/shared/coco": shlex.join(["--nproc-per-node=2", *map(str, TOY), *LONG, *more]),
        "/shared/runs/$SLURM_JOB_NAME": "run",
    }
    for old, new in changes.items():
        assert old in script
        script = script.replace(old, new)
    (folder / "job.sh").write_text(script)


@pytest.mark.exhaustive
@needs_slurm
@pytest.mark.parametrize(
    ("requeue", "end", "state", "restarts"),
    [
        ("true", "scancel --signal=USR1", "COMPLETED", 1),
        ("false", "scancel --signal=USR1", "COMPLETED", 0),
        ("true", "scancel", "CANCELLED", 0),
    ],
)
def test_the_manuals_script_is_signalled(tmp_path, requeue, end, state, restarts):
    the_manuals_script(tmp_path, f"train.requeue={requeue}")
    script = f"""
    id=$(sbatch --parsable job.sh)
    when '[ -s run/metrics.jsonl ]'
    {end} $id
    when has_ended
    scontrol show job $id
    """
    output = under_slurm(tmp_path, script)
    assert f"JobState={state}" in output and f"Restarts={restarts}" in output and "Saved and stopped" in output, output
    if restarts:
        assert "Resuming after step" in output
        assert_equals_one_process(tmp_path / "run", tmp_path, LONG[0])


@pytest.mark.exhaustive
@needs_slurm
@pytest.mark.parametrize(
    "exported", ["", "WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29400"], ids=["bare", "exported"]
)
def test_the_tasks_of_srun_are_one_job(tmp_path, exported):
    output = under_slurm(tmp_path, f"{exported} srun -n 2 python -m trainkit.run {shlex.join(map(str, TOY))} out=run")
    assert output.count("trainkit train: 2 ranks") == 1, output
    assert_equals_one_process(tmp_path / "run", tmp_path)


SUBMITIT = f"trainkit {shlex.join(map(str, TOY))} -m hydra/launcher=submitit_slurm out=sweep"


@pytest.mark.exhaustive
@needs_slurm
@pytest.mark.parametrize("ranks", ["--nproc-per-node=2", "hydra.launcher.tasks_per_node=2"])
def test_submitit_sends_each_trial_to_the_cluster_with_its_ranks(tmp_path, ranks):
    under_slurm(tmp_path, f"{SUBMITIT} {ranks} optimizer=sgd optimizer.lr=0.01,1e300 || echo EXIT $? > exit")
    assert [row["status"] for row in rows_of((tmp_path / "sweep/scores.txt").read_text())] == ["finished", "failed"]
    assert (tmp_path / "exit").read_text() == "EXIT 1\n" and len(metrics(tmp_path / "sweep/0")) == 9
    assert "2 ranks on cpu" in (tmp_path / "sweep/0/train.log").read_text()


@pytest.mark.exhaustive
@needs_slurm
def test_submitits_signal_saves_the_trial_before_it_is_requeued(tmp_path):
    script = f"""
    {SUBMITIT} --nproc-per-node=2 {" ".join(LONG)} hydra.launcher.max_num_timeout=1 hydra.launcher.timeout_min=5 &
    when '[ -s sweep/0/metrics.jsonl ]'
    scancel --signal=USR2 --user=root
    wait $!
    """
    under_slurm(tmp_path, script)
    assert "Resuming after step" in (tmp_path / "sweep/0/train.log").read_text()
    assert_equals_one_process(tmp_path / "sweep/0", tmp_path, LONG[0])
