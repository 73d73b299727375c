"""Moves tensors of any shapes between ranks, as raw bytes and without padding.

A handshake first tells every rank the dtypes and shapes that the others have. Small tensors come along in its
messages. Larger ones follow in a second round, over gloo or NCCL, straight into the memory where they belong.
"""

import ctypes
import mmap
import pickle
from collections.abc import Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from trainkit.comm.calls import Call
from trainkit.comm.group import Group, PeerBuffer
from trainkit.comm.handshake import handshake, room
from trainkit.device import CPU
from trainkit.errors import InputError

Note = TypeVar("Note")
_NBYTES, _ON_GPU = attrgetter("nbytes"), itemgetter(2)
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class Spec(NamedTuple):
    """All that the other ranks learn of a tensor before its bytes."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    on_gpu: bool
    needs_gradient: bool


Slot = tuple[int, int]  # one tensor of a transfer: its rank, and its position among that rank's


def is_plain(tensor: Tensor) -> bool:
    """Tell whether the tensor is no more than numbers in CPU or GPU memory."""
    return (
        tensor.layout == torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and not (tensor.is_quantized or tensor.is_nested)
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def require_plain(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(value).__name__}.")
    if not is_plain(value):
        raise InputError(f"{name} must be a dense, unquantised and unsharded tensor on the CPU or a GPU.")


def needs_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate a result. Touching it for the first time takes longer than the transfer, unless its pages are huge."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.nbytes >= 2**22 and tensor.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        to_next_page = -tensor.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(tensor.data_ptr() + to_next_page)
        length = ctypes.c_size_t(tensor.nbytes - to_next_page)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor


def dense(tensor: Tensor) -> Tensor:
    """Give the same values, in memory that holds just those, in order."""
    if tensor.requires_grad or tensor.is_conj() or tensor.is_neg() or not tensor.is_contiguous():
        tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    if not tensor.data_ptr():  # autograd's zero tensors have no memory
        return tensor.clone()
    return tensor


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class Transfer(Generic[Note]):
    """One checked handshake of a small `note` and the specs of `tensors`. `receive` then moves the tensors.

    Between the two, all ranks hold the same `notes` and `specs`, so they can all refuse the same clash. With
    `is_summand`, a large tensor of a virtual rank may arrive already added to the others.
    """

    def __init__(
        self, group: Group, call: Call, note: Note, tensors: Sequence[Tensor], is_summand: bool = False
    ) -> None:
        self.group = group
        self.call = call
        self.notes: list[Note] = []
        self.specs: list[list[Spec]] = []
        self._in_message: list[list[bytes] | None] = []  # by rank: its tensors' bytes, if they came with its message
        self._own = list(map(dense, tensors))
        self._gpu = next((tensor.device for tensor in tensors if tensor.is_cuda), None) if tensors else None
        if self._gpu:
            group.note_gpu_call(call)
        self._is_carried = group.carry(self._own, is_summand)
        self.any_on_gpu = False
        for theirs, specs, data in map(pickle.loads, handshake(group, call, self._payload(note, tensors))):
            self.notes.append(theirs)
            self.specs.append([Spec(_DTYPES[dtype], *rest) for dtype, *rest in specs] if specs else specs)
            self._in_message.append(data)
            self.any_on_gpu = self.any_on_gpu or any(map(_ON_GPU, specs))
        self.has_arrived = group.size == 1 or self._is_carried or None not in self._in_message
        group.owes_tensors = not self.has_arrived
        # Where some ranks have launched more of DDP's buckets than others, one more NCCL call would come in a
        # different order on each, which can deadlock. The tensors then go by way of the host.
        self.over_nccl = self.any_on_gpu and group.has_nccl and group.launches_match
        if self.over_nccl:
            group.open_nccl(self.device(on_gpu=True))

    def _payload(self, note: Note, tensors: Sequence[Tensor]) -> bytes:
        """Pickle the note, the specs, and the tensors' bytes if they fit. Plain tuples pickle faster than records."""
        specs = [(str(tensor.dtype), tuple(tensor.shape), tensor.is_cuda, needs_gradient(tensor)) for tensor in tensors]
        stays_on_gpu = self._gpu is not None and (self.group.has_nccl or self.group.size == 1)
        if not (stays_on_gpu or self._is_carried) and sum(map(_NBYTES, self._own)) <= room(self.group):
            data = [ctypes.string_at(tensor.data_ptr(), tensor.nbytes) for tensor in map(Tensor.cpu, self._own)]
            payload = pickle.dumps((note, specs, data))
            if len(payload) <= room(self.group) or not any(data):
                return payload
        return pickle.dumps((note, specs, None))

    def device(self, on_gpu: bool) -> torch.device:
        """Say where a tensor belongs on this rank."""
        if not on_gpu:
            return CPU
        return self._gpu or self.group.arrival_gpu()

    def receive(
        self, dst: int | None = None, src: int | None = None, into: Mapping[Slot, Tensor] | None = None
    ) -> list[list[Tensor]]:
        """Give each rank's tensors. This rank's own are not copies; ranks other than `dst` get no others.

        `src` says that only that rank has any. `into` offers contiguous memory, which is used where it is on the
        device that the bytes arrive on.
        """
        if self._is_carried:
            return [[tensor.clone() for tensor in tensors] for tensors in self.group.carried]
        received: list[list[Tensor]] = []
        incoming: list[PeerBuffer] = []
        for rank, in_message in enumerate(self._in_message):
            if rank == self.group.rank:
                tensors = self._own
            elif dst not in (None, self.group.rank):
                tensors = []
            else:
                tensors = self._memory_for(rank, into or {})
                if in_message is None:
                    incoming += [PeerBuffer(rank, as_bytes(tensor)) for tensor in tensors if tensor.numel()]
                else:
                    for tensor, data in zip(tensors, in_message):
                        ctypes.memmove(tensor.data_ptr(), data, len(data))
            received.append(tensors)
        if not self.has_arrived:
            self._move(incoming, dst, src)
        if self.over_nccl or not self.any_on_gpu:
            return received
        return [
            [tensor.to(self.device(spec.on_gpu)) for tensor, spec in zip(tensors, specs)]
            for tensors, specs in zip(received, self.specs)
        ]

    def _memory_for(self, rank: int, offered: Mapping[Slot, Tensor]) -> list[Tensor]:
        tensors = []
        for position, spec in enumerate(self.specs[rank]):
            device = self.device(spec.on_gpu and self.over_nccl)
            tensor = offered.get((rank, position))
            if tensor is None or tensor.device != device:
                tensor = empty(spec.shape, spec.dtype, device)
            tensors.append(tensor)
        return tensors

    def _move(self, incoming: list[PeerBuffer], dst: int | None, src: int | None) -> None:
        group = self.group
        outgoing = []
        if self._in_message[group.rank] is None:
            outgoing = [as_bytes(tensor if self.over_nccl else tensor.cpu()) for tensor in self._own if tensor.numel()]
        if src is not None:
            for data in outgoing or [buffer.data for buffer in incoming]:
                group.broadcast(self.call, data, src)
        elif dst is None and self.over_nccl and len(outgoing) == 1 and self._is_one_equal_tensor_each():
            outputs = [buffer.data for buffer in incoming]
            outputs.insert(group.rank, torch.empty_like(outgoing[0]))
            group.all_gather_on_gpu(self.call, outputs, outgoing[0])
        else:
            peers = [rank for rank in range(group.size) if rank != group.rank and dst in (None, rank)]
            group.transfer(self.call, [PeerBuffer(peer, data) for peer in peers for data in outgoing], incoming)

    def _is_one_equal_tensor_each(self) -> bool:
        return len(self.specs[0]) == 1 and all(specs == self.specs[0] for specs in self.specs)
