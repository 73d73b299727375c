import json
import re
import shutil
import sys

import numpy as np
import pytest
import torch
import torchvision

import trainkit
import trainkit_recipes
from tests.ranks import ROOT, logged_warnings, metrics, on_ranks, run_on
from trainkit import InputError
from trainkit.run import main
from trainkit_recipes.fpn.model import resnet
from trainkit_recipes.sparse.model import SparseConv, keys_of, neighbours


def assert_same_weights(outs):
    first, *others = (torch.load(out / "model.pt", weights_only=True) for out in outs)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=1e-9)


@pytest.mark.exhaustive(but=["graph"])
@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["sparse", "graph", "text"])
def test_the_same_weights_on_1_2_and_3_ranks(tmp_path, recipe):
    common = [f"+recipe={recipe}", "train.precision=fp64", "train.steps=4", "train.batch_size=7"]
    for accumulate in (1, 3):
        outs = [tmp_path / f"{accumulate}-{ranks}" for ranks in (1, 2, 3)]
        for ranks, out in enumerate(outs, 1):
            run_on(
                ranks,
                main,
                [*common, f"train.accumulate={accumulate}", f"train.workers={2 * (ranks == 2)}", f"out={out}"],
            )
        assert_same_weights(outs)
    if recipe == "text":  # it has no BatchNorm, so microbatches change nothing
        assert_same_weights([tmp_path / "1-1", tmp_path / "3-3"])


@pytest.mark.exhaustive
@pytest.mark.slow
def test_fpn_on_images_of_four_sizes_trains_and_extracts_alike_on_any_ranks(data, tmp_path):
    common = ["+recipe=fpn", f"recipe.data={data / 'aquarium'}", "recipe.image_size=96", "train.batch_size=4"]
    outs = [tmp_path / str(ranks) for ranks in (1, 2, 3)]
    for ranks, out in enumerate(outs, 1):
        run_on(ranks, main, [*common, "train.precision=fp64", "train.steps=5", f"out={out}"], deadline=300)
    assert_same_weights(outs)
    for ranks in (1, 3):
        layers = "features.layers=[backbone.body.layer1,backbone.fpn]"
        run_on(
            ranks, main, [*common, "mode=extract", f"weights={outs[0]}/model.pt", layers, f"out={tmp_path}/f{ranks}"]
        )
    for name in ("backbone.body.layer1", "backbone.fpn.p3", "backbone.fpn.p5"):
        one, three = (np.load(tmp_path / f"f{ranks}/features/{name}.npy") for ranks in (1, 3))
        assert one.shape == (100, 64)
        np.testing.assert_allclose(one, three, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["sparse", "graph", "text"])
@on_ranks(2)
def test_recipes_learn_their_generated_data(tmp_path, recipe):
    main([f"+recipe={recipe}", "train.epochs=5", "train.eval_every=0", f"out={tmp_path}/train"])
    main([f"+recipe={recipe}", "mode=eval", f"weights={tmp_path}/train/model.pt", f"out={tmp_path}/eval"])
    assert metrics(tmp_path / "train", "val/accuracy")[-1][1] == metrics(tmp_path / "eval", "val/accuracy")[0][1] > 0.85
    assert logged_warnings(tmp_path / "train") == []
    assert b"val/confusion" in next((tmp_path / "train").glob("events.*")).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("coco_raw_roboflow", "recipe.pad=rank"),
        ("bccd_voc_raw", "recipe.head=faster_rcnn train.precision=bf16"),
        ("coco_raw_coco2017", "recipe.skip_missing=true train.strategy=fsdp"),
    ],
)
@on_ranks(2)
def test_fpn_trains_on_exports_as_they_are(data, tmp_path, name, setting):
    main(
        [
            "+recipe=fpn",
            f"recipe.data={data / name}",
            "recipe.image_size=64",
            "train.steps=2",
            "train.batch_size=2",
            *setting.split(),
            f"out={tmp_path}",
        ]
    )
    assert len(metrics(tmp_path)) == 2 and len(metrics(tmp_path, "val/AP50")) == 1
    assert json.loads((tmp_path / "predictions.json").read_text()) and (tmp_path / "pictures/val-0.png").exists()


