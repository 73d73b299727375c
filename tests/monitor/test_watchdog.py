"""Jobs whose ranks part ways, through the real torchrun. The deadlines leave room for a busy machine."""

import re
import signal
import time

import pytest

from tests.ranks import ROOT, torchrun
from trainkit.comm.trace import Wait
from trainkit.monitor.deadlock import is_deadlock, waiting_report
from trainkit.monitor.rank_state import RankState

TOY = ["-m", "trainkit.run", "--config-dir", ROOT / "tests/conf", "+recipe=toy", "out=run"]
slow = pytest.mark.slow


def since_fault(job, until=None):
    seconds = (until or job.ended) - float(re.findall(r"FAULT (\S+)", job.output)[-1])
    print(f"{seconds:.1f} s after the fault")
    return seconds


@pytest.mark.exhaustive(but=["raise", "mismatch", "killed"])
@slow
@pytest.mark.parametrize(
    ("fault", "headline"),
    [
        ("raise", r"Rank 1 failed at step 3:\nTraceback(?s:.*)toy.py(?s:.*)ZeroDivisionError: a bug in the model"),
        ("worker", r"Rank 1 failed(?s:.*)KeyError: 'a corrupt sample'"),
        (
            "extra",
            r"RankMismatch: .* at step 3.\n +ranks 0, "
            r"2 +SyncBatchNorm \"body.1\" +toy.py:\d+ in forward\n +rank 1 +all_reduce",
        ),
        ("SIGKILL", r"Lost rank 1: the process died"),
    ],
    ids=["raise", "worker", "mismatch", "killed"],
)
def test_the_first_fault_is_the_headline_and_nothing_outlives_the_job(tmp_path, fault, headline):
    job = torchrun(tmp_path, 3, *TOY, f"recipe.fault={fault}", "train.workers=1").finish()
    assert job.code != 0 and len(re.findall(headline, job.output)) == 1, job.output
    assert "by peer" not in job.output and job.output.count("Every rank's account") == 1
    assert since_fault(job) < 15
    account = (tmp_path / "run/failure.txt").read_text()
    assert re.match(headline, account) and "--- rank" in account


@slow
def test_a_frozen_rank_is_named_and_the_timeout_ends_the_job(tmp_path):
    job = torchrun(tmp_path, 2, *TOY, "recipe.fault=SIGSTOP", "train.timeout=12")
    job.until(lambda: "for rank 1" in job.output)
    assert since_fault(job, time.time()) < 15 and re.search("rank 1 +not responding", job.output)
    frozen = job.rank(1)
    job.until(lambda: "Every rank's account" in job.output)
    frozen.kill()  # torchrun would, after 30 s
    assert job.finish().code != 0 and re.search(r"Timeout: (?s:.*)--- rank 0 ---(?s:.*)toy.py", job.output)


@slow
@pytest.mark.parametrize(
    ("script", "report"),
    [
        (
            "left_out_of_the_loss",
            r"rank 0 +backward of gather.*own_loops.py:\d+.*\n +rank 1 +a collective of DDP.*\n.*must reach the loss",
        ),
        ("one_step_more", r"rank 1 left the program while rank 0 waited in own_loops.py:\d+"),
        (
            "barrier_against_ddp",
            r"rank 0 +barrier +own_loops.py:\d+.*\n +rank 1 +all_reduce.*backward.*own_loops.py:\d+",
        ),
        ("raw_sizes", r"rank 0 +all_reduce.*\[2\] +own_loops.py:\d+.*\n +rank 1 +all_reduce.*\[3\] +own_loops.py:\d+"),
    ],
    ids=["deadlock", "gone early", "raw barrier", "raw sizes"],
)
def test_faults_in_the_users_own_loop(tmp_path, script, report):
    job = torchrun(tmp_path, 2, "-m", "tests.monitor.own_loops", script).finish(45)
    assert job.code != 0 and len(re.findall(report, job.output)) == 1, job.output
    assert since_fault(job) < 15


@slow
def test_a_slow_rank_is_named_and_left_alone(tmp_path):
    job = torchrun(tmp_path, 3, "-m", "tests.monitor.own_loops", "slow_download").finish()
    assert job.code == 0 and job.output.count("went on") == 3, job.output
    for waiting_in in ("main_first", "a collective of DDP or torch.distributed"):
        report = (
            rf"for rank 0.\n +rank 0 +sleeping.*own_loops.py:\d+ in slow_download\n +ranks 1-2 +waiting in {waiting_in}"
        )
        assert re.search(report, job.output), job.output


@slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_ranks_and_workers_end_with_the_launcher(tmp_path, number):
    job = torchrun(tmp_path, 2, *TOY, "train.workers=1", "recipe.samples=4000", "recipe.pause=0.1")
    job.until(lambda: len(job.descendants()) >= 4)
    job.process.send_signal(number)
    assert job.finish(deadline=10).code != 0


@pytest.mark.exhaustive(but=["accelerate"])
@slow
@pytest.mark.parametrize("framework", ["fabric", "accelerate"])
def test_inside_another_frameworks_process_group(tmp_path, framework):
    job = torchrun(tmp_path, 2, "-m", "tests.monitor.own_loops", "foreign_group", framework).finish()
    assert job.code == 0 and "['r0', 'r1'] [2.0]" in job.output and "['r0', 'r1'] [2.0, 2.0]" in job.output, job.output


def test_the_report_stays_small_at_1000_ranks():
    statuses = {rank: RankState("waiting", "gather", "train.py:7 in main") for rank in range(1000)}
    statuses |= {rank: RankState("busy", site=f"model.py:{rank} in forward") for rank in range(3, 1000, 7)}
    assert len(waiting_report(statuses, 10, 5)) < 1200


def test_only_a_circular_wait_is_a_deadlock():
    def status(state, ours, raw):
        wait = Wait("ours", ours) if state == "waiting" else Wait("raw", raw)
        return RankState(state, sequence_numbers={"ours": ours, "raw": raw}, waits=[[wait]])

    waiting = status("waiting", 1, 4)
    assert is_deadlock({0: waiting, 1: status("raw", 0, 5)})
    assert not is_deadlock({0: waiting, 1: status("raw", 0, 4)})  # a long transfer that both have begun
    assert not is_deadlock({0: waiting, 1: status("raw", 1, 5)})  # it has done its part of ours
    assert not is_deadlock({0: waiting, 1: status("raw", 0, 5), 2: RankState("busy")})
