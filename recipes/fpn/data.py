"""From a folder, as a labelling tool exported it, to records."""

import contextlib
import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainkit import InputError
from trainkit_recipes import Reading, Record, by_split, find, read_text, require_size, split_named, split_of

from . import data_yaml, yolo
from .annotations import Photo, read_coco, read_voc
from .images import SUFFIXES, ImageIndex, upright_size

_COCO_KEY = re.compile(rb'"(images|annotations|categories)"\s*:\s*\[')
_NOT_BOXES = ("captions", "person_keypoints", "panoptic", "stuff", "image_info")  # beside COCO's instances_*.json


Splits = tuple[list[Path], list[Path] | None]  # the annotation files to train and to validate on


class Scene(NamedTuple):
    """A record's data."""

    id: int | str
    source: Any  # the image's path, or the seed that draws it
    size: tuple[float, float]
    names: list[str]
    rows: bytes  # of float64, for each box: x0, y0, x1, y1, its area, and 1 for a crowd. Arrays are slow to pickle

    @property
    def table(self) -> np.ndarray:
        return np.frombuffer(bytearray(self.rows)).reshape(-1, 6)

    @property
    def boxes(self) -> np.ndarray:
        return self.table[:, :4]

    @property
    def areas(self) -> np.ndarray:
        return self.table[:, 4]

    @property
    def crowd(self) -> np.ndarray:
        return self.table[:, 5] > 0


def read(
    data: Path, train_file: str | None, val_file: str | None, skip_missing: bool, only_val: bool, wanted: str = "val"
) -> Reading:
    if data.is_file() and data.suffix.lower() in SUFFIXES:
        return _unlabelled(data.parent, [data], notes=[])
    description = data_yaml.DataYaml(data) if data.is_file() and data.suffix.lower() in data_yaml.SUFFIXES else None
    root = data
    if data.is_file():
        root = description.home() if description else _home(data)
    reading = Reading([], split=wanted)
    images = ImageIndex(root)
    reader = _Reader(images, skip_missing, reading)
    parse: Callable[[list[Path]], list[Record]] = reader.coco
    if train_file or val_file or (data.is_file() and not description):
        train, val = _named_splits(data, root, train_file, val_file, only_val)
    elif not description and (jsons := [path for path in find(root, {".json"}) if _is_coco(path)]):
        train, val = _coco_splits(root, jsons, reading)
    elif not description and (xmls := find(root, {".xml"})):
        train, val = _voc_splits(root, xmls, reader, only_val)
        parse = reader.voc
    elif (labels := yolo.Yolo(images, description)).is_present():
        train, val = _yolo_splits(labels, reader, only_val)
        parse = functools.partial(reader.yolo, labels)
    else:
        note = f"{root} has images but no COCO JSON, VOC XML or YOLO labels, so they count as unlabelled."
        return _unlabelled(root, images.paths, [note])
    if not (only_val and val):
        reading.train = parse(train)
    if val:
        reading.val = parse(val)  # last, so that predictions carry its ids
    return reading


def _named_splits(data: Path, root: Path, train_file: str | None, val_file: str | None, only_val: bool) -> Splits:
    train = []
    if train_file:
        train = [_named(root, train_file)]
    elif data.is_file():
        train = [data.absolute()]
    val = [_named(root, val_file)] if val_file else []
    if not train and not only_val:  # the one file must serve for both
        return val, None
    return train, val or None


def _coco_splits(root: Path, jsons: list[Path], reading: Reading) -> Splits:
    with_boxes = [path for path in jsons if not path.name.lower().startswith(_NOT_BOXES)] or jsons
    train, val = by_split(((path, split_of(path, root)) for path in with_boxes), reading.dropped, reading.split)
    for key, paths in (("train_file", train), ("val_file", val or [])):
        if len(paths) > 1:
            listed = ", ".join(str(path.relative_to(root)) for path in paths[:6])
            raise InputError(
                f"{root} has several annotation files ({listed}). Choose with recipe.{key}=FILE, "
                "and recipe.val_file=FILE."
            )
    return train, val


def _yolo_splits(labels: yolo.Yolo, reader: "_Reader", only_val: bool) -> Splits:
    """Of images, since one without objects needs no file."""
    reading = reader.reading
    needed = {reading.split} if only_val else {"train", "trainval", reading.split}
    named = labels.splits(needed, reading.dropped)
    train, val = by_split(named, reading.dropped, reading.split)
    if only_val and not val and any(split == "train" for _, split in named):  # then those are evaluated
        return _yolo_splits(labels, reader, only_val=False)
    for listing, (missing, present) in labels.missing.items():
        reader.refuse_missing(missing, present, str(listing), labels.root)
    if not train:
        where = labels.description.path if labels.description else "the list of training images"
        raise InputError(
            f"{where} leads to no images under {labels.root}. If they are elsewhere, name a folder that holds them "
            "all as `path` in a data.yaml, and give that file as recipe.data."
        )
    return train, val


