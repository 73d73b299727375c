"""Stops a user's own loop that would weigh unequal local batches alike.

DDP averages the ranks' gradients, so a plain mean over a smaller local batch gives its samples too much weight. A hook
on all optimisers sees each update, and asks whether `loader.mean`, a gather or a reduction has run since the last one.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trainkit import compat, world
from trainkit.comm.callsite import script_line
from trainkit.comm.context import WEIGH_THE_LOSS, context
from trainkit.errors import InputError

_in_a_pass: list["WeightingCheck"] = []  # the one that handed out a batch last comes last


class WeightingCheck:
    """Watches the updates during the passes of one `Loader`."""

    def __init__(self, made_at: str) -> None:
        self.has_weighted = False  # `loader.mean` has run since the last update
        self._made_at = made_at
        self._is_new = False  # a batch has come since then, and gradients were on
        self._is_sure = False  # the loop is known to train on these batches, even if another loader's came later

    @contextlib.contextmanager
    def watching(self, will_be_uneven: Callable[[], bool]) -> Iterator[None]:
        """Watch one pass. Its plan is looked at only once an update has come without weights."""
        self._will_be_uneven = functools.cache(will_be_uneven)
        self._was_uneven = self._was_plain = self.has_weighted = False
        self._joined: int | None = None
        self._raw_collectives = compat.raw_collectives(dist.group.WORLD)
        try:
            yield
        finally:
            _in_a_pass[:] = [check for check in _in_a_pass if check is not self]

    def note_batch(self, is_uneven: bool) -> None:
        if self._joined is None:
            _hook_the_optimizers()
            self._joined = context.joined
        self._was_uneven |= is_uneven
        self._is_new = torch.is_grad_enabled()
        _in_a_pass[:] = [*(check for check in _in_a_pass if check is not self), self]

    def note_step(self) -> None:
        self._is_sure = torch.is_grad_enabled()
        self._is_new &= self._is_sure

    def check(self, optimizer: Optimizer) -> None:
        if not self._trains_a_model(optimizer):
            return
        if self._is_new:
            # A batch that came before another loader's may only have been looked at, unless one comes for each update.
            if self._is_sure or self is _in_a_pass[-1]:
                self._was_plain |= not self.has_weighted and self._joined == context.joined
            if self._was_plain and (self._was_uneven or self._will_be_uneven()):
                raise InputError(
                    f"rank {world.current().rank}: the update at {script_line()} would weigh the ranks' losses alike, "
                    f"but the Loader made at {self._made_at} has local batches of unequal sizes in this pass. "
                    f"{WEIGH_THE_LOSS} If its batches are only scored, take them under torch.no_grad()."
                )
            self._joined, self.has_weighted = context.joined, False
        self._is_sure, self._is_new = self._is_new, False

    def _trains_a_model(self, optimizer: Optimizer) -> bool:
        """Tell a model's optimiser from one that fits plain tensors without communicating, as an attack does."""
        tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
        has_parameters = any(isinstance(tensor, torch.nn.Parameter) for tensor in tensors)
        return has_parameters or compat.raw_collectives(dist.group.WORLD) != self._raw_collectives


@functools.cache
def _hook_the_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Check now, or after the step's closure, in which Lightning and LBFGS compute the loss."""
    if torch.compiler.is_compiling() or not _in_a_pass or context.step is not None:
        return None

    def check() -> None:
        for each in list(_in_a_pass):
            each.check(optimizer)

    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure):
        return check()

    @functools.wraps(closure, updated=())
    def checked(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        check()
        return loss

    return (args, kwargs | {"closure": checked}) if "closure" in kwargs else ((args[0], checked, *args[2:]), kwargs)
