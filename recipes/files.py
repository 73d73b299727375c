"""Finding users' files, and their splits."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from trainkit import InputError

MAX_FILE_BYTES = 4 * 2**30  # nine times COCO train2017's annotations
_SPLITS = {"train": "train", "training": "train", "trainval": "trainval", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval", "minival"), "val")


def find(root: Path, suffixes: Collection[str]) -> list[Path]:
    """The files under `root` in any letter case, sorted, without hidden files and archivers' leftovers."""
    if not root.exists():
        raise InputError(f"{root} doesn't exist.")
    if root.is_file():
        return [root] if root.suffix.lower() in suffixes else []
    found, endings = {}, tuple(suffixes)
    for folder, inner, names in os.walk(root, followlinks=True):
        inner[:] = [name for name in inner if _is_worth_entering(folder, name)]
        found[folder] = sorted(name for name in names if name.lower().endswith(endings) and not name.startswith("."))
    return [path for folder in sorted(found) for path in map(Path(folder).joinpath, found[folder])]


def _is_worth_entering(parent: str, name: str) -> bool:
    target = os.path.realpath(os.path.join(parent, name)) + os.sep
    leads_in_circles = (os.path.realpath(parent) + os.sep).startswith(target)  # a link to a folder above
    return not name.startswith((".", "__MACOSX")) and not leads_in_circles


def split_named(*names: str) -> str | None:
    """The split that the last telling name stands for: "train", "trainval", "val" or "test"."""
    for name in reversed(names):
        spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name)  # camelCase
        words = re.findall("[a-z]+", spaced.lower().replace("train val", "trainval"))
        found = [_SPLITS[word] for word in words if word in _SPLITS]
        if found:
            return found[-1]
    return None


def split_of(path: Path, root: Path) -> str | None:
    """A folder that is called just `train` or `val2017` decides; else the file's name, else any word of a folder's."""
    *folders, name = path.relative_to(root).parts or (path.name,)
    plain = [folder for folder in folders if folder.lower().rstrip("0123456789_-") in _SPLITS]
    return split_named(*folders, name, *plain)


def by_split(
    named: Iterable[tuple[Path, str | None]], dropped: Counter[str], wanted: str = "val"
) -> tuple[list[Path], list[Path] | None]:
    """The files to train on and to evaluate, as `wanted`: "val" or "test". The second is None without such a split."""
    groups: dict[str | None, list[Path]] = {}
    for path, split in named:
        groups.setdefault(split, []).append(path)
    trains = ("train", "trainval", None) if "val" in groups else ("trainval", "train", None)
    first = next((split for split in (*trains, "val", "test") if split in groups), None)
    if wanted == "test":
        return groups.get(first, []), groups.get("test")
    train = groups.pop(first, [])
    has_own_val = "val" in groups and first != "trainval"  # trainval contains val
    val = groups.pop("val") if has_own_val else None
    unused = [path for split, paths in groups.items() if split != "test" for path in paths]  # that is for split=test
    if unused:
        dropped[f"files of neither split, such as {unused[0]}"] += len(unused)
    return train, val


def require_size(path: Path, size: int | None = None) -> None:
    """Refuse a file that is over the limit. `size` is its unpacked size, where that differs."""
    if size is None:
        size = path.stat().st_size
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{path} holds {size / 2**30:.1f} GiB, over the limit of {MAX_FILE_BYTES // 2**30} GiB a file."
        )
