import contextlib
import copy
import os
import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset, get_worker_info

import trainkit
from tests.ranks import on_ranks, run_on, torchrun
from trainkit import InputError, Loader, SharedDataset


@on_ranks(2, 3)
def test_101_samples_give_101_results_in_order():
    for cost in (None, [k % 7 for k in range(101)]):
        loader, seen = Loader(range(101), 10, shuffle=False, cost=cost), []
        for batch in loader:
            with loader.step():
                seen += trainkit.gather(batch, index=loader.index).tolist()
        assert seen == list(range(101))


@on_ranks(3)
def test_a_filler_adds_nothing_in_the_users_own_ddp_loop():
    torch.manual_seed(0)
    x = torch.randn(5, 2, 4, dtype=torch.float64)
    plain = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.Conv1d(3, 1, 1)).double()
    ddp = DistributedDataParallel(trainkit.sync_batchnorm(copy.deepcopy(plain)))
    optimizer = torch.optim.SGD([*plain.parameters(), *ddp.parameters()], 0.1)
    loader = Loader(x, 4, shuffle=False)
    for batch, whole in zip(loader, x.split(4), strict=True):
        optimizer.zero_grad()
        with loader.step():
            output = ddp(batch)
            pooled = trainkit.all_index_add(1, torch.zeros(len(batch), dtype=torch.int64), output)
            (trainkit.Mean(output.square().sum(), output.numel()).reduce() + pooled.sin().sum()).backward()
        output = plain(whole)
        (output.square().mean() + output.sum(0).sin().sum()).backward()
        optimizer.step()
    torch.testing.assert_close(ddp.module.state_dict(), plain.state_dict(), rtol=0, atol=1e-12)


@on_ranks(2)
def test_a_filler_outside_step_is_an_error():
    with pytest.raises(InputError, match=r"rank 1: .*with loader.step\(\)"):
        for batch in Loader(range(3), 2):
            trainkit.gather(batch)
    if trainkit.init().rank == 1:
        with pytest.raises(InputError, match=r"with loader.step\(\)"):
            list(Loader(range(3), 2))
    assert trainkit.gather([0]) == [0, 0]


class Noisy:
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return 7

    def __getitem__(self, position):
        self.loaded.append(position)
        return [float(position), torch.rand(()).item(), np.random.rand(), random.random()]


def two_epochs(workers):
    loader, epochs = Loader(Noisy(), 3, workers=workers, persistent_workers=workers > 0), [[], []]
    state = torch.get_rng_state()
    for epoch in epochs:
        for batch in loader:
            with loader.step():
                epoch += trainkit.gather(batch)
    assert torch.equal(state, torch.get_rng_state())
    return epochs


def test_draws_depend_on_seed_epoch_and_position_only():
    alone = two_epochs(0)
    assert len({value for epoch in alone for sample in epoch for value in sample[1:]}) == 2 * 7 * 3
    assert run_on(2, two_epochs, 2)[0] == run_on(3, two_epochs, 0)[2] == alone


def test_a_resumed_loader_loads_nothing_that_it_skips():
    whole = list(Loader(Noisy(), 3))
    first, resumed = Loader(Noisy(), 3), Loader(Noisy(), 3)
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    resumed.set_epoch(0)
    assert list(resumed) == whole[1:] and len(resumed.dataset.loaded) == 4 and resumed.epoch == 1
    assert list(first) == whole  # a look at the first batch costs none


class Stream(IterableDataset):
    def __init__(self, shards_by):
        self.shards_by = shards_by

    def __iter__(self):
        worker = get_worker_info()
        if self.shards_by == "worker" and worker:
            return iter(range(worker.id, 7, worker.num_workers))
        if self.shards_by == "rank":
            return iter(range(1, 7) if os.environ["RANK"] == "1" else range(1))
        return iter(range(7))


