"""Whole jobs that fail or are interrupted, and what they keep."""

import contextlib
import errno
import io
import os
import re
import resource
import shlex
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import pytest

import trainkit
from tests.cli.test_run import RUN, TOY, assert_equals_one_process
from tests.ranks import Job, metrics, on_ranks, run_on, torchrun
from tests.toy import Toy
from trainkit import InputError
from trainkit.checkpoint import emergency
from trainkit.run import main

slow = pytest.mark.slow
LONG = ["recipe.samples=200", "train.epochs=1", "out=run"]


def saved_step(folder):
    return int(max((folder / "run/checkpoints").glob("*.pt")).stem.removeprefix("step-"))


def assert_resumes_to_one_process(folder, *settings):
    """From Python, where a recipe's fault may change."""
    run_on(2, resume, folder / "run", "recipe.norm=false" not in settings)
    assert_equals_one_process(folder / "run", folder, *LONG[:2], *settings)


def resume(out, norm):
    trainkit.fit(Toy(samples=200, noise=0.1, norm=norm), out, batch_size=4, precision="fp64")


@slow
@pytest.mark.parametrize(
    ("fault", "gpus", "norm", "message"),
    [
        ("corrupt", 0, "true", r"OSError: a corrupt file\n.*That was in reading sample \d+.*train.skip=N"),
        ("memory", 0, "true", r"OutOfMemoryError: .*\ntrain.accumulate=auto"),
        ("SIGKILL", 0, "true", "Lost rank 1"),
        ("memory", 2, "false", r"OutOfMemoryError: .*\ntrain.accumulate=auto"),
    ],
    ids=["a sample", "in backward", "killed", "in backward, with NCCL waiting"],
)
def test_the_finished_steps_are_saved_when_another_rank_fails(tmp_path, fault, gpus, norm, message):
    settings = [f"recipe.fault={fault}", "recipe.at=27", f"recipe.norm={norm}"]
    job = torchrun(tmp_path, 2, *RUN, *LONG, *settings, gpus=gpus).finish()
    assert job.code != 0 and len(re.findall(message, job.output)) == 1 and saved_step(tmp_path) == 27, job.output
    assert_resumes_to_one_process(tmp_path, settings[-1])


@slow
def test_a_killed_rank_is_named_if_torchruns_signal_comes_while_the_error_is_on_its_way(tmp_path):
    (tmp_path / "job.py").write_text(
        "import signal, trainkit\nfrom tests.toy import Toy\n"
        "try:\n    trainkit.fit(Toy(fault='SIGKILL', at=2), 'run', batch_size=4)\n"
        "finally:\n    signal.raise_signal(signal.SIGTERM)\n"
    )
    job = torchrun(tmp_path, 2, "job.py").finish()
    assert job.code != 0 and job.output.count("Lost rank 1") == 1 and saved_step(tmp_path) == 2, job.output


@slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_an_interrupted_job_saves_and_ends_as_interrupted(tmp_path, number):
    job = Job(tmp_path, "trainkit", "--nproc-per-node=2", *TOY, *LONG, "recipe.pause=0.2", "train.workers=1")
    job.until(lambda: (tmp_path / "run/metrics.jsonl").exists() and metrics(tmp_path / "run"))
    job.process.send_signal(number)
    assert job.finish(15).code == 128 + number and "Traceback" not in job.output, job.output
    assert f"Saved and stopped after step {saved_step(tmp_path)}." in job.output
    assert_resumes_to_one_process(tmp_path)


@slow
def test_a_second_ctrl_c_ends_the_job_at_once(tmp_path):
    job = Job(tmp_path, "trainkit", "--nproc-per-node=2", *TOY, *LONG, "recipe.pause=100")
    job.until(lambda: "50 steps" in job.output)
    job.process.send_signal(signal.SIGINT)
    job.until(lambda: "Press Ctrl-C again" in job.output, 10)
    time.sleep(0.5)
    job.process.send_signal(signal.SIGINT)
    assert job.finish(10).code != 0


class Interrupted(Toy):
    def loss(self, model, batch):
        if (trainkit.init().rank, self.global_step) == (1, 1):
            signal.raise_signal(signal.SIGINT)
        return super().loss(model, batch)


