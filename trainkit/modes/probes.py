"""What `mode=verify` watches inside a run: the samples, each layer's input and output, and random draws."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainkit import device as devices
from trainkit import tree
from trainkit.comm.scope import scope
from trainkit.data import seeds
from trainkit.data.fetch import AnyDataset
from trainkit.tree import Tree

_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"}
_RATES_OF_PATH_DROPS = {"StochasticDepth": "p", "DropPath": "drop_prob"}  # torchvision's and timm's


class NoDropout(TorchFunctionMode):
    """Turns off functional dropout, which the modules use too."""

    found = False

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        if name in _DROPOUTS:
            self.found |= bool(kwargs.get("training", True) and kwargs.get("p", True))
            return args[0] if args else kwargs["input"]
        if name == "scaled_dot_product_attention" and kwargs.get("dropout_p"):
            self.found = True
            kwargs["dropout_p"] = 0.0
        return func(*args, **kwargs)

    def clear(self, model: nn.Module) -> None:
        """Layers that drop out inside one operation, or that drop whole paths."""
        for layer in model.modules():
            rate = _RATES_OF_PATH_DROPS.get(type(layer).__name__)
            if isinstance(layer, (nn.MultiheadAttention, nn.RNNBase)):
                rate = "dropout"
            if rate and vars(layer).get(rate):
                self.found = True
                setattr(layer, rate, 0.0)


def random_state(device: torch.device) -> str:
    return tree.digest([*seeds.cpu_state(), devices.random_state(device)])


class Reading(NamedTuple):
    position: int
    digest: str


class Watched:
    """A data set that notes a hash of each sample as it is read."""

    def __init__(self, dataset: AnyDataset) -> None:
        self.dataset = dataset
        self.readings: set[Reading] = set()

    def __getitem__(self, position: int) -> Tree:
        sample = self.dataset[position]
        self.readings.add(Reading(position, tree.digest(sample)))
        return sample


class Side(NamedTuple):
    layer: str
    side: str  # "input" or "output"


# For each side, in the order of first calls: how many values passed, and three sums of them. All four add up over the
# ranks, however the rows are dealt out.
Summaries = dict[Side, Tensor]


def _summary(value: Tree) -> Tensor:
    total = torch.zeros(4, dtype=torch.float64)
    for tensor in tree.tensors(value):
        if tensor.is_floating_point() and tensor.layout == torch.strided:
            x = tensor.detach().double().nan_to_num(0, 0, 0)
            total += torch.stack([x.new_tensor(x.numel()), x.clamp(min=0).sum(), x.abs().sum(), x.square().sum()]).cpu()
    return total


@contextlib.contextmanager
def layer_summaries(model: nn.Module) -> Iterator[Summaries]:
    """A filler adds nothing to them."""
    found: Summaries = {}

    def note(side: Side, _layer: nn.Module, *inputs_and_output: Tree) -> None:
        if not scope.filler:
            found[side] = found.get(side, 0) + _summary(inputs_and_output[-1])

    with contextlib.ExitStack() as stack:
        for name, layer in model.named_modules():
            stack.enter_context(layer.register_forward_pre_hook(functools.partial(note, Side(name, "input"))))
            stack.enter_context(layer.register_forward_hook(functools.partial(note, Side(name, "output"))))
        yield found
