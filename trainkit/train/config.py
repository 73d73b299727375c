"""The `train.*` and `features.*` settings, and the check of any settings against the signature that takes them.

configs/config.yaml says what each key means. pydantic tests the values against the annotations, and this module puts
its verdict into words.
"""

import functools
import inspect
import types
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass
from pathlib import PurePath
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from annotated_types import Ge, Gt, Le, Lt

from trainkit.errors import InputError, suggest
from trainkit.parallel.fsdp import NO_AUTO_UNDER_FSDP, NOT_EXACT_UNDER_FSDP
from trainkit.parallel.precision import PrecisionName
from trainkit.parallel.strategy import Strategy

MAX_VIRTUAL_RANKS = 4096
Count = Annotated[int, Gt(0)]
Whole = Annotated[int, Ge(0)]
Amount = Annotated[float, Gt(0), Lt(float("inf"))]
Decay = Annotated[float, Ge(0), Lt(1)]


@dataclass(frozen=True)
class Settings:
    """`checked` enforces the annotations."""

    batch_size: Count = 32
    accumulate: Count | Literal["auto"] = 1
    max_cost: Amount | None = None
    drop_last: bool = False
    epochs: Count | None = 1
    steps: Count | None = None
    stop_at: Count | None = None
    patience: Count | None = None
    precision: PrecisionName = "fp32"
    strategy: Strategy = "ddp"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    seed: Whole = 0
    workers: Whole = 0
    clip_norm: Amount | None = None
    ema: Decay | None = None
    compile: bool = False
    sync_bn: bool | Literal["skippable"] = True
    skip: Whole = 0
    strict: bool = True
    eval_every: Whole | None = None
    monitor: str | None = None
    checkpoint_every: Whole | None = None
    profile: Whole = 0
    timeout: Amount | None = None
    virtual_ranks: Annotated[int, Gt(0), Le(MAX_VIRTUAL_RANKS)] | None = None
    exact: bool = False
    shard_ranks: Count | None = None
    sharded_checkpoints: bool | None = None
    keep_checkpoints: Whole = 2
    requeue: bool = False

    def __post_init__(self) -> None:
        if self.epochs is None and self.steps is None:
            raise InputError("the run has no length. Set train.epochs or train.steps.")
        if self.accumulate == "auto" and self.shards:
            raise InputError(NO_AUTO_UNDER_FSDP)
        if self.exact:
            self._require_what_exact_needs()

    def _require_what_exact_needs(self) -> None:
        if self.virtual_ranks is None:
            raise InputError("train.exact needs train.virtual_ranks, such as the most ranks that the run will have.")
        if self.shards:
            raise InputError(NOT_EXACT_UNDER_FSDP)
        if self.compile:
            raise InputError(
                "train.exact doesn't work with train.compile, whose kernels depend on the sizes that a process has "
                "met so far. Set train.compile=false, or leave train.exact out."
            )
        if self.accumulate != 1:
            raise InputError(
                "train.exact doesn't work with train.accumulate. Set train.accumulate=1, and raise "
                "train.virtual_ranks by the same factor, which saves as much memory."
            )

    @property
    def shards(self) -> bool:
        return self.strategy != "ddp"

    @property
    def first_microbatches(self) -> int:
        return 1 if self.accumulate == "auto" else self.accumulate


@dataclass(frozen=True)
class Features:
    layers: list | str = ""
    split: str = "val"
    pool: Literal["mean", "max", "none"] = "mean"
    channel_dim: int = 1


T = TypeVar("T")
_SCALARS = (bool, int, float, str, type(None))
_SIMPLE = (*_SCALARS, list)
# By the type of pydantic's error, whose context fills the gaps.
_WANTED = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text",
    "list_type": "a list",
    "none_required": "null",
    "literal_error": "{expected}",
    "greater_than": "above {gt:g}",
    "greater_than_equal": "{ge:g} or more",
    "less_than": "below {lt:g}",
    "less_than_equal": "{le:g} or less",
}


