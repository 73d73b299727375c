"""A fast all-gather or all-reduce of one short row of floats from each rank, for BatchNorm's statistics.

BatchNorm needs two of these for each layer and step, so unlike `transport.py` this does no work in Python for each
rank, and calls torch as seldom as it can. In return, the call's signature must fix the row's length.
"""

import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trainkit.comm.calls import Call
from trainkit.comm.group import Group
from trainkit.comm.handshake import handshake_rows, require_equal, room

_RECORD = struct.Struct("<4q")  # a count, and whether the flag is set, the row is float64, and it is for NCCL


def _is_for_nccl(group: Group, part: Tensor) -> bool:
    return part.is_cuda and group.has_nccl


class Rows:
    """Making it is the checked handshake. Every rank must then call the same one of its methods."""

    def __init__(self, group: Group, call: Call, parts: Sequence[Tensor], count: int, flag: bool) -> None:
        """Announce a row of the `parts` end to end. They are of one shape, and in float32 or float64."""
        self.group = group
        self.call = call
        self._parts = parts
        self._count = count
        first = parts[0]
        is_for_nccl = _is_for_nccl(group, first)
        payload = _RECORD.pack(count, flag, first.dtype == torch.float64, is_for_nccl)
        if not is_for_nccl and _RECORD.size + len(parts) * first.nbytes <= room(group):
            payload += self._own_bytes()
        if first.is_cuda:
            group.note_gpu_call(call)

        self._records = handshake_rows(group, call, payload)
        self._numbers = self._records[:, : _RECORD.size].view(np.int64)
        self.total, flags, doubles, for_nccl = np.add.reduce(self._numbers).tolist()
        if 0 < doubles < group.size:
            dtypes = [torch.float64 if is_double else torch.float32 for is_double in self._numbers[:, 2]]
            require_equal(group, call, "the inputs' dtypes differ", dict(enumerate(dtypes)))
        self.any_flag = flags > 0
        self._has_arrived = len(payload) > _RECORD.size and not for_nccl
        self._over_nccl = for_nccl == group.size and group.launches_match  # see transport.py
        group.owes_tensors = not self._has_arrived
        if self._over_nccl:
            group.open_nccl(first.device)

    def stacked(self) -> Sequence[Tensor]:
        """Give each flat part with a row for each rank, and then a column with each rank's share of the count."""
        first, total = self._parts[0], max(self.total, 1)
        if self._over_nccl:
            own = torch.cat([*self._parts, first.new_full((1,), self._count / total)])
            table = self.group.stack_on_gpu(self.call, own)
        else:
            rows = self._on_the_host()
            shares = (self._numbers[:, :1] / total).astype(rows.dtype)
            table = torch.from_numpy(np.concatenate([rows, shares], 1)).to(first.device)
        return table.split_with_sizes([*[first.numel()] * len(self._parts), 1], 1)

    def sum_if_flagged(self) -> Tensor | None:
        """Sum a row of one part, perhaps in place, to the same bits on all ranks. It is None if no flag is set."""
        (own,) = self._parts
        if not self.any_flag:
            self.group.owes_tensors = False
            return None
        if self._has_arrived:
            return torch.from_numpy(self._on_the_host().sum(0).reshape(own.shape)).to(own.device)
        total = own if self._over_nccl else own.cpu()
        self.group.all_reduce(self.call, total, "sum")
        return total if self._over_nccl else total.to(own.device)

    def _own_bytes(self) -> bytes:
        """Copy the row to the host. `numpy(force=True)` alone would hold the GIL meanwhile, and stop the watchdog."""
        return b"".join([part.cpu().numpy(force=True).tobytes() for part in self._parts])

    def _on_the_host(self) -> np.ndarray:
        dtype = np.float64 if self._parts[0].dtype == torch.float64 else np.float32
        if self._has_arrived:
            return self._records[:, _RECORD.size :].view(dtype)
        own = self._own_bytes()
        everyone = self.group.all_gather_bytes(self.call, own, [len(own)] * self.group.size)
        return np.frombuffer(bytearray().join(everyone), dtype).reshape(self.group.size, -1)
