"""`mode=eval`, `mode=extract` and `mode=verify`, through the command line's entry point on pooled ranks."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import trainkit
from tests.ranks import ROOT, metrics, on_ranks
from tests.toy import Toy
from trainkit import InputError
from trainkit.run import main

TOY = ["--config-dir", str(ROOT / "tests/conf"), "+recipe=toy"]


def verify(out, *arguments):
    code = main([*arguments, "mode=verify", f"out={out}"])
    return code, (out / "verify.log").read_text()


@on_ranks(2, 3)
def test_verify_passes_a_sound_recipe_and_sets_dropout_aside(tmp_path):
    code, log = verify(
        tmp_path, *TOY, "recipe.dropout=0.5", "recipe.noise=0.1", "recipe.fault=rare", "train.accumulate=2"
    )
    assert code == 0 and "PASSED" in log and "Dropout was set aside" in log, log


FAULTS = {
    "train.sync_bn=false": (1, "output of layer 'body.1' (BatchNorm1d). This BatchNorm isn't synchronised"),
    "recipe.fault=own count": (1, "They part in the loss (loss at step 1)"),
    "recipe.fault=centre": (1, "input of the model (Net). The code just before it mixes the samples"),
    "recipe.fault=own generator": (1, "an unseeded generator of its own"),
    "recipe.fault=random": (2, "INCONCLUSIVE"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
@on_ranks(2)
def test_verify_names_a_planted_fault(tmp_path, fault):
    code, log = verify(tmp_path, *TOY, fault)
    assert code == FAULTS[fault][0] and FAULTS[fault][1] in log, log


@on_ranks(1)
def test_verify_on_one_rank_is_inconclusive(tmp_path):
    code, log = verify(tmp_path, *TOY)
    assert code == 2 and "torchrun --nproc-per-node=2" in log


@pytest.mark.exhaustive(but=["sparse", "graph", "text"])
@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["fpn", "sparse", "graph", "text", "fpn recipe.head=faster_rcnn"])
@on_ranks(2)
def test_verify_on_the_recipes(tmp_path, recipe):
    code, log = verify(tmp_path, *f"+recipe={recipe}".split())
    assert code == (2 if "rcnn" in recipe else 0), log


@on_ranks(3)
def test_eval_repeats_trainings_score_and_leaves_its_files(tmp_path):
    main([*TOY, f"out={tmp_path}"])
    before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    trainkit.barrier()
    main([*TOY, "mode=eval", f"out={tmp_path}", f"weights={tmp_path / 'model.pt'}", "train.batch_size=2"])
    assert metrics(tmp_path / "eval", "val/error")[0][1] == pytest.approx(metrics(tmp_path, "val/error")[-1][1])
    assert before == {path: path.read_bytes() for path in before}
    with pytest.raises(InputError, match=r"(?s)doesn't fit the model.*body\.1"):
        main([*TOY, "mode=eval", f"out={tmp_path}", "recipe.norm=false"])
    assert "the weights' run had recipe.norm=True" in (tmp_path / "eval/eval.log").read_text()
    with pytest.raises(InputError, match=r"rows of layer 'body' aren't samples"):
        main([*TOY, "mode=extract", f"out={tmp_path}", "features.layers=[body]"])


class Pictures(trainkit.Recipe):
    def dataset(self, split):
        return torch.randn(7, 2, 5, 5, generator=torch.Generator().manual_seed(0))

    def cost(self, split):
        return [1, 5, 1, 1, 2, 9, 1]

    def model(self):
        return nn.ModuleDict({"a/b": nn.Conv2d(2, 3, 3)})

    def loss(self, model, batch):
        return model["a/b"](batch).mean()


@pytest.mark.parametrize("pool", ["mean", "max", "none"])
@on_ranks(3)
def test_extract_writes_a_row_per_sample_in_order(tmp_path, pool):
    (tmp_path / "recipe").mkdir(exist_ok=True)
    with trainkit.main_first():
        if trainkit.init().is_main:
            (tmp_path / "recipe/own.yaml").write_text(
                f"# @package _global_\nrecipe:\n  _target_: {__name__}.Pictures\n"
            )
            torch.save(Pictures().model().state_dict(), tmp_path / "weights.pt")
    arguments = ["mode=extract", f"weights={tmp_path}/weights.pt", "features.layers=[a/b]", f"features.pool={pool}"]
    main(["--config-dir", str(tmp_path), "+recipe=own", *arguments, f"out={tmp_path}/out", "train.batch_size=3"])
    model = Pictures().model()
    model.load_state_dict(torch.load(tmp_path / "weights.pt"))
    maps = model["a/b"](Pictures().dataset("val")).detach()
    expected = {"mean": maps.mean((2, 3)), "max": maps.amax((2, 3)), "none": maps}[pool]
    assert [path.name for path in (tmp_path / "out/features").iterdir()] == ["a%2Fb.npy"]
    np.testing.assert_allclose(np.load(tmp_path / "out/features/a%2Fb.npy"), expected, atol=1e-6)


@on_ranks(1, 3)
def test_eval_and_extract_take_the_runs_virtual_ranks(tmp_path):
    recipe = ["+recipe._target_=tests.train.test_virtual_ranks.Scored", f"out={tmp_path}"]
    main([*recipe, "train.virtual_ranks=4", "train.batch_size=6"])
    main([*recipe, "mode=eval"])
    assert metrics(tmp_path / "eval", "val/loss")[0][1] == pytest.approx(metrics(tmp_path, "val/loss")[-1][1])


@on_ranks(1, 2)
def test_verify_from_python_gives_every_rank_the_result(tmp_path):
    sound, wrong = (trainkit.verify(Toy(fault=fault), out=tmp_path / str(fault)) for fault in (None, "own count"))
    if trainkit.init().size == 1:
        assert sound.passed is None and not sound and str(sound).startswith("INCONCLUSIVE")
        return
    assert sound.passed is True and sound and "PASSED: 2 ranks equal one process" in str(sound)
    assert wrong.passed is False and not wrong and "Mean" in str(wrong)


@on_ranks(2)
def test_export_from_python(tmp_path):
    class Exporting(Toy):
        def export(self, model, folder):
            torch.save(model.state_dict(), folder / "own.pt")

    trainkit.fit(Exporting(), tmp_path / "run", batch_size=4)
    folder = trainkit.export(Exporting(), tmp_path / "run", tmp_path / "shipped")
    assert folder == tmp_path / "shipped/export"
    torch.testing.assert_close(torch.load(folder / "own.pt"), torch.load(tmp_path / "run/model.pt"))


@on_ranks(2)
def test_the_features_of_each_split_have_a_folder_of_their_own(tmp_path):
    recipe = [f"+recipe._target_={__name__}.TwoSplits", f"out={tmp_path}"]
    main(recipe)
    for split in ("split=train", "features.split=test", "split=val"):
        main([*recipe, "mode=extract", "features.layers=[a/b]", split])
    rows = {path.parent.name: len(np.load(path)) for path in tmp_path.glob("*/*.npy")}
    assert rows == {"features-train": 5, "features-test": 4, "features": 3}
    assert "the split 'train'" in (tmp_path / "extract/extract.log").read_text()


class TwoSplits(Pictures):
    def dataset(self, split):
        return torch.ones({"train": 5, "test": 4, "val": 3}[split], 2, 4, 4)

    def cost(self, split):
        return None


class Writing(Toy):
    def __init__(self, *names):
        super().__init__()
        self.names = names

    def export(self, model, folder):
        for name in self.names:
            (folder / name).write_text(" ".join(self.names))


@on_ranks(2)
def test_an_export_replaces_the_last_one_whole_or_not_at_all(tmp_path):
    def exported(pattern="export/*"):
        return {path.name: path.read_text() for path in tmp_path.glob(pattern)}

    trainkit.fit(Toy(), tmp_path, batch_size=4)
    trainkit.export(Writing("a", "b"), tmp_path, tmp_path)
    assert exported() == {"a": "a b", "b": "a b"}
    with pytest.raises((FileNotFoundError, RuntimeError), match="no/such"):
        trainkit.export(Writing("a", "no/such"), tmp_path, tmp_path)
    assert exported() == {"a": "a b", "b": "a b"} and not list(tmp_path.glob("export.*"))
    trainkit.export(Writing("a", "c"), tmp_path, tmp_path)
    assert exported() == {"a": "a c", "c": "a c"} and exported("export.*.old/*") == {"b": "a b"}


class Pretrained(trainkit.Recipe):
    def __init__(self, is_ragged: bool = False):
        self.is_ragged = is_ragged

    def dataset(self, split):
        return [
            {"x": torch.full((2,), float(k)), "name": f"\xe9 {k}", "k": k} for k in range(7 if split == "val" else 4)
        ]

    def model(self):
        model = nn.Sequential(nn.Linear(2, 1, bias=False))
        nn.init.ones_(model[0].weight)
        return model

    def predict(self, model, batch):
        rows = {"y": model(batch["x"]), "name": batch["name"], "boxes": [{"at": x} for x in batch["x"]]}
        return rows["y"].mean() if self.is_ragged else rows


@pytest.mark.parametrize("layers", ["[]", "[0]"])
@on_ranks(2)
def test_extract_needs_neither_weights_nor_a_loss_and_writes_the_predictions_too(tmp_path, layers):
    settings = [f"features.layers={layers}", "features.split=[train,val]", "train.batch_size=3", f"out={tmp_path}"]
    main([f"+recipe._target_={__name__}.Pretrained", "mode=extract", *settings])
    for folder, count in ((tmp_path / "features", 7), (tmp_path / "features-train", 4)):
        assert len(list(folder.iterdir())) == 3 + (layers == "[0]")
        for path in folder.glob("*.npy"):
            assert np.load(path).tolist() == [[2 * k] for k in range(count)]
        lines = [(folder / f"predictions.{key}.jsonl").read_text("utf-8").splitlines() for key in ("name", "boxes")]
        assert [list(map(json.loads, pair)) for pair in zip(*lines)] == [
            [f"\xe9 {k}", {"at": [k, k]}] for k in range(count)
        ]


@on_ranks(2)
def test_predictions_that_are_no_rows_cost_no_features(tmp_path):
    command = [f"+recipe._target_={__name__}.Pretrained", "recipe.is_ragged=true", "mode=extract", f"out={tmp_path}"]
    with pytest.raises(InputError, match="must give one row or list entry per sample"):
        main(command)
    main([*command, "features.layers=[0]"])
    assert [path.name for path in (tmp_path / "features").iterdir()] == ["0.npy"]
    assert "Only the features are written" in (tmp_path / "extract.log").read_text()


@on_ranks(2)
def test_new_features_are_not_put_beside_an_earlier_jobs_predictions(tmp_path):
    command = [f"+recipe._target_={__name__}.Pretrained", "mode=extract", f"out={tmp_path}"]
    main(command)
    with pytest.raises(InputError, match=r"(?s)one row or list entry per sample.*an earlier job's predictions"):
        main([*command, "recipe.is_ragged=true", "features.layers=[0]"])
    assert not (tmp_path / "features/0.npy").exists() and (tmp_path / "features/predictions.y.npy").exists()


@on_ranks(2)
def test_weights_of_no_run_and_a_batch_size_beyond_counting_get_one_message(tmp_path):
    if trainkit.init().is_main:
        torch.save(nn.Linear(1, 1).state_dict(), tmp_path / "backbone.pt")
    with pytest.raises(InputError, match=r"doesn't fit the model\. `weights` fills the whole model"):
        trainkit.fit(Toy(), tmp_path / "a", weights=tmp_path / "backbone.pt")
    with pytest.raises(InputError, match=r"train\.batch_size can't be"):
        trainkit.fit(Toy(), tmp_path / "b", batch_size=10**30)


class Generating(trainkit.Recipe):
    def __init__(self, is_synced):
        self.is_synced = is_synced

    def dataset(self, split):
        return torch.randint(5, 50, (4, 4))

    def model(self):
        import transformers

        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, eos_token_id=None, **sizes))

    def loss(self, model, batch):
        return model(batch, labels=batch).loss

    def predict(self, model, batch):
        return list(model.generate(batch, max_new_tokens=2 + trainkit.init().rank, synced_gpus=self.is_synced))

    def score(self, predictions):
        return {"tokens": sum(map(len, predictions))}


@pytest.mark.slow
@on_ranks(2)
def test_generating_under_fsdp_names_a_remedy_that_works(tmp_path):
    settings = {"strategy": "fsdp", "verify": False, "monitor": "+tokens"}
    with pytest.raises(trainkit.RankMismatch, match="synced_gpus=True"):
        trainkit.fit(Generating(False), tmp_path / "a", **settings)
    assert trainkit.fit(Generating(True), tmp_path / "b", **settings) == {"val/tokens": 2 * 6 + 2 * 7}


@on_ranks(2)
def test_extracting_splits_that_the_data_lacks_fails_with_a_remedy(tmp_path):
    command = ["+recipe=graph", "mode=extract", f"out={tmp_path}"]
    with pytest.raises(InputError, match="all of it counts as val"):
        main([*command, "features.split=[val,train]"])
    trainkit.barrier()
    assert json.loads((tmp_path / "status.json").read_text())["status"] == "failed"
    assert len(np.load(tmp_path / "features/predictions.actual.npy")) == 300
