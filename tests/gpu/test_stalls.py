"""A device that stalls or fails ends the job. Only a simulated one can be made to."""

import re
import time

import pytest
import torch
from torch.overrides import TorchFunctionMode

import trainkit
from tests.monitor.test_watchdog import since_fault
from tests.ranks import on_ranks, torchrun

pytestmark = pytest.mark.slow


def start(folder, script, ranks=2):
    return torchrun(folder, ranks, "-m", "tests.gpu.scripts", script, gpus=ranks, simulated=True)


def test_a_stall_in_our_collective_gets_the_notice_and_ends_at_the_timeout(tmp_path):
    job = start(tmp_path, "stall_in_our_collective")
    job.until(lambda: "It goes on waiting" in job.output, 45)
    assert 9 < since_fault(job, time.time()) < 15
    job.finish(30)
    last = r'all_reduce\(sum\) "stalled" +scripts.py:\d+'
    table = rf"for the GPU of ranks 0-1.\n +ranks 0-1 +its GPU makes no progress.*{last}"
    assert len(re.findall(f"trainkit: the job has waited 10 s {table}", job.output)) == 1, job.output
    assert len(re.findall(f"Timeout: the job waited 12 s {table}", job.output)) == 1, job.output
    assert job.code != 0 and since_fault(job) < 22


@pytest.mark.exhaustive(but=["failure", "one rank", "raw"])
@pytest.mark.parametrize(
    ("script", "ranks", "report"),
    [
        ("stall_in_a_raw_collective", 2, r"GPU of ranks 0-1.\n.*makes no progress.*a collective of DDP or torch"),
        ("stall_in_a_kernel", 2, r"GPU of rank 1.\n +rank 0 +waiting in barrier.*\n +rank 1 +its GPU makes no"),
        ("stall_in_a_kernel", 1, r"GPU of rank 0.\n.*scripts.py:\d+ in stall_in_a_kernel"),
        ("stall_at_the_end", 2, r"Timeout: .* for the GPU of ranks 0-1"),
        ("fail_while_the_host_waits", 2, r"The GPU of rank 1 failed.*scripts.py:\d+(?s:.*)ECC"),
    ],
    ids=["raw", "kernel", "one rank", "at the end", "failure"],
)
def test_other_faults_of_the_device(tmp_path, script, ranks, report):
    job = start(tmp_path, script, ranks).finish(45)
    assert job.code != 0 and len(re.findall(report, job.output)) == 1, job.output
    assert since_fault(job) < 15


def test_running_out_of_memory_inside_gather_ends_the_job_and_says_so(tmp_path):
    job = start(tmp_path, "run_out_of_memory_in_gather").finish(45)
    assert job.code != 0 and since_fault(job) < 15, job.output
    assert re.search(r"Rank 1 failed at step 3(?s:.*)out of memory(?s:.*)inside a collective", job.output), job.output


def test_the_emergency_checkpoint_needs_no_memory_on_the_gpu(tmp_path):
    job = start(tmp_path, "fail_beside_a_full_cache").finish(45)
    assert job.code != 0 and since_fault(job) < 15 and "Saved after step 3" in job.output, job.output
    assert (tmp_path / "run/checkpoints/step-00000003.pt").exists()


def test_the_watchdog_runs_while_batchnorm_waits_for_a_stalled_gpu(tmp_path):
    """Ranks that share a GPU send BatchNorm's statistics by way of the host."""
    job = torchrun(tmp_path, 2, "-m", "tests.gpu.scripts", "stall_before_batchnorm", gpus=1, simulated=True).finish(45)
    assert re.search(r"Timeout: .*GPU of rank 1(?s:.*)in stall_before_batchnorm", job.output), job.output


@on_ranks(2, device="cuda:0")
def test_batchnorm_never_has_numpy_wait_for_the_gpu():
    """`numpy(force=True)` holds the GIL while it waits. The simulator can't show that, so this looks at the calls."""
    devices = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.numpy:
                devices.append(args[0].device.type)
            return func(*args, **(kwargs or {}))

    layer = trainkit.SyncBatchNorm(2).cuda()
    with Watching():
        layer(torch.randn(3, 2).cuda())
    assert set(devices) == {"cpu"}
