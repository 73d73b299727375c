"""Tensors between ranks as raw bytes: inside the frame where they fit, else straight into their destination."""

import ctypes
import mmap
import pickle
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainkit.comm import world
from trainkit.comm.calls import Call
from trainkit.comm.exchange import HEADER, exchange
from trainkit.comm.link import Transfers
from trainkit.errors import InputError

_HEAD = struct.Struct("<I?")  # the length of the pickled part, and whether the tensors' bytes follow it
_CPU = torch.device("cpu")
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class Spec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    on_gpu: bool


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is no more than numbers in CPU or GPU memory."""
    return (
        tensor.layout == torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and not (tensor.is_quantized or tensor.is_nested)
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def require_plain(value: Any, name: str) -> None:
    if not isinstance(value, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(value).__name__}.")
    if not is_plain(value):
        raise InputError(f"{name} must be a dense, unquantised and unsharded tensor on the CPU or a GPU.")


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Memory for a result. Touching it for the first time takes longer than the transfer, unless its pages are huge."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.nbytes >= 2**22 and tensor.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(tensor.nbytes - skip)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor


def dense(tensor: Tensor) -> Tensor:
    if tensor.requires_grad or tensor.is_conj() or tensor.is_neg() or not tensor.is_contiguous():
        tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return tensor if tensor.data_ptr() else tensor.clone()  # autograd's zero tensors have no memory


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class Parcels:
    """One checked exchange of a small `note` and a description of `tensors`. `receive` then moves them.

    Between the two, all ranks hold the same `notes` and `specs`, so they can all refuse the same clash.
    """

    def __init__(self, call: Call, note: Any, tensors: Sequence[Tensor]) -> None:
        self.call, self.link = call, world.link()
        self._gpu = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
        head = pickle.dumps((note, [(str(t.dtype), tuple(t.shape), t.is_cuda) for t in tensors]))
        self._own = [dense(tensor) for tensor in tensors]
        self._outgoing = (
            [t.cpu() for t in self._own] if self._gpu and self.link.size > 1 and not self.link.has_nccl else self._own
        )
        room = self.link.frame_size - HEADER.size - _HEAD.size - len(head)
        inline = all(t.is_cpu for t in self._outgoing) and sum(t.nbytes for t in self._outgoing) <= max(room, 0)
        raw = [ctypes.string_at(t.data_ptr(), t.nbytes) for t in self._outgoing] if inline else []

        self.notes: list[Any] = []
        self.specs: list[list[Spec]] = []
        self._inline: list[bytes | None] = []
        for payload in exchange(call, b"".join([_HEAD.pack(len(head), inline), head, *raw])):
            length, inline = _HEAD.unpack_from(payload)
            note, specs = pickle.loads(payload[_HEAD.size : _HEAD.size + length])
            self.notes.append(note)
            self.specs.append([Spec(_DTYPES[dtype], shape, on_gpu) for dtype, shape, on_gpu in specs])
            self._inline.append(payload[_HEAD.size + length :] if inline else None)

    @property
    def arrived(self) -> bool:
        """Whether all tensors came with the frames."""
        return self.link.size == 1 or None not in self._inline

    def device(self, on_gpu: bool) -> torch.device:
        return (self._gpu or world.gpu()) if on_gpu else _CPU

    def receive(
        self, dst: int | None = None, src: int | None = None, into: Mapping[tuple[int, int], Tensor] | None = None
    ) -> list[list[Tensor]]:
        """Each rank's tensors. This rank's own are not copies; ranks other than `dst` get no others.

        `src` says that only that rank has any. `into` offers contiguous memory for (rank, position); it is
        used where it is on the device that the bytes arrive on.
        """
        link, result, receives = self.link, [], []
        for rank, (specs, inline) in enumerate(zip(self.specs, self._inline)):
            if rank == link.rank or dst not in (None, link.rank):
                result.append(self._own if rank == link.rank else [])
                continue
            tensors, offset = [], 0
            for position, spec in enumerate(specs):
                device = self.device(spec.on_gpu and link.has_nccl)
                tensor = into.get((rank, position)) if into else None
                if tensor is None or tensor.device != device:
                    tensor = empty(spec.shape, spec.dtype, device)
                if inline is not None:
                    data = inline[offset : offset + tensor.nbytes]
                    ctypes.memmove(tensor.data_ptr(), data, len(data))
                    offset += len(data)
                elif tensor.numel():
                    receives.append((rank, as_bytes(tensor)))
                tensors.append(tensor)
            result.append(tensors)
        if not self.arrived:
            self._move(receives, dst, src)
        return [
            [t.to(self.device(True)) if spec.on_gpu and t.is_cpu else t for t, spec in zip(tensors, specs)]
            for tensors, specs in zip(result, self.specs)
        ]

    def _move(self, receives: Transfers, dst: int | None, src: int | None) -> None:
        link = self.link
        mine = [as_bytes(t) for t in self._outgoing if t.numel()] if self._inline[link.rank] is None else []
        over_nccl = link.has_nccl and any(spec.on_gpu for specs in self.specs for spec in specs)
        if over_nccl:
            link.nccl(self.device(True))
        if src is not None:
            for data in mine or [data for _, data in receives]:
                link.broadcast(self.call, data, src)
        elif (
            over_nccl and dst is None and len(mine) == 1 and all(len(s) == 1 and s == self.specs[0] for s in self.specs)
        ):
            outputs = [data for _, data in receives]
            outputs.insert(link.rank, torch.empty_like(mine[0]))
            link.all_gather_on_gpu(self.call, outputs, mine[0])
        else:
            targets = [rank for rank in range(link.size) if rank != link.rank and dst in (None, rank)]
            link.transfer(self.call, [(rank, data) for rank in targets for data in mine], receives)
