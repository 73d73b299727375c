"""`SharedDataset`: one copy of the samples on each machine."""

import array
import io
import mmap
import operator
import os
import pickle
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

import torch
from torch.utils.data import Dataset

from trainkit.comm import world
from trainkit.comm.calls import Call
from trainkit.comm.exchange import require_equal, share, shared_errors
from trainkit.comm.objects import machine_leaders
from trainkit.comm.parcels import as_bytes, dense, is_plain
from trainkit.data import seeds
from trainkit.errors import InputError


class SharedDataset(Dataset):
    """Calls `build()` once per machine. All ranks and workers there read one copy of the samples that it yields.

    Every rank must construct it, and `build` must hold no collective. Each read returns a fresh copy of the
    sample. The samples lie pickled in an anonymous memory file, which needs no room in /dev/shm and goes with
    the last process, however that ends. Outside Linux, each rank builds a copy of its own.
    """

    def __init__(self, build: Callable[[], Iterable[Any]]) -> None:
        call, rank = Call("SharedDataset"), world.link().rank
        leader = machine_leaders(call)[rank] if hasattr(os, "memfd_create") else rank
        self._file: BinaryIO
        with shared_errors(call), seeds.borrowed():  # or the building rank's later draws would differ
            built = self._build(build) if rank == leader else None
        everyone = share(call, built)
        counts = {other: f"{entry[1]} samples" for other, entry in enumerate(everyone) if entry}
        require_equal(call, "build() gave the machines different data", counts, "All machines need the same files.")
        with shared_errors(call):
            if built is None:
                self.__setstate__(everyone[leader][0])  # type: ignore[index]
        share(call, None)  # the leader's file must stay open until all have it

    def _build(self, build: Callable[[], Iterable[Any]]) -> tuple[str, int]:
        """The file holds the samples, then where each begins and the last ends, then their number."""
        file = open(os.memfd_create("trainkit"), "w+b") if hasattr(os, "memfd_create") else io.BytesIO()  # noqa: SIM115
        offsets = array.array("q", [0])
        for number, sample in enumerate(build()):
            try:
                _Pickler(file, 4).dump(sample)
            except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
                raise InputError(f"SharedDataset: sample {number} can't be pickled ({error}).") from error
            offsets.append(file.tell())
        file.write(offsets.tobytes() + array.array("q", [len(offsets) - 1]).tobytes())
        file.flush()
        self._adopt(file)
        return self._address(), len(self)

    def _address(self) -> str:
        if isinstance(self._file, io.BytesIO):
            return ""
        return f"/proc/{os.getpid()}/fd/{self._file.fileno()}"

    def _adopt(self, file: Any) -> None:
        self._file = file
        self._data = (
            file.getbuffer()
            if isinstance(file, io.BytesIO)
            else memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        )
        count = self._data[-8:].cast("q")[0]
        self._offsets = self._data[-8 * (count + 2) : -8].cast("q")

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, position: int) -> Any:
        position = range(len(self))[operator.index(position)]
        return pickle.loads(self._data[self._offsets[position] : self._offsets[position + 1]])

    def __getstate__(self) -> Any:
        """A spawned worker opens this process's file."""
        return self._file.getvalue() if isinstance(self._file, io.BytesIO) else self._address()

    def __setstate__(self, state: Any) -> None:
        self._adopt(io.BytesIO(state) if isinstance(state, bytes) else open(state, "rb"))  # noqa: SIM115

    def __del__(self) -> None:
        if hasattr(self, "_file") and not isinstance(self._file, io.BytesIO):
            self._file.close()


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        """A tensor's own pickle is slow to read, and holds all the storage that it is a view of."""
        if type(obj) is not torch.Tensor or not is_plain(obj) or not obj.numel():
            return NotImplemented
        return _tensor, (as_bytes(dense(obj.cpu())).numpy(), obj.dtype, tuple(obj.shape))


def _tensor(data: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).view(shape)
