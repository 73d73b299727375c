"""A job on two machines with separate folders, one of which freezes, dies or is cut off. The first has the store."""

import re
import signal
import time

import pytest

from tests.monitor import hosts as namespaces
from tests.monitor.hosts import signal_all
from tests.monitor.test_watchdog import TOY

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]


@pytest.fixture(scope="module")
def hosts():
    if obstacle := namespaces.obstacle():
        pytest.skip(obstacle)
    hosts = namespaces.Hosts()
    yield hosts
    hosts.close()


@pytest.fixture
def train(hosts, tmp_path):
    """Starts ranks 0-1 on the first host and ranks 2-3 on the second, and returns once they are training."""
    jobs = []

    def train(timeout, samples=40_000):
        folders = [tmp_path / name for name in namespaces.ADDRESSES]
        for folder in folders:
            folder.mkdir()
        settings = [f"recipe.samples={samples}", "recipe.pause=0.05", "train.epochs=1", f"train.timeout={timeout}"]
        jobs.extend(hosts.launch(folders, *TOY[2:], *settings, ranks_on_each=2, launcher="trainkit"))
        metrics = folders[0] / "run/metrics.jsonl"
        jobs[0].until(lambda: metrics.exists() and metrics.stat().st_size, 180)
        return jobs

    yield train
    for job in jobs:
        job.kill()
        print(job.output)
    hosts.mend_the_link()


def assert_ends_with(job, headline, deadline=40):
    job.finish(deadline)
    assert job.code != 0 and len(re.findall(headline, job.output)) == 1
    assert "by peer" not in re.sub(".*TCPStore.*", "", job.output)  # torch itself warns of a store that has gone


def assert_rank_0_has_kept(folder, headline):
    assert re.match(headline, (folder / "first/run/failure.txt").read_text())
    assert list(folder.glob("first/run/checkpoints/step-*.pt"))


def timeout_for(ranks):
    return rf"Timeout: the job waited \d+ s for ranks? {ranks}\b"


def test_the_stores_machine_freezes(train):
    first, second = train(timeout=5)
    signal_all(first, signal.SIGSTOP)
    assert_ends_with(second, timeout_for("0-1") + r"(?s:.*)holds the job's store")


def test_sigterm_ends_the_ranks_while_the_stores_machine_is_frozen(train):
    first, second = train(timeout=600)
    signal_all(first, signal.SIGSTOP)
    time.sleep(1)
    for rank in (0, 1):
        second.rank(rank).terminate()
    assert_ends_with(second, r"Stopped: a signal told the job to end, and it waited \d+ s for ranks 0-1")


def test_the_stores_machine_is_killed(train):
    first, second = train(timeout=600)
    signal_all(first, signal.SIGKILL)
    assert_ends_with(second, "Lost ranks 0-1: ")


def test_the_other_machine_freezes(train, tmp_path):
    first, second = train(timeout=5)
    signal_all(second, signal.SIGSTOP)
    assert_ends_with(first, timeout_for("2-3"))
    assert_rank_0_has_kept(tmp_path, timeout_for("2-3"))


def test_the_other_machine_is_killed(train, tmp_path):
    first, second = train(timeout=600)
    signal_all(second, signal.SIGKILL)
    assert_ends_with(first, "Lost ranks 2-3: ")
    assert_rank_0_has_kept(tmp_path, "Lost ranks 2-3: ")


@pytest.mark.parametrize(("fault", "headline"), [(signal.SIGSTOP, timeout_for(3)), (signal.SIGKILL, "Lost rank 3: ")])
def test_rank_0_has_the_cause_of_a_fault_on_the_other_machine(train, tmp_path, fault, headline):
    first, second = train(timeout=5)
    second.rank(1).send_signal(fault)
    assert_ends_with(first, headline)
    assert_rank_0_has_kept(tmp_path, headline)
    assert second.finish(40).code != 0 and "frame #" not in second.output


def test_the_link_is_cut(train, hosts, tmp_path):
    first, second = train(timeout=5)
    hosts.cut_the_link()
    assert_ends_with(first, timeout_for("2-3"))
    assert_ends_with(second, timeout_for("0-1") + r"(?s:.*)its link is cut")
    assert_rank_0_has_kept(tmp_path, timeout_for("2-3"))


@pytest.mark.parametrize("fault", ["cut", "freeze"])
def test_a_job_goes_on_after_a_fault_that_is_shorter_than_the_timeout(train, hosts, tmp_path, fault):
    first, second = train(timeout=600, samples=3000)
    if fault == "cut":
        hosts.cut_the_link()
    else:
        signal_all(first, signal.SIGSTOP)
    second.until(lambda: "It goes on waiting" in second.output, 60)
    hosts.mend_the_link()
    signal_all(first, signal.SIGCONT)
    assert first.finish().code == second.finish().code == 0
    assert "Done: " in first.output and not (tmp_path / "first/run/failure.txt").exists()
