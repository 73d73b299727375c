"""Refuses to resume a run with settings that would make it another run.

Each checkpoint stores the facts that decide a run's course, such as its batch size, seed and optimiser. A job that
resumes compares its own with them, and names each that has changed.
"""

import functools
import inspect
import logging
import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trainkit import fingerprint, tree
from trainkit.checkpoint import places
from trainkit.checkpoint.listing import is_sharded_run
from trainkit.comm.group import Group
from trainkit.comm.handshake import on_main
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
# A script's whole config may be a recipe's argument. Its `epochs`, for one, may then change along with train.epochs.
_COPIES = "the arguments that repeat a train.* key"
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")
_OUTPUT_REMEDY = 'A recipe lists the arguments that don\'t bear on the result as config_keys = {"output": ("NAME",)}.'
_HAS_FIELDS = "a dict or an object"
_HIDDEN = "a text with the hash "

Facts = dict[str, Any]  # plain values by dotted name


def facts_of_the_command(
    settings: Mapping[str, object], optimizer: OptimizerFactory, scheduler: SchedulerFactory
) -> Facts:
    """List the facts that are known at once, so that a changed run is refused before any work."""
    facts: Facts = {f"train.{key}": settings[key] for key in ALTER_THE_RUN}
    facts["train.sync_bn"] = bool(settings["sync_bn"])  # skippable only lets more models run
    facts[_MAY_CHANGE] = settings["accumulate"]
    return facts | _factory_facts("optimizer", optimizer) | _factory_facts("scheduler", scheduler)


def facts_of_the_recipe(recipe: Any, arguments: Mapping[str, object], settings: Mapping[str, object]) -> Facts:
    """List the recipe's class and arguments, apart from those that a resume may change."""
    free = ("recipe._", *(f"recipe.{key}." for key in recipe.config_keys.get("output", ())))
    facts = {key: value for key, value in _flatten(arguments, "recipe").items() if not f"{key}.".startswith(free)}
    # An argument that was None, and now has fields, would otherwise share no key with what it was.
    facts = {key[: dot.start()]: _HAS_FIELDS for key in facts for dot in re.finditer(r"\.", key)} | facts
    facts[_COPIES] = [key for key, value in facts.items() if (key.rpartition(".")[2], value) in list(settings.items())]
    return facts | {"recipe": type(recipe).__name__}


def hidden(value: object) -> object:
    """Replace a text that may be a secret by its hash."""
    is_secret = isinstance(value, str) and not (value.startswith(_HIDDEN) or _DEVICE.fullmatch(value))
    return _HIDDEN + fingerprint.digest(value) if is_secret and places.contents_of(str(value)) is None else value


def facts_of_the_data(batches: Batches) -> Facts:
    facts: Facts = {"the number of training samples": None if batches.is_stream else len(batches.dataset)}
    weights = batches.sampler.weights
    facts["the sampling weights' hash"] = None if weights is None else fingerprint.digest(weights.astype("float32"))
    return facts


def facts_once_built(phases: Phases) -> Facts:
    """List the facts of the optimisers themselves, whose factory may be no partial."""
    facts: Facts = {"the list of phases": list(phases.by_name), "the number of optimisers": len(phases.optimizers)}
    defaults = getattr(phases.optimizers[0], "defaults", {})
    return facts | _flatten({key: defaults.get(key) for key in _OPTIMIZER_KEYS}, "optimizer")


