"""Named data sets, other splits, sampling weights, and a run's model after the run."""

import json

import numpy as np
import pytest
import torch

import trainkit
from tests.optim.test_phases import error
from tests.ranks import logged_warnings, metrics, on_ranks, torchrun
from tests.toy import Toy
from tests.train.test_recovery import BATCH, Faulty, Rows, train
from trainkit import InputError, fit
from trainkit.run import main


class Named(Faulty):
    def dataset(self, split):
        if split == "train":
            return Rows()
        sets = {"error cases": range(5), "rest": range(5, 19)} if split == "val" else {"rest": range(2)}
        return {name: torch.utils.data.Subset(Rows(), positions) for name, positions in sets.items()}

    def predict(self, model, batch):
        return [(self.run_split, number) for number in batch["id"].tolist()]

    def score(self, predictions):
        assert {name for name, _ in predictions} == {self.run_split}
        return {"accuracy": sum(number for _, number in predictions)}


@on_ranks(1, 3)
def test_named_sets_and_the_test_split(tmp_path):
    train(Named(), tmp_path)
    out = tmp_path / "run"
    assert metrics(out, "val/error cases/accuracy") == [(3, 10), (6, 10)]
    assert metrics(out, "val/rest/accuracy") == [(3, 161), (6, 161)]
    assert "the highest val/error cases/accuracy" in (out / "train.log").read_text()
    assert trainkit.evaluate(Named(), out, "test", out=out, precision="fp64") == {"test/rest/accuracy": 1}
    trainkit.evaluate(Named(), out, out=out, precision="fp64")
    trainkit.barrier()  # rank 0 writes the status last
    assert json.loads((out / "eval/status.json").read_text())["monitor"] == ["val/error cases/accuracy", 1]
    scores = trainkit.evaluate(Faulty(), out / "model.pt", out=out, precision="fp64", batch_size=5)
    assert scores == pytest.approx({"val/loss": error(trainkit.load(out, Faulty()), Rows().x).item()})


class Weighted(Faulty):
    def sample_weights(self, split):
        return [0] * 15 + [1, 1, 1, 9]

    def loss(self, model, batch):
        if model.training:
            self.seen += trainkit.gather(batch["id"]).tolist()
        return super().loss(model, batch)


@on_ranks(1, 3)
def test_sampling_weights_draw_alike_on_any_ranks_and_across_a_resume(tmp_path):
    recipe = Weighted()
    recipe.seen = []
    train(recipe, tmp_path, stop_at=4, drop_last=True, epochs=3)
    train(recipe, tmp_path, drop_last=True, epochs=3)
    sampler = trainkit.RankSampler(19, BATCH, weights=recipe.sample_weights("train"), rank=0, world_size=1)
    expected = []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        expected += sum(sampler, [])[:16]  # noqa: RUF017
    assert recipe.seen == expected and min(expected) == 15 and expected.count(18) > 24


def test_sampling_follows_the_weights_and_repeats_get_draws_of_their_own():
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 4000

        def __getitem__(self, position):
            return position % 2, torch.rand((), dtype=torch.float64)

    ((odd, noise),) = trainkit.Loader(Noisy(), 4000, weights=[1, 3] * 2000)
    assert odd.float().mean() == pytest.approx(0.75, abs=0.03) and len(noise.unique()) == 4000
    for bad in ([0, 0], [1], [1, -1], [1, np.nan]):
        with pytest.raises(InputError, match="weights must"):
            trainkit.RankSampler(2, 1, weights=bad)


class Batched(torch.utils.data.Dataset):
    def __init__(self, draws):
        self.draws, self.singles = draws, 0

    def __len__(self):
        return 40

    def __getitem__(self, position):
        self.singles += 1
        return position + self.draws * torch.rand(()) if self.draws else torch.tensor(float(position))

    def __getitems__(self, positions):
        values = torch.tensor(positions).float()
        return list(values + torch.rand(len(positions)) if self.draws else values)


@pytest.mark.parametrize("draws", [False, True])
def test_getitems_is_used_where_it_changes_nothing(draws):
    plain = type("Plain", (Batched,), {"__getitems__": None})(draws)
    dataset = Batched(draws)
    torch.testing.assert_close(list(trainkit.Loader(dataset, 8)), list(trainkit.Loader(plain, 8)), rtol=0, atol=0)
    assert (dataset.singles < 8) != draws


