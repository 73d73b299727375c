"""What makes a run the same run, and the refusal to resume it as another."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import Any

from trainkit.errors import InputError
from trainkit.train.job import Job
from trainkit.train.stepper import Factory

log = logging.getLogger("trainkit")
_ALTER_THE_RUN = ("batch_size", "accumulate", "max_cost", "precision", "seed", "clip_norm", "sync_bn")
_MAY_MOVE = "recipe.data"


def flatten(value: Any, key: str) -> dict[str, Any]:
    """Settings by dotted name. What isn't plain data is left out, since it can't be stored or compared."""
    if isinstance(value, Mapping):
        return {name: leaf for field, child in value.items() for name, leaf in flatten(child, f"{key}.{field}").items()}
    if isinstance(value, (list, tuple)):
        return {key: list(flatten(dict(enumerate(value)), key).values())}
    return {key: value} if type(value) in (bool, int, float, str, type(None)) else {}


def identity(job: Job, optimizer: Factory, scheduler: Factory) -> dict[str, Any]:
    settings = dataclasses.asdict(job.settings)
    found = {f"train.{key}": settings[key] for key in _ALTER_THE_RUN} | {"recipe": type(job.recipe).__name__}
    for name, factory in (("optimizer", optimizer), ("scheduler", scheduler)):
        if isinstance(factory, functools.partial):
            found |= flatten(factory.keywords, name)
            factory = factory.func
        found[name] = getattr(factory, "__name__", type(factory).__name__)
    arguments = (job.config or {}).get("recipe", {})
    return found | flatten({key: value for key, value in arguments.items() if not key.startswith("_")}, "recipe")


def require_same(saved: Mapping[str, Any], now: Mapping[str, Any], job: Job) -> None:
    """Only keys that both have count, so a run from before a setting existed still resumes."""
    changed = {
        key: f"{key} was {saved[key]!r}, and is now {now[key]!r}" for key in now if saved.get(key, now[key]) != now[key]
    }
    if _MAY_MOVE in changed and saved[_MAY_MOVE] and now[_MAY_MOVE]:
        log.warning(f"{changed.pop(_MAY_MOVE)}. The resume is exact only if it is the same data.")
    if changed:
        raise InputError(
            f"{job.out} holds a run with other settings:\n  " + "\n  ".join(changed.values()) + "\n"
            "Restore them to resume it, or choose another out. "
            f"The same model can start there from weights={job.out / 'model.pt'}."
        )


def check_length(saved: Mapping[str, Any], steps: int | None, job: Job) -> None:
    before, now = (saved["steps"], steps) if saved["steps"] and steps else (saved["epochs"], job.settings.epochs)
    unit = "steps" if saved["steps"] and steps else "epochs"
    if before and now and now < before:
        raise InputError(
            f"{job.out} holds a run of {before} {unit}, and train.epochs or train.steps now gives {now}. "
            "Restore the length; train.stop_at ends a run early."
        )
    if before and now and now > before:
        log.warning(f"The run grows from {before} to {now} {unit}, so the schedule of its learning rate changes.")
