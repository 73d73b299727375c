"""`gather` joins each rank's tensors, lists and objects into what one process would hold for the whole batch.

torch's `all_gather` needs equal shapes and drops gradients, and `all_gather_object` leaves one piece for each rank.
Here the ranks first compare the structure of their trees (tree_spec.py), and then send rows straight into the result.

Forward, it is an all-gather. Backward, the ranks' gradients of the result are summed, and each keeps its own rows.
"""

import functools
import pickle
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.utils.rnn import pack_sequence

from trainkit import world
from trainkit.collectives import compiled
from trainkit.collectives.differentiable import with_backward
from trainkit.collectives.objects import group_rank
from trainkit.collectives.pickling import Packed, pack, unpack
from trainkit.collectives.reduce import Index, as_index
from trainkit.collectives.tree_spec import NodeSpec, NodeSpecs, Planner, SparseRows, TreeSpec, all_keys, name
from trainkit.comm.calls import Call
from trainkit.comm.callsite import user_line
from trainkit.comm.context import context
from trainkit.comm.group import Group
from trainkit.comm.handshake import require_equal, shared_errors
from trainkit.comm.transport import Slot, Spec, Transfer, empty
from trainkit.compat import traced_with_its_caller, uncompiled
from trainkit.errors import InputError
from trainkit.tree import Path, Tree, rebuild

_SAME_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NOTHING_PICKLED = b""

Region = tuple[Any, ...]  # an index into a joined tensor: the rows, then a slice for each further dimension


class _Note(NamedTuple):
    """What a rank says beside its tensors: first the raw leaves, then those of `Packed`, in the order of its fields."""

    nodes: dict[Path, tuple[Any, ...]]  # plain tuples, which pickle several times as fast as records
    positions: list[int] | None  # its `index`
    pad: str
    stream: bytes | None
    raw: int  # how many tensors are nodes themselves
    buffers: int


@traced_with_its_caller
def gather(
    tree: Tree,
    *,
    index: Index | None = None,
    dst: int | None = None,
    pad: float | None = None,
    group: ProcessGroup | None = None,
) -> Tree:
    """Join the ranks' trees: tensors and arrays on dim 0, with gradients; lists end to end; structures by field.

    Anything else becomes a list with one entry per rank. None, an empty value or a missing key adds nothing.
    Every rank must call it, from any line. Rows come in rank order, or ascend by `index`, the data set position
    of each of this rank's rows. With `dst` only that rank receives, without gradients; the others get None.
    `pad` is the fill value for tensors whose later dimensions differ. With `group`, only its ranks take part.
    """
    has_no_options = index is None and dst is None and pad is None
    if has_no_options and compiled.takes(tree, has_all_rows=True) and tree.dim() > 0:
        if compiled.needs_no_operator():
            return tree.clone()
        return compiled.call(_gather, (tree,), (index, dst, pad), group, tree, has_all_rows=True)
    return _gather(tree, index, dst, pad, group)


@uncompiled
def _gather(
    tree: Tree, index: Index | None, dst: int | None, pad: float | None, group: ProcessGroup | None, site: str = ""
) -> Tree:
    context.joined += dst is None
    return gather_over(world.group(group), tree, index, dst, pad, site)


def gather_over(
    group: Group, tree: Tree, index: Index | None, dst: int | None, pad: float | None = None, site: str = ""
) -> Tree:
    call = Call("gather" if dst is None else f"gather(dst={dst})", site or user_line())
    with torch.set_grad_enabled(torch.is_grad_enabled() and dst is None):
        with shared_errors(group, call):
            if dst is not None:
                dst = group_rank(group, dst, "dst")
            if pad is not None and not isinstance(pad, (int, float, complex, np.number)):
                raise InputError(f"pad must be a number, not {pad!r}.")
            is_filler = context.is_filler()
            positions: list[int] | None = None
            if index is not None:
                positions = [] if is_filler else as_index(index).tolist()
            tree_spec = TreeSpec(tree, None if positions is None else len(positions), is_filler)
            packed = _pack(tree_spec)
        nodes = {path: tuple(node) for path, node in tree_spec.nodes.items()}
        note = _Note(nodes, positions, str(pad), packed.stream, len(tree_spec.tensors), len(packed.buffers))
        transfer = Transfer(group, call, tuple(note), [*tree_spec.tensors, *packed.buffers, *packed.with_gradients])
        return _Join(transfer, tree_spec, packed, pad).result(dst)


