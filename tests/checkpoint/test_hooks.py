"""A fault in a recipe's hook keeps the finished steps, and the resumed run is the one without the fault."""

import functools
import re
from typing import ClassVar
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import trainkit
from tests.ranks import metrics, on_ranks, run_on, torchrun
from tests.toy import Toy
from trainkit import device as devices
from trainkit.checkpoint import listing
from trainkit.errors import RemoteError

SETTINGS = {"batch_size": 4, "steps": 12, "eval_every": 4, "checkpoint_every": 5, "precision": "fp64", "ema": 0.9}
FAULT = 8


class Hooked(Toy):
    """Each hook changes the run before it fails, so a save that kept its changes would resume to other weights."""

    config_keys: ClassVar = {"output": ("hook", "rank", "then_raw")}

    def __init__(self, hook: str | None = None, rank: int = 0, then_raw: bool = False):
        super().__init__(samples=30)
        self.hook, self.rank, self.then_raw = hook, rank, then_raw
        self.calls = 0

    def model(self):
        model = super().model()
        model.never.requires_grad_(False)
        return model

    def fail_in(self, hook):
        if hook == self.hook and self.global_step == FAULT and trainkit.init().rank == self.rank:
            raise ZeroDivisionError("a bug in the hook")
        if hook == self.hook and self.then_raw:
            dist.barrier()

    def change(self, model, hook):
        self.calls += 1
        for parameter in (model.head[0].weight, model.never.weight):
            parameter.data.mul_(1 - 0.01 * self.calls)
        model.body[1].running_mean.add_(0.1)
        self.fail_in(hook)

    def after_step(self, model):
        self.change(model, "after_step")

    def after_eval(self, model, scores):
        self.change(model, "after_eval")

    def on_metrics(self, step, metrics):
        self.fail_in("on_metrics" if "train/loss" in metrics else "on_scores")

    def predict(self, model, batch):
        self.fail_in("predict")
        return super().predict(model, batch)

    def score(self, predictions):
        self.fail_in("score")
        return super().score(predictions)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def fit(out, hook=None, **settings):
    trainkit.fit(Hooked(hook), out, functools.partial(torch.optim.AdamW, lr=0.01), **SETTINGS | settings)


def newest_step(out):
    return int(listing.paths_in(out)[-1].stem.removeprefix("step-"))


def assert_resumes_to_the_run_without_a_fault(folder, **settings):
    fit(folder / "run", **settings)
    fit(folder / "plain", **settings)
    for name in ("model.pt", "best.pt"):
        weights = [trainkit.load(folder / run / name, Hooked()).state_dict() for run in ("run", "plain")]
        torch.testing.assert_close(*weights, rtol=0, atol=1e-12)
    for key in ("train/loss", "val/error") if trainkit.init().is_main else ():
        found, expected = (dict(metrics(folder / run, key)) for run in ("run", "plain"))
        assert found == pytest.approx(expected) and len(metrics(folder / "run", key)) == len(expected)


HOOKS = ["on_metrics", "on_scores", "after_eval", "after_step", "predict", "score"]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("hook", HOOKS)
@on_ranks(1)
def test_on_one_rank(tmp_path, hook, device):
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path / "run", hook)
    assert newest_step(tmp_path / "run") == FAULT - (hook == "after_step")
    assert_resumes_to_the_run_without_a_fault(tmp_path)


@pytest.mark.exhaustive(but=[*(f"{hook}-False-cpu" for hook in HOOKS), "after_step-True-cuda", "after_eval-True-cpu"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("hook", HOOKS)
@on_ranks(3)
def test_under_fsdp_all_ranks_save_together(tmp_path, hook, is_sharded, device):
    settings = {"strategy": "fsdp", "sharded_checkpoints": is_sharded}
    with pytest.raises(ZeroDivisionError if trainkit.init().is_main else RemoteError):
        fit(tmp_path / "run", hook, **settings)
    trainkit.barrier()
    assert newest_step(tmp_path / "run") == FAULT - (hook == "after_step")
    assert_resumes_to_the_run_without_a_fault(tmp_path, **settings)


@pytest.mark.parametrize(("hook", "saved"), [("after_eval", FAULT), ("after_step", 5)])
@on_ranks(1)
def test_without_room_for_a_copy_no_changed_state_is_saved(tmp_path, hook, saved):
    with mock.patch.object(devices, "spare_memory", return_value=0), pytest.raises(ZeroDivisionError):
        fit(tmp_path / "run", hook)
    assert newest_step(tmp_path / "run") == saved
    assert_resumes_to_the_run_without_a_fault(tmp_path)


JOB = """
import functools, torch, trainkit
from tests.checkpoint.test_hooks import SETTINGS, Hooked

trainkit.fit(Hooked(*{}), "run", functools.partial(torch.optim.AdamW, lr=0.01), strategy={!r}, **SETTINGS)
"""


def failed_job(folder, strategy, *arguments):
    (folder / "job.py").write_text(JOB.format(arguments, strategy))
    job = torchrun(folder, 2, "job.py").finish(60)
    headlines = re.findall(r"Rank (\d) failed at step \d+:(?s:.*?)ZeroDivisionError: a bug in the hook", job.output)
    assert job.code != 0 and headlines == [str(arguments[1])] and "RankMismatch" not in job.output, job.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "hook", "rank"),
    [("ddp", "on_metrics", 0), ("ddp", "after_eval", 1), ("ddp", "after_step", 1), ("fsdp", "after_eval", 1)],
)
def test_in_a_job_in_which_one_rank_fails(tmp_path, strategy, hook, rank):
    failed_job(tmp_path, strategy, hook, rank)
    assert newest_step(tmp_path / "run") == FAULT - (hook == "after_step")
    run_on(2, assert_resumes_to_the_run_without_a_fault, tmp_path, strategy=strategy)


@pytest.mark.slow
def test_the_fault_is_still_the_headline_where_the_others_wait_in_a_raw_collective(tmp_path):
    failed_job(tmp_path, "fsdp", "after_eval", 1, True)
