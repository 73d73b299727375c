"""What the released versions stored still opens, and their runs go on as they would have. It needs git's history."""

import subprocess

import pytest
import torch

import trainkit
from tests.checkpoint.test_resume import assert_same_weights
from tests.ranks import ROOT, torchrun

SCRIPT = ROOT / "tests/checkpoint/released.py"


def run_with_release(tmp_path, commit, case):
    """It leaves a whole run in `theirs`, and one that stopped after step 4 in `resumed`."""
    archive = subprocess.run(["git", "archive", commit, "trainkit"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout doesn't have the commit {commit}")
    release = tmp_path / "release"
    release.mkdir()
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=release, check=True)
    for arguments in (["theirs"], ["resumed", "4"]):
        job = torchrun(tmp_path, 2, SCRIPT, case, *arguments, env={"PYTHONPATH": str(release)}).finish()
        assert job.code == 0 and f"trainkit is {release}" in job.output, job.output


@pytest.mark.slow
@pytest.mark.parametrize("commit", [pytest.param("ca4c87c", marks=pytest.mark.exhaustive), "0bc0224"])
def test_a_released_run_resumes_to_its_own_weights(tmp_path, commit):
    run_with_release(tmp_path, commit, "drawing")
    model = torch.load(tmp_path / "theirs/whole model.pt", weights_only=False)
    assert isinstance(model[2], trainkit.SyncBatchNorm) and model(torch.randn(3, 4)).shape == (3, 1)
    for out in ("resumed", "ours"):
        job = torchrun(tmp_path, 2, SCRIPT, "drawing", out).finish()
        assert job.code == 0 and ("Resuming after step 4" in job.output) == (out == "resumed"), job.output
        assert_same_weights(tmp_path / "theirs", tmp_path / out, 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["half", pytest.param("sharded", marks=pytest.mark.exhaustive)])
def test_a_run_from_before_master_weights_keeps_its_arithmetic(tmp_path, case):
    run_with_release(tmp_path, "0bc0224", case)
    for stop_at in (["6"], []):  # the second resumes from a checkpoint of today's
        job = torchrun(tmp_path, 2, SCRIPT, case, "resumed", *stop_at).finish()
        assert job.code == 0 and ("A new run gets them" in job.output) == (case == "half"), job.output
    assert_same_weights(tmp_path / "theirs", tmp_path / "resumed", 0)
