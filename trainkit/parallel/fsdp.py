"""Averages gradients with FSDP2, which keeps only a shard of each weight on each rank.

FSDP gathers a block's weights whenever the block is called, and hangs if a rank skips one. So a handshake names each
block first, and a token leads every rank's backward pass through all of them. This module also converts between sharded
and whole tensors. FSDP takes half a second to import, so only a job that shards does.
"""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainkit import compat, tree
from trainkit.comm import transport
from trainkit.comm.calls import SAME_BLOCKS, Call
from trainkit.comm.callsite import user_line
from trainkit.comm.context import context, dummy_input
from trainkit.comm.group import Group
from trainkit.comm.handshake import handshake
from trainkit.device import CPU
from trainkit.errors import InputError
from trainkit.parallel.lost_changes import LostChanges
from trainkit.parallel.unused_parameters import UsedParameters, token_for
from trainkit.tree import Tree

T = TypeVar("T")
StateCopier = Callable[[Tree], Tree]  # copies live tensors for a checkpoint, as `whole` does. Every rank must call it
NO_AUTO_UNDER_FSDP = (
    "train.accumulate=auto doesn't work under FSDP, whose ranks can't leave a backward pass together. "
    "Give train.accumulate a number; a run can be resumed with a higher one."
)
NOT_EXACT_UNDER_FSDP = (
    "train.exact doesn't work under FSDP, whose sums depend on the number of ranks. Set train.strategy=ddp, or leave "
    "train.exact out: train.virtual_ranks alone gives the same run to rounding."
)
NO_REPLAY_UNDER_FSDP = (
    "must see all microbatches, so it is replayed, which this torch's FSDP doesn't allow. Upgrade torch to 2.14, or "
    "set train.accumulate=1 or train.strategy=ddp."
)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def shard(
    root: nn.Module, model: nn.Module, device: torch.device, shard_ranks: int, gathered_dtype: torch.dtype | None
) -> nn.Module:
    """Make units of the blocks of `model`, of at most a quarter of its parameters, and one of `root` for the rest."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = _mesh(device, shard_ranks)
    policy = MixedPrecisionPolicy()
    if gathered_dtype is not None:  # the inputs are autocast's business, which leaves coordinates and targets exact
        policy = MixedPrecisionPolicy(gathered_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 0:
            raise InputError(
                f"FSDP can't shard {name}, which has no dimension. Give it the shape (1,) in Recipe.model, with "
                "nn.Parameter(value.reshape(1)), or set train.strategy=ddp."
            )
    for parameter in root.parameters():  # FSDP refuses channels-last weights
        parameter.data = parameter.data.contiguous()
    uses = Counter(id(parameter) for _, parameter in root.named_parameters(remove_duplicate=False))
    for block in _blocks(model, _size(root) // 4):
        if all(uses[id(parameter)] == 1 for parameter in block.parameters()):  # tied weights stay with the root
            fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(root, mesh=mesh, mp_policy=policy)
    return root


def _mesh(device: torch.device, shard_ranks: int) -> Any:
    """Make the mesh. With fewer `shard_ranks` than ranks it is HSDP's, whose rows of consecutive ranks are replicas."""
    from torch.distributed.device_mesh import DeviceMesh

    everyone = dist.group.WORLD
    assert everyone is not None
    if shard_ranks == everyone.size():
        return DeviceMesh.from_group(everyone, device.type)
    ranks = torch.arange(everyone.size(), device=CPU).view(-1, shard_ranks)
    timeout = timedelta(seconds=compat.timeout_of(everyone))
    groups: Any = [dist.new_subgroups_by_enumeration(table.tolist(), timeout)[0] for table in (ranks.T, ranks)]
    return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=("replicate", "shard"))


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _blocks(module: nn.Module, limit: int) -> Iterator[nn.Module]:
    """Yield the outermost blocks with at most `limit` parameters, or with no blocks inside them.

    A single layer outside a container is none, since its owner may read its weights without calling it. So does a
    layer of peft's with the one that it wraps.
    """
    for child in module.children():
        inner = [] if hasattr(child, "get_base_layer") else list(_blocks(child, limit))
        is_block = isinstance(module, _CONTAINERS) or bool(list(child.children()))
        can_be_called = type(child).forward is not nn.Module.forward and not isinstance(child, nn.ParameterList)
        has_right_size = _size(child) > 0 and (_size(child) <= limit or not inner)
        if is_block and can_be_called and has_right_size and compat.fsdp_takes(child):
            yield child
        else:
            yield from inner


