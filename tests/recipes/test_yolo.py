"""YOLO data as its tools write it. The tests write every file."""

import logging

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


def warned(built):
    return "".join(line for level, line in built.summary["lines"] if level >= logging.WARNING)


def file_names(built, split):
    return [built.record(split, k).name for k in range(len(built.dataset(split)))]


A, B = ([f"{split}{number}.png" for number in range(3)] for split in "AB")


@pytest.mark.parametrize(
    "text",
    [
        "train: images/A\nvalidation: images/B\n" + NAMES,
        "train: images/A\nval: images/B\nvalidation: images/A\nvalid: images/A\n" + NAMES,
        "path:\ntrain: images/A\nval: [images/B, None]\ntest: None\nminival: images/A\nnc: 2\n" + NAMES,
        '{"train": "images/A", "val": "images/B", "names": ["cat", "dog"]}',
    ],
)
def test_the_keys_of_data_yaml(tmp_path, text):
    write(tmp_path, ("images/{}", "labels/{}", {"data.yaml": text}))
    built = recipe(tmp_path, "train")
    assert (file_names(built, "train"), file_names(built, "val"), warned(built)) == (A, B, "")
    assert_clean(built)


@pytest.mark.parametrize("name", ["data.yaml", "pets.yaml"])
def test_a_yaml_file_without_names_still_gives_the_splits(tmp_path, name):
    others = {name: "train: images/A\nval: images/B\nnc: 2", "yolov5s.yaml": "nc: 80\nbackbone: []"}
    write(tmp_path, ("images/{}", "labels/{}", others))
    built = recipe(tmp_path, "train")
    assert (file_names(built, "train"), file_names(built, "val"), built.classes) == (A, B, ["0", "1"])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("nc: 3\nnames: [cat, dog fox]", "has 2 names, but says nc: 3"),
        ("names: cat, dog", "its names must be a list"),
        ("names: {cat: 0, dog: 1}", "its names must be a list"),
    ],
)
def test_doubtful_names_are_refused(tmp_path, names, message):
    write(tmp_path, ("images/{}", "labels/{}", {"data.yaml": "train: images/A\nval: images/B\n" + names}))
    with pytest.raises(InputError, match=message):
        recipe(tmp_path, "train").dataset("train")


@pytest.mark.parametrize(
    "sources",
    [
        "train: [images/A, images/CC]\nval: images/B",
        "train: [images/A, c/images/A]\nval: images/B",
        "train: images/AA\nval: images/B",
        "train: images/A\nval: [images/B, images/CC]",
        "train: [images/A, images/C]\nval: images/BB",
    ],
)
def test_a_mistyped_folder_is_refused(tmp_path, sources):
    write(tmp_path, ("images/{}", "labels/{}", {"data.yaml": f"{sources}\n{NAMES}"}), splits="ABC")
    with pytest.raises(InputError, match=r"data.yaml: '.*(AA|BB|CC|c/images/A)', in (train|val), leads to no folder"):
        recipe(tmp_path, "train").dataset("train")


def test_a_split_that_is_empty_or_not_needed_may_be_absent(tmp_path):
    write(tmp_path / "only train", LAYOUTS["Roboflow"], splits="A")
    built = recipe(tmp_path / "only train", "train")
    assert sorted(file_names(built, "train") + file_names(built, "val")) == A and not warned(built)
    write(tmp_path / "only val", LAYOUTS["Roboflow"], splits="B")
    assert_clean(recipe(tmp_path / "only val"))


def test_a_listed_image_that_is_absent_is_refused(tmp_path):
    write(tmp_path, LAYOUTS["CVAT"])
    (tmp_path / "obj_A_data/A2.png").unlink()
    with pytest.raises(InputError, match=r"train.txt: 1 of its 3 images are missing.*A2.png.*skip_missing"):
        recipe(tmp_path, "train").dataset("train")
    assert file_names(recipe(tmp_path, "train", skip_missing=True), "train") == A[:2]
    assert_clean(recipe(tmp_path))


@pytest.mark.parametrize("text", ["", "\n# to do\n"])
def test_an_empty_data_yaml_is_named(tmp_path, text):
    write(tmp_path, ("images/{}", "labels/{}", {"data.yaml": text}))
    with pytest.raises(InputError, match=r"data\.yaml is empty"):
        recipe(tmp_path).dataset("val")


