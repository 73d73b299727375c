"""The training loop, and `fit`."""

import contextlib
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch

from trainkit.comm import world
from trainkit.comm.exchange import on_main
from trainkit.data.loader import Loader
from trainkit.errors import InputError, suggest
from trainkit.train import files, resume, schedules
from trainkit.train.engine import Engine
from trainkit.train.evaluate import evaluate
from trainkit.train.job import Job, load_on_main
from trainkit.train.recipe import Recipe
from trainkit.train.report import describe
from trainkit.train.settings import Settings, check_arguments
from trainkit.train.stepper import Factory, Stepper
from trainkit.train.wrapping import whole

log = logging.getLogger("trainkit")
STOP, SAVE = 1, 2  # what one rank may ask of all, at the end of a step
SAVE_SHARE = 0.02  # of the time, that checkpoints after short epochs may take
SAVE_SECONDS = 600  # between checkpoints at most, unless train.checkpoint_every is set
_OPTIMIZER_KEYS = ("lr", "weight_decay", "momentum", "betas")


def fit(
    recipe: Recipe,
    out: str | os.PathLike[str] | None = None,
    optimizer: Factory | None = None,
    scheduler: Factory | None = None,
    *,
    weights: str | os.PathLike[str] | None = None,
    **train_settings: Any,
) -> dict[str, float]:
    """Train `recipe` into the folder `out`, or resume it there. Every rank must call it, and gets the last scores.

    `optimizer(parameters)` and `scheduler(optimizer[, steps])` are factories: AdamW and a cosine by default.
    `train_settings` are the `train.*` keys. After SIGTERM or SIGUSR1 it saves and raises SystemExit(0).
    """
    check_arguments(Settings, train_settings, "train")
    job = Job(recipe, Settings(**train_settings), "train", out, weights)
    return run_train(job, optimizer or schedules.adamw, scheduler or schedules.cosine)


def run_train(job: Job, optimizer: Factory, scheduler: Factory) -> dict[str, float]:
    """`mode=train`."""
    with job.running(), contextlib.ExitStack() as stack:
        training = Training(job, optimizer, scheduler)
        stack.callback(training.stepper.usage.close)
        with training.catching_signals(), _profiler(job) as profiler:
            training.run(profiler)
    if training.signalled:
        raise SystemExit(0)
    return training.scores


