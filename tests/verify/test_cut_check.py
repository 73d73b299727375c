"""`train.verify` stops a loss that depends on the cut, leaves sound ones alone, and leaves no trace."""

import collections
import functools
import itertools
import logging
import random
import re
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset

import trainkit
from tests.ranks import logged_warnings, metrics, on_ranks, run_on
from tests.train.test_accumulate import SGD, OneWeight, constant
from trainkit import InputError, Local, Mean, fit

ACCUSED = r"(?s)depends on how the batch is cut.*trainkit\.Mean.*trainkit\.Local"
needs_2_14 = pytest.mark.skipif(torch.__version__ < "2.14", reason="FSDP can't leave a pass, and groups have no hooks")
STRATEGIES = pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=needs_2_14)])
PASSES = collections.Counter()  # a global, which the check leaves alone, since no result depends on it


def log_of(out):
    trainkit.barrier()
    return (out / "train.log").read_text()


def weight_of(out):
    trainkit.barrier()
    return torch.load(out / "model.pt")["w"].item()


def masked_mean(w, x):
    return -(w * x)[x > 0].mean()


def raw_gather(w, x):
    rows = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(rows, (w * x).detach())
    rows[dist.get_rank()] = w * x
    return -torch.cat(rows).mean()


MASKED = [[4.0, 0, 0], [1.0, 1, 1]]
ONE_WEIGHT = {  # each wrong loss, its samples, the remedy that its error names, and one process's weight
    "masked": (masked_mean, MASKED, lambda w, x: Mean(-(w * x).sum(), (x > 0).sum()), 1.75),
    "summed": (lambda w, x: -(w * x).sum(), [1.0, 3.0], lambda w, x: trainkit.all_reduce(-(w * x).sum()), 4),
    "raw gather": (raw_gather, [1.0, 3.0], lambda w, x: -trainkit.gather(w * x).mean(), 2),
}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", ONE_WEIGHT)
@on_ranks(2)
def test_a_wrong_loss_stops_before_its_first_update_and_the_remedy_is_right(tmp_path, name, device):
    wrong, samples, mended, expected = ONE_WEIGHT[name]
    with pytest.raises(InputError, match=ACCUSED) as caught:
        fit(OneWeight(wrong, samples, 0.0), tmp_path, SGD, constant, batch_size=2)
    assert re.match(r"'loss' of OneWeight.loss \(test_accumulate.py:\d+\).*differ by \d+\.\d%", str(caught.value))
    assert not (tmp_path / "model.pt").exists()
    fit(OneWeight(mended, samples, 0.0), tmp_path, SGD, constant, batch_size=2)
    assert weight_of(tmp_path) == pytest.approx(expected) and "train.verify" not in log_of(tmp_path)


MEANT = {  # what to put around the loss, the settings, and the number of warnings
    "tensor": (Local, {}, 0),
    "in a dict": (lambda loss: {"a": Local(loss)}, {}, 0),
    "around a dict": (lambda loss: Local({"a": Mean(loss, 1)}), {}, 0),
    "not verified": (lambda loss: loss, {"verify": False}, 0),
    "not strict": (lambda loss: loss, {"strict": False}, 1),
}


@pytest.mark.parametrize("name", MEANT)
@on_ranks(2)
def test_a_loss_that_is_meant_to_be_local_trains_as_the_bare_one(tmp_path, name):
    wrap, settings, warnings = MEANT[name]
    fit(OneWeight(lambda w, x: wrap(masked_mean(w, x)), MASKED, 0.0), tmp_path, SGD, constant, **settings)
    assert weight_of(tmp_path) == 2.5 and len(logged_warnings(tmp_path)) == warnings


