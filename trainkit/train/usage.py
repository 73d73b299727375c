"""Lets ranks use different parameters, or none, under DDP and FSDP."""

import contextlib
import functools
import operator
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainkit import tree
from trainkit.comm import compat, step, world
from trainkit.comm.calls import SAME_LAYERS, Call, user_line
from trainkit.comm.exchange import exchange, share
from trainkit.errors import InputError
from trainkit.train.wrapping import is_sharded

SHORT_SEARCH = 32  # parameters
_END_OF_STEP = Call("the end of the step")
_CHANGED = (
    "a parameter's requires_grad changed after the model was wrapped, so the ranks would not share its gradient. "
    "Leave it trainable, and run its layer under torch.no_grad() while it should rest."
)


class _Reach(torch.autograd.Function):
    """An empty result. A backward pass from it visits the tensors, and gives each the matching `gradients` entry."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor | None], *tensors: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.empty(0, device=tensors[0].device)

    @staticmethod
    def backward(ctx: Any, _token: Tensor) -> Any:
        return None, *ctx.gradients


class Usage:
    """Which parameters this step used. DDP and FSDP wait for all of them, while the optimiser must skip the unused.

    The ranks pool `used` in one small exchange, which is cheaper than DDP's `find_unused_parameters`.
    """

    def __init__(self, wrapped: nn.Module, model: nn.Module) -> None:
        self.used = self._reached = 0  # a bit for each parameter
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
        self._everything = (1 << len(self.parameters)) - 1
        self._used_all_before = False
        self._hooks = contextlib.ExitStack()
        self._ddp = next((m for m in wrapped.modules() if isinstance(m, DistributedDataParallel)), None)
        fsdp = sys.modules.get("torch.distributed.fsdp")
        units = [m for m in wrapped.modules() if fsdp and isinstance(m, fsdp.FSDPModule)]
        self.sharded = bool(units)
        if not units and self._ddp is None and world.current().size > 1:
            raise InputError("Recipe.wrap returned neither DDP nor FSDP, so the ranks would not share gradients.")
        self._sparse = {id(layer.weight) for layer in model.modules() if getattr(layer, "sparse", None) is True}
        if units:
            self._guard(units, model)
            return
        for bit, parameter in enumerate(self.parameters):
            self._hooks.enter_context(parameter.register_hook(functools.partial(self._note, 1 << bit, None)))
        if self._waits_for_all():
            # DDP rearranges its buckets after its first pass, and their layout decides the order of additions.
            # With that pass made here, a resumed run rounds as the uninterrupted one does.
            wrapped(lambda: None)
            self.finish_backward()
            model.zero_grad()

    def close(self) -> None:
        self._hooks.close()

    def no_sync(self) -> Any:
        return self._ddp.no_sync() if self._ddp else contextlib.nullcontext()

    def start_backward(self) -> None:
        self._reached = 0

    def finish_backward(self) -> None:
        """Report to DDP the parameters that this rank's last backward pass didn't reach."""
        if self._reached == self._everything or not self._waits_for_all():
            return
        used, missing = self.used, [p for bit, p in enumerate(self.parameters) if not self._reached >> bit & 1]
        if not all(parameter.requires_grad for parameter in missing):
            raise InputError(_CHANGED)
        zeros = [torch.zeros_like(p).to_sparse(1) if id(p) in self._sparse else None for p in missing]
        tokens = [_Reach.apply([zero], parameter) for zero, parameter in zip(zeros, missing)]
        torch.autograd.backward(tokens, [token.detach() for token in tokens])
        self.used = used

    def reaches_all(self, losses: list[Tensor]) -> bool:
        """Whether a short search of the graph finds every parameter. It spares small models an exchange."""
        if not self._used_all_before or len(self.parameters) > SHORT_SEARCH:
            return False
        nodes: list[Any] = [loss.grad_fn for loss in losses if loss.grad_fn]
        seen = set(nodes)
        for node in nodes:
            if len(nodes) > 4 * SHORT_SEARCH:
                return False
            for parent, _ in node.next_functions:
                if parent is not None and parent not in seen:
                    seen.add(parent)
                    nodes.append(parent)
        return {id(node.variable) for node in nodes if hasattr(node, "variable")}.issuperset(map(id, self.parameters))

    def settle(self, all_used: bool) -> None:
        """Take away the zero gradients of parameters that no rank used, and begin a new step."""
        if (self._ddp or self.sharded) and any(parameter.requires_grad for parameter in self._frozen):
            raise InputError(_CHANGED)
        self._used_all_before = self.used == self._everything  # a graph may hold a parameter and give it nothing
        used_anywhere = self._everything if all_used else functools.reduce(operator.or_, share(_END_OF_STEP, self.used))
        if used_anywhere != self._everything:
            for bit, parameter in enumerate(self.parameters):
                if not used_anywhere >> bit & 1:
                    parameter.grad = None
        self.used = 0

    def _waits_for_all(self) -> bool:
        return self._ddp is not None and not (self._ddp.find_unused_parameters or self._ddp.static_graph)

    def _note(self, bit: int, unsharded: Tensor | None, gradient: Tensor | None) -> None:
        self._reached |= bit
        if gradient is not None:
            self.used |= bit
        elif unsharded is not None and unsharded.grad is None:  # FSDP reduces only the gradients that exist
            unsharded.grad = torch.zeros_like(unsharded)

    def _guard(self, units: list[nn.Module], model: nn.Module) -> None:
        """FSDP's collectives are unchecked, so the ranks compare each unit's name before it gathers its weights."""
        names = {module: name for name, module in model.named_modules()}
        bits = {id(parameter): 1 << bit for bit, parameter in enumerate(self.parameters)}
        hooked: set[int] = set()

        @compat.uncompiled
        def before(name: str, _unit: nn.Module, _inputs: Any) -> None:
            exchange(Call(f'sharded layer "{name}"', user_line(), remedy=SAME_LAYERS))

        @compat.uncompiled
        def after(slots: list[Any], _unit: nn.Module, _inputs: Any, output: Any) -> None:
            if not torch.is_grad_enabled():
                return
            # A unit's backward pass has collectives too, so it must run whatever this rank's loss uses.
            reach = [tensor for tensor in tree.tensors(output) if tensor.requires_grad]
            for layer, key, bit in slots:
                if not is_sharded(unsharded := getattr(layer, key)):
                    reach.append(unsharded)
                    if bit not in hooked:
                        hooked.add(bit)
                        self._hooks.enter_context(
                            unsharded.register_hook(functools.partial(self._note, bit, unsharded))
                        )
            if reach:
                step.keep(_Reach.apply([None] * len(reach), *reach))

        taken: set[nn.Module] = set()
        for unit in reversed(units):  # inner units first: a layer belongs to the innermost one around it
            layers = [layer for layer in unit.modules() if layer not in taken]
            taken.update(layers)
            slots = [
                (m, key, bits[id(p)]) for m in layers for key, p in m.named_parameters(recurse=False) if id(p) in bits
            ]
            self._hooks.enter_context(
                unit.register_forward_pre_hook(functools.partial(before, names.get(unit, "")), prepend=True)
            )
            self._hooks.enter_context(unit.register_forward_hook(functools.partial(after, slots), prepend=True))