@pytest.mark.parametrize("shards_by", [None, "worker", "rank"])
@on_ranks(2)
def test_a_stream_gives_each_item_once(shards_by):
    for workers in (0, 2):
        loader, seen = Loader(Stream(shards_by), 3, workers=workers, sharded=shards_by == "rank"), []
        for batch in loader:
            with loader.step():
                seen += trainkit.gather(batch).tolist()
        assert seen == list(range(7))
    if shards_by == "rank":
        with pytest.raises(InputError, match="sharded=True"):
            list(Loader(Stream(shards_by), 3))


class Movable(dict):
    def to(self, device):
        return Movable(self, device=device)


def test_a_batch_with_a_to_is_moved_by_it():
    (batch,) = Loader(range(2), 2, collate=lambda samples: (Movable(), torch.tensor(samples)), device="meta")
    assert batch[0]["device"].type == batch[1].device.type == "meta"


def samples(log):
    with open(log, "a") as file:
        file.write("built\n")
    for number in range(6):
        yield {"text": "é" * number, "values": torch.arange(100.0)[number : number + 2].bfloat16()}


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
@on_ranks(2)
def test_a_shared_data_set_is_built_once_and_leaves_no_file(tmp_path, context):
    shared = SharedDataset(lambda: samples(tmp_path / "log"))
    assert (tmp_path / "log").read_text() == "built\n"
    assert os.readlink(shared.__getstate__()).startswith("/memfd:")  # no name anywhere, so nothing to leave behind
    shared[1]["values"].zero_()
    (batch,) = Loader(shared, 6, shuffle=False, workers=1, multiprocessing_context=context)
    joined = trainkit.gather(batch)
    assert joined["text"] == [sample["text"] for sample in shared] == ["é" * k for k in range(6)]
    assert joined["values"].tolist() == [[k, k + 1] for k in range(6)]


SLOW_BUILD = """
import sys, time, trainkit

def build():
    for _ in range(25):
        time.sleep(0.2)
        if sys.argv[1] == "getting on":
            trainkit.SharedDataset.keep_waiting()
    time.sleep(20 * (sys.argv[1] == "stuck"))
    yield 7

trainkit.init(timeout=2)
print("read", trainkit.SharedDataset(build)[0])
"""


@pytest.mark.slow
@pytest.mark.parametrize("state", ["getting on", "stuck"])
def test_only_a_build_that_is_stuck_runs_into_the_timeout(tmp_path, state):
    (tmp_path / "build.py").write_text(SLOW_BUILD)
    job = torchrun(tmp_path, 2, "build.py", state).finish()
    assert (job.code == 0, "Timeout" in job.output) == (state != "stuck", state == "stuck"), job.output


@on_ranks(2)
def test_a_build_stops_once_another_machines_has_failed():
    def build():
        if trainkit.init().rank == 1:
            raise InputError("no such file")
        while True:
            with contextlib.suppress(InputError):
                SharedDataset.keep_waiting()

    with mock.patch("trainkit.data.shared._HAS_MEMORY_FILES", False), pytest.raises(InputError, match="no such file"):
        SharedDataset(build)
    assert trainkit.all_gather_object(1) == [1, 1]


@on_ranks(3)
def test_every_rank_hears_why_a_build_failed():
    with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
        SharedDataset(lambda: (1 / k for k in (1, 0)))
    assert len(SharedDataset(list)) == 0


def test_a_pass_that_zip_ends_still_advances_the_epoch():
    first, second = Loader(range(8), 4), Loader(range(8), 4)
    pairs = [(a.tolist(), b.tolist()) for _ in range(3) for a, b in zip(first, second)]
    assert all(a == b for a, b in pairs) and pairs[:2] != pairs[2:4]


@on_ranks(1)
def test_the_data_set_and_the_epoch_can_be_set():
    loader = trainkit.Loader(list(range(4)), 2, shuffle=False)
    assert [batch.tolist() for _, batch in zip(range(2), loader)] == [[0, 1], [2, 3]]
    loader.dataset, loader.epoch = list(range(4, 8)), 5
    assert [(loader.epoch, batch.tolist()) for batch in loader] == [(5, [4, 5]), (5, [6, 7])]
    with pytest.raises(trainkit.InputError, match="of its kind and length"):
        loader.dataset = list(range(6))
