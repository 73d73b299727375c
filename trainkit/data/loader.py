"""`Loader`, the public stand-in for DataLoader with DistributedSampler, for a user's own training loop.

DistributedSampler repeats samples to fill the last batch, and its batches change with the number of ranks. Here the
batch size is global, every sample comes once, and a rank that is left with nothing runs a filler that counts for
nothing.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils.data import IterableDataset

from trainkit import device as devices
from trainkit import world
from trainkit.comm.callsite import user_line
from trainkit.comm.context import UNGUARDED_FILLER, context
from trainkit.comm.notices import warn_once
from trainkit.data.batches import Batches
from trainkit.data.checks import compare_with_others
from trainkit.data.collate import Collate
from trainkit.data.collate import collate as default_collate
from trainkit.data.fetch import AnyDataset, Microbatch
from trainkit.data.sampler import Costs, require_count
from trainkit.data.skips import Skips
from trainkit.data.weighting import WeightingCheck
from trainkit.errors import InputError
from trainkit.tree import Tree

_DROPPED = (
    "the collate has dropped samples that are None, which the other ranks can't know, so loader.mean can't weight "
    "this batch. Go backward from `trainkit.Mean(total, rows).reduce()`, or let such samples raise and pass skip=N."
)
_NO_BATCH = (
    "loader.mean and loader.step are for the batch that the loader handed out last, but no pass is under way. Take "
    "each batch only when its turn has come. A prefetcher reads ahead, and so does Lightning unless a stream has a "
    "__len__. With drop_last=True and a batch_size that the ranks divide, all batches are alike."
)


class _Epochs(NamedTuple):
    set_epoch: Callable[[int], None]


class Loader:
    """A `RankSampler` on torch's DataLoader, which gets any further `options`. `batch_size` is global.

    A rank whose local batch is empty gets a filler, a sample of the same global batch, so that its code runs in step.
    Inside `with loader.step():` a filler adds nothing to gather, Mean, all_index_* or BatchNorm statistics.
    Where local batches are unequal, the loss must go through one of the first three, or through `loader.mean`.
    Each rank reads an IterableDataset whole and keeps its local batch, unless it is `sharded` by rank already.
    Up to `skip` samples that raise when they are read are left out; every rank must then iterate.
    With `group`, its ranks share each batch. Other groups of that size with the same arguments get the same batches.
    """

    def __init__(
        self,
        dataset: AnyDataset,
        batch_size: int,
        *,
        collate: Collate = default_collate,
        shuffle: bool = True,
        seed: int = 0,
        workers: int = 0,
        drop_last: bool = False,
        cost: Costs | None = None,
        max_cost: float | None = None,
        sharded: bool = False,
        device: torch.device | str | None = None,
        skip: int = 0,
        weights: Costs | None = None,
        group: ProcessGroup | None = None,
        **options: Any,
    ) -> None:
        workers = _either_spelling(options, "num_workers", "workers", workers, default=0)
        collate = _either_spelling(options, "collate_fn", "collate", collate, default=default_collate)
        if (generator := options.pop("generator", None)) is not None:
            options["generator's seed"] = generator.initial_seed()
        seed = _either_spelling(options, "generator's seed", "seed", seed, default=0)
        _drop_what_orders_the_samples(options)
        require_count(skip, "skip", least=0)
        if skip and isinstance(dataset, IterableDataset):
            raise InputError("skip needs a data set with __getitem__, since a stream can't go on after an error.")
        self._skips = Skips(skip)
        self._device = None if device is None else torch.device(device)
        self._batches = Batches(
            dataset,
            batch_size,
            get_group=functools.partial(world.group, group),
            members=world.members(group),
            collate=collate,
            shuffle=shuffle,
            seed=seed,
            workers=workers,
            drop_last=drop_last,
            cost=cost,
            max_cost=max_cost,
            weights=weights,
            sharded=sharded,
            device=self._device or world.current().device,
            skips=skip > 0,
            bad_sample_remedy="Loader(..., skip=N) leaves out up to N such samples.",
            options=options,
        )
        self.index: list[int] = []
        self.is_filler = False
        self._made_at = user_line()
        self._resume_at = 0  # the step at which the next pass begins
        self._entered_this_step = False
        self._entered_this_pass = False
        self._weighting = WeightingCheck(self._made_at)
        self._weight: float | str = _NO_BATCH  # of this rank's mean, or why it isn't known

    @property
    def dataset(self) -> AnyDataset:
        return self._batches.dataset

    @dataset.setter
    def dataset(self, dataset: AnyDataset) -> None:
        self._batches.replace_dataset(dataset)

    @property
    def epoch(self) -> int:
        return self._batches.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.set_epoch(epoch)

    @property
    def sampler(self) -> "_Epochs":
        """The object on which Lightning, and loops written for DistributedSampler, look for `set_epoch`."""
        return _Epochs(self.set_epoch)

    def __len__(self) -> int:
        steps = self._batches.steps_in(self.epoch)
        if steps is None:
            raise TypeError("this stream has no length")
        return steps

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass. A position from `load_state_dict` stays, if it lies in this epoch."""
        if epoch != self.epoch:
            self._resume_at = 0
        self._batches.seek(epoch, self._resume_at)

    def state_dict(self) -> dict[str, Any]:
        """Give the position after the current batch. It is the same on all ranks, and holds for any number of them."""
        return self._batches.state_dict() | self._skips.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from there. Of a data set with `__getitem__`, it loads nothing that it skips."""
        self._batches.load_state_dict(state)
        self._skips.load_state_dict(state)
        self._resume_at = self._batches.step

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        self._entered_this_step = self._entered_this_pass = True
        if self.is_filler and self._weight == _NO_BATCH:
            raise InputError(f"rank {world.current().rank}: {_NO_BATCH}")
        self._weighting.note_step()
        context.filler_is_unguarded = False
        with context.microbatch(self.is_filler):
            yield

    def mean(self, loss: Tensor) -> Tensor:
        """Weight this rank's mean over its samples, so that DDP's average is the mean over the global batch.

        It is 0 for a filler, and doesn't communicate. A tensor of several values is averaged first.
        """
        if not isinstance(loss, Tensor):
            raise InputError(f"loader.mean takes a tensor, not a {type(loss).__name__}.")
        if isinstance(self._weight, str):
            raise InputError(f"rank {world.current().rank}: {self._weight}")
        self._weighting.has_weighted = self._entered_this_step = True
        loss = loss.mean() if loss.dim() else loss
        return loss * self._weight if self._weight else loss.nan_to_num() * 0

    def __iter__(self) -> Iterator[Tree]:
        self._begin_pass()
        plan = functools.partial(self._batches.will_be_uneven, self.epoch, self._batches.step)
        with self._weighting.watching(plan):
            yield from self._steps()

    def _steps(self) -> Iterator[Tree]:
        device = self._device or world.current().device
        weights = set()
        try:
            for microbatches in self._batches.read():
                for skip in self._skips.add_samples(self._batches.step + 1, self._batches.bad, "skip"):
                    warn_once(f"sample {skip['samples'][0]} is left out. {skip['cause']}")
                self._batches.advance()
                if not microbatches:  # every sample was bad
                    continue
                (microbatch,) = microbatches
                self.index = microbatch.index
                self.is_filler = microbatch.is_filler
                self._weigh(microbatch)
                weights.add(self._weight)
                self._entered_this_step = False
                context.filler_is_unguarded = self.is_filler and not self._entered_this_pass
                context.filler_in_backward = self.is_filler
                yield devices.move(microbatch.batch, device)
                if self.is_filler and not self._entered_this_step:
                    raise InputError(f"rank {world.current().rank}: {UNGUARDED_FILLER}")
            self.set_epoch(self.epoch + 1)
            if len(weights) > 1:  # a loop that still asks has read ahead
                self._weight = _NO_BATCH
        finally:
            context.filler_is_unguarded = context.filler_in_backward = False

    def _weigh(self, local: Microbatch) -> None:
        """Weight this rank's mean: the objective is the sum of all samples over their number, and DDP averages."""
        ranks = self._batches.sampler.world_size
        self._weight = len(local.index) * ranks / local.global_size
        if ranks > 1:
            self._weighting.note_batch(local.is_uneven or local.global_size % ranks > 0 or local.dropped > 0)
            if local.dropped:
                self._weight = _DROPPED

    def _begin_pass(self) -> None:
        """Begin a pass. One that was left early is repeated, unless it had taken every batch, as under zip."""
        batches = self._batches
        if not batches.is_stream and self._resume_at < batches.step == len(self):
            self.set_epoch(self.epoch + 1)
        batches.seek(self.epoch, self._resume_at)
        self._resume_at = 0
        self._entered_this_pass = False
        compare_with_others(batches, f"made at {self._made_at}, read at {user_line()}")


def _either_spelling(options: dict[str, Any], torchs: str, ours: str, value: Any, default: object) -> Any:
    """Give the value of an argument that DataLoader has under another name."""
    theirs = options.pop(torchs, None)
    if theirs is not None and value not in (default, theirs):
        raise InputError(f"Loader got {ours}={value!r} and {torchs}={theirs!r}, which are one argument. Drop either.")
    return value if theirs is None else theirs


def _drop_what_orders_the_samples(options: dict[str, Any]) -> None:
    """Drop or refuse DataLoader's options for the order, since all ranks must take the same global batches."""
    for name in ("sampler", "batch_sampler"):
        if options.pop(name, None) is not None:
            raise InputError(f"Loader takes no {name}, since it deals out the samples. Use shuffle, weights or cost.")
    if not options.pop("in_order", True):
        warn_once("Loader doesn't heed in_order=False, since the ranks' local batches would no longer belong together.")
