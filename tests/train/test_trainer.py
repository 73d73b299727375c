import functools
import json

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset

import trainkit
from tests.ranks import logged_warnings, metrics, on_ranks, run_on
from tests.toy import Toy
from trainkit import InputError, Mean, RankMismatch, fit

ADAMW = functools.partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1)


def halving(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


def by_hand(recipe, start, batch_size, epochs, accumulate=1, clip_norm=None, loss=None):
    """The same training in one process, with torch alone. Only the order of samples is trainkit's."""
    model, dataset = recipe.model().double(), recipe.dataset("train")
    model.load_state_dict(start)
    optimizer, losses = ADAMW(model.parameters()), []
    scheduler = halving(optimizer)
    sampler = trainkit.RankSampler(dataset, batch_size, rank=0, world_size=1)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for indices in sampler:
            parts = [part.tolist() for part in torch.tensor(indices).tensor_split(accumulate) if len(part)]
            batches = [recipe.collate([dataset[i] for i in part]) for part in parts]
            batches = [batch | {"x": batch["x"].double(), "y": batch["y"].double()} for batch in batches]
            total = (
                loss(model, batches[0])
                if loss
                else torch.cat([recipe.errors(model, batch) for batch in batches]).mean()
            )
            optimizer.zero_grad()
            if total.requires_grad:
                total.backward()
            if clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            optimizer.step()
            scheduler.step()
            losses.append(total.item())
    return model.state_dict(), losses


def check(recipe, out, batch_size=4, epochs=2, loss=None, **settings):
    torch.manual_seed(1)
    start = recipe.model().double().state_dict()
    with trainkit.main_first():
        if trainkit.init().is_main:
            torch.save(start, out / "start.pt")
    scores = fit(
        recipe,
        out / "run",
        ADAMW,
        halving,
        weights=out / "start.pt",
        batch_size=batch_size,
        epochs=epochs,
        precision="fp64",
        **settings,
    )
    own = {key: settings[key] for key in ("accumulate", "clip_norm") if key in settings}
    expected, losses = by_hand(recipe, start, batch_size, epochs, loss=loss, **own)
    torch.testing.assert_close(torch.load(out / "run/model.pt", weights_only=True), dict(expected), rtol=0, atol=1e-9)
    assert [value for _, value in metrics(out / "run")] == pytest.approx(losses, abs=1e-9)
    assert logged_warnings(out / "run") == []
    return scores


CASES = {
    "5 samples in batches of 4": ({"samples": 5}, {}),
    "2 samples": ({"samples": 2}, {}),
    "a parameter that one rank uses, and one that none does": ({"fault": "rare"}, {}),
    "microbatches of unequal tokens, the last batch too short": ({"samples": 9, "fault": "rare"}, {"accumulate": 3}),
    "clipping, with workers": ({}, {"clip_norm": 0.05, "workers": 2}),
    "fsdp": ({"samples": 5}, {"strategy": "fsdp", "clip_norm": 0.05}),
    "fsdp with minibatches": ({"samples": 9}, {"strategy": "fsdp", "accumulate": 2}),
}


@pytest.mark.parametrize("case", CASES)
@on_ranks(1, 2, 3)
def test_fit_equals_plain_torch(tmp_path, case):
    arguments, settings = CASES[case]
    assert check(Toy(**arguments), tmp_path, **settings)["val/samples"] == 7


class FewTargets(Toy):
    """Only sample 3 has targets. Other ranks run the model and return something empty."""

    def __init__(self, nothing):
        super().__init__(samples=8)
        self.nothing = nothing

    def loss(self, model, batch):
        errors = self.errors(model, batch)[batch["rare"]]
        return {"rare": Mean(errors.sum(), len(errors))} if len(errors) else self.nothing

    def plain(self, model, batch):
        errors = self.errors(model, batch)[batch["rare"]]
        return errors.mean() if len(errors) else torch.zeros(())


@pytest.mark.parametrize("nothing", [0, torch.tensor(0.0), {}, None], ids=repr)
@on_ranks(2)
def test_a_rank_with_no_targets_returns_a_constant(tmp_path, nothing):
    recipe = FewTargets(nothing)
    check(recipe, tmp_path, loss=recipe.plain)


@on_ranks(2)
def test_a_constant_under_fsdp(tmp_path):
    recipe = FewTargets(0)
    check(recipe, tmp_path, batch_size=8, loss=recipe.plain, strategy="fsdp")


class Contrastive(Toy):
    def loss(self, model, batch):
        hidden, output = model(batch["x"])
        return {"pairs": self.pairs(trainkit.gather(hidden)), "first": self.first(output, batch)}

    def plain(self, model, batch):
        hidden, output = model(batch["x"])
        return self.pairs(hidden) + self.first(output, batch)

    def pairs(self, hidden):
        return (hidden @ hidden.T).logsumexp(1).mean()

    def first(self, output, batch):
        return output[batch["size"].cumsum(0) - 1].square().mean()  # a plain mean over this rank's samples


@on_ranks(3)
def test_a_gathered_loss_beside_a_plain_mean(tmp_path):
    recipe = Contrastive(samples=9)
    check(recipe, tmp_path, loss=recipe.plain)


class Wrapped(Toy):
    def wrap(self, module):
        self.wrapped = DistributedDataParallel(module, find_unused_parameters=True)
        return self.wrapped


class Unwrapped(Toy):
    def wrap(self, module):
        return module


@on_ranks(2)
def test_a_recipes_own_wrap(tmp_path):
    check(recipe := Wrapped(fault="rare"), tmp_path)
    assert isinstance(recipe.wrapped, DistributedDataParallel)
    with pytest.raises(InputError, match="neither DDP nor FSDP"):
        fit(Unwrapped(), tmp_path / "other")


class Counted(Toy):
    def wrap(self, module):
        wrapped, self.syncs = super().wrap(module), 0

        def hook(_, bucket):
            self.syncs += bucket.is_last()
            return allreduce_hook(None, bucket)

        wrapped.register_comm_hook(None, hook)
        return wrapped

    def loss(self, model, batch):
        errors = self.errors(model, batch)
        return {"tokens": Mean(errors.sum(), len(errors)), "samples": Mean(errors[0], len(batch["size"]))}


@on_ranks(2)
def test_microbatches_synchronise_once_though_their_counts_are_unlike(tmp_path):
    fit(recipe := Counted(), tmp_path, batch_size=6, accumulate=3, steps=4)
    assert recipe.syncs == 1 + 4  # one pass sets up the buckets
    assert logged_warnings(tmp_path) == []


@on_ranks(2)
def test_a_loss_that_is_not_finite_stops_all_before_the_update(tmp_path):
    samples = list(trainkit.RankSampler(11, 4, rank=1, world_size=2))[2]
    with pytest.raises(InputError, match=rf"(?s)at step 3.*rank 1  loss is nan on samples {samples[0]}\n"):
        fit(Toy(fault="nan"), tmp_path, batch_size=4, checkpoint_every=1)
    assert all(tensor.isfinite().all() for tensor in torch.load(tmp_path / "model.pt").values())


@on_ranks(2)
def test_ranks_in_different_sharded_branches(tmp_path):
    class Forked(Toy):
        def loss(self, model, batch):
            return (model.rare if trainkit.init().rank else model.head)(model.body(batch["x"])).mean()

    with pytest.raises(RankMismatch, match=r'(?s)rank 0 +sharded layer "head".*rank 1 +sharded layer "rare"'):
        fit(Forked(), tmp_path, strategy="fsdp")


class Typed(Toy):
    def loss(self, model, batch):
        self.dtype = (
            model.never(torch.ones(8, device=batch["x"].device)).dtype if not hasattr(self, "dtype") else self.dtype
        )
        return super().loss(model, batch)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@on_ranks(2)
def test_half_precision_learns(tmp_path, strategy):
    for precision, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        out = tmp_path / precision
        fit(
            recipe := Typed(samples=9),
            out,
            ADAMW,
            batch_size=8,
            epochs=30,
            eval_every=0,
            checkpoint_every=0,
            precision=precision,
            strategy=strategy,
            clip_norm=5.0,
        )
        losses = [value for _, value in metrics(out)][::2]
        assert recipe.dtype == dtype and losses[-1] < 0.8 * losses[0]
        scaler = torch.load(out / "checkpoints/step-00000060.pt")["scaler"]
        assert bool(scaler) == (precision == "fp16")


@on_ranks(2)
def test_schedule_evaluation_interval_best_weights_and_trace(tmp_path):
    fit(Toy(), tmp_path, batch_size=4, steps=40, eval_every=15, profile=2)
    rates = [rate for _, rate in metrics(tmp_path, "lr")]
    assert (
        rates[:3] == pytest.approx([1e-3 / 3, 2e-3 / 3, 1e-3]) and rates[21] == pytest.approx(5e-4) and rates[-1] < 1e-5
    )
    errors = dict(metrics(tmp_path, "val/error"))
    assert list(errors) == [15, 30, 40]
    best = torch.load(tmp_path / "checkpoints/step-00000040.pt")["best"]
    assert best["score"] == min(errors.values())
    torch.testing.assert_close(torch.load(tmp_path / "best.pt"), best["model"])
    names = {event.get("name") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    phases = ("data", "loss", "backward", "update", "handshake")
    assert names >= {"aten::addmm", *(f"trainkit: {phase}" for phase in phases)}


class Profiling(Toy):
    def after_step(self, model):
        if self.global_step == 1:
            self.profiler = torch.profiler.profile()
            self.profiler.start()
        elif self.global_step == 3:
            self.profiler.stop()


@on_ranks(2)
def test_a_profiler_of_the_users_may_start_and_stop_inside_a_step(tmp_path):
    recipe = Profiling()
    fit(recipe, tmp_path, batch_size=4, steps=4)
    assert "trainkit: backward" in {event.key for event in recipe.profiler.key_averages()}


class Remembering(torch.optim.SGD):
    """It keeps each gradient without a copy, and adds it to the next."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            gradient = parameter.grad
            if gradient is not None:
                parameter.grad = gradient + self.state[parameter].get("last", 0)
                self.state[parameter]["last"] = gradient
        super().step()


def train_with(optimizer, out):
    """It returns the weights, and whether the gradients lie in one of DDP's buckets."""
    recipe = Toy()
    model = recipe.model
    recipe.model = lambda: vars(recipe).setdefault("built", model())
    fit(recipe, out, functools.partial(optimizer, lr=0.1), batch_size=4, steps=4, precision="fp64")
    memories = {each.grad.untyped_storage().data_ptr() for each in recipe.built.body.parameters()}
    return {name: value.numpy() for name, value in recipe.built.state_dict().items()}, len(memories) == 1


def test_gradients_stay_in_the_buckets_only_where_nothing_can_keep_them(tmp_path):
    assert run_on(2, train_with, torch.optim.SGD, tmp_path / "plain")[0][1]
    (alone, _), (on_two, _) = (run_on(size, train_with, Remembering, tmp_path / str(size))[0] for size in (1, 2))
    torch.testing.assert_close(on_two, alone)


class Endless(IterableDataset):
    def __iter__(self):
        return iter([(torch.tensor([k, 1.0]), torch.tensor(k % 3)) for k in range(7)])


class Streamed(trainkit.Recipe):
    def dataset(self, split):
        return Endless()

    def model(self):
        return nn.ModuleList([nn.Linear(2, 3), nn.Embedding(3, 3, sparse=True)])

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model[0](batch[0]) + model[1](batch[1]), batch[1])


@on_ranks(1, 3)
def test_a_stream_with_sparse_gradients_and_no_score(tmp_path):
    scores = fit(
        recipe := Streamed(),
        tmp_path,
        functools.partial(torch.optim.SGD, lr=0.1),
        batch_size=3,
        epochs=2,
        precision="fp64",
    )
    model = recipe.model().double()
    model.load_state_dict(torch.load(tmp_path / "model.pt"))
    x, y = trainkit.collate(list(Endless()))
    assert scores == {"val/loss": pytest.approx(recipe.loss(model, (x.double(), y)).item(), abs=1e-12)}
    assert [step for step, _ in metrics(tmp_path)] == [1, 2, 3, 4, 5, 6]


@on_ranks(1)
def test_fit_refuses_mistyped_settings(tmp_path):
    with pytest.raises(InputError, match=r"Did you mean train\.epochs"):
        fit(Toy(), tmp_path, epoch=1)
    with pytest.raises(InputError, match="whole number"):
        fit(Toy(), tmp_path, batch_size=2.5)


class SometimesCounted(Toy):
    def loss(self, model, batch):
        errors = self.errors(model, batch)
        return {
            "a rare one": Mean(errors[batch["rare"]].sum(), batch["rare"].sum()),
            "tokens": Mean(errors.sum(), len(errors)),
        }


@on_ranks(2)
def test_a_loss_that_first_counts_in_the_last_microbatch_is_exact(tmp_path):
    seed = next(s for s in range(9) if 3 in next(iter(trainkit.RankSampler(4, 4, seed=s, rank=0, world_size=1)))[2:])
    for accumulate in (1, 2):
        sgd = functools.partial(torch.optim.SGD, lr=0.1)
        fit(
            SometimesCounted(4, norm=False),
            tmp_path / str(accumulate),
            sgd,
            batch_size=4,
            accumulate=accumulate,
            seed=seed,
            precision="fp64",
        )
    torch.testing.assert_close(*(torch.load(tmp_path / name / "model.pt") for name in "12"), rtol=0, atol=1e-12)


class Fragile(Toy):
    def loss(self, model, batch):
        kink = (model.never.bias - model.never.bias.detach()).abs().sqrt().sum()  # 0, with a gradient of NaN
        errors = self.errors(model, batch)
        return Mean(errors.sum() + (kink if self.global_step == 4 else 0), len(errors))


@on_ranks(2)
def test_neither_a_fault_in_evaluation_nor_a_nan_gradient_costs_the_checkpoint(tmp_path):
    settings = {"batch_size": 4, "epochs": 2}
    with pytest.raises(InputError, match="Did you mean val/error"):
        fit(Fragile(), tmp_path, monitor="-eror", **settings)
    assert (tmp_path / "checkpoints/step-00000003.pt").exists()
    with pytest.raises(InputError, match=r"gradient of never\.bias holds NaN at step 5"):
        fit(Fragile(), tmp_path, monitor="-error", checkpoint_every=1, **settings)
    assert torch.load(tmp_path / "model.pt")["never.bias"].isfinite().all()


class Budgeted(Toy):
    def cost(self, split):
        return [len(rows) for rows in self.dataset(split).rows]


@on_ranks(2)
def test_max_cost_ends_batches_and_the_run_still_sees_every_epoch(tmp_path):
    fit(recipe := Budgeted(), tmp_path, batch_size=8, max_cost=15, epochs=3)
    sampler, steps = trainkit.RankSampler(11, 8, cost=recipe.cost("train"), max_cost=15), [0]
    for epoch in range(3):
        sampler.set_epoch(epoch)
        steps.append(steps[-1] + len(sampler))
    assert [step for step, _ in metrics(tmp_path, "val/error")] == steps[1:] and steps[1] > 2


class Counting(torch.utils.data.IterableDataset):
    def __init__(self, *numbers, sharded=False):
        self.numbers, self.sharded = numbers, sharded

    def __iter__(self):
        world = trainkit.init()
        return iter(torch.tensor(self.numbers[world.rank :: world.size] if self.sharded else self.numbers).double())


class Chained(trainkit.Recipe):
    def __init__(self, first_shards, second_shards):
        self.chain = Counting(1, 2, 4, 9, sharded=first_shards) + Counting(3, 5, sharded=second_shards)

    def dataset(self, split):
        return self.chain if split == "train" else None

    def model(self):
        return torch.nn.ParameterList([torch.zeros(())])

    def loss(self, model, batch):
        return -(model[0] * batch).mean()


@on_ranks(2)
def test_a_chain_of_streams(tmp_path):
    def fit(*sharded):
        out = tmp_path / str(sharded)
        trainkit.fit(Chained(*sharded), out, lambda parameters: torch.optim.SGD(parameters, 1.0), batch_size=6)
        return metrics(out, "train/grad_norm")

    assert fit(False, False) == fit(True, True) == [(1, pytest.approx(4))]
    with pytest.raises(trainkit.InputError, match="only some streams"):
        fit(True, False)
