"""Knows how far a run has come and how long it is, and says when an evaluation or a checkpoint is due."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trainkit.checkpoint.manager import CheckpointManager
from trainkit.comm.handshake import on_main
from trainkit.data.batches import Batches
from trainkit.errors import InputError
from trainkit.train.config import Settings

log = logging.getLogger("trainkit")
# Unless train.checkpoint_every is set:
SAVE_SECONDS = 600  # between checkpoints at most
SAVE_SHARE = 0.02  # of the time, that checkpoints after short epochs may take

MAX_COUNTED = 10**10  # samples in all epochs, where train.max_cost makes the run's steps a matter of counting
EPOCHS_OWN_COST = 10_000  # in samples


class Due(NamedTuple):
    evaluation: bool = False
    checkpoint: bool = False


class Progress:
    def __init__(self, settings: Settings, batches: Batches, checkpoints: CheckpointManager) -> None:
        self.settings = settings
        self.batches = batches
        self.checkpoints = checkpoints
        self.total = settings.steps or _steps_in(batches, settings.epochs or 0)  # None: a stream of unknown length
        self.step = 0  # those that are done
        self.is_interrupted = False  # all ranks have agreed to stop for a signal
        self.is_out_of_patience = False
        self._epoch_began = 0

    @property
    def is_finished(self) -> bool:
        if self.is_out_of_patience:
            return True
        if self.total:
            return self.step >= self.total
        return self.batches.epoch >= (self.settings.epochs or 0)

    @property
    def is_stopping(self) -> bool:
        """Whether the job ends here, and leaves the rest of the run to another."""
        stop_at = self.settings.stop_at
        return self.is_interrupted or (stop_at is not None and self.step >= stop_at and not self.is_finished)

    def save_is_overdue(self) -> bool:
        """Tell whether the last save is too long ago, by this rank's own clock."""
        return self.settings.checkpoint_every is None and time.monotonic() - self.checkpoints.saved_at > SAVE_SECONDS

    def due_after_step(self, save_requested: bool = False) -> Due:
        """Say what is due. After the last step nothing is, since the end of the run evaluates and saves anyway."""
        if self.is_finished:
            return Due()
        evaluation = self._is_multiple_of(self.settings.eval_every) and not self.is_interrupted
        return Due(evaluation, checkpoint=save_requested or self._is_multiple_of(self.settings.checkpoint_every))

    def due_on_resuming(self) -> Due:
        """Say whether an evaluation is due, since the last job may have been saved before one and ended in it."""
        is_between_epochs = self.step > 0 and self.batches.step == 0
        return Due(self.due_after_step().evaluation or (is_between_epochs and self.settings.eval_every is None))

    def next_epoch(self) -> None:
        if self.step == self._epoch_began:
            raise InputError("the training stream gave no samples. It must start anew each time it is iterated.")
        self._epoch_began = self.step
        self.batches.seek(self.batches.epoch + 1)

    def due_after_epoch(self) -> Due:
        """Say what is due after an epoch. Every rank must call it, since rank 0's clock decides."""
        checkpoint = False
        if self.settings.checkpoint_every is None:
            checkpoint = on_main(self.checkpoints.group, "planning a checkpoint", self._saving_is_cheap)
        return Due(self.settings.eval_every is None, checkpoint)

    def _saving_is_cheap(self) -> bool:
        return self.checkpoints.seconds_to_save < SAVE_SHARE * (time.monotonic() - self.checkpoints.saved_at)

    def _is_multiple_of(self, every: int | None) -> bool:
        return bool(every and self.step and self.step % every == 0)

    def state_dict(self) -> dict[str, int | None]:
        return {"step": self.step, "steps": self.total, "epochs": self.settings.epochs}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.step = saved["step"]
        if saved["steps"] and self.total:
            _check_length(saved["steps"], self.total, "steps", self.checkpoints.out)
        elif saved["epochs"] and self.settings.epochs:
            _check_length(saved["epochs"], self.settings.epochs, "epochs", self.checkpoints.out)


def _steps_in(batches: Batches, epochs: int) -> int | None:
    if batches.sampler.max_cost:  # then epochs differ in length
        if epochs * max(batches.sampler.n, EPOCHS_OWN_COST) > MAX_COUNTED:
            raise InputError(
                f"with train.max_cost the steps of each epoch are counted at the start, and train.epochs={epochs} "
                "would take too long. Give the run's length as train.steps."
            )
        return sum(batches.steps_in(epoch) or 0 for epoch in range(epochs))
    steps = batches.steps_in(0)
    return None if steps is None else steps * epochs


def _check_length(before: int, now: int, unit: str, out: Path) -> None:
    if now < before:
        raise InputError(
            f"{out} holds a run of {before} {unit}, and train.epochs or train.steps now gives {now}. "
            "Restore the length; train.stop_at ends a run early."
        )
    if now > before:
        log.warning(f"The run grows from {before} to {now} {unit}, so the schedule of its learning rate changes.")
