"""Jobs in which no rank is ahead of another, or whose watcher itself is in trouble. None may stay silent."""

import re
import signal

import pytest

from tests.monitor.test_watchdog import TOY, since_fault
from tests.ranks import Job, free_port, torchrun

pytestmark = pytest.mark.slow


def run(folder, *arguments, ranks=2):
    return torchrun(folder, ranks, "-m", "tests.monitor.own_loops", *arguments).finish(60)


def test_ranks_that_all_sleep_get_a_notice_and_go_on(tmp_path):
    job = run(tmp_path, "all_asleep")
    notice = r"no progress for \d+ s.\n +ranks 0-1 +sleeping.*own_loops.py:\d+ in all_asleep\n.*so it goes on"
    assert job.code == 0 and re.search(notice, job.output) and job.output.count("went on 2") == 2, job.output


def test_workers_that_all_block_are_named_and_end_the_job_at_the_timeout(tmp_path):
    job = run(tmp_path, "workers_block", "1000")
    table = r"for its loader workers.\n +rank 0 .*worker 0 in dataset\[4\]\n +rank 1 .*worker 0 in dataset\[6\]"
    assert re.search(rf"has waited \d+ s {table}\nIt goes on(?s:.*)Timeout: the job waited \d+ s {table}", job.output)
    assert job.code != 0 and since_fault(job) < 15


def test_workers_that_are_only_slow_do_not(tmp_path):
    job = run(tmp_path, "workers_block", "0.8")
    assert job.code == 0, job.output


@pytest.mark.parametrize("script", ["both_wait_long", "both_receive_beside_a_busy_thread"])
def test_a_deadlock_gets_its_table(tmp_path, script):
    job = run(tmp_path, script)
    table = rf"RankMismatch: .*\n +rank 0 .*recv from rank 1.*in {script}\n +rank 1 .*recv from rank 0.*in {script}"
    assert job.code != 0 and len(re.findall(table, job.output)) == 1 and since_fault(job) < 15, job.output


def test_a_job_whose_watchdog_fails_goes_on_and_says_so(tmp_path):
    job = run(tmp_path, "watchdog_fails")
    assert job.code == 0 and job.output.count("went on") == job.output.count("goes on unwatched") == 2, job.output


@pytest.mark.parametrize("delay", ["0", "2"], ids=["beside rank 0", "after rank 0 has left"])
def test_a_warning_off_rank_0_shows_once(tmp_path, delay):
    job = run(tmp_path, "warning_on_one_rank", delay, ranks=3)
    assert job.code == 0 and len(re.findall("arning: of one rank", job.output)) == 1, job.output
    assert len(re.findall("arning: of all ranks", job.output)) == 1, job.output


def test_the_programs_own_excepthook_still_runs(tmp_path):
    job = run(tmp_path, "own_excepthook")
    assert job.code != 0 and job.output.count("Rank 1 failed") == job.output.count("reported a bug") == 1, job.output


def test_a_timeout_may_be_endless(tmp_path):
    job = run(tmp_path, "endless_timeout")
    assert job.code == 0 and job.output.count("met 2") == 2, job.output


@pytest.mark.parametrize(
    ("fault", "timeout", "headline"),
    [(signal.SIGSTOP, 3, r"Timeout: .* for rank 0(?s:.*)holds the job's store"), (signal.SIGKILL, 600, "Lost rank 0")],
    ids=["frozen", "killed"],
)
def test_the_rank_that_holds_the_store_fails(tmp_path, fault, timeout, headline):
    """test_hosts.py has this on two machines."""
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    settings = ["recipe.samples=4000", "recipe.pause=0.05", f"train.timeout={timeout}"]
    first, second = (Job(tmp_path, "python", *TOY, *settings, name=rank, env=env | {"RANK": rank}) for rank in "01")
    try:
        first.until(lambda: (path := tmp_path / "run/metrics.jsonl").exists() and path.stat().st_size)
        first.process.send_signal(fault)
        assert second.finish(30).code != 0 and len(re.findall(headline, second.output)) == 1, second.output
        assert "gloo" not in second.output.partition("--- rank")[0], second.output
    finally:
        first.kill()
