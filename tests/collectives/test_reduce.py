import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import trainkit
from tests.ranks import on_ranks, uneven
from trainkit import InputError, Mean, RankMismatch

ROWS, GROUPS = 11, 6
INDEX = torch.tensor([0, 1, 4, 0, 2, 1, 0, 4, 4, 2, 0])  # nobody names 3 or 5


def contrastive(z):
    return nn.functional.cross_entropy(z @ z.roll(1, 0).T, torch.arange(len(z)))


def weighted(pooled):
    return (pooled * torch.arange(pooled.numel()).view_as(pooled)).sin().sum()


def plain_pool(z, reduce):
    return z.new_zeros(GROUPS, 3).scatter_reduce(0, INDEX[:, None].expand_as(z), z, reduce, include_self=False)


def pooling(reduce):
    return (
        lambda z, rows: weighted(trainkit.all_index_reduce(GROUPS, INDEX[rows], z, reduce)),
        lambda z: weighted(plain_pool(z, reduce)),
    )


ORDER = torch.tensor([7, 2, 9, 0, 4, 10, 1, 8, 3, 6, 5])
# Each case: the loss on a rank, from its own rows, and the loss in one process, in plain torch.
LOSSES = {
    "gather": (lambda z, rows: contrastive(trainkit.gather(z)), contrastive),
    "gather by index": (
        lambda z, rows: contrastive(trainkit.gather({"z": z}, index=ORDER[rows])["z"]),
        lambda z: contrastive(z[ORDER.argsort()]),
    ),
    "gather a list": (lambda z, rows: contrastive(torch.cat(trainkit.gather([z[:1], z[1:]]))), contrastive),
    "all_reduce": (lambda z, rows: weighted(trainkit.all_reduce(z.sum(0))), lambda z: weighted(z.sum(0))),
    "add": (
        lambda z, rows: weighted(trainkit.all_index_add(GROUPS, INDEX[rows], z)),
        lambda z: weighted(z.new_zeros(GROUPS, 3).index_add(0, INDEX, z)),
    ),
    "mean": pooling("mean"),
    "amax": pooling("amax"),
    "amin": pooling("amin"),
    "copy": (
        lambda z, rows: weighted(trainkit.all_index_reduce(12, ORDER[rows], z, "copy")),
        lambda z: weighted(z.new_zeros(12, 3).index_copy(0, ORDER, z)),
    ),
    "per token": (
        lambda z, rows: Mean(z[z > 0].square().sum(), (z > 0).sum()).reduce(),
        lambda z: z[z > 0].square().mean(),
    ),
}


@pytest.mark.parametrize("case", LOSSES)
@on_ranks(1, 2, 3)
def test_gradients_under_ddp_equal_one_process(case):
    world = trainkit.init()
    torch.manual_seed(0)
    x, model = torch.randn(ROWS, 4, dtype=torch.float64), nn.Linear(4, 3).double()
    reference = copy.deepcopy(model)
    distributed, plain = LOSSES[case]
    expected = plain(reference(x))
    expected.backward()
    ddp = DistributedDataParallel(model)
    for rows in (uneven(ROWS, world.rank, world.size), slice(ROWS if world.rank == world.size - 1 else 0)):
        model.zero_grad()
        loss = distributed(ddp(x[rows]), rows)
        loss.backward()
        torch.testing.assert_close(loss, expected, rtol=0, atol=1e-12)
        for ours, theirs in zip(model.parameters(), reference.parameters()):
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=1e-12)


@on_ranks(2)
def test_rows_that_tie_across_ranks_share_the_gradient():
    rank = trainkit.init().rank
    source = torch.ones(1 + rank, dtype=torch.float64, requires_grad=True)
    trainkit.all_index_reduce(1, torch.zeros(1 + rank, dtype=torch.int64), source, "amax").sum().backward()
    torch.testing.assert_close(source.grad / 2, torch.full_like(source, 1 / 3))  # DDP would divide by 2


@on_ranks(2)
def test_a_rank_with_an_empty_constant_still_takes_part_in_backward():
    rank = trainkit.init().rank
    x = torch.arange(6.0, dtype=torch.float64).view(3, 2).requires_grad_()
    trainkit.gather(x if rank == 0 else torch.empty(0)).square().sum().backward()
    assert x.grad is None if rank else torch.equal(x.grad / 2, 2 * x)