def _unlabelled(root: Path, paths: list[Path], notes: list[str]) -> Reading:
    if not paths:
        raise InputError(f"{root} holds no COCO JSON, VOC XML, YOLO labels or images.")
    reading = Reading([], facts={"unlabelled": True}, notes=notes)
    photos = []
    for path in paths:
        name, size = path.relative_to(root).as_posix(), (1, 1)
        with contextlib.suppress(InputError):  # it fails again when its turn comes, and the others are predicted
            size = upright_size(path)
        photos.append(Photo(name, name, size, path=path))
    reading.val = _records_of(photos, reading.dropped)
    return reading


def _home(file: Path) -> Path:
    """The folder in which an annotation file's images lie: one level up from annotations/instances_val.json."""
    folder = file.absolute().parent
    return folder.parent if folder.name.lower() in ("annotations", "annotation", "labels") else folder


def _named(root: Path, name: str) -> Path:
    for path in (root / name, Path(name).expanduser()):
        if path.is_file():
            return path
    known = ", ".join(str(path.relative_to(root)) for path in find(root, {".json"})[:8])
    raise InputError(f"there is no annotation file {name} in {root}. It has: {known or 'no JSON files'}.")


def _is_coco(path: Path) -> bool:
    """A quick look at the file's ends, so that a run's own JSON files and other tools' notes are passed over."""
    require_size(path)
    with open(path, "rb") as file:
        head = file.read(2**20)
        file.seek(max(0, path.stat().st_size - 2**20))
        head, tail = (part.replace(b"\0", b"") for part in (head, file.read()))
    is_object = b"{" in head[:64] and b"[" not in head[: head.index(b"{")]
    return is_object and (b"images" in _COCO_KEY.findall(head + tail) or b'"image_id"' in head + tail)


def _voc_splits(root: Path, xmls: list[Path], reader: "_Reader", only_val: bool) -> Splits:
    """As the lists in ImageSets say, or else the folders' names."""
    reading = reader.reading
    listings = [path for path in find(root, {".txt"}) if _lists_a_split(path)]
    listings = [
        path for path in listings if path.stem.isalpha()
    ] or listings  # VoTT has only cat_train.txt and its like
    if not listings:
        named = [(path, split_named(*path.relative_to(root).parts[:-1])) for path in xmls]
        return by_split(named, reading.dropped, reading.split)
    train_lists, val_lists = by_split(((path, _listed_split(path)) for path in listings), Counter(), reading.split)
    train_lists = [] if only_val and val_lists else train_lists
    train = dict.fromkeys(path for listing in train_lists for path in _members(listing, xmls, reader))
    val = dict.fromkeys(path for listing in val_lists or () for path in _members(listing, xmls, reader))
    is_by_class = not listings[0].stem.isalpha()  # an image may then be in both
    return [path for path in train if not (is_by_class and path in val)], list(val) or None


def _listed_split(listing: Path) -> str | None:
    return split_named(listing.stem.rpartition("_")[2])


def _lists_a_split(path: Path) -> bool:
    is_in_place = "imagesets" in map(str.lower, path.parts) and path.parent.name.lower() in ("main", "imagesets")
    return bool(is_in_place and _listed_split(path) and read_text(path).strip())


def _members(listing: Path, xmls: list[Path], reader: "_Reader") -> list[Path]:
    home = next(parent.parent for parent in listing.parents if parent.name.lower() == "imagesets")
    known = {path.stem: path for path in xmls if home in path.parents}
    found = {}
    for line in filter(None, map(str.strip, read_text(listing).splitlines())):
        name = line.replace("\\", "/").rpartition("/")[2]
        found[name] = known.get(name) or known.get(name.rpartition(".")[0]) or known.get(name.split()[0])
    missing = [name for name, path in found.items() if not path]
    if missing and not reader.skip_missing:
        raise InputError(
            f"{listing}: {len(missing)} of its {len(found)} entries have no XML file, such as {missing[0]!r}. "
            "Add them, or set recipe.skip_missing=true to go on without them."
        )
    reader.reading.dropped["entries of ImageSets dropped because they have no XML file"] += len(missing)
    return list(dict.fromkeys(path for path in found.values() if path))


