"""`train.compile`, against the same training in one process with torch alone. Most cases skip inductor's kernels."""

import random
import re
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainkit
from tests.ranks import logged_warnings, on_ranks, torchrun
from tests.toy import Toy
from tests.train.test_trainer import check
from trainkit import Mean, fit

pytestmark = pytest.mark.slow


def without_inductor():
    return torch.compiler.set_stance(force_backend="aot_eager")


def assert_alike(folder):
    torch.testing.assert_close(*(torch.load(folder / name / "model.pt") for name in ("compiled", "eager")))


def graphs(run):
    """The counts that the log gives."""
    return [int(count) for count in re.findall(r"has made (\d+) graph", (run / "train.log").read_text())]


@on_ranks(1, 3, deadline=600)
def test_inductor_agrees_with_one_uncompiled_process(tmp_path):
    """On 3 ranks, the last batch leaves two of them a filler."""
    check(Toy(samples=5), tmp_path, compile=True)
    assert graphs(tmp_path / "run")[0] == 1


class Parts(Toy):
    """The loss calls the parts of a ModuleDict, and leaves one out."""

    def model(self):
        body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh())
        return nn.ModuleDict({"body": body, "head": nn.Linear(8, 1), "aside": nn.Sequential(nn.Linear(8, 1))})

    def errors(self, model, batch):
        return (model["head"](model["body"](batch["x"]))[:, 0] - batch["y"]).square()

    def loss(self, model, batch):
        errors = self.errors(model, batch)
        self.log(largest=errors.max())
        return Mean(errors.sum(), len(errors))


@on_ranks(2)
def test_the_parts_of_a_model_are_one_graph_for_all_sizes(tmp_path):
    with without_inductor():
        check(Parts(samples=24), tmp_path, compile=True)
    assert graphs(tmp_path / "run") == [1, 2]


class Choosy(Parts):
    """A rank without sample 3 runs the model, and then has no loss."""

    def loss(self, model, batch):
        errors = self.errors(model, batch)
        return Mean(errors[batch["rare"]].sum(), batch["rare"].sum()) if batch["rare"].any() else None


@on_ranks(2)
def test_a_rank_whose_loss_leaves_the_graph_out_still_goes_backward(tmp_path):
    recipe = Choosy(samples=4)
    with without_inductor():
        check(recipe, tmp_path, compile=True, loss=lambda model, b: recipe.errors(model, b)[b["rare"]].mean())


class Gathering(Parts):
    def loss(self, model, batch):
        errors = self.errors(model, batch)
        return trainkit.gather(errors).sum().sqrt() + Mean(errors.sum(), len(errors)).reduce().sqrt()


@pytest.mark.parametrize("whole_graphs", [False, True])
@on_ranks(3)
def test_collectives_in_the_loss_with_fillers(tmp_path, whole_graphs):
    def loss(model, batch):
        errors = recipe.errors(model, batch)
        return errors.sum().sqrt() + errors.mean().sqrt()

    recipe = Gathering(samples=5)
    with without_inductor(), torch._dynamo.config.patch(capture_dynamic_output_shape_ops=whole_graphs):
        check(recipe, tmp_path, compile=True, loss=loss)
    assert graphs(tmp_path / "run")[0] == (1 if whole_graphs else 2)


class Blocks(Parts):
    def model(self):
        """A bias before BatchNorm has only rounding noise for a gradient, which Adam would magnify."""
        blocks = [nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh()) for _ in range(10)]
        return nn.ModuleDict({"body": nn.Sequential(nn.Linear(4, 8, bias=False), *blocks), "head": nn.Linear(8, 1)})


@on_ranks(2, deadline=300)
def test_fsdp_is_compiled_block_by_block(tmp_path):
    ran = []

    def backend(graph, _inputs):
        def run(*inputs):
            ran.append(str(graph.graph))
            return graph(*inputs)

        return run

    with torch.compiler.set_stance(force_backend=backend):
        check(Blocks(samples=9), tmp_path, compile=True, strategy="fsdp", epochs=1)
    assert sum("pool_statistics" in graph and "linear" in graph and "tanh" in graph for graph in ran) == 3 * 10
    assert graphs(tmp_path / "run")[0] < 10


