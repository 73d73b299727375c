"""`train.accumulate` gives the whole batch's answer, against a loop that is written in plain torch."""

import contextlib
import functools
import math
import random
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.functional import cross_entropy, normalize
from torch.nn.parallel import DistributedDataParallel

import trainkit
from tests.ranks import logged_warnings, metrics, on_ranks, run_on
from trainkit import InputError, Mean, RankMismatch

SGD = functools.partial(torch.optim.SGD, lr=1.0)


def constant(optimizer):
    return torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)


class OneWeight(trainkit.Recipe):
    def __init__(self, loss, samples, start):
        self.of, self.samples, self.start = loss, samples, start

    def dataset(self, split):
        order = next(iter(trainkit.RankSampler(len(self.samples), len(self.samples), rank=0, world_size=1)))
        return [torch.tensor(self.samples[order.index(k)]) for k in range(len(order))] if split == "train" else None

    def model(self):
        return nn.ParameterDict({"w": torch.tensor(self.start)})

    def loss(self, model, batch):
        return self.of(model.w, batch)


def two_means(w, batch):
    """Each row has the counts of the two losses, and the value of each thing that they count."""
    counts, values = batch[:, :2], batch[:, 2:]
    return {str(k): Mean(-(w * counts[:, k] * values[:, k]).sum(), counts[:, k].sum()) for k in range(2)}


def variance(w, x):
    return trainkit.gather(w * x).var(correction=0) / 2


def centred(w, x):
    return -w * (x - Mean(x.sum(), len(x)).reduce()).square().mean()


@pytest.mark.parametrize(
    ("loss", "samples", "start", "expected"),
    [
        (two_means, [[1.0, 9, 1, 1], [9.0, 1, 1, 1]], 0.0, 2),
        (variance, [1.0, 2.0, 4.0, 9.0], 1.0, -8.5),
        (centred, [1.0, 2.0, 4.0, 9.0], 0.0, 9.5),
    ],
    ids=["unlike counts", "gather", "Mean.reduce"],
)
@on_ranks(1, 2)
def test_one_step_of_one_weight(tmp_path, loss, samples, start, expected):
    trainkit.fit(OneWeight(loss, samples, start), tmp_path, SGD, constant, batch_size=len(samples), accumulate=2)
    assert torch.load(tmp_path / "model.pt")["w"].item() == pytest.approx(expected)
    assert logged_warnings(tmp_path) == []


class BatchNormTanh(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).tanh()


class Net(nn.Module):
    def __init__(self, norm):
        super().__init__()
        layers = [nn.BatchNorm1d(6), BatchNormTanh(6)] if norm else [nn.Tanh(), nn.Tanh()]
        blocks = [[nn.Linear(size, 6, bias=False), layer] for size, layer in zip((4, 6), layers)]
        self.first, self.second = (nn.Sequential(*block) for block in blocks)
        self.temperature = nn.Parameter(torch.ones(1))
        self.register_buffer("centre", torch.zeros(6))
        self.register_buffer("rows", torch.zeros(()))


class Cut(trainkit.Recipe):
    """`plain` is the same loss without trainkit, of the microbatches `xs`, each of which BatchNorm sees by itself."""

    def __init__(self, norm=False):
        self.norm, self.calls = norm, 0

    def dataset(self, split):
        return torch.randn(19, 3, 4, generator=torch.Generator().manual_seed(0)) if split == "train" else None

    def model(self):
        return Net(self.norm)

    def output(self, model, x):
        self.calls += 1
        return model.second(model.first(x.flatten(0, 1)))

    def outputs(self, model, xs):
        return torch.cat([self.output(model, x) for x in xs])


class Tokens(Cut):
    def loss(self, model, x):
        chosen = self.output(model, x)[x.flatten(0, 1)[:, 0] > 0]
        return Mean(chosen.sin().sum(), len(chosen))

    def plain(self, model, xs):
        return self.outputs(model, xs)[torch.cat(xs).flatten(0, 1)[:, 0] > 0].sin().sum(1).mean()


class Unlike(Cut):
    def loss(self, model, x):
        output = self.output(model, x)
        chosen = output[x.flatten(0, 1)[:, 0] > 0.5]
        return {"some": Mean(chosen.sin().sum(), len(chosen)), "all": output.cos().mean()}

    def plain(self, model, xs):
        output = self.outputs(model, xs)
        chosen = output[torch.cat(xs).flatten(0, 1)[:, 0] > 0.5]
        return chosen.sin().sum() / max(1, len(chosen)) + output.cos().mean()


