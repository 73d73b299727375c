"""`RowFiles`: files that grow by a batch of rows at a time, and get their names only when all are whole."""

import contextlib
import json
import logging
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
from npy_append_array import NpyAppendArray

from trainkit import tree
from trainkit.errors import InputError
from trainkit.tree import Tree

log = logging.getLogger("trainkit")


class RowFiles(contextlib.AbstractContextManager):
    """Writes numbers to NAME.npy, and anything else to NAME.jsonl. An exception in its block discards them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, Any] = {}

    def __exit__(self, kind: object, *_error: object) -> None:
        for name, file in self._files.items() if kind is None else ():
            file.close()
            is_array = isinstance(file, NpyAppendArray)
            path = self._partial(name).replace(self._partial(name).with_suffix(".npy" if is_array else ".jsonl"))
            log.info(f"Wrote {path}: {file.shape}" if is_array else f"Wrote {path}")
        self.discard()

    def discard(self) -> None:
        while self._files:
            name, file = self._files.popitem()
            file.close()
            self._partial(name).unlink(missing_ok=True)

    def has_finished(self, stem: str) -> bool:
        """Tell whether the folder holds a whole file of that name, or of one of its fields."""
        return any(path.suffix != ".partial" for path in self.folder.glob(f"{stem}.*"))

    def append(self, columns: dict[str, Tree]) -> None:
        columns = {name: _as_array(rows) if isinstance(rows, torch.Tensor) else rows for name, rows in columns.items()}
        if not self._files:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._files = {name: self._open(name, rows) for name, rows in columns.items()}
        if odd := self._files.keys() ^ columns.keys():
            raise InputError(f"{min(odd)!r} comes in some batches only, so it has no row for every sample.")
        for name, rows in columns.items():
            file = self._files[name]
            if not isinstance(file, NpyAppendArray):
                file.writelines(_JSON.encode(row) + "\n" for row in rows)
            elif file.fp and (np.shape(rows)[1:], getattr(rows, "dtype", None)) != (file.shape[1:], file.dtype):
                raise InputError(
                    f"{name!r} gave rows of shape {file.shape[1:]}, then {np.shape(rows)[1:]}, or changed its dtype. "
                    "For a layer, set features.pool=mean, with features.channel_dim=-1 where the channels come last."
                )
            else:
                file.append(np.ascontiguousarray(rows))

    def _open(self, name: str, rows: Tree) -> Any:
        if isinstance(rows, np.ndarray) and rows.dtype.kind in "biufc":
            return NpyAppendArray(self._partial(name), delete_if_exists=True)
        return open(self._partial(name), "w", encoding="utf-8", errors="backslashreplace")

    def _partial(self, name: str) -> Path:
        return self.folder / f"{safe_name(name)}.partial"


def _as_array(rows: torch.Tensor) -> np.ndarray:
    return (rows.float() if rows.dtype == torch.bfloat16 else rows).to_dense().numpy(force=True)


def _plain(value: Any) -> Tree:
    """Give what JSON can hold of an array, a structure or any other object."""
    return value.tolist() if hasattr(value, "tolist") else tree.fields(value) or str(value)


_JSON = json.JSONEncoder(ensure_ascii=False, default=_plain)


def safe_name(name: str) -> str:
    return "".join(letter if letter.isalnum() or letter in "#._- " else quote(letter, safe="") for letter in name)
