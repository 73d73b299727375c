"""A resume with other arguments, weights or samples is refused, and those that only look different go on."""

import argparse
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import trainkit
from tests.ranks import on_ranks, run_on
from trainkit import InputError

RUN = {"batch_size": 4, "steps": 4, "precision": "fp64"}


class Scaled(trainkit.Recipe):
    def __init__(self, scale=1, samples=None, extra=None):
        self.factor, self.samples = scale, samples

    def dataset(self, split):
        samples = torch.arange(600.0).view(300, 2) / 600 if self.samples is None else self.samples
        return samples if split == "train" else None

    def model(self):
        return nn.Linear(2, 1)

    def loss(self, model, batch):
        return (model(batch.double()) - self.factor).square().mean()


class Table(torch.utils.data.Dataset):
    def __init__(self, changed=None, noise=None, unreadable=(), rounding=0.0):
        self.rows = np.arange(2000.0).reshape(1000, 2) / 2000 * (1 + rounding)
        self.rows[changed or []] += 0.1
        self.noise, self.unreadable = noise, unreadable
        self.own = np.random.default_rng()
        self.reads = np.zeros(1000)

    def __len__(self):
        return 1000

    def __getitem__(self, position):
        self.reads[position] += 1
        if position in self.unreadable:
            raise OSError("a corrupt file")
        draw = {None: float, "global": np.random.rand, "own": self.own.random}[self.noise]
        return self.rows[position] + draw()


class Files(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.paths = sorted(folder.iterdir())

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, position):
        return torch.tensor([float(self.paths[position].read_text()), 1])


class InAFolder(Scaled):
    def __init__(self, data):
        super().__init__(samples=Files(data))


def fit(recipe, out, **settings):
    return trainkit.fit(recipe, out, **RUN | settings)


def files_in(out):
    trainkit.barrier()
    found = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    trainkit.barrier()
    return found


def assert_refused(message, recipe, out, **settings):
    before = files_in(out)
    with pytest.raises(InputError, match=message):
        fit(recipe, out, **settings)
    assert files_in(out) == before


def on_main(function):
    trainkit.barrier()
    if trainkit.init().is_main:
        function()
    trainkit.barrier()


@on_ranks(2)
def test_other_arguments_are_refused(tmp_path):
    fit(Scaled(1, extra=argparse.Namespace(loss=nn.L1Loss(), mode="sum")), tmp_path, stop_at=2)
    assert_refused(r"recipe\.scale was 1, and is now 10", Scaled(10), tmp_path)
    assert_refused("extra.loss.class was", Scaled(extra={"loss": nn.MSELoss()}), tmp_path)
    assert_refused("extra.mode was", Scaled(extra=argparse.Namespace(mode="mean")), tmp_path)


@on_ranks(2)
def test_objects_devices_paths_and_changed_attributes_resume(tmp_path):
    def extra(job, steps):
        own = {"rank": trainkit.init().rank, "device": f"cuda:{job}", "log": tmp_path / f"log{job}", "steps": steps}
        return own | {"hook": lambda: job, "object": object(), "limit": float("nan")}

    fit(Scaled(extra=extra(0, 4)), tmp_path, stop_at=1)
    recipe = Scaled(scale=1, extra=extra(1, 5))
    fit(recipe, tmp_path, stop_at=2, steps=5)
    recipe.factor = 0.5
    fit(recipe, tmp_path, steps=5)
    assert recipe.global_step == 5


@on_ranks(1)
def test_a_file_in_an_argument_may_move_but_not_be_another(tmp_path):
    for name, text in {"a": "1", "moved": "1", "other": "2"}.items():
        (tmp_path / name).write_text(text)
    fit(Scaled(extra=str(tmp_path / "a")), tmp_path / "run", stop_at=2)
    assert_refused(r"recipe\.extra was", Scaled(extra=tmp_path / "other"), tmp_path / "run")
    fit(Scaled(extra=tmp_path / "moved"), tmp_path / "run")


@pytest.mark.parametrize("is_sharded", [False, True])
@on_ranks(2)
def test_other_weights_are_refused_and_the_same_may_move_or_go(tmp_path, is_sharded):
    a, b, moved, out = (tmp_path / name for name in ("a", "b", "moved", "run"))
    for scale, folder in ((1, a), (-1, b)):
        fit(Scaled(scale), folder, steps=1, sharded_checkpoints=is_sharded)
    assert_refused("weights was None", Scaled(), a, weights=b, steps=1)
    fit(Scaled(), out, weights=a, stop_at=1)
    assert_refused("weights was", Scaled(), out, weights=b)
    on_main(lambda: (a.rename(moved), b.rename(a)))
    assert_refused("have changed since", Scaled(), out, weights=a)
    fit(Scaled(), out, weights=moved, stop_at=2)
    on_main(lambda: shutil.rmtree(moved))
    for weights in (moved, out, None):
        fit(Scaled(), out, weights=weights)
    assert f"weights: {moved}\n" in (out / "config.yaml").read_text()


