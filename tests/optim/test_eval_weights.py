"""`with self.eval_weights():` gives the weights that are scored, and leaves the run as it was."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import trainkit
from tests.checkpoint.test_resume import RUN
from tests.ranks import on_ranks
from tests.toy import Toy
from trainkit import InputError

PROBE = torch.linspace(-1, 1, 8, dtype=torch.float64).view(2, 4)


class Sampling(Toy):
    def sample(self, model):
        return model(PROBE.to(trainkit.init().device))[1].cpu()

    def after_step(self, model):
        with self.eval_weights():
            self.in_the_step = self.sample(model)

    def after_eval(self, model, scores):
        with self.eval_weights(), self.eval_weights():
            self.averaged = self.sample(model)
        self.raw = self.sample(model)


class StayingGathered(Sampling):
    def wrap(self, module):
        fully_shard(module.model.body, reshard_after_forward=False)
        return fully_shard(module)


@pytest.mark.parametrize(
    ("kind", "strategy", "device"),
    [(Sampling, "ddp", "cpu"), (Sampling, "fsdp", "cpu"), (Sampling, "fsdp", "cuda"), (StayingGathered, "fsdp", "cpu")],
)
@on_ranks(2)
def test_they_are_the_averages_and_training_goes_on_from_its_own(tmp_path, kind, strategy, device):
    recipe, settings = kind(norm=False), RUN | {"ema": 0.8, "strategy": strategy}
    trainkit.fit(recipe, tmp_path / "a", **settings)
    trainkit.fit(Toy(norm=False), tmp_path / "plain", **settings)
    trainkit.fit(Toy(norm=False), tmp_path / "before", stop_at=8, **settings)
    for seen, path in (
        (recipe.averaged, "plain/ema.pt"),
        (recipe.raw, "plain/model.pt"),
        (recipe.in_the_step, "before/ema.pt"),
    ):
        torch.testing.assert_close(seen, trainkit.load(tmp_path / path, Toy(norm=False))(PROBE)[1], rtol=0, atol=1e-12)
    trainkit.evaluate(evaluated := Sampling(norm=False), tmp_path / "a", out=tmp_path / "eval", precision="fp64")
    torch.testing.assert_close(evaluated.averaged, recipe.averaged)


@on_ranks(1)
def test_it_is_refused_in_the_loss(tmp_path):
    class Misplaced(Toy):
        def loss(self, model, batch):
            with self.eval_weights():
                return super().loss(model, batch)

    with pytest.raises(InputError, match=r"only in Recipe\.after_step and Recipe\.after_eval"):
        trainkit.fit(Misplaced(), tmp_path, ema=0.5)