@on_ranks(2)
def test_both_forms_pass_over_a_local_term_and_check_the_others(tmp_path):
    def recipe(other):
        samples = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))
        samples[:, 0] = 1
        return OneWeight(lambda w, x: {"a": Local(masked_mean(w, x)), "b": other(w, x)}, samples.tolist(), 1.0)

    assert trainkit.verify(recipe(lambda w, x: (w * x).sin().mean()), out=tmp_path / "sound").passed
    assert not trainkit.verify(recipe(masked_mean), out=tmp_path / "long").passed
    with pytest.raises(InputError, match=r"^'b' of"):
        fit(recipe(masked_mean), tmp_path / "short", batch_size=8)


class Tagger(trainkit.Recipe):
    """Token ids of unequal lengths, with dropout and BatchNorm."""

    def __init__(self, of, samples=32, dtype=torch.float32):
        self.of, self.samples, self.dtype = of, samples, dtype

    def dataset(self, split):
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(1, 20, (self.samples, 12), generator=generator)
        lengths = torch.randint(2, 13, (self.samples, 1), generator=generator)
        return list(tokens * (torch.arange(12) < lengths)) if split == "train" else None

    def model(self):
        blocks = [nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.2)) for _ in range(2)]
        return nn.Sequential(nn.Embedding(20, 16), *blocks, nn.Linear(16, 20)).to(self.dtype)

    def loss(self, model, batch):
        PASSES[self.run_mode] += 1
        return self.of(self, model(batch).float().transpose(1, 2), batch)


def local_tokens(recipe, logits, tokens):
    return F.cross_entropy(logits, tokens, ignore_index=0, reduction="none").sum() / (tokens > 0).sum()


def all_tokens(recipe, logits, tokens):
    return Mean(F.cross_entropy(logits, tokens, ignore_index=0, reduction="none").sum(), (tokens > 0).sum())


SETTINGS = {
    "ddp": {},
    "fsdp": {"strategy": "fsdp"},
    "bf16": {"precision": "bf16"},
    "fp16": {"precision": "fp16"},
    "fp64": {"precision": "fp64"},
    "bf16-true": {"precision": "bf16-true"},
    "fsdp bf16": {"strategy": "fsdp", "precision": "bf16"},
    "local BatchNorm": {"sync_bn": False},
    "accumulate": {"accumulate": 2},
    "virtual": {"virtual_ranks": 4},
    "exact": {"virtual_ranks": 2, "exact": True},
    "fsdp virtual": {"strategy": "fsdp", "virtual_ranks": 4, "sync_bn": False},
    "workers": {"workers": 1},
}


