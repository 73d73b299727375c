"""A fast all-gather or all-reduce of one short row of floats from each rank, for BatchNorm's statistics.

BatchNorm needs two of these for each layer and step, so unlike `transport.py` this does no work in Python for each
rank. In return, the call's signature must fix the row's length.
"""

import struct

import numpy as np
import torch
from torch import Tensor

from trainkit.comm.calls import Call
from trainkit.comm.group import Group
from trainkit.comm.handshake import handshake_rows, require_equal, room

_RECORD = struct.Struct("<4q")  # a count, and whether the flag is set, the row is float64, and it is for NCCL


def _is_for_nccl(group: Group, row: Tensor) -> bool:
    return row.is_cuda and group.has_nccl


def _bytes_of(row: Tensor) -> bytes:
    """`numpy(force=True)` alone would wait for a GPU while it holds the GIL, and the watchdog couldn't run."""
    return row.cpu().numpy(force=True).tobytes()


class Rows:
    """Making it is the checked handshake. Every rank must then call the same one of its methods."""

    def __init__(self, group: Group, call: Call, row: Tensor, count: int, flag: bool) -> None:
        """`row` is flat, in float32 or float64."""
        self.group = group
        self.call = call
        self._row = row
        self._count = count
        is_for_nccl = _is_for_nccl(group, row)
        payload = _RECORD.pack(count, flag, row.dtype == torch.float64, is_for_nccl)
        if not is_for_nccl and _RECORD.size + row.nbytes <= room(group):
            payload += _bytes_of(row)
        if row.is_cuda:
            group.note_gpu_call(call)

        self._records = handshake_rows(group, call, payload)
        numbers = self._records[:, : _RECORD.size].view(np.int64)
        self._counts = numbers[:, 0]
        self.total, flags, doubles, for_nccl = numbers.sum(0).tolist()
        if 0 < doubles < group.size:
            dtypes = [torch.float64 if is_double else torch.float32 for is_double in numbers[:, 2]]
            require_equal(group, call, "the inputs' dtypes differ", dict(enumerate(dtypes)))
        self.any_flag = flags > 0
        self._has_arrived = len(payload) > _RECORD.size and not for_nccl
        self._over_nccl = for_nccl == group.size and group.launches_match  # see transport.py
        group.owes_tensors = not self._has_arrived
        if self._over_nccl:
            group.open_nccl(row.device)

    def stacked(self) -> tuple[Tensor, Tensor]:
        """All rows, and a column with each one's share of the total count."""
        row, total = self._row, max(self.total, 1)
        if self._over_nccl:
            both = self.group.stack_on_gpu(self.call, torch.constant_pad_nd(row, (0, 1), self._count / total))
            return both[:, :-1], both[:, -1:]
        rows = self._on_the_host()
        shares = (self._counts / total).astype(rows.dtype)[:, None]
        return torch.from_numpy(rows).to(row.device), torch.from_numpy(shares).to(row.device)

    def sum_if_flagged(self) -> Tensor | None:
        """With the same bits on all ranks; None if no rank has set its flag."""
        if not self.any_flag:
            self.group.owes_tensors = False
            return None
        if self._has_arrived:
            return torch.from_numpy(self._on_the_host().sum(0)).to(self._row.device)
        total = self._row.clone() if self._over_nccl else self._row.to("cpu", copy=True)
        self.group.all_reduce(self.call, total, "sum")
        return total.to(self._row.device)

    def _on_the_host(self) -> np.ndarray:
        dtype = np.float64 if self._row.dtype == torch.float64 else np.float32
        if self._has_arrived:
            return self._records[:, _RECORD.size :].view(dtype)
        own = _bytes_of(self._row)
        everyone = self.group.all_gather_bytes(self.call, own, [len(own)] * self.group.size)
        return np.frombuffer(bytearray().join(everyone), dtype).reshape(self.group.size, -1)
