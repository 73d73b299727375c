"""`all_reduce` and torch.distributed's own collectives, where a rank runs a filler."""

import pytest
import torch
import torch.distributed as dist

import trainkit
from tests.ranks import logged_warnings, on_ranks, torchrun
from tests.train.test_wrong_answers import OneWeight, needs_hooks
from trainkit import InputError


class Counted(OneWeight):
    def loss(self, model, batch):
        return trainkit.all_reduce(model(batch).sum()) / trainkit.all_reduce(batch.new_tensor(len(batch)))


@pytest.mark.parametrize(
    ("settings", "device"),
    [
        ({}, "cpu"),
        ({}, "cuda"),
        ({"virtual_ranks": 4}, "cpu"),
        ({"accumulate": 2}, "cpu"),
        ({"strategy": "fsdp"}, "cpu"),
    ],
    ids=str,
)
@on_ranks(3)
def test_a_filler_adds_nothing_to_a_sum(tmp_path, settings, device):
    assert Counted(1, 5).trained(tmp_path, batch_size=8, **settings) == pytest.approx(-3)


@pytest.mark.parametrize("compiles", [False, True])
@on_ranks(3)
def test_in_ones_own_loop(compiles):
    def reduced(x):
        return [trainkit.all_reduce(x.sum(), op) for op in ("sum", "mean")]

    loader = trainkit.Loader(torch.tensor([-1.0, -5.0]), 2)
    for x in loader:
        with loader.step():
            total, mean = (torch.compile(reduced, backend="aot_eager") if compiles else reduced)(x.requires_grad_())
            extremes = [trainkit.all_reduce(x.detach(), op).item() for op in ("max", "min")]
            (total + mean).backward()
        assert [total.item(), mean.item(), *extremes] == [-6, -3, -1, -5]
        assert x.grad.item() == (0 if loader.is_filler else 3 * 1.5)  # DDP would divide by the 3 ranks
        assert trainkit.all_reduce(torch.ones(())) == 3  # outside the step, every rank counts


class Raw(OneWeight):
    def dataset(self, split):
        return torch.ones(3 if split == "val" else 2, 1)

    def loss(self, model, batch):
        value = batch.sum()
        dist.all_reduce(value, self.op)
        dist.broadcast(value, 0)
        return super().loss(model, batch)


@needs_hooks
@on_ranks(2)
def test_a_raw_sum_stops_an_evaluation_and_a_maximum_does_not(tmp_path):
    recipe = Raw()
    recipe.op = dist.ReduceOp.SUM
    with pytest.raises(InputError, match=r"all_reduce \(test_fillers.py:\d+ in loss\) would count a sample twice"):
        trainkit.fit(recipe, tmp_path / "sum", batch_size=2)
    recipe.op = dist.ReduceOp.MAX
    trainkit.fit(recipe, tmp_path / "max", batch_size=2)
    assert logged_warnings(tmp_path / "max") == []


@needs_hooks
@on_ranks(2)
def test_a_loop_may_share_gradients_and_leave_its_filler_out_by_hand():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    loader = trainkit.Loader(torch.ones(1, 1), 2)
    for x in loader:
        with loader.step():
            count = torch.tensor(0 if loader.is_filler else len(x))
            dist.all_reduce(count)
            trainkit.gather(model(x)).sum().backward()
        assert count == 1


LOOP = """
import torch, trainkit
trainkit.init()
loader = trainkit.Loader(torch.ones(3, 1), 2)
for x in loader:
    with loader.step():
        torch.distributed.all_reduce(torch.tensor(len(x)))
"""


@needs_hooks
@pytest.mark.slow
def test_a_raw_sum_stops_ones_own_loop(tmp_path):
    (tmp_path / "loop.py").write_text(LOOP)
    job = torchrun(tmp_path, 2, "loop.py").finish()
    assert job.code != 0 and "all_reduce (loop.py:7 in <module>) would count a sample twice" in job.output, job.output
