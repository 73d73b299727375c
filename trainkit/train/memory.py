"""`train.accumulate=auto`: more minibatches, when a rank runs out of memory."""

import logging
import math
import os
import traceback
from collections.abc import Mapping
from typing import Any

import torch

from trainkit import comm
from trainkit.data.batches import Batches
from trainkit.errors import abbreviate, name_ranks
from trainkit.train.datasets import DataSets
from trainkit.train.settings import Settings

log = logging.getLogger("trainkit")
OUT_OF_MEMORY = (torch.OutOfMemoryError, MemoryError)


def can_abandon(error: BaseException) -> bool:
    """Not from inside a collective, where the other ranks may be waiting for this one's tensors."""
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    return os.path.dirname(innermost.f_code.co_filename) != os.path.dirname(comm.__file__)


class Splitting:
    """How finely the run's batches are cut. Validation keeps to the size of a training minibatch."""

    def __init__(self, settings: Settings, batches: Batches, validation: DataSets) -> None:
        self.settings = settings
        self.batches = batches
        self.validation = validation

    def split_finer(self, step: int, out_of_memory: dict[int, list[int]]) -> str:
        """From the samples that each such rank was running. It returns words where no cut can help."""
        for rank, samples in out_of_memory.items():
            if len(samples) == 1 or self.batches.parts >= self.settings.batch_size:
                what = f"sample {abbreviate(samples, limit=8)} alone" if samples else "a filler of one sample"
                return (
                    f"rank {rank} ran out of memory at step {step} with {what}, so more minibatches can't help. Leave "
                    "that sample out or shrink it, or try train.precision=bf16 or train.strategy=fsdp."
                )
        self._use(min(2 * self.batches.parts, self.settings.batch_size))
        log.info(
            f"Out of memory on {name_ranks(out_of_memory)} at step {step}. From here on, each batch is cut into "
            f"{self.batches.parts} minibatches."
        )
        return ""

    def _use(self, parts: int) -> None:
        self.batches.parts = parts
        self.batches.close()  # the step is read again
        for batches in self.validation.by_name.values():
            least = batches.sampler.world_size if batches.is_sharded else 1
            batches.sampler.batch_size = max(least, math.ceil(self.settings.batch_size / parts))

    def state_dict(self) -> dict[str, int]:
        return {"minibatches": self.batches.parts} if self.settings.accumulate == "auto" else {}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if self.settings.accumulate == "auto":
            self._use(saved.get("minibatches", 1))
