"""What the released versions stored still opens, and their runs go on as they would have. It needs git's history."""

import itertools
import subprocess

import pytest
import torch

import trainkit
from tests.checkpoint.released import Drawing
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


def weights_in(out):
    return trainkit.load(out, Drawing()).state_dict()


@pytest.mark.slow
@pytest.mark.exhaustive(but=["0bc0224-drawing", "b6257ce-accumulating", "b6257ce-format 2"])
@pytest.mark.parametrize(
    ("commit", "case"),
    [*itertools.product(["ca4c87c", "0bc0224", "b6257ce"], ["drawing", "accumulating"]), ("b6257ce", "format 2")],
)
def test_a_released_run_resumes_to_its_own_weights(tmp_path, commit, case):
    run_with_release(tmp_path, commit, case)
    model = torch.load(tmp_path / "theirs/whole model.pt", weights_only=False)
    assert isinstance(model[2], trainkit.SyncBatchNorm) and model(torch.randn(3, 4)).shape == (3, 1)
    for out in ("resumed", "ours"):
        job = torchrun(tmp_path, 2, SCRIPT, case, out).finish()
        assert job.code == 0 and ("Resuming after step 4" in job.output) == (out == "resumed"), job.output
        torch.testing.assert_close(weights_in(tmp_path / "theirs"), weights_in(tmp_path / out), rtol=0, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["half", pytest.param("sharded", marks=pytest.mark.exhaustive)])
def test_a_run_from_before_master_weights_resumes_with_them(tmp_path, case):
    run_with_release(tmp_path, "0bc0224", case)
    stopped = torch.load(tmp_path / "resumed/model.pt")
    for stop_at in (["6"], []):  # the second resumes from a checkpoint of today's
        job = torchrun(tmp_path, 2, SCRIPT, case, "resumed", *stop_at).finish()
        assert job.code == 0 and ("get float32 master weights" in job.output) == (case == "half"), job.output
    theirs, ours = (torch.load(tmp_path / out / "model.pt") for out in ("theirs", "resumed"))
    assert ours["0.weight"].dtype == torch.float32 and not ours["0.weight"].equal(stopped["0.weight"].float())
    torch.testing.assert_close(ours, theirs, check_dtype=False, rtol=0.02, atol=0.003)  # bfloat16's rounding
