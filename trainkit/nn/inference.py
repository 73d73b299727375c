"""Runs a model for evaluation: without gradients, unless the user's code takes some itself, as for a penalty.

Such code begins by marking a tensor with `requires_grad`, so gradients are switched on at that moment, and no batch
runs twice. Code that differentiates by the parameters gives no such sign. It fails without gradients, and is then run
again.
"""

import traceback
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainkit import tree
from trainkit.tree import Tree

_MARKS = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
_DIFFERENTIATES = (torch.autograd.grad.__code__, torch.autograd.backward.__code__)


class _GradientsOnRequest(TorchFunctionMode):
    has_switched = False

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_request = (func in _MARKS and args[0].requires_grad) or (kwargs or {}).get("requires_grad")
        if is_request and not torch.is_grad_enabled():
            self.has_switched = True
            torch.set_grad_enabled(True)
        return result


class Inference:
    """For one evaluation. Its first batch shows which way the others need."""

    def __init__(self) -> None:
        self._gradients: Literal["on request", "never", "always"] = "on request"

    def run(self, call: Callable[[], Tree]) -> Tree:
        """`call` must start afresh each time."""
        if self._gradients == "on request":
            mode = _GradientsOnRequest()
            try:
                with torch.no_grad(), mode:
                    result = call()
                self._gradients = "on request" if mode.has_switched else "never"
                return tree.map_tensors(Tensor.detach, result) if mode.has_switched else result
            except RuntimeError as error:
                if not (mode.has_switched or _lacked_gradients(error)):
                    raise
                # Code with an `enable_grad` block of its own may count on having none outside it.
                self._gradients = "always" if _lacked_gradients(error) else "never"
        if self._gradients == "never":
            try:
                with torch.no_grad():
                    return call()
            except RuntimeError as error:
                if not _lacked_gradients(error):
                    raise
            self._gradients = "always"
        with torch.enable_grad():
            return tree.map_tensors(Tensor.detach, call())


def _lacked_gradients(error: RuntimeError) -> bool:
    return any(frame.f_code in _DIFFERENTIATES for frame, _ in traceback.walk_tb(error.__traceback__))
