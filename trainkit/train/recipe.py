"""`Recipe`: what a user writes to train something."""

from pathlib import Path
from typing import Any

from torch import nn

from trainkit.data.collate import collate
from trainkit.data.fetch import AnyDataset
from trainkit.data.sampler import Costs
from trainkit.train import parallel
from trainkit.tree import Tree


class NoWriter:
    """Stands in for the TensorBoard writer off rank 0."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None


class Recipe:
    """Data, model and loss. The constructor's arguments are the config's `recipe.*` keys.

    `model` is typed as Any, since its class is the subclass's own. The attributes below are set before any
    method is called; a subclass needn't call `super().__init__()`.
    """

    out: Path = Path()  # the folder for this job's files
    writer: Any = NoWriter()  # TensorBoard's SummaryWriter on rank 0
    global_step: int = 0  # optimiser steps so far
    run_mode: str = "train"  # the config's `mode`

    def dataset(self, split: str) -> AnyDataset:
        """The data set of "train" or "val", the same on every rank; None where there is none."""
        raise NotImplementedError(f"{type(self).__name__} must define dataset(self, split)")

    def model(self) -> nn.Module:
        raise NotImplementedError(f"{type(self).__name__} must define model(self)")

    def loss(self, model: Any, batch: Tree) -> Tree:
        """A `Mean`, a tensor (the mean over this rank's samples), or a dict of these, which are summed."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(self, model, batch)")

    def collate(self, samples: list[Tree]) -> Tree:
        return collate(samples)

    def cost(self, split: str) -> Costs | None:
        """A number per sample, by which each global batch is dealt out; None for equal counts."""
        return None

    def predict(self, model: Any, batch: Tree) -> Tree:
        """A tree with one row or list entry per sample. Without it and `score`, evaluation reports the loss."""
        raise NotImplementedError(f"{type(self).__name__} must define predict(self, model, batch)")

    def score(self, predictions: Tree) -> dict[str, float]:
        """Called on rank 0 with all of "val" once, in data set order, on the CPU."""
        raise NotImplementedError(f"{type(self).__name__} must define score(self, predictions)")

    def parameters(self, model: Any) -> Any:
        """The optimiser's parameters, or groups of them."""
        return [parameter for parameter in model.parameters() if parameter.requires_grad]

    def wrap(self, module: nn.Module) -> nn.Module:
        """Put DDP or FSDP around `module`, whose forward runs `loss` and whose `.model` is the model."""
        return parallel.wrap(module)

    def state_dict(self) -> dict[str, Any]:
        """Plain data and tensors, such as a class mapping. It is saved beside model.pt and restored with it."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called before `dataset` and `model`."""


def defines(recipe: Recipe, method: str) -> bool:
    """Whether the recipe has a method of its own in place of the base class's."""
    own = getattr(recipe, method)
    return getattr(own, "__func__", None) is not getattr(Recipe, method)
