"""Notices a collate that may have dropped or added rows, and keeps such a batch's samples for `train.verify`."""

import contextlib
import pickle
from typing import TYPE_CHECKING

import numpy as np
import torch

from trainkit import tree
from trainkit.tree import Tree

if TYPE_CHECKING:
    from trainkit.data.fetch import Microbatch

ODDITIES = ("None", "rows")


def oddity_of(batch: Tree, samples: list[Tree]) -> str:
    """Name a sign that the collate may have dropped or added rows, which is a reason to verify the loss."""
    if type(None) in map(type, samples):
        return "None"
    return "" if _rows_of(batch) in (None, len(samples)) else "rows"


def _rows_of(batch: Tree) -> int | None:
    """Give the length of the batch's first array, or else of its first list."""
    while fields := tree.fields(batch):
        batch = next(filter(_is_an_array, fields.values()), next(iter(fields.values())))
    return len(batch) if isinstance(batch, list) or _is_an_array(batch) else None


def _is_an_array(value: object) -> bool:
    return isinstance(value, (torch.Tensor, np.ndarray)) and value.ndim > 0 and not getattr(value, "is_nested", False)


def dropped_from(batch: Tree, samples: list[Tree]) -> int:
    """Count the samples that are None, if the batch has a row for each of the others."""
    nones = list(map(type, samples)).count(type(None))
    return nones if nones and _rows_of(batch) == len(samples) - nones else 0


def pickled(sample: Tree) -> bytes:
    """Give nothing for one that can't be pickled. A view is cloned, since pickle would take all of its base."""
    with contextlib.suppress(Exception):
        return pickle.dumps(tree.map_tensors(torch.clone, sample))
    return b""


class SampleKeeper:
    """Gives `train.verify` the samples of the first local batch that shows each oddity."""

    def __init__(self) -> None:
        self._seen = {""}

    def note(self, local: "Microbatch", samples: list[Tree]) -> "Microbatch":
        local.oddity = "" if local.is_filler else oddity_of(local.batch, samples)
        if local.oddity not in self._seen:
            self._seen.add(local.oddity)
            local.samples = list(filter(None, map(pickled, samples)))
        return local
