"""`train.virtual_ranks=V` on fewer or more ranks, against a plain run on V real ones."""

import functools
import itertools
import random
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import normalize
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import trainkit
from tests.checkpoint.test_resume import without_timing
from tests.ranks import logged_warnings, on_ranks, run_on
from trainkit import InputError, Mean, RankMismatch

ADAMW = functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-4)


class Rows(torch.utils.data.Dataset):
    """Sample k has 2 + k % 3 rows."""

    def __init__(self, count, bad=()):
        self.count, self.bad = count, bad

    def __len__(self):
        return self.count

    def __getitem__(self, position):
        if position in self.bad:
            raise OSError("a corrupt file")
        x = torch.randn(2 + position % 3, 4, generator=torch.Generator().manual_seed(position))
        return {"x": x + 0.1 * torch.randn(4), "id": position, "size": len(x)}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return (Rows(self.count)[position] for position in range(self.count))


class Centre(nn.Module):
    """Its buffer follows this rank's own batches, and changes the output. The attribute goes with the buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(8))
        self.rows = 0

    def forward(self, x):
        if self.training:
            self.rows += len(x)
            self.centre = self.centre + (x.detach().mean(0) - self.centre) * len(x) / self.rows
        return x - self.centre


class MovingCentre(Centre):
    def forward(self, x):
        if self.training:
            self.centre.data.lerp_(x.detach().mean(0), 0.5)
        return x - self.centre


class Draws(trainkit.Recipe):
    """It draws from every global generator, in the collate, the model and the loss."""

    def __init__(self, layer="", samples=13, bad=(), stream=False, cost=False, weights=False):
        self.layer, self.samples, self.bad, self.stream = layer, samples, bad, stream
        self.has_cost, self.has_weights = cost, weights
        self.calls = 0

    def dataset(self, split):
        count = self.samples if split == "train" else 7
        return Stream(count) if self.stream else Rows(count, self.bad if split == "train" else ())

    def cost(self, split):
        return [1 + k * 5 % 7 for k in range(len(self.dataset(split)))] if self.has_cost else None

    def sample_weights(self, split):
        return [1 + k % 4 for k in range(self.samples)] if self.has_weights else None

    def collate(self, samples):
        samples[0]["x"] += torch.rand(())
        return trainkit.collate(samples, {"x": "cat"})

    def model(self):
        middle = {
            "": nn.Identity,
            "norm": lambda: nn.BatchNorm1d(8),
            "spectral": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
            "centre": Centre,
            "moving": MovingCentre,
        }[self.layer]()
        return nn.Sequential(nn.Linear(4, 8), middle, nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 3))

    def output(self, model, batch):
        self.calls += self.run_split == "train"
        noise = torch.randn_like(batch["x"]) * random.random() * np.random.rand()
        return model(batch["x"] + 0.1 * noise)

    def loss(self, model, batch):
        errors = (self.output(model, batch)[:, 0] - batch["x"].sum(1)).square()
        self.log(rank=trainkit.init().rank, worst=Mean(errors.max(), 1))
        return Mean(errors.sum(), len(errors))


class Plain(Draws):
    def loss(self, model, batch):
        return self.output(model, batch).square().mean()


class UnlikeCounts(Draws):
    """Only sample 3 has the third loss, and a count that is drawn decides the second."""

    def loss(self, model, batch):
        output = self.output(model, batch)
        chosen = output[:, 1][torch.rand(len(output)) < 0.5]
        losses = {"all": Mean(output[:, 0].square().sum(), len(output)), "some": Mean(chosen.abs().sum(), len(chosen))}
        return losses | ({"rare": output[:, 2].mean()} if 3 in batch["id"] else {})


class LateKey(Draws):
    def loss(self, model, batch):
        output = self.output(model, batch)
        return {"all": Mean(output.square().sum(), len(output))} | ({"rare": output.mean()} if 3 in batch["id"] else {})


class Contrastive(Draws):
    def loss(self, model, batch):
        one, other = (normalize(self.output(model, batch)) for _ in range(2))
        wide = other.repeat(1, 1000) / 1000  # its gradient is large enough to be added up before it travels
        keys, names = trainkit.gather((wide, [f"row of {trainkit.init().rank}"] * len(other)))
        self.log(names=len(set(names)), size=trainkit.init().size)
        return Mean((one.repeat(1, 1000) @ keys.T).logsumexp(1).sum() - (one * other).sum(), len(one))


class EveryCollective(Draws):
    def loss(self, model, batch):
        output = self.output(model, batch)
        centre = Mean(output.sum(0), len(output)).reduce()
        classes = trainkit.all_index_reduce(2, (batch["x"][:, 0] > 0).long(), output, "amax")
        scale = trainkit.broadcast(torch.rand(()), src=1) + sum(trainkit.all_gather_object(len(output)))
        trainkit.barrier()
        spread = trainkit.all_reduce((output - centre).square().mean(), "mean")
        return {"spread": spread * scale / 10, "rows": Mean((output @ classes.T).sin().sum(), len(output))}


class Changing(Contrastive):
    def collate(self, samples):
        return super().collate(samples) | {"scale": np.ones(1), "names": ["a", "b"]}

    def loss(self, model, batch):
        batch["scale"] *= 2
        batch["x"] *= batch.pop("scale").item() + len(batch["names"].pop())
        return super().loss(model, batch)


class Teacher(Draws):
    """A pass is stopped while the model is in eval mode."""

    def loss(self, model, batch):
        output, was_training = self.output(model, batch), model.training
        model.eval()
        with torch.no_grad():
            target = trainkit.gather(model(batch["x"])).mean(0)
        model.train(was_training)
        return (output - target).square().mean()


class Adversarial(Draws):
    def loss(self, model, batch):
        x = batch["x"].requires_grad_()
        with torch.enable_grad():
            model(x).square().sum().backward()
        model.zero_grad()
        return Mean(model((x + 0.1 * x.grad.sign()).detach()).square().sum(), len(x))


class Clamped(Draws):
    def loss(self, model, batch):
        output = self.output(model, batch)
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
        return output.square().mean()


class Box:
    def __init__(self, x):
        self.x = x.double()

    def to(self, device):
        return self


class Boxed(Draws):
    def collate(self, samples):
        return Box(super().collate(samples)["x"])

    def loss(self, model, batch):
        batch.x = batch.x + 1
        return model(batch.x).square().mean()


class Pairs(Draws):
    def loss(self, model, batch):
        assert len(batch["id"]) == 2 or self.run_split == "val"
        return super().loss(model, batch)


class Checkpointed(Draws):
    def loss(self, model, batch):
        return checkpoint(model, batch["x"], use_reentrant=False).square().mean()


class Scored(Draws):
    def predict(self, model, batch):
        output = self.output(model, batch)
        centred = output - trainkit.gather(output).mean(0) if self.layer == "norm" else output
        self.log(rows=Mean(len(output), 1))
        return {"id": batch["id"], "rows": list(centred.split(batch["size"].tolist()))}

    def score(self, predictions):
        assert predictions["id"].tolist() == list(range(7))
        return {"loss": torch.cat(predictions["rows"]).flatten().cumsum(0).square().mean() + random.random()}


class Gan(Draws):
    def model(self):
        return nn.ModuleDict({"generator": super().model(), "critic": nn.Sequential(nn.Linear(3, 8), nn.Tanh())})

    def parameters(self, model):
        return {"critic": model.critic.parameters(), "generator": model.generator.parameters()}

    def loss(self, model, batch):
        fake = model.generator(torch.randn_like(batch["x"]))
        if self.run_phase == "generator":
            return -model.critic(fake).mean()
        between = fake.detach().lerp(batch["x"][:, :3], torch.rand_like(fake)).requires_grad_()
        (slope,) = torch.autograd.grad(model.critic(between).sum(), between, create_graph=True)
        return model.critic(fake.detach()).mean() - model.critic(batch["x"][:, :3]).mean() + slope.square().mean()


class Annealed(Draws):
    """`after_step` changes a buffer that every rank reads."""

    def model(self):
        model = super().model()
        model.register_buffer("temperature", torch.ones(()))
        return model

    def loss(self, model, batch):
        return (self.output(model, batch) / model.temperature).square().mean()

    def after_step(self, model):
        model.temperature.data *= 0.9
        self.log(third=model.temperature / 3)


class NotFinite(Draws):
    def loss(self, model, batch):
        loss = super().loss(model, batch)
        return Mean(loss.total * torch.nan, loss.count) if self.global_step == 1 and trainkit.init().rank == 0 else loss


class OwnDdp(Draws):
    """By default DDP gives every rank rank 0's buffers, at each step."""

    def wrap(self, module):
        return DistributedDataParallel(module)


