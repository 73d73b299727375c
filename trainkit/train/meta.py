"""Gives memory and values to a model that was built on the meta device, once it has been sharded.

Each rank allocates only its own shards, and copies its part of the weights into them. What the weights don't hold comes
from `Recipe.init_weights`. That works on whole stand-ins on the CPU, for one layer at a time and from a seed of the
layer's own, so its values depend on neither the ranks nor the device. Where it only resets a tensor that the
constructor went on to change, that change is repeated (meta_record.py). A tensor that nothing fills is refused.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from trainkit import compat, tree
from trainkit.checkpoint.fill import fill_shards
from trainkit.checkpoint.weights import Weights
from trainkit.data import rng
from trainkit.device import CPU
from trainkit.errors import InputError, abbreviate
from trainkit.parallel.chunks import as_chunked
from trainkit.parallel.fsdp import is_sharded
from trainkit.train.meta_record import recorded
from trainkit.train.recipe import Recipe

InitWeights = Callable[[nn.Module], None]


class _Place(NamedTuple):
    """Where a layer holds a tensor. FSDP puts another one there, so the tensor itself is looked up each time."""

    layer_name: str
    layer: nn.Module
    attribute: str

    @property
    def name(self) -> str:
        return f"{self.layer_name}.{self.attribute}".removeprefix(".")

    @property
    def tensor(self) -> Tensor:
        return getattr(self.layer, self.attribute)


def is_on_meta(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in [*model.parameters(), *model.buffers()])


def _children_first(model: nn.Module) -> dict[nn.Module, str]:
    """Give each layer's name, in the order of `Module.apply`."""
    names = {layer: name for name, layer in model.named_modules()}
    layers: list[nn.Module] = []
    model.apply(layers.append)
    return {layer: names[layer] for layer in layers}


def _places(layers: dict[nn.Module, str]) -> Iterator[_Place]:
    """Find the places of parameters, buffers and plain tensors."""
    for layer, name in layers.items():
        parameters = compat.own_parameters(layer)
        for attribute, value in {**parameters, **compat.own_buffers(layer), **vars(layer)}.items():
            is_computed = any(f"{attribute}_{end}" in parameters for end in ("orig", "g"))  # by spectral or weight norm
            if isinstance(value, Tensor) and not is_computed:
                yield _Place(name, layer, attribute)


