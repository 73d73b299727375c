"""`Pass`: one iteration over a DataLoader, as far as the checks need to know it."""

import itertools
import mmap
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from trainkit import tree
from trainkit.comm.callsite import script_line
from trainkit.comm.transport import as_bytes, is_plain

FIRST_BATCHES, FIRST_SAMPLES = 256, 2048  # that are remembered of a pass
VALUES = 1024  # of a sample's field that are hashed


class Pass:
    def __init__(self, loader: DataLoader) -> None:
        self.loader = loader
        self.data = id(loader.dataset)
        self.site = script_line()
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self.samplers = list(_samplers(loader.sampler if loader.batch_sampler is None else loader.batch_sampler))
        self.splitter = next((each for each in self.samplers if _splits(each)), None)
        # Accelerate wraps the sampler in one that deals out its batches.
        self.dealer = next((each for each in self.samplers if getattr(each, "num_processes", 1) > 1), None)
        self.is_split = self.splitter is not None or self.dealer is not None
        self.seed = 0 if self.splitter is None else self.splitter.seed + self.splitter.epoch
        self.batches = 0
        self.indices: list[int] = []
        self.hashes: list[list[int]] = []  # of each batch's samples
        self.trained = self.evaluated = 0  # calls of the model on its batches
        self.model: object = None  # a weak reference to the one that its first batch has trained
        self.number = 0  # among those that were trained on at its line, from 1
        self.table: dict[str, Any] | None = None  # its data set's, once `table_of` has found one
        self.is_whole = False  # it has come to its end
        # For each worker, a hash of the generators that its first batch drew from, or 0. Forked workers write here.
        self.draws = np.frombuffer(mmap.mmap(-1, 4 * max(1, loader.num_workers)), np.uint32)

    @property
    def is_training(self) -> bool:
        return self.trained > self.evaluated

    @property
    def samples(self) -> list[int]:
        return list(itertools.chain(*self.hashes))

    @property
    def is_full(self) -> bool:
        return len(self.hashes) >= FIRST_BATCHES or sum(map(len, self.hashes)) >= FIRST_SAMPLES

    def release(self) -> None:
        """Let go of the script's objects, which may hold much memory, or workers."""
        del self.loader, self.samplers, self.splitter, self.dealer

    def note_indices(self, indices: Any) -> None:
        """Note what the sampler has asked for. With workers, that is a few batches ahead."""
        if not self.is_stream and len(self.indices) < FIRST_SAMPLES:
            indices = indices.tolist() if isinstance(indices, (Tensor, np.ndarray)) else indices
            self.indices += [int(k) for k in (indices if isinstance(indices, list) else [indices]) if _is_index(k)]

    def note_batch(self, batch: Any) -> None:
        self.batches += 1
        if self.number <= 1 and not self.evaluated > self.trained and not self.is_full:
            self.hashes.append(hashes_of(batch, self.loader.batch_sampler is not None or self.is_stream))


def _is_index(value: object) -> bool:
    return isinstance(value, (int, np.integer)) or (isinstance(value, Tensor) and value.dim() == 0)


def _samplers(sampler: object) -> Iterator[Any]:
    """Give a sampler and those that it wraps, from the outside in."""
    for _ in range(5):
        if sampler is not None:
            yield sampler
        inside = getattr(sampler, "__dict__", {})
        sampler = inside.get("batch_sampler", inside.get("sampler"))


def _splits(sampler: Any) -> bool:
    """Tell whether it is torch's own way to deal out a data set, and no variant with its own rules."""
    return getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__ and sampler.num_replicas > 1


def hashes_of(batch: Any, has_rows: bool = True) -> list[int]:
    """Hash each sample of a batch by its rows in the tensors. A batch without such rows counts as one sample."""
    batch = batch.to_dict() if callable(getattr(type(batch), "to_dict", None)) else batch  # PyTorch Geometric's
    leaves = [leaf for _, leaf in tree.leaves(batch)]
    tensors = [
        torch.from_numpy(x.copy()) if isinstance(x, np.ndarray) and x.dtype.kind in "biuf" else x for x in leaves
    ]
    tensors = [x.detach() for x in tensors if isinstance(x, Tensor) and is_plain(x) and x.numel()][:32]
    texts = [leaf for leaf in leaves if isinstance(leaf, (str, int, float))]
    sizes = {len(each) if each.dim() else 0 for each in tensors}
    count = sizes.pop() or 1 if has_rows and len(sizes) == 1 else 1
    if count == 1 or not tensors:
        hashes = [zlib.crc32(ascii(texts).encode())] * bool(tensors or texts)
    else:
        hashes = [zlib.crc32(ascii(texts[k::count]).encode()) if len(texts) % count == 0 else 0 for k in range(count)]
    for tensor in tensors:
        rows = tensor.reshape(count, -1)
        values = as_bytes(rows[:, :: rows.shape[1] // VALUES | 1].cpu().contiguous()).numpy().reshape(count, -1)
        hashes = [zlib.crc32(row.tobytes(), before) for row, before in zip(values, hashes)]
    return hashes


def attributes(holder: object, depth: int = 3) -> Iterator[Any]:
    """Give an object and what its attributes hold, a few levels down."""
    yield holder
    if depth and not isinstance(holder, (type, Tensor, torch.nn.Module, type(torch))):
        few = holder if isinstance(holder, (list, tuple)) and len(holder) <= 16 else ()
        for each in (*few, *list(getattr(holder, "__dict__", {}).values())[:64]):
            yield from attributes(each, depth - 1)
