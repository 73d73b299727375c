"""Models that are built in half precision, and FSDP's gathering in it."""

import functools

import pytest
import torch
from torch import nn

import trainkit
from tests.ranks import logged_warnings, metrics, on_ranks
from trainkit.train.schedules import constant

ADAMW = functools.partial(torch.optim.AdamW, lr=1e-5, weight_decay=0.0)
STEPS = {"batch_size": 8, "epochs": 6, "eval_every": 0}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))
        self.frozen = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.BatchNorm1d(8)).requires_grad_(False)
        self.last = nn.Sequential(nn.GroupNorm(2, 8), nn.Linear(8, 8))
        self.router = nn.Linear(8, 1)

    def forward(self, x):
        hidden = self.last(self.frozen(self.first(x).float()).float())
        with torch.autocast(x.device.type, enabled=False):
            return self.router(hidden.float())


class Stored(trainkit.Recipe):
    """Its weights are those of a bfloat16 file, whatever `dtype` it is built in."""

    def __init__(self, dtype):
        self.dtype = dtype

    def dataset(self, split):
        return torch.randn(8, 4)

    def model(self):
        return Net().bfloat16().to(self.dtype)

    def loss(self, model, batch):
        self.seen = model.router.weight.dtype
        return (model(batch) - 1).square().mean()

    def after_eval(self, model, scores):
        self.sample = model(torch.ones(2, 4, device=trainkit.init().device, dtype=self.dtype))


def trained(out, recipe, **settings):
    trainkit.fit(recipe, out, ADAMW, constant, **STEPS | settings)
    return torch.load(out / "model.pt")


@pytest.mark.parametrize(("strategy", "device"), [("ddp", "cpu"), ("fsdp", "cpu"), ("fsdp", "cuda")])
@on_ranks(2)
def test_half_precision_weights_train_as_float32_ones_do(tmp_path, strategy, device):
    half = trained(tmp_path / "half", recipe := Stored(torch.bfloat16), precision="bf16", strategy=strategy)
    full = trained(tmp_path / "full", Stored(torch.float32), precision="bf16", strategy=strategy)
    for name in ("first.0.weight", "last.1.weight", "router.weight"):
        assert half[name].dtype == torch.float32 and (half[name] != half[name].bfloat16()).float().mean() > 0.9
        torch.testing.assert_close(half[name], full[name], rtol=0, atol=1e-7)
    assert half["frozen.1.weight"].dtype == torch.bfloat16 and recipe.sample.isfinite().all()
    assert recipe.seen == (torch.bfloat16 if strategy == "fsdp" else torch.float32)
    assert "float32 master weights" in (tmp_path / "half/train.log").read_text()
    assert "master weights" not in (tmp_path / "full/train.log").read_text()
    assert logged_warnings(tmp_path / "half") == []


@pytest.mark.parametrize(("strategy", "device"), [("ddp", "cpu"), ("fsdp", "cpu"), ("ddp", "cuda")])
@on_ranks(2)
def test_bf16_true_keeps_no_float32_copy(tmp_path, strategy, device):
    weights = trained(tmp_path / "true", Stored(torch.float32), precision="bf16-true", strategy=strategy)
    trained(tmp_path / "fp32", Stored(torch.float32))
    state = torch.load(tmp_path / "true/checkpoints/step-00000006.pt")["optimizer"]["state"]
    assert {weights[name].dtype for name, _ in Net().named_parameters()} == {torch.bfloat16}
    assert {each["exp_avg"].dtype for each in state.values()} == {torch.bfloat16}
    assert metrics(tmp_path / "true")[0][1] == pytest.approx(metrics(tmp_path / "fp32")[0][1], rel=0.03)
    assert logged_warnings(tmp_path / "true") == []


class Plain(Stored):
    def model(self):
        return nn.Linear(4, 1).to(self.dtype)

    def loss(self, model, batch):
        return model(batch.to(self.dtype)).square().mean()

    def after_eval(self, model, scores):
        pass


class Ones(Plain):
    def dataset(self, split):
        return torch.ones(4, 1)

    def model(self):
        layer = nn.Linear(1, 1, bias=False, dtype=self.dtype)
        nn.init.ones_(layer.weight)
        return layer

    def loss(self, model, batch):
        return -model(batch.to(self.inputs)).mean()