def train(out, kind=Draws, arguments=None, **settings):
    recipe = kind(**arguments or {})
    if isinstance(recipe, Draws):  # its collate is meant to depend on the cut, and so are those buffers
        settings = {"verify": False, "strict": recipe.layer not in ("centre", "moving")} | settings
    trainkit.fit(recipe, out, ADAMW, **{"batch_size": 6, "epochs": 2, "precision": "fp64"} | settings)
    return recipe.calls


def assert_same_run(one, other, atol=1e-9):
    for name in ("model.pt", "ema.pt", "best.pt"):
        if (one / name).exists():
            torch.testing.assert_close(*(torch.load(out / name) for out in (one, other)), rtol=0, atol=atol)
    for line, expected in itertools.zip_longest(without_timing(one), without_timing(other)):
        assert list(line) == list(expected)
        for key, value in expected.items():
            assert line[key] == (value if value is None else pytest.approx(value, rel=atol, abs=atol)), key


# Each epoch's last batch has one sample, so three of the four ranks get fillers.
CASES = {
    "a token mean": (Draws, {}, {}),
    "a plain loss, with EMA and clipping": (Plain, {}, {"ema": 0.5, "clip_norm": 0.1}),
    "synchronised BatchNorm": (Draws, {"layer": "norm"}, {"ema": 0.5}),
    "local BatchNorm": (Draws, {"layer": "norm"}, {"sync_bn": False}),
    "spectral norm": (Draws, {"layer": "spectral"}, {}),
    "a buffer of each rank's own": (Draws, {"layer": "centre"}, {"accumulate": 2}),
    "unlike counts": (UnlikeCounts, {}, {}),
    "unlike counts in microbatches": (UnlikeCounts, {"layer": "norm"}, {"accumulate": 2, "batch_size": 12}),
    "a second count that comes late": (LateKey, {}, {"accumulate": 3, "batch_size": 12}),
    "a second count, with BatchNorm": (LateKey, {"layer": "norm"}, {}),
    "a gather": (Contrastive, {}, {}),
    "a gather in microbatches": (Contrastive, {}, {"accumulate": 2, "batch_size": 12}),
    "every collective": (EveryCollective, {}, {}),
    "activation checkpointing around BatchNorm": (Checkpointed, {"layer": "norm"}, {}),
    "predictions": (Scored, {"cost": True}, {}),
    "predictions with a gather": (Scored, {"layer": "norm"}, {}),
    "two phases": (Gan, {"layer": "norm"}, {}),
    "after_step": (Annealed, {}, {}),
    "weights and cost, with workers": (Draws, {"cost": True, "weights": True}, {"workers": 1, "max_cost": 20}),
    "a stream": (Draws, {"stream": True}, {"accumulate": 2}),
    "a stream with workers": (Draws, {"stream": True}, {"workers": 2}),
    "bad samples": (Draws, {"bad": (0, 2, 3, 5, 8, 11)}, {"skip": 6, "accumulate": 2}),
    "a step that is left out": (NotFinite, {"layer": "centre"}, {"skip": 1}),
    "a DDP that broadcasts buffers": (OwnDdp, {"layer": "moving"}, {}),
    "fsdp": (Scored, {"layer": "spectral"}, {"strategy": "fsdp", "accumulate": 2}),
    "fsdp with a model that needs two rows": (Pairs, {"samples": 16}, {"strategy": "fsdp", "batch_size": 8}),
    "a gather in eval mode": (Teacher, {}, {}),
    "a loss that calls zero_grad": (Adversarial, {"layer": "norm"}, {"eval_every": 0}),
    "a loss that calls zero_grad, without collectives": (Adversarial, {}, {}),
    "a hook that clamps gradients": (Clamped, {}, {}),
    "a batch of the user's class": (Boxed, {"layer": "norm"}, {}),
    "a loss that changes its batch": (Changing, {}, {}),
    "fsdp with unlike counts": (UnlikeCounts, {}, {"strategy": "fsdp", "clip_norm": 0.1}),
}


