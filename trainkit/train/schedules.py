"""The default optimiser, and the learning-rate schedules of the `scheduler` config group, which move once a step.

Stored configs name these functions by their path, so the module stays where it is.
"""

import functools
import logging
import math

from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from trainkit.errors import InputError

log = logging.getLogger("trainkit")
adamw = functools.partial(AdamW, lr=1e-3, weight_decay=0.01)


def cosine(optimizer: Optimizer, steps: int | None, warmup: float = 0.05, final: float = 0.0) -> LambdaLR:
    """Raise the rate linearly, then lower it along half a cosine to `final` times the rate.

    `warmup` is a share of the run where it is below 1, and else a number of steps.
    """
    if warmup < 0 or final < 0:
        raise InputError("scheduler.warmup and scheduler.final can't be negative.")
    if steps is None and final != 1:
        log.info("The stream has no length, so the rate won't decay. train.steps gives it one.")
    rise = int(warmup if warmup >= 1 else warmup * (steps or 0))

    def factor(step: int) -> float:
        if step < rise:
            return (step + 1) / (rise + 1)
        progress = (step - rise) / max(1, steps - rise) if steps else 0.0
        return final + (1 - final) * (1 + math.cos(math.pi * progress)) / 2

    return LambdaLR(optimizer, factor)


def constant(optimizer: Optimizer, steps: int | None, warmup: float = 0.0) -> LambdaLR:
    return cosine(optimizer, steps, warmup, final=1.0)
