"""Ordinary recipes whose result would be wrong without an error. Each has a sound neighbour that is left alone."""

import functools
import json

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import trainkit
from tests.modes.test_modes import TOY, verify
from tests.ranks import logged_warnings, metrics, on_ranks
from tests.toy import Toy
from tests.train.test_trainer import Contrastive, check
from trainkit import InputError, Mean, compat, fit

devices = pytest.mark.parametrize("device", ["cpu", "cuda"])
needs_hooks = pytest.mark.skipif(not compat.has_collective_hooks(), reason="needs torch 2.14")


def constant(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)


class OneWeight(trainkit.Recipe):
    """After one step the weight is minus the mean of the samples."""

    def __init__(self, *samples):
        self.samples = samples

    def dataset(self, split):
        return [None if x is None else torch.tensor([float(x)]) for x in self.samples] if split == "train" else None

    def model(self):
        layer = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(layer.weight)
        return layer

    def loss(self, model, batch):
        return model(batch).mean()

    def trained(self, out, batch_size=None, **settings):
        sgd = functools.partial(torch.optim.SGD, lr=1.0)
        fit(self, out, sgd, constant, batch_size=batch_size or len(self.samples), **settings)
        trainkit.barrier()
        return torch.load(out / "model.pt")["weight"].item()


@devices
@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=pytest.mark.exhaustive)])
@on_ranks(2)
def test_fp16_overflows_only_where_one_process_does(tmp_path, device, strategy):
    class InFloat32(OneWeight):
        def loss(self, model, batch):
            return model(batch).float().mean()

    assert InFloat32(0, 1).trained(tmp_path, precision="fp16", strategy=strategy) == -0.5
    assert metrics(tmp_path, "train/skipped_updates") == []


@on_ranks(1, 2)
def test_an_update_that_fp16_skips_is_recorded(tmp_path):
    assert OneWeight(0, 100).trained(tmp_path, precision="fp16") == 0
    assert metrics(tmp_path, "train/skipped_updates") == [(1, 1)]
    assert "Step 1 skips an update" in (tmp_path / "train.log").read_text()


class DropsNone(OneWeight):
    def collate(self, samples):
        return torch.stack([sample for sample in samples if sample is not None])


@pytest.mark.parametrize("place", range(4))  # so that it falls to either rank
@on_ranks(2)
def test_a_collate_that_drops_samples_stops_the_run_and_mean_mends_it(tmp_path, place):
    class Mended(DropsNone):
        def loss(self, model, batch):
            return Mean(model(batch).sum(), len(batch))

    samples = [1, 2, 6]
    samples.insert(place, None)
    with pytest.raises(InputError, match=r"(?s)depends on how the batch is cut.*collate.*Mean\(total, count\)"):
        DropsNone(*samples).trained(tmp_path / "plain", workers=place % 2)
    assert Mended(*samples).trained(tmp_path / "mended") == pytest.approx(-3)
    assert logged_warnings(tmp_path / "mended") == []


LAYOUTS = {
    "time first": (lambda samples: torch.stack(samples, dim=1), lambda batch: batch.T),
    "a list": (list, torch.stack),
    "two views": (lambda samples: torch.stack(samples * 2), lambda batch: batch),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(2)
def test_other_layouts_of_a_batch_get_no_warning(tmp_path, layout):
    recipe = OneWeight(1, 2, 6, 3, 8)
    recipe.collate, as_rows = LAYOUTS[layout]
    recipe.loss = lambda model, batch: model(as_rows(batch)).mean()
    assert recipe.trained(tmp_path) == pytest.approx(-4) and logged_warnings(tmp_path) == []


class Codebook(Toy):
    """It counts its rows with torch.distributed, as vector quantisers do."""

    def model(self):
        model = super().model()
        model.register_buffer("seen", torch.zeros(()))
        return model

    def loss(self, model, batch):
        count = batch["x"].new_tensor(len(batch["size"]))
        dist.all_reduce(count)
        model.seen += count
        return super().loss(model, batch)


@needs_hooks
@devices
@on_ranks(2)
def test_a_raw_collective_that_counts_a_filler_stops_the_run(tmp_path, device):
    with pytest.raises(InputError, match=r"all_reduce \(test_wrong_answers.py:\d+ in loss\).*train.drop_last"):
        fit(Codebook(samples=3), tmp_path / "filler", batch_size=2)
    fit(Codebook(samples=3), tmp_path / "whole", batch_size=2, drop_last=True)
    trainkit.barrier()
    assert logged_warnings(tmp_path / "whole") == [] and torch.load(tmp_path / "whole/model.pt")["seen"] == 2


@needs_hooks
@devices
@on_ranks(2)
def test_verify_gives_a_verdict_on_a_raw_collective(tmp_path, device):
    recipe = [*TOY, f"recipe._target_={__name__}.Codebook"]
    code, log = verify(tmp_path / "filler", *recipe)
    assert code == 1 and "train.drop_last" in log and "FAILED" in log, log
    code, log = verify(tmp_path / "whole", *recipe, "train.drop_last=true")
    assert code == 0 and "WARNING" not in log, log


class Wrapped(Toy):
    def __init__(self, how):
        super().__init__(norm=False)
        self.how = how

    def wrap(self, module):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import Replicate
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("outer", "inner"))
        if self.how == "hsdp":
            return fully_shard(module, mesh=mesh)
        if self.how == "a DDP of one":
            return DistributedDataParallel(module, process_group=mesh["outer"].get_group())
        parallelize_module(module.model.body[0], mesh["inner"], ColwiseParallel(output_layouts=Replicate()))
        return fully_shard(module, mesh=mesh["outer"]) if self.how == "beside FSDP" else module


