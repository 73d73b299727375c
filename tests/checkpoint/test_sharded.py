"""Format 2. Its answers are those of format 1, and of torch.distributed.checkpoint's own reader."""

import collections
import functools
import json
import re
import shutil
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import trainkit
from tests.checkpoint.test_resume import RUN, without_timing
from tests.ranks import ROOT, logged_warnings, metrics, on_ranks, run_on, torchrun
from tests.test_docs import blocks
from tests.toy import Toy
from trainkit import InputError
from trainkit.checkpoint import chunk_files, manager, manifest, run_folder

SHARDED = {"sharded_checkpoints": True, "strategy": "fsdp"}
ADAMW = functools.partial(torch.optim.AdamW, lr=0.05)


class Everything(Toy):
    """Two phases, a frozen layer, a teacher that only `after_step` changes, and a best score in the run's middle."""

    def model(self):
        model = super().model()
        model.frozen = nn.Sequential(nn.Linear(4, 4)).requires_grad_(False)
        model.teacher = nn.Sequential(nn.Linear(8, 1)).requires_grad_(False)
        return model

    def parameters(self, model):
        return {"body": model.body.parameters(), "head": [*model.head.parameters(), *model.never.parameters()]}

    def errors(self, model, batch):
        hidden, output = model(model.frozen(batch["x"]))
        return (output + model.teacher(hidden)[:, 0] - batch["y"]).square()

    def after_step(self, model):
        if self.global_step > 4:
            model.teacher[0].weight.data.lerp_(model.head[0].weight, 0.1)

    def score(self, predictions):
        return {"error": abs(self.global_step - 3)} | {"real": super().score(predictions)["error"]}

    def state_dict(self):
        return {"names": {1: ("a", "ü")}, "counts": np.arange(3)}

    def load_state_dict(self, state):
        assert state["names"] == {1: ("a", "ü")} and state["counts"].tolist() == [0, 1, 2]


def train(out, kind=Everything, **settings):
    return trainkit.fit(kind(), out, ADAMW, **RUN | {"ema": 0.5} | settings)


def assert_same_models(one, other, atol):
    for name in ("", "model.pt", "best.pt", "ema.pt"):
        models = [trainkit.load(out / name, Everything()).state_dict() for out in (one, other)]
        torch.testing.assert_close(*models, rtol=0, atol=atol)


def names_in(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@on_ranks(3)
def test_a_resume_on_the_same_ranks_is_exact_and_equals_format_1(tmp_path, device):
    whole = train(tmp_path / "whole", strategy="fsdp")
    for stop_at in (4, 7, None):
        resumed = train(tmp_path / "parts", stop_at=stop_at, **SHARDED)
    assert resumed == whole and without_timing(tmp_path / "whole") == without_timing(tmp_path / "parts")
    assert_same_models(tmp_path / "whole", tmp_path / "parts", 0)
    assert not list((tmp_path / "parts").rglob("*.pt")) and logged_warnings(tmp_path / "parts") == []
    newest = sorted(path.name[:10] for path in (tmp_path / "parts/checkpoints/step-00000009").iterdir())
    assert newest == ["manifest.j", "rank-00000", "rank-00001", "rank-00002"]


def test_a_run_moves_between_ranks_strategies_and_formats(tmp_path):
    parts = tmp_path / "parts"
    run_on(1, train, tmp_path / "whole")
    run_on(2, train, parts, stop_at=1)
    run_on(3, train, parts, stop_at=4, **SHARDED)
    assert not (parts / "model.pt").exists(), "it would be out of date"
    run_on(4, train, parts, stop_at=5, strategy="hsdp", shard_ranks=2)
    run_on(1, train, parts, stop_at=6)
    run_on(2, train, parts, stop_at=7, strategy="fsdp", device="cuda")
    assert names_in(parts) == ["step-00000006", "step-00000007"]
    shutil.copytree(parts, tmp_path / "back")
    run_on(2, train, parts)
    run_on(2, train, tmp_path / "back", sharded_checkpoints=False)
    assert (tmp_path / "back/best.pt").exists()
    for out in (parts, tmp_path / "back"):
        assert_same_models(tmp_path / "whole", out, 1e-9)


@on_ranks(2)
def test_evaluation_and_a_new_run_read_it(tmp_path):
    last = train(tmp_path / "a", **SHARDED)
    settings = {"out": tmp_path / "eval", "precision": "fp64"}
    at_the_best = dict(metrics(tmp_path / "a", "val/real"))[3]
    for name, expected in (
        ("", last["val/real"]),
        ("checkpoints/step-00000009", last["val/real"]),
        ("best.pt", at_the_best),
    ):
        assert trainkit.evaluate(Everything(), tmp_path / "a" / name, **settings)["val/real"] == pytest.approx(expected)
    trainkit.fit(
        Everything(), tmp_path / "b", functools.partial(torch.optim.SGD, lr=0.0), weights=tmp_path / "a", **RUN
    )
    expected = trainkit.load(tmp_path / "a/model.pt", Everything()).head[0].weight
    assert torch.load(tmp_path / "b/model.pt")["head.0.weight"].equal(expected)


def test_torchs_own_reader_opens_it_as_the_manual_says(tmp_path, monkeypatch):
    run_on(3, train, tmp_path / "sharded", WithTiedWeights, **SHARDED)
    run_on(3, train, tmp_path / "whole", WithTiedWeights, strategy="fsdp")
    model, (code,) = (
        WithTiedWeights().model().double(),
        [each for each in blocks(ROOT / "docs/checkpoints.md", "py") if "dcp" in each],
    )
    monkeypatch.chdir(tmp_path)
    exec(code.replace("runs/a", "sharded").replace("00000120", "00000009"), {"model": model})
    torch.testing.assert_close(model.state_dict(), torch.load(tmp_path / "whole/model.pt"), rtol=0, atol=0)


class WithTiedWeights(Toy):
    def model(self):
        model = super().model()
        model.pair = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        model.pair[1].weight = model.pair[0].weight
        return model


class Adapted(Toy):
    def model(self):
        model = super().model()
        model.base = nn.Sequential(nn.Linear(500, 500)).requires_grad_(False)
        return model


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_frozen_weights_are_stored_once(tmp_path, strategy):
    settings = {"sharded_checkpoints": True, "strategy": strategy, "checkpoint_every": 2, "keep_checkpoints": 0}
    run_on(2, train, tmp_path, Adapted, stop_at=4, **settings)
    run_on(3, train, tmp_path, Adapted, **settings)
    assert len(names_in(tmp_path)) == 6
    assert 1 < sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) / (500 * 500 * 8) < 1.1


