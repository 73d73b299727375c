import random

import pytest
import torch
from torch.utils.data import DataLoader

import trainkit
from trainkit import InputError, RankSampler


@pytest.mark.parametrize("seed", range(40))
def test_each_sample_once_in_the_same_global_batches_on_any_number_of_ranks(seed):
    rng = random.Random(seed)
    n, batch_size = rng.choice([0, 1, 5, 101, 300]), rng.choice([1, 3, 32, 2000])
    cost = rng.choice([None, [rng.choice([0, 1, rng.lognormvariate(0, 1)]) for _ in range(n)]])
    options = {
        "seed": seed,
        "cost": cost,
        "max_cost": rng.choice([None, 6.0]) if cost else None,
        "shuffle": seed % 4 > 0,
    }

    def steps(rank, size):
        sampler = RankSampler(n, batch_size, rank=rank, world_size=size, **options)
        sampler.set_epoch(seed % 3)
        shares = list(sampler)
        assert len(shares) == len(sampler)
        return shares

    alone = steps(0, 1)
    assert sorted(sample for batch in alone for sample in batch) == list(range(n))
    for batch in alone:
        assert len(batch) <= batch_size
        assert not options["max_cost"] or len(batch) == 1 or sum(cost[i] for i in batch) <= 6 + 1e-9
    for size in (2, 3, rng.randint(4, 64), *[1024] * (seed % 8 == 0)):
        ranks = [steps(rank, size) for rank in range(size)]
        assert {len(shares) for shares in ranks} == {len(alone)}
        for batch, shares in zip(alone, zip(*ranks)):
            assert sorted(sample for share in shares for sample in share) == sorted(batch)
            assert sum(map(bool, shares)) == min(size, len(batch))


def test_cost_evens_out_the_work():
    shares = [next(iter(RankSampler(5, 5, cost=[1, 1, 4, 1, 1], shuffle=False, rank=r, world_size=2))) for r in (0, 1)]
    assert shares == [[2], [0, 1, 3, 4]]


def test_epochs_differ_and_the_order_is_fixed_for_good():
    sampler = RankSampler(7, 3, drop_last=True)
    first = list(sampler)
    sampler.set_epoch(1)
    assert first == [[2, 6, 0], [4, 1, 3]] != list(sampler)  # checkpoints rely on this order


def test_it_serves_torchs_data_loader():
    dataset = [{"x": torch.tensor([k]), "name": str(k)} for k in range(5)]
    sampler = RankSampler(dataset, 4, shuffle=False, rank=0, world_size=2)
    batches = list(DataLoader(dataset, batch_sampler=sampler, collate_fn=trainkit.collate))
    assert [batch["name"] for batch in batches] == [["0", "1"], ["4"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"cost": [1]}, "each of the 2"),
        ({"cost": [1, -1]}, "sample 1"),
        ({"max_cost": 3}, "needs a cost"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(InputError, match=message):
        RankSampler(2, **{"batch_size": 1, **options})
