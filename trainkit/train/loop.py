"""The training loop, and `fit`.

A step takes the next global batch (data/batches.py) and attempts it (step.py): `Recipe.loss` on this rank's share
(replica.py), the losses pooled over the ranks (losses.py), and a backward pass under DDP or FSDP (parallel.py). The
ranks reach one verdict on the attempt (outcome.py), and commit it to the weights (optim.py) or roll it back, to pass it
over (skipping.py) or to try it in more minibatches (memory.py).

Between steps, checks.py makes sure that the ranks still hold one finite model, and progress.py says when an evaluation
(evaluation.py, scores.py) or a checkpoint (checkpoints.py) is due. If the user's code fails, rescue.py saves.
"""

import contextlib
import logging
import os
import time
from collections.abc import Iterator

from trainkit.comm.exchange import on_main
from trainkit.data.fetch import Minibatch
from trainkit.errors import InputError
from trainkit.train import files, schedules
from trainkit.train.checkpoints import Checkpoints
from trainkit.train.checks import Checks
from trainkit.train.evaluation import evaluate
from trainkit.train.identity import Identity
from trainkit.train.job import Job
from trainkit.train.memory import Splitting
from trainkit.train.optim import Optimiser, OptimizerFactory, SchedulerFactory
from trainkit.train.outcome import Outcome, Requests
from trainkit.train.progress import Due, Progress
from trainkit.train.recipe import Recipe
from trainkit.train.report import describe
from trainkit.train.rescue import Rescue
from trainkit.train.scores import Scores
from trainkit.train.settings import Settings
from trainkit.train.signals import Signals
from trainkit.train.skipping import Skipping
from trainkit.train.step import Step
from trainkit.train.validation import checked

log = logging.getLogger("trainkit")
SETTLING = 5.0  # seconds for a model that is still running to come to rest, after a failure


def fit(
    recipe: Recipe,
    out: str | os.PathLike[str] | None = None,
    optimizer: OptimizerFactory | None = None,
    scheduler: SchedulerFactory | None = None,
    *,
    weights: str | os.PathLike[str] | None = None,
    **train_settings: object,
) -> dict[str, float]:
    """Train `recipe` into the folder `out`, or resume it there. Every rank must call it, and gets the last scores.

    `optimizer(parameters)` and `scheduler(optimizer[, steps])` are factories: AdamW and a cosine by default.
    `train_settings` are the `train.*` keys. After SIGTERM or SIGUSR1 it saves and raises SystemExit; after Ctrl-C
    or SIGHUP it saves and then lets the signal take its course.
    """
    job = Job(recipe, checked(Settings, train_settings, "train"), "train", out, weights)
    return run_train(job, optimizer or schedules.adamw, scheduler or schedules.cosine)


def run_train(job: Job, optimizer: OptimizerFactory, scheduler: SchedulerFactory) -> dict[str, float]:
    """`mode=train`."""
    with job.running():
        training = Training(job, optimizer, scheduler)
        with training.signals.catching(), training.rescue.standing_by(), job.reporter.profiling(job.settings.profile):
            training.run()
    if training.progress.is_interrupted:
        training.signals.end()
    return training.scores.last