class Checkpointed(Parts):
    """The recomputed function sets a variable, as those of transformers do."""

    def __init__(self, layers):
        super().__init__(samples=8)
        self.layers = layers

    def model(self):
        model = super().model()
        model["body"][1].track_running_stats = False  # which the second pass would move again
        return model

    def recomputed(self, model, x):
        self.has_run = True
        return model["body"][: self.layers](x)

    def errors(self, model, batch):
        hidden = checkpoint(self.recomputed, model, batch["x"], use_reentrant=False)
        return (model["head"](model["body"][self.layers :](hidden))[:, 0] - batch["y"]).square()


@pytest.mark.parametrize("layers", [1, 2], ids=["before BatchNorm", "around BatchNorm"])
@on_ranks(2)
def test_activation_checkpointing(tmp_path, layers):
    with without_inductor():
        check(Checkpointed(layers), tmp_path, compile=True)
    assert (graphs(tmp_path / "run")[0] == 1) == (layers == 1)


@pytest.mark.parametrize("settings", [{"accumulate": 2}, {"virtual_ranks": 3}, {"sync_bn": "skippable"}], ids=str)
@on_ranks(2, deadline=300)
def test_other_settings(tmp_path, settings):
    with without_inductor():
        check(Toy(samples=7, norm="accumulate" not in settings), tmp_path, compile=True, **settings)


class Short(Parts):
    """Rank 1 runs out of memory in its first pass, while rank 0 waits for it inside a graph."""

    has_failed = False

    def loss(self, model, batch):
        self.allocate()
        return super().loss(model, batch)

    @torch.compiler.disable
    def allocate(self):
        if trainkit.init().rank == 1 and not self.has_failed:
            self.has_failed = True
            raise torch.OutOfMemoryError("CUDA out of memory")


@on_ranks(2)
def test_an_attempt_is_abandoned_from_inside_a_graph(tmp_path):
    with without_inductor():
        for name in ("compiled", "eager"):
            settings = {"accumulate": "auto", "precision": "fp64", "compile": name == "compiled"}
            fit(Short(samples=8), tmp_path / name, batch_size=8, steps=2, **settings)
    assert_alike(tmp_path)


@on_ranks(2, device="cuda", deadline=400)
def test_on_cuda_with_fillers(tmp_path):
    with without_inductor():
        check(Parts(samples=5), tmp_path, compile=True)
    assert graphs(tmp_path / "run")[0] == 1


class Capturing(Parts):
    """The hook comes when the model has been compiled without it."""

    def errors(self, model, batch):
        errors = super().errors(model, batch)
        with trainkit.capture(model, "body.0") as features:
            super().errors(model, batch)
        return errors + features["body.0"].square().mean(1)


@on_ranks(2)
def test_capture_in_the_loss(tmp_path):
    with without_inductor():
        check(Capturing(samples=8), tmp_path, compile=True)


@on_ranks(1, deadline=600)
def test_dropout_draws_what_it_does_uncompiled(tmp_path):
    for name in ("compiled", "eager"):
        fit(Toy(dropout=0.5), tmp_path / name, batch_size=11, epochs=1, precision="fp64", compile=name == "compiled")
    assert_alike(tmp_path)


class Mixing(Parts):
    def __init__(self):
        super().__init__()
        self.generator = random.Random(0)

    def errors(self, model, batch):
        order = [1, 2, 3, 4]
        random.shuffle(order)
        factor = order[0] + random.sample(range(9), 1)[0] + self.generator.random()
        return super().errors(model, batch) * np.random.rand() * random.random() * factor


@on_ranks(2)
def test_the_ranks_still_agree_on_the_draws_of_python_and_numpy(tmp_path):
    with without_inductor():
        for name in ("compiled", "eager"):
            fit(Mixing(), tmp_path / name, batch_size=4, steps=8, precision="fp64", compile=name == "compiled")
    assert_alike(tmp_path)