@pytest.mark.slow
@pytest.mark.exhaustive(
    but=[
        "a token mean",
        "synchronised BatchNorm",
        "a buffer of each rank's own",
        "unlike counts in microbatches",
        "a gather",
        "every collective",
        "predictions with a gather",
        "two phases",
        "after_step",
        "a stream",
        "bad samples",
        "a step that is left out",
        "fsdp with unlike counts",
    ]
)
@pytest.mark.parametrize("case", CASES)
def test_four_virtual_ranks_give_the_run_of_four_real_ones(tmp_path, case):
    kind, arguments, settings = CASES[case]
    run_on(4, train, tmp_path / "real", kind, arguments, **settings)
    for ranks in (1, 2, 3):
        run_on(ranks, train, tmp_path / str(ranks), kind, arguments, virtual_ranks=4, **settings)
        assert_same_run(tmp_path / str(ranks), tmp_path / "real")


def test_without_virtual_ranks_the_same_recipe_differs(tmp_path):
    for ranks in (2, 4):
        run_on(ranks, train, tmp_path / str(ranks))
    with pytest.raises(AssertionError):
        assert_same_run(tmp_path / "2", tmp_path / "4", atol=1e-3)


@pytest.mark.slow
@pytest.mark.exhaustive(but=["synchronised BatchNorm-2", "fsdp-1"])
@pytest.mark.parametrize("virtual", [1, 2])
@pytest.mark.parametrize("case", ["synchronised BatchNorm", "a gather in microbatches", "fsdp", "predictions"])
def test_more_ranks_than_virtual_ones_get_a_warning(tmp_path, case, virtual):
    kind, arguments, settings = CASES[case]
    run_on(virtual, train, tmp_path / "real", kind, arguments, **settings)
    run_on(3, train, tmp_path / "more", kind, arguments, virtual_ranks=virtual, **settings)
    assert_same_run(tmp_path / "more", tmp_path / "real")
    assert sum("leaves nothing to do for rank" in line for line in logged_warnings(tmp_path / "more")) == 1