def _pack(tree_spec: TreeSpec) -> Packed:
    try:
        pickle.dumps(list(tree_spec.nodes))
    except Exception as error:
        raise InputError(f"a key of the tree can't be pickled ({error}).") from error
    if not tree_spec.pickled:
        return Packed(_NOTHING_PICKLED, [], [])
    try:
        return pack(tree_spec.pickled, "tree", torch.is_grad_enabled())
    except InputError:
        for path, value in tree_spec.pickled.items():  # again, one by one, for the exact name
            pack(value[0] if tree_spec.nodes[path].kind == "object" else value, name(path))
        raise


class _Join:
    """The second half of `gather`, once every rank has every tree spec."""

    def __init__(self, transfer: Transfer[tuple[Any, ...]], tree_spec: TreeSpec, packed: Packed, pad: Any) -> None:
        self.transfer = transfer
        self.group = transfer.group
        self.call = transfer.call
        self.own = tree_spec
        self.own_packed = packed
        self.pad = pad
        self.notes = [_Note(*note) for note in transfer.notes]
        self.tree_specs = [{path: NodeSpec(*node) for path, node in note.nodes.items()} for note in self.notes]
        require_equal(self.group, self.call, "pad differs", {rank: note.pad for rank, note in enumerate(self.notes)})

        self.order: Tensor | None = None  # the joined rows by ascending index, unless rank order gives that
        self.rows_of: dict[int, Tensor] = {}  # then: where each rank's rows go
        if any(note.positions is not None for note in self.notes):
            self._sort_by_index()
        indexed = [rank for rank, note in enumerate(self.notes) if note.positions]
        self.plan = Planner(self.group, self.call, self.tree_specs, indexed, can_pad=pad is not None).plan()
        self.raw = {path: nodes for path, nodes in self.plan.items() if _first(nodes).position is not None}
        if pad is not None:
            self._check_pad()

    def _sort_by_index(self) -> None:
        lacking = [
            rank
            for rank, tree_spec in enumerate(self.tree_specs)
            if self.notes[rank].positions is None and any(node.rows for node in tree_spec.values())
        ]
        if lacking:
            ranks = self.group.name_ranks(lacking)
            raise InputError(f"{self.call.label}: index is missing on {ranks}. Pass it on every rank.")
        indices = [note.positions or [] for note in self.notes]
        joined = torch.tensor([position for index in indices for position in index], dtype=torch.int64)
        if (joined[1:] < joined[:-1]).any():
            self.order = joined.argsort(stable=True)
            self.rows_of = dict(enumerate(self.order.argsort().split(list(map(len, indices)))))

    def _check_pad(self) -> None:
        for path, nodes in self.raw.items():
            dtype = _promoted(self._specs(nodes))
            if dtype.is_floating_point or dtype.is_complex or not _needs_padding(nodes):
                continue
            if torch.tensor(self.pad).to(dtype).item() != self.pad:
                raise InputError(f"{self.call.label}: pad={self.pad} isn't a value of {name(path)}, which is {dtype}.")

    def _specs(self, nodes: NodeSpecs) -> list[Spec]:
        return [self.transfer.specs[rank][node.position] for rank, node in nodes.items() if node.position is not None]

    def _regions(self, nodes: NodeSpecs) -> dict[int, Region]:
        """Give the part of the joined tensor that each rank fills."""
        regions, rows = {}, 0
        for rank, node in nodes.items():
            regions[rank] = (self.rows_of.get(rank, slice(rows, rows + node.rows)), *map(slice, node.row_shape))
            rows += node.rows
        return regions

    def result(self, dst: int | None) -> Tree:
        if dst not in (None, self.group.rank):
            self.transfer.receive(dst)
            return None
        # Allocate the results first, so that rows arrive in their place and are never copied again.
        self.outputs: dict[Path, Tensor] = {}
        self.offered: dict[Slot, Tensor] = {}
        for path, nodes in self.raw.items():
            self._allocate(path, nodes)
        self.received = self.transfer.receive(dst, into=self.offered)
        if any(note.stream != _NOTHING_PICKLED for note in self.notes):
            self.pickled = self._unpickle()
        return self._build(())

    def _allocate(self, path: Path, nodes: NodeSpecs) -> None:
        specs, shape = self._specs(nodes), _joined_shape(nodes)
        is_on_gpu = self.transfer.any_on_gpu and any(spec.on_gpu for spec in specs)
        dtype = _promoted(specs)
        output = self.outputs[path] = empty(shape, dtype, self.transfer.device(is_on_gpu))
        if self.pad is not None and _needs_padding(nodes):
            output.fill_(self.pad)
        parts = output.split_with_sizes([spec.shape[0] for spec in specs]) if self.order is None else ()
        for (rank, node), spec, part in zip(nodes.items(), specs, parts):
            if node.row_shape == shape[1:] and spec.dtype == dtype:
                self.offered[rank, node.position or 0] = part

    def _unpickle(self) -> list[dict[Path, Tree]]:
        """Give each rank's lists and objects."""
        packs = []
        for note, tensors in zip(self.notes, self.received):
            end = note.raw + note.buffers
            packs.append(Packed(note.stream, tensors[note.raw : end], tensors[end:]))
        with_gradients = [packed.with_gradients for packed in packs]
        for dtype in dict.fromkeys(tensor.dtype for tensors in with_gradients for tensor in tensors):
            self._give_gradients_to_listed(with_gradients, dtype)
        return [
            {} if packed.stream == _NOTHING_PICKLED else unpack(packed, copy=rank == self.group.rank)
            for rank, packed in enumerate(packs)
        ]

    def _give_gradients_to_listed(self, by_rank: list[list[Tensor]], dtype: torch.dtype) -> None:
        """Give the tensors of one dtype that came inside lists and objects one backward pass, in place in `by_rank`."""
        arrived = {
            (rank, position): tensor
            for rank, tensors in enumerate(by_rank)
            for position, tensor in enumerate(tensors)
            if tensor.dtype == dtype
        }
        device = self.transfer.device(any(tensor.is_cuda for tensor in arrived.values()))
        joined = _end_to_end(list(arrived.values()), device)

        own = [tensor for tensor in self.own_packed.with_gradients if tensor.dtype == dtype]
        start = sum(tensor.numel() for (rank, _), tensor in arrived.items() if rank < self.group.rank)
        region = (slice(start, start + sum(tensor.numel() for tensor in own)),)
        joined = self._with_backward(f"lists of {dtype}", joined, _end_to_end(own, device) if own else None, region)

        pieces = joined.split([tensor.numel() for tensor in arrived.values()])
        for ((rank, position), tensor), piece in zip(arrived.items(), pieces):
            by_rank[rank][position] = piece.view(tensor.shape).to(tensor.device, copy=True)

    def _with_backward(self, what: str, joined: Tensor, own: Tensor | None, region: Region) -> Tensor:
        call = Call(f"gather of {what}", self.call.site)
        return with_backward(self.group, call, joined, own, lambda gradient: gradient[region])

    def _build(self, path: Path) -> Tree:
        nodes = self.plan.get(path)
        if not nodes:
            return None
        first = _first(nodes)
        if first.keys is not None:
            return self._structure(path, nodes)
        if path in self.raw:
            joined = self._tensor(path, nodes)
            return joined.numpy() if first.kind == "array" else joined
        parts = {rank: self.pickled[rank][path] for rank in nodes}
        if first.kind == "array":
            return self._array(parts, nodes)
        if first.kind.startswith("sparse"):
            return self._sparse(parts, nodes)
        items = [item for part in parts.values() for item in part]
        if self.order is not None:
            items = [items[position] for position in self.order.tolist()]
        if first.kind == "PackedSequence" and items:
            return pack_sequence(items, enforce_sorted=False)
        return items

    def _structure(self, path: Path, nodes: NodeSpecs) -> Tree:
        values = {key: self._build((*path, key)) for key in all_keys(nodes)}
        if self.group.rank in nodes:
            like = self.own.structures[path]
            return rebuild(type(like), values, like)
        return rebuild(pickle.loads(_first(nodes).pickled_type or b""), values)

    def _tensor(self, path: Path, nodes: NodeSpecs) -> Tensor:
        output, regions = self.outputs[path], None
        bits = _SAME_WIDTH.get(output.itemsize, output.dtype)  # indexing lacks uint16, for one, and copying uint4
        for rank, node in nodes.items():
            part, place = self.received[rank][node.position or 0], self.offered.get((rank, node.position or 0))
            if place is None:
                regions = regions or self._regions(nodes)
                output.view(bits)[regions[rank]] = part.to(output.device, output.dtype).view(bits)
            elif part is not place:
                place.view(bits).copy_(part.view(bits))

        # The ranks whose tensor is empty count too: DDP waits for their gradients.
        present = {rank: tree_spec[path] for rank, tree_spec in enumerate(self.tree_specs) if path in tree_spec}
        is_wanted = any(spec.needs_gradient for spec in self._specs(present))
        if not is_wanted or not (output.is_floating_point() or output.is_complex()):
            return output
        position = self.own.nodes[path].position if path in self.own.nodes else None
        own = None if position is None else self.own.tensors[position]
        return self._with_backward(name(path), output, own, self._regions(nodes).get(self.group.rank, ()))

    def _array(self, parts: dict[int, np.ndarray], nodes: NodeSpecs) -> np.ndarray:
        """Join arrays that torch can't hold, such as those of text."""
        shape, regions = _joined_shape(nodes), self._regions(nodes)
        widest = np.concatenate([part.ravel()[:0] for part in parts.values()]).dtype
        output = np.zeros(shape, widest)
        if _needs_padding(nodes):
            output[...] = self.pad
        for rank, (rows, *rest) in regions.items():
            if isinstance(rows, Tensor):
                rows = rows.numpy()
            output[(rows, *rest)] = parts[rank]
        return output

    def _sparse(self, parts: dict[int, SparseRows], nodes: NodeSpecs) -> Tensor:
        shape, regions = _joined_shape(nodes), self._regions(nodes)
        all_indices, all_values = [], []
        for rank, (indices, values, _) in parts.items():
            if not nodes[rank].rows:  # a filler's
                indices, values = indices[:, :0], values[:0]
            new_rows = torch.arange(shape[0])[regions[rank][0]].to(indices.device)
            all_indices.append(torch.cat([new_rows[indices[:1]], indices[1:]]))
            all_values.append(values)
        joined = torch.sparse_coo_tensor(
            torch.cat(all_indices, 1), torch.cat(all_values), shape, check_invariants=False
        )
        joined = joined.coalesce()
        return joined.to_sparse_csr() if all(part.was_csr for part in parts.values()) else joined


def _first(nodes: NodeSpecs) -> NodeSpec:
    return next(iter(nodes.values()))


def _joined_shape(nodes: NodeSpecs) -> tuple[int, ...]:
    rows, *later = zip(*[(node.rows, *node.row_shape) for node in nodes.values()])
    return sum(rows), *map(max, later)


def _promoted(specs: list[Spec]) -> torch.dtype:
    return functools.reduce(torch.promote_types, {spec.dtype for spec in specs})


def _needs_padding(nodes: NodeSpecs) -> bool:
    return len({node.row_shape for node in nodes.values()}) > 1


def _end_to_end(tensors: list[Tensor], device: torch.device) -> Tensor:
    return torch.cat([tensor.flatten().to(device) for tensor in tensors])
