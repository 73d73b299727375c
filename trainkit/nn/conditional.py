"""Lets a rank skip a BatchNorm layer that other ranks call: `train.sync_bn=skippable`.

Where the ranks meet in different layers, one layer goes first, and the other ranks stand in for it with no rows. That
is exact unless a rank that stood in calls the layer itself later on. Then the order was wrong: the attempt is rolled
back and made again, in the order that it has shown.
"""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from trainkit.comm.calls import Call
from trainkit.comm.callsite import user_lines
from trainkit.comm.context import context
from trainkit.comm.group import Group
from trainkit.comm.handshake import all_gather_values, unchecked_values
from trainkit.errors import InputError, RankMismatch, abbreviate, at_step, rank_table
from trainkit.nn.batchnorm import tag_of
from trainkit.nn.batchnorm_op import operands_of, synchronised


class Visit(NamedTuple):
    """One call of a layer. Ranks whose visits are equal pool their rows."""

    layer: str
    number: int  # among this rank's calls of the layer, in this microbatch
    lines: tuple[str, ...]  # the user's, from the innermost


class _Waiting(NamedTuple):
    visit: Visit | None  # None: in some other collective
    is_filler: bool


@dataclass
class _Route:
    """What one rank did in one microbatch."""

    visits: list[Visit] = field(default_factory=list)
    stood_in: set[Visit] = field(default_factory=set)

    @property
    def is_in_order(self) -> bool:
        return self.stood_in.isdisjoint(self.visits)


Order = set[tuple[Visit, Visit]]  # pairs that some rank made one directly after the other