def test_yaml_files_of_other_tools_do_no_harm(tmp_path):
    write(tmp_path / "pets", LAYOUTS["Windows"])
    (tmp_path / "pets/data.yaml").touch()  # pets.yml has the names
    assert_clean(recipe(tmp_path / "pets"))
    write(tmp_path / "new", ("{}", "{}", {"dataset.yaml": "camera: north", "notes.yaml": ""}), lines=())
    built = recipe(tmp_path / "new")
    built.load_state_dict({"classes": ["cat"], "facts": {}, "source": ""})
    assert "unlabelled" in said(built)


def test_path_may_name_an_inner_folder(tmp_path):
    write(tmp_path, LAYOUTS["Ultralytics"], lines=[f"1 {LINE}"])  # an earlier version of the set
    write(tmp_path / "v2", ("images/{}", "labels/{}", {}))
    (tmp_path / "data.yaml").write_text("path: v2\ntrain: images/A\nval: images/B\n" + NAMES)
    assert_clean(recipe(tmp_path))
    assert_clean(recipe(tmp_path / "data.yaml"))


def test_path_may_start_at_the_working_folder(tmp_path, monkeypatch):
    write(tmp_path / "sets/pets", ("images/{}", "labels/{}", {}))
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/pets.yaml").write_text("path: sets/pets\ntrain: images/A\nvalidation: images/B\n" + NAMES)
    monkeypatch.chdir(tmp_path)
    assert_clean(recipe(tmp_path / "conf/pets.yaml"))


def test_one_folder_does_not_stand_for_two_sources(tmp_path):
    text = "train: [/gone/images/A, images/A, images/A]\nval: images/B\n" + NAMES
    write(tmp_path, ("images/{}", "labels/{}", {"data.yaml": text}))
    assert "lead to the same place as another, such as images/A: 1" in warned(recipe(tmp_path, "train"))


def test_a_list_may_take_images_from_the_folder_of_another_split(tmp_path):
    others = {
        "data.yaml": "train: train.txt\nval: val.txt\n" + NAMES,
        "train.txt": f"./images/train/train0.png\n./images/val/val1.png\n{tmp_path}/images/val/val2.png",
        "val.txt": "./images/val/val0.png\n./images/train/train1.png\nimages\\train\\train2.png",
    }
    write(tmp_path, ("images/{}", "labels/{}", others), ("train", "val"))
    built = recipe(tmp_path, "train")
    assert file_names(built, "train") == ["train0.png", "val1.png", "val2.png"]
    assert (file_names(built, "val"), warned(built)) == (["val0.png", "train1.png", "train2.png"], "")


def test_a_repeated_row_counts_once(tmp_path):
    write(tmp_path, LAYOUTS["Ultralytics"], lines=(f"0 {LINE}\n0  {LINE}0\n", f"1 {LINE}"))
    built = recipe(tmp_path)
    assert_clean(built)
    assert warned(built) == "repeated rows of label files dropped: 1"


def test_two_classes_or_two_outlines_in_one_box_are_no_repeats(tmp_path):
    triangles = "0 0.1 0.1 0.5 0.1 0.5 0.5\n0 0.1 0.1 0.1 0.5 0.5 0.5"
    write(tmp_path, LAYOUTS["Ultralytics"], lines=(f"0 {LINE}\n1 {LINE}", triangles))
    built = recipe(tmp_path)
    assert ([names for names, _ in targets(built)], warned(built)) == ([["cat", "dog"], ["cat", "cat"], []], "")


def test_keypoints_are_not_taken_for_a_polygon(tmp_path):
    write(tmp_path, LAYOUTS["Ultralytics"], lines=[f"{label} {LINE} 0.2 0.2 2 0.4 0.3 1" for label in (0, 1)])
    with pytest.raises(InputError, match=r"B0.txt, line 1: .* kpt_shape"):
        recipe(tmp_path).dataset("val")
    (tmp_path / "data.yaml").write_text("train: images/A\nval: images/B\nkpt_shape: [2, 3]\n" + NAMES)
    assert_clean(recipe(tmp_path))


