"""What runs in a loader worker, or in the rank itself where there are none: reading samples and collating them."""

import contextlib
import itertools
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from trainkit import tree
from trainkit.comm import compat
from trainkit.data import seeds
from trainkit.data.sampler import RankSampler, cut, share_of
from trainkit.data.shared import SharedDataset
from trainkit.errors import InputError

Collate = Callable[[list[Any]], Any]
# Seeding would take longer than reading a sample from these.
_DRAW_NOTHING = (list, tuple, range, torch.Tensor, np.ndarray, TensorDataset, SharedDataset)


@dataclass
class Part:
    """This rank's share of one minibatch."""

    batch: Any
    index: list[int]  # empty for a filler
    probe: Any = None  # of a stream: what the ranks compare, or a sample to lend to a rank that has run out

    def pin_memory(self) -> "Part":
        """DataLoader calls this, and wouldn't look inside by itself."""
        return Part(compat.pinned(self.batch), self.index, self.probe)


class MapFetcher(Dataset):
    """Answers a request (epoch, [(indices, is filler), ...]) with the step's parts."""

    def __init__(self, dataset: Any, collate: Collate, seed: int, keep_draws: bool = True) -> None:
        self.dataset, self.collate, self.seed, self.keep_draws = dataset, collate, seed, keep_draws

    def __getitem__(self, request: tuple[int, list[tuple[list[int], bool]]]) -> list[Part] | InputError:
        epoch, shares = request
        try:
            with seeds.borrowed() if self.keep_draws else contextlib.nullcontext():
                return [Part(self._batch(epoch, share), [] if filler else share) for share, filler in shares]
        except InputError as error:  # returned, since DataLoader would put a traceback into its message
            return error

    def _batch(self, epoch: int, share: list[int]) -> Any:
        samples = self._read(epoch, share)
        try:
            return self.collate(samples)
        except InputError as error:  # a collate knows only the places in its batch
            places = {int(place) for place in re.findall(r"sample (\d+)", str(error))} & set(range(len(share)))
            raise InputError(
                f"{error}" + "".join(f"\nSample {k} of this batch is dataset[{share[k]}]." for k in sorted(places))
            ) from None

    def _read(self, epoch: int, share: list[int]) -> list[Any]:
        if type(self.dataset) in _DRAW_NOTHING:
            seeds.seed_cpu(seeds.derive(self.seed, epoch, share[-1]))  # for the collate
            return [self.dataset[position] for position in share]
        samples = []
        for position in share:
            seeds.seed_cpu(seeds.derive(self.seed, epoch, position))
            samples.append(self.dataset[position])
        return samples


class StreamFetcher(IterableDataset):
    """Reads a stream whole and keeps this rank's share. Workers take turns at the steps, which keeps their order."""

    def __init__(
        self, stream: Any, collate: Collate, sampler: RankSampler, parts: int, sharded: bool, at: tuple[int, int]
    ) -> None:
        self.stream, self.collate, self.sampler, self.parts, self.sharded = stream, collate, sampler, parts, sharded
        self.epoch, self.start = at

    def __iter__(self) -> Iterator[list[Part] | InputError]:
        worker = torch.utils.data.get_worker_info()
        turn, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        compat.hide_worker_info()
        sampler, items = self.sampler, self._items()
        own = share_of(sampler.batch_size, sampler.rank, sampler.world_size)
        wanted = own.stop - own.start if self.sharded else sampler.batch_size
        try:
            for step in itertools.count():
                with seeds.borrowed():
                    batch = list(itertools.islice(items, wanted))
                    if not batch or (sampler.drop_last and len(batch) < wanted):
                        return
                    if step < self.start or (step - self.start) % workers != turn:
                        continue
                    parts = [self._part(part, step == self.start) for part in cut(batch, self.parts)]
                yield parts
        except InputError as error:
            yield error

    def _items(self) -> Iterator[tuple[int, Any]]:
        sampler = self.sampler
        first, stride = (sampler.rank, sampler.world_size) if self.sharded else (0, 1)
        seeds.seed_cpu(seeds.derive(sampler.seed, self.epoch, first))
        for position, item in zip(itertools.count(first, stride), self.stream):
            yield position, item
            seeds.seed_cpu(seeds.derive(sampler.seed, self.epoch, position + stride))

    def _part(self, items: list[tuple[int, Any]], first: bool) -> Part:
        share = items if self.sharded else items[share_of(len(items), self.sampler.rank, self.sampler.world_size)]
        probe = items[0][1] if self.sharded else tree.digest([item for _, item in items]) if first else None
        return Part(self.collate([item for _, item in share or items[:1]]), [position for position, _ in share], probe)


def raise_returned(parts: list[Part] | InputError) -> list[Part]:
    if isinstance(parts, InputError):
        raise parts
    return parts


def unchanged(value: Any) -> Any:
    return value


def start_worker(then: Callable[[int], None] | None, worker: int) -> None:
    """Tie a worker's life to its rank's. Signals sent to the whole job are the rank's to act on."""
    parent = os.getppid()
    signals = {signal.SIGTERM, signal.SIGUSR1}
    can_tell_sender = hasattr(signal, "sigtimedwait")
    if can_tell_sender:
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)

    def watch() -> None:
        while os.getppid() == parent:
            if not can_tell_sender:
                time.sleep(0.25)
            elif (received := signal.sigtimedwait(signals, 0.25)) and received.si_pid == parent:
                break
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
    if then:
        then(worker)