@pytest.mark.slow
@on_ranks(2)
def test_a_built_in_recipe_evaluates_its_test_file_and_loads(tmp_path):
    rows = {"train": ["good,yes", "bad,no"] * 20, "val": ["good good,yes"]}
    rows["test"] = [f"{' '.join(['good'] * count)},no" for count in (3, 4, 5)] + ["bad bad,no"]
    with trainkit.main_first():
        for split, lines in rows.items():
            if trainkit.init().is_main:
                (tmp_path / f"{split}.csv").write_text("\n".join(["text,label", *lines]))
    out = tmp_path / "run"
    command = ["+recipe=text", "recipe.buckets=64", f"out={out}"]
    main([*command, f"recipe.data={tmp_path}", "train.steps=20", "scheduler=plateau"])
    main([*command, f"recipe.data={tmp_path}", "mode=eval", "split=test"])
    assert metrics(out, "val/accuracy")[-1][1] == 1 and metrics(out / "eval", "test/accuracy") == [(0, 0.25)]
    with pytest.raises(InputError, match="split=test needs labelled data"):
        main([*command, f"recipe.data={tmp_path / 'train.csv'}", "mode=eval", "split=test"])
    with pytest.raises(InputError, match=r"needs Text\.export"):
        main([*command, "mode=export"])
    if trainkit.init().is_main:  # it is no collective
        model = trainkit.load(out)
        assert not model.training and model(["good", "bad"]).argmax(1).tolist() == [1, 0]


class Generates(Faulty):
    def predict(self, model, batch):
        return torch.zeros(len(batch["id"]), 2 + trainkit.init().rank)

    def score(self, predictions):
        return {}


class Detector(Faulty):
    def loss(self, model, batch):
        return super().loss(model, batch) if model.training else [{"boxes": torch.zeros(0, 4)}]


@on_ranks(2)
def test_remedies_that_a_recipe_can_follow(tmp_path):
    with pytest.raises(InputError, match=r"list\(tokens\)") as caught:
        fit(Generates(), tmp_path / "a", precision="fp64")
    assert "pad=" not in str(caught.value)
    with pytest.raises(InputError, match="in eval mode"):
        fit(Detector(), tmp_path / "b", precision="fp64")


class WithMetric(Faulty):
    def predict(self, model, batch):
        return batch["id"]

    def score(self, predictions):
        import torchmetrics

        metric = torchmetrics.MeanMetric()
        metric.update(predictions)
        return {"mean": metric.compute()}


@pytest.mark.slow
def test_a_torchmetrics_metric_in_score_gets_its_remedy(tmp_path):
    (tmp_path / "job.py").write_text(
        f"import trainkit, {__name__} as t\ntrainkit.fit(t.WithMetric(), precision='fp64')"
    )
    job = torchrun(tmp_path, 2, "job.py").finish()
    assert job.code != 0 and "sync_on_compute=False" in job.output, job.output


NO_KEYS = ["~recipe.data", "~recipe.encoding", "~recipe.width", "~recipe.depth"]


class Geometric(trainkit.Recipe):
    def dataset(self, split):
        from torch_geometric.data import Data

        edges = torch.tensor([[0, 1], [1, 0]])
        return [Data(x=torch.randn(2 + k % 3, 3), edge_index=edges, y=torch.randn(1)) for k in range(9)]

    def collate(self, samples):
        from torch_geometric.data import Batch

        return Batch.from_data_list(samples)

    def model(self):
        return torch.nn.Linear(3, 1)

    def loss(self, model, batch):
        pooled = batch.y.new_zeros(batch.num_graphs).index_add(0, batch.batch, model(batch.x)[:, 0])
        return (pooled - batch.y).square().mean()


