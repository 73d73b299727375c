"""Whole jobs, as a user starts them."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from tests.ranks import ROOT, Job, free_port, metrics, run_on, torchrun
from trainkit.run import main

pytestmark = pytest.mark.slow
TOY = ["--config-dir", str(ROOT / "tests/conf"), "+recipe=toy", "train.precision=fp64", "recipe.noise=0.1"]
RUN = ["-m", "trainkit.run", *TOY]


def assert_equals_one_process(out, folder, *arguments):
    run_on(1, main, [*TOY, *arguments, f"out={folder / 'one'}"])
    torch.testing.assert_close(torch.load(out / "model.pt"), torch.load(folder / "one/model.pt"), rtol=0, atol=1e-9)
    assert [step for step, _ in metrics(out)] == [step for step, _ in metrics(folder / "one")]


def test_a_restart_resumes_the_default_folder(tmp_path):
    job = torchrun(
        tmp_path, 2, "--max-restarts=1", *RUN, "recipe.fault=SIGKILL", "recipe.at=5", "train.checkpoint_every=2"
    ).finish()
    assert job.code == 0 and "Resuming after step 5" in job.output, job.output  # rank 0 saved it when rank 1 died
    (out,) = (tmp_path / "runs").iterdir()
    assert_equals_one_process(out, tmp_path)


def test_preemption_saves_and_two_jobs_cannot_share_a_folder(tmp_path):
    arguments = [*TOY, "train.workers=1", "recipe.samples=4000", "recipe.pause=0.1", "out=é, =x"]
    job = Job(tmp_path, "trainkit", "--nproc-per-node", 2, *arguments)
    job.until(lambda: len(job.descendants()) >= 4)
    second = Job(tmp_path, "python", "-m", "trainkit.run", *arguments, name="second").finish()
    assert second.code == 1 and second.output.strip().startswith("InputError: another job is using"), second.output
    for worker in job.descendants():  # a scheduler signals every process of a job
        worker.send_signal(signal.SIGTERM)
    job.finish()
    step = metrics(tmp_path / "é, =x")[-1][0]
    assert job.code == 0 and f"Saved and stopped after step {step}." in job.output and "Traceback" not in job.output
    assert job.output.count("2 ranks on cpu, backend gloo") == job.output.count("Global batch 4: 2 on ranks 0-1") == 1


def test_two_machines_train_to_the_one_process_result(tmp_path):
    """Each agent has a working folder of its own, so `out` isn't shared."""
    rendezvous = [
        "--nnodes=2",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{free_port()}",
        "--local-addr=127.0.0.1",
    ]
    jobs = []
    for ranks in (1, 2):
        (folder := tmp_path / f"machine{ranks}").mkdir()
        jobs.append(Job(folder, "torchrun", *rendezvous, f"--nproc-per-node={ranks}", *RUN, "out=run"))
    assert [job.finish().code for job in jobs] == [0, 0], jobs[0].output + jobs[1].output
    assert "Without a shared file system" in jobs[0].output + jobs[1].output
    (out,) = tmp_path.glob("machine*/run")
    assert_equals_one_process(out, tmp_path)


@pytest.mark.parametrize(
    ("flag", "text"), [("--help", "usage:"), ("--cfg=job", "batch_size: 4"), ("train.epoch=1", "Did you mean")]
)
def test_help_config_and_errors_print_once(tmp_path, flag, text):
    job = torchrun(tmp_path, 2, *RUN, flag).finish()
    assert job.output.count(text) == 1 and not (tmp_path / "runs").exists(), job.output
    assert (job.code == 0) == flag.startswith("--")


def test_the_wheel_runs_from_an_empty_folder(tmp_path):
    source, site, empty = tmp_path / "source", tmp_path / "site", tmp_path / "empty"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info"))
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True, timeout=300
    )
    assert (site / "trainkit/py.typed").exists()
    assert {path.relative_to(site / "trainkit_configs") for path in site.rglob("*.yaml")} == {
        path.relative_to(ROOT / "configs") for path in (ROOT / "configs").rglob("*.yaml")
    }
    for package, folder in (("trainkit", "trainkit"), ("trainkit_recipes", "recipes")):
        assert len(list((site / package).rglob("*.py"))) == len(list((ROOT / folder).rglob("*.py")))
    empty.mkdir()
    job = Job(
        empty, "python", "-m", "trainkit.run", "+recipe=graph", "train.steps=2", env={"PYTHONPATH": os.fspath(site)}
    ).finish()
    assert job.code == 0 and "val/accuracy" in job.output and "Warning" not in job.output, job.output
