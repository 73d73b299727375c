"""Changes to weights, and hooks on them, where FSDP or the meta device replaces the parameters."""

import functools

import pytest
import torch
from torch import nn

import trainkit
from tests.ranks import logged_warnings, on_ranks
from trainkit import InputError, RankMismatch
from trainkit.train.schedules import constant

SGD = functools.partial(torch.optim.SGD, lr=1.0)


class Rising(trainkit.Recipe):
    """Each step adds 1 to each weight. `in_block` says whether the layer is a unit of its own."""

    def __init__(self, how, in_block=False, device="cpu"):
        self.how, self.in_block, self.device = how, in_block, device

    def dataset(self, split):
        return torch.ones(3, 1) if split == "train" else None

    def model(self):
        self.layer = nn.Linear(1, 3, bias=False, device=self.device)
        nn.init.zeros_(self.layer.weight)
        if self.how == "mask":
            self.layer.weight.register_hook(lambda gradient: gradient * gradient.new_tensor([[1], [0], [1]]))
        if self.how == "clamp":
            self.layer.register_forward_pre_hook(lambda layer, _: layer.weight.data.clamp_(max=2) is None or None)
        return nn.Sequential(self.layer) if self.in_block else self.layer

    def loss(self, model, batch):
        if self.how == "perturb":
            self.layer.weight.data.add_(0.1).sub_(0.1)
        return -model(batch).sum(1).mean()

    def after_step(self, model):
        if self.how == "after_step":
            self.layer.weight.clamp_(max=2)

    def trained(self, out, **settings):
        trainkit.fit(self, out, SGD, constant, **{"steps": 7, "strategy": "fsdp"} | settings)
        (weight,) = trainkit.load(out, Rising("", self.in_block)).parameters()
        return weight.flatten().tolist()


@pytest.mark.parametrize(
    ("in_block", "precision", "device"), [(False, "fp32", "cpu"), (True, "bf16", "cpu"), (True, "fp32", "cuda")]
)
@on_ranks(2)
def test_a_change_in_the_loss_stops_the_run_and_one_in_after_step_works(tmp_path, in_block, precision, device):
    with pytest.raises(RankMismatch, match=r"the loss changes (0\.)?weight, .* Recipe.after_step"):
        Rising("clamp", in_block).trained(tmp_path / "loss", precision=precision)
    assert Rising("after_step", in_block).trained(tmp_path / "after", precision=precision) == [2, 2, 2]


@on_ranks(2)
def test_a_perturbation_that_is_taken_back_is_left_alone(tmp_path):
    assert Rising("perturb").trained(tmp_path) == pytest.approx([7, 7, 7]) and logged_warnings(tmp_path) == []


@pytest.mark.parametrize(
    ("built_on", "settings", "device"),
    [
        ("cpu", {}, "cpu"),
        ("meta", {"accumulate": 2}, "cpu"),
        ("meta", {"strategy": "ddp"}, "cpu"),
        ("cpu", {"precision": "fp32"}, "cuda"),
    ],
    ids=str,
)
@on_ranks(2)
def test_a_hook_masks_the_gradient(tmp_path, built_on, settings, device):
    assert Rising("mask", True, built_on).trained(tmp_path, **settings) == pytest.approx([7, 0, 7])


class Embedded(Rising):
    def model(self):
        return nn.Embedding(3, 4, max_norm=1 if self.how == "max_norm" else None)

    def loss(self, model, batch):
        return model(batch.long()).mean()

    def after_step(self, model):
        model.weight.mul_((1 / model.weight.norm(dim=1, keepdim=True)).clamp(max=1))


@on_ranks(2)
def test_max_norm_is_refused_and_its_remedy_works(tmp_path):
    with pytest.raises(InputError, match="weight has max_norm"):
        trainkit.fit(Embedded("max_norm"), tmp_path / "refused", strategy="fsdp")
    trainkit.fit(Embedded(""), tmp_path / "mended", strategy="fsdp")
    assert trainkit.load(tmp_path / "mended", Embedded("")).weight.norm(dim=1).max().item() == pytest.approx(1)


@on_ranks(2)
def test_a_scalar_parameter_is_refused_by_name_and_its_remedy_works(tmp_path):
    recipe = Rising("")
    recipe.loss = lambda model, batch: -(model["w"] * batch).mean()
    recipe.model = lambda: nn.ParameterDict({"w": nn.Parameter(torch.tensor(0.0))})
    with pytest.raises(InputError, match=r"FSDP can't shard w, .* shape \(1,\)"):
        trainkit.fit(recipe, tmp_path / "refused", strategy="fsdp")
    recipe.model = lambda: nn.ParameterDict({"w": nn.Parameter(torch.tensor(0.0).reshape(1))})
    trainkit.fit(recipe, tmp_path / "mended", SGD, constant, strategy="fsdp")
    assert trainkit.load(tmp_path / "mended", recipe)["w"].item() == pytest.approx(1)