def units_in(module: nn.Module) -> list[Any]:
    """List the modules that gather their weights together, the outer ones first."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return []
    return [unit for unit in module.modules() if isinstance(unit, fsdp.FSDPModule)]


def is_sharded(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "full_tensor")


def own_part(tensor: Any) -> Tensor:
    """Give this rank's shard, or all of a tensor that has none."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def copy_to_cpu(tensor: Tensor) -> Tensor:
    if type(tensor) in (Tensor, nn.Parameter) and transport.is_plain(tensor):
        source = tensor if tensor.is_contiguous() else tensor.cpu()  # or a GPU would need memory to rearrange it
        return transport.empty(tensor.shape, tensor.dtype, CPU).copy_(source.detach())
    layout = torch.preserve_format if tensor.is_sparse else torch.contiguous_format
    return tensor.detach().to("cpu", copy=True, memory_format=layout)


def whole(group: Group, value: Tree) -> Tree:
    """Copy the tree to rank 0's CPU, with sharded tensors joined. Every rank must call it.

    The others get None in place of each tensor.
    """

    def fetch(tensor: Any) -> Tensor | None:
        if is_sharded(tensor):
            tensor = tensor.full_tensor()
        return copy_to_cpu(tensor) if group.is_main else None

    return tree.map_tensors(fetch, value)


def _refuse_second_derivatives(_gradient: Tensor | None) -> None:
    if torch.is_grad_enabled():
        raise InputError(
            "create_graph=True can't pass through a block of FSDP, which frees the block's weights after the first "
            "backward pass. Use train.strategy=ddp."
        )


class _Weight(NamedTuple):
    """Where FSDP puts a parameter's gathered tensor while its unit runs."""

    layer: nn.Module
    attribute: str
    shard: Tensor
    number: int | None  # in `UsedParameters`, unless it is frozen


