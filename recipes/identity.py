"""Gives each record a key of 64 bits, by which it is known again after its file has changed or moved."""

import hashlib
import json
import os
import time
import unicodedata
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from trainkit import InputError
from trainkit_recipes.records import Record

# Of these, the size and a piece from the middle tell two files apart. Other files may differ in a few bytes only.
_COMPRESSED = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif"}
_PIECE_BYTES = 2**15
_SLOW = 2e-4  # seconds for a file
_STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")  # an editor may curl these


def keys_of(records: Sequence[Record], split: str) -> list[int]:
    """Hash each record's identity. One that has none is known by its place, while its split stays as it is."""
    by_file = _keys_of_files(list({record.identity for record in records if isinstance(record.identity, Path)}))
    whole = split + outline(records) if any(record.identity is None for record in records) else ""

    def key(position: int, identity: Any) -> int:
        if isinstance(identity, Path):
            return by_file[identity]
        return key_of(f"{whole} {position}" if identity is None else identity)

    return [key(position, record.identity) for position, record in enumerate(records)]


def key_of(identity: Any) -> int:
    """Runs store these numbers, so the way to compute them must stay."""
    digest = hashlib.sha256()
    for part in identity if isinstance(identity, tuple) else (identity,):
        if isinstance(part, np.ndarray):
            digest.update(repr(part.shape).encode() + part.tobytes())
        elif isinstance(part, bytes):
            digest.update(part)
        elif isinstance(part, str):
            plain = unicodedata.normalize("NFKC", part).casefold()
            plain = plain if plain.isascii() else plain.translate(_STRAIGHT)
            digest.update(" ".join(plain.split()).encode(errors="replace"))
        else:
            digest.update(json.dumps(part, sort_keys=True).encode())
        digest.update(b"\0")
    return int.from_bytes(digest.digest()[:8], "little", signed=True)


def _keys_of_files(files: list[Path]) -> dict[Path, int]:
    """Read them on threads if they are slow to open, as over a network. Otherwise threads only hinder each other."""
    began = time.perf_counter()
    keys: dict[Path, int] = {}
    for file in files:
        if time.perf_counter() - began > 0.1 + _SLOW * len(keys):
            break
        keys[file] = _key_of_file(file)
    with ThreadPoolExecutor() as threads:
        return keys | dict(zip(files[len(keys) :], threads.map(_key_of_file, files[len(keys) :])))


def _key_of_file(path: Path) -> int:
    try:
        if path.suffix.lower() not in _COMPRESSED:
            content = path.read_bytes()
            return key_of((len(content), content))
        file = os.open(path, os.O_RDONLY)  # a file object would take as long as the reading
        try:
            size = os.lseek(file, 0, os.SEEK_END)
            return key_of((b"%d" % size, os.pread(file, _PIECE_BYTES, max(0, (size - _PIECE_BYTES) // 2))))
        finally:
            os.close(file)
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}.") from None


def outline(records: Sequence[Record]) -> str:
    """Hash the records' names, costs and classes, in their order."""
    described = repr([(record.name, record.cost, record.classes) for record in records])
    return hashlib.sha256(described.encode()).hexdigest()[:16]
