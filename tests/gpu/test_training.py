"""The loop and the recipes on GPUs, against the CPU."""

import math

import numpy as np
import pytest
import torch

import trainkit
from tests.checkpoint.test_resume import assert_same_weights, train
from tests.gpu import simulator
from tests.ranks import logged_warnings, metrics, on_ranks, run_on, torchrun
from tests.toy import Toy
from tests.train.test_trainer import ADAMW, CASES, Contrastive, FewTargets, check
from trainkit.run import main

slow = pytest.mark.slow
SMALL = {
    "fpn": ["+recipe=fpn", "recipe.image_size=32"],
    "sparse": ["+recipe=sparse", "recipe.width=4"],
    "graph": ["+recipe=graph"],
    "text": ["+recipe=text", "recipe.buckets=512"],
}
LAYERS = {"fpn": "backbone.body.layer1", "graph": "readout", "text": "classify"}  # sparse has a row per point


@pytest.mark.parametrize("case", CASES)
@on_ranks(1, 2, 3, device="cuda")
def test_fit_equals_plain_torch_on_the_cpu(tmp_path, case):
    arguments, settings = CASES[case]
    check(Toy(**arguments), tmp_path, **settings)


@pytest.mark.parametrize("case", CASES)
@on_ranks(2, device="cuda:0")
def test_fit_on_ranks_that_share_a_gpu(tmp_path, case):
    arguments, settings = CASES[case]
    check(Toy(**arguments), tmp_path, **settings)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@on_ranks(3, device="cuda")
def test_a_constant_loss_and_a_gathered_one(tmp_path, strategy):
    for name, recipe in (("constant", FewTargets(0)), ("gathered", Contrastive(samples=9))):
        (tmp_path / name).mkdir(exist_ok=True)
        check(recipe, tmp_path / name, batch_size=8, loss=recipe.plain, strategy=strategy)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@on_ranks(1, 2, device="cuda")
def test_half_precision_with_a_fused_optimiser(tmp_path, precision, strategy):
    settings = {"eval_every": 0, "checkpoint_every": 0, "precision": precision, "strategy": strategy, "clip_norm": 5.0}
    trainkit.fit(Toy(samples=8), tmp_path, ADAMW, batch_size=8, epochs=30, **settings)
    assert metrics(tmp_path)[-1][1] < 0.8 * metrics(tmp_path)[0][1]
    saved = torch.load(tmp_path / "checkpoints/step-00000030.pt")
    assert saved["optimizer"]["param_groups"][0]["fused"]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@on_ranks(2, device="cuda")
def test_a_resume_with_dropout_and_workers_is_exact(tmp_path, precision, strategy):
    options = {"recipe": {"dropout": 0.3, "noise": 0.1}, "precision": precision, "strategy": strategy}
    train(tmp_path / "whole", **options)
    train(tmp_path / "parts", stop_at=5, workers=2, **options)
    train(tmp_path / "parts", **options)
    assert_same_weights(tmp_path / "whole", tmp_path / "parts", 0)


def test_a_run_moves_between_cpus_gpus_and_strategies(tmp_path):
    run_on(1, train, tmp_path / "whole")
    run_on(2, train, tmp_path / "parts", stop_at=2)
    run_on(3, train, tmp_path / "parts", stop_at=4, device="cuda")
    run_on(2, train, tmp_path / "parts", stop_at=7, strategy="fsdp", device="cuda")
    run_on(2, train, tmp_path / "parts")
    assert_same_weights(tmp_path / "whole", tmp_path / "parts", 1e-9)


@pytest.mark.exhaustive(but=["sparse"])
@slow
@pytest.mark.parametrize("recipe", SMALL)
def test_a_recipe_in_every_mode_gives_the_cpus_result(tmp_path, recipe):
    common = [*SMALL[recipe], "train.precision=fp64", "train.batch_size=32"]
    for ranks, device in ((1, "cpu"), (2, "cuda")):
        out = f"out={tmp_path / device}"
        commands = [["train.steps=2", "train.workers=1"], ["mode=eval"]]
        if recipe in LAYERS:
            commands.append(["mode=extract", f"features.layers=[{LAYERS[recipe]}]"])
        for arguments in commands:
            assert run_on(ranks, main, [*common, *arguments, out], device=device, deadline=300) == [0] * ranks
    assert run_on(2, main, [*common, "mode=verify", out], device="cuda", deadline=300) == [0, 0]
    assert_same_weights(tmp_path / "cpu", tmp_path / "cuda", 1e-8)
    score = "val/AP50" if recipe == "fpn" else "val/accuracy"
    assert dict(metrics(tmp_path / "cuda/eval", score)) == pytest.approx(dict(metrics(tmp_path / "cpu/eval", score)))
    if recipe in LAYERS:
        one, other = (np.load(tmp_path / device / f"features/{LAYERS[recipe]}.npy") for device in ("cpu", "cuda"))
        np.testing.assert_allclose(one, other, atol=1e-8)


