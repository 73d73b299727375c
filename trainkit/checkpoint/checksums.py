"""Tells whether a file of `torch.save` has loaded with the very bytes that were saved.

Such a file is a zip archive, whose directory has a checksum for each entry. torch.load doesn't look at them, and its
zip reader isn't Python's: after damage to the directory it can return other bytes than those that Python would test. So
the tensors are checked as they were loaded. A checkpoint also has a copy of the checksums in an entry of its own, since
a tool that repacks the archive would give damaged bytes a fitting one.
"""

import json
import zipfile
import zlib
from collections import Counter
from typing import BinaryIO

import torch

_ENTRY = "trainkit_checksums.json"


def append_copy(file: BinaryIO) -> None:
    with zipfile.ZipFile(file, "a") as archive:
        folder = archive.namelist()[0].partition("/")[0]  # torch wants all entries in one
        archive.writestr(zipfile.ZipInfo(f"{folder}/{_ENTRY}"), json.dumps(_in_directory(archive)))


def _in_directory(archive: zipfile.ZipFile) -> dict[str, int]:
    return {entry.filename.partition("/")[2]: entry.CRC for entry in archive.infolist() if not entry.is_dir()}


def check_entries(file: BinaryIO) -> Counter[int] | None:
    """Test all entries but the tensors, and give the tensors' checksums, or None if the file has none."""
    if not zipfile.is_zipfile(file):
        return None
    with zipfile.ZipFile(file) as archive:
        listed = _in_directory(archive)
        if not any(listed.values()):
            return None
        for entry in archive.infolist():
            name = entry.filename.partition("/")[2]
            if name.startswith("data/"):
                continue
            content = archive.read(entry)  # which tests its checksum
            if name == _ENTRY and json.loads(content) | {_ENTRY: entry.CRC} != listed:
                raise zipfile.BadZipFile("the entries aren't those that were saved")
    return Counter(checksum for name, checksum in listed.items() if name.startswith("data/"))


def check_storage(expected: Counter[int] | None, storage: torch.UntypedStorage, _location: str) -> torch.UntypedStorage:
    """Test a storage, as torch.load's `map_location`. That gets each once, on the CPU, but not its entry's name."""
    if expected is not None and storage.nbytes():
        checksum = zlib.crc32(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy().data)
        if not expected[checksum]:
            raise zipfile.BadZipFile("a tensor has a wrong checksum")
        expected[checksum] -= 1
    return storage
