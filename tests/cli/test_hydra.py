"""Hydra's own habits, on two ranks."""

import contextlib
import os
from pathlib import Path

import pytest
import yaml
from hydra.core.hydra_config import HydraConfig

import trainkit
from tests.cli.test_config import configure
from tests.cli.test_run import RUN, TOY
from tests.ranks import metrics, on_ranks, torchrun
from tests.toy import Toy
from trainkit.run import main


class Curious(Toy):
    def __init__(self, note: str = "", **arguments):
        super().__init__(**arguments)
        seen = {"note": note, "variable": os.environ.get("HABIT"), "cwd": os.getcwd()}
        Curious.seen = seen | {"folder": HydraConfig.get().runtime.output_dir}


@contextlib.contextmanager
def inside(folder):
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def run(folder, *arguments):
    with inside(folder):
        assert main([*TOY, "train.steps=2", *arguments]) == 0


def stored(out):
    return yaml.safe_load((out / "config.yaml").read_text())


@on_ranks(2)
def test_hydras_folder_variables_and_resolvers(tmp_path):
    habits = ["hydra.run.dir=x/${train.seed}", "+hydra.job.env_set.HABIT=yes", "recipe.note=${hydra:runtime.cwd}"]
    run(tmp_path, f"recipe._target_={__name__}.Curious", *habits, "+wandb.project=p", "hydra.job.chdir=true")
    out = tmp_path / "x/0"
    assert Curious.seen == {"note": str(tmp_path), "variable": "yes", "cwd": str(out), "folder": str(out)}
    assert stored(out)["wandb"] == {"project": "p"} and "HABIT" not in os.environ
    assert os.listdir(tmp_path) == ["x"] and [path.name for path in out.glob("*.log")] == ["train.log"]
    assert "+wandb.project=p" in yaml.safe_load((out / ".hydra/overrides.yaml").read_text())


@on_ranks(2)
def test_hydras_config_knows_the_default_folder(tmp_path):
    run(tmp_path, f"recipe._target_={__name__}.Curious", "recipe.note=${now:%f}")
    assert (Path(Curious.seen["folder"]) / "model.pt").is_file()
    assert len(set(trainkit.all_gather_object(Curious.seen["note"]))) == 1


@on_ranks(2)
def test_a_sweep_from_the_config_and_a_glob(tmp_path):
    if trainkit.init().is_main:
        text = "defaults: [config, _self_]\nhydra: {mode: MULTIRUN, sweeper: {params: {train.seed: '1,2'}}}"
        (tmp_path / "sweep.yaml").write_text(text)
    trainkit.barrier()
    run(tmp_path, "-cp", str(tmp_path), "-cn", "sweep", "hydra.sweep.dir=s", "hydra.sweep.subdir=seed${train.seed}")
    assert [stored(tmp_path / f"s/seed{seed}")["train"]["seed"] for seed in (1, 2)] == [1, 2]
    run(tmp_path, "-m", "optimizer=glob(*)", "~scheduler", "out=g")
    names = [stored(tmp_path / f"g/{job}")["optimizer"]["_target_"] for job in (0, 1)]
    assert names == ["torch.optim.AdamW", "torch.optim.SGD"]
    assert len({rate for _, rate in metrics(tmp_path / "g/0", "lr")}) == 1


def test_a_deleted_key_takes_its_default():
    assert "clip_norm" not in configure("+recipe=fpn", "~train.clip_norm")["train"]
    assert "clip_norm" not in configure("+recipe=graph", "~train.clip_norm")["train"]


@pytest.mark.parametrize("name", ["mine", "config"])
def test_a_primary_config_of_ones_own(tmp_path, name):
    text = "defaults: [config, {recipe: graph}, {override optimizer: sgd}, _self_]\ntrain: {epochs: 7}\n"
    (tmp_path / f"{name}.yaml").write_text(text)
    flags = ["--config-path", str(tmp_path), "--config-name", name]
    config = configure(*flags)
    assert (config["train"]["epochs"], config["recipe"]["depth"]) == (7, 3) and "momentum" in config["optimizer"]
    assert "voxel" in configure(*flags, "recipe=sparse")["recipe"]


@on_ranks(2)
def test_evaluation_takes_its_settings_from_the_run(tmp_path):
    with inside(tmp_path):
        main(["+recipe=graph", "recipe.width=8", "train.batch_size=7", "train.steps=3", "out=a"])
        main(["mode=eval", "weights=a", "out=b"])
        main(["+recipe=graph", "mode=eval", "out=a", "train.batch_size=9"])
    assert metrics(tmp_path / "b", "val/accuracy")[0][1] == metrics(tmp_path / "a", "val/accuracy")[-1][1]
    assert [stored(tmp_path / out)["train"]["batch_size"] for out in ("b", "a/eval")] == [7, 9]


@pytest.mark.slow
def test_a_restart_resumes_a_folder_that_is_named_by_the_time(tmp_path):
    fault = ["recipe.fault=SIGKILL", "recipe.at=5", "train.checkpoint_every=2"]
    job = torchrun(tmp_path, 2, "--max-restarts=1", *RUN, *fault, "out=runs/${now:%H-%M-%S.%f}").finish()
    assert job.code == 0 and "Resuming after step" in job.output, job.output
    assert len(os.listdir(tmp_path / "runs")) == 1
