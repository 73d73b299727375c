"""Generators of random numbers that a data set, a transform, a collate or a stream holds."""

import functools
import io
import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

import trainkit
from tests.ranks import on_ranks, run_on
from trainkit import InputError, Loader
from trainkit.data.checks import read_apart
from trainkit.data.own_generators import FEW_ITEMS, OwnGenerators

OF_THE_MODULE = np.random.default_rng()


class Transform:
    __slots__ = ("python", "torch")
    of_the_class = np.random.RandomState()

    def __init__(self):
        self.python, self.torch = random.Random(), torch.Generator()

    def __call__(self):
        return [self.python.random(), torch.rand((), generator=self.torch).item(), self.of_the_class.normal()]


class Augmented(Dataset):
    def __init__(self):
        enclosed = np.random.Generator(np.random.Philox())
        self.pipeline = {"steps": [(Transform(),)]}
        self.functions = [
            lambda: enclosed.random(),
            functools.partial(random.Random().gauss, 0, 1),
            np.random.RandomState(np.random.PCG64()).normal,
        ]
        self.lazy = None

    def __len__(self):
        return 6

    def __getitem__(self, position):
        self.lazy = self.lazy or np.random.default_rng()
        draws = [*self.pipeline["steps"][0][0](), *(draw() for draw in self.functions)]
        return torch.tensor([*draws, self.lazy.random(), OF_THE_MODULE.random()], dtype=torch.float64)


class Batched(Augmented):
    def __getitems__(self, positions):
        return [self[position] for position in positions]


class Noise:
    def __init__(self):
        self.generator = np.random.default_rng()

    def __call__(self, item):
        return torch.tensor([item, self.generator.random()], dtype=torch.float64)


class Shuffled(IterableDataset):
    def __init__(self, transform=torch.tensor, shard=slice(None)):
        self.generator, self.transform, self.shard = np.random.RandomState(3), transform, shard

    def __iter__(self):
        return map(self.transform, self.generator.permutation(12)[self.shard].tolist())


DATASETS = {
    "wrapped": lambda: Subset(ConcatDataset([Augmented(), Augmented(), Augmented()]), range(-15, -3)),
    "batched": Batched,
    "stream": lambda: Shuffled(Noise()),
}


def steps(loader, count=None):
    batches = []
    while loader.epoch < 3:
        for batch in loader:
            with loader.step():
                batches.append(trainkit.gather(batch).tolist())
            if len(batches) == count:
                return batches
    return batches


def three_epochs(kind, workers, resume_at=None):
    first, second = (Loader(DATASETS[kind](), 5, workers=workers) for _ in range(2))
    head, file = steps(first, resume_at), io.BytesIO()
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return head + steps(second)


@pytest.mark.parametrize("kind", DATASETS)
def test_draws_are_the_same_on_any_ranks_and_workers_and_across_a_resume(kind):
    alone = three_epochs(kind, 0)
    draws = [draw for batch in alone for sample in batch for draw in sample[kind == "stream" :]]
    assert len(set(draws)) == len(draws) > 0
    assert run_on(2, three_epochs, kind, 2)[1] == run_on(3, three_epochs, kind, 0, 4)[2] == alone
    assert run_on(2, three_epochs, kind, 1, 4)[0] == alone


@pytest.mark.parametrize("workers", [0, 2])
@on_ranks(2)
def test_a_stream_keeps_the_order_that_its_seed_gives(workers):
    reference = np.random.RandomState(3)
    expected = [reference.permutation(12).tolist() for _ in range(3)]
    assert steps(Loader(Shuffled(), 12, workers=workers)) == expected
    shard = slice(trainkit.init().rank, None, 2)
    batches = steps(Loader(Shuffled(shard=shard), 12, workers=workers, sharded=True))
    assert batches == [order[::2] + order[1::2] for order in expected]


class Careful:
    """All that it does with its generators is the same on any number of ranks."""

    def __init__(self):
        self.by_index, self.shuffler, self.order = random.Random(), np.random.default_rng(5), None
        self.for_image, self.for_mask = random.Random(1), random.Random(1)

    def __len__(self):
        return 8

    def __getitem__(self, position):
        if self.order is None:
            self.order = self.shuffler.permutation(8).tolist()
        self.by_index.seed(position)
        return self.order[position], self.by_index.randrange(1000), self.for_image.random() == self.for_mask.random()


@on_ranks(2)
def test_what_a_data_set_relies_on_stays():
    (batch,) = Loader(Careful(), 8, shuffle=False)
    order, by_index, are_alike = trainkit.gather(batch)
    assert order.tolist() == np.random.default_rng(5).permutation(8).tolist()
    assert by_index.tolist() == [random.Random(position).randrange(1000) for position in range(8)]
    assert are_alike.all()


def test_reading_leaves_no_trace():
    dataset = Augmented()
    dataset.lazy = np.random.default_rng(0)
    loader = Loader(dataset, 6, shuffle=False)
    apart = read_apart(loader._batches, range(6), torch.Tensor.tolist)
    assert [batch.tolist() for batch in loader] == [apart]
    assert dataset.lazy.random() == np.random.default_rng(0).random()


class Masking:
    def __init__(self):
        self.generator = random.Random(0)

    def __call__(self, samples):
        return torch.tensor([self.generator.random() for _ in samples], dtype=torch.float64)


@on_ranks(2)
def test_a_collates_generator():
    for dataset in (range(12), Shuffled()):
        alone, with_workers = (steps(Loader(dataset, 4, collate=Masking(), workers=workers)) for workers in (0, 2))
        assert alone == with_workers and len({draw for batch in alone for draw in batch}) == 36


def test_the_generators_seed_is_used():
    def order(**options):
        return next(iter(Loader(range(50), 50, **options))).tolist()

    assert order(generator=torch.Generator().manual_seed(7)) == order(seed=7) != order()
    assert sorted(order(generator=torch.Generator().manual_seed(2**64 - 1))) == list(range(50))
    with pytest.raises(InputError, match="seed=1 and generator's seed=7"):
        order(generator=torch.Generator().manual_seed(7), seed=1)


class OnAugmented(trainkit.Recipe):
    def dataset(self, split):
        return ConcatDataset([Augmented() for _ in range(3)]) if split == "train" else None

    def model(self):
        return torch.nn.Linear(8, 1)

    def loss(self, model, batch):
        return model(batch.to(model.weight)).square().mean()


def trained(out, **settings):
    trainkit.fit(OnAugmented(), out, batch_size=5, steps=6, **settings)


def test_a_run_is_the_same_on_any_ranks_and_across_a_resume(tmp_path):
    run_on(2, trained, tmp_path / "two", stop_at=3, workers=1)
    run_on(2, trained, tmp_path / "two")
    run_on(1, trained, tmp_path / "one")
    torch.testing.assert_close(*(torch.load(tmp_path / out / "model.pt") for out in ("one", "two")))


@on_ranks(2)
def test_verify_passes_such_a_data_set(tmp_path):
    assert trainkit.verify(OnAugmented(), out=tmp_path, batch_size=6).passed


def test_all_transforms_are_searched_but_only_the_first_graphs():
    from torch_geometric.data import Data

    assert len(OwnGenerators([Noise() for _ in range(300)]).states()) == 300
    assert len(OwnGenerators([Data(marker=random.Random()) for _ in range(300)]).states()) == FEW_ITEMS
