import functools
import json
import multiprocessing
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import trainkit
from tests.ranks import metrics, on_ranks, run_on
from tests.toy import Toy
from trainkit import InputError

FIXTURE = Path(__file__).parent / "format-1.pt"
RUN = {"batch_size": 4, "epochs": 3, "precision": "fp64"}


def train(out, recipe=None, **settings):
    return trainkit.fit(Toy(**recipe or {}), out, **RUN | settings)


def assert_same_weights(one, other, atol):
    torch.testing.assert_close(
        *(torch.load(out / "model.pt", weights_only=True) for out in (one, other)), rtol=0, atol=atol
    )


def without_timing(out):
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if not key.startswith("perf/")} for line in lines]


def board_steps(out):
    events = [event for path in sorted(out.glob("events.*")) for event in LegacyEventFileLoader(str(path)).Load()]
    return sorted(event.step for event in events for value in event.summary.value if value.tag == "train/loss")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@on_ranks(3)
def test_a_resume_on_the_same_ranks_is_exact_to_the_bit(tmp_path, precision):
    options = {"recipe": {"dropout": 0.3, "noise": 0.1, "fault": "rare"}, "precision": precision}
    whole = train(tmp_path / "whole", **options)
    for stop_at in (3, 5, None):  # at an epoch's end, then within one
        resumed = train(tmp_path / "parts", stop_at=stop_at, workers=2, **options)
    assert resumed == whole
    assert_same_weights(tmp_path / "whole", tmp_path / "parts", 0)
    assert without_timing(tmp_path / "whole") == without_timing(tmp_path / "parts")


def test_a_resume_on_other_ranks_and_under_the_other_strategy(tmp_path):
    options = {"recipe": {"noise": 0.1}}
    run_on(1, train, tmp_path / "whole", **options)
    run_on(2, train, tmp_path / "parts", stop_at=4, **options)
    run_on(3, train, tmp_path / "parts", stop_at=7, strategy="fsdp", **options)
    run_on(2, train, tmp_path / "parts", **options)
    assert_same_weights(tmp_path / "whole", tmp_path / "parts", 1e-9)
    assert dict(metrics(tmp_path / "parts")) == pytest.approx(dict(metrics(tmp_path / "whole")), abs=1e-9)


@pytest.mark.parametrize("damage", ["cut short", "one bit"])
@on_ranks(2)
def test_a_damaged_checkpoint_falls_back_and_each_step_shows_once(tmp_path, damage):
    out = tmp_path / "parts"
    train(tmp_path / "whole")
    train(out, stop_at=8, checkpoint_every=2)
    if trainkit.init().is_main:
        assert sorted(path.name for path in (out / "checkpoints").iterdir()) == ["step-00000006.pt", "step-00000008.pt"]
        newest = out / "checkpoints/step-00000008.pt"
        data = bytearray(newest.read_bytes())
        data[data.index(torch.load(newest)["model"]["body.0.weight"].numpy().tobytes())] ^= 1
        newest.write_bytes(data[:-100] if damage == "cut short" else data)
        (out / "checkpoints/step-00000009.pt.partial").write_text("what a kill during a save leaves")
    train(out)
    trainkit.barrier()
    assert "falls back to step-00000006.pt" in (out / "train.log").read_text()
    assert_same_weights(tmp_path / "whole", out, 0)
    assert [step for step, _ in metrics(out)] == board_steps(out) == list(range(1, 10))