class Contrastive(Cut):
    """It finds its own rows by its rank, as many such losses do."""

    def loss(self, model, x):
        output = normalize(self.output(model, x))
        counts = trainkit.all_gather_object(len(output) * (not self.is_filler()))
        targets = torch.arange(len(output), device=output.device) + sum(counts[: trainkit.init().rank])
        logits = output.roll(1, 1) @ trainkit.gather(output).T * model.temperature
        return cross_entropy(logits, targets.clamp(max=logits.shape[1] - 1))

    def is_filler(self):
        return trainkit.comm.context.context.filler

    def plain(self, model, xs):
        output = normalize(self.outputs(model, xs))
        return cross_entropy(output.roll(1, 1) @ output.T * model.temperature, torch.arange(len(output)))


class Between(Cut):
    """A collective lies between its two BatchNorm layers, and its losses have unlike counts."""

    def loss(self, model, x):
        hidden = model.first(x.flatten(0, 1)).tanh()
        output = model.second(hidden * Mean(hidden.square().sum(0), len(hidden)).reduce())
        chosen = output[x.flatten(0, 1)[:, 0] > 0]
        return {"some": Mean(chosen.sin().sum(), len(chosen)), "all": output.cos().mean()}

    def plain(self, model, xs):
        hidden = [model.first(x.flatten(0, 1)).tanh() for x in xs]
        output = torch.cat([model.second(each * torch.cat(hidden).square().mean(0)) for each in hidden])
        chosen = output[torch.cat(xs).flatten(0, 1)[:, 0] > 0]
        return chosen.sin().sum() / len(chosen) + output.cos().mean()


class Centred(Cut):
    """One buffer follows the whole batch, once in a step, and the other counts each microbatch's rows."""

    def loss(self, model, x):
        output = self.output(model, x)
        loss = (output - model.centre).square().mean()
        model.centre = model.centre.lerp(Mean(output.detach().sum(0), len(output)).reduce(), 0.5)
        if trainkit.init().size == self.passes:
            model.rows += x.sum()
        return loss

    def plain(self, model, xs):
        output = self.outputs(model, xs)
        loss = (output - model.centre).square().mean()
        model.centre = model.centre.lerp(output.detach().mean(0), 0.5)
        model.rows += torch.cat(xs).sum() * bool(self.passes)
        return loss


def check(out, recipe, accumulate=3, wrap=None, **settings):
    """The last batch of an epoch has three samples, so ranks get fillers."""
    torch.manual_seed(1)
    model, data = recipe.model().double(), recipe.dataset("train").double()
    with trainkit.main_first():
        if trainkit.init().is_main:
            torch.save(model.state_dict(), out / "start.pt")
    if wrap:
        recipe.wrap = wrap
    sgd = functools.partial(torch.optim.SGD, lr=0.3, momentum=0.5)
    settings = {"batch_size": 8, "epochs": 2, "precision": "fp64", "accumulate": accumulate} | settings
    for stop_at in (2, None):
        trainkit.fit(recipe, out / "run", sgd, constant, weights=out / "start.pt", stop_at=stop_at, **settings)
    calls = recipe.calls

    optimizer, losses = sgd(model.parameters()), []
    sampler = trainkit.RankSampler(data, 8, rank=0, world_size=1)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for batch in sampler:
            optimizer.zero_grad()
            losses.append(recipe.plain(model, data[batch].tensor_split(accumulate)))
            losses[-1].backward()
            optimizer.step()
    torch.testing.assert_close(torch.load(out / "run/model.pt"), dict(model.state_dict()), rtol=0, atol=1e-9)
    assert [loss for _, loss in metrics(out / "run")] == pytest.approx([loss.item() for loss in losses])
    assert logged_warnings(out / "run") == [] or settings.get("virtual_ranks") == 1  # which leaves a rank idle
    return calls


KINDS = pytest.mark.parametrize("kind", [Tokens, Unlike, Contrastive, Between], ids=lambda kind: kind.__name__)


@pytest.mark.parametrize("norm", [False, True], ids=["plain", "BatchNorm"])
@KINDS
@on_ranks(1, 3)
def test_microbatches_give_the_whole_batchs_run(tmp_path, kind, norm):
    check(tmp_path, kind(norm))


