"""The trace: every collective that this rank has begun, and the ones that its threads are waiting for.

Operations that several ranks must begin in one order form a channel. Each process group is one, and so are trainkit's
own handshakes, the calls of `new_group`, and one rank's sends to another. An operation's sequence number in its channel
is the same on all those ranks. So the monitor can tell from the ranks' traces who is behind, who is in another
collective, and who waits for whom.
"""

import functools
import zlib
from collections import deque
from typing import NamedTuple

KEPT = 4096  # records of each channel


@functools.lru_cache(maxsize=4096)
def hashed(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


class Record(NamedTuple):
    """One collective of torch.distributed."""

    operation: str
    signature: int  # a hash of all that must be equal on the group's ranks
    shown: str  # the operation with its sizes
    site: str

    def __str__(self) -> str:
        return f"{self.shown}   {self.site}"


class Wait(NamedTuple):
    """An operation that can't end before other ranks have begun it."""

    channel: str
    number: int
    peer: int | None = None  # None: all ranks that have the channel


class Blocked(NamedTuple):
    """What a thread is waiting in."""

    what: str
    waits: list[Wait]  # none where that isn't known, or where the wait may end without the others


class Channel:
    def __init__(self, name: str, members: list[int]) -> None:
        self.name = name
        self.members = members
        self.key = hashed(name)
        self.length = 0  # the sequence number of the last operation
        self.digest = 0  # of all signatures so far
        self.recent: deque[tuple[int, int, Record]] = deque(maxlen=KEPT)  # each with the length and digest after it

    def contradicts(self, length: int, digest: int) -> bool:
        """Tell whether another rank has come less far or as far, by other operations."""
        recent = self.recent.copy()  # in one step, while the main thread goes on
        place = length - recent[0][0] if recent else -1
        return 0 <= place < len(recent) and recent[place][1] != digest

    def record_at(self, number: int) -> Record | None:
        return next((record for length, _, record in self.recent.copy() if length == number), None)


class Trace:
    """The threads that communicate write it, and the watchdog's thread reads it."""

    def __init__(self) -> None:
        self.channels: dict[str, Channel] = {}
        self.length = 0  # over all channels
        self.latest: tuple[Channel, Record] | None = None
        self.threads: set[int] = set()  # that have communicated
        self.blocked: dict[int, Blocked] = {}  # by thread
        # Waiting for NCCL holds up the GPU and not the host. This has each channel's last such wait, the newest last.
        self.awaited_on_gpu: dict[str, Wait] = {}

    def channel(self, name: str, members: list[int]) -> Channel:
        if name not in self.channels:
            self.channels[name] = Channel(name, members)
        return self.channels[name]

    def add(self, channel: Channel, thread: int, record: Record | None = None) -> None:
        channel.length += 1
        self.length += 1
        self.threads.add(thread)
        if record is not None:
            channel.digest = (channel.digest * 1_000_003 + record.signature) % 2**53
            channel.recent.append((channel.length, channel.digest, record))
            self.latest = (channel, record)

    def await_on_gpu(self, wait: Wait) -> None:
        self.awaited_on_gpu.pop(wait.channel, None)
        self.awaited_on_gpu[wait.channel] = wait

    def sequence_numbers(self) -> dict[str, int]:
        return {name: channel.length for name, channel in self.channels.copy().items()}