@pytest.mark.slow
@pytest.mark.exhaustive(but=["fp16-1e-05", "bf16-1e-05"])
@pytest.mark.parametrize(("precision", "atol"), [("fp32", 1e-5), ("bf16", 1e-5), ("fp16", 1e-5)])
def test_every_precision(tmp_path, precision, atol):
    """With the same weights in the backward pass, half precision rounds alike too."""
    kind, samples = (Plain, 12) if precision == "bf16" else (Draws, 13)
    settings = {"precision": precision, "steps": 6}
    run_on(4, train, tmp_path / "real", kind, {"samples": samples}, **settings)
    run_on(3, train, tmp_path / "virtual", kind, {"samples": samples}, virtual_ranks=4, **settings)
    assert_same_run(tmp_path / "virtual", tmp_path / "real", atol)


@pytest.mark.exhaustive(but=["every collective"])
@pytest.mark.parametrize("case", ["a token mean", "every collective", "synchronised BatchNorm", "fsdp"])
def test_on_cuda(tmp_path, case):
    kind, arguments, settings = CASES[case]
    run_on(3, train, tmp_path / "real", kind, arguments, device="cuda", **settings)
    run_on(2, train, tmp_path / "virtual", kind, arguments, device="cuda", virtual_ranks=3, **settings)
    assert_same_run(tmp_path / "virtual", tmp_path / "real")


# ---- What it costs ----


@pytest.mark.parametrize(("kind", "most"), [(Draws, 1), (Plain, 1), (UnlikeCounts, 2)])
def test_a_loss_without_collectives_is_run_once_or_once_more_to_count(tmp_path, kind, most):
    (calls,) = run_on(1, train, tmp_path, kind, virtual_ranks=4, steps=3)
    assert 3 * 4 <= calls <= 3 * 4 * most


