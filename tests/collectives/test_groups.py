"""`group=`: four ranks as a grid, whose columns are data-parallel groups and whose rows would share a model."""

import copy
import functools
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import trainkit
from tests.ranks import on_ranks, torchrun
from trainkit import InputError, RankMismatch

devices = pytest.mark.parametrize("device", ["cpu", "cuda"])


@functools.cache
def grid():
    """This rank's column, {0, 2} or {1, 3}, and its row, {0, 1} or {2, 3}."""
    return [dist.new_subgroups_by_enumeration(ranks)[0] for ranks in ([[0, 2], [1, 3]], [[0, 1], [2, 3]])]


def rows_of(rank, width=3):
    return torch.randn(rank + 1, width, dtype=torch.float64, generator=torch.Generator().manual_seed(rank))


@devices
@on_ranks(4)
def test_each_collective_keeps_to_its_group(device):
    world = trainkit.init()
    for group in grid():
        members = dist.get_process_group_ranks(group)
        trainkit.barrier(group=group)
        assert trainkit.all_gather_object(world.rank, group=group) == members
        for width in (3, 9000):  # in the handshake's message, and after it
            own = rows_of(world.rank, width).to(world.device)
            joined = torch.cat([rows_of(rank, width) for rank in members])
            assert trainkit.gather(own, group=group).cpu().equal(joined)
            assert trainkit.gather(own[:1], group=group).shape == (2, width)
            at_last = trainkit.gather(own, dst=members[-1], group=group)
            assert at_last.cpu().equal(joined) if world.rank == members[-1] else at_last is None
            assert trainkit.broadcast(own, members[-1], group=group).cpu().equal(rows_of(members[-1], width))
            torch.testing.assert_close(trainkit.all_reduce(own.sum(0), group=group).cpu(), joined.sum(0))
            torch.testing.assert_close(trainkit.all_reduce(own.sum(0), "mean", group=group).cpu(), joined.sum(0) / 2)
            torch.testing.assert_close(trainkit.Mean(own.sum(0), len(own)).reduce(group=group).cpu(), joined.mean(0))
            index = [0] * len(own)
            torch.testing.assert_close(trainkit.all_index_add(1, index, own, group=group).cpu()[0], joined.sum(0))
            assert trainkit.all_index_reduce(1, index, own, "amax", group=group).cpu()[0].equal(joined.amax(0))
    assert trainkit.all_gather_object(world.rank, group=dist.group.WORLD) == [0, 1, 2, 3]


@devices
@on_ranks(4)
def test_a_loop_over_the_data_parallel_group_equals_one_process(device):
    """The last batch has one sample, so one rank of each column runs a filler."""
    world, (column, row) = trainkit.init(), grid()
    torch.manual_seed(0)
    data = torch.randn(11, 2, 4, dtype=torch.float64)
    plain = nn.Sequential(nn.Flatten(0, 1), nn.Linear(4, 3), nn.BatchNorm1d(3)).double()
    model = copy.deepcopy(trainkit.sync_batchnorm(copy.deepcopy(plain), group=column)).to(world.device)
    wrapped = nn.parallel.DistributedDataParallel(model, process_group=column)
    loader = trainkit.Loader(data, 5, shuffle=False, group=column)
    for number, batch in enumerate(loader):
        assert trainkit.all_gather_object(loader.index, group=row) == [loader.index] * 2
        with loader.step():
            trainkit.gather(wrapped(batch), group=column).logsumexp(0).sum().backward()
        plain(data[5 * number : 5 * number + 5]).logsumexp(0).sum().backward()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), check_device=False)
    gradients = [[parameter.grad for parameter in each.parameters()] for each in (model, plain)]
    torch.testing.assert_close(*gradients, check_device=False)


@on_ranks(4)
def test_errors_stay_in_the_group_and_name_global_ranks():
    rank, (column, _) = trainkit.init().rank, grid()
    if rank in (0, 2):
        assert trainkit.all_gather_object(rank, group=column) == [0, 2]
    else:
        with pytest.raises(RankMismatch, match=r"in the group of ranks 1, 3.\n  rank 1  barrier .*\n  rank 3  gather"):
            trainkit.barrier(group=column) if rank == 1 else trainkit.gather([], group=column)
        with pytest.raises(InputError, match=r"rank 1  \(1, 1\)\n  rank 3  \(1, 3\)"):
            trainkit.gather(torch.zeros(1, rank), group=column)
        with pytest.raises(InputError, match="failed on rank 3: tensor must be a tensor"):
            trainkit.all_reduce("text" if rank == 3 else torch.ones(1), group=column)
        with pytest.raises(InputError, match="src must be a global rank in the group of ranks 1, 3, not 0"):
            trainkit.broadcast(rank, group=column)
        with pytest.raises(RankMismatch, match=r"seed is \d on rank 1, but \d on rank 3"):
            list(trainkit.Loader(range(8), 4, seed=rank, group=column))
    trainkit.barrier()


@on_ranks(2)
def test_what_is_no_group_of_this_ranks_is_refused():
    rank = trainkit.init().rank
    of_rank_0 = dist.new_group([0])
    if rank == 0:
        assert trainkit.gather(["alone"], group=of_rank_0) == ["alone"]
        dist.destroy_process_group(of_rank_0)
    with pytest.raises(InputError, match="rank 1 isn't in the group" if rank else "hasn't been destroyed"):
        trainkit.barrier(group=of_rank_0)
    with pytest.raises(InputError, match=r"must be a process group .* not \[0, 1\]"):
        trainkit.barrier(group=[0, 1])


SCRIPT = """
import sys, time, torch.distributed as dist, trainkit

case = sys.argv[1]
dist.init_process_group("gloo") if case == "slow" else trainkit.init()
rank = dist.get_rank()
one, other = dist.new_group([1, 2]), dist.new_group([1, 2])
if case == "crossed later" and rank:
    trainkit.barrier(group=one)
    trainkit.barrier(group=other)
print("BEGIN", time.time(), flush=True)
if case == "slow" and rank:
    time.sleep(4 if rank == 2 else 0)
    assert trainkit.all_gather_object(rank, group=one) == [1, 2]
elif rank == 0:
    time.sleep(5 if case == "slow" else 100)
elif case == "leaves" and rank == 2:
    pass
elif rank == 1:
    trainkit.gather([rank], group=one)
else:
    trainkit.barrier(group=other)
"""


@pytest.mark.slow
@pytest.mark.parametrize("case", ["crossed", pytest.param("crossed later", marks=pytest.mark.exhaustive), "leaves"])
def test_a_hang_in_a_group_is_named_within_seconds_while_another_rank_works(tmp_path, case):
    (tmp_path / "script.py").write_text(SCRIPT)
    job = torchrun(tmp_path, 3, "script.py", case).finish(60)
    assert job.code != 0 and time.time() - float(job.output.split("BEGIN")[1].split()[0][:14]) < 20, job.output
    assert "RankMismatch" in job.output and "gather in the group of ranks 1-2" in job.output, job.output
    assert "script.py:20" in job.output and ("has left" if case == "leaves" else "script.py:22") in job.output


@pytest.mark.slow
def test_a_slow_member_is_waited_for_and_other_ranks_need_never_call_trainkit(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    job = torchrun(tmp_path, 3, "script.py", "slow").finish(60)
    assert job.code == 0 and "trainkit" not in job.output, job.output
