"""Takes a step back, so that it can be left out or tried again, or so that the step before can be saved.

Forward and backward passes change only gradients and buffers, such as BatchNorm's statistics. So a copy of the buffers
is all that most steps need. Weights are copied only where user code runs after they change: the loss of a later phase,
or a hook.
"""

import contextlib
import math
import threading
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from trainkit import device as devices
from trainkit.comm.transport import as_bytes, dense, is_plain
from trainkit.nn.buffers import Buffers, layers_with_buffers
from trainkit.optim.optimizer import Phase, Snapshot
from trainkit.parallel.fsdp import own_part

LARGE = 2**26  # bytes


class Rollback:
    def __init__(self, model: nn.Module, device: torch.device, goes_on: bool, is_main: bool) -> None:
        """Copy all buffers on all ranks if the run `goes_on` after a rollback, and else only rank 0's small ones."""
        self.settled = devices.Event(device)  # after the last change to what `undo` would leave
        self.updating = threading.Lock()  # held while an attempt changes weights
        self.is_on_all_ranks = goes_on
        self._is_main = is_main
        self._layers = layers_with_buffers(model)
        self._buffers: Buffers | None = None
        self._snapshots: list[tuple[Phase, Snapshot]] = []
        self._weights: dict[Tensor, Tensor] = {}  # the earliest copy of each

    def copy_on_all_ranks(self) -> None:
        """Have each rank keep all its own buffers from here on, since attempts are made again in this run."""
        self.is_on_all_ranks = True

    def remember(self) -> None:
        """Copy the buffers, before an attempt or a hook."""
        if self._layers and (self.is_on_all_ranks or self._is_main):
            self._buffers = Buffers(self._layers, math.inf if self.is_on_all_ranks else LARGE)
        self.settled.record()

    @torch.no_grad()
    def copy_weights(self, parameters: Iterable[Tensor]) -> None:
        """Copy those parameters that have no copy yet, before they may change."""
        self._weights |= {each: own_part(each).clone() for each in parameters if each not in self._weights}
        self.settled.record()

    @contextlib.contextmanager
    def changing(self, phase: Phase) -> Iterator[None]:
        """Let `undo` take back the phase's update in this block."""
        with self.updating:
            self.copy_weights(phase.parameters)
            self._snapshots.append((phase, phase.snapshot()))
            yield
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
