"""`gather`: what one process would hold for the whole batch."""

import math
import pickle
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.comm import step, world
from trainkit.comm.calls import Call, user_line
from trainkit.comm.combine import attach
from trainkit.comm.compat import uncompiled
from trainkit.comm.exchange import prefix, require_equal, shared_errors
from trainkit.comm.objects import require_rank
from trainkit.comm.outline import Node, Outline, Path, agree, name
from trainkit.comm.packing import Packed, pack, unpack
from trainkit.comm.parcels import Parcels, empty
from trainkit.comm.reduce import as_index
from trainkit.errors import InputError, name_ranks
from trainkit.tree import rebuild

_SAME_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@uncompiled
def gather(tree: Any, *, index: Any = None, dst: int | None = None, pad: float | None = None) -> Any:
    """Join the ranks' trees: tensors and arrays on dim 0, with gradients; lists end to end; structures by field.

    Anything else becomes a list with one entry per rank. None, an empty value or a missing key adds nothing.
    Every rank must call it, from any line. Rows come in rank order, or ascend by `index`, the data set position
    of each of this rank's rows. With `dst` only that rank receives, without gradients; the others get None.
    `pad` is the fill value for tensors whose later dimensions differ.
    """
    call = Call("gather" if dst is None else f"gather(dst={dst})", user_line())
    with torch.set_grad_enabled(torch.is_grad_enabled() and dst is None):
        with shared_errors(call):
            if dst is not None:
                require_rank(dst, "dst")
            if pad is not None and not isinstance(pad, (int, float, complex, np.number)):
                raise InputError(f"pad must be a number, not {pad!r}.")
            filler = step.is_filler()
            positions = None if index is None else [] if filler else as_index(index).tolist()
            outline = Outline(tree, None if positions is None else len(positions), filler)
            packed = _pack(outline)
        live = [(tensor.dtype, tuple(tensor.shape)) for tensor in packed.live]
        note = ({path: tuple(node) for path, node in outline.nodes.items()}, positions, str(pad), packed.stream, live)
        parcels = Parcels(call, note, [*outline.tensors, *packed.live, *packed.buffers])
        return _Join(parcels, outline, packed, dst, pad).result()


def _pack(outline: Outline) -> Packed:
    try:
        pickle.dumps(list(outline.nodes))
    except Exception as error:
        raise InputError(f"a key of the tree can't be pickled ({error}).") from error
    if not outline.pickled:
        return Packed(b"", [], [])
    try:
        return pack(outline.pickled, "tree", torch.is_grad_enabled())
    except InputError:
        for path, value in outline.pickled.items():  # again, one by one, for the exact name
            pack(value[0] if outline.nodes[path].kind == "object" else value, name(path))
        raise


