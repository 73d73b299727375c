"""Captures the outputs of a model's layers during a forward call, by the layers' own names.

DDP, FSDP and torch.compile rename the layers inside them, and an in-place operation can overwrite what a hook has kept.
So names are looked up through any wrappers, and outputs are copied. The hooks exist only while the call lasts.
"""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from trainkit import compat, tree
from trainkit.comm.notices import warn_once
from trainkit.errors import InputError, abbreviate, suggest
from trainkit.tree import Tree

Layers = str | Iterable[str] | Callable[[nn.Module, str], bool]
Transform = Callable[[Tree], Tree]
# What torch.compile, FSDP and activation checkpointing call the module inside them. DDP's "module" may be a layer too.
_INNER_NAMES = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_WRAPPER_NAMES = {"module", *_INNER_NAMES}


def _unwrap(module: nn.Module) -> nn.Module:
    children = compat.children(module)
    if _WRAPPER_NAMES.isdisjoint(children):
        return _unwrap(module.model) if isinstance(module, Extractor) else module
    if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
        raise InputError(
            "nn.DataParallel runs a copy of the model on each GPU, so a hook would see a part of the batch. Drop it, "
            f"and start one process per GPU: torchrun --nproc-per-node={len(module.device_ids)} your_script.py"
        )
    if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return _unwrap(module.module)
    inner = next((child for name, child in children.items() if name in _INNER_NAMES), None)
    return module if inner is None else _unwrap(inner)


def layers_of(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield what `named_modules` does, but without wrappers, and with every name of a layer that has several."""
    module = _unwrap(module)
    yield name, module
    for key, child in compat.children(module).items():
        if child is not None:
            yield from layers_of(child, f"{name}.{key}" if name else key)


def _layer_named(module: nn.Module, name: str) -> nn.Module | None:
    for key in name.split("."):
        child = compat.children(_unwrap(module)).get(key)
        if child is None:
            return None
        module = child
    return _unwrap(module)


def layer_names(model: nn.Module) -> list[str]:
    """Give the names that `capture` and `Extractor` take: the model's own, without those of any wrapper."""
    return [name for name, _ in layers_of(model) if name]


def select(model: nn.Module, layers: Layers) -> dict[str, nn.Module]:
    if callable(layers):
        chosen = {name: layer for name, layer in layers_of(model) if name and layers(layer, name)}
        if not chosen:
            raise InputError("the predicate chose no layer. It is called as predicate(module, name).")
        return chosen
    chosen = {}
    for wanted in map(str, [layers] if isinstance(layers, str) else layers):
        layer = _layer_named(model, wanted)
        chosen |= _matches(wanted, model) if layer is None else {wanted: layer}
    return chosen


def _without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


def _matches(wanted: str, model: nn.Module) -> dict[str, nn.Module]:
    """Give the layers that a name or glob stands for, as it is or else without the names of wrappers."""
    known = {name: layer for name, layer in layers_of(model) if name}
    bare = _without_wrappers(wanted)
    for pattern in (wanted, bare):
        if pattern in known:
            return {pattern: known[pattern]}
        if matches := {name: layer for name, layer in known.items() if fnmatchcase(name, pattern)}:
            return matches
    raise InputError(f"the model has no layer {wanted!r}. {suggest(bare, known)}")


@contextlib.contextmanager
def capture(model: nn.Module, layers: Layers, transform: Transform | None = None) -> Iterator[dict[str, Tree]]:
    """Yield a dict that fills with the outputs of `layers` while the block runs.

    `layers` holds names or globs, or is a predicate of (module, name). A layer's second call is `name#1`.
    Features are this rank's, keep their graph, and are copies, so later in-place operations leave them alone.
    `transform` shrinks each output as it is captured. Code that you have compiled runs uncompiled in the block.
    """
    layers = _reusable(layers)
    chosen = select(model, layers)
    with capturing(chosen, transform) as features:
        yield features
    _warn_of_silent_layers(features, list(chosen), _named_outright(layers, chosen))


def _reusable(layers: Layers) -> Layers:
    return layers if isinstance(layers, str) or callable(layers) else list(layers)


def _named_outright(layers: Layers, chosen: Iterable[str]) -> list[str]:
    """List the layers given by name, which should be called. A glob or a predicate may match ones that never are."""
    if callable(layers):
        return []
    wanted = {_without_wrappers(str(name)) for name in ([layers] if isinstance(layers, str) else layers)}
    return [name for name in chosen if _without_wrappers(name) in wanted]


def _warn_of_silent_layers(features: dict[str, Tree], chosen: list[str], named: Sequence[str]) -> None:
    silent = [name for name in named if name not in features] if features else chosen
    if silent:
        warn_once(
            f"nothing was captured of {abbreviate(map(repr, silent), limit=5)}: the model didn't call it. Its owner "
            "may use the weights directly, as attention does with out_proj. Capture the owner, or a layer it calls."
        )


@contextlib.contextmanager
def capturing(chosen: dict[str, nn.Module], transform: Transform | None) -> Iterator[dict[str, Tree]]:
    features: dict[str, Tree] = {}
    calls: Counter[str] = Counter()

    def hook(name: str, _layer: nn.Module, _inputs: object, output: Tree) -> None:
        key = f"{name}#{calls[name]}" if calls[name] else name
        calls[name] += 1
        features[key] = tree.map_tensors(torch.clone, output)
        if transform is not None:
            # What it saves for backward stays out of activation checkpointing, which won't run this hook again.
            with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
                features[key] = tree.map_tensors(torch.clone, transform(features[key]))

    with contextlib.ExitStack() as stack:
        for name, layer in chosen.items():
            stack.enter_context(layer.register_forward_hook(functools.partial(hook, name)))
        if not torch.compiler.is_compiling():
            stack.enter_context(compat.replaced(CheckpointFunction, "apply", _checkpoint_with_a_graph))
        if "torch._dynamo" in sys.modules:  # code that is compiled already would skip a new hook
            with contextlib.suppress(RuntimeError):  # inside compiled code, which is traced with the hooks on
                stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield features


def _checkpoint_with_a_graph(function: Callable[..., Tree], preserve_rng_state: bool, *args: Any) -> Tree:
    """Run `checkpoint(use_reentrant=True)` as with False. It would give features without a graph."""
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)


class Extractor(nn.Module):
    """A module whose call returns `(output, features)`. The arguments are those of `capture`."""

    _named: Sequence[str] = ()  # for one that was pickled without it

    def __init__(self, model: nn.Module, layers: Layers, transform: Transform | None = None) -> None:
        super().__init__()
        self.model = model
        self.transform = transform
        layers = _reusable(layers)
        self.layers = list(select(model, layers))  # names can be pickled, where a predicate may not
        self._named = _named_outright(layers, self.layers)

    @compat.uncompiled
    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tree, dict[str, Tree]]:
        with capturing(select(self.model, self.layers), self.transform) as features:
            output = self.model(*args, **kwargs)
        _warn_of_silent_layers(features, self.layers, self._named)
        return output, features
