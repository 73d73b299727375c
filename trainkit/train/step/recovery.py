"""What a run does when an attempt at a step fails in a way that it can survive.

All ranks take the same way out. After running out of memory they cut the batch into more microbatches
(`train.accumulate=auto`). A sample that can't be read, or a step that isn't finite, is left out (`train.skip`).
"""

import contextlib
import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainkit import device as devices
from trainkit.checkpoint import disk
from trainkit.comm.calls import Call
from trainkit.comm.context import context
from trainkit.comm.group import Group
from trainkit.comm.handshake import abandon, all_gather_values, on_main
from trainkit.data.batches import Batches
from trainkit.data.fetch import Microbatch
from trainkit.data.skips import BadSample, Skip, Skips
from trainkit.errors import InputError, RemoteError, abbreviate, add_note, name_ranks
from trainkit.train.config import Settings
from trainkit.train.datasets import DataSets
from trainkit.train.replica import Replica

log = logging.getLogger("trainkit")


class RetryStep(BaseException):
    """Has all ranks make another attempt at the step, with what this one has shown. It is no failure."""


@contextlib.contextmanager
def abandoning_without_memory(replica: Replica, samples: Callable[[], list[int]]) -> Iterator[None]:
    """Raise `Abandoned` on all ranks if one runs out of memory with its `samples`, under `train.accumulate=auto`."""
    group = replica.group
    survives = context.retries_without_memory = replica.settings.accumulate == "auto"
    try:
        yield
    except Exception as error:
        if isinstance(error, RemoteError) or not devices.is_out_of_memory(error):
            raise
        if not survives:
            add_note(error, "train.accumulate=auto would cut the batch into more microbatches, and go on.")
            raise
        if group.owes_tensors:
            add_note(error, "That was inside a collective, which can't be taken back. Set train.accumulate higher.")
            raise
        abandon(group, samples())
    finally:
        context.retries_without_memory = False


class Splitting:
    """How finely the run's batches are cut. Validation keeps to the size of a training microbatch."""

    def __init__(self, settings: Settings, batches: Batches, validation: DataSets) -> None:
        self.settings = settings
        self.batches = batches
        self.validation = validation

    def split_finer(self, step: int, out_of_memory: dict[int, list[int]]) -> str:
        """Double the microbatches, or say why no cut can help the samples that each such rank was running."""
        for rank, samples in out_of_memory.items():
            if len(samples) == 1 or self.batches.parts >= self.settings.batch_size:
                what = f"sample {abbreviate(samples, limit=8)} alone" if samples else "a filler of one sample"
                return (
                    f"rank {rank} ran out of memory at step {step} with {what}, so more microbatches can't help. Leave "
                    "that sample out or shrink it, or try train.precision=bf16 or train.strategy=fsdp."
                )
        self._set_microbatches(min(2 * self.batches.parts, self.settings.batch_size))
        log.info(
            f"Out of memory on {name_ranks(out_of_memory)} at step {step}. From here on, each batch is cut into "
            f"{self.batches.parts} microbatches."
        )
        return ""

    def _set_microbatches(self, parts: int) -> None:
        self.batches.parts = parts
        self.batches.close()  # the step is read again
        for batches in self.validation.by_name.values():
            least = batches.sampler.world_size if batches.is_sharded else 1
            batches.sampler.batch_size = max(least, math.ceil(self.settings.batch_size / parts))

    def state_dict(self) -> dict[str, int]:
        return {"minibatches": self.batches.parts} if self.settings.accumulate == "auto" else {}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if self.settings.accumulate == "auto":
            self._set_microbatches(saved.get("minibatches", 1))


class Skipping:
    """Leaves out samples and steps, on every rank alike. Past the limit, a method returns the reason to stop."""

    def __init__(self, group: Group, out: Path, limit: int) -> None:
        self.group = group
        self.path = out / "skipped.jsonl"
        self.skips = Skips(limit)

    def leave_out_samples(self, step: int, bad: list[BadSample]) -> str:
        try:
            new = self.skips.add_samples(step, bad, "train.skip") if bad else []
        except InputError as error:
            return str(error)
        for skip in new:
            log.warning(f"Step {step} leaves out sample {skip['samples'][0]}. {skip['cause']}")
        if new:
            self.write()
        return ""

    def leave_out_step(self, step: int, microbatches: list[Microbatch], problem: str, remedy: str) -> str:
        if not self.skips.has_room_for(1):
            limit = self.skips.limit
            setting = f"train.skip={limit} is used up; a higher one" if limit else "train.skip=N"
            return f"{problem}\nAll ranks stopped before the update. {remedy} {setting} would pass over such a step."
        own = [position for microbatch in microbatches for position in microbatch.index]
        by_rank = all_gather_values(self.group, Call("leaving out a step"), own)
        samples = sorted(position for local in by_rank for position in local)
        cause = " ".join(problem.split())
        self.skips.entries.append(Skip(step=step, samples=samples, cause=cause))
        log.warning(f"Step {step} is left out: {cause}")
        self.write()
        return ""

    def write(self) -> None:
        """Write skipped.jsonl whole, so that a resume also takes back what came after its checkpoint."""
        on_main(self.group, "writing skipped.jsonl", self._write)

    def _write(self) -> None:
        lines = [json.dumps(entry, ensure_ascii=False) + "\n" for entry in self.skips.entries]
        if lines:
            disk.write_text(self.path, "".join(lines))
        else:
            self.path.unlink(missing_ok=True)

    def summary(self) -> str:
        if not self.skips.entries:
            return ""
        samples = len(self.skips.samples)
        return f"Left out: {samples} samples and {len(self.skips.entries) - samples} steps, listed in {self.path}."