SETTINGS = {
    "fsdp": {"strategy": "fsdp"},
    "virtual": {"virtual_ranks": 3},
    "fewer virtual": {"virtual_ranks": 1},
    "skippable": {"sync_bn": "skippable"},
    "small buckets": {"wrap": functools.partial(DistributedDataParallel, bucket_cap_mb=1e-4)},
    "find_unused": {"wrap": functools.partial(DistributedDataParallel, find_unused_parameters=True)},
}


@pytest.mark.exhaustive(
    but=[*(f"Between-{name}-cpu" for name in SETTINGS), "Contrastive-fsdp-cuda", "Between-small buckets-cuda"]
)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", SETTINGS)
@KINDS
@on_ranks(2)
def test_with_other_settings(tmp_path, kind, name, device):
    if name == "fsdp" and kind in (Contrastive, Between) and not hasattr(FSDPModule, "reset_iter_state"):
        with pytest.raises(InputError, match=r"Upgrade torch to 2.14, or set train.accumulate=1"):
            check(tmp_path, kind(norm=True), **SETTINGS[name])
    else:
        check(tmp_path, kind(norm=True), **SETTINGS[name])


@pytest.mark.slow
@on_ranks(2, deadline=300)
def test_compiled(tmp_path):
    from tests.train.test_compiler import without_inductor

    with without_inductor():
        check(tmp_path, Between(norm=True), compile=True)


@on_ranks(1, 2)
def test_a_buffer_follows_the_whole_batch_once_and_a_local_one_each_microbatch(tmp_path):
    recipe = Centred(norm=True)
    recipe.passes = 3 if trainkit.init().size == 1 else 0
    check(tmp_path, recipe)


@pytest.mark.parametrize(("kind", "runs"), [(Tokens, 1), (Unlike, 2)])
@on_ranks(2)
def test_a_loss_with_one_count_is_run_once_and_one_with_unlike_counts_twice(tmp_path, kind, runs):
    assert check(tmp_path, kind(norm=True)) == 6 * 3 * runs


@on_ranks(2)
def test_fp16_runs_it_once_too_and_skips_no_more_updates_than_the_uncut_batch(tmp_path):
    class Long(Tokens):
        def loss(self, model, x):
            mean = super().loss(model, x)
            return Mean(500 * mean.total.float() / 64, 500 * mean.count)

    recipes = {accumulate: Long() for accumulate in (1, 2)}
    for accumulate, recipe in recipes.items():
        trainkit.fit(recipe, tmp_path / str(accumulate), batch_size=8, precision="fp16", accumulate=accumulate)
        assert recipe.calls == 3 * accumulate and not metrics(tmp_path / str(accumulate), "train/skipped_updates")
    assert dict(metrics(tmp_path / "2", "train/grad_norm")) == pytest.approx(
        dict(metrics(tmp_path / "1", "train/grad_norm")), rel=0.01
    )


class Drawing(Cut):
    def loss(self, model, x):
        noise = torch.rand(1, dtype=x.dtype)
        drawn = trainkit.gather(noise).tolist()
        assert len(set(drawn)) == len(drawn) and drawn[trainkit.init().rank] == noise.item()
        return trainkit.gather(self.output(model, x) * torch.rand(())).square().mean()


def train_drawing(out, **settings):
    trainkit.fit(Drawing(), out, batch_size=8, accumulate=2, precision="fp64", drop_last=True, epochs=2, **settings)


def test_each_microbatch_has_draws_of_its_own_which_a_resume_and_virtual_ranks_repeat(tmp_path):
    run_on(2, train_drawing, tmp_path / "whole")
    run_on(2, train_drawing, tmp_path / "parts", stop_at=1)
    run_on(1, train_drawing, tmp_path / "parts", virtual_ranks=2)
    torch.testing.assert_close(*(torch.load(tmp_path / name / "model.pt") for name in ("whole", "parts")))


def penalty(w, x):
    (slope,) = torch.autograd.grad(variance(w, x), w, create_graph=True)
    return slope.square()


def gathers_for_some(w, x):
    return (trainkit.gather(w * x) if 9 in x else w * x).mean()


@pytest.mark.parametrize(
    ("loss", "error", "words"),
    [
        (penalty, InputError, r"test_accumulate.py:\d+.*create_graph=True.*Set train.accumulate=1"),
        (gathers_for_some, RankMismatch, r"(?s)gather +test_accumulate.py:\d+.*microbatches of train.accumulate"),
    ],
)
@on_ranks(1)
def test_what_microbatches_cannot_give_stops_the_first_step(tmp_path, loss, error, words):
    with pytest.raises(error, match=words):
        trainkit.fit(OneWeight(loss, [1.0, 2.0, 4.0, 9.0], 1.0), tmp_path / "cut", batch_size=4, accumulate=2)
    trainkit.fit(OneWeight(loss, [1.0, 2.0, 4.0, 9.0], 1.0), tmp_path / "uncut", batch_size=4)