@pytest.mark.exhaustive(but=["graph"])
@slow
@pytest.mark.parametrize("recipe", SMALL)
def test_a_recipe_in_every_precision_starts_at_the_same_loss(tmp_path, recipe):
    losses = {}
    for precision, strategy in (("fp32", "ddp"), ("bf16", "ddp"), ("fp16", "fsdp")):
        settings = [f"train.precision={precision}", f"train.strategy={strategy}", "train.steps=2"]
        run_on(2, main, [*SMALL[recipe], *settings, f"out={tmp_path / precision}"], device="cuda", deadline=300)
        (_, losses[precision]), (_, second) = metrics(tmp_path / precision)
        assert math.isfinite(second) and logged_warnings(tmp_path / precision) == []
    assert losses == pytest.approx(dict.fromkeys(losses, losses["fp32"]), rel=0.05)


@pytest.mark.exhaustive(but=["ddp"])
@slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_fpn_through_torchrun_with_a_filler_gives_one_cpu_processs_weights(data, tmp_path, strategy):
    """Batches of two images leave the third rank a filler."""
    common = ["+recipe=fpn", f"recipe.data={data / 'bccd_voc_raw'}", "recipe.image_size=64", "train.precision=fp64"]
    common += ["train.batch_size=2", "train.steps=3"]
    run_on(1, main, [*common, f"out={tmp_path / 'cpu'}"])
    job = torchrun(tmp_path, 3, "-m", "trainkit.run", *common, f"train.strategy={strategy}", "out=gpus", gpus=3)
    assert job.finish(300).code == 0 and "3 ranks on cuda" in job.output and "val/AP50" in job.output, job.output
    assert_same_weights(tmp_path / "cpu", tmp_path / "gpus", 1e-8)


class Waits(Toy):
    """Notes how often the host has waited for the GPU, before and after each call of `loss`."""

    def loss(self, model, batch):
        self.waits.append(simulator.syncs())
        errors = self.errors(model, batch)
        positive = trainkit.Mean((errors * (batch["y"] > 0)).sum(), (batch["y"] > 0).sum())  # counted on the GPU
        return {"tokens": trainkit.Mean(errors.sum(), len(errors)), "first": errors[0], "positive": positive}

    def model(self):
        model = super().model()
        del model.rare, model.never
        return model


@on_ranks(2, device="cuda")
def test_an_ordinary_step_waits_for_the_gpu_once(tmp_path):
    if not simulator.is_active():
        return  # only the simulator counts
    recipe = Waits(samples=80)
    recipe.waits = []
    trainkit.fit(recipe, tmp_path, batch_size=4, clip_norm=1.0)
    waits = np.diff(recipe.waits)[10:]  # DDP times its own first ten steps, with waits
    assert waits.tolist() == [1] * 9, waits


class CountedOnTheDevice(Toy):
    def loss(self, model, batch):
        chosen = batch["y"] > 0.9  # of which some steps have none
        count = chosen.sum() if trainkit.init().rank != 1 else int(chosen.sum())
        return trainkit.Mean((self.errors(model, batch) * chosen).sum(), count)


def fit_counted(out):
    trainkit.fit(CountedOnTheDevice(), out, batch_size=2, precision="fp64")


def test_counts_that_stay_on_the_gpu_give_one_cpu_processs_weights(tmp_path):
    run_on(1, fit_counted, tmp_path / "cpu")
    run_on(3, fit_counted, tmp_path / "gpus", device="cuda")
    assert_same_weights(tmp_path / "cpu", tmp_path / "gpus", 1e-8)
    assert dict(metrics(tmp_path / "gpus")) == pytest.approx(dict(metrics(tmp_path / "cpu")))


class Blocks(trainkit.Recipe):
    def dataset(self, split):
        return torch.randn(4, 256) if split == "train" else None

    def model(self):
        self.before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(8)))

    def parameters(self, model):
        self.blocks_at_most = (torch.cuda.max_memory_allocated() - self.before) / (4 * 256**2)
        return model.parameters()

    def loss(self, model, batch):
        return model(batch).mean()


@on_ranks(2, device="cuda")
def test_fsdp_moves_a_model_to_the_gpu_a_block_at_a_time(tmp_path):
    trainkit.fit(recipe := Blocks(), tmp_path, strategy="fsdp")
    assert recipe.blocks_at_most < 6  # its half of the eight, and one more
