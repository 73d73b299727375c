"""Describes a data set in a few numbers, by which a resume knows it again wherever its files have moved.

A few samples show any change that touches most of them. One changed row shows only in the tables that the data set
keeps in memory, such as tensors and lists, which are quick to go through. A stream can't be read apart from its run.
"""

import contextlib
import copy
import functools
import itertools
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from trainkit import fingerprint, tree
from trainkit.data.batches import Batches
from trainkit.data.checks import REREADINGS, positions_to_compare, read_apart

MAX_VALUES = 2**25  # of a table
MAX_LEAVES = 50_000  # of a list
MAX_PARTS = 64  # of a tuple or dict of tables
BLOCK = 2**16  # floats that are summed together
ROUNDING = 1e-5  # by which floats may differ between machines
_FOLDER = re.compile(r"\A.*/(?=[^/\n]*\.\w{1,5}\Z)")  # before a file's name

Summary = dict[str, Any]  # a `hash` of what must be equal, and the `sums` and `norms` of the floats' blocks
Record = dict[str, Any]  # the `length`, the `tables` by name, and the fields of the `samples` by position


def describe(batches: Batches) -> Record:
    positions = list(dict.fromkeys(positions_to_compare(_at_the_start(batches))))
    tables = _tables(batches)
    samples = dict(zip(positions, _read(batches, positions)))
    # A table that changes as samples are read is a cache.
    return {"length": batches.sampler.n, "tables": _unchanged(tables, _tables(batches)), "samples": samples}


def without_changes(record: Record, batches: Batches) -> Record:
    """Leave out what the run itself has changed, as a curriculum does."""
    again = _read(batches, list(record["samples"]))
    samples = {position: _unchanged(old, new) for (position, old), new in zip(record["samples"].items(), again)}
    return record | {"tables": _unchanged(record["tables"], _tables(batches)), "samples": samples}


def difference(before: Record, now: Record, batches: Batches) -> str:
    """Say what has changed, if anything. What can't be read, or is drawn anew at each reading, doesn't count."""
    if before["length"] != now["length"]:
        return f"there were {before['length']} samples, and are now {now['length']}"
    odd = {position: _changed(old, now["samples"].get(position, {})) for position, old in before["samples"].items()}
    if any(odd.values()):
        positions = list(now["samples"]) * REREADINGS
        readings = zip(positions, _read(batches, positions))
        drawn = {name for position, again in readings for name in _changed(now["samples"][position], again)}
        for position, names in odd.items():
            for name in names:
                if name not in drawn:
                    return f"in sample {position}, {name} has changed"
    return next((f"{name} has changed" for name in _changed(before["tables"], now["tables"])), "")


def _at_the_start(batches: Batches) -> Batches:
    start = copy.copy(batches)
    start.epoch = start.step = 0
    return start


def _read(batches: Batches, positions: list[int]) -> list[dict[str, Summary]]:
    with contextlib.suppress(RuntimeError):  # a worker has died, which the step that needs the sample reports better
        return [fields or {} for fields in read_apart(_at_the_start(batches), positions, _fields)]
    return [{} for _ in positions]


def _fields(sample: object) -> dict[str, Summary]:
    fields = fingerprint.of(sample).items()
    return {name: _summary([each] if isinstance(each, str) else [*each.shape, each.values]) for name, each in fields}


# ---- Tables ----


def _tables(batches: Batches) -> dict[str, Summary]:
    """Summarise each table under its name and length. The costs count where they decide the batches."""
    found = {}
    with contextlib.suppress(Exception):  # a data set may hold anything, and what can't be gone through isn't compared
        costs = batches.sampler.cost if batches.sampler.max_cost else None
        tables = _tables_in(batches.dataset, "dataset", batches.sampler.n, 0)
        for name, table in itertools.chain(tables, [("Recipe.cost", costs)]):
            if table is not None:
                found[f"{name} ({len(table)} rows)"] = _summary(_leaves(table))
    return found