@pytest.mark.parametrize(
    ("dtype", "inputs", "strategy", "device"),
    [
        (torch.bfloat16, torch.bfloat16, "ddp", "cpu"),
        (torch.float16, torch.float32, "ddp", "cpu"),
        (torch.bfloat16, torch.float32, "fsdp", "cpu"),
        (torch.bfloat16, torch.bfloat16, "fsdp", "cuda"),
    ],
)
@on_ranks(2)
def test_small_updates_reach_half_precision_weights_under_fp32(tmp_path, dtype, inputs, strategy, device):
    recipe = Ones(dtype)
    recipe.inputs = inputs
    sgd = functools.partial(torch.optim.SGD, lr=0.001)
    scores = trainkit.fit(recipe, tmp_path / "run", sgd, constant, steps=100, eval_every=0, strategy=strategy)
    assert trainkit.evaluate(recipe, tmp_path / "run", out=tmp_path / "eval") == pytest.approx(scores)
    assert torch.load(tmp_path / "run/model.pt")["weight"].item() == pytest.approx(1.1, abs=1e-5)
    assert logged_warnings(tmp_path / "run") == []


class Mixed(Plain):
    """It has layers that read their children's weights, frozen ones, and a head that was built in float32."""

    def model(self):
        layers = [nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True) for _ in range(2)]
        layers[1].requires_grad_(False)
        half = nn.ModuleDict({"layers": nn.Sequential(*layers), "rnn": nn.GRU(4, 4, batch_first=True)})
        return nn.ModuleDict({"body": half.to(self.dtype), "head": nn.Linear(4, 1)})

    def loss(self, model, batch):
        hidden, _ = model.body.rnn(model.body.layers(batch[:, None].to(self.dtype)))
        return model.head(hidden.float()).square().mean()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@on_ranks(2)
def test_under_fp32_the_passes_run_as_the_model_was_built(tmp_path, strategy):
    weights = trained(tmp_path, Mixed(torch.bfloat16), strategy=strategy)
    assert weights["body.layers.0.linear1.weight"].dtype == torch.float32
    assert weights["body.layers.1.linear1.weight"].dtype == torch.bfloat16
    assert metrics(tmp_path)[-1][1] <= metrics(tmp_path)[0][1] and logged_warnings(tmp_path) == []


@on_ranks(1)
def test_the_layers_that_cast_their_weights_can_be_compiled(tmp_path):
    class Compiled(Stored):
        def model(self):
            model = super().model()
            model.compile(backend="aot_eager")
            return model

    updates = {}  # with SGD, since Adam would turn the rounding of a tiny gradient into a whole step
    for name, kind in (("compiled", Compiled), ("eager", Stored)):
        sgd = functools.partial(torch.optim.SGD, lr=1.0)
        trainkit.fit(
            kind(torch.bfloat16), tmp_path / name, sgd, constant, batch_size=8, precision="bf16", sync_bn=False
        )
        updates[name] = torch.load(tmp_path / name / "model.pt")["last.0.weight"] - 1
    assert (updates["compiled"] - updates["eager"]).norm() < 0.1 * updates["eager"].norm()  # bfloat16 rounds


class Normed(Plain):
    def model(self):
        norms = [
            getattr(place, name)
            for place in (nn.utils, nn.utils.parametrizations)
            for name in ("weight_norm", "spectral_norm")
        ]
        return nn.Sequential(*(norm(nn.Linear(4, 4, bias=False)) for norm in norms)).to(self.dtype)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@on_ranks(2)
def test_half_precision_layers_under_weight_and_spectral_norm_train(tmp_path, device):
    weights = trained(tmp_path / "half", Normed(torch.bfloat16))
    trained(tmp_path / "full", Normed(torch.float32))
    assert metrics(tmp_path / "half")[0][1] == pytest.approx(metrics(tmp_path / "full")[0][1], rel=0.05)
    for name in (
        "0.weight_v",
        "1.weight_orig",
        "2.parametrizations.weight.original1",
        "3.parametrizations.weight.original",
    ):
        assert not weights[name].equal(weights[name].bfloat16().float())