@pytest.mark.parametrize("how", ["alone", "beside FSDP", "a DDP of one"])
@on_ranks(2)
def test_tensor_parallelism_is_refused(tmp_path, how):
    with pytest.raises(InputError, match=r"Recipe.wrap gave .* as tensor or pipeline parallelism does"):
        fit(Wrapped(how), tmp_path)


@on_ranks(2)
def test_a_mesh_that_is_data_parallel_is_not(tmp_path):
    settings = {"batch_size": 4, "precision": "fp64"}
    expected = fit(Toy(norm=False), tmp_path / "ddp", **settings)
    assert fit(Wrapped("hsdp"), tmp_path / "hsdp", **settings) == pytest.approx(expected, abs=1e-9)


@on_ranks(1, 2)
def test_a_loss_that_gathers_sees_the_whole_batch_under_accumulate(tmp_path):
    for accumulate in (1, 2, "auto"):
        fit(Contrastive(norm=False), tmp_path / str(accumulate), batch_size=8, accumulate=accumulate, precision="fp64")
        trainkit.barrier()
        assert dict(metrics(tmp_path / str(accumulate))) == pytest.approx(dict(metrics(tmp_path / "1")))
        assert logged_warnings(tmp_path / str(accumulate)) == []


class Named(Toy):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def score(self, predictions):
        return {self.name: 1 / self.global_step}


@pytest.mark.parametrize(
    ("name", "monitor", "is_asked"),
    [
        ("misclassification_rate", None, True),
        ("bits_per_dim", "bits_per_dim", True),
        ("accuracy_drop", None, True),
        ("tpr_at_fpr", None, True),
        ("mean_rank", "-mean_rank", False),
        ("ndcg@10", None, False),
        ("top1_error", None, False),
    ],
)
@on_ranks(1)
def test_a_score_of_unknown_mode_picks_no_best_weights(tmp_path, name, monitor, is_asked):
    fit(Named(name), tmp_path, epochs=2, monitor=monitor)
    assert [f"train.monitor=-{name}" in text for text in logged_warnings(tmp_path)] == [True] * is_asked
    assert (tmp_path / "best.pt").exists() != is_asked


@pytest.mark.parametrize("follower", ["patience", "plateau"])
@on_ranks(2)
def test_what_follows_a_score_of_unknown_mode_asks_for_its_sign(tmp_path, follower):
    options = {"patience": 2} if follower == "patience" else {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau}
    for _ in range(2):
        with pytest.raises(trainkit.InputError, match=r"train\.monitor=-mean_rank if lower"):
            trainkit.fit(Named("mean_rank"), tmp_path, epochs=4, **options)
    trainkit.fit(Named("mean_rank"), tmp_path, epochs=4, monitor="-mean_rank", **options)
    assert torch.load(tmp_path / "checkpoints/step-00000004.pt")["best"]["step"] == 4


@on_ranks(2)
def test_a_scores_name_may_have_a_lone_surrogate(tmp_path):
    name = "AP/caf\udce9"
    for epochs in (1, 2):
        assert fit(Named(name), tmp_path, epochs=epochs) == {f"val/{name}": 1 / epochs}
    assert f"val/{name}" in json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])


class Sparse(OneWeight):
    def model(self):
        return nn.Embedding(3, 1, sparse=True, _weight=torch.zeros(3, 1))

    def loss(self, model, batch):
        return model(batch.long()).mean()


@devices
@on_ranks(2)
def test_a_sparse_embedding_trains_on_gloo_and_is_refused_on_nccl(tmp_path, device):
    train = functools.partial(fit, Sparse(0, 0, 0, 2), tmp_path, functools.partial(torch.optim.SGD, lr=1), constant)
    if device == "cuda":
        with pytest.raises(InputError, match="sparse=False"):
            train()
        return
    train()
    assert trainkit.load(tmp_path, Sparse()).weight.flatten().tolist() == [-0.75, 0, -0.25]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"workers": 10**10}, "a rank may have 1024"), ({"epochs": 10**8, "max_cost": 4}, "length as train.steps")],
)
@on_ranks(2)
def test_a_huge_setting_is_refused_at_once(tmp_path, settings, message):
    recipe = OneWeight(1, 2, 3)
    recipe.cost = lambda split: [1, 2, 3]
    with pytest.raises(InputError, match=message):
        fit(recipe, tmp_path, **settings)


class Perturbed(Toy):
    """It finds an adversarial direction with a backward pass of its own."""

    def __init__(self, how, norm):
        super().__init__(norm=norm, samples=9)
        self.how = how

    def model(self):
        model = super().model()
        model.head[0].weight.register_hook(lambda gradient: gradient.clamp(-1e9, 1e9))
        return model

    def errors(self, model, batch):
        if not model.training:
            return super().errors(model, batch)
        x = batch["x"].clone().requires_grad_()
        total = super().errors(model, batch | {"x": x}).sum()
        if self.how == "grad":
            (x.grad,) = torch.autograd.grad(total, x)
        else:
            total.backward()
            model.zero_grad()
        return super().errors(model, batch | {"x": batch["x"] + 0.1 * x.grad.sign()})


@pytest.mark.parametrize(("how", "norm", "accumulate"), [("grad", True, 1), ("backward", False, 2)])
@on_ranks(2)
def test_a_loss_with_a_backward_pass_of_its_own_and_a_hook_on_a_parameter(tmp_path, how, norm, accumulate):
    check(Perturbed(how, norm), tmp_path, accumulate=accumulate)
