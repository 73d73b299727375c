"""Refuses to resume a run with settings that would make it another run.

Each checkpoint stores the facts that decide a run's course, such as its batch size, seed and optimiser. A job that
resumes compares its own with them, and names each that has changed.
"""

import functools
import inspect
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trainkit import fingerprint
from trainkit.checkpoint.listing import is_sharded_run
from trainkit.data.batches import Batches
from trainkit.errors import InputError, override
from trainkit.optim.lr_scheduler import SchedulerFactory
from trainkit.optim.optimizer import OptimizerFactory
from trainkit.optim.phases import Phases
from trainkit.tree import SCALARS

log = logging.getLogger("trainkit")
ALTER_THE_RUN = ("batch_size", "max_cost", "precision", "seed", "clip_norm", "drop_last", "ema")
_KERNEL_KEYS = ("fused", "foreach", "capturable")
_OPTIMIZER_KEYS = ("lr", "weight_decay", "momentum", "betas")
_MAY_CHANGE = "train.accumulate"
_MAY_MOVE = "recipe.data"

Facts = dict[str, object]  # plain values by dotted name


def facts_of_the_command(
    settings: Mapping[str, object],
    recipe: type,
    arguments: Mapping[str, object],
    optimizer: OptimizerFactory,
    scheduler: SchedulerFactory,
) -> Facts:
    """These are known at once, so that a changed run is refused before any work. `arguments` are the recipe's."""
    facts: Facts = {f"train.{key}": settings[key] for key in ALTER_THE_RUN}
    facts["train.sync_bn"] = bool(settings["sync_bn"])  # skippable only lets more models run
    facts[_MAY_CHANGE] = settings["accumulate"]
    facts["recipe"] = recipe.__name__
    facts |= _factory_facts("optimizer", optimizer) | _factory_facts("scheduler", scheduler)
    facts |= _flatten({key: value for key, value in arguments.items() if not key.startswith("_")}, "recipe")
    for key in getattr(recipe, "config_keys", {}).get("output", ()):
        facts.pop(f"recipe.{key}", None)
    return facts


def facts_once_built(batches: Batches, phases: Phases) -> Facts:
    """Such as the settings of an optimiser whose factory is no partial."""
    facts: Facts = {"the number of training samples": None if batches.is_stream else len(batches.dataset)}
    weights = batches.sampler.weights
    facts["the sampling weights' hash"] = None if weights is None else fingerprint.digest(weights.astype("float32"))
    facts["the list of phases"] = list(phases.by_name)
    facts["the number of optimisers"] = len(phases.optimizers)
    defaults = getattr(phases.optimizers[0], "defaults", {})
    return facts | _flatten({key: defaults.get(key) for key in _OPTIMIZER_KEYS}, "optimizer")


class ResumeCheck:
    def __init__(self, out: Path, saved: Facts | None) -> None:
        self.out = out
        self.facts: Facts = {}  # this job's, for its checkpoints
        self._saved = saved or {}

    def add(self, facts: Facts) -> None:
        """Raises if they differ. Only keys that both have count, so a run from before a setting existed resumes."""
        self.facts |= facts
        changes = []
        for key, now in facts.items():
            before = self._saved.get(key, now)
            if before == now:
                continue
            change = f"{key} was {before!r}, and is now {now!r}"
            if key == _MAY_MOVE and before and now:
                log.warning(f"{change}. The resume is exact only if it is the same data.")
            elif key == _MAY_CHANGE:
                log.info(f"{change}. BatchNorm sees one microbatch at a time, so it gives other results.")
            else:
                changes.append(change)
        if changes:
            raise refusal(self.out, changes)


def refusal(out: Path, changes: list[str]) -> InputError:
    lines = "".join(f"  {change}\n" for change in changes)
    return InputError(
        f"{out} holds a run with other settings:\n{lines}Restore them to resume it, or choose another out. "
        f"The same model can start there from {override('weights', out if is_sharded_run(out) else out / 'model.pt')}."
    )


class Ranks:
    """How many ranks the run is that of. It decides the draws inside the model, so virtual ranks must keep to it."""

    def __init__(self, out: Path, saved: Mapping[str, Any] | None, real: int, virtual: int | None) -> None:
        known = {"began_on": real} if saved is None else saved["ranks"]
        self.began_on: int | None = known["began_on"]  # None: it isn't known
        self.virtual: int | None = known.get("virtual") or virtual
        self.has_drawn = bool(known.get("has_drawn"))
        self.has_moved = bool(known.get("has_moved"))  # to other real ranks, without virtual ones
        if self.virtual and self.virtual != (virtual or real):
            raise refusal(out, [f"train.virtual_ranks was {self.virtual}, and is now {virtual}"])
        if saved and virtual and not known.get("virtual") and self.began_on not in (None, virtual):
            raise refusal(out, [f"the run's number of ranks was {self.began_on}, and train.virtual_ranks is {virtual}"])
        if virtual and not known.get("virtual") and self.has_moved and self.has_drawn:
            log.warning(
                f"The run has made steps on other ranks than its first {virtual}, with other random draws. "
                "train.virtual_ranks holds from here on, but can't take those steps back."
            )
        if not self.virtual and self.began_on not in (None, real):
            self.has_moved = True
            if self.has_drawn:
                log.info(
                    f"The model draws random numbers, which differ with the number of ranks, and this run began on "
                    f"{self.began_on}. With train.virtual_ranks={self.began_on} it would go on as it does on that many."
                )


def _factory_facts(name: str, factory: Callable[..., object]) -> Facts:
    """The defaults count too, or a key that a later command adds would have nothing to differ from."""
    parameters = inspect.signature(factory).parameters
    defaults = {key: each.default for key, each in parameters.items() if key not in (*_OPTIMIZER_KEYS, *_KERNEL_KEYS)}
    facts = _flatten(defaults, name)
    if isinstance(factory, functools.partial):
        facts |= _flatten(factory.keywords, name)
        factory = factory.func
    facts[name] = getattr(factory, "__name__", type(factory).__name__)
    return facts


def _flatten(value: object, key: str) -> Facts:
    """What isn't plain data is left out, since it can't be stored or compared."""
    if isinstance(value, Mapping):
        facts: Facts = {}
        for field, child in value.items():
            facts |= _flatten(child, f"{key}.{field}")
        return facts
    if isinstance(value, (list, tuple)):
        return {key: list(_flatten(dict(enumerate(value)), key).values())}
    if type(value) in SCALARS:
        return {key: value}
    return {}
