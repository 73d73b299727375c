"""`Replica`: the recipe's model on this rank, built, wrapped, and called in the run's precision."""

import contextlib
import functools
import os
import traceback
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from trainkit import tree
from trainkit.comm import world
from trainkit.comm.calls import Call
from trainkit.comm.exchange import exchange_values, require_equal
from trainkit.comm.notices import warn_once
from trainkit.comm.objects import broadcast
from trainkit.comm.scope import scope
from trainkit.data import seeds
from trainkit.data.fetch import Minibatch
from trainkit.errors import InputError
from trainkit.nn.batchnorm import sync_batchnorm
from trainkit.train import weights
from trainkit.train.fsdp import whole
from trainkit.train.parallel import Outer, Parallel, adopt
from trainkit.train.precision import Precision
from trainkit.train.recipe import Recipe, defines
from trainkit.train.settings import Settings
from trainkit.tree import Tree

Method = Callable[[nn.Module, Tree], Tree]  # `Recipe.loss` or `Recipe.predict`
_TENSORS_AT_ONCE = 32  # in a copy from rank 0, to bound its memory


def build_model(recipe: Recipe, device: torch.device, seed: int) -> nn.Module:
    seeds.seed_alike(device, seed, "model")
    model = recipe.model()
    if not isinstance(model, nn.Module):
        raise InputError(f"Recipe.model must return an nn.Module, not {type(model).__name__}.")
    return model


class Replica:
    """Build it, load any weights into it, and then `distribute` it. Every rank must do all three."""

    def __init__(self, recipe: Recipe, settings: Settings) -> None:
        self.recipe = recipe
        self.settings = settings
        self.group = world.group()
        self.device = world.current().device
        self.precision = Precision(settings.precision, self.device)
        self._clean_up = contextlib.ExitStack()
        self._takes_gradients = False  # the recipe does, in this evaluation

        self.model = build_model(recipe, self.device, settings.seed)
        if settings.sync_bn:
            try:
                sync_batchnorm(self.model)
            except TypeError as error:
                remedy = "Or set train.sync_bn=false, and each rank keeps its own statistics."
                raise InputError(f"{error} {remedy}") from None
        self.precision.convert(self.model)
        if not self.model.training:  # else the layers that the recipe put in eval mode stay so
            self.model.train()

    def state_dict(self) -> Tree:
        """Whole, on rank 0's CPU. Every rank must call it."""
        return whole(self.group, self.model.state_dict())

    def load_state_dict(self, state: Mapping[str, Tensor], source: object = "The checkpoint") -> None:
        weights.fill(self.model, state, source)

    def distribute(self, wrap: bool = True) -> None:
        """Move the model to the device, make the ranks' models equal, and put the recipe's wrapper around them."""
        # FSDP moves a block at a time, and keeps only its shard of each.
        is_moved_by_fsdp = wrap and self.settings.strategy == "fsdp" and not defines(self.recipe, "wrap")
        if not is_moved_by_fsdp:
            self.model.to(self.device)
        self._require_one_layout()
        self._copy_from_main([*self.model.parameters(), *self.model.buffers()])
        if self.settings.compile:
            self.model.compile()
        outer = Outer(self.model, self.settings.strategy)
        self.parallel: Parallel = adopt(self.group, self.recipe.wrap(outer) if wrap else outer, self.model)
        self._clean_up.callback(self.parallel.close)

    def warn_of_layers_left_in_eval_mode(self) -> None:
        """`from_pretrained` gives a model in eval mode, and whatever is built around it is in training mode.

        Blocks that are frozen, or in which the mode changes nothing but BatchNorm, are taken to be meant so.
        """
        for name, block in self.model.named_modules():
            if block.training or not any(parameter.requires_grad for parameter in block.parameters()):
                continue
            if any(not layer.training and _rests_in_eval_mode(layer) for layer in block.modules()):
                warn_once(
                    f"{name!r} has trainable parameters, but Recipe.model left it in eval mode, as from_pretrained "
                    "does. So it trains without dropout and gradient checkpointing. Call .train() on it there, and "
                    "then .eval() on any BatchNorm that should stay frozen."
                )
                return

    def close(self) -> None:
        """Take our hooks off the model."""
        self._clean_up.close()

    def _require_one_layout(self) -> None:
        named = [*self.model.named_parameters(), *self.model.named_buffers()]
        if any(nn.parameter.is_lazy(tensor) for _, tensor in named):
            raise InputError("the model has lazy layers. Run it once in Recipe.model, so that they get their sizes.")
        layout = tree.digest([(name, str(tensor.shape), tensor.requires_grad) for name, tensor in named])
        summary = f"{sum(tensor.numel() for _, tensor in named):,} values, layout {layout}"
        call = Call("Recipe.model")
        summaries = exchange_values(self.group, call, summary)
        require_equal(call, "the ranks built different models", dict(enumerate(summaries)))

    def _copy_from_main(self, tensors: list[Tensor]) -> None:
        if self.group.size == 1:
            return
        for start in range(0, len(tensors), _TENSORS_AT_ONCE):
            own = [tensor.detach() for tensor in tensors[start : start + _TENSORS_AT_ONCE]]
            for tensor, value in zip(own, broadcast(own)):
                if tensor.shape == value.shape:  # a cache may have grown to this rank's longest input
                    tensor.copy_(value)

    def call(self, method: Method, minibatch: Minibatch) -> Tree:
        batch = self.precision.place_batch(minibatch.batch)
        with self.precision.autocast():
            return method(self.model, batch)

    def infer(self, method: Method, minibatch: Minibatch) -> Tree:
        """As `call`, inside `evaluating`."""
        with scope.minibatch(minibatch.is_filler):
            return self.parallel.infer(functools.partial(self._call_without_gradients, method, minibatch))

    def _call_without_gradients(self, method: Method, minibatch: Minibatch) -> Tree:
        """A method that takes gradients itself, for a penalty or a force, fails so. It then runs with them."""
        if not self._takes_gradients:
            try:
                return self.call(method, minibatch.copy())
            except RuntimeError as error:
                if not _comes_from_autograd(error):
                    raise
            self._takes_gradients = True
            if scope.logged:
                scope.logged.clear()
        with torch.enable_grad():
            result = self.call(method, minibatch)
        return tree.map_tensors(Tensor.detach, result)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training = {module: module.training for module in self.model.modules()}
        self._copy_from_main(list(self.model.buffers()))  # score what model.pt holds, also with local BatchNorm
        self.model.eval()
        self._takes_gradients = False
        try:
            with torch.no_grad():
                yield
        finally:
            self.model.train()
            for module, training in was_training.items():
                module.training = training
            self.parallel.end_inference()


def _comes_from_autograd(error: RuntimeError) -> bool:
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    return os.path.dirname(innermost.f_code.co_filename) == os.path.dirname(torch.autograd.__file__)


def _rests_in_eval_mode(layer: nn.Module) -> bool:
    """Whether it has dropout or gradient checkpointing, by the names that torch, timm and Hugging Face use."""
    names = ["gradient_checkpointing", "dropout", "attention_dropout", "drop_prob"]
    if "Dropout" in type(layer).__name__:
        names.append("p")
    values = [vars(layer).get(name) for name in names]
    return any(isinstance(value, (bool, float)) and value for value in values)