@on_ranks(2)
def test_one_changed_row_is_refused_unless_it_is_meant(tmp_path):
    fit(Scaled(samples=Table()), tmp_path, stop_at=1, sharded_checkpoints=True)
    assert_refused(r"dataset\.rows .* has changed", Scaled(samples=Table([777])), tmp_path)
    assert_refused("samples was 1000, and is now 300", Scaled(), tmp_path)
    fit(Scaled(samples=Table(rounding=2e-7)), tmp_path, stop_at=2)
    fit(Scaled(samples=Table([777])), tmp_path, stop_at=3, strict=False)
    fit(Scaled(samples=Table([777])), tmp_path)


@on_ranks(2)
def test_files_may_move_but_not_change(tmp_path):
    def write():
        for name, first in {"a": 0, "moved": 0, "other": 5}.items():
            (tmp_path / name).mkdir()
            for number in range(20):
                (tmp_path / name / str(number)).write_text(str(first + number))

    on_main(write)
    fit(InAFolder(tmp_path / "a"), tmp_path / "whole")
    fit(InAFolder(tmp_path / "a"), tmp_path / "run", stop_at=2)
    assert_refused(r"in sample \d+, sample has changed", InAFolder(tmp_path / "other"), tmp_path / "run")
    fit(InAFolder(tmp_path / "moved"), tmp_path / "run")
    torch.testing.assert_close(*(torch.load(tmp_path / name / "model.pt") for name in ("whole", "run")), rtol=0, atol=0)


class Validated(Scaled):
    def __init__(self, val):
        super().__init__()
        self.val = val

    def dataset(self, split):
        return super().dataset(split) if split == "train" else self.val


@on_ranks(2)
def test_the_validation_data_may_change_until_there_are_scores(tmp_path):
    fit(Validated(Table([5])), tmp_path, stop_at=1, eval_every=2)
    fit(Validated(Table()), tmp_path, stop_at=3, eval_every=2)
    assert_refused("the validation data is another", Validated(Table([5])), tmp_path)


def fit_a_table(out, table, **settings):
    fit(Scaled(samples=Table(**table)), out, skip=50, **settings)


@pytest.mark.parametrize("noise", ["global", "own"])
def test_augmented_and_unreadable_samples_resume_on_other_ranks_and_workers(tmp_path, noise):
    run_on(2, fit_a_table, tmp_path, {"noise": noise, "unreadable": range(0, 1000, 5)}, stop_at=2)
    run_on(1, fit_a_table, tmp_path, {"noise": noise, "unreadable": range(1, 1000, 5)}, workers=1)


class Curriculum(Scaled):
    def __init__(self):
        super().__init__(samples=torch.ones(40, 2))

    def after_step(self, model):
        self.samples += 1

    def state_dict(self):
        return {"level": self.samples[0, 0].item()}

    def load_state_dict(self, state):
        self.samples.fill_(state["level"])


@on_ranks(1)
def test_data_that_the_run_itself_changes_resumes(tmp_path):
    fit(Curriculum(), tmp_path, stop_at=3, checkpoint_every=2)
    (tmp_path / "checkpoints/step-00000003.pt").unlink()
    fit(Curriculum(), tmp_path)


@on_ranks(1)
def test_damaged_weights_name_the_checkpoint_that_has_them_too(tmp_path):
    fit(Scaled(), tmp_path)
    (tmp_path / "model.pt").write_bytes((tmp_path / "model.pt").read_bytes()[:-50])
    with pytest.raises(InputError, match=r"step-00000004\.pt as the weights"):
        trainkit.load(tmp_path, Scaled())
    trainkit.load(tmp_path / "checkpoints/step-00000004.pt", Scaled())


@on_ranks(2)
def test_an_argument_that_was_or_becomes_none_is_refused(tmp_path):
    fit(Scaled(), tmp_path / "without", stop_at=2)
    assert_refused(r"recipe\.extra was None", Scaled(extra={"flip": 0.5}), tmp_path / "without")
    fit(Scaled(extra=nn.L1Loss()), tmp_path / "with", stop_at=2)
    assert_refused(r"recipe\.extra was .* is now None", Scaled(), tmp_path / "with")


@on_ranks(2)
def test_a_loss_with_other_settings_is_refused(tmp_path):
    fit(Scaled(extra=nn.CrossEntropyLoss()), tmp_path, stop_at=2)
    assert_refused(r"label_smoothing was 0\.0", Scaled(extra=nn.CrossEntropyLoss(label_smoothing=0.1)), tmp_path)
    fit(Scaled(extra=nn.CrossEntropyLoss().eval()), tmp_path)


def test_a_mixins_new_gets_the_arguments():
    class Noting:
        def __new__(cls, scale):
            self = super().__new__(cls)
            self.noted = scale
            return self

    class Both(Scaled, Noting):
        pass

    assert Both(3).noted == 3
