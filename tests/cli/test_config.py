import dataclasses
import inspect
import subprocess
import sys
from typing import ClassVar

import pytest

from trainkit import InputError
from trainkit.cli import composer, config, launch
from trainkit.cli.arguments import Parser
from trainkit.train import schedules
from trainkit.train.config import Settings
from trainkit_recipes import Labelled


def configure(*arguments):
    with composer.opened(Parser().parse(arguments)) as hydra:
        (overrides,) = hydra.sweep().jobs
        return config.check(config.resolved(hydra.compose(overrides)), hydra.options("recipe"))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("+recipe=grahp", "Did you mean graph"),
        ("train.epoch=2", "Did you mean train.epochs"),
        ("trian.epochs=2", "Did you mean train.epochs"),
        ("epochs=2", "Did you mean train.epochs"),
        ("lr=1", "Did you mean optimizer.lr"),
        ("recipe.widht=2", "Did you mean recipe.width"),
        ("optimizer.weight_decai=2", "Did you mean optimizer.weight_decay"),
        ("optimizer=sdg", "Did you mean sgd"),
        ("optimizer.lr=fast", "must be a number"),
        ("mode=evl", "Did you mean eval"),
        ("train.precision=bf61", "Did you mean bf16"),
        ("train.epochs=two", "whole number"),
        ("train.batch_size=0", "above 0"),
        ("train.seed=1,2", "--multirun"),
        ("recipe.data=tsets", "Did you mean tests"),
        ("recipe._target_=tests.toy.Tov", "Did you mean Toy"),
        ("recipe._target_=nowhere.Mine", "no module nowhere"),
        ("--multirum", "Did you mean --multirun"),
        ("train.monitor=é(", "quote it twice"),
        ("fpn", "Write key=value"),
        ("+trian.epochs=2", "Did you mean train.epochs"),
        ("+epochs=2", "Did you mean train.epochs"),
        ("~optimizer", "optimizer=NAME"),
        ("hydra/launcher=joblib", "pip install hydra-joblib-launcher"),
        ("hydra/sweeper=optuna", "It works with `trainkit --multirun`"),
        ("tracker=mlflw", "Did you mean mlflow"),
        ("+hydra.callbacks.a._target_=x.Y", "hydra.callbacks"),
        ("hydra.job_logging.root.level=DEBUG", "hydra.job_logging"),
        ("hydra.verbose=true", "hydra.verbose"),
        ("--config-name=nothing", "nothing"),
        ("--shell-completion", "under torchrun"),
    ],
)
def test_a_mistake_gets_one_short_message(mistake, message):
    with pytest.raises(InputError, match=message) as caught:
        configure(*["+recipe=graph"] * (not mistake.startswith("+recipe")), mistake)
    assert len(str(caught.value)) < 250


@pytest.mark.parametrize("path", ["my runs/é", "lr=0.1,b=2", "it's [new] (2)", "007", "back\\slash\\"])
def test_paths_are_text(path):
    assert configure("+recipe=graph", f"out={path}")["out"] == path


def test_the_yaml_defaults_are_those_of_fit():
    with composer.opened(Parser().parse([])) as hydra:
        defaults = config.resolved(hydra.compose([]))
    assert defaults["train"] == dataclasses.asdict(Settings())
    assert defaults["optimizer"] == {"_target_": "torch.optim.AdamW", **schedules.adamw.keywords}
    assert all(
        defaults["scheduler"][key] == inspect.signature(schedules.cosine).parameters[key].default
        for key in ("warmup", "final")
    )


def test_the_launcher_tells_torchruns_flags_from_ours():
    arguments = [
        "--nproc-per-node",
        "3",
        "+recipe=fpn",
        "--max-restarts=2",
        "-m",
        "--standalone",
        "--config-dir",
        "conf",
    ]
    assert launch.split(arguments) == (
        ["--nproc-per-node", "3", "--max-restarts=2", "--standalone"],
        ["+recipe=fpn", "-m", "--config-dir", "conf"],
    )


@pytest.mark.slow
def test_importing_trainkit_is_light():
    heavy = ("hydra", "tensorboard", "torchvision", "torch._dynamo")
    code = f"import sys, trainkit; print([m for m in {heavy} if m in sys.modules])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120).stdout == "[]\n"


@pytest.mark.parametrize(
    ("line", "message"), [("trian: {epochs: 3}", "Did you mean train"), ("optimizer: sgd", "override /optimizer")]
)
def test_a_mistake_in_a_recipes_yaml(tmp_path, line, message):
    (tmp_path / "recipe").mkdir()
    text = "# @package _global_\nsize: 5\nrecipe: {_target_: tests.toy.Toy, samples: '${size}'}\n"
    (tmp_path / "recipe/own.yaml").write_text(text)
    assert configure("--config-dir", str(tmp_path), "+recipe=own")["recipe"]["samples"] == 5
    (tmp_path / "recipe/own.yaml").write_text(text + line)
    with pytest.raises(InputError, match=message):
        configure("--config-dir", str(tmp_path), "+recipe=own")


class WithFewerKeys:
    def __init__(self, data=None, width=8, depth=1):
        pass


def test_a_users_class_in_a_built_in_file_deletes_the_keys_that_it_lacks():
    own = f"recipe._target_={__name__}.WithFewerKeys"
    assert list(configure("+recipe=graph", own, "~recipe.encoding")["recipe"]) == ["_target_", "data", "width", "depth"]
    for chosen in (["+recipe=graph", "recipe.encoding=null"], ["+recipe=fpn_finetune"]):
        with pytest.raises(InputError, match="there is no setting recipe"):
            configure(*chosen, own)


class Downloading(Labelled):
    def __init__(self, data=None):
        pass


class Reading(Downloading):
    config_keys: ClassVar = {"paths": ("data",)}


def test_only_a_path_that_the_recipe_declares_must_exist():
    assert configure(f"+recipe._target_={__name__}.Downloading", "+recipe.data=tsets")["recipe"]["data"] == "tsets"
    with pytest.raises(InputError, match="Did you mean tests"):
        configure(f"+recipe._target_={__name__}.Reading", "+recipe.data=tsets")


def test_the_last_of_repeated_overrides_wins():
    assert configure("+recipe=graph", "train.epochs=10", "train.epochs=1", "train.epochs=10")["train"]["epochs"] == 10


@pytest.mark.parametrize("value", ["$(touch ran)", "`touch ran`(", 'it\'s (a) "b" \\', "é(", "a,b!", "(${HOME}"])
def test_the_remedy_for_a_value_keeps_it_text_in_the_shell_and_in_hydra(tmp_path, value):
    with pytest.raises(InputError, match="quote it twice") as caught:
        configure("+recipe=graph", f"train.monitor={value}")
    pasted = str(caught.value).partition("quote it twice: ")[2]
    word = subprocess.check_output(["bash", "-c", f"printf %s {pasted}"], cwd=tmp_path, text=True)
    assert configure("+recipe=graph", word)["train"]["monitor"] == value and not (tmp_path / "ran").exists()