@on_ranks(2)
def test_a_full_disk_loses_nothing(tmp_path):
    out = tmp_path / "parts"
    train(tmp_path / "whole")
    train(out, stop_at=4)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((out / "checkpoints/step-00000004.pt").stat().st_size - 1000, limits[1]))
    try:
        with pytest.raises(InputError, match=r"can't write .*step-.*Earlier checkpoints are whole"):
            train(out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    train(out)
    assert_same_weights(tmp_path / "whole", out, 0)


@on_ranks(2)
def test_changes_are_refused_by_name_and_a_finished_run_can_only_grow(tmp_path):
    scores = train(tmp_path)
    before = {name: (tmp_path / name).read_bytes() for name in ("metrics.jsonl", "model.pt")}
    for change, message in (
        ({"batch_size": 5}, "train.batch_size was 4, and is now 5"),
        ({"recipe": {"samples": 12}}, "recipe.samples was 11, and is now 12"),
        ({"optimizer": functools.partial(torch.optim.AdamW, lr=0.5)}, "optimizer.lr was 0.001, and is now 0.5"),
        ({"epochs": 2}, "train.epochs"),
    ):
        with pytest.raises(InputError, match=message):
            train(tmp_path, **change)
    assert train(tmp_path) == scores
    assert before == {name: (tmp_path / name).read_bytes() for name in before}
    trainkit.barrier()
    train(tmp_path, epochs=4)
    assert [step for step, _ in metrics(tmp_path)] == list(range(1, 13))
    assert "grows from 9 to 12 steps, so the schedule" in (tmp_path / "train.log").read_text()


class Signalled(Toy):
    def loss(self, model, batch):
        if (trainkit.init().rank, self.global_step) in self.moments:
            os.kill(os.getpid(), self.number)
        return super().loss(model, batch)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@on_ranks(3)
def test_a_signal_to_any_rank_saves_all_at_one_step(tmp_path, number):
    recipe = Signalled()
    recipe.moments, recipe.number = {(1, 4), (2, 5)}, number
    with pytest.raises(SystemExit, match="0"):
        trainkit.fit(recipe, tmp_path / "parts", **RUN)
    assert recipe.global_step == 5 and (tmp_path / "parts/checkpoints/step-00000005.pt").exists()
    recipe.moments = ()
    trainkit.fit(recipe, tmp_path / "parts", **RUN)
    train(tmp_path / "whole")
    assert_same_weights(tmp_path / "whole", tmp_path / "parts", 0)


class SignalledInTheLastScore(Toy):
    def score(self, results):
        if self.global_step == 9:
            os.kill(os.getpid(), signal.SIGTERM)
        return super().score(results)


@on_ranks(2)
def test_a_signal_during_the_last_score_loses_nothing(tmp_path):
    with pytest.raises(SystemExit, match="0"):
        trainkit.fit(SignalledInTheLastScore(), tmp_path / "signalled", **RUN)
    train(tmp_path / "whole")
    assert_same_weights(tmp_path / "whole", tmp_path / "signalled", 0)


class ScoresInAChild(Toy):
    def score(self, results):
        context = multiprocessing.get_context("fork")
        child = context.Process(target=time.sleep, args=(10,))
        child.start()
        child.terminate()
        child.join()
        return {"exit_code": child.exitcode}


@on_ranks(2)
def test_a_forked_child_dies_of_sigterm_and_the_run_goes_on(tmp_path):
    trainkit.fit(ScoresInAChild(), tmp_path, **RUN)
    trainkit.barrier()
    assert metrics(tmp_path, "val/exit_code") == [(step, -signal.SIGTERM) for step in (3, 6, 9)]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@on_ranks(1)
def test_no_code_runs_from_a_file_and_no_weights_are_overwritten(tmp_path):
    torch.save(Trap(tmp_path / "ran"), tmp_path / "model.pt")
    with pytest.raises(InputError, match="more than tensors"):
        train(tmp_path / "new", weights=tmp_path / "model.pt")
    with pytest.raises(InputError, match=r"holds a model\.pt but no checkpoint"):
        train(tmp_path)
    assert not (tmp_path / "ran").exists()


@on_ranks(2)
def test_a_checkpoint_of_format_1_resumes(tmp_path):
    """The fixture is step 4 of `train(out)`. It stays as it is for good."""
    if trainkit.init().is_main:
        (tmp_path / "checkpoints").mkdir()
        shutil.copy(FIXTURE, tmp_path / "checkpoints/step-00000004.pt")
    assert torch.load(FIXTURE, weights_only=True)["format"] == 1
    assert train(tmp_path)["val/error"] == pytest.approx(0.72514625, abs=1e-6)  # the uninterrupted run's
    assert [step for step, _ in metrics(tmp_path)] == [5, 6, 7, 8, 9]


@on_ranks(2)
def test_a_checkpoint_that_only_another_machine_has_is_not_passed_over(tmp_path):
    train(tmp_path / "machine1", stop_at=2)
    here = os.getcwd()
    (own := tmp_path / f"machine{trainkit.init().rank}").mkdir(exist_ok=True)
    os.chdir(own)
    try:
        with pytest.raises(InputError, match="newest checkpoint is on the machine of rank 1"):
            train(".")
    finally:
        os.chdir(here)


@on_ranks(1)
def test_a_key_that_the_first_command_left_at_its_default_is_checked_too(tmp_path):
    adamw = functools.partial(torch.optim.AdamW, lr=0.01)
    train(tmp_path, stop_at=2, optimizer=adamw)
    with pytest.raises(InputError, match=r"optimizer\.eps was 1e-08, and is now 0\.001"):
        train(tmp_path, optimizer=functools.partial(adamw, eps=1e-3))
    train(tmp_path, optimizer=functools.partial(adamw, eps=1e-8, fused=False))
