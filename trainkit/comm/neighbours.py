"""The other ranks on this machine. Their processes can be looked at, and so can a little of their memory.

Before a raw collective each rank writes its signature there, and then reads the others'. Of two ranks that differ, the
later one thus sees it before it launches, without anyone waiting. gloo would abort the process, or mix up the data.
"""

import contextlib
import functools
import mmap
import os
import socket
import time
from typing import Any, NamedTuple

from trainkit.comm.board import Board
from trainkit.comm.trail import Channel, Entry

FROZEN = 6.0  # seconds for which a process is stopped, before nobody is expected to let it go on
_SLOTS = 4096  # signatures, each in 8 bytes with its place
_WORDS = 512  # bytes for the last collective in words


class _Memory(NamedTuple):
    slots: memoryview
    words: memoryview

    @staticmethod
    def of(descriptor: int, access: int) -> "_Memory":
        whole = memoryview(mmap.mmap(descriptor, _WORDS + 8 * _SLOTS, access=access))
        return _Memory(whole[_WORDS:].cast("Q"), whole[:_WORDS])


class Neighbours:
    """Outside Linux it knows none."""

    def __init__(self, board: Board) -> None:
        self.board = board
        self._memories: dict[int, _Memory] = {}
        self._processes: dict[int, Any] = {}
        self._stopped_since: dict[int, float] = {}
        self._has_met_all = not hasattr(os, "memfd_create")
        if self._has_met_all:
            self._own = _Memory.of(-1, mmap.ACCESS_WRITE)
            return
        self._descriptor = os.memfd_create("trainkit-trail")
        os.ftruncate(self._descriptor, _WORDS + 8 * _SLOTS)
        self._own = _Memory.of(self._descriptor, mmap.ACCESS_WRITE)
        self._topic = f"machine/{socket.gethostname()}/{_namespace()}"
        board.post(self._topic, [os.getpid(), self._descriptor])
        board.store.add("neighbours", 1)

    def look_for_more(self) -> None:
        if self._has_met_all:
            return
        import psutil

        are_all_there = self.board.store.add("neighbours", 0) >= self.board.size
        for rank, (pid, descriptor) in self.board.read(self._topic).items():
            if rank == self.board.rank or rank in self._memories:
                continue
            with contextlib.suppress(OSError, ValueError, psutil.Error), open(f"/proc/{pid}/fd/{descriptor}") as file:
                self._processes = self._processes | {rank: psutil.Process(pid)}  # another thread may be reading
                self._memories = self._memories | {rank: _Memory.of(file.fileno(), mmap.ACCESS_READ)}
        self._has_met_all = are_all_there

    def note(self, entry: Entry) -> None:
        words = _encoded(entry)
        self._own.words[: len(words)] = words

    def object_to(self, channel: Channel, entry: Entry) -> list[int]:
        """The ranks that have begun something else in the place of this entry, which is the channel's last."""
        self.look_for_more()
        place = (channel.key * 2_654_435_761 + channel.head.length) % 2**32
        slot, own = place % _SLOTS, place << 32 | entry.signature
        self._own.slots[slot] = own
        theirs = {rank: memory.slots[slot] for rank, memory in self._memories.items()}
        return [rank for rank, value in theirs.items() if value != own and value and value >> 32 == place]

    def last_collective(self, rank: int) -> str:
        """Also of a process that has died."""
        if rank not in self._memories:
            return ""
        return bytes(self._memories[rank].words).partition(b"\0")[0].decode(errors="replace")

    def gone(self) -> list[int]:
        return [rank for rank in self._processes if self._state(rank) in ("zombie", "dead")]

    def frozen(self) -> list[int]:
        """Those that a signal has stopped for long. It must be asked every so often."""
        now = time.monotonic()
        stopped = [rank for rank in self._processes if self._state(rank) == "stopped"]
        self._stopped_since = {rank: self._stopped_since.get(rank, now) for rank in stopped}
        return [rank for rank, since in self._stopped_since.items() if now - since >= FROZEN]

    def forget_stops(self) -> None:
        self._stopped_since = {}

    def kill_the_frozen(self) -> None:
        """A stopped process ignores its launcher's SIGTERM."""
        import psutil

        for rank in self.frozen():
            with contextlib.suppress(psutil.Error):
                self._processes[rank].kill()

    def _state(self, rank: int) -> str:
        import psutil

        process = self._processes[rank]
        try:
            return process.status() if process.is_running() else "dead"
        except psutil.NoSuchProcess:
            return "dead"


@functools.lru_cache(maxsize=4096)
def _encoded(entry: Entry) -> bytes:
    return str(entry).encode(errors="replace")[: _WORDS - 1] + b"\0"


def _namespace() -> str:
    """Containers and cloned machines may share a host name, and number their processes apart."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{boot.read().strip()}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return ""
