"""Tells whether a file of `torch.save` has loaded with the very bytes that were saved.

Such a file is a zip archive, whose directory has a checksum for each entry. torch.load doesn't look at them, and its
zip reader isn't Python's: after damage to the directory it can return other bytes than those that Python would test. So
the tensors are checked as they were loaded. A checkpoint also has a copy of the checksums in an entry of its own, since
a tool that repacks the archive would give damaged bytes a fitting one.
"""

import contextlib
import json
import zipfile
import zlib
from collections import Counter
from typing import BinaryIO

import torch
from torch.utils.serialization import config

_ENTRY = "trainkit_checksums.json"


def computed() -> contextlib.AbstractContextManager[object]:
    """In here, torch.save computes them even if the program has turned that off."""
    return config.patch("save.compute_crc32", True)  # type: ignore[attr-defined]


def append_copy(file: BinaryIO) -> None:
    with zipfile.ZipFile(file, "a") as archive:
        folder = archive.namelist()[0].partition("/")[0]  # torch wants all entries in one
        archive.writestr(zipfile.ZipInfo(f"{folder}/{_ENTRY}"), json.dumps(_in_directory(archive)))


def _in_directory(archive: zipfile.ZipFile) -> dict[str, int]:
    return {entry.filename.partition("/")[2]: entry.CRC for entry in archive.infolist() if not entry.is_dir()}


class Checksums:
    """Making it tests all entries but the tensors. Give `check` to torch.load as its `map_location`."""

    def __init__(self, file: BinaryIO) -> None:
        self._of_storages: Counter[int] | None = None  # None: the file has no checksums
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                self._read(archive)

    def _read(self, archive: zipfile.ZipFile) -> None:
        listed = _in_directory(archive)
        if not any(listed.values()):
            return
        for entry in archive.infolist():
            name = entry.filename.partition("/")[2]
            if name.startswith("data/"):
                continue
            content = archive.read(entry)  # which tests its checksum
            if name == _ENTRY and json.loads(content) | {_ENTRY: entry.CRC} != listed:
                raise zipfile.BadZipFile("the entries aren't those that were saved")
        self._of_storages = Counter(checksum for name, checksum in listed.items() if name.startswith("data/"))

    def check(self, storage: torch.UntypedStorage, _location: str) -> torch.UntypedStorage:
        """torch.load calls it once for each storage, on the CPU, and doesn't say which entry that is."""
        if self._of_storages is not None and storage.nbytes():
            checksum = zlib.crc32(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy().data)
            if not self._of_storages[checksum]:
                raise zipfile.BadZipFile("a tensor has a wrong checksum")
            self._of_storages[checksum] -= 1
        return storage
