"""Schedule-free optimisers, which have `train()` and `eval()` and keep one set of weights for each.

They take gradients at the training weights, and the eval weights are the better model. So those are scored and go into
model.pt, while a checkpoint holds both. Switching there and back rounds, so the training weights are restored from a
copy. Otherwise a run's result would depend on how often it was evaluated or saved.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.parallel.fsdp import StateCopier, own_part


class ScheduleFree:
    """The switch between training and eval weights. It does nothing unless some optimiser is schedule-free."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Any]) -> None:
        self.model = model
        self._optimizers = [each for each in optimizers if _has_modes(each)]
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        self._parameters = {parameter for group in groups for parameter in group["params"]}
        self._set_aside: dict[Tensor, Tensor] = {}  # the training weights, on the CPU
        self.take_out()

    @torch.no_grad()
    def put_in(self) -> None:
        """Put the eval weights into the model, until `take_out`."""
        self._set_aside = {parameter: own_part(parameter).to("cpu", copy=True) for parameter in self._parameters}
        for optimizer in self._optimizers:
            optimizer.eval()

    @torch.no_grad()
    def take_out(self) -> None:
        for optimizer in self._optimizers:
            optimizer.train()
        set_aside, self._set_aside = self._set_aside, {}
        for parameter, values in set_aside.items():
            own_part(parameter).copy_(values)

    def state_dict(self, copy: StateCopier) -> dict[str, dict[str, Tensor]]:
        if not self._optimizers:
            return {}
        state = self.model.state_dict(keep_vars=True)
        by_name = {name: each for name, each in state.items() if isinstance(each, Tensor) and each in self._parameters}
        self.put_in()
        try:
            return {"eval_weights": copy(by_name)}
        finally:
            self.take_out()


def _has_modes(optimizer: Any) -> bool:
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))
