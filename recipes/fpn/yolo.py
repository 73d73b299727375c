"""YOLO's format: a text file for each image, with a line for each object, in shares of the image's size."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from trainkit import InputError
from trainkit_recipes import find, read_text, split_named, split_of

from .annotations import Box, Photo, number_of
from .images import SUFFIXES, ImageIndex, upright_size

_YAML = (".yaml", ".yml")
_NAMES_FILES = ("classes.txt", "labels.txt", "names.txt", "classes.names", "obj.names", "_darknet.labels")
_LINE = re.compile(r"\s*\d+(\.0*)?([ \t,;]+[-+\d.,eE]+){4}")
_MAX_YAML_BYTES = 2**20


def is_description(path: Path) -> bool:
    return path.suffix.lower() in _YAML


def home_of(description: Path) -> Path:
    """The data's folder: beside the file where that has images, and else where its `path` says."""
    beside = description.absolute().parent
    given = _read_yaml(description)
    elsewhere = beside / Path(str(given.get("path", ""))).expanduser()
    is_beside = any(_resolved(beside, beside, entry) for key in ("train", "val") for entry in _entries(given, key))
    return Path(os.path.normpath(elsewhere)) if elsewhere.is_dir() and not is_beside else beside


class Yolo:
    def __init__(self, images: ImageIndex, description: Path | None) -> None:
        self.images = images
        self.root = images.root
        self._texts = {_key(path): path for path in find(self.root, {".txt"})}
        self.description = description or self._find_description()
        self._given = _read_yaml(self.description) if self.description else {}
        self._is_listed = False  # whether lists of images choose the splits

    def label_file(self, image: Path) -> Path | None:
        """In the same place under labels/ as the image is under images/, or else beside it."""
        parts = list(image.relative_to(self.root).parts)
        for place in reversed(range(len(parts) - 1)):
            if parts[place].lower() in ("images", "jpegimages", "imgs"):
                found = self._texts.get(_key(self.root.joinpath(*parts[:place], "labels", *parts[place + 1 :])))
                if found:
                    return found
        return self._texts.get(_key(image)) or self._texts.get(_key(image.parent / "labels" / image.name))

    def is_present(self) -> bool:
        """Text files beside images may also be captions."""
        files = filter(None, map(self.label_file, self.images.paths))
        return bool(self.description) or any(_LINE.match(read_text(path)) for path in files)

    def names(self) -> tuple[dict[int, str] | None, Path | None]:
        """By number, with the file that gave them."""
        given = self._given.get("names")
        if isinstance(given, list):
            return {number: str(name).strip() for number, name in enumerate(given)}, self.description
        if isinstance(given, dict) and all(str(number).isdigit() for number in given):
            return {int(number): str(name).strip() for number, name in given.items()}, self.description
        files = [
            path
            for path in find(self.root, {".txt", ".names", ".labels"})
            if path.name.lower() in _NAMES_FILES or path.suffix.lower() != ".txt"
        ]
        lists = {tuple(map(str.strip, read_text(path).strip().split("\n"))): path for path in reversed(files)}
        if len(lists) > 1:
            one, other, *_ = lists.values()
            raise InputError(f"{one} and {other} list different classes. Keep one of them, or write a data.yaml.")
        return next(((dict(enumerate(names)), path) for names, path in lists.items()), (None, None))

    def splits(self, dropped: Counter[str]) -> list[tuple[Path, str | None]]:
        """Each image with its split: as data.yaml says, or lists such as train.txt, or else the folders' names."""
        sources: list[tuple[Path, str | None]] = []
        for key in self._given:
            for entry in _entries(self._given, key) if key.lower() in ("train", "val", "valid", "test") else ():
                assert self.description
                path = _resolved(self.root, self.description.absolute().parent, entry)
                if path:
                    sources.append((path, split_named(key)))
                elif key != "test":
                    dropped[f"entries of {self.description.name} that lead nowhere, such as {entry}"] += 1
        if not any(split == "train" for _, split in sources) and _entries(self._given, "train"):
            sources = []
        if not sources:
            sources = [(path, split_named(path.stem)) for path in self._texts.values() if _lists_images(path)]
        pairs = [(image, split) for path, split in sources for image in self._images_in(path, dropped)]
        listed = {image for image, _ in pairs}
        given = {split for _, split in pairs}
        for image in self.images.paths:
            split = split_of(image.parent / "image", self.root)
            if image not in listed and (not sources or split not in {None, *given}):
                pairs.append((image, split))
        labelled = {split for image, split in pairs if self.label_file(image)}
        return [(image, split) for image, split in dict.fromkeys(pairs) if split in labelled or split != "test"]

    def without_images(self, images: list[Path]) -> list[Path]:
        """The label files that lie among those of these images, and have none."""
        folders = {file.parent for file in map(self.label_file, images) if file}
        claimed = set(map(self.label_file, self.images.paths))
        strays = [path for path in self._texts.values() if path.parent in folders and path not in claimed]
        return [] if self._is_listed else [path for path in strays if _LINE.match(read_text(path))]

    def photo(self, image: Path, names: dict[int, str] | None) -> Photo:
        name = image.relative_to(self.root).as_posix()
        photo = Photo(name, name, upright_size(image), path=image)
        file = self.label_file(image)
        for number, line in enumerate(read_text(file).split("\n") if file else (), 1):
            cells = line.split() if len(line.split()) > 1 else re.split("[,;]", line.strip())
            try:
                if any(cells) and not line.lstrip().startswith("#"):
                    values = [number_of(cell.rstrip(",;")) for cell in cells]
                    photo.boxes.append(_box(values, photo, names, has_keypoints="kpt_shape" in self._given))
            except ValueError as error:
                raise InputError(f"{file}, line {number}: {error}.") from None
        return photo

    def _find_description(self) -> Path | None:
        files = [path for path in find(self.root, _YAML) if re.search(r"^\W?names\W? *:", read_text(path), re.M)]
        nearest = [path for path in files if len(path.parts) == min(len(other.parts) for other in files)]
        usual = [path for path in nearest if path.stem.lower() in ("data", "dataset")] or nearest
        if len(usual) > 1:
            raise InputError(f"{self.root} has both {usual[0].name} and {usual[1].name}. Give one as recipe.data.")
        return usual[0] if usual else None

    def _images_in(self, source: Path, dropped: Counter[str]) -> list[Path]:
        if source.is_dir():
            return [image for image in self.images.paths if source in image.parents]
        self._is_listed = True
        lines = list(filter(None, map(str.strip, read_text(source).split("\n"))))
        found = self.images.locate([(source, [line]) for line in lines])
        dropped[f"entries of {source.name} dropped because they have no image"] += found.count(None)
        return [image for image in found if image]


