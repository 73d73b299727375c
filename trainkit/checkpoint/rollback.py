"""Takes a step back, so that it can be left out or tried again, or so that the step before can be saved.

Forward and backward passes change only gradients and buffers, such as BatchNorm's statistics. So a copy of the buffers
is all that most steps need. Weights are copied only where user code runs after they change: the loss of a later phase,
or a hook.
"""

import math
import threading
from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor, nn

from trainkit import device as devices
from trainkit.comm.transport import as_bytes, dense, is_plain
from trainkit.nn.buffers import Buffers, layers_with_buffers
from trainkit.optim.optimizer import Phase, Snapshot
from trainkit.parallel.fsdp import own_part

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
        self._weights: dict[Tensor, Tensor] = {}  # the earliest copy of each

    def remember(self) -> None:
        """Copy the buffers, before an attempt or a hook."""
        if self._layers:
            self._buffers = Buffers(self._layers, math.inf if self._copies_large_ones else LARGE)
        self.settled.record()

    @torch.no_grad()
    def copy_weights(self, parameters: Iterable[Tensor]) -> None:
        """Copy those parameters that have no copy yet, before they may change."""
        self._weights |= {each: own_part(each).clone() for each in parameters if each not in self._weights}
        self.settled.record()

    def update_for_now(self, phase: Phase) -> None:
        """Make the phase's update, in a way that `undo` takes back."""
        with self.updating:
            self.copy_weights(phase.parameters)
            self._snapshots.append((phase, phase.snapshot()))
            phase.update()
            self.settled.record()

    def forget(self) -> None:
        """Drop the copies, after a commit or after `undo`."""
        self._buffers, self._snapshots, self._weights = None, [], {}

    @torch.no_grad()
    def undo(self) -> None:
        while self._snapshots:
            phase, snapshot = self._snapshots.pop()
            phase.restore(snapshot)
        for parameter, values in self._weights.items():
            own_part(parameter).copy_(values)
        if self._buffers is not None:
            self._buffers.restore()

    def is_undone(self) -> bool:
        """Tell whether all is still as `undo` left it. Another thread's forward pass or hook may have gone on."""
        pairs = ((own_part(each.detach()), values) for each, values in self._weights.items() if is_plain(values))
        has_its_weights = all(torch.equal(*(as_bytes(dense(each.cpu())) for each in pair)) for pair in pairs)
        return has_its_weights and (self._buffers is None or self._buffers.is_restored())
