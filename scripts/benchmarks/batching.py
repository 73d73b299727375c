"""Collating and loading, beside what a user would call or write instead: small, usual, and ten times that."""

import collections
import pickle
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, IterableDataset, default_collate

import trainkit

from .measure import Row, on_rank_0, versus


def _padded(samples: list[Any]) -> Any:
    tokens = pad_sequence([sample["tokens"] for sample in samples], batch_first=True)
    return {"tokens": tokens, "label": torch.tensor([sample["label"] for sample in samples])}


@on_rank_0
def collates() -> Iterator[Row]:
    for count in (8, 64, 640):
        nested = [{"x": torch.rand(32), "meta": {"id": k, "weight": 0.5, "sizes": {"h": 3}}} for k in range(count)]
        kinds = {
            "nested dicts with numbers": (nested, 1.2),
            "tuples": ([(torch.rand(32), torch.rand(1)) for _ in range(count)], 1.0),
            "images with labels": ([(torch.rand(3, 64, 64), k) for k in range(count)], 1.0),
            "arrays with names": ([(np.ones((3, 32, 32), np.float32), f"{k}.jpg") for k in range(count)], 1.0),
        }
        for name, (samples, target) in kinds.items():
            theirs, ours = partial(default_collate, samples), partial(trainkit.collate, samples)
            yield versus(f"collate of {count} {name}", "default_collate", theirs, ours, target, seconds=0.3)
        texts = [{"tokens": torch.ones(20 + k * 37 % 100, dtype=torch.int64), "label": k} for k in range(count)]
        ours = partial(trainkit.collate, texts, {"tokens": "pad"})
        yield versus(f'collate of {count} texts with "pad"', "pad_sequence", partial(_padded, texts), ours, 0.9)


def _filled(clouds: list[Any]) -> Any:
    """The loop of MinkowskiEngine's own collate."""
    coords, start = torch.empty(sum(len(cloud[0]) for cloud in clouds), 4, dtype=torch.int32), 0
    for number, (points, _, _) in enumerate(clouds):
        coords[start : start + len(points), 0] = number
        coords[start : start + len(points), 1:] = points.floor()
        start += len(points)
    return coords, torch.cat([cloud[1] for cloud in clouds]), torch.cat([cloud[2] for cloud in clouds])


def _in_halves(clouds: list[Any]) -> Any:
    return [_filled(clouds[: len(clouds) // 2]), _filled(clouds[len(clouds) // 2 :])]


@on_rank_0
def sparse() -> Iterator[Row]:
    for count, points in ((64, 500), (8, 100_000), (8, 1_000_000)):
        clouds = [
            (100 * torch.randn(points, 3), torch.rand(points, 4), torch.randint(9, (points,))) for _ in range(count)
        ]
        of, peer = f"of {count} clouds of {points:,} points", "a loop that fills one tensor"
        ours = partial(trainkit.sparse_collate, clouds)
        yield versus(f"sparse_collate {of}", peer, partial(_filled, clouds), ours, 1.2)
        yield versus(
            f"minibatch_collate {of}", peer, partial(_in_halves, clouds), partial(trainkit.minibatch_collate, clouds, 2)
        )


@on_rank_0
def graphs() -> Iterator[Row]:
    from torch_geometric.data import Batch, Data

    for count in (8, 64, 640):
        sizes = (np.random.RandomState(0).lognormal(3.3, 0.8, count).astype(int) + 2).tolist()  # as in PROTEINS
        samples = [
            {"x": torch.rand(n, 3), "edge_index": torch.randint(n, (2, 4 * n)), "y": torch.ones(1)} for n in sizes
        ]
        theirs = partial(Batch.from_data_list, [Data(**sample) for sample in samples])
        ours = partial(trainkit.graph_collate, samples)
        yield versus(f"graph_collate of {count} graphs", "PyTorch Geometric", theirs, ours, 2)


class Noisy(Dataset):
    def __init__(self, samples: list[Any]) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, position: int) -> Any:
        sample = self.samples[position]
        return sample + torch.randn(sample.shape)


class Stream(IterableDataset):
    def __init__(self, samples: list[Any]) -> None:
        self.rows = torch.stack(samples)

    def __iter__(self) -> Iterator[Any]:
        for position in range(len(self.rows)):
            yield self.rows[position]


def _go_through(batches: Any) -> None:
    collections.deque(batches, 0)


@on_rank_0
def loader() -> Iterator[Row]:
    """A pass of 100 batches of small samples, or of 10 batches of images."""
    small = [torch.rand(32) for _ in range(64_000)]
    sizes = [("64 samples of 32 floats", small[:6400], 64), ("640 such samples", small, 640)]
    sizes += [("32 images of 128 x 128", [torch.rand(3, 128, 128) for _ in range(320)], 32)]
    for size, samples, batch_size in sizes:
        kinds = [
            ("a list", samples, 0, 0.6),
            ("with draws", Noisy(samples), 0, 0.6),
            ("a stream", Stream(samples), 0, 0.4),
        ]
        for kind, dataset, workers, target in [*kinds, ("one worker", Noisy(samples), 1, 0.9)]:
            theirs = DataLoader(dataset, batch_size, shuffle=kind != "a stream", num_workers=workers)
            ours = trainkit.Loader(dataset, batch_size, workers=workers)
            passes = partial(_go_through, theirs), partial(_go_through, ours)
            yield versus(f"Loader, batches of {size}, {kind}", "DataLoader", *passes, target)


@on_rank_0
def samplers() -> Iterator[Row]:
    for count in (1000, 100_000, 1_000_000):
        theirs = BatchSampler(DistributedSampler(range(count), 2, 0), 32, False)  # type: ignore[arg-type]
        ours = trainkit.RankSampler(count, 64, rank=0, world_size=2)
        passes = partial(_go_through, theirs), partial(_go_through, ours)
        yield versus(f"RankSampler, a pass over {count:,}", "DistributedSampler", *passes)


@on_rank_0
def shared_reads() -> Iterator[Row]:
    """The peer keeps each sample's pickle, as detectron2 does."""
    for floats in (32, 32_000, 320_000):
        samples = [{"x": torch.rand(floats), "name": f"sample {k}"} for k in range(50)]
        pickles, shared = list(map(pickle.dumps, samples)), trainkit.SharedDataset(samples.copy)
        theirs, ours = partial(_read_all, pickles, pickle.loads), partial(_read_all, range(50), shared.__getitem__)
        yield versus(f"SharedDataset, 50 reads of {floats:,} floats", "a list of pickles", theirs, ours)


def _read_all(keys: Any, read: Any) -> None:
    _go_through(map(read, keys))
