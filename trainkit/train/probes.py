"""What `mode=verify` watches inside a run: the samples, each layer's input and output, and random draws."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainkit import tree
from trainkit.comm import step, world
from trainkit.data import seeds

_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"}


class NoDropout(TorchFunctionMode):
    """Turns off functional dropout, which the modules use too."""

    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name in _DROPOUTS:
            self.found |= bool(kwargs.get("training", True) and kwargs.get("p", True))
            return args[0] if args else kwargs["input"]
        if name == "scaled_dot_product_attention" and kwargs.get("dropout_p"):
            self.found, kwargs["dropout_p"] = True, 0.0
        return func(*args, **kwargs)

    def clear(self, model: nn.Module) -> None:
        """Layers that drop out inside one operation, or that drop whole paths."""
        for layer in model.modules():
            rate = {"StochasticDepth": "p", "DropPath": "drop_prob"}.get(type(layer).__name__)
            rate = "dropout" if isinstance(layer, (nn.MultiheadAttention, nn.RNNBase)) else rate
            if rate and vars(layer).get(rate):
                self.found = True
                setattr(layer, rate, 0.0)


def random_state() -> str:
    device = world.current().device
    return tree.digest([*seeds.cpu_state(), torch.cuda.get_rng_state(device) if device.type == "cuda" else None])


class Watched:
    """A data set that notes a hash of each sample as it is read."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.digests = dataset, list[tuple[int, str]]()

    def __getitem__(self, position: int) -> Any:
        sample = self.dataset[position]
        self.digests.append((position, tree.digest(sample)))
        return sample


def _summary(value: Any) -> Tensor:
    """Sums that add up over ranks however the rows are dealt out: the count, and three that depend on the values."""
    total = torch.zeros(4, dtype=torch.float64)
    for tensor in tree.tensors(value):
        if tensor.is_floating_point() and tensor.layout == torch.strided:
            x = tensor.detach().double().nan_to_num(0, 0, 0)
            total += torch.stack([x.new_tensor(x.numel()), x.clamp(min=0).sum(), x.abs().sum(), x.square().sum()]).cpu()
    return total


@contextlib.contextmanager
def layer_summaries(model: nn.Module) -> Iterator[dict[tuple[str, str], Tensor]]:
    """Yield {(layer, "input" or "output"): summary}, in the order of first calls. A filler adds nothing."""
    found: dict[tuple[str, str], Tensor] = {}

    def note(name: str, side: str, _layer: nn.Module, *values: Any) -> None:
        if not step.State.filler:
            found[name, side] = found.get((name, side), 0) + _summary(values[-1])

    with contextlib.ExitStack() as stack:
        for name, layer in model.named_modules():
            stack.enter_context(layer.register_forward_pre_hook(functools.partial(note, name, "input")))
            stack.enter_context(layer.register_forward_hook(functools.partial(note, name, "output")))
        yield found
