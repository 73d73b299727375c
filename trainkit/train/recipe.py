"""`Recipe`, the class that a user fills in to train something: its data, its model and its loss.

A recipe says what one process would do with one batch. Ranks, wrappers and checkpoints are the trainer's business.
"""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from trainkit import compat
from trainkit.comm.context import context
from trainkit.data.collate import collate
from trainkit.data.fetch import AnyDataset
from trainkit.data.sampler import Costs
from trainkit.errors import InputError
from trainkit.metrics import accumulator
from trainkit.metrics.reporter import NoWriter
from trainkit.optim.phases import PhaseName
from trainkit.parallel import strategy
from trainkit.train.arguments import RecordsArguments
from trainkit.tree import Tree


class Recipe(RecordsArguments):
    """Data, model and loss. The constructor's arguments are the config's `recipe.*` keys.

    `model` is typed as Any, since its class is the subclass's own. The attributes below are set before any
    method is called; a subclass needn't call `super().__init__()`.
    """

    out: Path = Path()  # the folder for this job's files
    writer: Any = NoWriter()  # TensorBoard's SummaryWriter on rank 0
    global_step: int = 0  # optimiser steps so far
    run_mode: str = "train"  # the config's `mode`
    run_precision: str = "fp32"  # the config's `train.precision`
    run_split: str = "val"  # the data in hand: its split, or its name in a dict of data sets
    run_phase: str | None = None  # the update in hand, where `parameters` gives a dict

    # What the command line must know of the constructor's arguments, under "model", "data", "paths" and "output".
    config_keys: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    def dataset(self, split: str) -> AnyDataset:
        """Give the data set of "train", "val" or "test", the same on every rank; None where there is none.

        For evaluation it may be a dict of data sets, whose scores are `val/NAME/SCORE`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define dataset(self, split)")

    def model(self) -> nn.Module:
        """Build the model. Its tensors may be on the meta device, and are then sharded first and filled afterwards."""
        raise NotImplementedError(f"{type(self).__name__} must define model(self)")

    def init_weights(self, module: nn.Module) -> None:
        """Fill one layer of a model that was built on the meta device, where `weights` doesn't."""
        reset_parameters = compat.resetter(module)
        if reset_parameters is not None:
            reset_parameters()

    def loss(self, model: Any, batch: Tree) -> Tree:
        """Return a `Mean`, a tensor (the mean over this rank's samples), or a dict of these, which are summed."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(self, model, batch)")

    def collate(self, samples: list[Tree]) -> Tree:
        return collate(samples)

    def cost(self, split: str) -> Costs | None:
        """Give a number per sample, by which each global batch is dealt out; None for equal counts."""
        return None

    def sample_weights(self, split: str) -> Costs | None:
        """Give a number per training sample. An epoch then draws as many as there are, with replacement."""
        return None

    def predict(self, model: Any, batch: Tree) -> Tree:
        """Return one row or list entry per sample. Without it and `score`, evaluation reports the loss."""
        raise NotImplementedError(f"{type(self).__name__} must define predict(self, model, batch)")

    def score(self, predictions: Tree) -> dict[str, float]:
        """Score the predictions of all of "val". It runs on rank 0, and gets them in data set order on the CPU."""
        raise NotImplementedError(f"{type(self).__name__} must define score(self, predictions)")

    def parameters(self, model: Any) -> Any:
        """Give the optimizer's parameters, or groups of them. A dict of these gives one update per name, in order."""
        return [parameter for parameter in model.parameters() if parameter.requires_grad]

    def log(self, /, **values: object) -> None:
        """Record numbers or `Mean`s, pooled over ranks and microbatches. They are no part of the loss."""
        accumulator.log(values)

    def after_step(self, model: Any) -> None:
        """Change the model after each step's updates, as for a teacher. It runs on every rank, without gradients."""

    def after_eval(self, model: Any, scores: dict[str, float]) -> None:
        """Act on each evaluation. It runs on every rank: in eval mode, without gradients, with the training weights."""

    def on_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Take each record for metrics.jsonl as it is made. It runs on rank 0 alone, and training waits for it."""

    @contextlib.contextmanager
    def eval_weights(self) -> Iterator[None]:
        """Put the evaluated weights, such as `train.ema`'s, into the model, in `after_step` or `after_eval`."""
        use_them = context.eval_weights
        if use_them is None:
            raise InputError("self.eval_weights() works only in Recipe.after_step and Recipe.after_eval.")
        with use_them(), context.offering_eval_weights(contextlib.nullcontext):
            yield

    def export(self, model: Any, folder: Path) -> None:
        """Write the model's files, for `mode=export`. It runs on rank 0, with the whole model on the CPU."""
        raise NotImplementedError(f"{type(self).__name__} must define export(self, model, folder)")

    def wrap(self, module: nn.Module) -> nn.Module:
        """Put DDP or FSDP around `module`, whose forward runs `loss` and whose `.model` is the model."""
        return strategy.wrap(module)

    def state_dict(self) -> dict[str, Any]:
        """Give plain data and tensors, such as a class mapping, to be saved beside model.pt and restored with it."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take that state back, before `dataset` and `model` are called."""


def defines(recipe: Recipe, method: str) -> bool:
    """Tell whether the recipe overrides a method of the base class's. It may use the name for data."""
    own = getattr(recipe, method)
    return callable(own) and getattr(own, "__func__", None) is not getattr(Recipe, method)


def parameters_by_phase(recipe: Recipe, model: nn.Module) -> dict[PhaseName, Any]:
    given = recipe.parameters(model)
    if not isinstance(given, Mapping):
        return {None: given}
    if "params" in given:  # torch's dict for one group
        return {None: [given]}
    if not given or any(not isinstance(name, str) or isinstance(part, Tensor) for name, part in given.items()):
        raise InputError('a dict from Recipe.parameters names the updates of a step: {"critic": [parameters], ...}.')
    return dict(given)


@contextlib.contextmanager
def in_phase(recipe: Recipe, name: PhaseName) -> Iterator[None]:
    recipe.run_phase = name
    try:
        yield
    finally:
        recipe.run_phase = None
