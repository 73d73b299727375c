"""Point clouds from .npz files with `coords`, `labels` and optionally `feats`, or generated."""

import zipfile
import zlib
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainkit import InputError
from trainkit_recipes import Reading, Record, by_split, find, read_text, require_size, split_named, split_of

MAX_EXTENT = 2**15  # voxels along an axis: the model packs three coordinates and the sample into 64 bits


class Cloud(NamedTuple):
    points: np.ndarray  # [n, 3] float32, from the cloud's own corner
    feats: np.ndarray  # [n, features] float32
    labels: np.ndarray  # [n]: positions in the record's classes, or -1


def read(root: Path, voxel: float, ignored: Collection[int | None], wanted: str = "val") -> Reading:
    if not (paths := find(root, {".npz"})):
        raise InputError(f"{root} holds no .npz files.")
    reading = Reading([], split=wanted)
    listing = root / "classes.txt"
    names = [line.strip() for line in read_text(listing).split("\n") if line.strip()] if listing.is_file() else []
    splits = [split_of(path, root) for path in paths]
    if not all(splits):  # then train_station.npz is just a cloud's name
        splits = [split_named(*path.relative_to(root).parts[:-1]) for path in paths]
    train, val = by_split(zip(paths, splits), reading.dropped, wanted)
    widths: dict[int, Path] = {}

    def records(part: list[Path]) -> list[Record]:
        found = []
        for path in part:
            coords, feats, labels = _arrays(path)
            if record := _record(path.name, coords, feats, labels, ignored, reading.dropped):
                found.append(record)
                widths.setdefault(feats.shape[1], path)
                if record.data.points.max() / voxel >= MAX_EXTENT / 2:
                    raise InputError(
                        f"{path} spans over {MAX_EXTENT // 2} voxels. Cut it into tiles, or raise recipe.voxel."
                    )
        return found

    reading.train, reading.val = records(train), records(val) if val else None
    if len(widths) > 1:
        raise InputError(
            "the clouds differ in their number of feats: " + ", ".join(f"{n} in {path}" for n, path in widths.items())
        )
    if not reading.train:
        raise InputError(f"the clouds in {root} have no points.")
    return _with_facts(reading, names)


def _arrays(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        require_size(path, size)
        with np.load(path, allow_pickle=False) as file:
            arrays = {
                key.lower(): np.asarray(file[key]) for key in file if key.lower() in ("coords", "feats", "labels")
            }
            held = ", ".join(file)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"can't read {path} as a .npz file of numbers: {error}.") from None
    if not {"coords", "labels"} <= arrays.keys():
        raise InputError(f"{path} needs the arrays coords and labels (and optionally feats), but it holds: {held}.")
    coords, labels = arrays["coords"], arrays["labels"].reshape(-1)
    coords = coords if coords.size else coords.reshape(0, 3)
    if coords.ndim != 2 or coords.shape[1] != 3:
        raise InputError(f"{path}: coords must have the shape [points, 3], not {list(coords.shape)}.")
    feats = arrays.get("feats", np.zeros((len(coords), 0)))
    feats = feats[:, None] if feats.ndim == 1 else feats
    for key, array in (("coords", coords), ("feats", feats), ("labels", labels)):
        if array.dtype.kind not in "biuf" or array.ndim not in (1, 2) or len(array) != len(coords):
            raise InputError(
                f"{path}: {key} must hold numbers for {len(coords)} points, but is {array.dtype} {list(array.shape)}."
            )
    if len(odd := np.flatnonzero((labels != np.floor(labels)) & np.isfinite(labels))):
        raise InputError(f"{path}, point {odd[0]}: the label {labels[odd[0]]} isn't a whole number.")
    return coords, feats, labels


def _record(
    name: str,
    coords: np.ndarray,
    feats: np.ndarray,
    labels: np.ndarray,
    ignored: Collection[int | None],
    dropped: Counter[str],
) -> Record | None:
    if not all(np.isfinite(each).all() for each in (coords, feats, labels)):
        finite = np.isfinite(coords).all(1) & np.isfinite(feats).all(1) & np.isfinite(labels)
        dropped["points dropped because a value isn't finite"] += int((~finite).sum())
        coords, feats, labels = coords[finite], feats[finite], labels[finite]
    if not len(coords):
        dropped["clouds dropped because they have no points"] += 1
        return None
    # Survey coordinates run into the millions, where float32 is coarser than a voxel. So shift first.
    points, labels = coords.astype(np.float64, order="F"), labels.astype(np.int64)  # by columns, for the minimum
    values = np.array([value for value in np.unique(labels).tolist() if value not in ignored], dtype=np.int64)
    positions = np.where(np.isin(labels, values), values.searchsorted(labels), -1).astype(np.int32)
    cloud = Cloud((points - points.min(0)).astype(np.float32, "C"), feats.astype(np.float32, "C"), positions)
    return Record(name, list(map(str, values.tolist())), len(points), cloud, identity=(cloud.points, cloud.feats))


def _with_facts(reading: Reading, names: list[str]) -> Reading:
    feats = np.concatenate([record.data.feats[:: max(1, int(record.cost) // 1000)] for record in reading.train]).astype(
        np.float64
    )
    reading.facts = {"mean": feats.mean(0).tolist(), "std": np.where(feats.std(0) > 0, feats.std(0), 1).tolist()}
    reading.facts["titles"] = {str(label): name for label, name in enumerate(names)}  # a class is known by its number
    return reading


def generate(clouds: int = 80) -> Reading:
    """Ground with roofs and trees on it."""
    reading = Reading([], notes=["These are generated clouds; recipe.data=DIR reads your own."])
    for seed in range(clouds):
        random = np.random.RandomState(seed)
        parts = [random.uniform(0, (10, 10, 0.2), (random.randint(200, 700), 3))]
        parts.append(
            random.uniform(0, (4, 4, 0.1), (random.randint(50, 250), 3)) + random.uniform((0, 0, 2), (6, 6, 6))
        )
        parts.append(random.normal(random.uniform((2, 2, 3), (8, 8, 6)), 0.8, (random.randint(50, 250), 3)))
        labels = np.repeat(np.arange(3), [len(part) for part in parts])
        record = _record(
            f"cloud-{seed}", np.concatenate(parts), random.rand(len(labels), 1), labels, (), reading.dropped
        )
        reading.train += [record] if record else []
    return _with_facts(reading, ["ground", "roof", "tree"])
