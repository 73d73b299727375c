"""`Phase`: all that makes one update of the weights: an optimiser or several, their schedulers, and a loss scaler.

Most recipes have one phase in a step, and a GAN has two. A phase can take a snapshot before its update, so that a step
which fails later on can be rolled back.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainkit import compat, tree
from trainkit.errors import InputError
from trainkit.optim.lr_scheduler import SchedulerAdapter
from trainkit.parallel.chunks import joined, laid_out_like
from trainkit.parallel.fsdp import own_part

OptimizerFactory = Callable[..., Optimizer | Iterable[Optimizer]]
LEAST_SCALE = 2.0**-14
_NOT_RESTORED = ("params", "lr", "initial_lr", "fused", "foreach", "capturable")  # the schedule's or the device's


class Snapshot(NamedTuple):
    """All that an update changes, apart from the parameters."""

    states: list[dict[Tensor, Any]]  # by optimiser, with the live tensors
    values: list[tuple[Tensor, Tensor]]  # this rank's part of each of those, and its copy
    groups: list[dict[str, Any]]
    scaler: dict[str, Any]


class _Together:
    """Several optimisers as one, so that the scaler makes all of them skip a step or none.

    The scaler also unscales and checks the gradients of `others`, which no optimiser updates.
    """

    def __init__(self, optimizers: list[Optimizer], others: list[Tensor]) -> None:
        self.optimizers = optimizers
        self.others = others

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [*groups_of(self.optimizers), {"params": self.others}]

    def step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()


class Phase:
    def __init__(
        self,
        optimizers: list[Optimizer],
        schedulers: list[SchedulerAdapter],
        scaler: torch.amp.GradScaler,
        clip_norm: float | None,
        parameters: Sequence[Tensor] | None,
    ) -> None:
        """Check and clip the gradients of `parameters`, or of the optimisers' own if that is None."""
        self.optimizers = optimizers
        self.schedulers = schedulers
        self.scaler = scaler
        self.clip_norm = clip_norm
        updated = [parameter for optimizer in optimizers for parameter in _parameters_of(optimizer)]
        self.parameters = updated if parameters is None else parameters
        owned = set(updated)
        others = [parameter for parameter in self.parameters if parameter not in owned]
        self._joined: Any = _Together(optimizers, others) if len(optimizers) > 1 or others else optimizers[0]

    @property
    def groups(self) -> list[dict[str, Any]]:
        return groups_of(self.optimizers)

    def without_scaler(self) -> "Phase":
        unscaled = copy.copy(self)
        unscaled.scaler = torch.amp.GradScaler(enabled=False)
        return unscaled

    def expects_overflows(self) -> bool:
        """Tell whether the scaler should skip an overflow and halve its scale. A tiny scale isn't the cause of one."""
        return self.scaler.is_enabled() and self.scaler.get_scale() > LEAST_SCALE

    def scaled(self, weight: float | Tensor, like: Tensor) -> Tensor:
        """Give the gradient to start a loss's backward pass with."""
        gradient = weight.to(like).expand_as(like) if isinstance(weight, Tensor) else torch.full_like(like, weight)
        return self.scaler.scale(gradient)

    def update(self, norm: float) -> None:
        """Clip the gradients, whose `norm` over all ranks is known, and apply them."""
        if all(parameter.grad is None for parameter in self.parameters):
            return
        if self.scaler.is_enabled():  # it sets itself up at its first use, which a filler's rank hasn't had
            self.scaler.scale(torch.ones((), device=self.parameters[0].device))
        if self.clip_norm and norm + 1e-6 > self.clip_norm:  # as clip_grad_norm_, which would take the norm again
            gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
            compat.multiply_all(gradients, self.clip_norm / (norm + 1e-6))
        self.scaler.step(self._joined)
        self.scaler.update()

    @torch.no_grad()
    def snapshot(self) -> Snapshot:
        values = []

        def keep(tensor: Tensor) -> Tensor:
            own = own_part(tensor)  # which is copied much faster than a DTensor
            values.append((own, own.clone()))
            return tensor

        states = [tree.map_tensors(keep, dict(own_state(optimizer))) for optimizer in self.optimizers]
        return Snapshot(states, values, [dict(group) for group in self.groups], self.scaler.state_dict())

    @torch.no_grad()
    def restore(self, snapshot: Snapshot) -> None:
        for tensor, values in snapshot.values:
            tensor.copy_(values)
        for optimizer, state in zip(self.optimizers, snapshot.states):
            own_state(optimizer).clear()
            own_state(optimizer).update(state)
        for group, before in zip(self.groups, snapshot.groups):
            group.update(before)
        self.scaler.load_state_dict(snapshot.scaler)

    def state_dict(self, is_storable: Callable[[object], bool]) -> dict[str, Any]:
        """Give the state of the optimisers, schedulers and scaler. Its tensors are live, and may be sharded."""
        first, *others = [_state_of(optimizer, is_storable) for optimizer in self.optimizers]
        state: dict[str, Any] = {"optimizer": first, "scaler": self.scaler.state_dict()}
        if others:
            state["other_optimizers"] = others
        schedules = [scheduler.state_dict() for scheduler in self.schedulers]
        if any(schedules):
            state["schedules"] = schedules
        return state

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, [saved["optimizer"], *saved.get("other_optimizers", [])]):
            _load(optimizer, state)
        for scheduler, state in zip(self.schedulers, saved.get("schedules", [])):
            scheduler.load_state_dict(state)
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])


