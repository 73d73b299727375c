"""`Optimiser`: torch's optimiser, its schedule and the loss scaler, which move and are saved together."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainkit.errors import InputError
from trainkit.train import files
from trainkit.train.fsdp import is_sharded, sharded_like, whole
from trainkit.train.replica import Replica

OptimizerFactory = Callable[..., torch.optim.Optimizer]
SchedulerFactory = Callable[..., LRScheduler]
Rates = list[float]  # of the parameter groups
LEAST_SCALE = 2.0**-14
_NOT_RESTORED = ("params", "lr", "initial_lr", "fused", "foreach", "capturable")  # the schedule's or the device's


class Optimiser:
    def __init__(
        self, replica: Replica, optimizer: OptimizerFactory, scheduler: SchedulerFactory, total_steps: int | None
    ) -> None:
        self.group = replica.group
        self.clip_norm = replica.settings.clip_norm
        self.parameters = replica.parallel.usage.parameters
        self.optimizer = _build_optimizer(optimizer, replica)
        self.scheduler = _build_scheduler(scheduler, self.optimizer, total_steps)
        self.scaler = replica.precision.scaler()
        self._device = replica.device
        self._steps = 0  # that the schedule has taken

    def rates(self) -> Rates:
        return [float(group["lr"]) for group in self.optimizer.param_groups if group.get("lr") is not None]

    def expects_overflows(self) -> bool:
        """The scaler skips such a step and halves its scale. Once that is tiny, the scale isn't the cause."""
        return self.scaler.is_enabled() and self.scaler.get_scale() > LEAST_SCALE

    def scaled(self, weight: float, like: Tensor) -> Tensor:
        """The gradient to start a loss's backward pass with."""
        return self.scaler.scale(torch.full_like(like, weight))

    def update(self) -> None:
        """Apply the gradients, and move the schedule on."""
        if any(parameter.grad is not None for parameter in self.parameters):
            if self.scaler.is_enabled():  # it sets itself up at its first use, which a filler's rank hasn't had
                self.scaler.scale(torch.ones((), device=self._device))
            if self.clip_norm:
                self.scaler.unscale_(self.optimizer)
                torch.nn.utils.clip_grad_norm_(self.parameters, self.clip_norm)
            self.scaler.step(self.optimizer)
            self.scaler.update()
        self.advance_schedule()

    def advance_schedule(self) -> None:
        self._steps += 1
        if self._steps > 1:
            self.scheduler.step()
            return
        with warnings.catch_warnings():  # torch objects where the first update was skipped or is being replayed
            warnings.filterwarnings("ignore", ".*lr_scheduler.step")
            self.scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        """Whole, on rank 0's CPU. Every rank must call it."""
        state = self.optimizer.state_dict()
        # What a file can't hold, such as a function, comes from the factory again.
        groups = [
            {key: value for key, value in group.items() if files.is_plain(value)} for group in state["param_groups"]
        ]
        return whole(self.group, {"optimizer": state | {"param_groups": groups}, "scaler": self.scaler.state_dict()})

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """The schedule is replayed and not loaded, so that a run can be extended."""
        while self._steps < saved["step"]:
            self.advance_schedule()

        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        state = {}
        for number, values in saved["optimizer"]["state"].items():
            state[number] = {key: _laid_out_like(value, parameters[number]) for key, value in values.items()}
        groups = self.optimizer.state_dict()["param_groups"]
        for group, stored in zip(groups, saved["optimizer"]["param_groups"]):
            group.update({key: value for key, value in stored.items() if key not in _NOT_RESTORED})
        self.optimizer.load_state_dict({"state": state, "param_groups": groups})
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])


def _laid_out_like(value: object, parameter: Tensor) -> object:
    """State of a parameter's shape, sharded or strided as that is. Fused optimisers rely on the strides."""
    if not isinstance(value, Tensor) or value.is_sparse or value.dim() == 0 or value.shape != parameter.shape:
        return value
    if is_sharded(parameter):
        return sharded_like(value, parameter)
    return torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _build_optimizer(factory: OptimizerFactory, replica: Replica) -> torch.optim.Optimizer:
    parameters = list(replica.model.parameters())
    if _leaves_fusing_open(factory) and all(map(_can_fuse, parameters)):
        factory = functools.partial(factory, fused=True)
    try:
        optimizer = factory(replica.recipe.parameters(replica.model))
    except ValueError as error:
        raise InputError(f"the optimiser can't be built: {error}") from error
    known = set(map(id, parameters))
    if any(id(parameter) not in known for group in optimizer.param_groups for parameter in group["params"]):
        raise InputError(
            "Recipe.parameters gave a parameter outside the model, which the ranks would not share. "
            "Move it into the model."
        )
    return optimizer


def _leaves_fusing_open(factory: OptimizerFactory) -> bool:
    if not isinstance(factory, functools.partial) or factory.func not in (torch.optim.AdamW, torch.optim.Adam):
        return False
    return "fused" not in factory.keywords and "foreach" not in factory.keywords


def _can_fuse(parameter: Tensor) -> bool:
    if is_sharded(parameter) or not parameter.is_floating_point():
        return False
    return parameter.stride() == torch.empty_like(parameter, device="meta").stride()  # as its state's will be


def _build_scheduler(factory: SchedulerFactory, optimizer: torch.optim.Optimizer, steps: int | None) -> LRScheduler:
    name = _length_argument(factory)
    scheduler = factory(optimizer, **{name: steps}) if name else factory(optimizer)
    if isinstance(scheduler, ReduceLROnPlateau):
        raise InputError("a schedule must depend on the step alone, and ReduceLROnPlateau depends on a score.")
    return scheduler


def _length_argument(factory: SchedulerFactory) -> str | None:
    """The argument that takes the run's length: the second if it has no default, or else `total_steps`."""
    parameters = inspect.signature(factory).parameters
    named = [p for p in parameters.values() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    required = [parameter.name for parameter in named if parameter.default is parameter.empty]
    if len(required) > 1:
        return required[1]
    if "total_steps" in parameters and parameters["total_steps"].default is None:
        return "total_steps"
    return None
