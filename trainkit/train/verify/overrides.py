"""Changes how a recipe's own code computes while it is verified: without dropout or other draws, and in float64.

All are torch function modes, which see every call of a torch function or method.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from trainkit.data import rng

LEAST_ROUNDING = 1e-5  # by which a layer's output may differ in float32, where its kernel depends on the batch's size
MOST_FIXED_DRAWS = 1000  # in a pass. Later ones are real, so that a loop which draws until it succeeds comes to its end
_UNIFORM_DRAWS = {"rand", "rand_like", "uniform_", "exponential_", "randint", "randint_like"}
_NORMAL_DRAWS = {"randn", "randn_like", "normal_", "normal"}
_DRAWS = {*_UNIFORM_DRAWS, *_NORMAL_DRAWS, "randperm", "bernoulli", "bernoulli_", "multinomial"}
_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"}
_RATES_OF_PATH_DROPS = {"StochasticDepth": "p", "DropPath": "drop_prob"}  # torchvision's and timm's
_CONVERSIONS = {"to", "type", "softmax", "log_softmax", "sum", "mean"}  # they take the dtype to compute in
_FACTORIES = {"zeros", "ones", "full", "eye", "arange", "linspace", "tensor", "zeros_like", "new_zeros"}
_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__set__"}


class _Override(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is not torch.autograd.backward:
            return self.call(func, getattr(func, "__name__", ""), args, kwargs)
        # A mode is off inside the call that it sees, and activation checkpointing would recompute without it.
        # It doesn't see a backward pass that is given edges in place of tensors.
        with self:
            return func([get_gradient_edge(root) for root in args[0]], **kwargs)

    def call(self, func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class NoDropout(_Override):
    """Turns off functional dropout, which the modules use too."""

    found = False

    def call(self, func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name in _DROPOUTS:
            self.found |= bool(kwargs.get("training", True) and kwargs.get("p", True))
            return args[0] if args else kwargs["input"]
        if name == "scaled_dot_product_attention" and kwargs.get("dropout_p"):
            self.found = True
            kwargs["dropout_p"] = 0.0
        return func(*args, **kwargs)

    def clear(self, model: nn.Module) -> None:
        """Set the rate to 0 in layers that drop out inside one operation, or that drop whole paths."""
        for layer in model.modules():
            rate = _RATES_OF_PATH_DROPS.get(type(layer).__name__)
            if isinstance(layer, (nn.MultiheadAttention, nn.RNNBase)):
                rate = "dropout"
            if rate and vars(layer).get(rate):
                self.found = True
                setattr(layer, rate, 0.0)


class FixedDraws(NoDropout):
    """Also has torch's usual draws depend on the last dimension alone, so that a sample gets the same in any batch."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self._fixed = 0
        self.has_missed = False  # another kind of draw
        self.rounding = LEAST_ROUNDING  # the relative step of the coarsest type that was computed in

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        before = rng.Generators(self.device)
        yield
        self.has_missed |= before.torch_has_drawn()

    def call(self, func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name in _DRAWS and self._fixed < MOST_FIXED_DRAWS:
            self._fixed += 1
            with rng.borrowed(self.device):
                drawn = func(*args, **kwargs)
            drawn.detach().copy_(_fixed(name, args, kwargs, drawn).detach())
            return drawn
        result = super().call(func, name, args, kwargs)
        if isinstance(result, Tensor) and result.is_floating_point():
            self.rounding = max(self.rounding, torch.finfo(result.dtype).eps)
        return result


def _fixed(name: str, args: Sequence[Any], kwargs: dict[str, Any], drawn: Tensor) -> Tensor:
    """Give a draw's values. Multiples of the golden ratio spread evenly, so a mask keeps its share of each row."""
    columns = torch.arange(drawn.shape[-1] if drawn.dim() > 1 else 1, dtype=torch.float64)
    uniform = ((0.45 + 0.618034 * columns) % 1).squeeze().to(drawn.device)
    if name == "randperm":
        return torch.arange(len(drawn))
    if name == "multinomial":
        chances = args[0] if args else kwargs["input"]
        return chances.argsort(dim=-1, descending=True, stable=True)[
            ..., torch.arange(drawn.shape[-1]) % chances.shape[-1]
        ]
    if name.startswith("bernoulli"):
        chances = [*args[name.endswith("_") :], *(kwargs[key] for key in ("input", "p") if key in kwargs), 0.5]
        return uniform < chances[0 if name.endswith("_") else -2]
    if name == "normal":
        mean, std = (
            args[place] if place < len(args) else kwargs.get(key, place) for place, key in enumerate(("mean", "std"))
        )
        return mean + std * _normal(uniform)
    if name in _NORMAL_DRAWS:
        return _normal(uniform)
    bounds = [value for value in args if isinstance(value, (int, float))] if name != "rand" else []
    bounds += [kwargs[key] for key in ("low", "from", "high", "to") if key in kwargs]
    low, high = [0, *(bounds or [1])][-2:]
    return low + uniform * (high - low)


def _normal(uniform: Tensor) -> Tensor:
    """Give values with the mean and the variance of normal ones."""
    return (uniform - 0.5) * 12**0.5


class Float64(_Override):
    """Code that was written for float32 holds constants of that type. They are widened where they meet float64.

    With `throughout`, the code can't make float32 tensors or cast to that type either, so that nothing rounds. That
    fails where it calls something that takes only float32, so it is for a second try.
    """

    def __init__(self, throughout: bool) -> None:
        super().__init__()
        self.throughout = throughout

    def call(self, func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is torch.autograd.grad or "out" in kwargs:
            return func(*args, **kwargs)
        if self.throughout and name == "float":
            return args[0].double()
        if self.throughout and name in _CONVERSIONS:
            args = [torch.float64 if value is torch.float32 else value for value in args]
            kwargs |= {"dtype": torch.float64} if kwargs.get("dtype") is torch.float32 else {}
        if self.throughout and name in _FACTORIES:
            made = func(*args, **kwargs)
            return func(*args, **kwargs | {"dtype": torch.float64}) if made.dtype == torch.float32 else made

        dtypes = {tensor.dtype for value in (*args, *kwargs.values()) for tensor in _tensors_in(value)}
        is_explicit_cast = name in ("to", "type_as") and not self.throughout
        if not {torch.float32, torch.float64} <= dtypes or is_explicit_cast:
            return func(*args, **kwargs)
        is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        target = next(iter(_tensors_in(args[0])), None) if is_in_place and args else None
        dtype = torch.float32 if target is not None and target.dtype == torch.float32 else torch.float64

        def converted(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(converted, value))
            is_float = isinstance(value, Tensor) and value.dtype in (torch.float32, torch.float64)
            return value.to(dtype) if is_float else value

        return func(*map(converted, args), **{key: converted(value) for key, value in kwargs.items()})


def _tensors_in(value: object) -> list[Tensor]:
    values = value if isinstance(value, (list, tuple)) else [value]
    return [each for each in values if isinstance(each, Tensor)]