@pytest.mark.slow
@pytest.mark.exhaustive(but=["text", "graph", "sparse", "lm", "fpn", "fpn recipe.pad=rank"])
@pytest.mark.parametrize(
    "case",
    [
        *("text", "graph", "sparse", "lm", "fpn", "fpn recipe.pad=rank", "lm recipe.lora=2 train.strategy=fsdp"),
        *("fpn recipe.head=faster_rcnn", "fpn recipe.head=faster_rcnn recipe.pad=rank", "fpn train.accumulate=2"),
        *("fpn_finetune recipe.backbone_weights=null", "fpn train.precision=bf16", "sparse train.accumulate=2"),
    ],
)
def test_each_recipe_passes_the_check_at_the_start(tmp_path, case):
    run_on(2, main, [*f"+recipe={case}".split(), "train.steps=2", f"out={tmp_path}"])
    assert len(metrics(tmp_path)) == 2 and "train.verify" not in (tmp_path / "train.log").read_text()


def test_backbone_weights_from_a_file(tmp_path):
    weights = torchvision.models.resnet18(num_classes=5).state_dict()
    torch.save(weights, tmp_path / "weights.pth")
    assert torch.equal(
        resnet("resnet18", f"{tmp_path}/weights.pth").layer4[1].conv2.weight, weights["layer4.1.conv2.weight"]
    )
    with pytest.raises(InputError, match=r"doesn't fit recipe\.backbone=resnet34"):
        resnet("resnet34", f"{tmp_path}/weights.pth")
    with pytest.raises(InputError, match="can't load"):
        resnet("resnet18", f"{tmp_path}/absent.pth")


@pytest.mark.slow
def test_an_encoder_from_a_folder_is_fine_tuned(tmp_path):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "rain", "goal", "the"]
    (folder := tmp_path / "encoder").mkdir()
    (folder / "vocab.txt").write_text("\n".join(words))
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    encoder = transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **shape))
    encoder.save_pretrained(folder)
    run_on(2, main, ["+recipe=text", f"recipe.encoder={folder}", "train.steps=3", f"out={tmp_path}/run"])
    tuned = torch.load(tmp_path / "run/model.pt")["encoder.embeddings.word_embeddings.weight"]
    assert not logged_warnings(tmp_path / "run")
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"{'rain ' * k},{k % 2}\n" for k in range(1, 11)))
    short = [f"recipe.encoder={folder}", "recipe.max_tokens=9", f"recipe.data={tmp_path}/a.csv", f"out={tmp_path}/cut"]
    run_on(2, main, ["+recipe=text", "train.steps=1", *short])
    assert logged_warnings(tmp_path / "cut") == ["texts cut off after 9 tokens (recipe.max_tokens), of up to 12: 3"]
    assert 0 < (tuned - encoder.embeddings.word_embeddings.weight).abs().max() < 1e-3  # at the encoder's own, low rate


def test_the_sparse_convolution_equals_a_dense_one():
    torch.manual_seed(0)
    occupied = torch.rand(2, 4, 4, 4) < 0.4
    grid = torch.randn(2, 4, 4, 4, 3) * occupied[..., None]
    layer = SparseConv(3, 5).eval()
    kernel = layer.linear.weight.view(5, 3, 3, 3, 3).movedim(4, 1)
    dense = torch.nn.functional.conv3d(grid.movedim(4, 1), kernel, padding=1).movedim(1, 4)
    coords, feats = trainkit.sparse_collate([(mask.nonzero(), values[mask]) for mask, values in zip(occupied, grid)])
    torch.testing.assert_close(layer(feats, neighbours(keys_of(coords))), layer.norm(dense[occupied]).relu())


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["fpn", "sparse", "graph", "text", "lm"])
def test_a_copy_of_a_recipes_folder_trains_on_public_names_alone(tmp_path, recipe):
    shutil.copytree(ROOT / "recipes" / recipe, tmp_path / f"my_{recipe}")
    (tmp_path / "recipe").mkdir()
    config = (ROOT / f"configs/recipe/{recipe}.yaml").read_text()
    (tmp_path / "recipe/mine.yaml").write_text(config.replace("trainkit_recipes.", "my_"))
    source = "".join(path.read_text() for path in tmp_path.glob("my_*/*.py"))
    public = {"trainkit": trainkit.__all__, "trainkit_recipes": trainkit_recipes.__all__}
    for module, names in re.findall(r"^from (trainkit\S*) import (.*)", source, re.M):
        assert set(names.split(", ")) <= set(public[module])
    run_on(1, train_the_copy, tmp_path, ["recipe.image_size=32"] if recipe == "fpn" else [])
    assert len(metrics(tmp_path / "run")) == 1


def train_the_copy(folder, settings):
    sys.path.append(str(folder))
    main(["--config-dir", str(folder), "+recipe=mine", "train.steps=1", *settings, f"out={folder}/run"])