class Sharded:
    is_whole_on_main = False
    seconds_waited = 0.0  # the ranks meet in a handshake before each block

    def __init__(self, group: Group, wrapped: nn.Module, model: nn.Module) -> None:
        self.group = group
        self.wrapped = wrapped
        self.used = UsedParameters(model)
        self._units = units_in(wrapped)
        self._device = next(wrapped.parameters()).device
        self.can_stop_a_pass = hasattr(self._units[0], "reset_iter_state")
        self._gathered: dict[int, Tensor] = {}  # by the parameter's number
        self._hooks = contextlib.ExitStack()
        self._changes = LostChanges(model)
        names = {module: name for name, module in model.named_modules()}
        for unit in self._units:
            check = functools.partial(self._before_unit, names.get(unit, ""))
            self._hooks.enter_context(unit.register_forward_pre_hook(check, prepend=True))

    def prepare_to_train(self, survives_oom: bool) -> None:
        if survives_oom:
            raise InputError(NO_AUTO_UNDER_FSDP)
        numbers = {id(parameter): number for number, parameter in enumerate(self.used.parameters)}
        taken: set[nn.Module] = set()
        for unit in reversed(self._units):  # a layer belongs to the innermost unit around it
            layers = [layer for layer in unit.modules() if layer not in taken]
            taken.update(layers)
            weights = [
                _Weight(layer, attribute, parameter, numbers.get(id(parameter)))
                for layer in layers
                for attribute, parameter in layer.named_parameters(recurse=False)
            ]
            look = self._changes.watch(
                [(layer, attribute) for layer, attribute, shard, _ in weights if is_sharded(shard)]
            )
            self._hooks.enter_context(unit.register_forward_hook(look, prepend=True))
            leave_token = functools.partial(self._after_unit, weights)
            self._hooks.enter_context(unit.register_forward_hook(leave_token, prepend=True))

    def lost_change(self) -> str:
        """Say which weight the loss has changed in vain, if this rank has seen one."""
        return self._changes.problem()

    def recover(self) -> None:
        raise InputError(NO_AUTO_UNDER_FSDP)

    def close(self) -> None:
        self._hooks.close()

    def forward(self, work: Callable[[], T], is_only_pass: bool) -> T:
        """Run `work`, with one more output that always has a graph, since FSDP hangs its backward pass on those."""
        result, token = self.wrapped(lambda: (work(), dummy_input(self._device).clone()))
        context.keep(token)
        return result

    def backward(self, roots: list[Tensor], gradients: list[Tensor], is_last: bool) -> None:
        """Go backward. Each pass averages its gradients over the ranks, so that they never lie whole."""
        if roots:
            torch.autograd.backward(roots, gradients)
        self.used.require_frozen_to_stay_so()

    def begin_turns(self) -> bool:
        return False

    def share_gradients(self) -> None:
        pass

    def forget_pass(self) -> None:
        """Drop what FSDP holds of a pass that was stopped."""
        if self.can_stop_a_pass:
            self._units[0].reset_iter_state()
        for gathered in self._gathered.values():
            gathered.grad = None

    def infer(self, work: Callable[[], T]) -> T:
        return self.wrapped(work)

    def end_inference(self) -> None:
        """Shard the weights again, which FSDP may have kept whole for a backward pass that won't come."""
        for unit in self._units:
            unit.reshard()

    @contextlib.contextmanager
    def callable_directly(self) -> Iterator[None]:
        """Let the model run outside `infer` too, without gradients. Between its calls all weights are sharded.

        A block gathers its own weights. Those of the outermost unit are gathered around any call that may need them.
        """
        root: Any = self.wrapped
        in_blocks = {layer for unit in self._units if unit is not root for layer in unit.modules()}
        depth = 0

        def before(*_: object) -> None:
            nonlocal depth
            depth += 1
            if depth == 1:
                self._before_unit("", root, None)
                root.unshard()

        def after(*_: object) -> None:
            nonlocal depth
            depth -= 1
            if depth == 0:
                root.reshard()

        with contextlib.ExitStack() as hooks:
            for layer in root.modules() if root in self._units else []:
                if layer is not root and layer not in in_blocks and _size(layer):
                    hooks.enter_context(layer.register_forward_pre_hook(before, prepend=True))
                    hooks.enter_context(layer.register_forward_hook(after, always_call=True))
            yield

    @compat.uncompiled
    def _before_unit(self, name: str, _unit: nn.Module, _inputs: object) -> None:
        """Compare the unit's name across ranks before it gathers its weights, as FSDP's collectives are unchecked."""
        handshake(self.group, Call(f'sharded layer "{name}"', user_line(), remedy=SAME_BLOCKS))

    @compat.uncompiled
    def _after_unit(self, weights: list[_Weight], unit: nn.Module, _inputs: object, output: Tree) -> None:
        """Leave a token, so that the unit's backward pass and its collectives run whatever this rank's loss uses."""
        if not torch.is_grad_enabled():
            return
        to_visit = [tensor for tensor in tree.tensors(output) if tensor.requires_grad]
        if unit is not self.wrapped:
            for tensor in to_visit:
                tensor.register_hook(_refuse_second_derivatives)
        for layer, attribute, shard, number in weights:
            gathered = compat.own_parameters(layer)[attribute]
            if number is None or gathered is None or is_sharded(gathered):
                continue
            to_visit.append(gathered)
            if number not in self._gathered:
                self._gathered[number] = gathered
                self._hooks.enter_context(
                    gathered.register_hook(functools.partial(self._note, number, shard, gathered))
                )
        if to_visit:
            context.keep(token_for(to_visit))

    @compat.uncompiled
    def _note(self, number: int, shard: Tensor, gathered: Tensor, gradient: Tensor | None) -> Tensor | None:
        """Note the gradient, and pass it through the parameter's own hooks, which FSDP would never call."""
        self.used.note(number, gradient)
        if gradient is None and gathered.grad is None:  # FSDP reduces only the gradients that exist
            gathered.grad = torch.zeros_like(gathered)
        if gradient is not None and shard is not gathered:
            for hook in list(compat.gradient_hooks(shard).values()):
                changed = hook(gradient)
                gradient = gradient if changed is None else changed.to(gathered.dtype)
        return gradient