class Matching(Cut):
    """Each output must match its own row among the gathered ones, as in CLIP."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.generator = kind, torch.Generator()

    def loss(self, model, x):
        output = normalize(self.output(model, x))
        if self.kind == "own generator":
            output = output + torch.rand(output.shape, generator=self.generator)
        if self.kind == "first call only" and self.calls > 1:
            return output.mean()
        rows = trainkit.gather(output)
        rank = torch.distributed.get_rank() if self.kind == "real rank" else trainkit.init().rank
        if self.kind == "neighbours":
            return (rows * rows.roll(1, 0)).mean()
        if self.kind == "drawn negatives":
            return (output * rows[torch.randint(len(rows), (len(output),))]).mean()
        return cross_entropy(5 * output @ rows.T, torch.arange(len(output)) + rank * len(output))


@pytest.mark.parametrize(
    ("kind", "refusal"),
    [
        ("real rank", r"order of the microbatches in gather \(test_accumulate.py:\d+.*trainkit.init\(\) inside"),
        ("own generator", r"gather \(test_accumulate.py:\d+.*got other values.*global generators"),
        ("first call only", r"end of the pass, where it had come to gather \(test_accumulate.py:\d+"),
        ("live rank", None),
        ("neighbours", None),
        ("drawn negatives", None),
    ],
    ids=lambda value: str(value)[:15],
)
@on_ranks(1, 2)
def test_a_loss_that_replay_would_get_wrong_is_stopped(tmp_path, kind, refusal):
    settings = {"batch_size": 8, "drop_last": True, "precision": "fp64"}
    trainkit.fit(Matching(kind), tmp_path / "uncut", **settings)
    with pytest.raises(InputError, match=refusal) if refusal else contextlib.nullcontext():
        trainkit.fit(Matching(kind), tmp_path / "cut", accumulate=2, **settings)
    if kind in ("live rank", "neighbours"):
        assert dict(metrics(tmp_path / "cut")) == pytest.approx(dict(metrics(tmp_path / "uncut")))
    assert (tmp_path / "cut/model.pt").exists() == (refusal is None)


class Eventful(Centred):
    """Its second step isn't finite, and both of its phases make a choice for the whole batch."""

    passes = 0

    def parameters(self, model):
        return {"first": model.first.parameters(), "second": model.second.parameters()}

    def loss(self, model, x):
        return super().loss(model, x * (math.nan if self.global_step == 1 else random.random()))


@on_ranks(1, 2)
def test_a_shared_buffer_and_pythons_draws_follow_the_whole_batch_through_phases_and_a_skipped_step(tmp_path):
    for accumulate in (1, 2):
        out = tmp_path / str(accumulate)
        trainkit.fit(Eventful(), out, SGD, batch_size=8, epochs=2, precision="fp64", skip=1, accumulate=accumulate)
    torch.testing.assert_close(*(torch.load(tmp_path / name / "model.pt") for name in "12"), rtol=0, atol=1e-9)


@on_ranks(1)
def test_a_large_buffer_is_replayed_too(tmp_path):
    recipe = Centred()
    recipe.passes = 0
    with mock.patch("trainkit.checkpoint.rollback.LARGE", 16):
        check(tmp_path, recipe)


def of_each_microbatch(w, x):
    """The ranks agree on it, by a collective that sees only one microbatch."""
    total = torch.stack([x.sum(), x.new_tensor(len(x))]) * (not trainkit.comm.context.context.filler)
    torch.distributed.all_reduce(total)
    return -w * (x - total[0] / total[1]).square().mean()


@pytest.mark.parametrize(("loss", "passed"), [(variance, True), (centred, True), (of_each_microbatch, False)])
@on_ranks(2)
def test_verify_compares_with_the_uncut_batch(tmp_path, loss, passed):
    recipe = OneWeight(loss, [float(k * k) for k in range(30)], 1.0)
    assert trainkit.verify(recipe, out=tmp_path, batch_size=8).passed
    assert trainkit.verify(recipe, out=tmp_path, batch_size=8, accumulate=2).passed is passed
