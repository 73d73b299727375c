"""A job is killed at each change that sharded saves make to the disk, and what is left there must resume.

A kill leaves the folder as it is at that moment, so a copy of it before each change stands for one. One test kills.
"""

import contextlib
import os
import shutil
from unittest import mock

import pytest

import trainkit
from tests.checkpoint.test_sharded import SHARDED, Everything, assert_same_models, train
from tests.ranks import logged_warnings, on_ranks, run_on, torchrun
from trainkit.checkpoint import listing

# Step 3 is saved before its evaluation and again after it. The next save then removes it.
SETTINGS = {"epochs": 2, "checkpoint_every": 3, "eval_every": 3, "keep_checkpoints": 1, **SHARDED}
CHANGES = ("replace", "unlink", "rmdir", "mkdir", "fsync")


@contextlib.contextmanager
def before_each_change(act):
    is_acting = False

    def wrap(function):
        def changing(*args, **kwargs):
            nonlocal is_acting
            if not is_acting:
                is_acting = True
                act()
                is_acting = False
            return function(*args, **kwargs)

        return changing

    with contextlib.ExitStack() as patches:
        for name in CHANGES:
            patches.enter_context(mock.patch.object(os, name, wrap(getattr(os, name))))
        yield


def contents(out):
    return sorted(str(path) for folder in ("checkpoints", "frozen") for path in (out / folder).rglob("*"))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.exhaustive)])
@on_ranks(2, deadline=600)
def test_every_moment_of_a_save_resumes_to_the_same_weights(tmp_path, device):
    out, seen = tmp_path / "run", []

    def copy():
        if trainkit.init().is_main and out.exists() and contents(out) not in seen:
            seen.append(contents(out))
            with contextlib.suppress(shutil.Error):  # the other rank has renamed a file meanwhile
                shutil.copytree(out, tmp_path / f"moment-{len(seen):02d}")

    with before_each_change(copy):
        train(out, **SETTINGS)
    trainkit.barrier()
    moments = sorted(tmp_path.glob("moment-*"))
    newest = [max((int(path.name[5:]) for path in listing.paths_in(moment)), default=0) for moment in moments]
    assert newest == sorted(newest) and set(newest) == {0, 3, 6}, newest
    assert any(len(list(moment.glob("checkpoints/step-00000003/rank-*"))) == 4 for moment in moments)
    trainkit.barrier()
    for moment in moments:
        train(moment, **SETTINGS)
        assert logged_warnings(moment) == []
        assert_same_models(out, moment, 0)


SCRIPT = """
import os, signal, trainkit
from tests.checkpoint.test_kills import SETTINGS, train
from trainkit.checkpoint import chunk_files, manager

def write_half_and_die(tensors, path, metadata):
    save_file(tensors, path, metadata)
    if "step-00000006" in str(path) and trainkit.init().rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)

save_file, chunk_files.save_file, manager.LARGE = chunk_files.save_file, write_half_and_die, 0
train("out", **SETTINGS)
"""


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [0, pytest.param(2, id="cuda", marks=pytest.mark.exhaustive)])
def test_a_rank_that_is_killed_as_it_writes_costs_only_the_steps_since_the_last_checkpoint(tmp_path, gpus):
    (tmp_path / "script.py").write_text(SCRIPT)
    job = torchrun(tmp_path, 2, "--max-restarts=1", "script.py", gpus=gpus).finish(launches_in_order=False)
    assert job.code == 0 and "Resuming after step 3" in job.output, job.output
    run_on(2, train, tmp_path / "whole", Everything, **SETTINGS)
    assert_same_models(tmp_path / "whole", tmp_path / "out", 1e-12)
