"""Files of tensors and plain data: written whole or not at all, and read without running code from them."""

import io
import os
import pickle
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from trainkit import tree
from trainkit.errors import InputError, abbreviate, missing_path
from trainkit.train import stored_numpy
from trainkit.tree import Tree


def save(value: object, path: Path) -> None:
    partial = path.with_name(path.name + ".partial")
    try:
        with open(partial, "wb") as file:
            torch.save(_without_numpy_numbers(value), file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
        _sync_folder(path.parent)  # the new name must be on disk before an older checkpoint goes
    except (OSError, RuntimeError) as error:  # torch wraps a failed write in a RuntimeError
        partial.unlink(missing_ok=True)
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        remedy = "Earlier checkpoints are whole; make room and run again."
        raise InputError(f"can't write {path}: {cause}. {remedy}") from error


def _without_numpy_numbers(value: Tree) -> Tree:
    """So that a plain torch.load(weights_only=True) reads the file too."""
    if not any(isinstance(leaf, np.generic) for _, leaf in tree.leaves(value)):
        return value
    return tree.map_leaves(lambda leaf: leaf.item() if isinstance(leaf, np.generic) else leaf, value)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def load(path: Path) -> Any:
    if not path.is_file():
        raise missing_path("weights", path)
    try:
        _verify_checksums(path)
        return _load_plain(path)
    except (PermissionError, MemoryError):
        raise
    except (pickle.UnpicklingError, stored_numpy.NotPlain) as error:
        raise InputError(f"can't read {path}: it holds more than tensors and plain data.") from error
    except Exception as error:
        reason = "it is damaged, cut short, or no file of torch.save" if path.stat().st_size else "it is empty"
        raise InputError(f"can't read {path}: {reason}.") from error


def _load_plain(source: Path | BinaryIO) -> Any:
    with stored_numpy.allowed():
        return stored_numpy.with_arrays(torch.load(source, map_location="cpu", weights_only=True))


def _verify_checksums(path: Path) -> None:
    """torch.load doesn't look at them. They are 0 where a user has turned them off."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
            raise zipfile.BadZipFile("an entry has a wrong checksum")


def is_plain(value: object) -> bool:
    """Whether `load` could read it back."""
    return value is None or type(value) in (bool, int, float, str) or not _unreadable(value)


def require_storable(value: object, name: str) -> None:
    unreadable = _unreadable(value)
    if unreadable:
        raise InputError(f"{name} may hold only tensors, numbers, text, lists and dicts, not {unreadable}.")


def _unreadable(value: object) -> str:
    """In words, what is in the way."""
    file = io.BytesIO()
    try:
        torch.save(value, file)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        return f"what can't be pickled ({error})"
    try:
        _load_plain(io.BytesIO(file.getvalue()))
    except (pickle.UnpicklingError, stored_numpy.NotPlain):
        return foreign_classes(io.BytesIO(file.getvalue())) or "other objects"
    return ""


def foreign_classes(source: Path | BinaryIO) -> str:
    """The classes in a file that `load` refuses, if any. It doesn't read the tensors."""
    with stored_numpy.allowed():
        return abbreviate(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(source)), limit=3)
