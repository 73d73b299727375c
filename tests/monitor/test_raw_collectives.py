"""`watch` beyond a DDP loop."""

import re

import pytest

from tests.monitor.test_watch import HERE
from tests.ranks import Job, free_port, torchrun
from trainkit.cli import launch
from trainkit.comm.trace import Wait
from trainkit.monitor.deadlock import is_deadlock
from trainkit.monitor.rank_state import RankState

slow = pytest.mark.slow
WATCH = ["-m", "trainkit.watch", HERE / "others.py"]
LINE = r"others.py:\d+"


@slow
def test_a_sound_script_is_left_alone(tmp_path):
    job = torchrun(tmp_path, 3, *WATCH, "sound", fresh=True).finish()
    assert job.code == 0 and "trainkit:" not in job.output, job.output


@slow
@pytest.mark.parametrize(
    ("name", "report", "env"),
    [
        ("sharded_branch", rf"rank 0 +all_gather .*of FSDP +{LINE}.*\n +rank 1 +all_gather .*of FSDP +{LINE}", {}),
        ("both_receive", rf"rank 0 .*recv from rank 1.*{LINE}.*\n +rank 1 .*recv from rank 0.*{LINE}", {}),
        ("group_on_one_rank", rf"rank 0 .*new_group +{LINE}.*\n +rank 1 .*barrier +{LINE}", {}),
        ("other_reductions", rf"rank 0 +reduce_scatter.*{LINE}.*\n +rank 1 +reduce_scatter.*(?i:max).*{LINE}", {}),
        ("short_broadcast", rf"rank 0 +broadcast.*\[2\] +{LINE}.*\n +rank 1 +broadcast.*\[3\]", {"APART": "1"}),
    ],
    ids=["FSDP", "recv", "new_group", "SUM and MAX", "on two machines"],
)
def test_other_faults(tmp_path, name, report, env):
    job = torchrun(tmp_path, 2, *WATCH, name, env=env).finish(45)
    assert job.code != 0 and len(re.findall(report, job.output)) == 1, job.output


@slow
def test_a_script_that_spawns_its_ranks_and_whose_store_ends_with_rank_0(tmp_path):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job = Job(tmp_path, "python", *WATCH, "early_exit", "4", env=env, fresh=True).finish(45)
    assert job.code != 0 and re.search(rf"rank 0 +the end of the program.*\n +rank 1 +barrier +{LINE}", job.output)


def test_what_follows_the_script_is_the_scripts():
    arguments = ["--nnodes=1", "watch", "--nproc-per-node", "3", "train.py", "--standalone", "-h"]
    theirs, ours = launch.split(arguments)
    assert theirs == ["--nnodes=1", "--nproc-per-node", "3"] and ours == ["watch", "train.py", "--standalone", "-h"]


def test_gpus_that_queued_two_groups_in_opposite_orders_are_a_deadlock():
    def stalled(*order):
        waits = [Wait(channel, 5) for channel in order]
        return RankState("gpu", sequence_numbers={"a": 5, "b": 5}, waits=[waits], queued=waits)

    assert is_deadlock({0: stalled("a", "b"), 1: stalled("b", "a")})
    assert not is_deadlock({0: stalled("a", "b"), 1: stalled("a", "b")})
    behind = RankState(
        "gpu", sequence_numbers={"a": 4, "b": 5}, waits=[[Wait("b", 5)]], queued=[Wait("a", 4), Wait("b", 5)]
    )
    assert is_deadlock({0: stalled("a", "b"), 1: behind})
    assert not is_deadlock({0: stalled("b", "a"), 1: behind})


A_LATER_TORCH = """
import torch, torch.distributed as dist, trainkit
from tests.toy import Toy
from trainkit.monitor import records

del records._OPERATIONS["BROADCAST"]
del dist.ProcessGroup._get_sequence_number_for_group
trainkit.compat.NEW_GROUP = trainkit.compat.NEW_GROUP._replace(name="_renamed")
rank = trainkit.init().rank
for _ in range(2):
    dist.broadcast(torch.ones(1), 0)
assert trainkit.compat.raw_collectives(dist.group.WORLD) == 0
trainkit.fit(Toy(), "run", batch_size=4)
"""


@slow
def test_what_a_later_torch_has_changed_turns_one_check_off_with_one_line(tmp_path):
    (tmp_path / "job.py").write_text(A_LATER_TORCH)
    job = torchrun(tmp_path, 2, "job.py").finish()
    turned_off = re.findall(r"trainkit: (.*) is off with torch", job.output)
    assert job.code == 0 and "Done:" in job.output, job.output
    assert turned_off == [
        "watching new_group",
        "comparing the collective BROADCAST",
        "counting torch's own collectives",
    ]
