"""Detection data as tools export it. The tests write every file."""

import copy
import json
import logging
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin

import trainkit
from tests.ranks import on_ranks
from trainkit import InputError
from trainkit.run import main
from trainkit_recipes.fpn import FPN, drawing, images, scenes

BOX = [10, 5, 20, 10]  # of a white patch, in a black image of 60x40


def photo(path, mode="RGB", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.zeros((40, 60), np.uint8)
    pixels[5:15, 10:30] = 255
    image = Image.fromarray(pixels.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(pixels).convert(mode)
    image.save(path, **options)
    if path.suffix in (".png", ".jpg"):  # equal files would be one sample
        path.write_bytes(path.read_bytes() + str(path).encode())


def document(count=2, suffix="png"):
    return {
        "images": [{"id": k + 1, "file_name": f"{k}.{suffix}", "width": 60, "height": 40} for k in range(count)],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
        "annotations": [
            {"id": k + 1, "image_id": k + 1, "category_id": 1 + k % 2, "bbox": list(BOX), "area": 200, "iscrowd": 0}
            for k in range(count)
        ],
    }


def write(path, content, folder=None, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content), encoding=encoding)
    for number in range(len(content["images"]) if folder else 0):
        photo(folder / f"{number}.png")


def recipe(root, mode="eval", **options):
    built = FPN(str(root), **options)
    built.run_mode, built.out = mode, root if root.is_dir() else root.parent
    built.saved = {}  # as of weights that were trained on nothing
    return built


def targets(built, split="val"):
    samples = [built.sample(built.record(split, k), "val")["target"] for k in range(len(built.dataset(split)))]
    return [([built.summary["names"][n] for n in target["labels"]], target["boxes"].tolist()) for target in samples]


def own_boxes(built):
    """The scores, and predictions.json, of predicting the truth."""
    scenes = [built.record("val", k).data for k in range(len(built.dataset("val")))]
    found = [
        {
            "boxes": torch.from_numpy(s.boxes),
            "scores": torch.ones(len(s.names)),
            "labels": torch.tensor([built.number(n) for n in s.names]).long(),
        }
        for s in scenes
    ]
    return built.score(found), json.loads((built.out / "predictions.json").read_text())


def said(built):
    return "\n".join(line for _, line in built.summary["lines"])


CLEAN = [(["cat"], [[10, 5, 30, 15]]), (["dog"], [[10, 5, 30, 15]])]


@pytest.mark.parametrize(
    ("image_ids", "class_ids", "parent"),
    [
        (["a", "b"], ["x", "y"], None),
        ([0, 1], [0, 1], None),
        ([90, 7], [44, 3], None),
        ([0, 1], [1, 2], "pets"),
        ([0, 1], [1, 2], "cat"),
    ],
)
def test_predictions_carry_the_files_own_ids(tmp_path, image_ids, class_ids, parent):
    content = document()
    for k in range(2):
        content["images"][k]["id"], content["categories"][k]["id"] = image_ids[k], class_ids[k]
        content["annotations"][k] |= {"id": k, "image_id": image_ids[k], "category_id": class_ids[k]}
    content["categories"][:0] = [{"id": 0, "name": parent}] * bool(parent)
    write(tmp_path / "a.json", content, tmp_path)
    built = recipe(tmp_path)
    scores, results = own_boxes(built)
    assert built.classes == ["cat", "dog"] and scores == pytest.approx(
        dict.fromkeys(["AP", "AP50", "AP75", "AP/cat", "AP/dog"], 1)
    )
    assert [(r["image_id"], r["category_id"], r["bbox"]) for r in results] == [
        (i, c, BOX) for i, c in zip(image_ids, class_ids)
    ]


@pytest.mark.parametrize(
    "name",
    ["{}", "C:\\export\\images\\{}", "/data/upload/3/1a2b3c4d-{}", "/data/local-files/?d=my%20set/{}", "../../{}"],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_untidy_coco_reads_as_the_clean_file(tmp_path, name, encoding):
    content = document()
    for image, box in zip(content["images"], content["annotations"]):
        image |= {"file_name": name.format(image["file_name"]), "width": "60", "height": 40.0}
        box |= {"bbox": [str(value) for value in BOX], "image_id": str(box["image_id"])}
        del box["area"], box["iscrowd"]
    write(tmp_path / "result.json", content, tmp_path / "images", encoding)
    assert targets(recipe(tmp_path)) == CLEAN


LAYOUTS = {
    "coco": ("annotations/instances_{}2017.json", "{}2017", ("train", "val")),
    "roboflow": ("{}/_annotations.coco.json", "{}", ("train", "valid")),
    "cvat": ("annotations/instances_{}.json", "images/{}", ("Train", "Validation")),
    "capitals": ("{}.JSON", "Images/{}", ("TRAIN", "DEV")),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_with_classes_matched_by_name(tmp_path, layout):
    file, folder, (train, val) = LAYOUTS[layout]
    write(tmp_path / file.format(train), document(4), tmp_path / folder.format(train))
    swapped = document() | {"categories": [{"id": 1, "name": "Dog"}, {"id": 2, "name": "cat"}]}
    write(tmp_path / file.format(val), swapped, tmp_path / folder.format(val))
    write(tmp_path / "annotations/captions_train2017.json", document())
    built = recipe(tmp_path, "train")
    assert targets(built, "train") == CLEAN * 2 and targets(built) == CLEAN[::-1]
    assert built.record("val", 0).data.source == str(tmp_path / folder.format(val) / "0.png")
    assert [result["category_id"] for result in own_boxes(built)[1]] == [1, 2]
    (tmp_path / folder.format(val) / "1.png").unlink()  # its namesake among the training images is no substitute
    with pytest.raises(InputError, match=r"1 of its 2 images are missing.*'1.png'.*recipe.skip_missing=true"):
        recipe(tmp_path, "train").dataset("train")
    assert targets(recipe(tmp_path, "train", skip_missing=True)) == CLEAN[1:]


def test_no_split_ambiguous_files_and_another_file_to_evaluate(tmp_path):
    write(tmp_path / "a.json", document(10), tmp_path)
    trained = recipe(tmp_path, "train")
    assert sorted(targets(trained)) == CLEAN and "no split" in said(trained)
    dogs = document() | {"categories": [{"id": 1, "name": "dog"}, {"id": 2, "name": "fox"}]}
    for entry in dogs["images"]:  # those of a.json were trained on
        entry["file_name"] = f"new{entry['file_name']}"
        photo(tmp_path / entry["file_name"])
    write(tmp_path / "b.json", dogs)
    with pytest.raises(InputError, match=r"a.json, b.json.*recipe.train_file"):
        recipe(tmp_path, "train").dataset("train")
    same, other = recipe(tmp_path, train_file="a.json"), recipe(tmp_path, val_file="b.json")
    for built in (same, other):
        built.load_state_dict(trained.state_dict())
    assert [same.record("val", k).name for k in range(2)] == [trained.record("val", k).name for k in range(2)]
    dog = {"boxes": torch.tensor([[10.0, 5, 30, 15]]), "scores": torch.ones(1), "labels": torch.tensor([1])}
    assert other.score([dog, dog]) == pytest.approx({"AP": 0.5, "AP50": 0.5, "AP75": 0.5, "AP/dog": 1, "AP/fox": 0})
    assert other.score([{key: value[:0] for key, value in dog.items()}] * 2)["AP"] == 0


def test_unlabelled_images_get_predictions(tmp_path):
    photo(tmp_path / "new/a b.JPG", format="JPEG")
    with pytest.raises(InputError, match="no labels"):
        recipe(tmp_path, "train").dataset("train")
    built = recipe(tmp_path)
    built.load_state_dict({"classes": ["cat"], "facts": {"ids": {"cat": 17}}, "source": ""})
    assert (
        built.score([{"boxes": torch.tensor([[1.0, 1, 2, 2]]), "scores": torch.ones(1), "labels": torch.tensor([0])}])
        == {}
    )
    results = json.loads((tmp_path / "predictions.json").read_text())
    entry = {"image_id": "new/a b.JPG", "category_id": 17, "category_name": "cat", "bbox": [1, 1, 1, 1], "score": 1}
    assert results == [entry]
    assert any("count as unlabelled" in line for _, line in built.summary["lines"])


def assert_box_fits_the_pixels(built):
    sample = built.dataset("val")[0]
    rows, columns = (sample["image"].min(0).values > 127).nonzero().T
    assert sample["image"].shape[0] == 3
    assert sample["target"]["boxes"].tolist() == [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", "JPG"), ("P", "png"), ("RGBA", "png"), ("CMYK", "jpg"), ("I;16", "png"), ("1", "bmp")]
)
def test_pixel_formats(tmp_path, mode, suffix):
    write(tmp_path / "a.json", document(1, suffix.lower()))
    photo(tmp_path / f"0.{suffix}", mode)
    assert_box_fits_the_pixels(recipe(tmp_path))


def test_16_bit_greys_are_scaled_and_not_clipped(tmp_path):
    Image.fromarray(np.full((4, 4), 257 * 100, np.uint16)).save(tmp_path / "a.png")
    assert images.load(tmp_path / "a.png", (4, 4), (4, 4)).getpixel((0, 0)) == (100, 100, 100)


@pytest.mark.parametrize(
    ("orientation", "size", "box"),
    [
        (6, (40, 60), [25, 10, 10, 20]),
        (6, (60, 40), BOX),
        (6, (0, 0), [25, 10, 10, 20]),
        (3, (60, 40), [30, 25, 20, 10]),
    ],
    ids=["labelled upright", "labelled as stored", "no size", "upside down"],
)
def test_exif_rotation(tmp_path, orientation, size, box):
    exif, content = Image.Exif(), document(1, "jpg")
    exif[0x0112] = orientation
    photo(tmp_path / "0.jpg", exif=exif, quality=95)
    content["images"][0] |= {"width": size[0], "height": size[1]}
    content["annotations"][0]["bbox"] = box
    write(tmp_path / "a.json", content)
    assert_box_fits_the_pixels(recipe(tmp_path))


def test_augmented_boxes_follow_the_pixels(tmp_path):
    write(tmp_path / "a.json", document(1), tmp_path)
    built = recipe(tmp_path, image_size=48)
    for seed in range(8):
        torch.manual_seed(seed)
        sample = built.sample(built.record("val", 0), "train")
        rows, columns = np.nonzero(sample["image"][0].numpy() > 110)
        assert sample["image"].shape[2] <= 48
        assert sample["target"]["boxes"][0].tolist() == pytest.approx(
            [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1
        )


def test_odd_boxes_are_counted_in_one_warning(tmp_path):
    content = document(3)
    for box, bbox in zip(content["annotations"], ([50, 30, 20, 20], [5, 5, 0, 9], None)):
        box["bbox"] = bbox
    write(tmp_path / "a.json", content, tmp_path)
    built = recipe(tmp_path)
    assert targets(built) == [(["cat"], [[50, 30, 60, 40]]), ([], []), ([], [])]
    (warning,) = [line for level, line in built.summary["lines"] if level == logging.WARNING]
    assert (
        "clipped to their image: 1" in warning and "no area inside their image: 1" in warning and "no box: 1" in warning
    )


def test_scores_with_crowds_equal_pycocotools(tmp_path):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    content, random = document(6), np.random.RandomState(0)
    crowd = {"category_id": 1, "bbox": [30, 15, 30, 25], "area": 750, "iscrowd": 1}
    content["annotations"] += [crowd | {"id": 100 + k, "image_id": k} for k in (1, 2, 3)]
    write(tmp_path / "a.json", content, tmp_path)
    built = recipe(tmp_path)
    assert targets(built)[:2] == CLEAN  # a crowd isn't trained on
    boxes = np.array([[10, 5, 30, 15], [35, 20, 45, 30]] * 3)
    found = [
        {
            "boxes": torch.tensor(boxes + random.rand(6, 4) * 4),
            "scores": torch.tensor(random.rand(6)),
            "labels": torch.tensor(random.randint(0, 2, 6)),
        }
        for _ in range(6)
    ]
    scores = built.score(found)
    truth = COCO(tmp_path / "a.json")
    evaluation = COCOeval(truth, truth.loadRes(str(tmp_path / "predictions.json")), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert 0 < scores["AP"] < 1 and [scores[key] for key in ("AP", "AP50", "AP75")] == pytest.approx(
        evaluation.stats[:3]
    )


VOC = """<annotation><filename>other.jpg</filename><size><width>60</width><height>40</height></size>
<object><name>{}</name><bndbox><xmin>11.0</xmin><ymin> 6 </ymin><xmax>30.5</xmax><ymax>15</ymax></bndbox>
<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></part></object>
<object><name>cat</name><difficult>1</difficult><bndbox><xmin>40</xmin><ymin>20</ymin><xmax>50</xmax><ymax>30</ymax></bndbox></object>
</annotation>"""


def test_voc_with_and_without_image_sets(tmp_path):
    (tmp_path / "annotations").mkdir()
    for k in range(10):
        photo(tmp_path / f"JPEGImages/{k}.jpg")
        (tmp_path / f"annotations/{k}.xml").write_text(VOC.format("cat"))
    built = recipe(tmp_path, "train")
    assert targets(built) == [(["cat"], [[10, 5, 30.5, 15]])] * 2 and own_boxes(built)[0]["AP"] == pytest.approx(1)
    (sets := tmp_path / "ImageSets/Main").mkdir(parents=True)
    for name, text in {"train": "0\r\n1\r\n\r\n", "val": "7\n", "trainval": "0\n1\n7\n", "cat_train": "0 -1\n"}.items():
        (sets / f"{name}.txt").write_text(text)
    built = recipe(tmp_path, "train")
    assert len(built.dataset("train")) == 2 and built.record("val", 0).name == "7.jpg"


def broken(change):
    content = copy.deepcopy(document())
    change(content)
    return json.dumps(content)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", json.dumps(document())[:-30], r"a.json, line 1, column \d+: it isn't valid JSON"),
        ("a.json", '{"images": [' + "[" * 100_000, "a.json is nested too deeply"),
        (
            "a.json",
            broken(lambda d: d["annotations"][1].update(category_id=9)),
            r"a.json, annotations\[1\]: its category_id 9",
        ),
        ("a.json", broken(lambda d: d["annotations"][0].update(bbox=[1, 2, "x", 4])), r"annotations\[0\]: .*'x'"),
        ("a.json", broken(lambda d: d["images"][1].update(id=1)), r"images\[1\]: its id 1 is another image's too"),
        (
            "a.json",
            broken(lambda d: d["images"][0].update(width=200)),
            "0.png is 60x40, but its annotations say 200x40",
        ),
        ("0.xml", '<!DOCTYPE a [<!ENTITY e SYSTEM "0.png">]>' + VOC.format("&e;"), "0.xml declares XML entities"),
        ("0.xml", VOC.format(""), "0.xml, object 1: it has no 'name'"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named_with_its_record(tmp_path, name, text, message):
    for k in range(2):
        photo(tmp_path / f"{k}.png")
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        targets(recipe(tmp_path))


def test_truncated_and_oversized_files(tmp_path):
    write(tmp_path / "a.json", document(1, "jpg"))
    photo(image := tmp_path / "0.jpg")
    image.write_bytes(image.read_bytes()[: -60 - len(str(image))])
    with pytest.raises(InputError, match=r"can't read the image .*0.jpg"):
        targets(recipe(tmp_path))
    image.write_bytes(b"P5 20000 20000 255\n")
    with pytest.raises(InputError, match="over the limit of 170,000,000 pixels"):
        targets(recipe(tmp_path))
    with open(tmp_path / "a.json", "wb") as file:
        file.truncate(5 * 2**30)  # sparse
    with pytest.raises(InputError, match="over the limit of 4 GiB"):
        targets(recipe(tmp_path))


def test_a_class_name_leads_nowhere(tmp_path):
    content = document()
    content["categories"][0]["name"] = "../../<b>x</b>\n猫"
    write(tmp_path / "in/a.json", content, tmp_path / "in")
    built = recipe(tmp_path / "in")
    assert own_boxes(built)[0]["AP/../../<b>x</b>\n猫"] == pytest.approx(1)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
    assert sorted(path.name for path in (tmp_path / "in/pictures").iterdir()) == ["val-0.png", "val-1.png"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bccd", "aquarium", "coco_raw_roboflow", "bccd_voc_raw", "coco_raw_coco2017"])
def test_real_sets_score_1_with_their_own_boxes(data, tmp_path, name):
    built = recipe(data / name, skip_missing=True)
    built.out = tmp_path
    assert own_boxes(built)[0]["AP"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "count"), [("coco_raw_coco2017", "35 of its 50"), ("coco_raw_cvat", "463 of its 463")]
)
def test_real_sets_with_missing_images(data, name, count):
    with pytest.raises(InputError, match=f"{count} images are missing.*recipe.skip_missing=true"):
        recipe(data / name, "train").dataset("train")


def test_a_namesake_never_stands_in_for_a_missing_image(tmp_path):
    content = document(3)
    for image, name in zip(content["images"], ("cam1/1.jpg", "cam2/1.jpg", "cam1/2.jpg")):
        image["file_name"] = name
    write(tmp_path / "a/a.json", content)
    photo(tmp_path / "a/cam1/1.jpg")
    photo(tmp_path / "a/masks/2.png")
    with pytest.raises(InputError, match=r"2 of its 3 images are missing.*cam2/1\.jpg"):
        recipe(tmp_path / "a").dataset("val")
    for folder in ("one", "other"):
        write(tmp_path / folder / "a.json", document(), tmp_path / folder)
    built = recipe(tmp_path / "one/a.json", "train", val_file=str(tmp_path / "other/a.json"))
    assert built.record("val", 0).data.source == str(tmp_path / "other/0.png")


def test_boxes_drawn_backwards_and_boxes_scaled_to_one(tmp_path):
    content = document()
    content["annotations"][0]["bbox"] = [30, 15, -20, -10]
    write(tmp_path / "a.json", content, tmp_path)
    assert targets(recipe(tmp_path)) == CLEAN
    for annotation in content["annotations"]:
        annotation["bbox"] = [0.2, 0.1, 0.3, 0.25]
    write(tmp_path / "a.json", content)
    with pytest.raises(InputError, match="between 0 and 1"):
        recipe(tmp_path).dataset("val")


def test_ten_bits_in_sixteen_are_visible_and_avif_is_read(tmp_path):
    Image.fromarray(np.full((4, 4), 1000, np.uint16)).save(tmp_path / "grey.tif")
    rows = (b"\0" + np.tile(np.array([1000, 500, 0], ">u2"), 4).tobytes()) * 4
    with open(tmp_path / "colour.png", "wb") as file:  # Pillow can't write 16-bit colours
        file.write(b"\x89PNG\r\n\x1a\n")
        PngImagePlugin.putchunk(file, b"IHDR", struct.pack(">IIBBBBB", 4, 4, 16, 2, 0, 0, 0))
        PngImagePlugin.putchunk(file, b"IDAT", zlib.compress(rows))
        PngImagePlugin.putchunk(file, b"IEND", b"")
    assert images.load(tmp_path / "grey.tif", (4, 4), (4, 4)).getpixel((0, 0)) == (249, 249, 249)
    assert images.load(tmp_path / "colour.png", (4, 4), (4, 4)).getpixel((0, 0)) == (249, 125, 0)
    write(tmp_path / "coco/a.json", document(suffix="avif"))
    for number in range(2):
        photo(tmp_path / f"coco/{number}.avif")
    assert targets(recipe(tmp_path / "coco")) == CLEAN


def test_votts_lists_by_class_and_xml_that_declares_its_encoding(tmp_path):
    box = "<bndbox><xmin>11</xmin><ymin>6</ymin><xmax>30</xmax><ymax>15</ymax></bndbox>"
    xml = (
        f'<?xml version="1.0" encoding="ISO-8859-2"?><annotation><object><name>kočka</name>{box}</object></annotation>'
    )
    (tmp_path / "ImageSets/Main").mkdir(parents=True)
    for name in "abcde":
        photo(tmp_path / f"{name}.png")
        (tmp_path / f"{name}.xml").write_bytes(xml.encode("iso-8859-2"))
    for name, text in (
        ("cat_train", "a.png 1\nb.png -1"),
        ("dog_train", "a.png -1"),
        ("cat_val", "c.png 1\nd.png 1\ne 1"),
    ):
        (tmp_path / f"ImageSets/Main/{name}.txt").write_text(text)
    built = recipe(tmp_path, "train")
    assert (len(built.dataset("train")), len(built.dataset("val")), built.classes) == (2, 3, ["kočka"])


@on_ranks(2)
def test_a_detector_runs_on_one_image_and_on_all_that_can_be_read_with_a_threshold(tmp_path):
    def predicted(out, data, *settings):
        main(["mode=eval", f"weights={tmp_path / 'run'}", f"recipe.data={data}", f"out={tmp_path / out}", *settings])
        return json.loads((tmp_path / out / "predictions.json").read_text())

    if trainkit.init().is_main:
        for seed, name in enumerate("abc"):
            (tmp_path / "photos").mkdir(exist_ok=True)
            scenes.draw(scenes.generate(3, 0).train[seed].data).save(tmp_path / f"photos/{name}.jpg")
    main(["+recipe=fpn", "train.steps=6", "train.batch_size=2", "train.verify=false", f"out={tmp_path / 'run'}"])
    whole = predicted("whole", tmp_path / "photos", "train.batch_size=1")
    least = sorted(box["score"] for box in whole)[len(whole) // 2]
    one = predicted("one", tmp_path / "photos/c.jpg", f"recipe.min_score={least}")
    assert one and one == [box for box in whole if box["image_id"] == "c.jpg" and box["score"] >= least]

    trainkit.barrier()
    if trainkit.init().is_main:
        (tmp_path / "photos/b.jpg").write_bytes((tmp_path / "photos/b.jpg").read_bytes()[:900])
        (tmp_path / "photos/empty.png").touch()
    with pytest.raises(InputError, match=r"(?s)2 of 4 images got no prediction.*b\.jpg.*empty\.png"):
        predicted("cut", tmp_path / "photos", "train.batch_size=1")
    rest = json.loads((tmp_path / "cut/predictions.json").read_text())
    assert rest == [box for box in whole if box["image_id"] != "b.jpg"]


def test_a_picture_has_no_box_under_the_least_score():
    scene = scenes.generate(1, 0).train[0].data
    found = {"boxes": torch.tensor([[5.0, 5, 30, 30]]), "scores": torch.tensor([0.3]), "labels": torch.tensor([0])}
    blank = Image.new("RGB", scene.size)
    assert drawing.picture(blank, scene, found, ["cat"]).getbbox() is None
    assert drawing.picture(blank, scene, found, ["cat"], 0.3).getbbox() is not None


def test_nan_outside_a_coco_files_boxes_does_no_harm(tmp_path):
    content = document()
    for k in range(2):
        photo(tmp_path / content["images"][k]["file_name"])
    content["annotations"][0]["score"] = float("nan")
    (tmp_path / "train.json").write_text(json.dumps(content))
    assert_box_fits_the_pixels(recipe(tmp_path))
