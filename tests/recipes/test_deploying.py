"""From trained weights to other classes, predictions and an ONNX file."""

import itertools
import json
import os

import numpy as np
import pytest
import torch
from PIL import Image

import trainkit
from tests.ranks import on_ranks
from tests.recipes.test_fpn_files import document, write
from tests.recipes.test_other_files import table
from trainkit.run import main
from trainkit_recipes.fpn import FPN, drawing, scenes
from trainkit_recipes.text import Text

SMALL = ["recipe.max_stride=16", "recipe.channels=32", "train.batch_size=2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "key", "leading", "each"),
    [
        ("fcos", "head.classification_head.cls_logits.weight", 0, 1),
        ("faster_rcnn", "roi_heads.box_predictor.bbox_pred.weight", 4, 4),
    ],
)
@on_ranks(2)
def test_fine_tuning_keeps_the_rows_of_classes_with_the_same_name(tmp_path, head, key, leading, each):
    if trainkit.init().is_main:
        for folder, names in (("old", ["cat", "dog"]), ("new", ["ant", "bee", "Cat"])):
            content = document(6)
            content["categories"] = [{"id": number, "name": name} for number, name in enumerate(names)]
            for number, annotation in enumerate(content["annotations"]):
                annotation["category_id"] = number % len(names)
            write(tmp_path / folder / "train.json", content, tmp_path / folder)
    trainkit.barrier()
    common = ["+recipe=fpn", "train.steps=1", "recipe.pictures=0"]
    main([*common, *SMALL, f"recipe.head={head}", f"recipe.data={tmp_path}/old", f"out={tmp_path}/a"])
    new = [f"recipe.data={tmp_path}/new", "optimizer.lr=0", "train.batch_size=2"]
    main([*common, *new, f"weights={tmp_path}/a", f"out={tmp_path}/b"])
    before, after = (trainkit.load(tmp_path / out).state_dict() for out in "ab")
    assert torch.load(tmp_path / "b/recipe.pt")["classes"] == ["Cat", "ant", "bee"]
    assert len(after[key]) == leading + 3 * each
    assert torch.equal(after[key][: leading + each], before[key][: leading + each])
    assert not torch.equal(after[key][leading + each : leading + 2 * each], before[key][leading + each :])
    assert torch.equal(after["backbone.body.conv1.weight"], before["backbone.body.conv1.weight"])
    assert "Classes kept: Cat. Started afresh: ant, bee." in (tmp_path / "b/train.log").read_text()


@on_ranks(1)
def test_a_classifier_is_fine_tuned_on_other_classes_but_not_resumed_on_them(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(table([(f"text {k}", "bc"[k % 2]) for k in range(10)]))
    trainkit.fit(Text(str(path), buckets=8), tmp_path / "a", steps=2, stop_at=1)
    path.write_text(table([(f"text {k}", "ab"[k % 2]) for k in range(10)]))
    with pytest.raises(trainkit.InputError, match="the data adds a"):
        trainkit.fit(Text(str(path), buckets=8), tmp_path / "a", steps=2)
    resting = lambda parameters: torch.optim.SGD(parameters, 0.0)  # noqa: E731
    trainkit.fit(Text(str(path), buckets=8), tmp_path / "b", resting, weights=tmp_path / "a", steps=1)
    before, after = (torch.load(tmp_path / out / "model.pt")["classify.weight"] for out in "ab")
    assert torch.equal(after[1], before[0]) and not torch.equal(after[0], before[0])


@pytest.mark.exhaustive(but=["fcos"])
@pytest.mark.slow
@pytest.mark.parametrize("head", ["fcos", "faster_rcnn"])
@on_ranks(1)
def test_onnxruntime_gives_the_predictions_for_a_folder_of_images(tmp_path, head):
    """The images have other sizes than the one that was traced, and the last is shrunk."""
    import onnxruntime

    (tmp_path / "photos").mkdir()
    for record, zoom in zip(scenes.generate(3, 0).train, (1, 1, 3)):
        image = scenes.draw(record.data)
        image.resize((zoom * image.width, zoom * image.height)).save(tmp_path / f"photos/{record.name}.png")
    training = [f"recipe.head={head}", "recipe.image_size=100", "recipe.frozen=1", "train.steps=12"]
    main(["+recipe=fpn", *SMALL, *training, f"out={tmp_path}/run"])
    folder = [f"recipe.data={tmp_path}/photos", "recipe.pictures=all", "train.batch_size=1"]
    main(["mode=eval", f"weights={tmp_path}/run", *folder, f"out={tmp_path}/eval"])
    main(["mode=export", f"out={tmp_path}/run"])
    assert sorted(os.listdir(tmp_path / "eval/pictures")) == [f"val-{k}-scene-{k}.png" for k in range(3)]

    session = onnxruntime.InferenceSession(tmp_path / "run/export/model.onnx")
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    predictions = json.loads((tmp_path / "eval/predictions.json").read_text())
    for path in (tmp_path / "photos").iterdir():
        boxes, scores, labels = session.run(["boxes", "scores", "labels"], {"image": np.asarray(Image.open(path))})
        expected = [entry for entry in predictions if entry["image_id"] == path.name][:3]
        assert expected
        for entry in expected:
            x, y, width, height = entry["bbox"]
            is_named = np.array([classes[label] == entry["category_name"] for label in labels])
            is_near = np.abs(boxes - [x, y, x + width, y + height]).max(1) < 1
            assert (is_named & is_near & (np.abs(scores - entry["score"]) < 0.01)).any(), (path, entry)
    session.run(None, {"image": np.zeros((1, 700, 3), np.uint8)})


def test_the_labels_of_boxes_in_one_place_dont_overlap():
    taken = []
    for _ in range(12):
        taken.append(drawing.free_place((0, 0, 30, 30), (60, 15), (300, 300), taken))
    assert all(0 <= value <= 300 for place in taken for value in place)
    for one, other in itertools.combinations(taken, 2):
        assert one[2] < other[0] or other[2] < one[0] or one[3] < other[1] or other[3] < one[1]


def test_strong_augmentation_keeps_boxes_on_their_objects(tmp_path):
    write(tmp_path / "a.json", document(), tmp_path)
    built = FPN(str(tmp_path), augment="strong")
    for seed in range(30):
        torch.manual_seed(seed)
        sample = built.sample(built.record("train", 0), "train")
        rows, columns = (sample["image"][0].float() > sample["image"].max() / 2).nonzero().T
        patch = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).tolist()
        assert sample["target"]["boxes"][0].tolist() == pytest.approx(patch, abs=1.1)


def test_frozen_stages_and_the_backbones_own_rate():
    built = FPN(frozen=2, backbone_lr=1e-5)
    model = built.model()
    head, backbone = built.parameters(model)
    body = model.backbone.body
    assert set(backbone["params"]) == {each for name in "234" for each in body[f"layer{name}"].parameters()}
    assert "lr" not in head and backbone["lr"] == 1e-5 and not body.bn1.training and body.layer2.training
