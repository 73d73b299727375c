"""`VirtualGroup`: the group that a collective finds in a pass of a virtual rank, or of one of several microbatches.

One process runs those passes in turn, so a collective has nobody to talk to. It hands its whole message to this group
at once, and gets all passes' messages back. collectives/replay.py finds those.
"""

import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainkit.comm.calls import Call
from trainkit.comm.group import Group


class Message(NamedTuple):
    """What one virtual rank brings to one collective."""

    call: Call
    payload: bytes = b""
    tensors: Sequence[Tensor] = ()
    is_summand: bool = False  # only the sum of the ranks' tensors is wanted


class VirtualGroup(Group):
    shares_failures = False  # no other pass is running, and the monitor tells the real ranks

    def __init__(
        self, rank: int, size: int, device: torch.device | None, answer: Callable[[Message], list[Message]]
    ) -> None:
        super().__init__(rank, size, device)
        self.message_size = sys.maxsize
        self.needs_handshakes = True
        self._answer = answer
        self._cargo: tuple[Sequence[Tensor], bool] = ((), False)

    def carry(self, tensors: Sequence[Tensor], is_summand: bool) -> bool:
        self._cargo = tensors, is_summand
        return True

    def swap_messages(self, call: Call, message: bytes) -> np.ndarray:
        self.handshakes.length += 1
        cargo, self._cargo = self._cargo, ((), False)
        messages = self._answer(Message(call, message, *cargo))
        self.carried = [each.tensors for each in messages]
        width = max(len(each.payload) for each in messages)
        rows = bytearray().join(each.payload.ljust(width, b"\0") for each in messages)
        return np.frombuffer(rows, np.uint8).reshape(len(messages), width)
