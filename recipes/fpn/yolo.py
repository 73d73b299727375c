"""YOLO's format: a text file for each image, with a line for each object, in shares of the image's size."""

import os
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from trainkit import InputError
from trainkit_recipes import find, read_text, split_named, split_of

from . import data_yaml
from .annotations import Box, Photo, number_of
from .images import SUFFIXES, ImageIndex, upright_size

_NAMES_FILES = ("classes.txt", "labels.txt", "names.txt", "classes.names", "obj.names", "_darknet.labels")
_LINE = re.compile(r"\s*\d+(\.0*)?([ \t,;]+[-+\d.,eE]+){4}")
_UNREAD_SUFFIXES = {".heic", ".heif", ".dng", ".jp2", ".mpo"}  # of images that Ultralytics reads


class Yolo:
    def __init__(self, images: ImageIndex, description: data_yaml.DataYaml | None) -> None:
        self.images = images
        self.root = images.root
        self.description = description or data_yaml.find_under(self.root)
        self._texts = find(self.root, {".txt"})
        self._by_key: dict[str, list[Path]] = {}
        for path in self._texts:
            self._by_key.setdefault(_key(path), []).append(path)
        self._label_files = self._pair_with_label_files()
        self._refuse_long_names()
        self._is_listed = False  # whether lists of images choose the splits
        self.missing: dict[
            Path, tuple[list[str], int]
        ] = {}  # by list: its lines without an image, and how many have one

    def label_file(self, image: Path) -> Path | None:
        return self._label_files.get(image)

    def _pair_with_label_files(self) -> dict[Path, Path]:
        """Letter case counts only among namesakes: a.txt serves A.png, unless there is an a.png or an A.txt."""
        claims: dict[Path, dict[Path, list[bool]]] = {}
        for image in self.images.paths:
            if options := self._texts_for(image.with_suffix(".txt")):
                file = max(options, key=options.__getitem__)
                claims.setdefault(file, {})[image] = options[file]
        return {image: file for file, fits in claims.items() for image in fits if fits[image] == max(fits.values())}

    def _texts_for(self, beside: Path) -> dict[Path, list[bool]]:
        """The text files for a path among the images, each with which of its parts match in case, last part first.

        They are in the same place under labels/ as the path is under images/, or else at the path itself.
        """
        parts = beside.parts
        places = [
            Path(*parts[:place], "labels", *parts[place + 1 :])
            for place in reversed(range(len(self.root.parts), len(parts) - 1))
            if parts[place].lower() in ("images", "jpegimages", "imgs")
        ]
        for place in (*places, beside, beside.parent / "labels" / beside.name):
            if files := self._by_key.get(_key(place)):
                return {file: _same_case(file, place) for file in files}
        return {}

    def is_present(self) -> bool:
        """Text files beside images may also be captions."""
        if self.description and self.description.is_of_yolo:
            return True
        return any(map(_has_labels, self._label_files.values()))

    def _refuse_long_names(self) -> None:
        """An image whose labels are in x.jpg.txt would train as background."""
        claimed = set(self._label_files.values())
        for image in self.images.paths:
            for file in () if self.label_file(image) else self._texts_for(image.with_name(f"{image.name}.txt")):
                if file not in claimed and _has_labels(file):
                    raise InputError(
                        f"{file} keeps its image's suffix in its name, so it isn't taken for the labels of "
                        f"{image.name}. Rename it to {image.stem}.txt, and the other label files likewise."
                    )

    def refuse_unread_formats(self, label_files: list[Path]) -> None:
        """For label files that seem to have no image."""
        for image in find(self.root, _UNREAD_SUFFIXES) if label_files else ():
            if not self._texts_for(image.with_suffix(".txt")).keys().isdisjoint(label_files):
                raise InputError(
                    f"{image} has labels, but its format isn't read. Convert such images to JPEG or PNG, "
                    "or set recipe.skip_missing=true to go on without them."
                )

    def names(self) -> tuple[dict[int, str] | None, Path | None]:
        """By number, with the file that gave them."""
        if self.description and (given := self.description.names()) is not None:
            return given, self.description.path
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

    def splits(self, needed: Collection[str], dropped: Counter[str]) -> list[tuple[Path, str | None]]:
        """Each image with its split: as data.yaml says, or lists such as train.txt, or else the folders' names.

        Only the splits that are `needed` must be whole.
        """
        sources: list[tuple[Path, str | None]] = []
        if self.description:
            self.description.check_names()
            sources = self.description.sources(self.root, dropped)
        if not sources:
            sources = [(path, split_named(path.stem)) for path in self._texts if _lists_images(path)]
        pairs = [(image, split) for path, split in sources for image in self._images_in(path, split in needed)]
        listed = {image for image, _ in pairs}
        given = {split for _, split in pairs}
        if self.description:
            has_spare = any(image not in listed for image in self._label_files)
            self.description.refuse_lost_sources(self.root, needed, has_spare)
        for image in self.images.paths:
            split = split_of(image.parent / "image", self.root)
            if image not in listed and (not sources or split not in {None, *given}):
                pairs.append((image, split))
        labelled = {split for image, split in pairs if self.label_file(image)}
        return [(image, split) for image, split in dict.fromkeys(pairs) if split in labelled or split != "test"]

    def without_images(self, images: list[Path]) -> list[Path]:
        """The label files that lie among those of these images, and have none."""
        folders = {file.parent for file in map(self.label_file, images) if file}
        claimed = set(self._label_files.values())
        strays = [path for path in self._texts if path.parent in folders and path not in claimed]
        return [] if self._is_listed else list(filter(_has_labels, strays))

    def refuse_unlabelled_folders(self, images: list[Path]) -> None:
        """One image may lack a label file. If a whole folder does, its labels have more likely been left behind."""
        labelled = {image.parent for image in self._label_files}
        if bare := [image for image in images if image.parent not in labelled]:
            count = sum(image.parent == bare[0].parent for image in bare)
            raise InputError(
                f"there are no label files for the {count} images in {bare[0].parent}. Add them. If these images show "
                f"no objects, say so with one empty file, such as {bare[0].with_suffix('.txt')}."
            )

    def photo(self, image: Path, names: dict[int, str] | None, dropped: Counter[str]) -> Photo:
        name = image.relative_to(self.root).as_posix()
        photo = Photo(name, name, upright_size(image), path=image)
        file = self.label_file(image)
        has_keypoints = bool(self.description and self.description.has_keypoints)
        seen = set()
        for number, line in enumerate(read_text(file).split("\n") if file else (), 1):
            cells = line.split() if len(line.split()) > 1 else re.split("[,;]", line.strip())
            if not any(cells) or line.lstrip().startswith("#"):
                continue
            try:
                values = tuple(number_of(cell.rstrip(",;")) for cell in cells)
                if values in seen:
                    dropped["repeated rows of label files dropped"] += 1
                else:
                    seen.add(values)
                    photo.boxes.append(_box(values, photo, names, has_keypoints))
            except ValueError as error:
                raise InputError(f"{file}, line {number}: {error}.") from None
        return photo

    def _images_in(self, source: Path, is_needed: bool) -> list[Path]:
        if source.is_dir():
            return [image for image in self.images.paths if source in image.parents]
        self._is_listed = True
        lines = list(filter(None, map(str.strip, read_text(source).split("\n"))))
        # A line that is an image's whole path means that image, even in the folder of another split.
        known = {os.path.abspath(image): image for image in self.images.paths}
        exact = [known.get(os.path.abspath(source.parent / line.replace("\\", "/"))) for line in lines]
        located = self.images.locate([(source, [line]) for line in lines])
        found = [image or guess for image, guess in zip(exact, located)]
        if is_needed:
            missing = [line for line, image in zip(lines, found) if not image]
            self.missing[source] = (missing, len(lines) - len(missing))
        return [image for image in found if image]


def _key(path: Path) -> str:
    return str(path).casefold()


def _same_case(one: Path, other: Path) -> list[bool]:
    return [a == b for a, b in zip((one.stem, *one.parts[::-1]), (other.stem, *other.parts[::-1]))]


def _has_labels(path: Path) -> bool:
    return bool(_LINE.match(read_text(path)))


def _lists_images(path: Path) -> bool:
    if not split_named(path.stem) or path.parent.name.lower() == "labels":
        return False
    first_line = read_text(path).strip().partition("\n")[0]
    return os.path.splitext(first_line.strip())[1].lower() in SUFFIXES


def _box(values: tuple[float, ...], photo: Photo, names: dict[int, str] | None, has_keypoints: bool) -> Box:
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
    if len(xs) > 2 and 2 in xs + ys:  # the mark of a visible keypoint
        raise ValueError("it seems to hold keypoints. Give their kpt_shape in data.yaml, as in `kpt_shape: [17, 3]`")
    assert photo.size
    width, height = photo.size
    name = (names and names[int(label)]) or str(int(label))
    left, top = min(xs) * width, min(ys) * height
    return name, left, top, max(xs) * width - left, max(ys) * height - top, 0.0, False