class _Reader:
    def __init__(self, images: ImageIndex, skip_missing: bool, reading: Reading) -> None:
        self.images = images
        self.skip_missing = skip_missing
        self.reading = reading

    def coco(self, paths: list[Path]) -> list[Record]:
        (path,) = paths
        photos, self.reading.facts["ids"] = read_coco(path, self.reading.dropped)
        self.reading.notes.append(f"COCO annotations: {path}")
        return self._records([(photo, path, [photo.file]) for photo in photos], str(path))

    def voc(self, paths: list[Path]) -> list[Record]:
        found = [(photo, path, [path.stem, photo.file]) for path in paths if (photo := read_voc(path))]
        if not found:
            raise InputError(
                f"{self.images.root} has XML files, but none in Pascal VOC's format. Export as COCO or VOC."
            )
        self.reading.notes.append(f"Pascal VOC annotations: {len(found)} files, such as {found[0][1]}")
        return self._records(found, str(paths[0].parent))

    def yolo(self, labels: yolo.Yolo, images: list[Path]) -> list[Record]:
        names, source = labels.names()
        files = [file for file in map(labels.label_file, images) if file]
        if not files:
            raise InputError(
                f"none of the {len(images)} images such as {images[0]} has a YOLO label file. Each should lie beside "
                "its image, or in the same place under labels/ as the image is under images/."
            )
        strays, dropped = labels.without_images(images), self.reading.dropped
        if not self.skip_missing:
            labels.refuse_unread_formats(strays)
        self.refuse_missing([path.name for path in strays], len(images), str(files[0].parent), self.images.root)
        labels.refuse_unlabelled_folders(images)
        records = _records_of([labels.photo(image, names, dropped) for image in images], dropped)
        found = {int(name): name for record in records for name in record.classes} if names is None else names
        self.reading.facts["ids"] = {name: number for number, name in found.items()}
        self.reading.notes.append(
            f"YOLO labels: {len(files)} files for {len(images)} images, such as {files[0]}; "
            + (f"the classes' names are in {source}" if source else "no file names the classes")
        )
        return records

    def _records(self, photos: list[tuple[Photo, Path, list[str]]], where: str) -> list[Record]:
        _refuse_shares([photo for photo, _, _ in photos], where)
        images = self.images
        if photos and images.root.resolve() not in photos[0][1].resolve().parents:  # a val_file that lies elsewhere
            images = ImageIndex(_home(photos[0][1]))
        for (photo, _, _), path in zip(photos, images.locate([entry[1:] for entry in photos])):
            photo.path = path
        missing = [names[-1] or names[0] for photo, _, names in photos if photo.path is None]
        self.refuse_missing(missing, len(photos) - len(missing), where, images.root)
        return _records_of([photo for photo, _, _ in photos if photo.path is not None], self.reading.dropped)

    def refuse_missing(self, missing: list[str], present: int, where: str, root: Path) -> None:
        if missing and not (self.skip_missing and present):
            remedy = "Add them, or set recipe.skip_missing=true to go on without them."
            if self.skip_missing:
                remedy = "None is left to use: add the images."
            raise InputError(
                f"{where}: {len(missing)} of its {len(missing) + present} images are missing under {root}, "
                f"such as {missing[0]!r}. {remedy}"
            )
        self.reading.dropped["images skipped because they are missing"] += len(missing)


def _refuse_shares(photos: list[Photo], where: str) -> None:
    are_shares = (max(box[1:5]) <= 1 for photo in photos for box in photo.boxes if box[3] and box[4])
    if next(are_shares, False) and all(are_shares):
        raise InputError(
            f"{where}: all its boxes lie between 0 and 1, so they seem to be scaled to the image's size. This format's "
            "boxes are in pixels: multiply them by the width and height, or export in YOLO's format."
        )


def _records_of(photos: list[Photo], dropped: Counter[str]) -> list[Record]:
    """Clip all boxes to their images, drop those that are left with no area, and make a record of each photo."""
    paths = [photo.path for photo in photos if photo.path]
    sizes = [photo.size or upright_size(path) for photo, path in zip(photos, paths)]
    boxes = [box for photo in photos for box in photo.boxes]
    owners = np.arange(len(photos)).repeat([len(photo.boxes) for photo in photos])
    table = np.column_stack([np.fromiter(map(itemgetter(k), boxes), float, len(boxes)) for k in range(1, 7)])
    table[:, 2:4] += table[:, :2]
    given = table[:, :4].copy()
    table[:, :2] = np.maximum(given[:, :2], 0)
    table[:, 2:4] = np.minimum(given[:, 2:], np.reshape(sizes, (-1, 2))[owners])
    sides = table[:, 2:4] - table[:, :2]
    table[:, 4] = np.where(table[:, 4] != 0, table[:, 4], sides.prod(1))
    is_kept = (sides > 0).all(1)
    is_clipped = is_kept & (abs(table[:, :4] - given) > 0.5).any(1)  # less is rounding
    dropped["boxes dropped because they have no area inside their image"] += int((~is_kept).sum())
    dropped["boxes clipped to their image"] += int(is_clipped.sum())

    names, table = list(itertools.compress(map(itemgetter(0), boxes), is_kept.tolist())), table[is_kept]
    starts = owners[is_kept].searchsorted(np.arange(len(photos) + 1)).tolist()
    records = []
    for photo, path, size, (start, end) in zip(photos, paths, sizes, itertools.pairwise(starts)):
        scene = Scene(photo.id, str(path), size, names[start:end], table[start:end].tobytes())
        records.append(Record(path.name, sorted(set(scene.names)), size[0] * size[1], scene, identity=path))
    return records
