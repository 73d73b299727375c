"""Runs a model for evaluation without gradients, unless the user's code differentiates, as for a penalty.

Only the attempt shows that. Marking a tensor with `requires_grad` doesn't, since transformers does so in every call.
"""

import traceback
from collections.abc import Callable

import torch
from torch import Tensor

from trainkit import tree
from trainkit.data.rng import Generators
from trainkit.tree import Tree

_DIFFERENTIATES = (torch.autograd.grad.__code__, torch.autograd.backward.__code__)


class Inference:
    def __init__(self, recipe: object, device: torch.device) -> None:
        self.recipe = recipe
        self.device = device
        self._needs_gradients = False

    def run(self, call: Callable[[], Tree]) -> Tree:
        """Run `call` without gradients. If it needs them, undo its draws and changes to the recipe, and try again."""
        if not self._needs_gradients:
            before, generators = dict(vars(self.recipe)), Generators(self.device)
            lengths = [(value, len(value)) for value in before.values() if isinstance(value, list)]
            try:
                with torch.no_grad():
                    return call()
            except RuntimeError as error:
                if not any(frame.f_code in _DIFFERENTIATES for frame, _ in traceback.walk_tb(error.__traceback__)):
                    raise
            self._needs_gradients = True
            generators.restore()
            vars(self.recipe).clear()
            vars(self.recipe).update(before)
            for value, length in lengths:
                del value[length:]
        with torch.enable_grad():
            return tree.map_tensors(Tensor.detach, call())