class ManyNorms(Draws):
    def model(self):
        return nn.Sequential(nn.Linear(4, 4), *(nn.BatchNorm1d(4) for _ in range(self.samples // 4)))


@pytest.mark.parametrize(("samples", "lines"), [(7, 0), (24, 1)])
def test_one_line_says_what_many_collectives_cost(tmp_path, samples, lines):
    run_on(2, train, tmp_path, ManyNorms, {"samples": samples}, virtual_ranks=4)
    told = [line for line in (tmp_path / "train.log").read_text().splitlines() if "times as long" in line]
    assert len(told) == lines and all("train.sync_bn=false" in line for line in told)


class Slow(Draws):
    def loss(self, model, batch):
        time.sleep(0.03)
        return super().loss(model, batch)


@pytest.mark.slow
def test_a_rank_that_plays_more_virtual_ranks_is_not_called_slow(tmp_path):
    run_on(2, train, tmp_path, Slow, virtual_ranks=3, steps=20, eval_every=0)
    assert logged_warnings(tmp_path) == []


class OutOfMemory(Draws):
    def loss(self, model, batch):
        loss = super().loss(model, batch)
        if len(batch["id"]) > 1 and self.run_split == "train" and trainkit.init().rank == 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return loss


@pytest.mark.parametrize("layer", ["centre", "norm"])
def test_running_out_of_memory_cuts_the_batch_as_on_real_ranks(tmp_path, layer):
    run_on(4, train, tmp_path / "real", OutOfMemory, {"layer": layer}, accumulate="auto")
    run_on(3, train, tmp_path / "virtual", OutOfMemory, {"layer": layer}, accumulate="auto", virtual_ranks=4)
    assert_same_run(tmp_path / "virtual", tmp_path / "real")
    assert "cut into 2 microbatches" in (tmp_path / "virtual/train.log").read_text()


# ---- What is refused ----


class Raw(Draws):
    def loss(self, model, batch):
        dist.all_reduce(torch.ones(1))
        return super().loss(model, batch)


class Penalty(Draws):
    def loss(self, model, batch):
        x = batch["x"].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().mean()


class Shards(Draws):
    def dataset(self, split):
        stream = Stream(8)
        stream.sharded = True
        return stream


class Forgetful(Draws):
    def loss(self, model, batch):
        output = self.output(model, batch)
        return (trainkit.gather(output) if self.calls <= 2 else trainkit.all_reduce(output.sum())).mean()


class Searching(Draws):
    def wrap(self, module):
        return DistributedDataParallel(module, find_unused_parameters=True)


REFUSED = {
    "raw": (Raw, "", {}, r"torch.distributed.*can't see the 4 virtual ranks. Call trainkit's gather"),
    "fsdp": (Draws, "norm", {"strategy": "fsdp"}, r'SyncBatchNorm "1" \(test_virtual_ranks.py:\d+.*strategy=ddp'),
    "skippable": (Draws, "norm", {"sync_bn": "skippable"}, r"sync_bn=skippable doesn't allow. Set train.sync_bn=true"),
    "second derivatives": (Penalty, "norm", {}, r"test_virtual_ranks.py:\d+.*create_graph=True.*Run on 4 ranks"),
    "shards": (Shards, "", {}, r"shards itself.*Let every rank read the whole stream"),
    "another course": (Forgetful, "", {}, r"all_reduce.*where it had come to gather.*must do the same each time"),
    "find_unused_parameters": (Searching, "", {}, "Drop these from Recipe.wrap"),
}


@pytest.mark.parametrize("case", REFUSED)
@on_ranks(2)
def test_what_virtual_ranks_cannot_do_is_refused_with_a_remedy(tmp_path, case):
    kind, layer, settings, words = REFUSED[case]
    with pytest.raises(InputError, match=words):
        train(tmp_path, kind, {"layer": layer}, virtual_ranks=4, **settings)


@pytest.mark.slow
@pytest.mark.exhaustive(but=["raw", "second derivatives", "shards", "fsdp", "skippable"])
@pytest.mark.parametrize("case", [case for case in REFUSED if case not in ("another course", "find_unused_parameters")])
def test_nothing_is_refused_where_each_rank_is_one_virtual_rank(tmp_path, case):
    kind, layer, settings, _ = REFUSED[case]
    settings = settings | {"strict": case != "raw"}  # which counts the last batch's filler
    for name, virtual in (("real", None), ("virtual", 2)):
        run_on(2, train, tmp_path / name, kind, {"layer": layer}, virtual_ranks=virtual, **settings)
    assert_same_run(tmp_path / "virtual", tmp_path / "real", atol=0)


@on_ranks(1)
def test_a_raw_collective_is_refused_in_one_process_too(tmp_path):
    with pytest.raises(InputError, match="can't see the 2 virtual ranks"):
        train(tmp_path, Raw, virtual_ranks=2)


class OneRankGathers(Draws):
    def loss(self, model, batch):
        if trainkit.init().rank == 2:
            trainkit.gather(batch["x"])
        return super().loss(model, batch)


@on_ranks(1, 3)
def test_virtual_ranks_in_different_collectives_are_named(tmp_path):
    table = r"ranks 0-1, 3 +the end of Recipe.loss\n +rank 2 +gather +test_virtual_ranks.py:\d+"
    with pytest.raises(RankMismatch, match=table):
        train(tmp_path, OneRankGathers, virtual_ranks=4)


@on_ranks(1)
def test_after_step_may_read_buffers_only_if_they_are_equal(tmp_path):
    train(tmp_path / "equal", Annealed, {"layer": "spectral"}, virtual_ranks=2)
    assert logged_warnings(tmp_path / "equal") == []
    with pytest.raises(RankMismatch, match=r'"1.centre" differs'):
        train(tmp_path / "own", Annealed, {"layer": "centre"}, virtual_ranks=2, strict=True, verify=False)


class Balancing(Draws):
    """As a mixture of experts does, it counts in a buffer, and moves a bias by the counts."""

    def model(self):
        model = super().model()
        model.register_buffer("load", torch.zeros(3, dtype=torch.int64))
        return model

    def loss(self, model, batch):
        output = self.output(model, batch)
        model.load += output.argmax(1).bincount(minlength=3)
        return output.square().mean()

    def after_step(self, model):
        model[-1].bias -= 0.01 * trainkit.all_reduce(model.load)


@on_ranks(1)
def test_a_count_that_after_step_only_reads_stops_the_run(tmp_path):
    with pytest.raises(RankMismatch, match='"load" differs'):
        train(tmp_path, Balancing, virtual_ranks=3)


# ---- Resuming ----


def test_a_run_of_real_ranks_goes_on_with_as_many_virtual_ones(tmp_path):
    run_on(4, train, tmp_path / "whole")
    run_on(4, train, tmp_path / "parts", stop_at=2)
    run_on(1, train, tmp_path / "parts", virtual_ranks=4, stop_at=3)
    run_on(4, train, tmp_path / "parts", stop_at=4)
    run_on(3, train, tmp_path / "parts", virtual_ranks=4)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


@on_ranks(2)
def test_the_number_of_virtual_ranks_belongs_to_the_run(tmp_path):
    train(tmp_path / "virtual", virtual_ranks=4, stop_at=1)
    for other in (3, None):
        with pytest.raises(InputError, match=f"train.virtual_ranks was 4, and is now {other}"):
            train(tmp_path / "virtual", virtual_ranks=other)
    train(tmp_path / "real", stop_at=1)
    with pytest.raises(InputError, match=r"number of ranks was 2, and train.virtual_ranks is 4"):
        train(tmp_path / "real", virtual_ranks=4)


class NoDraws(Draws):
    def loss(self, model, batch):
        return model[0](batch["x"]).square().mean()


@pytest.mark.parametrize(("kind", "ranks", "lines"), [(Draws, 1, 1), (Draws, 2, 0), (NoDraws, 1, 0)])
def test_a_resume_on_other_ranks_offers_virtual_ones_if_the_model_draws(tmp_path, kind, ranks, lines):
    run_on(2, train, tmp_path, kind, stop_at=1)
    run_on(ranks, train, tmp_path, kind)
    assert (tmp_path / "train.log").read_text().count("With train.virtual_ranks=2") == lines


@pytest.mark.parametrize(("ranks", "warnings"), [(1, 1), (2, 0)])
def test_virtual_ranks_that_come_too_late_get_a_warning(tmp_path, ranks, warnings):
    run_on(2, train, tmp_path, stop_at=1)
    run_on(ranks, train, tmp_path, stop_at=2)
    run_on(1, train, tmp_path, virtual_ranks=2)
    assert sum("can't take those steps back" in line for line in logged_warnings(tmp_path)) == warnings
