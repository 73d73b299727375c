"""`VirtualGroup`: the group that a collective finds while the loss of a virtual rank runs.

Under `train.virtual_ranks`, one process plays several ranks in turn, so a collective has nobody to talk to. It hands
its whole message to this group at once, and gets all virtual ranks' messages back. collectives/replay.py finds those.
"""

import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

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
    def __init__(
        self, rank: int, size: int, device: torch.device | None, answer: Callable[[Message], list[Message]]
    ) -> None:
        super().__init__(rank, size, device)
        self.message_size = sys.maxsize
        self._answer = answer

    def meet(self, message: Message) -> list[Message]:
        """Every virtual rank's message. Their tensors must not be changed."""
        self.handshakes.length += 1
        return self._answer(message)
