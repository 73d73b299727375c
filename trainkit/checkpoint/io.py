"""Writes and reads files of tensors and plain data, safely.

A file is written under another name and then renamed, so it is either whole or absent. It is read with
`weights_only=True`, so no code from it runs, and what is loaded must fit its checksums.
"""

import contextlib
import io
import os
import pickle
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from trainkit import tree
from trainkit.checkpoint import checksums, numpy_pickles
from trainkit.errors import InputError, abbreviate, missing_path
from trainkit.tree import Tree


def save(value: object, path: Path, with_checksums: bool = False) -> None:
    partial = path.with_name(path.name + ".partial")
    try:
        with open(partial, "w+b") as file, checksums.computed():
            torch.save(_without_numpy_numbers(value), file)
            if with_checksums:
                checksums.append_copy(file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
        sync(path.parent)  # the new name must be on disk before an older checkpoint goes
    except (OSError, RuntimeError) as error:  # torch wraps a failed write in a RuntimeError
        partial.unlink(missing_ok=True)
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise cannot_write(path, cause) from error


def cannot_write(path: Path, cause: BaseException) -> InputError:
    return InputError(f"can't write {path}: {cause}. Earlier checkpoints are whole; make room and run again.")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise cannot_write(path, error) from error


def remove(path: Path) -> None:
    """A folder is renamed first, so that none is left half empty under its own name."""
    if not path.is_dir():
        path.unlink(missing_ok=True)
        return
    partial = path.with_suffix(".partial")
    if path != partial:
        remove(partial)
        path.replace(partial)
    shutil.rmtree(partial, ignore_errors=True)  # NFS keeps a file that a reader has open, until the next try


def _without_numpy_numbers(value: Tree) -> Tree:
    """So that a plain torch.load(weights_only=True) reads the file too."""
    if not any(isinstance(leaf, np.generic) for _, leaf in tree.leaves(value)):
        return value
    return tree.map_leaves(lambda leaf: leaf.item() if isinstance(leaf, np.generic) else leaf, value)


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, are on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def load(path: Path) -> Any:
    if not path.is_file():
        raise missing_path("weights", path)
    try:
        return _load_plain(path, checksums.Checksums(path).check)
    except (PermissionError, MemoryError):
        raise
    except (pickle.UnpicklingError, numpy_pickles.NotPlain) as error:
        raise InputError(f"can't read {path}: it holds more than tensors and plain data.") from error
    except Exception as error:
        reason = "it is damaged, cut short, or no file of torch.save" if path.stat().st_size else "it is empty"
        raise InputError(f"can't read {path}: {reason}.") from error


def _load_plain(source: Path | BinaryIO, map_location: Any = "cpu") -> Any:
    with numpy_pickles.allowed():
        return numpy_pickles.with_arrays(torch.load(source, map_location, weights_only=True))


def is_storable(value: object) -> bool:
    """Whether `load` could read it back."""
    return type(value) in tree.SCALARS or not _unreadable(value)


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
    except (pickle.UnpicklingError, numpy_pickles.NotPlain):
        return foreign_classes(io.BytesIO(file.getvalue())) or "other objects"
    return ""


def foreign_classes(source: Path | BinaryIO) -> str:
    """The classes in a file that `load` refuses, if any. It doesn't read the tensors."""
    with numpy_pickles.allowed():
        return abbreviate(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(source)), limit=3)