class MetaModel:
    """Fills a model on the meta device. Every rank must make it before wrapping, and `materialise` it afterwards."""

    def __init__(self, model: nn.Module, init_weights: InitWeights, seed: int) -> None:
        self.model = model
        self.init_weights = init_weights
        self.seed = seed
        self.is_materialised = False
        self._layers = _children_first(model)
        self._places = list(_places(self._layers))
        self._on_meta = [place for place in self._places if place.tensor.is_meta]
        self._recorded = {layer: recorded.pop(layer, {}) for layer in self._layers}
        self._is_default = getattr(init_weights, "__func__", None) is Recipe.init_weights
        self._of_transformers = {  # which skips this on the meta device. The innermost model's counts
            layer: initialise
            for owner in model.modules()
            if self._is_default and (initialise := compat.initialiser_of_transformers(owner))
            for layer in owner.modules()
        }

    def materialise(self, device: torch.device, weights: Weights | None) -> None:
        if self.is_materialised:
            return
        self.is_materialised = True
        self._allocate(device)
        unfilled = {place.tensor for place in self._on_meta}
        if weights is not None:
            has_values = {place.tensor for place in self._places} - unfilled
            versions = {tensor: compat.version(tensor) for tensor in unfilled}
            fill_shards(self.model, weights, has_values)  # whose names the model's hooks may change
            unfilled = {tensor for tensor in unfilled if compat.version(tensor) == versions[tensor]}

        wanted = set(unfilled)
        owners = {place.layer for place in self._on_meta if place.tensor in wanted}
        stand_ins = _StandIns({place.tensor for place in self._places}, unfilled)
        changed = {place.tensor: place for place in self._on_meta if place.attribute in self._recorded[place.layer]}
        for layer, name in self._layers.items():
            resets_its_children = weights is None and compat.resetter(layer) and not owners.isdisjoint(layer.modules())
            if layer not in owners and not resets_its_children:
                continue
            initial = self._initial_values(name, layer, stand_ins)
            initial = {tensor: values for tensor, values in initial.items() if tensor in wanted}
            reset = initial
            if not (self._is_default or changed.keys().isdisjoint(initial)):
                reset = self._run(functools.partial(Recipe.init_weights, Recipe()), name, layer, stand_ins)
            for tensor, values in initial.items():
                is_only_reset = tensor in changed and tensor in reset and values.equal(reset[tensor])
                as_chunked(self._as_constructed(changed[tensor]) if is_only_reset else values).copy_into(tensor)
                unfilled.discard(tensor)
        if unfilled:
            raise _nothing_fills([place for place in self._on_meta if place.tensor in unfilled], weights)

    def _as_constructed(self, place: _Place) -> Tensor:
        try:
            values = self._recorded[place.layer][place.attribute].replay(self.seed)
            if values.isnan().any():
                raise ValueError("its values come from a tensor that has none")
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"Recipe.model initialises {place.name} on the meta device, in a way that can't be repeated ({error}). "
                "Fill it in Recipe.init_weights(self, module), or build that layer on the CPU."
            ) from None
        return values

    def _initialise(self, layer: nn.Module) -> None:
        self.init_weights(layer)
        if layer in self._of_transformers and compat.resetter(layer):
            self._of_transformers[layer](layer)

    def _allocate(self, device: torch.device) -> None:
        """Give the tensors memory. `to_empty` would untie tied weights, and wipe the tensors that have values."""
        if not all(place.tensor.is_meta for place in self._on_meta):
            raise InputError("Recipe.wrap must leave the model on the meta device. trainkit fills it afterwards.")
        allocated: dict[Tensor, Tensor] = {}
        for place in self._on_meta:
            old = place.tensor
            if old not in allocated:
                is_plain_attribute = place.attribute in vars(place.layer)  # which `Module.to` wouldn't move either
                allocated[old] = _like(old, torch.empty_like(old, device=CPU if is_plain_attribute else device))
            setattr(place.layer, place.attribute, allocated[old])
        if not any(map(is_sharded, self.model.parameters())):  # FSDP has moved the others already
            self.model.to(device)

    def _initial_values(self, name: str, layer: nn.Module, stand_ins: "_StandIns") -> dict[Tensor, Tensor]:
        """Give the whole values of each tensor that `init_weights` leaves full.

        An unfilled float starts as NaN. No integer can show that, so with those it runs twice, from 0 and from 1.
        """
        first = self._run(self._initialise, name, layer, stand_ins)
        floats = {tensor: values for tensor, values in first.items() if _can_hold_nan(values.dtype)}
        full = {tensor: values for tensor, values in floats.items() if not values.isnan().any()}
        if len(floats) < len(first):
            second = self._run(self._initialise, name, layer, stand_ins, blank=1)
            full |= {tensor: values for tensor, values in first.items() if values.equal(second.get(tensor, values))}
        return full

    def _run(
        self, fill: InitWeights, name: str, layer: nn.Module, stand_ins: "_StandIns", blank: int = 0
    ) -> dict[Tensor, Tensor]:
        own = [place for place in _places({layer: name}) if place.tensor in stand_ins.tensors]
        before = [place.tensor for place in own]
        stand_ins.blank = blank
        with rng.borrowed(), torch.no_grad(), stand_ins:
            rng.seed_cpu(rng.derive(self.seed, "init_weights", name))
            fill(layer)
        values, stand_ins.made = stand_ins.made, {}
        for place, tensor in zip(own, before):
            if place.tensor is not tensor:  # it was assigned, and not filled in place
                values[tensor] = _assigned(place, tensor)
                setattr(layer, place.attribute, tensor)
        return values

    @contextlib.contextmanager
    def materialising_for_ddp(self, device: torch.device, weights: Weights | None) -> Iterator[None]:
        """Fill the model if `Recipe.wrap` builds DDP, which needs its values. FSDP gets it on the meta device."""
        original = DistributedDataParallel.__init__

        def construct(*args: Any, **kwargs: Any) -> None:
            self.materialise(device, weights)
            original(*args, **kwargs)

        with compat.replaced(DistributedDataParallel, "__init__", functools.wraps(original)(construct)):
            yield


class _StandIns(TorchFunctionMode):
    """Sends any use of one of the model's tensors to a whole copy on the CPU, which is made at the first use."""

    def __init__(self, tensors: set[Tensor], unfilled: set[Tensor]) -> None:
        super().__init__()
        self.tensors = tensors
        self.unfilled = unfilled
        self.blank = 0  # what an unfilled integer holds
        self.made: dict[Tensor, Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = tree.map_tensors(self._stand_in, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _stand_in(self, tensor: Any) -> Tensor:
        if tensor not in self.tensors:
            return tensor
        if tensor not in self.made:
            if tensor in self.unfilled:
                blank = torch.nan if _can_hold_nan(tensor.dtype) else self.blank
                values = torch.full(tensor.shape, blank, dtype=tensor.dtype, device=CPU)
            else:
                values = (tensor.full_tensor() if is_sharded(tensor) else tensor).detach().to(CPU, copy=True)
            self.made[tensor] = _like(tensor, values)
        return self.made[tensor]


def _can_hold_nan(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _like(old: Tensor, values: Tensor) -> Tensor:
    """Make a parameter if `old` is one, with the marks that libraries leave, such as one against weight decay."""
    if not isinstance(old, nn.Parameter):
        return values
    parameter = nn.Parameter(values, old.requires_grad)
    if not is_sharded(old):
        vars(parameter).update(vars(old))
    return parameter


def _assigned(place: _Place, tensor: Tensor) -> Tensor:
    value = place.tensor
    if not isinstance(value, Tensor) or value.is_meta or value.shape != tensor.shape:
        raise InputError(f"Recipe.init_weights must give {place.name} values of the shape {tuple(tensor.shape)}.")
    return value.detach().to(CPU, tensor.dtype)


def _nothing_fills(places: list[_Place], weights: Weights | None) -> InputError:
    names = abbreviate((f"{place.name} ({type(place.layer).__name__})" for place in places), limit=4)
    absent = f" They aren't in {weights.source}." if weights else ""
    return InputError(
        f"the model was built on the meta device, and nothing fills {names}.{absent} Define "
        "Recipe.init_weights(self, module), and fill every value of these there; by default it calls the layer's "
        "reset_parameters(). Or build these tensors on the CPU."
    )
