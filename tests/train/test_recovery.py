"""Bad samples, steps that aren't finite and a lack of memory, each on one rank, against a loop written by hand."""

import functools
import json
import math
from typing import ClassVar

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import trainkit
from tests.ranks import logged_warnings, metrics, on_ranks, one_warning
from tests.train.test_trainer import ADAMW, halving
from trainkit import InputError, Loader, fit

devices = pytest.mark.parametrize("device", ["cpu", "cuda"])
SAMPLES, BATCH, EPOCHS = 19, 8, 2


class Rows(torch.utils.data.Dataset):
    def __init__(self, bad=()):
        self.bad = bad
        self.x = torch.randn(SAMPLES, 3, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return SAMPLES

    def __getitem__(self, position):
        if position in self.bad:
            raise OSError(f"file {position}.jpg is truncated")
        return {"x": self.x[position], "id": position}


class RunsOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise torch.OutOfMemoryError("CUDA out of memory")


class Faulty(trainkit.Recipe):
    """`fits(step, ids)` says whether those samples fit in memory, and `place` where it runs out if they don't."""

    config_keys: ClassVar = {"output": ("bad", "nan_loss", "nan_gradient", "place", "bad_val")}

    def __init__(self, bad=(), nan_loss=(), nan_gradient=(), fits=None, place=None, bad_val=(), norm=True):
        self.bad, self.nan_loss, self.nan_gradient = bad, nan_loss, nan_gradient
        self.fits, self.place, self.bad_val, self.norm = fits, place, bad_val, norm

    def dataset(self, split):
        return Rows(self.bad if split == "train" else self.bad_val)

    def model(self):
        norm = functools.partial(nn.BatchNorm1d, 8) if self.norm else nn.Identity
        blocks = [nn.Sequential(nn.Linear(size, 8, bias=False), norm(), nn.Tanh()) for size in (4, 8)]
        return nn.Sequential(*blocks, nn.Linear(8, 1))

    def wrap(self, module):
        return DistributedDataParallel(module, bucket_cap_mb=1e-4) if self.place else super().wrap(module)

    def loss(self, model, batch):
        ids, x = batch["id"].tolist(), batch["x"].flatten(0, 1)
        is_full = model.training and self.fits and not self.fits(self.global_step, ids)
        if model.training and set(ids) & set(self.nan_loss):
            x = x * math.nan
        hidden = x
        for number, block in enumerate(model):
            if is_full and self.place == f"forward {number}":
                raise torch.OutOfMemoryError("CUDA out of memory")
            hidden = block(hidden)
            if is_full and self.place == f"backward {number}":
                hidden = RunsOut.apply(hidden)
        loss = (hidden[:, 0] - x.sum(1).sin()).square().mean()
        if model.training and set(ids) & set(self.nan_gradient):
            loss = loss + (hidden - hidden.detach()).abs().sqrt().sum()
        return loss


def global_batches():
    sampler = trainkit.RankSampler(SAMPLES, BATCH, rank=0, world_size=1)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        yield from sampler


def by_hand(recipe, start, parts=lambda step: 1):
    model, x = recipe.model().double(), Rows().x
    model.load_state_dict(start)
    optimizer = ADAMW(model.parameters())
    scheduler = halving(optimizer)
    for step, batch in enumerate(global_batches()):
        microbatches = [part.tolist() for part in torch.tensor(batch).tensor_split(parts(step))]
        microbatches = [[k for k in part if k not in recipe.bad] for part in microbatches]
        optimizer.zero_grad()
        if any(microbatches) and not set(batch) & {*recipe.nan_loss, *recipe.nan_gradient}:
            rows = [x[part].flatten(0, 1) for part in microbatches if part]
            torch.cat([model(each)[:, 0] - each.sum(1).sin() for each in rows]).square().mean().backward()
        optimizer.step()
        scheduler.step()
    return dict(model.state_dict())


def train(recipe, out, optimizer=ADAMW, **settings):
    """Returns the starting weights."""
    torch.manual_seed(1)
    start = recipe.model().double().state_dict()
    with trainkit.main_first():
        if trainkit.init().is_main:
            torch.save(start, out / "start.pt")
    settings = {"batch_size": BATCH, "epochs": EPOCHS, "precision": "fp64"} | settings
    fit(recipe, out / "run", optimizer, halving, weights=out / "start.pt", **settings)
    return start


def assert_weights(out, expected):
    torch.testing.assert_close(torch.load(out / "run/model.pt"), expected, rtol=0, atol=1e-9)


def skipped(out):
    return [json.loads(line) for line in (out / "run/skipped.jsonl").read_text().splitlines()]


# ---- Bad samples and steps ----

FIRST, SECOND, SHORT, *_ = global_batches()
BAD = {
    "one sample": (FIRST[4:5], {}),
    "a rank's whole share, and the filler's sample": ([*SECOND[3:6], SHORT[0]], {"workers": 1}),
    "a whole microbatch": (FIRST[:4], {"accumulate": 2}),
    "a whole batch": (SHORT, {}),
    "fsdp": (SECOND[:3], {"strategy": "fsdp"}),
}


@devices
@pytest.mark.parametrize("case", BAD)
@on_ranks(3)
def test_bad_samples_are_left_out_and_count_once(tmp_path, device, case):
    bad, settings = BAD[case]
    train(recipe := Faulty(bad), tmp_path, skip=len(bad), stop_at=4, **settings)
    start = train(recipe, tmp_path, skip=len(bad), **settings)
    assert_weights(tmp_path, by_hand(recipe, start, lambda step: settings.get("accumulate", 1)))
    steps = {position: step for step, batch in enumerate([FIRST, SECOND, SHORT], 1) for position in batch}
    expected = [{"step": steps[k], "samples": [k], "cause": f"OSError: file {k}.jpg is truncated"} for k in bad]
    assert skipped(tmp_path) == sorted(expected, key=lambda entry: (entry["step"], entry["samples"]))
    assert f"Left out: {len(bad)} samples and 0 steps" in (tmp_path / "run/train.log").read_text()


@devices
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("fault", ["nan_loss", "nan_gradient"])
@on_ranks(3)
def test_a_step_that_is_not_finite_is_rolled_back(tmp_path, device, strategy, fault):
    """Its sample comes once in each epoch, so the second time uses up the allowance."""
    recipe = Faulty(**{fault: SECOND[-1:]})
    with pytest.raises(InputError, match=r"train.skip=1 is used up"):
        train(recipe, tmp_path, skip=1, strategy=strategy)
    start = train(recipe, tmp_path, skip=2, strategy=strategy)
    assert_weights(tmp_path, by_hand(recipe, start))
    assert [step for step, _ in metrics(tmp_path / "run")] == [1, 2, 3, 4, 5, 6]
    first, _ = skipped(tmp_path)
    assert (first["step"], first["samples"]) == (2, sorted(SECOND))
    assert ("gradient of" if fault == "nan_gradient" else "rank 2 loss is nan") in first["cause"]


@on_ranks(3)
def test_past_the_limit_the_run_saves_and_stops(tmp_path):
    recipe = Faulty([FIRST[0], SHORT[1]])
    with pytest.raises(InputError, match=rf"train.skip=1 is too low(?s:.*)sample {SHORT[1]}: OSError"):
        train(recipe, tmp_path, skip=1)
    assert (tmp_path / "run/checkpoints/step-00000002.pt").exists() and len(skipped(tmp_path)) == 1
    assert_weights(tmp_path, by_hand(recipe, train(recipe, tmp_path, skip=2)))


@on_ranks(1)
def test_each_stop_names_the_setting_that_would_go_on_and_keeps_the_finished_steps(tmp_path):
    stops = [
        (Faulty(SHORT[:1]), OSError, rf"(?s)dataset\[{SHORT[0]}\].*train.skip=N"),
        (Faulty(nan_loss=SHORT[:1]), InputError, "train.skip=N"),
        (Faulty(fits=lambda step, ids: step < 2, place="backward 0"), torch.OutOfMemoryError, "accumulate=auto"),
    ]
    for number, (recipe, kind, message) in enumerate(stops):
        (out := tmp_path / str(number)).mkdir()
        with pytest.raises(kind, match=message):
            train(recipe, out)
        assert (out / "run/checkpoints/step-00000002.pt").exists()
        assert_weights(out, by_hand(Faulty(), train(Faulty(), out)))
    with pytest.raises(OSError, match=r"dataset\[3\]. Leaving out a val sample would change"):
        train(Faulty(bad_val=[3]), tmp_path, skip=5)


@on_ranks(3)
def test_a_loader_leaves_out_bad_samples():
    loader = Loader(Rows([0, 1, 16, 17, 18]), 4, shuffle=False, skip=5)
    with pytest.warns(UserWarning, match="is left out") if trainkit.init().is_main else one_warning(None):
        for _ in range(2):
            seen = []
            for batch in loader:
                with loader.step():
                    seen.append(trainkit.gather(batch["id"]).tolist())
            assert seen == [[2, 3], [4, 5, 6, 7], [8, 9, 10, 11], [12, 13, 14, 15]]
    resumed = Loader(Rows([5]), 4, shuffle=False, skip=5)
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(InputError, match=r"skip=5 is too low for 1 more bad samples, after 5 skips:\n  sample 5"):
        list(resumed)


# ---- Out of memory ----


def fits_on_rank_1(step, ids):
    """From the second step, two samples at most; from the fourth, one."""
    return trainkit.init().rank != 1 or len(ids) <= (3, 2, 2, 1, 1, 1)[step]


@pytest.mark.slow
@devices
@pytest.mark.parametrize("norm", [True, False], ids=["BatchNorm", "no collectives"])
@pytest.mark.parametrize("place", ["forward 0", "forward 2", "backward 2", "backward 1", "backward 0"])
@on_ranks(3, deadline=60)
def test_a_lack_of_memory_cuts_the_batch_finer(tmp_path, device, norm, place):
    """Rank 1 has three samples of a whole batch, and one of a half."""
    recipe = Faulty(fits=fits_on_rank_1, place=place, norm=norm)
    train(recipe, tmp_path, accumulate="auto", stop_at=2)
    start = train(recipe, tmp_path, accumulate="auto")
    assert_weights(tmp_path, by_hand(recipe, start, lambda step: 2 if step else 1))
    log = (tmp_path / "run/train.log").read_text()
    assert log.count("Out of memory") == log.count("on rank 1 at step 2. From here on, each batch is cut into 2") == 1
    assert logged_warnings(tmp_path / "run") == []


@on_ranks(1, 3)
def test_a_sample_that_does_not_fit_alone_is_named(tmp_path):
    recipe = Faulty(fits=lambda step, ids: SECOND[2] not in ids, place="forward 1")
    with pytest.raises(InputError, match=f"out of memory at step 2 with sample {SECOND[2]} alone"):
        train(recipe, tmp_path, accumulate="auto")
    assert (tmp_path / "run/checkpoints/step-00000001.pt").exists()


class FindsUnused(Faulty):
    def wrap(self, module):
        return DistributedDataParallel(module, find_unused_parameters=True)


@on_ranks(2)
def test_auto_is_refused_at_the_start_where_it_cannot_work(tmp_path):
    with pytest.raises(InputError, match="doesn't work under FSDP"):
        train(Faulty(), tmp_path, accumulate="auto", strategy="fsdp")
    with pytest.raises(InputError, match="needs a DDP with no communication hook"):
        train(FindsUnused(), tmp_path, accumulate="auto")


@on_ranks(2)
def test_a_run_resumes_with_more_microbatches(tmp_path):
    train(Faulty(), tmp_path, stop_at=2)
    start = train(Faulty(), tmp_path, accumulate=2)
    assert_weights(tmp_path, by_hand(Faulty(), start, lambda step: 2 if step >= 2 else 1))


class Allocates(Faulty):
    def loss(self, model, batch):
        if model.training and len(batch["id"]) > 2 and trainkit.init().rank == 1:
            self.allocate()
        return super().loss(model, batch)


def raises(text):
    raise RuntimeError(text)


ALLOCATIONS = {
    "the CPU's": lambda: torch.empty(2**50, dtype=torch.uint8),
    "cuBLAS's": lambda: raises("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
}


@pytest.mark.parametrize("allocator", ALLOCATIONS)
@on_ranks(2)
def test_an_allocators_plain_runtime_error_is_a_lack_of_memory(tmp_path, allocator):
    recipe = Allocates()
    recipe.allocate = ALLOCATIONS[allocator]
    fit(recipe, tmp_path, batch_size=BATCH, precision="fp64", accumulate="auto")
    assert "cut into 2 microbatches" in (tmp_path / "train.log").read_text()


@on_ranks(1)
def test_another_runtime_error_is_not(tmp_path):
    recipe = Allocates()
    recipe.loss = lambda model, batch: raises("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED")
    with pytest.raises(RuntimeError, match="EXECUTION_FAILED"):
        fit(recipe, tmp_path, batch_size=BATCH, accumulate="auto")