class ConditionalLayers:
    def __init__(self, group: Group, model: nn.Module, device: torch.device) -> None:
        self.group = group
        self.device = device
        self._tags = {name: tag for name, layer in model.named_modules() if (tag := tag_of(layer))}
        self._layers: dict[str, Any] = {name: model.get_submodule(name) for name in self._tags}
        self._names: dict[nn.Module, str] = {layer: name for name, layer in self._layers.items()}
        self._dtype = next((each.dtype for each in model.parameters() if each.is_floating_point()), torch.float32)
        self._order: Order = set()  # all that the run has shown
        self._this_steps_order: Order = set()
        self._routes: list[_Route] = []  # of this attempt
        self._calls: Counter[str] = Counter()
        self._outer_lines = 0  # of the user's code around the training loop, which may differ by rank
        self._waiting_in: Visit | None = None
        self._has_only_fillers = False  # the round in hand
        self._refusal = ""

    def begin_step(self) -> None:
        self._this_steps_order = set()
        self._routes = []
        self._refusal = ""

    def begin_forward_pass(self) -> None:
        self._routes.append(_Route())
        self._calls.clear()
        self._outer_lines = len(user_lines())
        context.conditional, self.group.mediator = self, self._mediate

    def end_forward_pass(self) -> None:
        """Stop mediating, after the handshake that follows the pass."""
        context.conditional = self.group.mediator = self._waiting_in = None

    # ---- For the layer ----

    def announce(self, layer: nn.Module, call: Call) -> Call:
        name = self._names.get(layer)
        if name is None:  # it isn't the model's, so the other ranks couldn't find it
            return call
        lines = user_lines()
        self._waiting_in = Visit(name, self._calls[name], lines[: len(lines) - self._outer_lines])
        self._calls[name] += 1
        if not context.filler:
            self._routes[-1].visits.append(self._waiting_in)
        return _call_for(call, self._waiting_in)

    def has_met(self, refusal: str) -> bool:
        """Tell whether the round counts. A `refusal` must wait, since a wrong order may be all that is behind it."""
        counts = not self._has_only_fillers
        self._refusal = self._refusal or refusal
        self._waiting_in = None
        self._has_only_fillers = False
        return counts

    # ---- Where the ranks are in different calls ----

    def _mediate(self, call: Call) -> bool:
        """Let one layer go first. Returns whether there was one, so that all ranks should try their calls again."""
        own = self._waiting_in
        everyone = unchecked_values(self.group, call, _Waiting(own, context.filler))
        waiting = {each.visit for each in everyone if each.visit}
        if not waiting or all(each.visit == own for each in everyone):  # then something else is the matter
            return False
        first = self._first_of(waiting)
        self._has_only_fillers = all(each.is_filler for each in everyone if each.visit == first)
        if first != own:
            if not self._has_only_fillers:
                self._routes[-1].stood_in.add(first)
            self._stand_in(first)
            self._waiting_in = own
        return True

    def _first_of(self, waiting: set[Visit]) -> Visit:
        """Pick a visit that none of the others is known to come before; among equals, the first in the model."""
        following: dict[Visit, list[Visit]] = {}
        for visit, next_visit in self._order:
            following.setdefault(visit, []).append(next_visit)
        later: set[Visit] = set()
        unexplored = list(waiting)
        while unexplored:
            found = set(following.get(unexplored.pop(), ())) - later
            later |= found
            unexplored += found
        names = list(self._layers)
        return min(waiting, key=lambda visit: (visit in later, names.index(visit.layer), visit))

    def _stand_in(self, visit: Visit) -> None:
        """Join a layer's call with no rows, outside any no_grad or activation checkpointing that this rank is in."""
        layer = self._layers[visit.layer]
        dtype = self._dtype if layer.running_mean is None else layer.running_mean.dtype
        nothing = torch.empty(0, layer.num_features, dtype=dtype, device=self.device)
        self._waiting_in = visit
        call = _call_for(self._tags[visit.layer].call(layer.num_features), visit)
        operands = operands_of(layer)._replace(weight=None, bias=None)  # they stay out of this rank's graph
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
            synchronised(self.group, call, nothing, 0, operands)

    # ---- After an attempt ----

    def was_in_order(self) -> bool:
        """Tell whether the attempt was right, or raise if no other order would mend it. Every rank must call it."""
        by_rank = all_gather_values(self.group, Call("comparing the ranks' BatchNorm layers"), self._routes)
        refusal, self._refusal = self._refusal, ""
        self._routes = []
        shown = {pair for routes in by_rank for route in routes for pair in itertools.pairwise(route.visits)}
        has_learnt = not shown <= self._order
        self._order |= shown
        self._this_steps_order |= shown
        by_microbatch = list(zip(*by_rank))
        wrong = [routes for routes in by_microbatch if not all(route.is_in_order for route in routes)]
        if not wrong:
            for routes in by_microbatch:
                _require_equal_calls(routes)
            if refusal:
                raise InputError(refusal)
            return True
        if has_learnt:
            return False
        if self._order != self._this_steps_order:  # an earlier step's order may be in the way
            self._order = set(self._this_steps_order)
            return False
        _require_equal_calls(wrong[0])
        orders = [abbreviate((f'"{visit.layer}"' for visit in route.visits), limit=12) for route in wrong[0]]
        raise RankMismatch(
            f"the ranks call their BatchNorm layers in orders that can't be merged{at_step(context.step)}.\n"
            f"{rank_table(dict(enumerate(orders)))}\n"
            "A rank may skip a layer, but all must call the others, and any further collectives, in one order."
        )


def _call_for(call: Call, visit: Visit) -> Call:
    return call._replace(identity=f"{call.identity} {visit}")


def _require_equal_calls(routes: tuple[_Route, ...]) -> None:
    """Raise if ranks that call a layer don't call it alike, since nothing tells which of two calls was skipped."""
    for name in dict.fromkeys(visit.layer for route in routes for visit in route.visits):
        calls = {rank: [each.lines for each in route.visits if each.layer == name] for rank, route in enumerate(routes)}
        calls = {rank: lines for rank, lines in calls.items() if lines}
        if all(lines == calls[min(calls)] for lines in calls.values()):
            continue
        table = rank_table({rank: "; then ".join(map(" < ".join, lines)) for rank, lines in calls.items()})
        raise RankMismatch(
            f'the ranks call SyncBatchNorm "{name}" unequally often, or from different lines{at_step(context.step)}.\n'
            f"{table}\nA rank may skip a layer only for a whole microbatch. Otherwise make each of its calls on every "
            "rank, from one line, with an empty batch where there is nothing for it."
        )