def _key(path: Path) -> str:
    return str(path.with_suffix("")).casefold()


def _read_yaml(path: Path) -> dict[str, Any]:
    """Every value is text, so that a class called `no` or `007` stays that."""
    if path.stat().st_size > _MAX_YAML_BYTES:
        raise InputError(f"{path} is over the limit of 1 MiB for a data.yaml.")
    try:
        content = yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} isn't valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} is no data.yaml: it has no keys such as names, train and val.")
    names = content.get("names", [])
    if not all(isinstance(name, str) for name in (names.values() if isinstance(names, dict) else names)):
        raise InputError(f"{path}: each of the names must be one text. Put quotes around a name with a colon.")
    return content


def _entries(given: dict[str, Any], key: str) -> list[str]:
    value = given.get(key) or []
    entries = value if isinstance(value, list) else [value]
    return [entry for entry in entries if isinstance(entry, str) and entry not in ("null", "~")]


def _resolved(root: Path, beside: Path, entry: str) -> Path | None:
    """The longest end of the path that exists, since its start is usually of the machine that it was written on."""
    parts = [part for part in re.split(r"[\\/]", entry) if part not in ("", ".", "..")]
    folders = [root / os.path.relpath(beside, root), root] if beside.is_relative_to(root.absolute()) else [root]
    is_named = split_named(*parts) is not None
    for start in range(len(parts) or 1):
        end = parts[start:]
        for folder in folders if not is_named or split_named(*end) else ():  # images/ can't stand for val/images
            if folder.joinpath(*end).exists():
                return folder.joinpath(*end)
    return None


def _lists_images(path: Path) -> bool:
    if not split_named(path.stem) or path.parent.name.lower() == "labels":
        return False
    first_line = read_text(path).strip().partition("\n")[0]
    return os.path.splitext(first_line.strip())[1].lower() in SUFFIXES


def _box(values: list[float], photo: Photo, names: dict[int, str] | None, has_keypoints: bool) -> Box:
    """A sixth number is a confidence or a track. More are a polygon's corners, which give the box around them."""
    label, *numbers = values
    if len(numbers) < 4:
        raise ValueError(f"expected a class and four numbers, not {len(values)} values")
    if not label.is_integer() or label < 0 or (names is not None and label not in names):
        known = f"one of the {len(names)} names, which count from 0" if names else "a whole number from 0"
        raise ValueError(f"the class {label:g} isn't {known}")
    if len(numbers) < 6 or has_keypoints:
        x, y, across, down = numbers[:4]
        xs, ys = [x - across / 2, x + across / 2], [y - down / 2, y + down / 2]
    else:
        xs, ys = numbers[0 : len(numbers) - 1 : 2], numbers[1::2]
    if max(xs + ys) > 2:
        raise ValueError("its numbers must be shares of the image's size, from 0 to 1, and these seem to be pixels")
    assert photo.size
    width, height = photo.size
    name = (names and names[int(label)]) or str(int(label))
    left, top = min(xs) * width, min(ys) * height
    return Box(name, left, top, max(xs) * width - left, max(ys) * height - top, None, False)
