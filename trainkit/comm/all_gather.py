"""Bruck's all-gather of bytes, which takes log2(ranks) hops, and so needs few connections even in a large job.

`Messages` is for the first round of a handshake, in which a rank doesn't know how much the others will send. It
receives into room for the longest message, and gloo lets a shorter one arrive there. So any two messages can meet, and
a small one stays small. `all_gather_blocks` is for a later round, when the lengths are known.
"""

import itertools
import struct
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_WIDTH = struct.Struct("<I")
_SENDS_ALL_THE_ROOM = sys.platform != "linux"  # elsewhere gloo runs on libuv, which needs equal lengths

Swap = Callable[[memoryview, int, memoryview, int], None]  # sends to one peer, and receives from another


class Hop(NamedTuple):
    """A rank holds the blocks of itself and of the ranks after it, in that order, and passes on the first ones."""

    destination: int
    source: int
    blocks: int


def hops(rank: int, size: int) -> list[Hop]:
    distances = [2**power for power in range((size - 1).bit_length())]
    return [Hop((rank - each) % size, (rank + each) % size, min(each, size - each)) for each in distances]


def message_size(ranks: int) -> int:
    """Give the most bytes in a rank's message. 16 KiB travel as fast as 1; it shrinks to keep large jobs cheap."""
    return max(256, min(2**14 + 256, 2**18 // ranks))


class Messages:
    """The memory for an all-gather of one message from each rank, of at most `limit` bytes."""

    def __init__(self, rank: int, size: int, limit: int) -> None:
        self._ranks_from_here = size - rank
        self._size = size
        self._hops = hops(rank, size)
        self.longest = _WIDTH.size + limit * (size // 2)
        self._outbox, self._inbox = memoryview(bytearray(self.longest)), memoryview(bytearray(self.longest))

    def all_gather(self, message: bytes, swap: Swap) -> np.ndarray:
        """Give each rank's row, padded to the longest. Each hop sends its rows' width, and then the rows."""
        held, width = bytearray(message), len(message)
        for destination, source, blocks in self._hops:
            end = _WIDTH.size + blocks * width
            self._outbox[:end] = _WIDTH.pack(width) + held[: blocks * width]
            swap(self._outbox if _SENDS_ALL_THE_ROOM else self._outbox[:end], destination, self._inbox, source)

            (their_width,) = _WIDTH.unpack_from(self._inbox)
            received = self._inbox[_WIDTH.size : _WIDTH.size + blocks * their_width]
            if their_width > width:
                held, width = _padded(held, width, their_width), their_width
            held += received if their_width == width else _padded(received, their_width, width)
        start = self._ranks_from_here * width  # of rank 0's row
        return np.ndarray((self._size, width), np.uint8, held[start:] + held[:start])


def _padded(rows: bytearray | memoryview, width: int, new_width: int) -> bytearray:
    count = len(rows) // width
    padded = bytearray(count * new_width)
    np.ndarray((count, new_width), np.uint8, padded)[:, :width] = np.ndarray((count, width), np.uint8, rows)
    return padded


def all_gather_blocks(rank: int, mine: bytes, lengths: list[int], swap: Swap) -> list[memoryview]:
    """Give every rank's bytes, whose `lengths` all ranks know."""
    size = len(lengths)
    starts = [0, *itertools.accumulate(lengths[rank:] + lengths[:rank])]
    memory = memoryview(bytearray(starts[-1]))
    memory[: len(mine)] = mine
    held = 1
    for destination, source, blocks in hops(rank, size):
        swap(memory[: starts[blocks]], destination, memory[starts[held] : starts[held + blocks]], source)
        held += blocks
    rotated = [memory[start:end] for start, end in itertools.pairwise(starts)]
    return rotated[size - rank :] + rotated[: size - rank]
