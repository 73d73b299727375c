"""Features from inside a forward call. Hooks exist only while the call lasts."""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from trainkit import tree
from trainkit.comm import compat
from trainkit.errors import InputError, suggest
from trainkit.tree import Tree

Layers = str | Iterable[str] | Callable[[nn.Module, str], bool]
Transform = Callable[[Tree], Tree]
# What torch.compile, FSDP and activation checkpointing call the module inside them. DDP's "module" may be a layer too.
_INNER_NAMES = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_WRAPPER_NAMES = {"module", *_INNER_NAMES}


def _unwrap(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
        raise InputError(
            "nn.DataParallel runs a copy of the model on each GPU, so a hook would see a part of the batch. Drop it, "
            f"and start one process per GPU: torchrun --nproc-per-node={len(module.device_ids)} your_script.py"
        )
    if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return _unwrap(module.module)
    if isinstance(module, Extractor):
        return _unwrap(module.model)
    for name, child in module.named_children():
        if name in _INNER_NAMES:
            return _unwrap(child)
    return module


def _layers(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    module = _unwrap(module)
    yield name, module
    for key, child in compat.children(module):
        yield from _layers(child, f"{name}.{key}" if name else key)


def layer_names(model: nn.Module) -> list[str]:
    """The names that `capture` and `Extractor` take: the model's own, without those of any wrapper."""
    return [name for name, _ in _layers(model) if name]


def select(model: nn.Module, layers: Layers) -> dict[str, nn.Module]:
    known = {name: layer for name, layer in _layers(model) if name}
    if callable(layers):
        chosen = {name: layer for name, layer in known.items() if layers(layer, name)}
        if not chosen:
            raise InputError("the predicate chose no layer. It is called as predicate(module, name).")
        return chosen
    if isinstance(layers, str):
        layers = [layers]
    return {name: known[name] for wanted in layers for name in _matches(str(wanted), list(known))}


def _matches(wanted: str, names: list[str]) -> list[str]:
    """The layers that a name or glob stands for, as it is or else without the names of wrappers."""
    bare = ".".join(part for part in wanted.split(".") if part not in _WRAPPER_NAMES)
    for pattern in (wanted, bare):
        if pattern in names:
            return [pattern]
        matches = [name for name in names if fnmatchcase(name, pattern)]
        if matches:
            return matches
    raise InputError(f"the model has no layer {wanted!r}. {suggest(bare, names)}")


@contextlib.contextmanager
def capture(model: nn.Module, layers: Layers, transform: Transform | None = None) -> Iterator[dict[str, Tree]]:
    """Yield a dict that fills with the outputs of `layers` while the block runs.

    `layers` holds names or globs, or is a predicate of (module, name). A layer's second call is `name#1`.
    Features are this rank's, keep their graph, and are copies, so later in-place operations leave them alone.
    `transform` shrinks each output as it is captured. Compiled code runs uncompiled in the block.
    """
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
        for name, layer in select(model, layers).items():
            stack.enter_context(layer.register_forward_hook(functools.partial(hook, name)))
        if "torch._dynamo" in sys.modules:  # code that is compiled already would skip a new hook
            with contextlib.suppress(RuntimeError):  # inside compiled code, which is traced with the hooks on
                stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield features


class Extractor(nn.Module):
    """A module whose call returns `(output, features)`. The arguments are those of `capture`."""

    def __init__(self, model: nn.Module, layers: Layers, transform: Transform | None = None) -> None:
        super().__init__()
        self.model = model
        self.transform = transform
        self.layers = list(select(model, layers))  # names can be pickled, where a predicate may not

    @compat.uncompiled
    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tree, dict[str, Tree]]:
        with capture(self.model, self.layers, self.transform) as features:
            return self.model(*args, **kwargs), features
