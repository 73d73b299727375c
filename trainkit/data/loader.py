"""`Loader`: this rank's batches, on its device, in step with the other ranks."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from trainkit import tree
from trainkit.comm import step, world
from trainkit.comm.calls import Call, user_line
from trainkit.comm.exchange import require_equal, share
from trainkit.comm.objects import broadcast
from trainkit.data.collate import collate as default_collate
from trainkit.data.fetch import Collate, MapFetcher, Part, StreamFetcher, raise_returned, start_worker, unchanged
from trainkit.data.sampler import RankSampler, cut, require_count
from trainkit.errors import InputError


def move(batch: Any, device: torch.device) -> Any:
    """Tensors, and whatever else has a `.to`, on `device`."""

    def movable(node: Any) -> bool:
        return callable(getattr(type(node), "to", None))

    def to(node: Any) -> Any:
        if isinstance(node, torch.Tensor):
            return node.to(device, non_blocking=device.type == "cuda")
        moved = node.to(device) if movable(node) else None
        return node if moved is None else moved

    return tree.map_leaves(to, batch, movable)


class Loader:
    """A `RankSampler` on torch's DataLoader, which gets any further `options`. `batch_size` is global.

    A rank whose share is empty gets a filler, a sample of the same global batch, so that its code runs in step.
    Inside `with loader.step():` a filler adds nothing to gather, Mean, all_index_* or BatchNorm statistics.
    Each rank reads an IterableDataset whole and keeps its share, unless it is `sharded` by rank already.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        collate: Collate = default_collate,
        shuffle: bool = True,
        seed: int = 0,
        workers: int = 0,
        drop_last: bool = False,
        cost: Any = None,
        max_cost: float | None = None,
        sharded: bool = False,
        device: torch.device | str | None = None,
        **options: Any,
    ) -> None:
        require_count(workers, "workers", 0)
        self._stream = isinstance(dataset, IterableDataset)
        if not self._stream and not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise InputError(
                f"a data set needs __len__ and __getitem__, or is an IterableDataset; not {type(dataset).__name__}."
            )
        if self._stream and cost is not None:
            raise InputError("cost needs a data set with __getitem__; a stream has none.")
        self._sampler = RankSampler(
            0 if self._stream else dataset,
            batch_size,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            cost=cost,
            max_cost=max_cost,
        )
        if sharded and not (self._stream and batch_size >= self._sampler.world_size):
            raise InputError(
                "sharded=True is for an IterableDataset, with a batch_size of at least the number of ranks."
            )
        self.dataset, self._collate, self._sharded = dataset, collate, sharded
        self._device = world.current().device if device is None else torch.device(device)
        self._options = {"pin_memory": self._device.type == "cuda", **options}
        self._options["worker_init_fn"] = functools.partial(start_worker, options.get("worker_init_fn"))
        # Without a generator of its own, DataLoader would draw from the model's.
        self._options |= {
            "num_workers": workers,
            "batch_size": None,
            "collate_fn": unchanged,
            "generator": torch.Generator(),
        }
        # The training loop sets these: it takes minibatches, and seeds every step itself.
        self._parts, self._keep_draws = 1, True
        self._requests = _Requests()
        self._torch_loader: DataLoader | None = None
        self.epoch = 0
        self.index: list[int] = []
        self.is_filler = False
        self._done = self._resume_at = 0  # steps of this epoch
        self._entered = self._ever_entered = False

    def __len__(self) -> int:
        if not self._stream:
            return self._sampler._steps(self.epoch)
        if self._sharded:
            raise TypeError("a sharded stream has no length")
        whole, rest = divmod(len(self.dataset), self._sampler.batch_size)
        return whole + (rest > 0 and not self._sampler.drop_last)

    def set_epoch(self, epoch: int) -> None:
        """A position from `load_state_dict` stays, if it lies in this epoch."""
        self._done = self._resume_at = self._resume_at if epoch == self.epoch else 0
        self.epoch = epoch

    def state_dict(self) -> dict[str, int]:
        """The position after the current batch. It is the same on all ranks, and holds for any number of them."""
        return {"epoch": self.epoch, "step": self._done}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The next pass goes on from there. Of a data set with `__getitem__`, it loads nothing that it skips."""
        self.epoch, self._done, self._resume_at = state["epoch"], state["step"], state["step"]

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        self._entered = self._ever_entered = True
        step.State.unguarded = False
        with step.masked(self.is_filler):
            yield

    def __iter__(self) -> Iterator[Any]:
        self._ever_entered = False
        try:
            for (part,) in self._steps():
                self.index, self.is_filler, self._entered = part.index, not part.index, False
                step.State.unguarded = self.is_filler and not self._ever_entered
                step.State.filler_in_backward = self.is_filler
                yield move(part.batch, self._device)
                if self.is_filler and not self._entered:
                    raise InputError(f"rank {self._sampler.rank}: {step.UNGUARDED_FILLER}")
        finally:
            step.State.unguarded = step.State.filler_in_backward = False

    def _steps(self) -> Iterator[list[Part]]:
        """One pass: each step's minibatches, equally many on all ranks and not yet moved."""
        if not self._stream and self._done > self._resume_at and self._done == len(self):
            self.set_epoch(self.epoch + 1)  # the last pass took every batch, but zip or islice ended it
        self._done, self._resume_at = self._resume_at, 0
        for parts in self._read_stream() if self._stream else self._read_map():
            self._done += 1
            yield parts
        self.set_epoch(self.epoch + 1)

    def _read_map(self) -> Iterator[list[Part]]:
        def request(batch: list[int]) -> Any:
            shares = [(self._sampler._share(part), part) for part in cut(batch, self._parts)]
            return self.epoch, [(mine or part[:1], not mine) for mine, part in shares]

        self._requests.source = map(request, self._sampler._batches(self.epoch, self._done))
        if self._torch_loader is None:
            fetcher = MapFetcher(self.dataset, self._collate, self._sampler.seed, self._keep_draws)
            self._torch_loader = DataLoader(fetcher, sampler=self._requests, **self._options)
        return map(raise_returned, self._torch_loader)

    def _read_stream(self) -> Iterator[list[Part]]:
        fetcher = StreamFetcher(
            self.dataset, self._collate, self._sampler, self._parts, self._sharded, (self.epoch, self._done)
        )
        steps = map(raise_returned, DataLoader(fetcher, **{**self._options, "persistent_workers": False}))
        call = Call("the next batch of a stream", user_line())
        if self._sharded:
            return self._even_out(call, steps)
        first = next(steps, None)
        remedy = (
            "If it shards itself by rank, declare that: Loader(..., sharded=True), or `sharded = True` on a recipe's "
            "data set. Otherwise seed its shuffling alike on all ranks."
        )
        probes = share(call, f"first batch {first[0].probe}" if first else "no items")
        require_equal(call, "the ranks read different items from the stream", dict(enumerate(probes)), remedy)
        return itertools.chain([first] if first else [], steps)

    def _even_out(self, call: Call, steps: Iterator[list[Part]]) -> Iterator[list[Part]]:
        """Shards end at different times. A rank that has run out borrows fillers until all have."""
        while True:
            parts: list[Part] = next(steps, [])
            counts = share(call, len(parts))
            if not max(counts):
                return
            if min(counts) < max(counts):
                sample = broadcast(parts[0].probe if parts else None, counts.index(max(counts)))
                parts += [Part(self._collate([sample]), []) for _ in range(max(counts) - len(parts))]
            yield parts


class _Requests:
    """DataLoader's sampler. It stays the same object from pass to pass, so that workers can persist."""

    source: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.source
