"""Takes a step back, so that it can be left out or tried again, or so that the step before can be saved.

Forward and backward passes change only gradients and buffers, such as BatchNorm's statistics. So a copy of the buffers
is all that most steps need. In a step with several phases, all but the last also update weights, and take a snapshot.
"""

import math
import threading
from typing import Literal

import torch
from torch import nn

from trainkit import device as devices
from trainkit.nn.buffers import Buffers, layers_with_buffers
from trainkit.optim.optimizer import Phase, Snapshot

LARGE = 2**26  # bytes
Copied = Literal["all", "small", "none"]


class Rollback:
    def __init__(self, model: nn.Module, device: torch.device, buffers: Copied) -> None:
        """`buffers` says which are copied before each attempt."""
        self.settled = devices.Event(device)  # after the last change to what `undo` would leave
        self.updating = threading.Lock()  # held while an attempt changes weights
        self._layers = [] if buffers == "none" else layers_with_buffers(model)
        self._copies_large_ones = buffers == "all"
        self._buffers: Buffers | None = None
        self._snapshots: list[tuple[Phase, Snapshot]] = []

    def remember(self) -> None:
        """Before an attempt."""
        if self._layers:
            self._buffers = Buffers(self._layers, math.inf if self._copies_large_ones else LARGE)
        self.settled.record()

    def update_for_now(self, phase: Phase) -> None:
        """Make the phase's update, in a way that `undo` takes back."""
        with self.updating:
            self._snapshots.append((phase, phase.snapshot()))
            phase.update()
            self.settled.record()

    def forget(self) -> None:
        """After a commit, or after `undo`."""
        self._buffers, self._snapshots = None, []

    def undo(self) -> None:
        while self._snapshots:
            phase, snapshot = self._snapshots.pop()
            phase.restore(snapshot)
        if self._buffers is not None:
            self._buffers.restore()

    def is_undone(self) -> bool:
        """Another thread's forward pass may have gone on since `undo`."""
        return self._buffers is None or self._buffers.is_restored()
