"""`loader.mean`, and the stop of a loop that would weigh unequal local batches alike."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset

import trainkit
from tests.ranks import on_ranks, torchrun
from trainkit import InputError, Loader

VALUES = [float(k * k % 11) for k in range(13)]
UNEQUAL = r"local batches of unequal sizes.*loader\.mean\(loss\)"


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class SizedStream(Stream):
    def __len__(self):
        return len(self.items)


class Failing(list):
    def __getitem__(self, position):
        return 1 / 0 if position in (6, 7, 8, 10) else list.__getitem__(self, position)


class Fit:
    """One weight that goes toward the mean of the samples."""

    def __init__(self, group=None):
        device = trainkit.init().device
        self.layer = nn.Linear(1, 1, bias=False).to(device)
        nn.init.zeros_(self.layer.weight)
        self.model = DistributedDataParallel(self.layer, process_group=group)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.25)

    def losses(self, x):
        return (self.model(torch.ones_like(x)[:, None])[:, 0] - x).square()

    def update(self, loss):
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    @property
    def weight(self):
        return self.layer.weight.item()


def by_hand(batches):
    weight = 0
    for batch in batches:
        weight -= 0.5 * (weight - sum(batch) / len(batch))
    return pytest.approx(weight, rel=1e-5)


def in_sixes(values):
    return [values[start : start + 6] for start in range(0, len(values), 6)]


def loader_and_batches(kind):
    world = trainkit.init()
    if kind == "skip":
        return Loader(Failing(VALUES[:12]), 6, shuffle=False, skip=4), [VALUES[:6], [VALUES[9], VALUES[11]]]
    if kind == "cost":
        return Loader(VALUES[:12], 6, shuffle=False, cost=[1] * 11 + [99]), in_sixes(VALUES[:12])
    if kind == "sharded":
        shards, each = [VALUES[: 9 if rank == 0 else 4] for rank in range(world.size)], 6 // world.size
        batches = [[x for shard in shards for x in shard[start : start + each]] for start in range(0, 9, each)]
        return Loader(Stream(shards[world.rank]), 6, sharded=True), batches
    dataset = {"filler": list, "stream": Stream, "sized stream": SizedStream}[kind](VALUES)
    return Loader(dataset, 6, shuffle=False), in_sixes(VALUES)


KINDS = {"filler": 0, "cost": 0, "sized stream": 0, "stream": 2, "skip": 1, "sharded": None}  # updates before a stop


@pytest.mark.filterwarnings("ignore:.*is left out")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@on_ranks(2, 3)
def test_mean_gives_one_processs_weight(device):
    for kind in KINDS:
        (loader, batches), fit = loader_and_batches(kind), Fit()
        for x in loader:
            with loader.step():
                fit.update(loader.mean(fit.losses(x).mean()))
        assert fit.weight == by_hand(batches), kind


@on_ranks(2, 3)
def test_a_plain_mean_stops_as_soon_as_unequal_batches_are_known():
    for kind, updates in KINDS.items():
        (loader, batches), fit = loader_and_batches(kind), Fit()
        with pytest.raises(InputError, match=UNEQUAL):
            for x in loader:
                with loader.step():
                    fit.update(fit.losses(x).mean())
                    trainkit.all_reduce(x.sum())  # a log's, after the update
        assert fit.weight == by_hand(batches[: trainkit.init().size - 1 if updates is None else updates]), kind


@on_ranks(4)
def test_mean_within_a_group():
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    loader, fit = Loader(VALUES, 6, shuffle=False, group=group), Fit(group)
    for x in loader:
        fit.update(loader.mean(fit.losses(x)))  # without collectives, it needs no `loader.step()`
    assert fit.weight == by_hand(in_sixes(VALUES))


@on_ranks(2)
def test_gathers_and_reductions_serve_too():
    ways = [
        lambda losses: trainkit.gather(losses).mean(),
        lambda losses: trainkit.Mean(losses.sum(), len(losses)).reduce(),
        lambda losses: trainkit.all_index_reduce(1, torch.zeros(len(losses)).long(), losses, "mean").sum(),
        lambda losses: 2 * losses.sum() / trainkit.all_reduce(torch.tensor(len(losses))),
        lambda losses: 2 * losses.sum() / sum(trainkit.all_gather_object(len(losses))),
    ]
    for way in ways:
        loader, fit = Loader(VALUES[:9], 6, shuffle=False), Fit()
        for x in loader:
            with loader.step():
                fit.update(way(fit.losses(x)))
        assert fit.weight == by_hand(in_sixes(VALUES[:9]))


@on_ranks(2)
def test_batchnorm_and_a_maximum_weigh_nothing():
    fit, norm = Fit(), trainkit.SyncBatchNorm(1)
    with pytest.raises(InputError, match=UNEQUAL):
        for x in Loader(VALUES[:3], 3):
            trainkit.all_reduce(x.max(), "max")
            fit.update(fit.losses(norm(x[:, None])[:, 0]).mean())


@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize("way", ["accumulation", "scaler", "closure", "two optimizers"])
@on_ranks(2)
def test_ways_to_update(way, weighted):
    loader, fit = Loader(VALUES[:6], 3, shuffle=False), Fit()
    scaler, other = torch.amp.GradScaler("cpu"), torch.optim.SGD(fit.model.parameters(), 0)

    def backward(x, scale=lambda loss: loss):
        loss = fit.losses(x).mean()
        scale(loader.mean(loss) if weighted else loss).backward()

    def run():
        for step, x in enumerate(loader):
            if way == "closure":
                fit.optimizer.step(closure=lambda x=x: backward(x))
            elif way == "scaler":
                backward(x, scaler.scale)
                scaler.step(fit.optimizer)
                scaler.update()
            elif way == "accumulation":
                backward(x, lambda loss: loss / 2)
                if step == 0:
                    continue
                fit.optimizer.step()
            else:
                backward(x)
                other.step()
                fit.optimizer.step()
            fit.optimizer.zero_grad()

    if weighted:
        run()
        assert fit.weight == by_hand([VALUES[:6]] if way == "accumulation" else [VALUES[:3], VALUES[3:6]])
    else:
        with pytest.raises(InputError, match=UNEQUAL):
            run()
        assert fit.weight == 0


@on_ranks(1, 2)
def test_equal_batches_evaluations_and_attacks_are_left_alone():
    looked_at, fit = iter(Loader(VALUES, 3)), Fit()
    next(looked_at)
    for x in Loader(VALUES, 6, shuffle=False, drop_last=True, cost=[1] * 13):
        fit.update(fit.losses(x).mean())
        for sample in Loader(VALUES[:3], 3):
            noise = torch.zeros_like(sample, requires_grad=True)
            (sample + noise).square().sum().backward()
            torch.optim.SGD([noise], 1).step()
        with torch.no_grad():
            next(looked_at)
    assert fit.weight == by_hand(in_sixes(VALUES[:12]))


@on_ranks(1)
def test_one_rank_is_left_alone():
    fit = Fit()
    for x in Loader(VALUES, 6, shuffle=False):
        fit.update(fit.losses(x).mean())
    assert fit.weight == by_hand(in_sixes(VALUES))


@on_ranks(2)
def test_each_of_two_loaders_needs_its_own_mean():
    first, second, fit = Loader(VALUES[:9], 3), Loader(VALUES[:12], 4), Fit()
    for x, y in zip(first, second):
        fit.update(first.mean(fit.losses(x)) + fit.losses(y).mean())
    with pytest.raises(InputError, match=UNEQUAL):
        for x, y in zip(first, second):
            fit.update(fit.losses(x).mean() + second.mean(fit.losses(y)))


@on_ranks(2)
def test_mean_refuses_a_batch_whose_weight_it_cannot_know():
    loader = Loader([None, 1.0, None, 2.0, 3.0, None], 6, shuffle=False, collate=lambda xs: list(filter(None, xs)))
    with pytest.raises(InputError, match=r"dropped samples.*Mean\(total, rows\)"):
        for _ in loader:
            loader.mean(torch.ones(()))
    loader = Loader(VALUES[:9], 6)
    with pytest.raises(InputError, match="reads ahead"):
        for x, _ in itertools.pairwise(itertools.chain(loader, [None])):
            loader.mean(x)


SCRIPT = """
import sys, torch, trainkit
layer = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(layer.weight)
loader = trainkit.Loader(torch.tensor([[0.0], [0.0], [9.0]]), 3, shuffle=False)
weigh = loader.mean if sys.argv[2] == "mean" else lambda loss: loss
if sys.argv[1] == "lightning":
    import lightning
    class Module(lightning.LightningModule):
        def training_step(self, x): return weigh(-self.layer(x).mean())
        def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 1)
    module = Module()
    module.layer = layer
    lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True).fit(module, loader)
else:
    import accelerate
    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), 1), loader)
    for x in loader:
        accelerator.backward(weigh(-model(x).mean()))
        optimizer.step()
    accelerator.end_training()
print(f"WEIGHT {layer.weight.item():.4f}")
"""


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["mean", "plain"])
@pytest.mark.parametrize("library", ["lightning", "accelerate"])
def test_under_lightning_and_accelerate(tmp_path, library, loss):
    (tmp_path / "train.py").write_text(SCRIPT)
    job = torchrun(tmp_path, 2, "train.py", library, loss).finish()
    if loss == "mean":
        assert job.code == 0 and "WEIGHT 3.0" in job.output, job.output
    else:
        assert job.code and "loader.mean(loss)" in job.output and "WEIGHT" not in job.output, job.output


@on_ranks(2)
def test_a_batch_that_is_scored_after_each_update_is_told_its_remedy():
    def run(has_gradients):
        scored, fit = iter(Loader(VALUES, 3)), Fit()
        for x in Loader(VALUES[:12], 4):
            fit.update(fit.losses(x).mean())
            with torch.set_grad_enabled(has_gradients):
                next(scored)

    run(False)
    with pytest.raises(InputError, match=r"take them under torch\.no_grad"):
        run(True)
