"""What makes a run the same run, and the refusal to resume it as another."""

import functools
import logging
from collections.abc import Callable, Mapping

from trainkit import tree
from trainkit.data.batches import Batches
from trainkit.errors import InputError
from trainkit.train.job import Job
from trainkit.train.optim import OptimizerFactory
from trainkit.train.pacing import SchedulerFactory
from trainkit.train.phases import Phases

log = logging.getLogger("trainkit")
_ALTER_THE_RUN = ("batch_size", "max_cost", "precision", "seed", "clip_norm", "drop_last", "ema")
_OPTIMIZER_KEYS = ("lr", "weight_decay", "momentum", "betas")
_MAY_CHANGE = "train.accumulate"
_MAY_MOVE = "recipe.data"

Facts = dict[str, object]  # plain values by dotted name
# What held for every run from before these could be chosen.
_AT_FIRST: Facts = {
    "train.drop_last": False,
    "train.ema": None,
    "the list of phases": [None],
    "the number of optimisers": 1,
    "the sampling weights' hash": None,
}


class Identity:
    """It begins with what the command says, so that a changed run is refused before any work."""

    def __init__(self, job: Job, optimizer: OptimizerFactory, scheduler: SchedulerFactory) -> None:
        self.out = job.out
        self.facts: Facts = {f"train.{key}": getattr(job.settings, key) for key in _ALTER_THE_RUN}
        self.facts["train.sync_bn"] = bool(job.settings.sync_bn)  # skippable only lets more models run
        self.facts[_MAY_CHANGE] = job.settings.accumulate
        self.facts["recipe"] = type(job.recipe).__name__
        self.facts |= _factory_facts("optimizer", optimizer) | _factory_facts("scheduler", scheduler)
        arguments = (job.config or {}).get("recipe", {})
        self.facts |= _flatten({key: value for key, value in arguments.items() if not key.startswith("_")}, "recipe")
        if type(job.recipe).__module__.startswith("trainkit_recipes."):
            self.facts.pop("recipe.pictures", None)  # it changes only what is drawn
        self._saved: Mapping[str, object] = {}

    def complete(self, batches: Batches, phases: Phases) -> None:
        """Add what shows only once it is built, such as the settings of a factory that is no partial."""
        built: Facts = {"the number of training samples": None if batches.is_stream else len(batches.dataset)}
        weights = batches.sampler.weights
        built["the sampling weights' hash"] = None if weights is None else tree.digest(weights.astype("float32"))
        built["the list of phases"] = list(phases.optimisers)
        built["the number of optimisers"] = len(phases.optimizers)
        defaults = phases.optimizers[0].defaults
        built |= _flatten({key: defaults.get(key) for key in _OPTIMIZER_KEYS}, "optimizer")
        self._require_unchanged(built)
        self.facts |= built

    def state_dict(self) -> Facts:
        return self.facts

    def load_state_dict(self, saved: Mapping[str, object]) -> None:
        self._saved = {**_AT_FIRST, **saved}
        self._require_unchanged(self.facts)

    def _require_unchanged(self, facts: Facts) -> None:
        """Only keys that both have count, so a run from before a setting existed still resumes."""
        changes = []
        for key, now in facts.items():
            before = self._saved.get(key, now)
            if before == now:
                continue
            change = f"{key} was {before!r}, and is now {now!r}"
            if key == _MAY_MOVE and before and now:
                log.warning(f"{change}. The resume is exact only if it is the same data.")
            elif key == _MAY_CHANGE:
                log.info(f"{change}. BatchNorm and gather see one minibatch at a time, so they may give other results.")
            else:
                changes.append(f"  {change}\n")
        if changes:
            raise InputError(
                f"{self.out} holds a run with other settings:\n{''.join(changes)}"
                "Restore them to resume it, or choose another out. "
                f"The same model can start there from weights={self.out / 'model.pt'}."
            )


def _factory_facts(name: str, factory: Callable[..., object]) -> Facts:
    facts = {}
    if isinstance(factory, functools.partial):
        facts = _flatten(factory.keywords, name)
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
    if type(value) in (bool, int, float, str, type(None)):
        return {key: value}
    return {}
