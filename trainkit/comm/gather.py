"""`gather`: what one process would hold for the whole batch."""

import functools
import pickle
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_sequence

from trainkit.comm import world
from trainkit.comm.calls import Call, user_line
from trainkit.comm.combine import attach
from trainkit.comm.compat import uncompiled
from trainkit.comm.exchange import require_equal, shared_errors
from trainkit.comm.objects import require_rank
from trainkit.comm.outline import Outline, Place, Places, Planner, SparseRows, all_keys, name
from trainkit.comm.packing import Packed, pack, unpack
from trainkit.comm.reduce import Index, as_index
from trainkit.comm.scope import scope
from trainkit.comm.wire import Shipment, Slot, Spec, empty
from trainkit.errors import InputError, name_ranks
from trainkit.tree import Path, Tree, rebuild

_SAME_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NOTHING_PICKLED = b""

Region = tuple[Any, ...]  # an index into a joined tensor: the rows, then a slice for each further dimension


class _Note(NamedTuple):
    """What a rank says beside its tensors: first the raw leaves, then those of `Packed`, in the order of its fields."""

    places: dict[Path, tuple[Any, ...]]  # plain tuples, which pickle several times as fast as records
    positions: list[int] | None  # its `index`
    pad: str
    stream: bytes | None
    leaves: int  # how many raw ones
    buffers: int


@uncompiled
def gather(tree: Tree, *, index: Index | None = None, dst: int | None = None, pad: float | None = None) -> Tree:
    """Join the ranks' trees: tensors and arrays on dim 0, with gradients; lists end to end; structures by field.

    Anything else becomes a list with one entry per rank. None, an empty value or a missing key adds nothing.
    Every rank must call it, from any line. Rows come in rank order, or ascend by `index`, the data set position
    of each of this rank's rows. With `dst` only that rank receives, without gradients; the others get None.
    `pad` is the fill value for tensors whose later dimensions differ.
    """
    group = world.group()
    call = Call("gather" if dst is None else f"gather(dst={dst})", user_line())
    with torch.set_grad_enabled(torch.is_grad_enabled() and dst is None):
        with shared_errors(group, call):
            if dst is not None:
                require_rank(group, dst, "dst")
            if pad is not None and not isinstance(pad, (int, float, complex, np.number)):
                raise InputError(f"pad must be a number, not {pad!r}.")
            is_filler = scope.is_filler()
            positions: list[int] | None = None
            if index is not None:
                positions = [] if is_filler else as_index(index).tolist()
            outline = Outline(tree, None if positions is None else len(positions), is_filler)
            packed = _pack(outline)
        places = {path: tuple(place) for path, place in outline.places.items()}
        note = _Note(places, positions, str(pad), packed.stream, len(outline.tensors), len(packed.buffers))
        shipment = Shipment(group, call, tuple(note), [*outline.tensors, *packed.buffers, *packed.with_gradients])
        return _Join(shipment, outline, packed, pad).result(dst)


def _pack(outline: Outline) -> Packed:
    try:
        pickle.dumps(list(outline.places))
    except Exception as error:
        raise InputError(f"a key of the tree can't be pickled ({error}).") from error
    if not outline.pickled:
        return Packed(_NOTHING_PICKLED, [], [])
    try:
        return pack(outline.pickled, "tree", torch.is_grad_enabled())
    except InputError:
        for path, value in outline.pickled.items():  # again, one by one, for the exact name
            pack(value[0] if outline.places[path].kind == "object" else value, name(path))
        raise


