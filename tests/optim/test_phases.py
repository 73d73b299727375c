"""Phases, lists of optimisers, schedules, the average, patience and hooks, against loops written by hand."""

import functools
import json
import math
from typing import ClassVar

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import trainkit
from tests.ranks import metrics, on_ranks, run_on
from tests.train.test_recovery import (
    BATCH,
    SECOND,
    Faulty,
    Rows,
    assert_weights,
    devices,
    global_batches,
    skipped,
    train,
)
from tests.train.test_trainer import ADAMW, halving
from trainkit import InputError, Mean, fit


def error(model, rows):
    x = rows.flatten(0, 1)
    return (model(x)[:, 0] - x.sum(1).sin()).square().mean()


def started(recipe, start):
    model = recipe.model().double()
    model.load_state_dict(start)
    return model


class TwoPhases(Faulty):
    """The head learns first, and then the body. Faults strike in the second phase, after the first update."""

    def parameters(self, model):
        return {"head": model[2].parameters(), "body": model[:2].parameters()}

    def loss(self, model, batch):
        batch["x"] *= 2
        if self.run_phase == "head":
            return error(model, batch["x"])
        if self.place == "raise" and self.global_step == 2:
            raise KeyError("a bug")
        return super().loss(model, batch)


def two_phases_by_hand(recipe, start, parts=lambda step: 1, clip_norm=math.inf):
    model, x = started(recipe, start), 2 * Rows().x
    halves = [list(model[2].parameters()), list(model[:2].parameters())]
    optimizers = [ADAMW(half) for half in halves]
    schedulers = [halving(optimizer) for optimizer in optimizers]
    for step, batch in enumerate(global_batches()):
        for half, optimizer, scheduler in zip(halves, optimizers, schedulers):
            model.zero_grad()
            if not set(batch) & set(recipe.nan_loss):
                for part in torch.tensor(batch).tensor_split(parts(step)):
                    (error(model, x[part]) * len(part) / len(batch)).backward()
                nn.utils.clip_grad_norm_(half, clip_norm)
            optimizer.step()
            scheduler.step()
    return dict(model.state_dict())


@pytest.mark.exhaustive(but=["ddp-cuda", "fsdp-cpu"])
@pytest.mark.slow
@devices
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@on_ranks(3)
def test_phases_with_microbatches_clipping_a_bad_step_and_a_resume(tmp_path, device, strategy):
    recipe, settings = TwoPhases(nan_loss=SECOND[-1:]), {"accumulate": 2, "clip_norm": 0.1, "skip": 2}
    train(recipe, tmp_path, stop_at=3, strategy=strategy, **settings)
    start = train(recipe, tmp_path, strategy=strategy, **settings)
    assert_weights(tmp_path, two_phases_by_hand(recipe, start, lambda step: 2, clip_norm=0.1))
    assert len(skipped(tmp_path)) == 2
    first = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])
    assert first["train/loss"] == first["train/head/loss"] + first["train/body/loss"]
    assert first["lr"] == first["lr/head"] == first["lr/body"] == 0.01
    assert len(metrics(tmp_path / "run", "val/body/loss")) == 2


@devices
@on_ranks(3)
def test_running_out_of_memory_in_the_second_phase_takes_back_the_first(tmp_path, device):
    recipe = TwoPhases(fits=lambda step, ids: step < 1 or len(ids) < 3, place="backward 1")
    start = train(recipe, tmp_path, accumulate="auto")
    assert_weights(tmp_path, two_phases_by_hand(recipe, start, lambda step: 2 if step else 1))


@on_ranks(1)
def test_a_failure_in_the_second_phase_saves_the_last_whole_step(tmp_path):
    with pytest.raises(KeyError):
        train(TwoPhases(place="raise"), tmp_path)
    assert (tmp_path / "run/checkpoints/step-00000002.pt").exists()
    assert_weights(tmp_path, two_phases_by_hand(TwoPhases(), train(TwoPhases(), tmp_path)))


def two_optimisers(parameters):
    parameters = list(parameters)
    matrices, rest = [p for p in parameters if p.dim() == 2], [p for p in parameters if p.dim() != 2]
    return [torch.optim.SGD(matrices, 0.1, momentum=0.9), ADAMW([{"params": rest, "name": "rest"}])]


