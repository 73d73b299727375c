"""A YOLO set's data.yaml, which names its classes and says where each split's images are.

Its paths are often those of the machine that it was written on, so they are looked for under the data's own folder.
"""

import os
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from trainkit import InputError
from trainkit_recipes import find, read_text, split_named

SUFFIXES = (".yaml", ".yml")
_KEYS = {"train": ("train",), "val": ("val", "validation", "valid"), "test": ("test",)}  # the first one given counts
_NOTHING = ("", "null", "~", "None")
_MAX_BYTES = 2**20


class DataYaml:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._folder = path.absolute().parent
        self._given = _read(path)
        self.has_keypoints = "kpt_shape" in self._given
        self.is_of_yolo = not self._given.keys().isdisjoint({"names", "nc", "train"})

    def home(self) -> Path:
        """The data's folder: beside the file where that has images, and else where its `path` says."""
        if any(self._resolved(self._folder, entry) for entry in self._entries("train") + self._entries("val")):
            return self._folder
        return self._stated_home() or self._folder

    def names(self) -> dict[int, str] | None:
        """The classes' names by number."""
        given = self._given.get("names")
        if isinstance(given, list):
            return {number: name.strip() for number, name in enumerate(given)}
        if isinstance(given, dict) and all(number.isdecimal() for number in given):
            return {int(number): name.strip() for number, name in given.items()}
        return None

    def check_names(self) -> None:
        """A lost comma between two names shifts all later ones, and only `nc` shows that."""
        names, count = self.names(), str(self._given.get("nc", ""))
        if names is None and "names" in self._given:
            raise InputError(f"{self.path}: its names must be a list, as in `names: [cat, dog]`.")
        if names and count.isdecimal() and int(count) != len(names):
            raise InputError(
                f"{self.path} has {len(names)} names, but says nc: {count}, so the classes may get the wrong names. "
                "Look for a lost name or comma, or correct nc."
            )

    def sources(self, root: Path, dropped: Counter[str]) -> list[tuple[Path, str | None]]:
        """The folders and lists of images under `root`, each with its split."""
        sources: list[tuple[Path, str | None]] = []
        for split in _KEYS:
            for entry in self._entries(split):
                path = self._resolved(root, entry)
                if (path, split) in sources:
                    dropped[f"entries of {self.path.name} that lead to the same place as another, such as {entry}"] += 1
                elif path:
                    sources.append((path, split))
        return sources

    def refuse_lost_sources(self, root: Path, needed: Collection[str], has_spare_images: bool) -> None:
        """Stop at an entry that leads nowhere.

        Roboflow lists its empty splits too. So val or test may be absent, if no labelled image is left over.
        """
        for split in (split for split in _KEYS if split in needed):
            places = {entry: self._resolved(root, entry) for entry in self._entries(split)}
            lost = [entry for entry, place in places.items() if not place]
            if has_spare_images:  # a mistyped extra/images may have been taken for images
                lost += [entry for entry, place in places.items() if [*places.values()].count(place) > 1][-1:]
            if lost and (has_spare_images or split == "train" or any(places.values())):
                raise InputError(
                    f"{self.path}: {lost[0]!r}, in {split}, leads to no folder or file of its own under {root}. "
                    "Correct it, or take it out."
                )

    def _entries(self, split: str) -> list[str]:
        value: object = next((self._given[key] for key in _KEYS[split] if key in self._given), [])
        entries = value if isinstance(value, list) else [value]
        return list(dict.fromkeys(entry for entry in entries if isinstance(entry, str) and entry not in _NOTHING))

    def _stated_home(self) -> Path | None:
        """The folder that `path` names, from the file's own folder or else from the working one."""
        stated = os.path.expanduser(str(self._given.get("path", "")))
        folders = (Path(os.path.abspath(start / stated)) for start in (self._folder, Path.cwd()))
        return next((folder for folder in folders if os.path.isdir(folder)), None)

    def _resolved(self, root: Path, entry: str) -> Path | None:
        """The longest end of the entry that exists under `root`."""
        parts = [part for part in re.split(r"[\\/]", entry) if part not in ("", ".", "..")]
        inner = [os.path.relpath(folder, root) for folder in (self._stated_home(), self._folder, root) if folder]
        folders = [root / folder for folder in inner if ".." not in Path(folder).parts]
        is_named = split_named(*parts) is not None
        for start in range(len(parts) or 1):
            end = parts[start:]
            for folder in folders if not is_named or split_named(*end) else ():  # images/ can't stand for val/images
                if os.path.exists(folder.joinpath(*end)):
                    return folder.joinpath(*end)
        return None


def find_under(root: Path) -> DataYaml | None:
    """The file that names classes, or else one that is called data.yaml or has `train` and `nc`."""
    keys = {path: re.findall(r"^\W?(names|train|nc)\W? *:", read_text(path), re.M) for path in find(root, SUFFIXES)}
    files = [path for path in keys if "names" in keys[path]]
    files = files or [path for path in keys if _has_usual_name(path) or {"train", "nc"} <= set(keys[path])]
    nearest = [path for path in files if len(path.parts) == min(len(other.parts) for other in files)]
    usual = list(filter(_has_usual_name, nearest)) or nearest
    if len(usual) > 1:
        raise InputError(f"{root} has both {usual[0].name} and {usual[1].name}. Give one as recipe.data.")
    return DataYaml(usual[0]) if usual else None


def _has_usual_name(path: Path) -> bool:
    return path.stem.lower() in ("data", "dataset")


def _read(path: Path) -> dict[str, Any]:
    """The keys that have a value. Every value is text, so that a class called `no` or `007` stays that."""
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is over the limit of 1 MiB for a data.yaml.")
    try:
        content = yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} isn't valid YAML: {' '.join(str(error).split())}") from None
    if not content:
        raise InputError(f"{path} is empty. Give it the keys names, train and val, or remove it.")
    if not isinstance(content, dict):
        raise InputError(f"{path} is no data.yaml: it has no keys such as names, train and val.")
    given = {key.lower(): value for key, value in content.items() if value not in _NOTHING}
    names = given.get("names", [])
    if not all(isinstance(name, str) for name in (names.values() if isinstance(names, dict) else names)):
        raise InputError(f"{path}: each of the names must be one text. Put quotes around a name with a colon.")
    return given
