"""The `train.*` and `features.*` keys. configs/config.yaml says what each one means."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Lt

from trainkit.errors import InputError

Count = Annotated[int, Gt(0)]
Whole = Annotated[int, Ge(0)]
Amount = Annotated[float, Gt(0), Lt(float("inf"))]
Decay = Annotated[float, Ge(0), Lt(1)]
PrecisionName = Literal["fp32", "fp64", "bf16", "fp16"]
Strategy = Literal["ddp", "fsdp"]


NO_AUTO_UNDER_FSDP = (
    "train.accumulate=auto doesn't work under FSDP, whose ranks can't leave a backward pass together. "
    "Give train.accumulate a number; a run can be resumed with a higher one."
)


@dataclass(frozen=True)
class Settings:
    """`validation.checked` enforces the annotations."""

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

    def __post_init__(self) -> None:
        if self.epochs is None and self.steps is None:
            raise InputError("the run has no length. Set train.epochs or train.steps.")
        if self.accumulate == "auto" and self.strategy == "fsdp":
            raise InputError(NO_AUTO_UNDER_FSDP)

    @property
    def first_minibatches(self) -> int:
        return 1 if self.accumulate == "auto" else self.accumulate


@dataclass(frozen=True)
class Features:
    layers: list | str = ""
    split: str = "val"
    pool: Literal["mean", "max", "none"] = "mean"
    channel_dim: int = 1
