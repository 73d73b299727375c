"""The simulator's checks can fail, and its absence can't pass unseen."""

import pytest

from tests.gpu import hardware
from tests.gpu.simulator import build, journal
from tests.ranks import Job

ONE_ORDER = ["open {rank}", "implicit_order 1", "join a {rank}", "join b {rank}", "launch a all x", "launch b all y"]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([*ONE_ORDER[:4], ONE_ORDER[5], ONE_ORDER[4]], "NCCL launch 0"),
        (ONE_ORDER[:5], "NCCL launch 1"),
        ([*ONE_ORDER, "implicit_order 0"], "wasn't set when NCCL read it"),
        ([*ONE_ORDER, "open 0"], r"opened the devices \[1, 0\]"),
    ],
)
def test_the_journal_check_finds(tmp_path, lines, message):
    (tmp_path / "journal-0").write_text("\n".join(ONE_ORDER).format(rank=0))
    (tmp_path / "journal-1").write_text("\n".join(lines).format(rank=1))
    with pytest.raises(AssertionError, match=message):
        journal.check(tmp_path)


@pytest.mark.slow
def test_a_process_that_opens_two_devices_fails_its_job(tmp_path):
    code = "import torch; torch.ones(1, device='cuda:0').to('cuda:1')"
    with pytest.raises(AssertionError, match="opened the devices"):
        Job(tmp_path, "python", "-c", code, gpus=2, simulated=True).finish()


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)])
def test_without_a_compiler_the_tests_skip_but_not_in_ci(tmp_path, monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("PATH", str(tmp_path))
    build.build.cache_clear()
    with pytest.raises(outcome, match=r"needs Linux and g\+\+"):
        hardware.environment(2, tmp_path, simulated=True)


def test_a_function_of_nccl_that_is_not_simulated_is_refused(tmp_path):
    job = Job(tmp_path, "python", "-c", "import ctypes; ctypes.CDLL(None).ncclMemAlloc()", gpus=1, simulated=True)
    assert job.finish().code != 0 and "ncclMemAlloc isn't simulated" in job.output, job.output
