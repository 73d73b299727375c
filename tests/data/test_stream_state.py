"""Resuming a stream by its own state, and seeding only the generators that a data set draws from."""

import random

import numpy as np
import pytest
import torch

import trainkit
from tests.ranks import on_ranks
from trainkit.data import rng


def ids(loader, steps=100):
    return [trainkit.gather(batch["k"]).tolist() for _, batch in zip(range(steps), loader)]


@pytest.mark.slow
@pytest.mark.parametrize(("is_shuffled", "workers"), [(False, 0), (True, 0), (False, 2)])
@on_ranks(2)
def test_a_hugging_face_stream_resumes_exactly_and_unshuffled_reads_nothing_again(is_shuffled, workers):
    import datasets

    read = []

    def loader():
        stream = datasets.Dataset.from_dict({"k": range(47)}).to_iterable_dataset(3)
        stream = stream.map(lambda row: read.append(row["k"]) or row)
        return trainkit.Loader(stream.shuffle(1, buffer_size=8) if is_shuffled else stream, 5, workers=workers)

    uninterrupted, first, second = loader(), loader(), loader()
    expected = ids(uninterrupted) + ids(uninterrupted)
    head = ids(first, 4)
    second.load_state_dict(first.state_dict())
    read.clear()
    rest = ids(second)
    assert is_shuffled or workers or min(read) == 20
    assert head + rest + ids(second) == expected


class Counting(torch.utils.data.IterableDataset):
    def __init__(self):
        self.next, self.read = 0, []

    def __iter__(self):
        while self.next < 23:
            self.read.append(self.next)
            self.next += 1
            yield torch.tensor([self.next, random.random()])
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Streaming(trainkit.Recipe):
    def dataset(self, split):
        if split == "train":
            self.stream = Counting()
            return self.stream

    def model(self):
        return torch.nn.Linear(2, 1)

    def loss(self, model, batch):
        return model(batch).square().mean()


@on_ranks(2)
def test_a_run_resumes_a_stream_at_its_state(tmp_path):
    settings = {"batch_size": 4, "steps": 9}
    trainkit.fit(Streaming(), tmp_path / "whole", **settings)
    trainkit.fit(Streaming(), tmp_path / "cut", stop_at=3, **settings)
    trainkit.fit(recipe := Streaming(), tmp_path / "cut", **settings)
    assert recipe.stream.read[:12] == [*range(12, 23), 0]
    torch.testing.assert_close(*(torch.load(tmp_path / out / "model.pt") for out in ("whole", "cut")), rtol=0, atol=0)


class RarelyDrawing(torch.utils.data.Dataset):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 300

    def __getitem__(self, position):
        return (self.draw() if position in (150, 290) else 0.0) + torch.rand(()).item()


@pytest.mark.parametrize("draw", [random.random, np.random.normal, lambda: random.gauss(0, 1), lambda: 0.0])
def test_a_late_first_draw_is_as_if_every_generator_had_always_been_seeded(draw):
    dataset, expected = RarelyDrawing(draw), []
    for position in range(300):
        rng.seed_cpu(rng.derive(0, 0, position))
        expected.append(dataset[position])
        if position % 10 == 9:
            expected.append(random.random())
    loader = trainkit.Loader(dataset, 10, shuffle=False, collate=lambda samples: [*samples, random.random()])
    assert [value for batch in loader for value in batch] == expected


class DrawingFrom(torch.utils.data.IterableDataset):
    def __init__(self, first):
        self.first = first

    def __iter__(self):
        for position in range(300):
            drawn = random.random() + np.random.random() if position >= self.first else 0.0
            yield drawn + torch.rand(()).item()


def seeded_for_each_item(stream):
    items = iter(stream)
    return [(rng.seed_cpu(rng.derive(0, 0, position)), next(items))[1] for position in range(300)]


def items_of(loader):
    return [item for batch in loader for item in batch]


@pytest.mark.parametrize("first", [0, 9, 63, 300])
def test_a_stream_that_draws_early_or_never_is_seeded_for_each_item(first):
    assert items_of(trainkit.Loader(DrawingFrom(first), 10, collate=list)) == seeded_for_each_item(DrawingFrom(first))


@on_ranks(2)
def test_a_streams_late_first_draws_are_the_same_on_any_ranks_and_workers_and_after_a_resume():
    def loader(**options):
        return trainkit.Loader(DrawingFrom(155), 10, collate=list, **options)

    with trainkit.world.alone():
        alone, other_seed = items_of(loader()), items_of(loader(seed=1))
    assert len({*alone, *other_seed}) == 600 and alone[160:] == seeded_for_each_item(DrawingFrom(155))[160:]
    assert items_of(map(trainkit.gather, loader(workers=2))) == alone
    first, second = loader(), loader()
    list(zip(range(12), first))
    second.load_state_dict(first.state_dict())
    assert items_of(map(trainkit.gather, second)) == alone[120:]


def test_a_stream_ends_an_epoch_as_it_began_if_that_was_with_every_item_seeded():
    expected = seeded_for_each_item(DrawingFrom(155))
    first, second = (trainkit.Loader(DrawingFrom(155), 10, collate=list) for _ in range(2))
    first.load_state_dict({"epoch": 0, "step": 11})
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert items_of(second) == expected[120:]


def test_loading_leaves_numpys_cached_normal_and_the_other_generators_as_they_were():
    def draws(between):
        rng.seed_cpu(5)
        np.random.normal()
        between()
        return np.random.normal(), np.random.random(), random.random(), torch.rand(()).item()

    assert draws(lambda: list(trainkit.Loader(DrawingFrom(0), 10))) == draws(list)


def test_a_batch_may_be_far_larger_than_its_stream():
    class Long(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(8192))

    assert list(trainkit.Loader(Long(), 10**30, collate=list)) == [list(range(8192))]


@pytest.mark.parametrize("batch_size", [7, 10])
@pytest.mark.parametrize("first", [0, 300])
def test_the_collate_of_a_streams_last_batch_draws_as_if_every_item_had_been_seeded(first, batch_size):
    def draws(_samples):
        return random.random(), np.random.random(), torch.rand(()).item()

    always, lazy = (trainkit.Loader(DrawingFrom(first), batch_size, collate=draws) for _ in range(2))
    always.load_state_dict({"epoch": 0, "step": 1})
    assert list(lazy)[1:] == list(always)


def test_a_snapshot_takes_any_bit_generator_of_numpys():
    before = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.Philox(1))
    try:
        snapshot = rng.Generators()
        np.random.random()
        assert snapshot.have_drawn()
        snapshot.restore()
        assert not snapshot.have_drawn()
    finally:
        np.random.set_bit_generator(before)
