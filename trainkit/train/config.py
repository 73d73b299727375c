"""The `train.*` and `features.*` settings. configs/config.yaml says what each key means."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import PurePath
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, Lt

from trainkit.errors import InputError
from trainkit.parallel.fsdp import NO_AUTO_UNDER_FSDP, NOT_EXACT_UNDER_FSDP
from trainkit.parallel.precision import PrecisionName
from trainkit.parallel.strategy import Strategy
from trainkit.train.arguments import arguments_of
from trainkit.train.signatures import without_numpy
from trainkit.tree import SCALARS

MAX_VIRTUAL_RANKS = 4096
Count = Annotated[int, Gt(0)]
Whole = Annotated[int, Ge(0)]
Amount = Annotated[float, Gt(0), Lt(float("inf"))]
Decay = Annotated[float, Ge(0), Lt(1)]


@dataclass(frozen=True)
class Settings:
    """`checked` enforces the annotations."""

    batch_size: Annotated[int, Gt(0), Le(sys.maxsize)] = 32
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
    verify: bool = True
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
    split: list | str | None = None
    pool: Literal["mean", "max", "none"] = "mean"
    channel_dim: int = 1


def config_of_a_call(
    mode: str, recipe: object, settings: Settings, factories: Mapping[str, Callable[..., object]]
) -> dict[str, Any]:
    """Describe a call of `fit` or its like as a command's config. It has no `_target_`, so it builds nothing.

    It shows only those of the recipe's arguments that the recipe keeps under their names. Others may be secrets.
    """
    kept = {name: value for name, value in arguments_of(recipe).items() if name in vars(recipe)}
    sections: dict[str, tuple[object, Mapping[str, object]]] = {"recipe": (type(recipe), kept)}
    for section, factory in factories.items():
        sections[section] = (getattr(factory, "func", factory), getattr(factory, "keywords", {}))
    config: dict[str, Any] = {"mode": mode, "train": asdict(settings)}
    for section, (target, arguments) in sections.items():
        plain = {name: without_numpy(value) for name, value in arguments.items()}
        plain = {name: str(value) if isinstance(value, PurePath) else value for name, value in plain.items()}
        config[section] = {"class": getattr(target, "__name__", type(target).__name__)}
        config[section] |= {name: value for name, value in plain.items() if type(value) in SCALARS}
    return config