def checked(kind: Callable[..., T], values: Mapping[str, object], section: str) -> T:
    """The settings of one section, such as "train"."""
    check_arguments(kind, values, section)
    return kind(**{key: _plain(value) for key, value in values.items()})


def config_of_a_call(
    mode: str, recipe: object, settings: Settings, factories: Mapping[str, Callable[..., object]]
) -> dict[str, Any]:
    """What `fit` and its like can record in place of a command's config. It has no `_target_`, so it builds nothing.

    The recipe's arguments are known only where it keeps them as attributes of the same names.
    """
    names = inspect.signature(type(recipe)).parameters
    attributes = {name: value for name, value in vars(recipe).items() if name in names}
    sections: dict[str, tuple[object, Mapping[str, object]]] = {"recipe": (type(recipe), attributes)}
    for section, factory in factories.items():
        sections[section] = (getattr(factory, "func", factory), getattr(factory, "keywords", {}))
    config: dict[str, Any] = {"mode": mode, "train": asdict(settings)}
    for section, (target, arguments) in sections.items():
        plain = {name: _plain(value) for name, value in arguments.items()}
        plain = {name: str(value) if isinstance(value, PurePath) else value for name, value in plain.items()}
        config[section] = {"class": getattr(target, "__name__", type(target).__name__)}
        config[section] |= {name: value for name, value in plain.items() if type(value) in _SCALARS}
    return config


def check_arguments(
    target: Callable[..., object], values: Mapping[str, object], section: str, given: Collection[str] = ()
) -> None:
    """Refuse keys that `target` doesn't take or needs and lacks, and values that its simple annotations rule out."""
    while isinstance(target, functools.partial):
        target = target.func
    parameters = inspect.signature(target).parameters.values()
    takes_any_key = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    hints = _hints(target)
    for key, value in values.items():
        if key not in named and not takes_any_key:
            raise InputError(f"there is no setting {section}.{key}. {suggest(key, named, f'{section}.')}")
        is_default = key in named and value is named[key].default  # `size: int = None` is common
        if key in hints and not is_default:
            _check_value(f"{section}.{key}", _plain(value), hints[key])
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in values and name not in given:
            raise InputError(f"{section}.{name} has no default. Set it: {section}.{name}=...")


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value


def _hints(target: Callable[..., object]) -> dict[str, Any]:
    try:
        return typing.get_type_hints(target.__init__ if inspect.isclass(target) else target, include_extras=True)
    except (NameError, TypeError):  # an annotation that only a type checker can resolve
        return {}


def _check_value(key: str, value: object, hint: Any) -> None:
    import pydantic  # it takes a tenth of a second, which `import trainkit` needn't

    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    options = typing.get_args(hint) if is_union else (hint,)
    simple = [option for option in options if _is_simple(option)]
    # A config has no way to write a tuple, a path or a module, so what stands for one can't be judged. But text can't
    # stand for torch's `lr: float | Tensor`.
    if len(simple) < len(options) and not (isinstance(value, str) and float in simple):
        return
    wanted = []
    for option in simple:
        try:
            pydantic.TypeAdapter(option).validate_python(value, strict=True)
            return
        except pydantic.ValidationError as invalid:
            error = invalid.errors()[0]
            wanted.append(_WANTED.get(error["type"], error["msg"]).format(**error.get("ctx", {})))
    if typing.get_origin(hint) is Literal:
        raise InputError(f"{key} can't be {value!r}. {suggest(value, typing.get_args(hint))}")
    words = " or ".join(wanted).replace("below inf", "finite")
    raise InputError(f"{key} can't be {value!r}. It must be {words}.")


def _is_simple(hint: Any) -> bool:
    if typing.get_origin(hint) is Annotated:
        hint = typing.get_args(hint)[0]
    return hint in _SIMPLE or typing.get_origin(hint) is Literal