def groups_of(optimizers: list[Optimizer]) -> list[dict[str, Any]]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def _parameters_of(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_zero(optimizer: Any) -> bool:
    """Tell whether it is a ZeroRedundancyOptimizer, with which each rank keeps the state of some parameters."""
    return hasattr(optimizer, "consolidate_state_dict")


def own_state(optimizer: Any) -> dict[Tensor, Any]:
    """Give an optimiser's state by parameter, as far as this rank holds it."""
    return optimizer.optim.state if is_zero(optimizer) else optimizer.state


def _state_of(optimizer: Any, is_storable: Callable[[object], bool]) -> dict[str, Any]:
    """Give a state dict without the settings that no file can hold, such as functions. The factory restores those."""
    if is_zero(optimizer):
        optimizer.consolidate_state_dict(to=0)
        if optimizer.rank != 0:
            return {}
    state = optimizer.state_dict()
    groups = [{key: value for key, value in group.items() if is_storable(value)} for group in state["param_groups"]]
    return state | {"param_groups": groups}


def _load(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    parameters = _parameters_of(optimizer)
    state = {}
    for number, values in saved["state"].items():
        state[number] = {key: laid_out_like(value, parameters[number]) for key, value in values.items()}
    groups = (Optimizer.state_dict(optimizer) if is_zero(optimizer) else optimizer.state_dict())["param_groups"]
    for group, stored in zip(groups, joined(saved["param_groups"])):
        group.update({key: value for key, value in stored.items() if key not in _NOT_RESTORED})
    others = {key: joined(value) for key, value in saved.items() if key not in ("state", "param_groups")}
    optimizer.load_state_dict({**others, "state": state, "param_groups": groups})
    if is_zero(optimizer):
        optimizer.state.clear()  # a second copy of this rank's, which it never reads


def build_optimizers(factory: OptimizerFactory, given: Any, model: nn.Module) -> list[Optimizer]:
    """Build and check the optimisers for `given`, which are some of the model's parameters, or groups of them."""
    parameters = list(model.parameters())
    if _leaves_fusing_open(factory) and all(map(_can_fuse, parameters)):
        factory = functools.partial(factory, fused=True)
    try:
        built: Any = factory(given)
    except ValueError as error:
        raise InputError(f"the optimiser can't be built: {error}") from error
    optimizers = list(built) if isinstance(built, (list, tuple)) else [built]
    if not optimizers or not all(hasattr(optimizer, "param_groups") for optimizer in optimizers):
        raise InputError(f"the optimiser factory must return an optimiser or a list of them, not {str(built)[:100]}.")

    owned = [set(map(id, _parameters_of(optimizer))) for optimizer in optimizers]
    everything = set().union(*owned)
    if not everything <= set(map(id, parameters)):
        raise InputError(
            "Recipe.parameters gave a parameter outside the model, which the ranks would not share. "
            "Move it into the model."
        )
    if len(everything) < sum(map(len, owned)):
        raise InputError("two optimisers of the list share a parameter, which would be updated twice. Give it to one.")
    return optimizers


def is_torchs(factory: OptimizerFactory | None) -> bool:
    """Tell whether the factory is known to build one of torch's own optimisers."""
    built = factory.func if isinstance(factory, functools.partial) else factory
    return getattr(torch.optim, getattr(built, "__name__", ""), False) is built


def _leaves_fusing_open(factory: OptimizerFactory) -> bool:
    if not isinstance(factory, functools.partial) or factory.func not in (torch.optim.AdamW, torch.optim.Adam):
        return False
    return "fused" not in factory.keywords and "foreach" not in factory.keywords


def _can_fuse(parameter: Tensor) -> bool:
    if not parameter.is_floating_point():
        return False
    own = own_part(parameter.detach())
    return own.stride() == torch.empty_like(own, device="meta").stride()  # as its state's will be