def _tables_in(node: Any, name: str, length: int, depth: int) -> Iterator[tuple[str, Any]]:
    """Find what has a row for each sample: the data set itself, its attributes, or those of data sets inside it."""
    parts: Mapping[Any, Any] = {}
    is_few = isinstance(node, (list, tuple, Mapping)) and len(node) <= MAX_PARTS
    if isinstance(node, torch.Tensor) or type(node) is np.ndarray:  # a file that is mapped may be slow to read
        if node.ndim and len(node) >= length and np.prod(node.shape) <= MAX_VALUES:
            yield name, node
    elif isinstance(node, (list, tuple)) and len(node) == length:
        yield name, node
    elif hasattr(type(node), "iloc"):  # pandas
        columns = node.items() if node.ndim == 2 else [(node.name, node)]
        parts = {f"[{key!r}]": column.to_numpy() for key, column in columns}
    elif is_few:
        parts = {f"[{key!r}]": part for key, part in (node.items() if isinstance(node, Mapping) else enumerate(node))}
    elif isinstance(node, Sized) and (isinstance(node, Dataset) or not depth):
        length, parts = len(node), {f".{key}": part for key, part in getattr(node, "__dict__", {}).items()}
    for key, part in parts.items() if depth < 6 else ():
        yield from _tables_in(part, name + key, length, depth + 1)


def _leaves(table: Any) -> Iterable[object]:
    if isinstance(table, torch.Tensor) or (isinstance(table, np.ndarray) and table.dtype.kind in "biuf"):
        return [table]
    if all(type(row) is int for row in table):
        return [np.array(table)]
    rows = (leaf for row in table for _, leaf in tree.leaves(row))
    return itertools.islice(rows, MAX_LEAVES)


# ---- Summaries ----


def _summary(leaves: Iterable[Any]) -> Summary:
    """Hash text and whole numbers. Floats get sums with random weights, which rounding moves only a little."""
    hashed, size = 0, 0
    floats = [np.empty(0, np.float32)]
    for leaf in leaves:
        if isinstance(leaf, (str, bytes, os.PathLike)):  # a file's folder is left out
            text = _FOLDER.sub("", leaf) if isinstance(leaf, str) else leaf
            hashed = zlib.crc32(ascii(fingerprint.of(text)).encode(), hashed)
            continue
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
            leaf = (leaf.float() if leaf.is_floating_point() else leaf).numpy(force=True)
        values = np.ravel(leaf if isinstance(leaf, (int, float, np.generic, np.ndarray)) else [])
        if values.dtype.kind in "biu":
            hashed = zlib.crc32(values.data, hashed)
        elif values.dtype.kind == "f":
            floats.append(values)
        size += values.size
        if size > MAX_VALUES:
            break
    joined = floats[-1] if len(floats) == 2 else np.concatenate(floats)
    sums, norms = [], []
    for start in range(0, len(joined), BLOCK):
        block = np.nan_to_num(joined[start : start + BLOCK].astype(np.float64), posinf=0, neginf=0).clip(-1e100, 1e100)
        sums.append(float((block * _weights()[: len(block)]).sum()))
        norms.append(float(np.square(block).sum() ** 0.5))
    return {"hash": hashed, "sums": sums, "norms": norms}


@functools.cache
def _weights() -> np.ndarray:
    """Give numbers of either sign, between 1 and 2 in size. NumPy never changes what `RandomState` draws."""
    drawn = np.random.RandomState(0).uniform(-1, 1, BLOCK)
    return drawn + np.sign(drawn)


def _changed(before: Mapping[str, Summary], now: Mapping[str, Summary]) -> list[str]:
    return [name for name, old in before.items() if name in now and not _is_alike(old, now[name])]


def _unchanged(before: Mapping[str, Summary], now: Mapping[str, Summary]) -> dict[str, Summary]:
    return {name: old for name, old in before.items() if name in now and _is_alike(old, now[name])}


def _is_alike(one: Summary, other: Summary) -> bool:
    if one["hash"] != other["hash"] or len(one["sums"]) != len(other["sums"]):
        return False
    return all(abs(a - b) <= ROUNDING * norm for a, b, norm in zip(one["sums"], other["sums"], one["norms"]))