class _Join:
    """The second half of `gather`, once every rank has every outline."""

    def __init__(self, parcels: Parcels, outline: Outline, packed: Packed, dst: int | None, pad: Any) -> None:
        self.parcels, self.outline, self.packed, self.dst, self.pad = parcels, outline, packed, dst, pad
        self.call, self.rank = parcels.call, world.link().rank
        notes, positions, pads, self.streams, self.live = zip(*parcels.notes)
        self.outlines = [{path: Node(*node) for path, node in nodes.items()} for nodes in notes]
        require_equal(self.call, "pad differs", dict(enumerate(pads)))
        self.order: Tensor | None = None  # the joined rows, by ascending index
        self.places: dict[int, Tensor] = {}  # where each rank's rows go
        rows = self._sort(positions) if any(given is not None for given in positions) else None
        self.plan = agree(self.call, self.outlines, rows, pad is not None)
        if pad is not None:
            self._check_pad()

    def _sort(self, positions: tuple[list[int] | None, ...]) -> list[int]:
        """Order the rows by `index`, and return how many each rank has."""
        filled = [rank for rank, nodes in enumerate(self.outlines) if any(node.rows for node in nodes.values())]
        if lacking := [rank for rank in filled if positions[rank] is None]:
            raise InputError(f"{prefix(self.call)}index is missing on {name_ranks(lacking)}. Pass it on every rank.")
        rows = [len(given or ()) for given in positions]
        joined = torch.tensor([position for given in positions for position in given or ()], dtype=torch.int64)
        if (joined[1:] < joined[:-1]).any():
            self.order = joined.argsort(stable=True)
            self.places = dict(enumerate(self.order.argsort().split(rows)))
        return rows

    def _check_pad(self) -> None:
        for path, nodes in self.plan.items():
            rank, node = next(iter(nodes.items()))
            if node.slot is None or len({other.shape for other in nodes.values()}) == 1:
                continue
            dtype, pad = self.parcels.specs[rank][node.slot].dtype, self.pad
            if not (dtype.is_floating_point or dtype.is_complex or torch.tensor(pad).to(dtype).item() == pad):
                raise InputError(f"{prefix(self.call)}pad={pad} isn't a value of {name(path)}, which is {dtype}.")

    def result(self) -> Any:
        if self.dst not in (None, self.rank):
            self.parcels.receive(self.dst)
            return None
        # Allocate the results first, so that rows arrive in their place and are never copied again.
        self.outputs: dict[Path, tuple[Tensor, dict[int, Any]]] = {}
        into = {}
        for path, nodes in self.plan.items():
            if next(iter(nodes.values())).slot is not None:
                output, regions = self.outputs[path] = self._allocate(nodes)
                for rank, node in nodes.items():
                    if self.order is None and node.shape == output.shape[1:]:
                        into[rank, node.slot or 0] = output[regions[rank][0]]
        self.received = self.parcels.receive(self.dst, into=into)
        self.into = into
        self.pickled = self._unpickle()
        return self._build(())

    def _allocate(self, nodes: dict[int, Node]) -> tuple[Tensor, dict[int, Any]]:
        specs = [self.parcels.specs[rank][node.slot or 0] for rank, node in nodes.items()]
        shape, regions = self._regions(nodes)
        output = empty(shape, specs[0].dtype, self.parcels.device(any(s.on_gpu for s in specs)))
        if any(node.shape != shape[1:] for node in nodes.values()):
            output.fill_(self.pad)
        return output, regions

    def _regions(self, nodes: dict[int, Node]) -> tuple[tuple[int, ...], dict[int, Any]]:
        """The joined shape, and the part of it that each rank fills."""
        ends = list(accumulate(node.rows for node in nodes.values()))
        regions = {
            rank: (self.places.get(rank, slice(end - node.rows, end)), *map(slice, node.shape))
            for (rank, node), end in zip(nodes.items(), ends)
        }
        return (ends[-1], *map(max, zip(*(node.shape for node in nodes.values())))), regions

    def _unpickle(self) -> list[dict[Path, Any]]:
        starts = [sum(node.slot is not None for node in nodes.values()) for nodes in self.outlines]
        live = [
            received[start : start + len(specs)] for received, start, specs in zip(self.received, starts, self.live)
        ]
        # Tensors with gradients inside lists and objects share one backward pass for each dtype.
        for dtype in dict.fromkeys(dtype for specs in self.live for dtype, _ in specs):
            members = [
                (r, i, shape) for r, specs in enumerate(self.live) for i, (d, shape) in enumerate(specs) if d == dtype
            ]
            device = self.parcels.device(any(live[r][i].is_cuda for r, i, _ in members))
            mine = [tensor.flatten().to(device) for tensor in self.packed.live if tensor.dtype == dtype]
            start = sum(math.prod(shape) for r, _, shape in members if r < self.rank)
            region = slice(start, start + sum(map(len, mine)))
            joined = torch.cat([live[r][i].flatten().to(device) for r, i, _ in members])
            joined = self._attach(f"lists of {dtype}", joined, torch.cat(mine) if mine else None, region)
            for (r, i, shape), piece in zip(members, joined.split([math.prod(shape) for _, _, shape in members])):
                live[r][i] = piece.view(shape).to(live[r][i].device, copy=True)
        return [
            {}
            if stream == b""
            else unpack(stream, self.received[r][starts[r] + len(live[r]) :], r == self.rank, live[r])
            for r, stream in enumerate(self.streams)
        ]

    def _attach(self, key: str, joined: Tensor, mine: Tensor | None, region: Any) -> Tensor:
        return attach(self.call._replace(what=f"gather of {key}"), joined, mine, lambda gradient: gradient[region])

    def _build(self, path: Path) -> Any:
        if not (nodes := self.plan.get(path)):
            return None
        first = next(iter(nodes.values()))
        if first.keys is not None:
            like = self.outline.structures[path] if self.rank in nodes else None
            keys = dict.fromkeys(key for node in nodes.values() for key in node.keys or ())
            kind = pickle.loads(first.pickled_type or b"") if like is None else type(like)
            return rebuild(kind, {key: self._build((*path, key)) for key in keys}, like)
        if first.slot is not None:
            joined = self._tensor(path, nodes)
            return joined.numpy() if first.kind == "array" else joined
        parts = {rank: self.pickled[rank][path] for rank in nodes}
        if first.kind == "array":
            return self._array(parts, nodes)
        if first.dtype:
            return self._sparse(parts, nodes)
        items = [item for part in parts.values() for item in part]
        return items if self.order is None else [items[position] for position in self.order.tolist()]

    def _tensor(self, path: Path, nodes: dict[int, Node]) -> Tensor:
        output, regions = self.outputs[path]
        for rank, node in nodes.items():
            part = self.received[rank][node.slot or 0]
            if part is not self.into.get((rank, node.slot or 0)):
                bits = _SAME_WIDTH.get(output.itemsize, output.dtype)  # indexing lacks some dtypes, such as uint16
                output.view(bits)[regions[rank]] = part.to(output.device).view(bits)
        # An empty tensor's graph counts too: DDP waits for that rank's gradients.
        wanted = any(path in outline and outline[path].gradient for outline in self.outlines)
        if not wanted or not (output.is_floating_point() or output.is_complex()):
            return output
        own = self.outline.nodes.get(path)
        mine = None if own is None or own.slot is None else self.outline.tensors[own.slot]
        return self._attach(name(path), output, mine, regions.get(self.rank))

    def _array(self, parts: dict[int, np.ndarray], nodes: dict[int, Node]) -> np.ndarray:
        shape, regions = self._regions(nodes)
        output = np.zeros(shape, np.concatenate([part.ravel()[:0] for part in parts.values()]).dtype)
        if any(node.shape != shape[1:] for node in nodes.values()):
            output[...] = self.pad
        for rank, (rows, *rest) in regions.items():
            output[(rows if isinstance(rows, slice) else rows.numpy(), *rest)] = parts[rank]
        return output

    def _sparse(self, parts: dict[int, Any], nodes: dict[int, Node]) -> Tensor:
        shape, regions = self._regions(nodes)
        indices, values = [], []
        for rank, (where, what, _) in parts.items():
            used = slice(None if nodes[rank].rows else 0)
            rows = torch.arange(shape[0])[regions[rank][0]].to(where.device)
            indices.append(torch.cat([rows[where[:1, used]], where[1:, used]]))
            values.append(what[used])
        joined = torch.sparse_coo_tensor(
            torch.cat(indices, 1), torch.cat(values), shape, check_invariants=False
        ).coalesce()
        return joined.to_sparse_csr() if all(is_csr for _, _, is_csr in parts.values()) else joined