@pytest.mark.exhaustive(but=["ddp-cuda", "fsdp-cpu"])
@devices
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@on_ranks(3)
def test_a_list_of_optimisers_and_the_average(tmp_path, device, strategy):
    settings = {"optimizer": two_optimisers, "ema": 0.7, "strategy": strategy}
    train(Faulty(), tmp_path, stop_at=4, **settings)
    model = started(Faulty(), train(Faulty(), tmp_path, **settings))
    optimizers = two_optimisers(model.parameters())
    schedulers = [halving(optimizer) for optimizer in optimizers]
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7), use_buffers=True)
    for batch in global_batches():
        model.zero_grad()
        error(model, Rows().x[batch]).backward()
        for mover in (*optimizers, *schedulers):
            mover.step()
        average.update_parameters(model)
    assert_weights(tmp_path, dict(model.state_dict()))
    out, x = tmp_path / "run", Rows().x
    assert metrics(out, "val/loss")[-1][1] == pytest.approx(error(average.eval(), x).item(), abs=1e-9)
    for source in (out, out / "ema.pt", out / "best.pt", out / "checkpoints/step-00000006.pt"):
        torch.testing.assert_close(trainkit.load(source, Faulty())(x[0]), average(x[0]), rtol=0, atol=1e-9)
    assert (metrics(out, "lr/0")[0][1], metrics(out, "lr/rest")[0][1]) == (0.1, 0.01)


@pytest.mark.exhaustive(but=["ddp-cpu"])
@pytest.mark.slow
@devices
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@on_ranks(2)
def test_phases_lists_and_the_average_resume_exactly_in_fp16(tmp_path, device, strategy):
    settings = {"optimizer": two_optimisers, "ema": 0.7, "precision": "fp16", "strategy": strategy, "epochs": 4}
    recipe = TwoPhases()
    recipe.dataset = lambda split: [{"x": x.float(), "id": k} for k, x in enumerate(Rows().x)]
    for name, stop_at in (("whole", None), ("parts", 7), ("parts", None)):
        fit(recipe, tmp_path / name, batch_size=BATCH, clip_norm=1.0, stop_at=stop_at, **settings)
    for file in ("model.pt", "ema.pt"):
        one, other = (torch.load(tmp_path / name / file) for name in ("whole", "parts"))
        torch.testing.assert_close(one, other, rtol=0, atol=0)
    losses = [value for _, value in metrics(tmp_path / "whole", "val/loss")]
    assert losses[-1] < losses[0]


class Scripted(Faulty):
    """Its score is read from a list, by the step."""

    config_keys: ClassVar = {"output": ("fails_at",)}

    def __init__(self, values, name="accuracy", fails_at=None):
        super().__init__()
        self.values, self.name, self.fails_at, self.heard = values, name, fails_at, []

    def predict(self, model, batch):
        return batch["id"]

    def score(self, predictions):
        if self.global_step == self.fails_at:
            raise KeyError("a bug")
        return {self.name: self.values[self.global_step - 1]}

    def after_eval(self, model, scores):
        self.heard.append((self.global_step, model.training, scores))
        self.log(rank=trainkit.init().rank)


def follow_the_score(out, sign, stop_at=None):
    recipe = Scripted([sign * value for value in (1, 2, 2, 1, 3, 3, 2, 1, 0, 9)], "accuracy" if sign > 0 else "error")
    plateau = functools.partial(ReduceLROnPlateau, factor=0.5, patience=1, threshold=0)
    scores = fit(recipe, out, ADAMW, plateau, steps=10, eval_every=1, patience=4, precision="fp64", stop_at=stop_at)
    return scores, recipe.heard


@pytest.mark.parametrize("sign", [1, -1])
def test_plateau_and_patience_follow_the_score_across_resumes(tmp_path, sign):
    name = "val/accuracy" if sign > 0 else "val/error"
    run_on(2, follow_the_score, tmp_path, sign, stop_at=3)
    run_on(1, follow_the_score, tmp_path, sign, stop_at=7)
    heard = [(8, False, {name: sign}), (9, False, {name: 0})]
    assert run_on(3, follow_the_score, tmp_path, sign) == [({name: 0}, heard)] * 3
    assert run_on(2, follow_the_score, tmp_path, sign) == [({name: 0}, [])] * 2
    assert [rate for _, rate in metrics(tmp_path, "lr")] == [0.01] * 4 + [0.005] * 3 + [0.0025] * 2
    assert metrics(tmp_path, "val/rank")[-1] == (9, 1.0)


@on_ranks(1)
def test_an_evaluation_that_failed_is_made_on_resuming_and_the_average_is_not_saved_as_the_weights(tmp_path):
    settings = {"batch_size": BATCH, "epochs": 3, "precision": "fp64", "ema": 0.5, "checkpoint_every": 0}
    fit(Scripted(range(9)), tmp_path / "whole", **settings)
    with pytest.raises(KeyError):
        fit(Scripted(range(9), fails_at=6), tmp_path / "parts", **settings)
    fit(Scripted(range(9)), tmp_path / "parts", **settings)
    assert metrics(tmp_path / "parts", "val/accuracy") == [(3, 2), (6, 5), (9, 8)]
    one, other = (torch.load(tmp_path / name / "model.pt") for name in ("whole", "parts"))
    torch.testing.assert_close(one, other, rtol=0, atol=0)