@on_ranks(2)
def test_index_add_joins_the_halves():
    rank = trainkit.init().rank
    index, values = torch.arange(40).view(4, 10), torch.arange(10, 130, dtype=torch.int32).view(4, 10, 3)
    rows = slice(2 * rank, 2 * rank + 2)
    result = trainkit.all_index_add(40, index[rows].flatten(), values[rows].flatten(0, 1))
    assert result.dtype == torch.int32 and torch.equal(result, values.view(40, 3))


@pytest.mark.parametrize("length", [3, 50_000])
@on_ranks(1, 3)
def test_all_reduce_of_each_dtype(length):
    world = trainkit.init()
    torch.manual_seed(0)
    for dtype in (torch.float32, torch.bfloat16, torch.int16, torch.int64, torch.uint8):
        every = torch.randint(0, 200, (world.size, length)).to(dtype)
        if dtype.is_floating_point:
            every[-1, 0] = every[0, 1] = torch.nan
        answers = {"sum": every.sum(0).to(dtype), "max": every.amax(0), "min": every.amin(0)}
        for op, expected in (answers | {"mean": every.double().mean(0).to(torch.result_type(every, 1.0))}).items():
            torch.testing.assert_close(trainkit.all_reduce(every[world.rank], op), expected, equal_nan=True)
    assert (trainkit.all_reduce(torch.ones(length, dtype=torch.bool)) == world.size).all()
    assert (trainkit.all_reduce(torch.full((length,), 1j)) == world.size * 1j).all()


@on_ranks(2)
def test_mean():
    rank = trainkit.init().rank
    mean = Mean(torch.tensor(9.0), 3) if rank else Mean(0, 0)
    result = mean.reduce()
    assert result == 3 and result.dtype == torch.float32
    assert Mean(torch.tensor(2.0), 0).reduce() == 4
    assert Mean(torch.tensor([1.0, 3.0]) * rank, 0.25).reduce().tolist() == [2, 6]
    with pytest.raises(TypeError):
        mean + mean


@on_ranks(2)
def test_bad_input_is_one_error_on_every_rank():
    rank = trainkit.init().rank
    one = torch.ones(1)
    with pytest.raises(InputError, match="rank 1: index holds 5, which is out of range for size 5"):
        trainkit.all_index_add(5, torch.tensor([4 + rank]), one)
    with pytest.raises(InputError, match="index 2 is repeated, on ranks 0-1"):
        trainkit.all_index_reduce(3, torch.tensor([2]), one, "copy")
    with pytest.raises(InputError, match=r"(?s)dtypes differ.*rank 1  torch.int64"):
        trainkit.all_reduce(one.long() if rank else one)
    with pytest.raises(InputError, match=r"(?s)shapes differ.*rank 1  \(50000,\)"):
        trainkit.all_reduce(torch.ones(50_000) if rank else one)
    with pytest.raises(InputError, match="Did you mean mean"):
        trainkit.all_reduce(one, "maen")
    with pytest.raises(InputError, match=r"rank 1: .* not negative"):
        Mean(one, -rank).reduce()
    assert trainkit.all_reduce(one) == 2


@on_ranks(3)
def test_reductions_are_known_by_line_or_name():
    rank = trainkit.init().rank
    one = torch.ones(1)
    with pytest.raises(RankMismatch, match=r"(?s)rank 0 +all_reduce\(sum\) +test_reduce.py:\d+.*ranks 1-2.*name="):
        if rank == 0:
            trainkit.all_reduce(one)
        else:
            trainkit.all_reduce(-one)
    if rank == 0:
        results = trainkit.all_reduce(one, name="votes"), trainkit.gather([0])
    else:
        results = trainkit.all_reduce(-one, name="votes"), trainkit.gather([1])
    assert results == (-1, [0, 1, 1])
    with pytest.raises(RankMismatch, match=r"(?s)barrier.*gather"):
        trainkit.gather(torch.ones(100_000)) if rank else trainkit.barrier()


@on_ranks(2)
def test_a_result_left_out_of_the_loss_gets_the_remedy():
    rank = trainkit.init().rank
    x = torch.ones(2, requires_grad=True)
    joined = trainkit.gather(x)
    with pytest.raises(RankMismatch, match=r"(?s)backward of gather.*must reach the loss on every rank"):
        (joined if rank else x).sum().backward()
        trainkit.barrier()


class Tagged(torch.Tensor):
    pass


@on_ranks(2)
def test_a_large_sum_is_a_plain_tensor_though_one_rank_passes_a_subclass():
    ones = torch.ones(50_000)
    total = trainkit.all_reduce(ones.as_subclass(Tagged) if trainkit.init().rank else ones)
    assert type(total) is torch.Tensor and torch.equal(total, 2 * ones)