class _Join:
    """The second half of `gather`, once every rank has every outline."""

    def __init__(self, shipment: Shipment[tuple[Any, ...]], outline: Outline, packed: Packed, pad: Any) -> None:
        self.shipment = shipment
        self.group = shipment.group
        self.call = shipment.call
        self.own = outline
        self.own_packed = packed
        self.pad = pad
        self.notes = [_Note(*note) for note in shipment.notes]
        self.outlines = [{path: Place(*place) for path, place in note.places.items()} for note in self.notes]
        require_equal(self.call, "pad differs", {rank: note.pad for rank, note in enumerate(self.notes)})

        self.order: Tensor | None = None  # the joined rows by ascending index, unless rank order gives that
        self.rows_of: dict[int, Tensor] = {}  # then: where each rank's rows go
        if any(note.positions is not None for note in self.notes):
            self._sort_by_index()
        indexed = [rank for rank, note in enumerate(self.notes) if note.positions]
        self.plan = Planner(self.call, self.outlines, indexed, can_pad=pad is not None).plan()
        self.raw = {path: places for path, places in self.plan.items() if _first(places).position is not None}
        if pad is not None:
            self._check_pad()

    def _sort_by_index(self) -> None:
        lacking = [
            rank
            for rank, outline in enumerate(self.outlines)
            if self.notes[rank].positions is None and any(place.rows for place in outline.values())
        ]
        if lacking:
            raise InputError(f"{self.call.label}: index is missing on {name_ranks(lacking)}. Pass it on every rank.")
        indices = [note.positions or [] for note in self.notes]
        joined = torch.tensor([position for index in indices for position in index], dtype=torch.int64)
        if (joined[1:] < joined[:-1]).any():
            self.order = joined.argsort(stable=True)
            self.rows_of = dict(enumerate(self.order.argsort().split(list(map(len, indices)))))

    def _check_pad(self) -> None:
        for path, places in self.raw.items():
            dtype = self._dtype(places)
            if dtype.is_floating_point or dtype.is_complex or not _needs_padding(places):
                continue
            if torch.tensor(self.pad).to(dtype).item() != self.pad:
                raise InputError(f"{self.call.label}: pad={self.pad} isn't a value of {name(path)}, which is {dtype}.")

    def _specs(self, places: Places) -> list[Spec]:
        return [self.shipment.specs[rank][position] for rank, position in _slots(places)]

    def _dtype(self, places: Places) -> torch.dtype:
        return functools.reduce(torch.promote_types, {spec.dtype for spec in self._specs(places)})

    def _layout(self, places: Places) -> tuple[tuple[int, ...], dict[int, Region]]:
        """The joined shape, and the part of it that each rank fills."""
        regions, rows = {}, 0
        for rank, place in places.items():
            own_rows = self.rows_of.get(rank, slice(rows, rows + place.rows))
            regions[rank] = (own_rows, *map(slice, place.row_shape))
            rows += place.rows
        row_shape = map(max, zip(*(place.row_shape for place in places.values())))
        return (rows, *row_shape), regions

    def result(self, dst: int | None) -> Tree:
        if dst not in (None, self.group.rank):
            self.shipment.receive(dst)
            return None
        # Allocate the results first, so that rows arrive in their place and are never copied again.
        self.outputs: dict[Path, tuple[Tensor, dict[int, Region]]] = {}
        self.offered: dict[Slot, Tensor] = {}
        for path, places in self.raw.items():
            self._allocate(path, places)
        self.received = self.shipment.receive(dst, into=self.offered)
        self.pickled = self._unpickle()
        return self._build(())

    def _allocate(self, path: Path, places: Places) -> None:
        specs = self._specs(places)
        shape, regions = self._layout(places)
        output = empty(shape, self._dtype(places), self.shipment.device(any(spec.on_gpu for spec in specs)))
        if _needs_padding(places):
            output.fill_(self.pad)
        self.outputs[path] = output, regions
        for slot, spec in zip(_slots(places), specs):
            if self.order is None and spec.shape[1:] == shape[1:] and spec.dtype == output.dtype:
                own_rows = regions[slot.rank][0]
                self.offered[slot] = output[own_rows]

    def _unpickle(self) -> list[dict[Path, Tree]]:
        """Each rank's lists and objects."""
        packs = []
        for note, tensors in zip(self.notes, self.received):
            end = note.leaves + note.buffers
            packs.append(Packed(note.stream, tensors[note.leaves : end], tensors[end:]))
        with_gradients = [packed.with_gradients for packed in packs]
        for dtype in dict.fromkeys(tensor.dtype for tensors in with_gradients for tensor in tensors):
            self._attach_listed(with_gradients, dtype)
        return [
            {} if packed.stream == _NOTHING_PICKLED else unpack(packed, copy=rank == self.group.rank)
            for rank, packed in enumerate(packs)
        ]

    def _attach_listed(self, by_rank: list[list[Tensor]], dtype: torch.dtype) -> None:
        """Give the tensors of one dtype that came inside lists and objects one backward pass, in place in `by_rank`."""
        arrived = {
            Slot(rank, position): tensor
            for rank, tensors in enumerate(by_rank)
            for position, tensor in enumerate(tensors)
            if tensor.dtype == dtype
        }
        device = self.shipment.device(any(tensor.is_cuda for tensor in arrived.values()))
        joined = _end_to_end(list(arrived.values()), device)

        own = [tensor for tensor in self.own_packed.with_gradients if tensor.dtype == dtype]
        start = sum(tensor.numel() for slot, tensor in arrived.items() if slot.rank < self.group.rank)
        region = (slice(start, start + sum(tensor.numel() for tensor in own)),)
        joined = self._attach(f"lists of {dtype}", joined, _end_to_end(own, device) if own else None, region)

        pieces = joined.split([tensor.numel() for tensor in arrived.values()])
        for (slot, tensor), piece in zip(arrived.items(), pieces):
            by_rank[slot.rank][slot.position] = piece.view(tensor.shape).to(tensor.device, copy=True)

    def _attach(self, what: str, joined: Tensor, own: Tensor | None, region: Region) -> Tensor:
        call = Call(f"gather of {what}", self.call.site)
        return attach(self.group, call, joined, own, lambda gradient: gradient[region])

    def _build(self, path: Path) -> Tree:
        places = self.plan.get(path)
        if not places:
            return None
        first = _first(places)
        if first.keys is not None:
            return self._structure(path, places)
        if path in self.raw:
            joined = self._tensor(path, places)
            return joined.numpy() if first.kind == "array" else joined
        parts = {rank: self.pickled[rank][path] for rank in places}
        if first.kind == "array":
            return self._array(parts, places)
        if first.kind.startswith("sparse"):
            return self._sparse(parts, places)
        items = [item for part in parts.values() for item in part]
        if self.order is not None:
            items = [items[position] for position in self.order.tolist()]
        if first.kind == "PackedSequence" and items:
            return pack_sequence(items, enforce_sorted=False)
        return items

    def _structure(self, path: Path, places: Places) -> Tree:
        values = {key: self._build((*path, key)) for key in all_keys(places)}
        if self.group.rank in places:
            like = self.own.structures[path]
            return rebuild(type(like), values, like)
        return rebuild(pickle.loads(_first(places).pickled_type or b""), values)

    def _tensor(self, path: Path, places: Places) -> Tensor:
        output, regions = self.outputs[path]
        bits = _SAME_WIDTH.get(output.itemsize, output.dtype)  # indexing lacks some dtypes, such as uint16
        for slot in _slots(places):
            part = self.received[slot.rank][slot.position]
            if part is not self.offered.get(slot):
                output.view(bits)[regions[slot.rank]] = part.to(output.device, output.dtype).view(bits)

        # The ranks whose tensor is empty count too: DDP waits for their gradients.
        present = {rank: outline[path] for rank, outline in enumerate(self.outlines) if path in outline}
        is_wanted = any(spec.needs_gradient for spec in self._specs(present))
        if not is_wanted or not (output.is_floating_point() or output.is_complex()):
            return output
        position = self.own.places[path].position if path in self.own.places else None
        own = None if position is None else self.own.tensors[position]
        return self._attach(name(path), output, own, regions.get(self.group.rank, ()))

    def _array(self, parts: dict[int, np.ndarray], places: Places) -> np.ndarray:
        """An array that torch can't hold, such as one of text."""
        shape, regions = self._layout(places)
        widest = np.concatenate([part.ravel()[:0] for part in parts.values()]).dtype
        output = np.zeros(shape, widest)
        if _needs_padding(places):
            output[...] = self.pad
        for rank, (rows, *rest) in regions.items():
            if isinstance(rows, Tensor):
                rows = rows.numpy()
            output[(rows, *rest)] = parts[rank]
        return output

    def _sparse(self, parts: dict[int, SparseRows], places: Places) -> Tensor:
        shape, regions = self._layout(places)
        all_indices, all_values = [], []
        for rank, (indices, values, _) in parts.items():
            if not places[rank].rows:  # a filler's
                indices, values = indices[:, :0], values[:0]
            new_rows = torch.arange(shape[0])[regions[rank][0]].to(indices.device)
            all_indices.append(torch.cat([new_rows[indices[:1]], indices[1:]]))
            all_values.append(values)
        joined = torch.sparse_coo_tensor(
            torch.cat(all_indices, 1), torch.cat(all_values), shape, check_invariants=False
        )
        joined = joined.coalesce()
        return joined.to_sparse_csr() if all(part.was_csr for part in parts.values()) else joined


def _first(places: Places) -> Place:
    return next(iter(places.values()))


def _slots(places: Places) -> list[Slot]:
    return [Slot(rank, place.position) for rank, place in places.items() if place.position is not None]


def _needs_padding(places: Places) -> bool:
    return len({place.row_shape for place in places.values()}) > 1


def _end_to_end(tensors: list[Tensor], device: torch.device) -> Tensor:
    return torch.cat([tensor.flatten().to(device) for tensor in tensors])
