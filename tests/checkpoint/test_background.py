"""Large states are written while training goes on. Here every state counts as large, and every write is slow."""

import time
from unittest import mock

import pytest
import torch

import trainkit
from tests.ranks import on_ranks
from tests.toy import Toy
from trainkit.checkpoint import io, manager


class Remembering(Toy):
    def __init__(self):
        super().__init__(samples=40)
        self.steps = torch.zeros(())

    def after_step(self, model):
        self.steps += 1

    def state_dict(self):
        return {"steps": self.steps}


def fit(recipe, out, save, **settings):
    with mock.patch.object(manager, "LARGE", 0), mock.patch.object(io, "save", save):
        trainkit.fit(recipe, out, batch_size=4, checkpoint_every=6, eval_every=0, **settings)


@pytest.mark.parametrize(("strategy", "device"), [("ddp", "cpu"), ("fsdp", "cpu"), ("ddp", "cuda")])
@on_ranks(2)
def test_a_checkpoint_holds_its_own_step_though_training_has_gone_on(tmp_path, strategy, device):
    recipe, save = Remembering(), io.save

    def late(value, path, **options):
        deadline = time.monotonic() + 20
        while recipe.global_step < 10:
            assert time.monotonic() < deadline, "training waits for the write"
            time.sleep(0.01)
        save(value, path, **options)

    fit(recipe, tmp_path / "a", late, strategy=strategy)
    trainkit.fit(Remembering(), tmp_path / "b", batch_size=4, stop_at=6, strategy=strategy)
    early, expected = (torch.load(tmp_path / out / "checkpoints/step-00000006.pt") for out in "ab")
    for key in ("model", "recipe"):
        torch.testing.assert_close(early[key], expected[key], rtol=0, atol=0)
    assert (tmp_path / "a/checkpoints/step-00000010.pt").exists()


@on_ranks(2)
def test_a_write_that_fails_stops_every_rank(tmp_path):
    def full(value, path, **options):
        raise trainkit.InputError("can't write: the disk is full")

    with pytest.raises(trainkit.InputError, match="the disk is full"):
        fit(Toy(samples=40), tmp_path, full)