class Adaptive(Parts):
    """It weighs its loss by a gradient, as VQGAN does."""

    def errors(self, model, batch):
        errors = super().errors(model, batch)
        (gradient,) = torch.autograd.grad(errors.sum(), model["head"].weight, retain_graph=True)
        return errors / (1 + gradient.norm())


class Taught(Parts):
    def errors(self, model, batch):
        with torch.inference_mode():
            target = model["body"](batch["x"] + 1)
        return super().errors(model, batch) + (model["body"](batch["x"]) - target.clone()).square().mean(1)


@pytest.mark.parametrize("kind", [Adaptive, Taught])
@on_ranks(2)
def test_a_loss_may_take_gradients_or_use_inference_mode(tmp_path, kind):
    with without_inductor():
        for name in ("compiled", "eager"):
            recipe = kind()
            recipe.dataset = lambda split: Toy().dataset(split) if split == "train" else None
            settings = {"compile": name == "compiled", "verify": kind is not Adaptive}  # whose weight is local
            fit(recipe, tmp_path / name, batch_size=4, steps=4, precision="fp64", **settings)
    assert_alike(tmp_path)


@on_ranks(2)
def test_a_rank_whose_compiler_fails_goes_on_uncompiled(tmp_path):
    def failing(_graph, _inputs):
        raise RuntimeError("no kernel for this")

    with torch.compiler.set_stance(force_backend="aot_eager" if trainkit.init().is_main else failing):
        fit(Parts(samples=5), tmp_path / "compiled", batch_size=4, precision="fp64", compile=True)
    fit(Parts(samples=5), tmp_path / "eager", batch_size=4, precision="fp64")
    assert_alike(tmp_path)


class Untraceable(Toy):
    @torch.compiler.disable
    def loss(self, model, batch):
        return super().loss(model, batch)


@on_ranks(2)
def test_it_warns_if_nothing_was_compiled(tmp_path):
    fit(Untraceable(), tmp_path, batch_size=4, steps=2, compile=True)
    (warning,) = logged_warnings(tmp_path)
    assert "has made no graph" in warning


class Forgetful(Parts):
    def model(self):
        return nn.ModuleDict({**super().model(), "aside": nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))})

    def errors(self, model, batch):
        model["aside"](batch["x"])
        return super().errors(model, batch)


@on_ranks(2)
def test_it_warns_of_gradients_that_only_compiled_code_gives(tmp_path):
    with without_inductor():
        fit(Forgetful(), tmp_path, batch_size=4, steps=10, compile=True)
    (warning,) = logged_warnings(tmp_path)
    assert "aside.0.weight" in warning and "body" not in warning


class Skipping(Toy):
    """All its batches have one size, so no rank is compiling when rank 1 skips the layer."""

    is_skipping = False

    def dataset(self, split):
        return [super().dataset(split)[0]] * 40 if split == "train" else None

    def after_step(self, model):
        if self.global_step == 2 and trainkit.init().rank == 1:
            self.is_skipping = True

    def loss(self, model, batch):
        return without_the_body(model, batch) if self.is_skipping else super().loss(model, batch)


@torch.compiler.disable
def without_the_body(model, batch):
    print(f"FAULT {time.time()}", flush=True)
    return model.never(batch["x"].repeat(1, 2)).sum()


def test_a_skipped_layer_is_named_within_seconds(tmp_path):
    arguments = [f"+recipe._target_={__name__}.Skipping", "train.compile=true", "train.batch_size=4"]
    job = torchrun(tmp_path, 2, "-m", "trainkit.run", *arguments).finish(deadline=600)
    assert job.code != 0
    assert re.search(r'rank 0 +SyncBatchNorm "body.1" +toy.py:\d+ in forward', job.output), job.output
    assert job.ended - float(re.search(r"FAULT (\S+)", job.output)[1]) < 30