class Training:
    def __init__(self, job: Job, optimizer: OptimizerFactory, scheduler: SchedulerFactory) -> None:
        """In a run that resumes, each part is restored as it registers, so the order matters."""
        self.job = job
        self.signals = Signals()
        self.checkpoints = checkpoints = Checkpoints(job.group, job.out)
        identity = Identity(job, optimizer, scheduler)
        checkpoints.register(identity, under="identity")
        checkpoints.register(job.recipe, under="recipe")
        weights = None if checkpoints.is_resuming else job.read_weights()

        self.batches = job.batches("train", training=True)
        self.validation = job.optional_batches("val")
        checkpoints.register(self.batches, under="data")
        job.compare_data(self.batches, "train")
        job.compare_data(self.validation, "val")
        self.progress = Progress(job.settings, self.batches, checkpoints)

        self.replica = job.build_replica(weights)
        checkpoints.register(self.replica, under="model")
        self.replica.warn_of_layers_left_in_eval_mode()
        self.replica.distribute()
        self.replica.parallel.prepare_to_train(may_abandon=job.settings.accumulate == "auto")
        optimiser = Optimiser(self.replica, optimizer, scheduler, self.progress.total)
        identity.complete(self.batches, optimiser)
        files.require_storable(job.recipe.state_dict(), "Recipe.state_dict")
        self.step = Step(self.replica, optimiser, self._requests)
        self.scores = Scores(self.replica)
        self.skipping = Skipping(job.group, job.out, job.settings.skip)
        self.splitting = Splitting(job.settings, self.batches, self.validation)
        for part in (self.progress, optimiser, self.scores, self.skipping.skips, self.splitting):
            checkpoints.register(part)
        checkpoints.register(job.reporter, under="reports")
        checkpoints.finish_restoring()
        self.checks = Checks(self.replica, optimiser, self.progress.step)

        self._is_saved = checkpoints.is_resuming  # whether the newest checkpoint holds the run as it stands
        job.recipe.global_step = self.progress.step
        job.open_reports(self.progress.step)
        self.skipping.write()
        self.rescue = Rescue(self._save_alone if job.group.is_main and self.replica.parallel.is_whole_on_main else None)

    def run(self) -> None:
        progress, batches, step = self.progress, self.batches, self.step
        self._announce()
        self._do(progress.due_after_step())  # what the last job left undone

        while not (progress.is_finished or progress.is_stopping):
            number = progress.step + 1
            with self._user_code():
                minibatches = batches.peek()
            if minibatches is None:
                progress.next_epoch()
                self._do(progress.due_after_epoch())
                continue
            self._stop_if(self.skipping.leave_out_samples(number, batches.bad))

            with self._user_code():
                outcome = step.attempt(number, minibatches)  # the same verdict on every rank
            if outcome.out_of_memory:
                step.roll_back()
                self._stop_if(self.splitting.split_finer(number, outcome.out_of_memory))
                continue
            if outcome.problem:
                step.roll_back()
                self._pass_over(number, minibatches, outcome)
            else:
                step.commit()
            batches.advance()
            self._record(outcome)
            self.checks.after_step(number, outcome)
            self._do(progress.due_after_step(outcome.requests.save))

        self._do(Due(evaluation=not progress.is_stopping, checkpoint=True))
        self._summarise()

    def _requests(self) -> Requests:
        must_save = self.progress.save_is_overdue() or self.job.reporter.failure is not None  # which tells all ranks
        return Requests(stop=self.signals.received is not None, save=must_save)

    def _pass_over(self, number: int, minibatches: list[Minibatch], outcome: Outcome) -> None:
        """It still counts as a step of the run and of its schedule."""
        self.checks.require_sound(number - 1)  # the last update may be to blame
        self._stop_if(self.skipping.leave_out_step(number, minibatches, outcome.problem, outcome.remedy))
        self.step.optimiser.advance_schedule()

    def _record(self, outcome: Outcome) -> None:
        self.progress.step += 1
        self.progress.is_interrupted = outcome.requests.stop
        self.job.recipe.global_step = self.progress.step
        self._is_saved = False
        self.job.reporter.record_step(self.progress.step, self.batches.epoch, outcome.losses, outcome.rates[0])

    # ---- When the run can't go on ----

    def _stop_if(self, reason: str) -> None:
        """All ranks have the same reason, so they can still save together."""
        if reason:
            if self.progress.step:
                self._save()
                self._say_saved()
            raise InputError(reason)

    @contextlib.contextmanager
    def _user_code(self) -> Iterator[None]:
        with self.rescue.user_code():
            try:
                yield
            except Exception as error:
                self.batches.blame_a_dead_worker(error)
                raise

    def _save_alone(self) -> None:
        """On rank 0, perhaps from another thread than the one that runs the model."""
        if self._is_saved or not self.progress.step:
            return
        with self.step.settled.from_there(patience=SETTLING):
            deadline = time.monotonic() + SETTLING
            while True:
                self.step.buffers.restore()
                state = self.checkpoints.collect()
                if self.step.buffers.are_restored():
                    break
                if time.monotonic() > deadline:
                    raise TimeoutError("the model is still running")
            problem = self.checks.own_numbers_problem(self.progress.step)
        if problem:
            raise InputError(problem)
        self.checkpoints.write(state)
        self._say_saved()

    def _say_saved(self) -> None:
        log.info(f"Saved after step {self.progress.step}. Run again with out={self.job.out} to resume.")

    # ---- Between steps ----

    def _do(self, due: Due) -> None:
        if due.evaluation:
            self._evaluate()
        if due.checkpoint:
            self._save()

    def _evaluate(self) -> None:
        step = self.progress.step
        if self.validation is None or self.scores.step == step:
            return
        self.checks.require_sound(step)
        if self.scores.step < 0:  # a fault in predict, score or the data shows now, and mustn't cost the training
            self._save()
        with self._user_code():
            scores = evaluate(self.replica, self.validation, lambda: self.signals.received is not None)
        if scores is None:
            self.progress.is_interrupted = True
            return
        self.checks.after_evaluation(step)
        self._is_saved = False
        self.job.reporter.record(step, scores)
        log.info(f"step {step}: {describe(scores) or 'no scores'}")
        self.scores.enter(scores, step)

    def _save(self) -> None:
        if not self._is_saved:
            self.checks.require_sound(self.progress.step)
            on_main(self.job.group, "writing the metrics", self.job.reporter.flush)
            self.checkpoints.save()
            self._is_saved = True

    def _announce(self) -> None:
        progress, settings = self.progress, self.job.settings
        if self.checkpoints.is_resuming and progress.is_finished:
            log.info("This run is finished; raise train.epochs or train.steps to extend it.")
        elif self.checkpoints.is_resuming:
            log.info(f"Resuming after step {progress.step}, in epoch {self.batches.epoch + 1}.")
        size = sum(parameter.numel() for parameter in self.replica.model.parameters())
        log.info(
            f"{type(self.job.recipe).__name__}: {size:,} parameters, {progress.total or 'an unknown number of'} steps, "
            f"{settings.precision}, {settings.strategy}"
        )
        self._first_step = progress.step
        self._started = self.checkpoints.saved_at = time.monotonic()
        self.job.reporter.start(progress.step, progress.total)

    def _summarise(self) -> None:
        step, out, best = self.progress.step, self.job.out, self.scores.best
        self.job.reporter.close()
        if self.skipping.summary():
            log.info(self.skipping.summary())
        if self.progress.is_stopping:
            log.info(f"Saved and stopped after step {step}. Run again with out={out} to resume.")
            if self.progress.is_interrupted:
                self.signals.agree_on_the_end(self.job.group)
            return
        seconds = time.monotonic() - self._started
        log.info(f"Done: {step - self._first_step} steps in {seconds:.0f} s. {describe(self.scores.last)}")
        line = f"The weights are {out / 'model.pt'}."
        if best:
            line += f" The best {best.name}, {best.score:.4g} at step {best.step}, is best.pt."
        log.info(line)
