"""A device that stalls or fails ends the job. Only a simulated one can be made to."""

import re
import time

import pytest

from tests.comm.test_watchdog import since_fault
from tests.ranks import torchrun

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
