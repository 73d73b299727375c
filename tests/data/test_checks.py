"""A `Loader` in the user's own loop, where the ranks' batches or a sample's reading go wrong without an error."""

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

import trainkit
from tests.ranks import on_ranks
from trainkit import InputError, Loader, RankMismatch

SETTINGS = {
    "seed": lambda rank: Loader(range(40), 8, seed=rank),
    "batch_size": lambda rank: Loader(range(40), 8 + rank),
    "the data set's length": lambda rank: Loader(range(40 - rank), 8),
    "shuffle": lambda rank: Loader(range(40), 8, shuffle=bool(rank)),
    "drop_last": lambda rank: Loader(range(40), 7, drop_last=bool(rank)),
    "cost": lambda rank: Loader(range(40), 8, cost=np.arange(40) ** rank),
}


@pytest.mark.parametrize("setting", SETTINGS)
@on_ranks(2, 3)
def test_loaders_that_differ_are_refused_by_the_settings_name(setting):
    trainkit.barrier()
    with pytest.raises(RankMismatch, match=f"{setting} is .* on rank [01], but .* on rank [12]"):
        list(SETTINGS[setting](trainkit.init().rank % 2))


@pytest.mark.slow
@on_ranks(2)
def test_one_rank_may_look_alone_but_a_whole_pass_moves_its_epoch():
    loader, is_main = Loader(range(40), 8), trainkit.init().is_main
    for _ in range(3):
        if is_main:
            assert len(next(iter(loader))) == 4
        trainkit.barrier()
        assert sorted(trainkit.gather(torch.cat(list(loader))).tolist()) == list(range(40))
    if is_main:
        list(loader)
    trainkit.barrier()
    with pytest.raises(RankMismatch, match="epoch is 4 on rank 0, but 3 on rank 1"):
        list(loader)


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


@pytest.mark.parametrize("tail", [[*range(35, 7, -1)], [*range(8, 32)]], ids=["another order", "shorter"])
@on_ranks(2)
def test_a_stream_that_differs_after_its_first_batch(tail):
    items = [*range(8), *tail] if trainkit.init().rank else range(36)
    with pytest.raises(InputError, match=r"different items from the stream: in batch [25]"):
        list(Loader(Stream(items), 8))


@on_ranks(2)
def test_a_streams_paths_may_differ_by_machine():
    paths = [f"/machine{trainkit.init().rank}/{number}.jpg" for number in range(4)]
    assert len(list(Loader(Stream(paths), 2))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_hugging_face_stream_is_shuffled_anew_in_each_epoch(workers):
    import datasets

    def shuffled():
        return datasets.Dataset.from_dict({"k": range(24)}).to_iterable_dataset(4).shuffle(seed=0, buffer_size=8)

    loader, reference, orders = Loader(shuffled(), 24, workers=workers), shuffled(), []
    for epoch in range(3):
        reference.set_epoch(epoch)
        orders += [batch["k"].tolist() for batch in loader]
        assert orders[-1] == [row["k"] for row in reference]
    assert len(set(map(tuple, orders))) == 3
    loader.dataset.set_epoch(7)  # the user's own choice stands
    reference.set_epoch(7)
    assert next(iter(loader))["k"].tolist() == [row["k"] for row in reference]


class RunsOut:
    def __len__(self):
        return 40

    def __getitem__(self, position):
        return next(iter([] if position == 14 else [position]))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_stop_iteration_in_a_sample_or_the_collate_is_an_error(workers):
    with pytest.raises(RuntimeError, match=r"dataset\[14\].* raised StopIteration"):
        list(Loader(RunsOut(), 8, shuffle=False, workers=workers))
    with pytest.raises(RuntimeError, match="collate of the samples 0, 1 raised StopIteration"):
        list(Loader(range(4), 2, shuffle=False, workers=workers, collate=lambda samples: next(iter([]))))