class Training:
    def __init__(self, job: Job, optimizer: Factory, scheduler: Factory) -> None:
        self.job, self.settings, recipe = job, job.settings, job.recipe
        self.identity = resume.identity(job, optimizer, scheduler)
        saved = load_on_main("reading the checkpoint", lambda: files.load_checkpoint(job.out))
        if saved:
            resume.require_same(saved["identity"], self.identity, job)
            if saved["recipe"]:
                recipe.load_state_dict(saved["recipe"])
        load = (lambda model: files.fill(model, saved["model"], "The checkpoint")) if saved else job.read_weights()

        loader = job.loader("train", training=True, required=True)
        assert loader is not None
        self.loader, self.val = loader, job.loader("val")
        self.total = self.settings.steps or _steps_in(loader, self.settings.epochs or 0)
        self.engine = Engine(recipe, self.settings, load)
        self.stepper = Stepper(self.engine, optimizer, scheduler, self.total)
        files.require_storable(recipe.state_dict(), "Recipe.state_dict")
        built = {"the number of training samples": None if loader._stream else len(loader.dataset)}
        defaults = self.stepper.optimizer.defaults  # a factory that is no partial shows its settings only here
        built |= resume.flatten({key: defaults.get(key) for key in _OPTIMIZER_KEYS}, "optimizer")
        self.identity |= built

        self.scores: dict[str, float] = {}
        self.best: dict[str, Any] | None = None  # with the weights on rank 0
        self.evaluated = self.saved = -1  # the last step at which each was done
        self.signalled = False  # all ranks have agreed to stop
        self._asked_to_stop = False  # this rank has had a signal
        self._best_is_new = False
        self._epoch_began = 0
        self._save_took = 0.0
        if saved:
            resume.require_same(saved["identity"], built, job)
            resume.check_length(saved, self.total, job)
            self._restore(saved)
        job.open_reports(saved["reports"] if saved else {} if job.trained_here else None, self.step)
        size = sum(parameter.numel() for parameter in self.engine.model.parameters())
        log.info(
            f"{type(recipe).__name__}: {size:,} parameters, {self.total or 'an unknown number of'} steps, "
            f"{self.settings.precision}, {self.settings.strategy}"
        )

    @property
    def step(self) -> int:
        return self.stepper.done

    @property
    def finished(self) -> bool:
        return self.step >= self.total if self.total else self.loader.epoch >= (self.settings.epochs or 0)

    @property
    def stopping(self) -> bool:
        return self.signalled or (not self.finished and self.step >= (self.settings.stop_at or math.inf))

    def run(self, profiler: Any) -> None:
        first, self.saved_time = self.step, time.monotonic()
        started = self.saved_time
        self.job.reporter.start(self.step, self.total)
        self._between_steps(save=False)  # an evaluation that was due when the last job stopped
        while not (self.finished or self.stopping):
            self._epoch(profiler)
        if not self.stopping:
            self._evaluate()
        self._save()
        self._summarise(self.step - first, time.monotonic() - started)

    def _epoch(self, profiler: Any) -> None:
        link, reporter = world.link(), self.job.reporter
        for parts in self.loader._steps():
            link.step = self.step + 1
            losses, flags = self.stepper.gradients(parts, self._requests)
            rate = float(self.stepper.optimizer.param_groups[0]["lr"])
            self.stepper.update()
            self.job.recipe.global_step, self.signalled = self.step, bool(flags & STOP)
            reporter.record(self.step, {f"train/{key}": value for key, value in losses.items()} | {"lr": rate})
            reporter.progress(self.step, self.loader.epoch, losses["loss"])
            if profiler:
                profiler.step()
            if not self.finished:
                self._between_steps(save=bool(flags & SAVE))
            if self.finished or self.stopping:
                return
        if self.step == self._epoch_began:
            raise InputError("the training stream gave no samples. It must start anew each time it is iterated.")
        self._epoch_began = self.step
        if self.settings.eval_every is None:
            self._evaluate()
        is_cheap = self._save_took < SAVE_SHARE * (time.monotonic() - self.saved_time)
        if self.settings.checkpoint_every is None and on_main("planning a checkpoint", lambda: is_cheap):
            self._save()

    def _requests(self) -> int:
        overdue = self.settings.checkpoint_every is None and time.monotonic() - self.saved_time > SAVE_SECONDS
        return STOP * self._asked_to_stop | SAVE * overdue

    def _between_steps(self, save: bool) -> None:
        def due(every: int | None) -> bool:
            return bool(every and self.step and self.step % every == 0)

        if due(self.settings.eval_every) and not self.signalled:
            self._evaluate()
        if save or due(self.settings.checkpoint_every):
            self._save()

    def _evaluate(self) -> None:
        if self.val is None or self.evaluated == self.step:
            return
        if self.evaluated < 0:  # a fault in predict, score or the data shows now, and mustn't cost the training
            self._save()
        scores = evaluate(self.engine, self.val, lambda: self._asked_to_stop)
        if scores is None:
            self.signalled = True
            return
        self.scores, self.evaluated, self.saved = scores, self.step, -1
        self.job.reporter.record(self.step, scores)
        log.info(f"step {self.step}: {describe(scores)}")
        name, sign = _monitored(self.settings.monitor, scores)
        if self.best and self.best["name"] != name:  # train.monitor has changed
            self.best = None
        if name and sign * scores[name] > (sign * self.best["score"] if self.best else -math.inf):
            self.best = {
                "name": name,
                "score": scores[name],
                "step": self.step,
                "model": whole(self.engine.model.state_dict()),
            }
            self._best_is_new = True

    def _save(self) -> None:
        if self.saved == self.step:
            return
        began = time.monotonic()
        state = whole({"model": self.engine.model.state_dict(), **self.stepper.state_dict()})
        state |= {"step": self.step, "steps": self.total, "epochs": self.settings.epochs, "identity": self.identity}
        state |= {"data": self.loader.state_dict(), "recipe": self.job.recipe.state_dict()}
        state |= {"scores": self.scores, "evaluated": self.evaluated, "best": self.best}

        def write() -> None:
            files.save_checkpoint(state | {"reports": self.job.reporter.sizes()}, self.job.out)
            files.export(state, self.job.out, self._best_is_new)

        on_main("saving a checkpoint", write)
        self.saved, self.saved_time, self._best_is_new = self.step, time.monotonic(), False
        self._save_took = self.saved_time - began

    def _restore(self, saved: dict[str, Any]) -> None:
        self.stepper.restore(saved)
        self.loader.load_state_dict(saved["data"])
        self.scores, self.evaluated, self.best = saved["scores"], saved["evaluated"], saved["best"]
        self.saved = self.job.recipe.global_step = self.step
        on_main("restoring the weights files", lambda: files.export(saved, self.job.out, best=True))
        done = "This run is finished; raise train.epochs or train.steps to extend it."
        log.info(done if self.finished else f"Resuming after step {self.step}, in epoch {self.loader.epoch + 1}.")

    def _summarise(self, steps: int, seconds: float) -> None:
        self.job.reporter.close()
        if self.stopping:
            log.info(f"Saved and stopped after step {self.step}. Run again with out={self.job.out} to resume.")
            return
        log.info(f"Done: {steps} steps in {seconds:.0f} s. {describe(self.scores)}")
        best = " The best {name}, {score:.4g} at step {step}, is best.pt.".format(**self.best) if self.best else ""
        log.info(f"The weights are {self.job.out / 'model.pt'}.{best}")

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """The handler only takes note, so it never waits for a dead peer. The ranks agree at the end of a step."""

        def note(*_: Any) -> None:
            self._asked_to_stop = True

        numbers = (signal.SIGTERM, signal.SIGUSR1) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _steps_in(loader: Loader, epochs: int) -> int | None:
    if loader._sampler.max_cost:  # then epochs differ in length
        return sum(loader._sampler._steps(epoch) for epoch in range(epochs))
    with contextlib.suppress(TypeError):  # a stream may have no length
        return len(loader) * epochs
    return None


def _monitored(monitor: str | None, scores: dict[str, float]) -> tuple[str | None, int]:
    """The score that picks best.pt, and whether it should be high (1) or low (-1)."""
    if monitor is None:
        name = next(iter(scores), None)
        return name, -1 if any(word in str(name).lower() for word in ("loss", "err", "mse", "mae", "perplexity")) else 1
    name = "val/" + monitor.lstrip("-").removeprefix("val/")
    if name not in scores:
        raise InputError(f"train.monitor names {name}, which isn't a score. {suggest(name, scores)}")
    return name, -1 if monitor.startswith("-") else 1


def _profiler(job: Job) -> Any:
    if not (job.settings.profile and job.world.is_main):
        return contextlib.nullcontext()
    return torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=1, warmup=1, active=job.settings.profile, repeat=1),
        on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(job.out / "trace.json")),
    )
