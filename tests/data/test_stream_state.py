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
