"""The recipe's model on this rank: built, wrapped, and called in the run's precision."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainkit import tree
from trainkit.comm import step, world
from trainkit.comm.calls import Call
from trainkit.comm.exchange import require_equal, share
from trainkit.comm.objects import broadcast
from trainkit.data import seeds
from trainkit.data.fetch import Part
from trainkit.data.loader import move
from trainkit.errors import InputError
from trainkit.nn.batchnorm import sync_batchnorm
from trainkit.train.recipe import Recipe
from trainkit.train.settings import Settings
from trainkit.train.wrapping import Outer, is_sharded

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def seed_all(seed: int, *key: object) -> None:
    """The same draws on every rank."""
    seeds.seed_cpu(seeds.derive(seed, *key))
    if world.current().device.type == "cuda":
        torch.cuda.manual_seed(seeds.derive(seed, *key))


class Engine:
    """Builds the recipe's model, equal on all ranks, and wraps it. `load` fills in weights before that."""

    def __init__(
        self, recipe: Recipe, settings: Settings, load: Callable[[nn.Module], None] | None = None, wrap: bool = True
    ) -> None:
        self.recipe, self.settings, self.world = recipe, settings, world.current()
        seed_all(settings.seed, "model")
        self.model = model = recipe.model()
        if not isinstance(model, nn.Module):
            raise InputError(f"Recipe.model must return an nn.Module, not {type(model).__name__}.")
        if settings.sync_bn:
            try:
                sync_batchnorm(model)
            except TypeError as error:
                raise InputError(
                    f"{error} Or set train.sync_bn=false, and each rank keeps its own statistics."
                ) from None
        (model.double() if settings.precision == "fp64" else model).to(self.world.device)
        if not model.training:  # else the layers that the recipe put in eval mode stay so
            model.train()
        if load:
            load(model)
        self._equalise()
        if settings.compile:
            model.compile()
        recipe._trainkit_strategy = settings.strategy
        self.wrapped: Any = recipe.wrap(Outer(model)) if wrap else Outer(model)
        self.sharded = any(map(is_sharded, model.parameters()))

    def _equalise(self) -> None:
        named = [*self.model.named_parameters(), *self.model.named_buffers()]
        if any(nn.parameter.is_lazy(tensor) for _, tensor in named):
            raise InputError("the model has lazy layers. Run it once in Recipe.model, so that they get their sizes.")
        call = Call("Recipe.model")
        layout = tree.digest([(name, str(tensor.shape), tensor.requires_grad) for name, tensor in named])
        summaries = share(call, f"{sum(tensor.numel() for _, tensor in named):,} values, layout {layout}")
        require_equal(call, "the ranks built different models", dict(enumerate(summaries)))
        self._copy_from_main([tensor for _, tensor in named])

    def _copy_from_main(self, tensors: list[Tensor]) -> None:
        with torch.no_grad():
            for start in range(0, len(tensors) if self.world.size > 1 else 0, 32):  # in pieces, to bound the memory
                mine = [tensor.detach() for tensor in tensors[start : start + 32]]
                for tensor, value in zip(mine, broadcast(mine)):
                    tensor.copy_(value)

    def call(self, method: Callable[[Any, Any], Any], part: Part) -> Any:
        """A method of the recipe on the model and one minibatch, in the run's precision."""
        batch = move(part.batch, self.world.device)
        if self.settings.precision == "fp64":
            batch = tree.map_tensors(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor, batch)
        half = _HALVES.get(self.settings.precision)
        with torch.autocast(self.world.device.type, half) if half else contextlib.nullcontext():
            return method(self.model, batch)

    def infer(self, method: Callable[[Any, Any], Any], part: Part) -> Any:
        """`call`, inside `evaluating`."""
        work = functools.partial(self.call, method, part)
        with step.masked(not part.index):
            return self.wrapped(work) if self.sharded else work()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self.model.modules()]
        self._copy_from_main(list(self.model.buffers()))  # score what model.pt holds, also with local BatchNorm
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.model.train()
            for module, training in modes:
                module.training = training
            for module in self.wrapped.modules():
                if hasattr(module, "reshard"):  # FSDP may keep weights whole, for a backward pass that won't come
                    module.reshard()
