"""The `train.*` and `features.*` keys, and the check of any arguments against a signature."""

import functools
import inspect
import math
import numbers
import types
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from trainkit.errors import InputError, suggest


@dataclass(frozen=True)
class Settings:
    """configs/config.yaml says what each one means."""

    batch_size: int = 32
    accumulate: int = 1
    max_cost: float | None = None
    epochs: int | None = 1
    steps: int | None = None
    stop_at: int | None = None
    precision: Literal["fp32", "fp64", "bf16", "fp16"] = "fp32"
    strategy: Literal["ddp", "fsdp"] = "ddp"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    seed: int = 0
    workers: int = 0
    clip_norm: float | None = None
    compile: bool = False
    sync_bn: bool = True
    eval_every: int | None = None
    monitor: str | None = None
    checkpoint_every: int | None = None
    profile: int = 0
    timeout: float | None = None

    def __post_init__(self) -> None:
        for name in ("batch_size", "accumulate", "max_cost", "epochs", "steps", "stop_at", "clip_norm", "timeout"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"train.{name} must be a finite number above 0, not {value}.")
        for name in ("seed", "workers", "eval_every", "checkpoint_every", "profile"):
            if (value := getattr(self, name)) is not None and value < 0:
                raise InputError(f"train.{name} can't be negative, but it is {value}.")
        if self.epochs is None and self.steps is None:
            raise InputError("the run has no length. Set train.epochs or train.steps.")


@dataclass(frozen=True)
class Features:
    layers: list | str = ""
    split: Literal["train", "val"] = "val"
    pool: Literal["mean", "max", "none"] = "mean"
    channel_dim: int = 1


def check_arguments(
    target: Callable[..., Any], values: Mapping[str, Any], group: str, given: Collection[str] = ()
) -> None:
    """Refuse keys that `target` doesn't take or needs and lacks, and values that its simple annotations rule out."""
    while isinstance(target, functools.partial):
        target = target.func
    parameters = inspect.signature(target).parameters
    named = {name: p for name, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    try:
        hints = typing.get_type_hints(target.__init__ if inspect.isclass(target) else target)
    except (NameError, TypeError):  # an annotation that only a type checker can resolve
        hints = {}
    for key, value in values.items():
        if key not in named and not any(p.kind == p.VAR_KEYWORD for p in parameters.values()):
            raise InputError(f"there is no setting {group}.{key}. {suggest(key, named, f'{group}.')}")
        is_default = key in named and value is named[key].default  # `size: int = None` is common
        if not is_default and (problem := _misfit(value, hints.get(key, Any))):
            raise InputError(f"{group}.{key} can't be {value!r}. {problem}")
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in values and name not in given:
            raise InputError(f"{group}.{name} has no default. Set it: {group}.{name}=...")


_KINDS: dict[Any, tuple[Any, str]] = {
    bool: (bool, "true or false"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "text"),
    list: (list, "a list"),
    type(None): (type(None), "null"),
}


def _misfit(value: Any, hint: Any) -> str:
    """What the value should be, or nothing if it fits or the annotation is beyond this check."""
    if typing.get_origin(hint) is Literal:
        return "" if value in typing.get_args(hint) else suggest(value, typing.get_args(hint))
    options = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
    kinds = [_KINDS[option] for option in options if option in _KINDS]
    if len(kinds) < len(options) and not (isinstance(value, str) and float in options and str not in options):
        return ""
    if any(isinstance(value, kind) and (kind is bool or not isinstance(value, bool)) for kind, _ in kinds):
        return ""
    return f"It must be {' or '.join(words for _, words in kinds)}."