@on_ranks(2)
def test_fit_saves_and_raises_keyboard_interrupt_on_all_ranks(tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts its background jobs without it
    with pytest.raises(KeyboardInterrupt):
        trainkit.fit(Interrupted(), tmp_path / "run", batch_size=4)
    assert saved_step(tmp_path) == 2


class FillsTheDisk(Toy):
    def loss(self, model, batch):
        resource.setrlimit(resource.RLIMIT_FSIZE, self.limits)
        return super().loss(model, batch)


@slow
@pytest.mark.parametrize("room", [1500, 3000], ids=["the log too", "metrics and events"])
@on_ranks(2)
def test_a_disk_that_fills_with_metrics_gives_one_message(tmp_path, room):
    settings = {"batch_size": 4, "epochs": 30, "eval_every": 0, "checkpoint_every": 0}
    recipe = FillsTheDisk()
    recipe.limits = limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    trainkit.fit(recipe, tmp_path / "run", stop_at=2, **settings)
    recipe.limits = (room, limits[1])
    try:
        with (
            contextlib.redirect_stderr(io.StringIO()) as errors,
            contextlib.redirect_stdout(io.StringIO()),
            pytest.raises(InputError, match=r"can't write the metrics in .*: File too large"),
        ):
            trainkit.fit(recipe, tmp_path / "run", **settings)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert errors.getvalue() == "" and saved_step(tmp_path) == 2
    recipe.limits = limits
    trainkit.fit(recipe, tmp_path / "run", **settings)
    assert [step for step, _ in metrics(tmp_path / "run")] == list(range(1, 91))


@slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("worker dies", r"Rank 1 failed(?s:.*)RuntimeError: loader worker 0 \(process \d+\) died while it read {}"),
        ("worker sleeps", r"Timeout: .*for rank 1(?s:.*)rank 1 +sleeping.*loader worker 0 in {}"),
    ],
    ids=["killed", "asleep"],
)
def test_a_worker_and_its_sample_are_named(tmp_path, fault, message):
    settings = [f"recipe.fault={fault}", "recipe.at=27", "train.workers=1", "train.timeout=3"]
    job = torchrun(tmp_path, 2, *RUN, *LONG, *settings).finish()
    sample = list(trainkit.RankSampler(200, 4, rank=1, world_size=2))[27][0]
    assert job.code != 0 and re.search(message.format(rf"dataset\[{sample}\]"), job.output), job.output
    assert "left the program" not in job.output and saved_step(tmp_path) > 20


@slow
def test_truncated_jpegs_are_left_out_by_name(data, tmp_path):
    shutil.copytree(data / "bccd", tmp_path / "data", copy_function=shutil.copyfile)
    cut = sorted((tmp_path / "data/train").glob("*.jpg"))[:3]
    for path in cut:
        path.write_bytes(path.read_bytes()[:4000])
    settings = ["recipe.image_size=32", "train.batch_size=32", "train.epochs=2", "train.skip=5", f"out={tmp_path}/run"]
    assert run_on(2, main, ["+recipe=fpn", f"recipe.data={tmp_path}/data", *settings]) == [0, 0]
    lines = (tmp_path / "run/skipped.jsonl").read_text().splitlines()
    assert sorted(re.search(r"\w+\.jpg", line)[0] for line in lines) == [path.name for path in cut] != []


class NeverSaves(Toy):
    def loss(self, model, batch):
        if self.global_step == 2:
            self.state_dict = lambda: time.sleep(30)
            raise ZeroDivisionError
        return super().loss(model, batch)


@on_ranks(1, deadline=20)
def test_the_emergency_checkpoint_has_a_deadline(tmp_path):
    with mock.patch.object(emergency, "DEADLINE", 0.2), pytest.raises(ZeroDivisionError):
        trainkit.fit(NeverSaves(), tmp_path, batch_size=4)
    assert "the save took longer than" in (tmp_path / "train.log").read_text()


@slow
def test_the_command_that_is_offered_resumes_the_run(tmp_path):
    stopped = Job(tmp_path, "trainkit", "--nproc-per-node=2", *TOY, "out=it's my run", "train.stop_at=2").finish()
    command = shlex.split(re.search(r"to resume:\n(.*)", stopped.output)[1])
    resumed = Job(tmp_path, *command, name="resumed").finish()
    assert resumed.code == 0 and re.search(r"2 ranks(?s:.*)Resuming after step 2(?s:.*)Done", resumed.output)


@on_ranks(1)
def test_a_resume_on_a_full_disk_says_so_and_leaves_the_config_whole(tmp_path):
    main([*TOY, f"out={tmp_path}", "train.stop_at=2"])
    before, write_text = (tmp_path / "config.yaml").read_text(), Path.write_text

    def filling_up(path, *_args, **_kwargs):
        write_text(path, "")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with mock.patch.object(Path, "write_text", filling_up), pytest.raises(InputError, match=r"config\.yaml.*make room"):
        main([*TOY, f"out={tmp_path}"])
    assert (tmp_path / "config.yaml").read_text() == before and not list(tmp_path.glob("config.*.partial"))