class ResumeCheck:
    def __init__(self, group: Group, out: Path, saved: Mapping[str, Any] | None, recipe: Any) -> None:
        self.group = group
        self.out = out
        self.facts: Facts = {}  # this job's, for its checkpoints
        self.places: dict[str, places.Contents] = dict(saved["places"]) if saved else {}  # as they first were
        self._saved: Facts = saved["identity"] if saved else {}
        self._remedy = "" if recipe.config_keys else _OUTPUT_REMEDY
        self._of_the_data = [f"recipe.{key}" for key in ("data", *recipe.config_keys.get("paths", ()))]

    def add(self, facts: Facts) -> None:
        """Raise on every rank if rank 0's facts differ from the checkpoint's.

        Only keys that both have count, so a run from before a setting existed resumes.
        """
        facts, self.places, changes = on_main(self.group, "comparing the settings", lambda: self._compare(facts))
        self.facts |= facts
        if changes:
            has_arguments = any(change.startswith("recipe.") for change in changes)
            raise refusal(self.out, changes, self._remedy if has_arguments else "")

    def _compare(self, facts: Facts) -> tuple[Facts, dict[str, places.Contents], list[str]]:
        changes = []
        copies = [key for key in facts.get(_COPIES, ()) if key in self._saved.get(_COPIES, ())]
        for key, now in facts.items():
            before = self._saved.get(key, now)
            change = f"{key} was {before!r}, and is now {now!r}"
            if key == _MAY_CHANGE and before != now:
                log.info(f"{change}. BatchNorm sees one microbatch at a time, so it gives other results.")
            elif key not in (_COPIES, *copies) and not self._is_same(key, before, now):
                changes.append(change)
        for _, name in tree.leaves([value for key, value in facts.items() if key.startswith("recipe.")]):
            if isinstance(name, str) and name not in self.places and (found := places.contents_of(name)) is not None:
                self.places[name] = found
        return facts, self.places, changes

    def _is_same(self, key: str, before: Any, now: Any) -> bool:
        """Compare two values. A recipe's argument may also be another device, or a path to the same things."""
        if before == now or not key.startswith("recipe."):
            return before == now
        if isinstance(before, list) and isinstance(now, list):
            return len(before) == len(now) and all(self._is_same(key, *pair) for pair in zip(before, now))
        if isinstance(before, float) and isinstance(now, float):  # a script may have computed it
            return math.isclose(before, now, rel_tol=1e-6) or (math.isnan(before) and math.isnan(now))
        if not (isinstance(before, str) and isinstance(now, str)):
            return False
        if key in self._of_the_data and places.contents_of(now) is not None:  # its samples tell
            return True
        is_a_device = bool(_DEVICE.fullmatch(before) and _DEVICE.fullmatch(now))
        return is_a_device or hidden(before) == hidden(now) or places.may_have_moved(self.places.get(before), now)


def refusal(out: Path, changes: list[str], remedy: str = "") -> InputError:
    lines = "".join(f"  {change}\n" for change in changes)
    return InputError(
        f"{out} holds a run with other settings:\n{lines}Restore them to resume it, or choose another out. "
        f"The same model can start there from {override('weights', out if is_sharded_run(out) else out / 'model.pt')}."
        + (remedy and f"\n{remedy}")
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
    """List a factory's name and arguments. Defaults count too, so that a key that is added later has one to differ."""
    parameters = inspect.signature(factory).parameters
    defaults = {key: each.default for key, each in parameters.items() if key not in (*_OPTIMIZER_KEYS, *_KERNEL_KEYS)}
    facts = _flatten(defaults, name)
    if isinstance(factory, functools.partial):
        facts |= _flatten(factory.keywords, name)
        factory = factory.func
    facts[name] = getattr(factory, "__name__", type(factory).__name__)
    return facts


def _flatten(value: object, key: str) -> Facts:
    """List a value's leaves by dotted key. What isn't plain data is left out, since it can't be stored or compared."""
    if isinstance(value, Mapping):
        facts: Facts = {}
        for field, child in value.items():
            facts |= _flatten(child, f"{key}.{field}")
        return facts
    if isinstance(value, (list, tuple)):
        return {key: list(_flatten(dict(enumerate(value)), key).values())}
    if isinstance(value, os.PathLike):
        return {key: os.path.abspath(os.path.expanduser(value))}
    if type(value) in SCALARS:
        return {key: value}
    return {}
