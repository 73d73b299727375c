"""Tells a file or folder that has moved from another one, where a recipe's argument names it."""

import contextlib
import hashlib
import os
from pathlib import Path

MAX_ENTRIES = 16  # of a folder
STRETCHES, STRETCH = 16, 2**16  # that are read of each file, and their bytes

Contents = dict[str, str]  # a hash for each of a folder's first entries, or for a file under "."


def contents_of(name: str) -> Contents | None:
    """Describe what lies at a path, or give None for a text that is none."""
    path = os.path.expanduser(name)
    if not os.path.exists(path):
        return {} if os.path.isabs(path) else None
    entries = ["."]
    with contextlib.suppress(OSError):
        entries = sorted(entry for entry in os.listdir(path) if not entry.startswith("."))[:MAX_ENTRIES]
    return {entry: _hash(Path(path, entry)) for entry in entries}


def may_have_moved(before: Contents | None, name: str) -> bool:
    """Tell whether `name` can be the place that held `before`. A place that was or is empty is taken for an output."""
    if not before:
        return before is not None
    now = contents_of(name)
    if not now:
        return now is not None
    shared = before.keys() & now.keys()
    return bool(shared) and all(before[entry] == now[entry] for entry in shared)


def _hash(path: Path) -> str:
    with contextlib.suppress(OSError):
        if path.is_file():
            size, hashed = path.stat().st_size, hashlib.blake2b(digest_size=8)
            with path.open("rb") as file:
                for start in range(0, size, max(STRETCH, size // STRETCHES)):
                    file.seek(start)
                    hashed.update(file.read(STRETCH))
            return f"{size} {hashed.hexdigest()}"
    return ""
