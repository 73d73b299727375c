"""Adds up the virtual ranks' gradients in one fixed order, so that `train.exact` gives the same bits on any ranks.

The order of an all-reduce's additions depends on the number of ranks, and floats round differently in each order. Here
the gradients are the leaves of one binary tree. A rank adds up the subtrees that it holds whole. The ranks then share
the rest: each gets one slice of all those subtrees, finishes that slice of the tree, and sends it to the others.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trainkit.comm import transport
from trainkit.comm.calls import Call
from trainkit.comm.group import Group, PeerBuffer
from trainkit.comm.handshake import all_gather_values
from trainkit.data.sampler import split_slice
from trainkit.device import CPU
from trainkit.errors import InputError

_CALL = Call("adding up the gradients")


class _Node(NamedTuple):
    """The sum of 2**level leaves, or of as many of them as there are."""

    level: int
    number: int  # within its level


class _Tree:
    def __init__(self, leaves: int) -> None:
        self.leaves = leaves
        self.nodes: dict[_Node, Tensor] = {}  # whose siblings are still missing

    def insert(self, node: _Node, values: Tensor) -> None:
        """Add a node, in any order, since a + b rounds as b + a does. It may change `values`."""
        while 2**node.level < self.leaves:
            sibling = _Node(node.level, node.number ^ 1)
            if sibling in self.nodes:
                values = self.nodes.pop(sibling).add_(values)
            elif sibling.number * 2**sibling.level < self.leaves:
                break
            node = _Node(node.level + 1, node.number // 2)
        self.nodes[node] = values


class OrderedSum:
    """The sum of the virtual ranks' gradients, for one update."""

    def __init__(self, group: Group, parameters: Sequence[nn.Parameter], virtual_ranks: int) -> None:
        self.group = group
        self.kinds: dict[tuple[torch.dtype, torch.device], list[nn.Parameter]] = defaultdict(list)
        for parameter in parameters:
            self.kinds[parameter.dtype, parameter.device].append(parameter)
        self.trees = {kind: _Tree(virtual_ranks) for kind in self.kinds}

    def take(self, virtual_rank: int) -> None:
        """Move that rank's gradients here from `.grad`."""
        for kind, parameters in self.kinds.items():
            flat = _empty_for(parameters)
            for parameter, place in zip(parameters, _views(flat, parameters)):
                if parameter.grad is None:
                    place.zero_()
                elif parameter.grad.is_sparse:
                    raise InputError("train.exact can't add sparse gradients. Build the embedding with sparse=False.")
                else:
                    place.copy_(parameter.grad)
                parameter.grad = None
            self.trees[kind].insert(_Node(0, virtual_rank), flat)

    def finish(self) -> None:
        """Leave the sum over all virtual ranks in `.grad`. Every rank must call it."""
        for kind, parameters in self.kinds.items():
            nodes = self.trees[kind].nodes
            total = next(iter(nodes.values())) if nodes else _empty_for(parameters)
            if self.group.size > 1:
                self._finish_together(self.trees[kind], total)
            nodes.clear()
            for parameter, gradient in zip(parameters, _views(total, parameters)):
                parameter.grad = gradient

    def _finish_together(self, own: _Tree, total: Tensor) -> None:
        group = self.group
        held = all_gather_values(group, _CALL, list(own.nodes))
        slices = [split_slice(len(total), rank, group.size) for rank in range(group.size)]
        peers = [rank for rank in range(group.size) if rank != group.rank]
        mine = total[slices[group.rank]]

        # A reduce-scatter, whose additions follow the tree.
        sent = [(peer, values[slices[peer]]) for peer in peers for values in own.nodes.values()]
        theirs = {
            (peer, node): transport.empty(mine.shape, mine.dtype, mine.device) for peer in peers for node in held[peer]
        }
        self._swap(sent, [(peer, values) for (peer, _), values in theirs.items()], total.device)
        tree = _Tree(own.leaves)
        for node, values in own.nodes.items():
            tree.insert(node, values[slices[group.rank]])
        for (_, node), values in theirs.items():
            tree.insert(node, values)
        (root,) = tree.nodes.values()
        mine.copy_(root)

        # An all-gather.
        self._swap([(peer, mine) for peer in peers], [(peer, total[slices[peer]]) for peer in peers], total.device)

    def _swap(self, sent: list[tuple[int, Tensor]], wanted: list[tuple[int, Tensor]], device: torch.device) -> None:
        """Send and receive slices. Ranks that share a GPU have no NCCL, and go by way of the host."""
        if device != CPU and self.group.has_nccl:
            self.group.open_nccl(device)
        else:
            device = CPU
        arriving = [(peer, values.to(device)) for peer, values in wanted]
        sends = [PeerBuffer(peer, transport.as_bytes(values.to(device))) for peer, values in sent if len(values)]
        receives = [PeerBuffer(peer, transport.as_bytes(values)) for peer, values in arriving if len(values)]
        self.group.transfer(_CALL, sends, receives)
        for (_, values), (_, arrived) in zip(wanted, arriving):
            values.copy_(arrived)


def _empty_for(parameters: list[nn.Parameter]) -> Tensor:
    first = parameters[0]
    return transport.empty((sum(parameter.numel() for parameter in parameters),), first.dtype, first.device)


def _views(flat: Tensor, parameters: list[nn.Parameter]) -> list[Tensor]:
    """Cut `flat` into gradients with their parameters' strides, which fused optimisers rely on."""
    pieces = flat.split([parameter.numel() for parameter in parameters])
    layouts = [torch.empty_like(parameter, device="meta") for parameter in parameters]
    return [piece.as_strided(layout.shape, layout.stride()) for piece, layout in zip(pieces, layouts)]
