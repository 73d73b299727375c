"""Writes and reads files of tensors and plain data, safely.

A file is written under another name and then renamed, so it is either whole or absent. It is read with
`weights_only=True`, so no code from it runs, and what is loaded must fit its checksums.
"""

import errno
import functools
import io
import os
import pickle
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch.utils.serialization import config

from trainkit import device as devices
from trainkit import tree
from trainkit.checkpoint import checksums, disk, numpy_pickles
from trainkit.errors import Damaged, InputError, abbreviate
from trainkit.tree import Tree

PLAIN_STATES = "Have state_dict give only tensors, numbers, text, lists and dicts."
_OLD_FORMAT = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)  # how a file from before torch 1.6 begins


def save(value: object, path: Path, with_checksums: bool = False) -> None:
    partial = path.with_name(path.name + ".partial")
    try:
        # The program may have turned the checksums off.
        with open(partial, "w+b") as file, config.patch("save.compute_crc32", True):  # type: ignore[attr-defined]
            torch.save(_without_numpy_numbers(value), file)
            if with_checksums:
                checksums.append_copy(file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
        disk.sync(path.parent)  # the new name must be on disk before an older checkpoint goes
    except (OSError, RuntimeError) as error:  # torch wraps a failed write in a RuntimeError
        partial.unlink(missing_ok=True)
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise disk.cannot_write(path, cause) from error


def _without_numpy_numbers(value: Tree) -> Tree:
    """Turn NumPy's numbers into Python's, so that a plain torch.load(weights_only=True) reads the file too."""
    if not any(isinstance(leaf, np.generic) for _, leaf in tree.leaves(value)):
        return value
    return tree.map_leaves(lambda leaf: leaf.item() if isinstance(leaf, np.generic) else leaf, value)


def load(path: Path) -> Any:
    return disk.read(path, lambda file: _load_checked(path, file))


def _load_checked(path: Path, file: BinaryIO) -> Any:
    start = file.read(len(_OLD_FORMAT))
    try:
        check = functools.partial(checksums.check_storage, checksums.check_entries(file))
        file.seek(0)
        return _load_plain(file, check)
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # that is a wrong offset's
            raise
        if devices.is_out_of_memory(error):
            raise InputError(f"can't read {path}: the machine's memory is too small for it.") from error
        is_refused = isinstance(error, (pickle.UnpicklingError, numpy_pickles.NotPlain))
        if is_refused and start == _OLD_FORMAT:
            raise InputError(
                f"can't read {path}: it has the format from before PyTorch 1.6, which torch {torch.__version__} can't "
                "load without running the file's code. If you trust the file, convert it in Python:\n"
                f"  torch.save(torch.load({str(path)!r}, map_location='cpu', weights_only=False), 'converted.pt')"
            ) from error
        if is_refused and zipfile.is_zipfile(file):
            raise InputError(f"can't read {path}: it holds more than tensors and plain data.") from error
        reason = "it is damaged, cut short, or no file of torch.save" if start else "it is empty"
        raise Damaged(f"can't read {path}: {reason}.") from error


def _load_plain(source: BinaryIO, map_location: Any = "cpu") -> Any:
    with numpy_pickles.allowed():
        return numpy_pickles.with_arrays(torch.load(source, map_location, weights_only=True))


def require_known_format(path: Path, found: int, known: int) -> None:
    if found > known:
        raise InputError(f"{path} has format {found}, and this trainkit reads up to {known}. Upgrade it.")


def is_storable(value: object) -> bool:
    """Tell whether `load` could read the value back."""
    return type(value) in tree.SCALARS or not _unreadable(value)


def require_storable(value: object, name: str) -> None:
    unreadable = _unreadable(value)
    if unreadable:
        raise InputError(f"{name} may hold only tensors, numbers, text, lists and dicts, not {unreadable}.")


def _unreadable(value: object) -> str:
    """Say in words what keeps `load` from reading the value back, if anything."""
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
    """Name the classes in a file that `load` refuses, if any, without reading the tensors."""
    with numpy_pickles.allowed():
        return abbreviate(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(source)), limit=3)