@pytest.mark.parametrize("unit", ["the run's length", "updates", "epochs"])
@on_ranks(2)
def test_timms_schedulers(tmp_path, unit):
    from timm.scheduler import CosineLRScheduler

    factory = functools.partial(CosineLRScheduler, warmup_t=1, warmup_lr_init=0.001)
    if unit != "the run's length":
        factory = functools.partial(factory, t_initial=9, t_in_epochs=unit == "epochs")
    for stop_at in (5, None):
        fit(Faulty(), tmp_path, ADAMW, factory, batch_size=BATCH, epochs=3, precision="fp64", stop_at=stop_at)
    times = [step // 3 if unit == "epochs" else step for step in range(9)]
    expected = [0.005 * (1 + math.cos(math.pi * time / 9)) if time else 0.001 for time in times]
    assert [rate for _, rate in metrics(tmp_path, "lr")] == pytest.approx(expected)


class Logs(Faulty):
    def loss(self, model, batch):
        ids = batch["id"]
        self.log(id=ids.double().mean(), odd=Mean((ids * (ids % 2)).sum(), (ids % 2).sum()), loss=-1)
        return super().loss(model, batch)

    def after_step(self, model):
        model[2].weight.add_(0.01 * torch.randn(())).clamp_(-0.1, 0.1)
        self.log(step=self.global_step)


@pytest.mark.exhaustive(but=["ddp-cpu"])
@devices
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@on_ranks(3)
def test_logged_values_are_pooled_and_after_step_changes_the_weights(tmp_path, device, strategy):
    train(Logs(), tmp_path, accumulate=2, strategy=strategy)
    out, batches = tmp_path / "run", list(global_batches())
    assert [value for _, value in metrics(out, "train/id")] == pytest.approx([sum(b) / len(b) for b in batches])
    odd = {step: [k for k in batch if k % 2] for step, batch in enumerate(batches, 1)}
    assert dict(metrics(out, "train/odd")) == pytest.approx({k: sum(ids) / len(ids) for k, ids in odd.items() if ids})
    assert metrics(out, "train/step") == [(step, step) for step in range(1, 7)]
    assert metrics(out, "val/id") == [(3, 9), (6, 9)] and min(value for _, value in metrics(out)) > 0
    assert torch.load(out / "model.pt")["2.weight"].abs().max() <= 0.1


class NoValidation(Faulty):
    def dataset(self, split):
        return Rows() if split == "train" else None


@on_ranks(2)
def test_what_cannot_work_is_refused_at_the_start(tmp_path):
    from timm.scheduler import PlateauLRScheduler

    cases = [
        (NoValidation(), {"patience": 2}, "train.patience follows a score"),
        (Faulty(), {"scheduler": ReduceLROnPlateau, "eval_every": 0}, "ReduceLROnPlateau follows a score"),
        (Faulty(), {"scheduler": PlateauLRScheduler}, "scheduler=plateau"),
        (Faulty(), {"drop_last": True}, "leaves no batch"),
        (Faulty(), {"ema": 1.0}, "must be below 1"),
        (Faulty(), {"optimizer": lambda parameters: [ADAMW(parameters), ADAMW(parameters)]}, "updated twice"),
    ]
    for number, (recipe, settings, message) in enumerate(cases):
        with pytest.raises(InputError, match=message):
            fit(recipe, tmp_path / str(number), precision="fp64", **settings)
    train(Faulty(), tmp_path, stop_at=1)
    for recipe, settings in ((Faulty(), {"ema": 0.9}), (TwoPhases(), {}), (Faulty(), {"drop_last": True})):
        with pytest.raises(InputError, match="holds a run with other settings"):
            train(recipe, tmp_path, **settings)


class Cache(nn.Module):
    """As a rotary embedding's: it grows with the input, and keeps its length in an attribute."""

    def __init__(self):
        super().__init__()
        self.length = 0
        self.register_buffer("table", None, persistent=False)

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table = len(x), x.new_ones(len(x), 1)
        return x * self.table[: len(x)]


class Cached(Faulty):
    def model(self):
        model = super().model()
        model[0].append(Cache())
        return model


@on_ranks(1)
def test_a_rollback_keeps_a_cache_and_its_length_together(tmp_path):
    first, *_ = global_batches()
    train(Cached(nan_loss=first[:1]), tmp_path, skip=2)
    assert len(metrics(tmp_path / "run")) == 6 and len(skipped(tmp_path)) == 2