@pytest.mark.slow
@pytest.mark.usefixtures("torch_geometric")
@on_ranks(2)
def test_pytorch_geometrics_batches_and_graphs(tmp_path):
    from torch_geometric.data import Batch, Data

    assert (
        main(["+recipe=graph", f"recipe._target_={__name__}.Geometric", "mode=verify", *NO_KEYS, f"out={tmp_path}"])
        == 0
    )
    graphs = Geometric().dataset("train")
    torch.testing.assert_close(trainkit.graph_collate(graphs), Batch.from_data_list(graphs).to_dict())
    dicts = [{"num_nodes": 2, "adj": torch.rand(2, 2).to_sparse()} for _ in range(2)]
    ours, theirs = trainkit.graph_collate(dicts, nodes="num_nodes"), Batch.from_data_list([Data(**d) for d in dicts])
    torch.testing.assert_close(ours["adj"].to_dense(), theirs.adj.to_dense())
    assert ours["batch"].tolist() == theirs.batch.tolist()


class Saliency(Faulty):
    counted = 0

    def predict(self, model, batch):
        self.counted += len(batch["id"])
        x = batch["x"].flatten(0, 1).requires_grad_()
        return torch.autograd.grad(model(x).sum(), x)[0].view_as(batch["x"])

    def score(self, predictions):
        return {"distance": predictions.norm()}


@on_ranks(1)
def test_a_predict_that_takes_gradients_sees_each_sample_once(tmp_path):
    recipe = Saliency()
    assert fit(recipe, tmp_path, batch_size=BATCH, precision="fp64", epochs=2)["val/distance"] > 0
    assert recipe.counted == 2 * len(Rows())


class Marking(Saliency):
    def predict(self, model, batch):
        """As the hook of transformers' gradient checkpointing does in every call."""
        x = batch["x"].flatten(0, 1).clone().requires_grad_()
        return torch.tensor([float(model(x).requires_grad)] * len(batch["id"]))


@on_ranks(1)
def test_marking_a_tensor_turns_no_gradients_on(tmp_path):
    assert fit(Marking(), tmp_path, batch_size=BATCH, precision="fp64")["val/distance"] == 0


class Masked(Faulty):
    def model(self):
        model = super().model()
        model.mask = torch.nn.Parameter(torch.tensor([0.0, -torch.inf]))
        return model


@on_ranks(1)
def test_the_ema_of_an_infinite_mask_is_that_mask(tmp_path):
    fit(Masked(), tmp_path, batch_size=BATCH, precision="fp64", ema=0.9)
    assert torch.load(tmp_path / "ema.pt")["mask"].tolist() == [0, -torch.inf]


class Shuffling(Toy):
    """Its first evaluation is the best. The second has another order, and the third lacks that score."""

    def score(self, predictions):
        return [{"accuracy": 0.9, "loss": 2}, {"loss": 1, "accuracy": 0.5}, {"loss": 0}][self.global_step - 1]


@on_ranks(2)
def test_the_monitored_score_stays_the_same(tmp_path):
    fit(Shuffling(), tmp_path, batch_size=4, steps=3, eval_every=1)
    best = torch.load(tmp_path / "checkpoints/step-00000003.pt")["best"]
    assert (best["name"], best["step"]) == ("val/accuracy", 1)
    (warning,) = logged_warnings(tmp_path)
    assert "gave no val/accuracy" in warning


class Seeded(trainkit.Recipe):
    """Its data, and a buffer that isn't saved, come from the run's seed."""

    def dataset(self, split):
        return torch.randn(6, 2)

    def model(self):
        model = torch.nn.Linear(2, 2)
        model.register_buffer("shift", torch.randn(2), persistent=False)
        return model

    def loss(self, model, batch):
        self.shift = model.shift
        return (model(batch) + model.shift).square().mean()

    def export(self, model, folder):
        torch.save(model.shift, folder / "shift.pt")


@on_ranks(2)
def test_evaluate_export_and_load_take_the_seed_of_a_run_of_fit(tmp_path):
    recipe, run = Seeded(), tmp_path / "run"
    scores = fit(recipe, run, seed=3)
    assert trainkit.evaluate(Seeded(), run, out=tmp_path / "eval") == scores
    assert trainkit.evaluate(Seeded(), run, out=tmp_path / "other", seed=0) != scores
    assert trainkit.load(run, Seeded()).shift.equal(recipe.shift)
    assert torch.load(trainkit.export(Seeded(), run, tmp_path / "shipped") / "shift.pt").equal(recipe.shift)
