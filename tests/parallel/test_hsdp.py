"""HSDP on four ranks gives one process's weights."""

import pytest
import torch

import trainkit
from tests.checkpoint.test_resume import RUN, assert_same_weights, train
from tests.ranks import on_ranks, run_on
from tests.toy import Toy
from trainkit import InputError, RankMismatch


class Meshed(Toy):
    def after_step(self, model):
        self.mesh = model.head[0].weight.device_mesh.mesh.tolist()


def train_and_give_the_mesh(out, **settings):
    recipe = Meshed()
    trainkit.fit(recipe, out, **RUN, strategy="hsdp", clip_norm=0.5, **settings)
    return recipe.mesh


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_it_equals_one_process_whatever_the_size_of_the_groups(tmp_path, device):
    run_on(1, train, tmp_path / "one", clip_norm=0.5)
    for shard_ranks, stop_at, mesh in (
        (2, 4, [[0, 1], [2, 3]]),
        (1, 6, [[0], [1], [2], [3]]),
        (None, None, [0, 1, 2, 3]),
    ):
        settings = {"shard_ranks": shard_ranks, "stop_at": stop_at, "device": device}
        assert run_on(4, train_and_give_the_mesh, tmp_path / "four", **settings) == [mesh] * 4
    assert_same_weights(tmp_path / "one", tmp_path / "four", 1e-9)


@on_ranks(4)
def test_replicas_that_part_are_named(tmp_path):
    class Parting(Toy):
        def after_step(self, model):
            if trainkit.init().rank == 3:
                model.body[0].weight.add_(torch.tensor(0.5))

    with pytest.raises(RankMismatch, match=r'"body.0.weight" differs by 0.5 between rank 1 and rank 3'):
        trainkit.fit(Parting(), tmp_path, **RUN, strategy="hsdp", shard_ranks=2)


@on_ranks(4)
def test_groups_must_divide_the_ranks(tmp_path):
    with pytest.raises(InputError, match=r"shard_ranks=3 doesn't divide the number of ranks, 4\. Choose from 1, 2, 4"):
        train(tmp_path, strategy="hsdp", shard_ranks=3)
