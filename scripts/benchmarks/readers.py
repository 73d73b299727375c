"""The recipes' readers, through `dataset("train")`, beside the library that a user would read such files with.

A recipe does more than those: it finds the images, hashes each sample, splits the data and puts it in shared memory.
"""

import collections
import contextlib
import csv
import io
import json
import logging
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from trainkit_recipes.fpn import FPN
from trainkit_recipes.fpn.annotations import read_coco
from trainkit_recipes.graph import Graph
from trainkit_recipes.sparse import Sparse
from trainkit_recipes.text import Text

from .measure import Row, in_turn, on_rank_0, ratio_row, versus


def _read(recipe: Callable[[str], Any], folder: Path) -> None:
    assert len(recipe(str(folder)).dataset("train"))


def _write_images(folder: Path, count: int) -> None:
    """Write tiny files that all differ, behind the end of their picture."""
    Image.new("RGB", (64, 48)).save(picture := io.BytesIO(), "JPEG")
    for k in range(count):
        (folder / f"{k:012}.jpg").write_bytes(picture.getvalue() + b"%d" % k)


def write_coco(folder: Path, images: int) -> Path:
    """Write 7.3 boxes for each image, with polygons as long as train2017's."""
    polygon = [[round(100 + 3.37 * k, 2) for k in range(56)]]
    box = {"bbox": [100.25, 80.5, 60.75, 90.1], "area": 2765.14, "iscrowd": 0, "segmentation": polygon}
    boxes = range(images * 860 // 118)
    content = {
        "images": [{"id": k, "file_name": f"{k:012}.jpg", "width": 640, "height": 480} for k in range(images)],
        "categories": [{"id": k, "name": f"class {k}"} for k in range(80)],
        "annotations": [box | {"id": k, "image_id": k % images, "category_id": k * 7 % 79} for k in boxes],
    }
    _write_images(folder, images)
    (folder / "instances.json").write_text(json.dumps(content))
    return folder / "instances.json"


@on_rank_0
def coco() -> Iterator[Row]:
    """The largest file has train2017's size."""
    from pycocotools.coco import COCO

    logging.disable(logging.INFO)
    for images in (1180, 11_800, 118_000):
        with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(io.StringIO()):
            path = write_coco(Path(name), images)
            contenders = {
                "theirs": partial(COCO, str(path)),
                "the file alone": partial(read_coco, path, collections.Counter()),
                "with its images, as fpn reads it": partial(_read, FPN, path.parent),
            }
            times = in_turn(contenders, 2, together=False, warms_up=images < 10**5)
        theirs = times.pop("theirs")
        for what, ours in times.items():
            yield ratio_row(f"COCO of {images:,} images, {what}", "pycocotools", theirs, ours, 2)


def _voc(folder: Path, count: int) -> Callable[[], Any]:
    _write_images(folder, count)
    corners = "<xmin>5</xmin><ymin>6</ymin><xmax>30</xmax><ymax>40</ymax>"
    boxes = "".join(f"<object><name>class {k}</name><bndbox>{corners}</bndbox></object>" for k in range(7))
    for k in range(count):
        size = "<size><width>64</width><height>48</height></size>"
        (folder / f"{k:012}.xml").write_text(f"<annotation><filename>{k:012}.jpg</filename>{size}{boxes}</annotation>")

    def boxes_in(path: Path) -> Any:
        found = ElementTree.parse(path).findall("object")
        return [box.findtext("name") for box in found], np.array([[float(v.text) for v in box[1]] for box in found])

    return lambda: [boxes_in(path) for path in sorted(folder.glob("*.xml"))]


def _yolo(folder: Path, count: int) -> Callable[[], Any]:
    _write_images(folder, count)
    for k in range(count):
        (folder / f"{k:012}.txt").write_text("".join(f"{number} 0.5 0.5 0.25 0.3\n" for number in range(7)))

    def labelled(path: Path) -> Any:
        with Image.open(path) as image:
            return image.size, np.loadtxt(path.with_suffix(".txt"), ndmin=2)

    return lambda: [labelled(path) for path in sorted(folder.glob("*.jpg"))]


def _table(folder: Path, count: int, suffix: str) -> Callable[[], Any]:
    import datasets

    rows = [{"text": f"Why was my card, number {k}, declined again?", "label": f"class {k % 77}"} for k in range(count)]
    with open(path := folder / f"train.{suffix}", "w", newline="") as file:
        if suffix == "csv":
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)

    def read() -> Any:
        datasets.disable_progress_bars()
        with tempfile.TemporaryDirectory() as cache:
            load = datasets.Dataset.from_csv if suffix == "csv" else datasets.Dataset.from_json
            return load(str(path), cache_dir=cache).class_encode_column("label").train_test_split(0.2)

    return read


def _graphs(folder: Path, count: int) -> Callable[[], Any]:
    from torch_geometric.io import read_tu_data

    random, nodes = np.random.default_rng(0), np.arange(40 * count)
    edges = np.stack([nodes.repeat(4), nodes.repeat(4) // 40 * 40 + random.integers(40, size=4 * len(nodes))], 1)
    columns = {"A": edges + 1, "graph_indicator": nodes // 40 + 1, "graph_labels": np.arange(count) % 2}
    for name, values in (columns | {"node_labels": random.integers(3, size=len(nodes))}).items():
        np.savetxt(folder / f"SET_{name}.txt", values, "%d", ", ")
    return partial(read_tu_data, str(folder), "SET")


def _clouds(folder: Path, count: int) -> Callable[[], Any]:
    random = np.random.default_rng(0)
    for k in range(count):
        np.savez(folder / f"{k}.npz", coords=50 * random.random((20_000, 3)), labels=random.integers(5, size=20_000))
    return lambda: [dict(np.load(path)) for path in sorted(folder.glob("*.npz"))]


@on_rank_0
def readers() -> Iterator[Row]:
    logging.disable(logging.INFO)
    kinds = [
        ("Pascal VOC images", FPN, _voc, "ElementTree", 100),
        ("YOLO images", FPN, _yolo, "loadtxt and Pillow", 100),
        ("rows of CSV", Text, partial(_table, suffix="csv"), "datasets", 1000),
        ("rows of JSON Lines", Text, partial(_table, suffix="jsonl"), "datasets", 1000),
        ("graphs", Graph, _graphs, "PyTorch Geometric", 100),
        ("point clouds", Sparse, _clouds, "np.load", 5),
    ]
    for what, recipe, write, peer, least in kinds:
        for count in (least, 10 * least, 100 * least):
            with tempfile.TemporaryDirectory() as name:
                theirs = write(Path(name), count)
                yield versus(f"reading {count:,} {what}", peer, theirs, partial(_read, recipe, Path(name)))