@pytest.mark.parametrize("is_sharded", [False, True])
@on_ranks(2)
def test_the_newest_few_are_kept(tmp_path, is_sharded):
    for keep, steps in ((1, [9]), (3, [6, 8, 9]), (0, [2, 3, 4, 6, 8, 9])):
        train(tmp_path / str(keep), Toy, sharded_checkpoints=is_sharded, checkpoint_every=2, keep_checkpoints=keep)
        assert [int(name[5:13]) for name in names_in(tmp_path / str(keep))] == steps


def flip_a_bit(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


DAMAGES = {
    "a file is missing": lambda folder: next(folder.glob("rank-00001*")).unlink(),
    "a value has changed": lambda folder: flip_a_bit(next(folder.glob("rank-00001*")), -3),
    "a file is cut short": lambda folder: next(folder.glob("rank-00000*")).write_bytes(b"\0" * 9),
    "the manifest is missing": lambda folder: (folder / "manifest.json").unlink(),
    "the manifest is empty": lambda folder: (folder / "manifest.json").write_text(""),
    "the manifest has changed": lambda folder: flip_a_bit(
        folder / "manifest.json", (folder / "manifest.json").read_text().index('"step": 6') + 8
    ),
}


@pytest.mark.parametrize("damage", DAMAGES)
@on_ranks(2)
def test_a_damaged_checkpoint_is_passed_over(tmp_path, damage):
    out = tmp_path / "parts"
    train(tmp_path / "whole", **SHARDED)
    train(out, stop_at=6, checkpoint_every=4, **SHARDED)
    if trainkit.init().is_main:
        DAMAGES[damage](out / "checkpoints/step-00000006")
        with pytest.raises(InputError, match=f"give {out}/checkpoints/step-00000004 as the weights"):
            trainkit.load(out, Everything())
        trainkit.load(out / "checkpoints/step-00000004", Everything())
        with pytest.raises(InputError, match=r"is missing|doesn't hold the bytes"):
            trainkit.load(out / "checkpoints/step-00000006", Everything())
    train(out, **SHARDED)
    (warning,) = logged_warnings(out)
    assert "falls back to step-00000004" in warning and "step-00000006.damaged" in names_in(out)
    assert_same_models(tmp_path / "whole", out, 0)


@on_ranks(2)
def test_damaged_frozen_weights_and_a_later_format_are_refused_and_nothing_is_touched(tmp_path):
    for name, words in (("frozen", "every checkpoint .* is damaged; .*frozen"), ("later", "has format 3")):
        train(out := tmp_path / name, stop_at=4, **SHARDED)
        before = names_in(out)
        if trainkit.init().is_main and name == "frozen":
            flip_a_bit(next((out / "frozen").iterdir()), -1)
        elif trainkit.init().is_main:
            (out / "checkpoints/step-00000004/manifest.json").write_text('{"format": 3}')
        with pytest.raises(InputError, match=words):
            train(out, **SHARDED)
        assert names_in(out) == before


@on_ranks(2)
def test_it_needs_a_folder_that_all_ranks_see(tmp_path):
    train(tmp_path / "begun", stop_at=4, **SHARDED)
    with mock.patch.object(run_folder, "check_shared", return_value=[1]):
        for name in ("begun", "new"):
            with pytest.raises(InputError, match=r"rank 1 can't see .* Put out on a shared file system"):
                train(tmp_path / name, **SHARDED)
        train(tmp_path / "format 1", strategy="fsdp")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@on_ranks(2)
def test_training_goes_on_during_a_write_and_the_checkpoint_appears_when_the_last_rank_is_through(tmp_path, device):
    write, may_write, seen = chunk_files.write, threading.Event(), {}

    def late(path, chunks):
        assert trainkit.init().is_main or "frozen" in str(path) or may_write.wait(20), "training waits for the write"
        return write(path, chunks)

    class Watching(Everything):
        def after_step(self, model):
            super().after_step(model)
            seen[self.global_step] = (tmp_path / "a/checkpoints/step-00000005").exists()
            if self.global_step == 7:
                may_write.set()
                for thread in threading.enumerate():
                    if thread.name.startswith("trainkit-checkpoint"):
                        thread.join(20)

    settings = {"checkpoint_every": 5, "eval_every": 0, **SHARDED}
    with mock.patch.object(manager, "LARGE", 0), mock.patch.object(chunk_files, "write", late):
        train(tmp_path / "a", Watching, **settings)
    train(tmp_path / "b", **settings)
    assert [seen[step] for step in (6, 7, 8)] == [False, False, True]
    early = [trainkit.load(tmp_path / out / "checkpoints/step-00000005", Everything()).state_dict() for out in "ab"]
    torch.testing.assert_close(*early, rtol=0, atol=0)


@pytest.mark.parametrize("large", [0, 2**26])
@on_ranks(2)
def test_a_full_disk_on_one_rank_stops_all_and_loses_no_checkpoint(tmp_path, large):
    def full(tensors, path, metadata):
        raise OSError(28, "No space left on device")

    train(tmp_path, stop_at=4, **SHARDED)
    before = names_in(tmp_path)
    with (
        mock.patch.object(manager, "LARGE", large),
        mock.patch.object(chunk_files, "save_file", full if trainkit.init().rank else chunk_files.save_file),
        pytest.raises(InputError, match=r"can't write .*rank-00001.*No space left"),
    ):
        train(tmp_path, checkpoint_every=5, **SHARDED)
    *after, unfinished = names_in(tmp_path)
    assert after == before and re.fullmatch(r"step-00000005\.\w+\.partial", unfinished)


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [0, pytest.param(2, id="cuda")])
def test_under_ddp_rank_0_saves_it_alone_after_a_failure(tmp_path, gpus):
    (tmp_path / "script.py").write_text(
        "import trainkit; from tests.toy import Toy; from tests.checkpoint.test_sharded import Adapted\n"
        "trainkit.fit(Adapted(fault='raise', at=5), 'out', batch_size=4, epochs=3, sharded_checkpoints=True)"
    )
    job = torchrun(tmp_path, 2, "script.py", gpus=gpus).finish(launches_in_order=False)
    assert job.code != 0 and "Saved after step 5" in job.output, job.output
    assert names_in(tmp_path / "out")[-1] == "step-00000005" and trainkit.load(tmp_path / "out", Adapted())


