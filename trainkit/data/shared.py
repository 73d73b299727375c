"""`SharedDataset` keeps one copy of a data set's samples on each machine.

A Python list of samples is copied by every rank, and again by every forked worker that touches it. Here one rank
pickles the samples into a file in memory, and all other processes on the machine map that file.
"""

import array
import io
import mmap
import operator
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO, NamedTuple

import torch
from torch.utils.data import Dataset

from trainkit import compat, world
from trainkit.collectives.objects import machine_leader
from trainkit.collectives.pickling import by_value
from trainkit.comm.calls import Call
from trainkit.comm.group import Group
from trainkit.comm.handshake import all_gather_values, handshake, require_equal, shared_errors
from trainkit.comm.transport import is_plain
from trainkit.data import rng
from trainkit.errors import InputError


class _Built(NamedTuple):
    address: str  # at which the machine's other ranks open the file
    samples: int


class _FailedElsewhere(BaseException):
    """Carries another machine's error, which all ranks have, out through `build`."""


_HAS_MEMORY_FILES = sys.platform == "linux"
_WORD = 8  # bytes of an offset
_SIGN_OF_LIFE = 0.5  # seconds between those that a build gives
_CALL, _AT_WORK = Call("SharedDataset"), "at work"
_building: list[tuple[Group, float]] = []  # the group that waits for this rank's build, and when it last heard of it


class SharedDataset(Dataset):
    """Calls `build()` once per machine. All ranks and workers there read one copy of the samples that it yields.

    Every rank must construct it, and `build` must hold no collective. Each read returns a fresh copy of the
    sample. The samples lie pickled in an anonymous memory file, which needs no room in /dev/shm and goes with
    the last process, however that ends. Outside Linux, each rank builds a copy of its own.
    """

    def __init__(self, build: Callable[[], Iterable[object]]) -> None:
        group, call = world.group(), _CALL
        leader = machine_leader(group, call) if _HAS_MEMORY_FILES else group.rank
        _building.append((group, time.monotonic()))
        try:
            with shared_errors(group, call), rng.borrowed():  # or the building rank's later draws would differ
                built = self._build(build) if group.rank == leader else None
        except _FailedElsewhere as failure:
            raise failure.args[0] from None
        finally:
            _building.pop()
        while _AT_WORK in (results := all_gather_values(group, call, built)):
            pass
        by_rank = {rank: each for rank, each in enumerate(results) if each}
        counts = {rank: f"{each.samples} samples" for rank, each in by_rank.items()}
        require_equal(
            group, call, "build() gave the machines different data", counts, "All machines need the same files."
        )
        with shared_errors(group, call):
            if built is None:
                self.__setstate__(by_rank[leader].address)
        handshake(group, call)  # the leader's file must stay open until all have it

    @staticmethod
    def keep_waiting() -> None:
        """Tell the other ranks that `build` is getting on, so that their timeout starts anew. Each sample does so."""
        if _building and time.monotonic() - _building[-1][1] > _SIGN_OF_LIFE:
            try:
                all_gather_values(_building[-1][0], _CALL, _AT_WORK)
            except Exception as error:
                raise _FailedElsewhere(error) from None
            _building[-1] = (_building[-1][0], time.monotonic())

    def _build(self, build: Callable[[], Iterable[object]]) -> _Built:
        """Write a file with the samples, then where each begins and the last ends, then their number."""
        file = open(compat.memory_file("trainkit"), "w+b") if _HAS_MEMORY_FILES else io.BytesIO()  # noqa: SIM115
        offsets = array.array("q", [0])
        for number, sample in enumerate(build()):
            self.keep_waiting()
            try:
                _Pickler(file, 4).dump(sample)
            except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
                raise InputError(f"SharedDataset: sample {number} can't be pickled ({error}).") from error
            offsets.append(file.tell())
        count = array.array("q", [len(offsets) - 1])
        file.write(offsets.tobytes() + count.tobytes())
        file.flush()
        self._adopt(file)
        return _Built(self._address(), len(self))

    def _address(self) -> str:
        if isinstance(self._file, io.BytesIO):
            return ""
        return f"/proc/{os.getpid()}/fd/{self._file.fileno()}"

    def _adopt(self, file: BinaryIO) -> None:
        self._file: BinaryIO = file
        if isinstance(file, io.BytesIO):
            self._data = memoryview(file.getvalue())
        else:
            self._data = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        count = self._data[-_WORD:].cast("q")[0]
        self._offsets = self._data[-_WORD * (count + 2) : -_WORD].cast("q")

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, position: int) -> Any:
        position = range(len(self))[operator.index(position)]
        return pickle.loads(self._data[self._offsets[position] : self._offsets[position + 1]])

    def __getstate__(self) -> bytes | str:
        """Give the address at which a spawned worker opens this process's file, or else the bytes."""
        return self._file.getvalue() if isinstance(self._file, io.BytesIO) else self._address()

    def __setstate__(self, state: bytes | str) -> None:
        self._adopt(io.BytesIO(state) if isinstance(state, bytes) else open(state, "rb"))  # noqa: SIM115

    def __del__(self) -> None:
        if hasattr(self, "_file") and not isinstance(self._file, io.BytesIO):
            self._file.close()


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: object) -> Any:
        # A rank that read a GPU's tensor would open this rank's GPU. A Parameter comes here again, as its data.
        if isinstance(obj, torch.Tensor) and obj.is_cuda and not isinstance(obj, torch.nn.Parameter):
            return _same, (obj.to("cpu"),)
        return by_value(obj) if type(obj) is torch.Tensor and is_plain(obj) else NotImplemented


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
