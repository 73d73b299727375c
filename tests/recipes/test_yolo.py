"""YOLO data as its tools write it. The tests write every file."""

import pytest

from tests.recipes.test_fpn_files import photo, recipe, said, targets
from trainkit import InputError

LINE = f"{20 / 60} 0.25 {20 / 60} 0.25"  # the white patch
NAMES = "names: [cat, dog]\n"
# A file's path, and its text. "{}" is a split's folder; an image's labels are in the file after it.
LAYOUTS = {
    "Ultralytics": (
        "images/{}",
        "labels/{}",
        {"data.yaml": "path: /gone/pets\ntrain: images/A\nval: images/B\n" + NAMES},
    ),
    "Roboflow": (
        "{}/images",
        "{}/labels",
        {"data.yaml": "train: ../A/images\nval: ../B/images\ntest: ../test/images\n" + NAMES},
    ),
    "Windows": (
        "{}/images",
        "{}/labels",
        {"pets.yml": "train: C:\\d\\A\\images\nval: [C:\\d\\B\\images]\nnames:\n  0: cat\n  1: dog"},
    ),
    "CVAT": (
        "obj_{}_data",
        "obj_{}_data",
        {
            "obj.names": "cat\r\ndog\r\n",
            "train.txt": "".join(f"data/obj_A_data/A{k}.png\n" for k in range(3)),
            "valid.txt": "".join(f"data/obj_B_data/B{k}.png\n" for k in range(3)),
        },
    ),
}


def write(root, layout, splits=("A", "B"), lines=(f"0 {LINE}\n", f"1 {LINE}\n\n")):
    images, labels, others = layout
    for split in splits:
        for number in range(3):  # the last has no label file
            photo(root / images.format(split) / f"{split}{number}.png")
        (root / labels.format(split)).mkdir(parents=True, exist_ok=True)
        for number, line in enumerate(lines):
            (root / labels.format(split) / f"{split}{number}.txt").write_text(line)
    for name, text in others.items():
        (root / name).write_text(text, encoding="utf-8")


def assert_clean(built, split="val"):
    found = targets(built, split)
    assert [names for names, _ in found] == [["cat"], ["dog"], []]
    assert found[0][1][0] == found[1][1][0] == pytest.approx([10, 5, 30, 15], abs=1e-4)


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(tmp_path, name):
    write(tmp_path, LAYOUTS[name])
    built = recipe(tmp_path, "train")
    assert_clean(built)
    assert_clean(built, "train")
    assert "recipe.encoding" not in said(built)
    assert (built.record("train", 0).name, built.record("val", 0).name) == ("A0.png", "B0.png")


def test_darknet_splits_by_folder_and_a_yaml_file_names_another_folder(tmp_path):
    write(tmp_path / "darknet", ("{}", "{}", {"train/_darknet.labels": "cat\ndog"}), ("train", "valid"))
    assert_clean(recipe(tmp_path / "darknet", "train"))
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/pets.yaml").write_text("path: ../darknet\ntrain: valid\nval: train\n" + NAMES)
    assert recipe(tmp_path / "conf/pets.yaml", "train").record("val", 0).name == "train0.png"


def test_polygons_confidences_and_names_that_yaml_would_convert(tmp_path):
    polygon = f"0 {10 / 60} 0.125 0.5 0.2 0.3 0.375"
    write(tmp_path, LAYOUTS["Ultralytics"], lines=(polygon, f"1.0 {LINE} 0.9"))
    assert_clean(recipe(tmp_path))
    (tmp_path / "data.yaml").write_text("train: images/A\nval: images/B\nnames: [no, 007]")
    assert set(recipe(tmp_path).classes) == {"007", "no"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"2 {LINE}", "B1.txt, line 2: the class 2 isn't one of the 2 names"),
        ("0 20 10 20 10", "B1.txt, line 2: .* seem to be pixels"),
        ("0 0.5 0.5", "B1.txt, line 2: expected a class and four"),
        ("cat 0.5 0.5 0.1 0.1", "B1.txt, line 2"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    write(tmp_path, LAYOUTS["Ultralytics"], lines=("", f"\n{line}"))
    with pytest.raises(InputError, match=message):
        recipe(tmp_path).dataset("val")


def test_labels_without_images_and_images_without_any_labels(tmp_path):
    write(tmp_path, LAYOUTS["Ultralytics"])
    (tmp_path / "images/B/B0.png").unlink()
    with pytest.raises(InputError, match="1 of its 3 images are missing"):
        recipe(tmp_path).dataset("val")
    (tmp_path / "labels/B").rename(tmp_path / "labels/C")
    with pytest.raises(InputError, match=r"none of the 2 images .* has a YOLO label file"):
        recipe(tmp_path).dataset("val")


def test_captions_are_no_labels(tmp_path):
    write(tmp_path, ("{}", "{}", {}), lines=["a white patch"])
    built = recipe(tmp_path)
    built.load_state_dict({"classes": ["cat"], "facts": {}, "source": ""})
    assert "unlabelled" in said(built)