@pytest.mark.exhaustive(but=[*(f"{name}-cpu" for name in SETTINGS), "ddp-cuda", "fsdp bf16-cuda"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", SETTINGS)
@on_ranks(2)
def test_each_setting_stops_the_wrong_loss_and_gives_the_sound_one_the_same_bits(tmp_path, name, device):
    settings = {"batch_size": 8, "steps": 2, **SETTINGS[name]}
    with pytest.raises(InputError, match=ACCUSED):
        fit(Tagger(local_tokens), tmp_path / "wrong", **settings)
    for verify in (True, False):
        fit(Tagger(all_tokens), tmp_path / str(verify), verify=verify, **settings)
    assert "train.verify" not in log_of(tmp_path / "True")
    torch.testing.assert_close(*(torch.load(tmp_path / run / "model.pt") for run in ("True", "False")), rtol=0, atol=0)


@on_ranks(2)
def test_it_costs_six_passes_for_a_sound_loss_and_at_most_twelve_and_none_on_a_resume(tmp_path):
    def passes(of, out, **settings):
        PASSES.clear()
        fit(Tagger(of), tmp_path / out, batch_size=8, strict=False, **settings)
        return max(trainkit.all_gather_object(PASSES["verify"]))

    assert passes(all_tokens, "sound", stop_at=1) == 6
    assert passes(all_tokens, "sound") == 0
    assert 6 <= passes(local_tokens, "wrong") <= 12


def train_masked(out, **settings):
    try:
        fit(Tagger(local_tokens), out, batch_size=8, **settings)
    except InputError as error:
        return str(error)


@pytest.mark.parametrize(("ranks", "settings"), [(2, {}), (1, {"accumulate": 2})])
def test_an_uncut_run_is_checked_when_a_resume_first_cuts_it(tmp_path, ranks, settings):
    assert run_on(1, train_masked, tmp_path, stop_at=2) == [None]
    assert all(re.search(ACCUSED, error) for error in run_on(ranks, train_masked, tmp_path, **settings))
    assert run_on(1, train_masked, tmp_path) == [None] and len(metrics(tmp_path)) == 4


def times_stored_size(recipe, logits, tokens):
    total = F.cross_entropy(logits, tokens, ignore_index=0, reduction="sum")
    return total * getattr(recipe, "size", 1) / trainkit.all_reduce((tokens > 0).sum())


@pytest.mark.parametrize(
    ("stores", "samples", "accumulate", "is_sound"),
    [(True, 32, 1, True), (False, 32, 1, False), (True, 32, 2, False), (True, 27, 1, False)],
    ids=["equal shares", "no size", "microbatches", "unequal shares"],
)
@on_ranks(2)
def test_a_count_of_all_ranks_over_a_stored_size(tmp_path, stores, samples, accumulate, is_sound):
    recipe = Tagger(times_stored_size, samples)
    setattr(recipe, "size" if stores else "layers", trainkit.init().size)
    if is_sound:
        fit(recipe, tmp_path / "stored", batch_size=8)
        fit(Tagger(all_tokens), tmp_path / "mean", batch_size=8)
        trainkit.barrier()
        assert dict(metrics(tmp_path / "stored")) == pytest.approx(dict(metrics(tmp_path / "mean")), rel=1e-4)
    else:
        with pytest.raises(InputError, match=ACCUSED):
            fit(recipe, tmp_path, batch_size=8, accumulate=accumulate)


@on_ranks(1)
def test_microbatches_on_one_rank_find_a_gather_that_only_several_ranks_make(tmp_path):
    def variance(w, x):
        return (trainkit.gather(w * x) if dist.get_world_size() > 1 else w * x).var()

    with pytest.raises(InputError, match=ACCUSED):
        fit(OneWeight(variance, [1.0, 2.0, 4.0, 9.0], 1.0), tmp_path, batch_size=4, accumulate=2)


class Meter:
    __slots__ = ("total",)

    def __init__(self):
        self.total = 0.0


class Stateful(Tagger):
    """Its loss changes all that a loss can reach."""

    def __init__(self):
        super().__init__(all_tokens)
        self.calls, self.queue, self.meter, self.sizes = 0, collections.deque(maxlen=3), Meter(), np.zeros(2)
        self.generators = [torch.Generator(), np.random.default_rng(0), random.Random(0)]
        self.average = torch.zeros(())
        self.boxes = np.array([np.zeros((2, 4)), np.zeros((3, 4))], dtype=object)

    def model(self):
        model = super().model()
        model.register_buffer("seen", torch.zeros(()))
        model[0].requires_grad_(False)
        model[-1].register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
        model[-1].register_forward_pre_hook(lambda _, inputs: inputs[0] * 2, prepend=True)
        return model

    def loss(self, model, batch):
        if not hasattr(model, "is_initialised"):
            model.is_initialised = True
            model[-1].register_forward_pre_hook(lambda _, inputs: inputs[0].tanh())
            model[-1].bias.data.add_(1)
            model[-1].weight.register_hook(lambda gradient: gradient * 0.5)
        model[0].weight.data = model[0].weight.data * 0.9
        model.seen += 1
        self.calls += 1
        self.queue.append(self.calls)
        self.sizes += 1
        self.average.add_(1)
        self.meter.total += torch.rand((), generator=self.generators[0]).item()
        self.meter.total += self.generators[1].random() + self.generators[2].random()
        self.writer.add_text("mode", self.run_mode)
        logging.getLogger("trainkit").info(f"train.{self.run_mode}")
        self.log(calls=self.calls, draw=random.random() + np.random.rand() + torch.rand(()).item())
        mean = super().loss(model, batch)
        return Mean(mean.total * sum(self.queue), mean.count)

    def facts(self):
        return self.calls, list(self.queue), self.meter.total, self.sizes.tolist(), self.average.item()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@on_ranks(2)
def test_it_leaves_no_trace(tmp_path, device):
    recipes = {verify: Stateful() for verify in (True, False)}
    for verify, recipe in recipes.items():
        fit(recipe, tmp_path / str(verify), batch_size=8, verify=verify)
    assert "train.verify" not in log_of(tmp_path / "True")
    assert recipes[True].facts() == recipes[False].facts() and recipes[True].calls == 4
    torch.testing.assert_close(*(torch.load(tmp_path / run / "model.pt") for run in ("True", "False")), rtol=0, atol=0)
    for key in ("train/loss", "train/calls", "train/draw"):
        assert metrics(tmp_path / "True", key) == metrics(tmp_path / "False", key)
    assert not any(b"verify\x42" in path.read_bytes() for path in (tmp_path / "True").glob("**/events.*"))


def with_state_outside(kind):
    calls, generator = [], np.random.default_rng(0)
    projection = functools.cache(lambda: torch.randn(20, 20))

    class Outside(Tagger):
        steps = 0

        def loss(self, model, batch):
            factor = 1
            if kind == "first call" and not calls:
                calls.append(1)
                model[-1].weight.data.mul_(0.1)
            if kind == "class":
                Outside.steps += 1
                factor = Outside.steps
            if kind == "generator":
                factor = generator.uniform(0.5, 1.5)
            logits = model(batch) @ projection() if kind == "cache" else model(batch)
            return factor * logits.square().mean()

    return Outside(None)


@pytest.mark.parametrize("kind", ["first call", "class", "generator", "cache"])
@on_ranks(2)
def test_it_leaves_none_through_closures_classes_or_caches(tmp_path, kind):
    for verify in (True, False):
        fit(with_state_outside(kind), tmp_path / str(verify), SGD, batch_size=8, steps=2, verify=verify)
    trainkit.barrier()
    torch.testing.assert_close(*(torch.load(tmp_path / run / "model.pt") for run in ("True", "False")), rtol=0, atol=0)


def random_mask(recipe, logits, tokens):
    return F.cross_entropy(logits, tokens * (torch.rand(tokens.shape) < 0.3), ignore_index=0)


@on_ranks(2)
def test_a_mean_over_a_random_mask_is_stopped(tmp_path):
    with pytest.raises(InputError, match=ACCUSED):
        fit(Tagger(random_mask), tmp_path, batch_size=8)


def rejecting(recipe, logits, tokens):
    others = torch.randint(20, tokens.shape)
    while (clash := others == tokens).any():
        others[clash] = torch.randint(9, 11, (int(clash.sum()),))
    return F.cross_entropy(logits, others)


def with_a_stored_group(recipe, logits, tokens):
    dist.all_reduce(logits.detach().sum(), group=recipe.group)
    return logits.mean()


def with_a_stored_rank(recipe, logits, tokens):
    rows = logits.mean(2)
    return F.cross_entropy(rows @ trainkit.gather(rows).T, recipe.rank * len(rows) + torch.arange(len(rows)))


@pytest.mark.parametrize("of", [rejecting, with_a_stored_group, with_a_stored_rank], ids=lambda of: of.__name__)
@STRATEGIES
@on_ranks(2)
def test_a_sound_loss_that_is_awkward_to_check_trains(tmp_path, of, strategy):
    recipe = Tagger(of)
    recipe.group, recipe.rank = dist.group.WORLD, dist.get_rank()
    fit(recipe, tmp_path, batch_size=8, steps=2, strategy=strategy)
    trainkit.barrier()
    assert len(metrics(tmp_path)) == 2


@on_ranks(1, 2)
def test_microbatches_may_draw_from_python_and_numpy(tmp_path):
    recipe = Tagger(lambda recipe, logits, tokens: (logits - random.random() - np.random.rand()).square().mean())
    fit(recipe, tmp_path, batch_size=8, accumulate=2)
    assert "train.verify" not in log_of(tmp_path)


@needs_2_14
@on_ranks(3)
def test_virtual_ranks_stand_in_for_many_real_ones(tmp_path):
    with mock.patch("trainkit.train.verify.dealer.MOST_REAL_RANKS", 2):
        with pytest.raises(InputError, match=r"for 2 local batches"):
            fit(Tagger(local_tokens), tmp_path / "wrong", batch_size=12)
        recipe = Tagger(with_a_stored_rank)
        recipe.rank = dist.get_rank()
        fit(recipe, tmp_path / "sound", batch_size=12, drop_last=True)
    assert "aren't the job's" in log_of(tmp_path / "sound")


def out_of_memory_beyond(samples, recipe, logits, tokens):
    if len(tokens) > samples:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return local_tokens(recipe, logits, tokens)


def fails_on_rank_1(recipe, logits, tokens):
    if recipe.run_mode == "verify" and trainkit.init().rank == 1:
        raise KeyError("only here")
    return Mean(trainkit.gather(logits).sum(), 1)


def gumbel(recipe, logits, tokens):
    return F.gumbel_softmax(logits, dim=1)[:, 0].mean()


def rolled(recipe, logits, tokens):
    return (logits * logits.roll(1, 0)).mean()


@pytest.mark.parametrize(
    ("of", "batch_size", "reason"),
    [
        (functools.partial(out_of_memory_beyond, 1), 2, "it met OutOfMemoryError"),
        (fails_on_rank_1, 2, None),  # virtual ranks stand in, and it fails there too
        (gumbel, 8, "random numbers that can't be held still"),
        (rolled, 8, "the samples' order"),
    ],
    ids=["memory", "exception", "draws", "order"],
)
@STRATEGIES
@on_ranks(2)
def test_what_it_cannot_tell_is_one_line_and_the_run_goes_on(tmp_path, of, batch_size, reason, strategy):
    fit(Tagger(of), tmp_path, batch_size=batch_size, steps=2, strategy=strategy)
    (line,) = re.findall("train.verify can't tell.*", log_of(tmp_path))
    assert (reason or "it met KeyError: 'only here'") in line and len(metrics(tmp_path)) == 2


@on_ranks(2)
def test_where_eight_samples_do_not_fit_two_are_tried(tmp_path):
    with pytest.raises(InputError, match="On 2 samples"):
        fit(Tagger(functools.partial(out_of_memory_beyond, 4)), tmp_path, batch_size=8)


@pytest.mark.parametrize("obstacle", ["iterator", "static_graph"])
@on_ranks(2)
def test_it_is_not_made_where_it_would_leave_a_trace(tmp_path, obstacle):
    recipe = Tagger(lambda recipe, logits, tokens: logits.mean() * next(getattr(recipe, "counter", iter([1]))))
    if obstacle == "iterator":
        recipe.counter = itertools.count()
    else:
        recipe.wrap = functools.partial(DistributedDataParallel, static_graph=True)
    fit(recipe, tmp_path, batch_size=8)
    assert re.search(f"train.verify can't tell.*{obstacle}", log_of(tmp_path))
    assert obstacle != "iterator" or next(recipe.counter) == 4


@on_ranks(2)
def test_a_ddp_that_finds_unused_parameters_remembers_none_of_the_checks(tmp_path):
    class Branching(Tagger):
        def wrap(self, module):
            return DistributedDataParallel(module, find_unused_parameters=True)

        def loss(self, model, batch):
            return (model if self.run_mode == "verify" else model[0])(batch).mean()

    fit(Branching(None), tmp_path, batch_size=8)
    assert "train.verify" not in log_of(tmp_path) and len(metrics(tmp_path)) == 4


@on_ranks(1)
def test_an_exception_of_the_users_is_reported_as_ever(tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit(Tagger(lambda *_: 1 / 0), tmp_path, batch_size=8, accumulate=2)


class Once(IterableDataset):
    """A stream that can be read only once."""

    def __init__(self, samples):
        self.samples = iter(samples)

    def __iter__(self):
        return self.samples


@pytest.mark.parametrize("sharded", [False, True])
@on_ranks(2)
def test_a_stream_is_checked_on_its_first_batch_and_loses_nothing(tmp_path, sharded):
    class Streamed(Tagger):
        def dataset(self, split):
            if split == "train":
                stream = Once(super().dataset(split)[trainkit.init().rank :: 2] if sharded else super().dataset(split))
                stream.sharded = sharded
                return stream

    with pytest.raises(InputError, match=ACCUSED):
        fit(Streamed(local_tokens), tmp_path / "wrong", batch_size=8)
    fit(Streamed(all_tokens), tmp_path / "sound", batch_size=8)
    assert "train.verify" not in log_of(tmp_path / "sound") and len(metrics(tmp_path / "sound")) == 4


class Filtered(OneWeight):
    """The sample that the run reads last is None, or negative."""

    def __init__(self, loss, collate, bad):
        super().__init__(loss, [float(k % 7) + 1 for k in range(64)], 0.0)
        self.collate, self.bad = collate, bad

    def dataset(self, split):
        samples = super().dataset(split) or super().dataset("train")
        samples[next(iter(trainkit.RankSampler(64, 64, rank=0, world_size=1)))[-1]] = self.bad
        return samples


def dropping(samples):
    return torch.stack([sample for sample in samples if sample is not None and sample > 0])


def replacing(samples):
    return torch.stack([torch.zeros(()) if sample is None else sample for sample in samples])


def plain(w, x):
    return -(w * x).mean()


@pytest.mark.parametrize("bad", [None, torch.tensor(-1.0)], ids=["None", "filtered"])
@pytest.mark.parametrize("workers", [0, 1])
@on_ranks(2)
def test_a_collate_that_first_drops_a_row_late_stops_there_and_keeps_the_steps_before(tmp_path, bad, workers):
    with pytest.raises(InputError, match=ACCUSED):
        fit(Filtered(plain, dropping, bad), tmp_path, SGD, constant, batch_size=8, workers=workers)
    trainkit.barrier()
    assert len(metrics(tmp_path)) == 7
    mended = Filtered(lambda w, x: Mean(-(w * x).sum(), len(x)), dropping, bad)
    fit(mended, tmp_path, SGD, constant, batch_size=8)
    rows = torch.tensor(mended.samples).view(8, 8)
    assert weight_of(tmp_path) == pytest.approx((rows[:7].mean(1).sum() + rows[7, :7].mean()).item())


@pytest.mark.parametrize("samples", [[[4.0], [1.0, 1, 1]], [[1.0, 1, 1], [4.0]], [[4.0, 4], [1.0, 1, 1]]], ids=str)
@on_ranks(2)
def test_a_collate_that_adds_rows_is_stopped(tmp_path, samples):
    recipe = OneWeight(plain, samples, 0.0)
    recipe.collate = torch.cat
    with pytest.raises(InputError, match=ACCUSED):
        fit(recipe, tmp_path, batch_size=2)


@on_ranks(2)
def test_a_collate_that_replaces_none_is_left_alone(tmp_path):
    fit(Filtered(plain, replacing, None), tmp_path, batch_size=8)
    assert "train.verify" not in log_of(tmp_path) and len(metrics(tmp_path)) == 8


@on_ranks(1, 2)
def test_the_validation_loss_counts_the_rows_that_a_collate_has_left(tmp_path):
    recipe = Filtered(plain, dropping, None)
    if trainkit.init().is_main:
        torch.save({"w": torch.ones(())}, tmp_path / "w.pt")
    trainkit.barrier()
    scores = trainkit.evaluate(recipe, tmp_path / "w.pt", out=tmp_path / "out", batch_size=8)
    assert scores["val/loss"] == pytest.approx(-np.mean(recipe.samples[:63]))