@pytest.mark.parametrize(("own_label", "expected"), [(f"1 {LINE}", ["dog"]), (None, [])])
def test_images_that_differ_only_in_letter_case_have_their_own_labels(tmp_path, own_label, expected):
    write(tmp_path, LAYOUTS["Ultralytics"])
    if (tmp_path / "images/B/b0.png").exists():
        pytest.skip("this file system ignores letter case")
    photo(tmp_path / "images/B/b0.png")
    if own_label:
        (tmp_path / "labels/B/b0.txt").write_text(own_label)
    assert [names for names, _ in targets(recipe(tmp_path))] == [["cat"], ["dog"], [], expected]


def test_a_label_file_in_another_letter_case_is_found(tmp_path):
    write(tmp_path, LAYOUTS["Ultralytics"])
    (tmp_path / "labels/B/B0.txt").rename(tmp_path / "labels/B/b0.TXT")
    (tmp_path / "labels").rename(tmp_path / "Labels")
    assert_clean(recipe(tmp_path))


def test_a_source_without_labels_is_named(tmp_path):
    text = "train: [A/images, C/images]\nval: B/images\n" + NAMES
    write(tmp_path, ("{}/images", "{}/labels", {"data.yaml": text}))
    write(tmp_path, ("{}/images", "{}/elsewhere", {}), splits="C")
    with pytest.raises(InputError, match=r"no label files for the 3 images in .*C/images.* such as .*C/images/C0.txt"):
        recipe(tmp_path, "train").dataset("train")
    for mark in ("C/images/C0.txt", "C/labels/C1.txt"):  # backgrounds, and marked as such
        (tmp_path / mark).parent.mkdir(exist_ok=True)
        (tmp_path / mark).touch()
        built = recipe(tmp_path, "train")
        assert len(built.dataset("train")) == 6 and not warned(built)
        (tmp_path / mark).unlink()


@pytest.mark.parametrize("renamed", [["B0"], ["A0", "A1", "B0", "B1"]])
@pytest.mark.parametrize("others", [{}, LAYOUTS["Ultralytics"][2]])
def test_labels_that_keep_the_images_suffix_are_named(tmp_path, renamed, others):
    write(tmp_path, ("images/{}", "labels/{}", others))
    for stem in renamed:
        file = tmp_path / f"labels/{stem[0]}/{stem}.txt"
        file.rename(file.with_suffix(".png.txt"))
    with pytest.raises(InputError, match=r"B0\.png\.txt.* B0\.txt|A0\.png\.txt.* A0\.txt"):
        recipe(tmp_path, "train", skip_missing=True).dataset("val")


def test_an_image_with_two_suffixes_and_a_caption_are_sound(tmp_path):
    write(tmp_path, LAYOUTS["Ultralytics"])
    (tmp_path / "images/B/B1.png").rename(tmp_path / "images/B/B2.png.png")
    (tmp_path / "labels/B/B1.txt").rename(tmp_path / "labels/B/B2.png.txt")
    (tmp_path / "images/B/B0.png.txt").write_text("a white patch")
    assert [names for names, _ in targets(recipe(tmp_path))] == [["cat"], [], ["dog"]]


def test_an_image_in_a_format_that_is_not_read_is_named(tmp_path):
    write(tmp_path, LAYOUTS["Ultralytics"])
    (tmp_path / "images/B/B0.png").rename(tmp_path / "images/B/B0.HEIC")
    with pytest.raises(InputError, match=r"B0\.HEIC .* Convert"):
        recipe(tmp_path).dataset("val")
    assert len(recipe(tmp_path, skip_missing=True).dataset("val")) == 2


@pytest.mark.parametrize("others", [{}, {"data.yaml": "train: train\nval: valid\ntest: test\n" + NAMES}])
def test_a_test_folder_gives_no_warning(tmp_path, others):
    write(tmp_path, ("{}/images", "{}/labels", others), ("train", "valid", "test"))
    built = recipe(tmp_path, "train")
    assert (len(built.dataset("train")), len(built.dataset("val")), warned(built)) == (3, 3, "")


def test_a_folder_of_no_split_gives_a_warning(tmp_path):
    write(tmp_path, ("{}/images", "{}/labels", {}), ("train", "valid", "test", "more"))
    assert warned(recipe(tmp_path, "train")).endswith("more0.png: 3")
