"""Faults in scripts that never import trainkit, under `trainkit watch`.

Each fault meets one script, on CPUs and GPUs by turns. With --all it meets every script on both.
"""

import re
from pathlib import Path

import pytest

from tests.monitor.test_watchdog import since_fault
from tests.ranks import Job, torchrun

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive
HERE = Path(__file__).parent / "scripts"
SCRIPTS = ["plain", "with_lightning", "with_accelerate"]
# {x} is the line that ends with the comment "x".
REPORTS = {
    "some ranks": r"rank 0 +all_reduce\(sum\) of float32 \[49\], in the backward pass +{backward}.*\n"
    r" +rank 1 +barrier +{barrier}",
    "operations": r"rank 0 +all_reduce.*in group \S+ of ranks 0-1 +{first group}.*\n"
    r" +rank 1 +broadcast from rank 0 of float32 \[3\].* +{broadcast}",
    "sizes": r"rank 0 .* float32 \[3\] +{sum}.*\n +rank 1 .* float32 \[4\] +{sum}.*\n.*same number of values",
    "batches": r"rank 0 +(?:all_reduce|broadcast).*\.py:\d+.*\n +rank 1 +\w+.*\.py:\d+(?s:.*)run out of batches",
    "subgroups": r"rank 0 .*all_reduce.*{first group}.*\n +rank 1 .*all_reduce.*{second group}",
    "exception": r"Rank 1 failed:\nTraceback(?s:.*)faults.py(?s:.*)ZeroDivisionError: a bug",
    "dead": r"Lost rank 1: .* rank 0 waited in \w+\.py:\d+.*\n +rank 1 +was last in all_reduce.*{first group}",
    "frozen": r"rank 0 .*\.py:\d+.*\n +rank 1 +not responding: a signal has stopped.*{first group}",
}
CASES = [
    pytest.param(fault, script, gpus, marks=[] if (column, gpus) == (row % 3, row % 2 * 2) else exhaustive)
    for row, fault in enumerate(REPORTS)
    for column, script in enumerate(SCRIPTS)
    for gpus in (0, 2)
]


def with_lines(pattern, script):
    for name in ("faults.py", f"{script}.py"):
        for number, line in enumerate((HERE / name).read_text().splitlines(), 1):
            pattern = pattern.replace(f"{{{line.partition('  # ')[2]}}}", f"{name}:{number} ")
    return pattern


def watch(folder, script, fault, **options):
    return torchrun(folder, 2, "-m", "trainkit.watch", HERE / f"{script}.py", fault, **options)


def weights(job):
    assert job.code == 0, job.output
    return re.findall(r"WEIGHTS (\w+)", job.output)


@pytest.mark.parametrize(("fault", "script", "gpus"), CASES)
def test_a_fault_ends_the_job_with_both_lines(tmp_path, fault, script, gpus):
    job = watch(tmp_path, script, fault, gpus=gpus).finish(60, launches_in_order=fault != "subgroups")
    assert job.code != 0 and len(re.findall(with_lines(REPORTS[fault], script), job.output)) == 1, job.output
    assert since_fault(job) < 15 and "EnforceNotMet" not in job.output


def test_another_reduction_is_no_match(tmp_path):
    job = Job(
        tmp_path, "trainkit", "watch", "--nproc-per-node=3", HERE / "plain.py", "reduction", "--nnodes=7"
    ).finish()
    assert job.code == 1 and re.search(r"ranks 0, 2 +all_reduce\(sum\).*\n +rank 1 +all_reduce\(max\)", job.output)


@exhaustive
@pytest.mark.parametrize("gpus", [0, 2])
def test_a_slow_rank_gets_a_notice_and_the_weights_are_as_without_watch(tmp_path, gpus):
    """The scripts without `watch` run while the others sleep."""
    slow = {script: watch(tmp_path, script, "slow", name=script, gpus=gpus) for script in SCRIPTS}
    for job in slow.values():
        job.until(lambda job=job: "FAULT" in job.output, 180)
    for script, job in slow.items():
        ordered = {"NCCL_LAUNCH_ORDER_IMPLICIT": "1"}  # as importing trainkit has it, and the simulator demands
        bare = torchrun(tmp_path, 2, HERE / f"{script}.py", "none", name=f"bare {script}", gpus=gpus, env=ordered)
        bare.finish()
        assert weights(job.finish()) == weights(bare) and len(weights(bare)) == 2
        assert re.search(with_lines(r"waited 10 s for rank 1(?s:.*)rank 1 +sleeping.*{sleep}", script), job.output)
        assert "warning: the replicas" not in job.output


@pytest.mark.parametrize("gpus", [0, 2])
def test_replicas_that_differ_get_one_warning(tmp_path, gpus):
    job = watch(tmp_path, "plain", "replicas", gpus=gpus).finish()
    warnings = re.findall(r'warning: .* made at plain.py:\d+.* before step 4 .*\n +"0.weight" differs', job.output)
    assert job.code == 0 and len(warnings) == 1, job.output


@pytest.mark.exhaustive
def test_under_lightnings_own_launcher(tmp_path):
    job = Job(tmp_path, "python", "-m", "trainkit.watch", HERE / "with_lightning.py", "some ranks", fresh=True).finish()
    assert job.code != 0 and re.search(with_lines(REPORTS["some ranks"], "with_lightning"), job.output), job.output