def test_the_manifest_holds_whatever_format_1_does(tmp_path):
    versioned = nn.BatchNorm1d(2).state_dict()
    plain = {
        "keys": {1: None, "1": True, (2, "x"): 0.1, "$": "text \ud800"},
        "kinds": [(1,), {2}, torch.Size([3]), b"\xff", 1j, torch.bfloat16, torch.device("cpu"), 2**70, float("inf")],
        "counts": collections.Counter("aab"),
    }
    tensors = {
        "a.b": torch.ones(2, 3).T,
        "a": {"b": torch.zeros(0, 2), "c": torch.tensor(True), "d": torch.randn(2, dtype=torch.complex128)},
        "sparse": torch.eye(3).to_sparse(),
        "array": np.array([[1.5, 2]], ">f4").astype("<f4"),
        "model": versioned,
    }
    encoder = manifest.Encoder(is_main=True)
    text = json.dumps(encoder.encode([plain, tensors, np.array(["ü"])]))
    chunk_files.write(tmp_path / "file", encoder.chunks)
    read_plain, read_tensors, words = manifest.decode(json.loads(text), chunk_files.read([tmp_path / "file"]), {})
    assert repr(read_plain) == repr(plain) and words.tolist() == ["ü"]
    torch.testing.assert_close(read_tensors, tensors, rtol=0, atol=0)
    assert read_tensors["model"]._metadata == versioned._metadata


@on_ranks(1, 3)
def test_format_2_stays_readable(tmp_path):
    """The fixture is step 4 of `train(out, **SHARDED)` on 2 ranks. It stays as it is for good."""
    if trainkit.init().is_main:
        shutil.copytree(Path(__file__).parent / "format-2", tmp_path / "stored")
    assert train(tmp_path / "stored") == pytest.approx(train(tmp_path / "whole"), abs=1e-9)
    assert [step for step, _ in metrics(tmp_path / "stored")] == [5, 6, 7, 8, 9]
    assert_same_models(tmp_path / "whole", tmp_path / "stored", 1e-9)
