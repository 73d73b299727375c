"""The training loop, and `fit`.

A step takes the next global batch (data/batches.py) and attempts it (step.py): `Recipe.loss` on this rank's share
(replica.py), the losses pooled over the ranks (losses.py), and a backward pass under DDP or FSDP (parallel.py). All
ranks get the same outcome (outcome.py), and commit the attempt to the weights (phases.py) or roll it back (buffers.py).
After a rollback they leave the step out (skipping.py), or try it again in more minibatches (memory.py).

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
from trainkit.errors import InputError, printable
from trainkit.train import files, schedules
from trainkit.train.checkpoints import Checkpoints
from trainkit.train.checks import Checks
from trainkit.train.datasets import DataSets
from trainkit.train.evaluation import call_after_eval, evaluate
from trainkit.train.identity import Identity
from trainkit.train.job import Job
from trainkit.train.memory import Splitting
from trainkit.train.optim import OptimizerFactory
from trainkit.train.outcome import Outcome, Requests
from trainkit.train.pacing import SchedulerFactory
from trainkit.train.phases import Phases
from trainkit.train.progress import Due, Progress
from trainkit.train.recipe import Recipe
from trainkit.train.report import describe
from trainkit.train.rescue import Rescue
from trainkit.train.scores import NEVER, Scores
from trainkit.train.settings import Settings
from trainkit.train.signals import Signals
from trainkit.train.skipping import Skipping
from trainkit.train.step import Step
from trainkit.train.timing import Timing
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
    The first may return a list of optimisers.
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
            try:
                training.run()
            finally:
                with contextlib.suppress(InputError):  # the run's own error comes first
                    training.checkpoints.wait()
    if training.signals.must_end:
        training.signals.end()
    return training.scores.last


class Training:
    def __init__(self, job: Job, optimizer: OptimizerFactory, scheduler: SchedulerFactory) -> None:
        """In a run that resumes, each part is restored as it registers, so the order matters."""
        self.job = job
        self.signals = Signals()
        self.timing = Timing()
        self.checkpoints = checkpoints = Checkpoints(job.group, job.out)
        identity = Identity(job, optimizer, scheduler)
        checkpoints.register(identity, under="identity")
        job.recipe.global_step = checkpoints.resumed_step  # by which load_state_dict can tell a resume from weights
        checkpoints.register(job.recipe, under="recipe")
        job.recipe.global_step = 0
        weights = None if checkpoints.is_resuming else job.read_weights()

        self.batches = job.data.for_training()
        self.validation = job.data.for_evaluation("val", required=False)
        checkpoints.register(self.batches, under="data")
        job.data.compare(DataSets("train", {None: self.batches}))
        job.data.compare(self.validation)
        self.progress = Progress(job.settings, self.batches, checkpoints)

        self.replica = job.build_replica(weights)
        checkpoints.register(self.replica, under="model")
        self.replica.warn_of_layers_left_in_eval_mode()
        self.replica.distribute()
        self.replica.parallel.prepare_to_train(survives_oom=job.settings.accumulate == "auto")
        self.phases = Phases(self.replica, optimizer, scheduler, self.progress.total)
        identity.complete(self.batches, self.phases)
        self._require_scores_where_needed()
        files.require_storable(job.recipe.state_dict(), "Recipe.state_dict")
        self.step = Step(self.replica, self.phases, self._requests)
        self.scores = Scores(self.replica, self.validation.by_name)
        self.skipping = Skipping(job.group, job.out, job.settings.skip)
        self.splitting = Splitting(job.settings, self.batches, self.validation)
        for part in (self.progress, self.phases, self.step.average, self.scores, self.skipping.skips, self.splitting):
            checkpoints.register(part)
        checkpoints.register(job.reporter, under="reports")
        checkpoints.finish_restoring()
        self.checks = Checks(self.replica, self.phases, self.progress.step)

        self._is_saved = checkpoints.is_resuming  # whether the newest checkpoint holds the run as it stands
        self.progress.is_out_of_patience = self.scores.is_out_of_patience
        job.recipe.global_step = self.progress.step
        job.open_reports(self.progress.step)
        self.skipping.write()
        self.rescue = Rescue(self._save_alone if job.group.is_main else None)

    def _require_scores_where_needed(self) -> None:
        settings = self.job.settings
        if self.validation.by_name and settings.eval_every != 0:
            return
        remedy = 'It needs Recipe.dataset("val"), and a train.eval_every other than 0.'
        if settings.patience:
            raise InputError(f"train.patience follows a score, and the run has none until its end. {remedy}")
        if any(pace.needs_scores for pace in self.phases.paces):
            raise InputError(f"ReduceLROnPlateau follows a score, and the run has none until its end. {remedy}")

    def run(self) -> None:
        progress, batches, step = self.progress, self.batches, self.step
        self._announce()
        self._do(progress.due_on_resuming())

        while not (progress.is_finished or progress.is_stopping):
            number = progress.step + 1  # of the step in hand
            minibatches = self._next_batch()
            if minibatches is None:
                progress.next_epoch()
                self.phases.begin_epoch(batches.epoch)
                self._do(progress.due_after_epoch())
                continue
            self._stop_if_refused(self.skipping.leave_out_samples(number, batches.bad))

            with self._saving_on_failure():
                outcome = step.attempt(number, minibatches)  # the same on every rank
            if outcome.out_of_memory:
                step.roll_back()
                self._stop_if_refused(self.splitting.split_finer(number, outcome.out_of_memory))
                continue
            if outcome.not_finite:
                step.roll_back()
                self._leave_out_step(number, minibatches, outcome)
            else:
                outcome.logged |= step.commit(number)
            batches.advance()
            step.clock.stop()
            self._record(number, outcome)
            self.checks.after_step(number, outcome)
            self._do(progress.due_after_step(outcome.requests.save))

        self._do(Due(evaluation=not progress.is_stopping, checkpoint=True))
        self.checkpoints.finish()
        self._summarise()
        self.signals.agree_on_the_end(self.job.group)

    def _next_batch(self) -> list[Minibatch] | None:
        self.step.clock.start()
        with self._saving_on_failure():
            minibatches = self.batches.peek()
        if minibatches is not None:
            self.step.clock.has_data()
        return minibatches

    def _requests(self) -> Requests:
        """What this rank asks of all. It travels with the step's outcome, so they all act after the same step."""
        has_failed = self.job.reporter.failure is not None or self.checkpoints.has_failed()  # saving raises that
        must_save = has_failed or self.progress.save_is_overdue()
        return Requests(stop=self.signals.received is not None, save=must_save)

    def _leave_out_step(self, number: int, minibatches: list[Minibatch], outcome: Outcome) -> None:
        """It still counts as a step of the run and of its schedule."""
        self.checks.require_sound(number - 1)  # the last update may be to blame
        self._stop_if_refused(self.skipping.leave_out_step(number, minibatches, outcome.not_finite, outcome.remedy))
        self.phases.advance_schedules()

    def _record(self, number: int, outcome: Outcome) -> None:
        self.progress.step = self.job.recipe.global_step = number
        self.progress.is_interrupted = outcome.requests.stop
        self._is_saved = False
        if not self.job.group.is_main:
            return
        rates = outcome.rates[0]
        named_rates = dict(zip(["lr", *self.phases.rate_names], [*rates[:1], *rates]))
        values = outcome.losses | {name: value for name, value in outcome.logged.items() if name not in outcome.losses}
        is_last = self.progress.is_finished or self.progress.is_stopping
        timing = self.timing.enter(outcome.laps, outcome.samples, is_last) if outcome.laps else {}
        self.job.reporter.record_step(number, self.batches.epoch, values, named_rates | timing)

    # ---- When the run can't go on ----

    def _stop_if_refused(self, refusal: str) -> None:
        """All ranks have the same refusal, or none, so they can still save together."""
        if refusal:
            if self.progress.step:
                self._save()
                self.checkpoints.finish()
                self._say_saved()
            raise InputError(refusal)

    @contextlib.contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Around the user's code. If it fails, on this rank or another, rank 0 saves the last commit."""
        with self.rescue.user_code():
            try:
                yield
            except Exception as error:
                self.batches.blame_a_dead_worker(error)
                raise

    def _save_alone(self) -> None:
        """On rank 0, perhaps from another thread than the one that runs the model."""
        self.checkpoints.wait()
        if self._is_saved or not self.progress.step or not self.replica.parallel.is_whole_on_main:
            return
        # A GPU may be stuck in the attempt's collectives, so this goes round them on a stream of its own.
        with self.step.updating, self.step.settled.from_there(patience=SETTLING):
            deadline = time.monotonic() + SETTLING
            while True:
                self.step.undo()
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
        if not self.validation.by_name or self.scores.step == step:
            return
        self.checks.require_sound(step)
        if self.scores.step == NEVER:  # a fault in predict, score or the data shows now, and mustn't cost the training
            self._save()
        with self.step.averaged():
            with self._saving_on_failure():
                scores = evaluate(self.replica, self.validation, lambda: self.signals.received is not None)
            if scores is None:
                self.progress.is_interrupted = True
                return
            log.info(f"step {step}: {describe(scores) or 'no scores'}")
            self.scores.enter(scores, step)
        logged = call_after_eval(self.replica, "val", scores)
        self.checks.after_evaluation(step)
        self._is_saved = False
        self.job.reporter.record(step, logged | scores)
        if self.scores.monitor:
            self.phases.after_evaluation(scores[self.scores.monitor.name], self.scores.monitor.sign)
        self.progress.is_out_of_patience = self.scores.is_out_of_patience

    def _save(self) -> None:
        if not self._is_saved:
            self.checks.require_sound(self.progress.step)
            on_main(self.job.group, "writing the metrics", self.job.reporter.flush)
            self.checkpoints.save()
            self._is_saved = True

    def _announce(self) -> None:
        progress, settings = self.progress, self.job.settings
        if self.checkpoints.is_resuming and progress.is_finished:
            limit = "train.patience" if progress.is_out_of_patience else "train.epochs or train.steps"
            log.info(f"This run is finished; raise {limit} to extend it.")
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
            return
        if self.progress.is_out_of_patience:
            log.info(f"The run ends after step {step}: {self.scores.stale} evaluations brought no better score.")
        seconds = time.monotonic() - self._started
        log.info(f"Done: {step - self._first_step} steps in {seconds:.0f} s. {describe(self.scores.last)}")
        line = f"The weights are {out / 'model.pt'}."
        if self.job.settings.ema is not None:
            line += " Their average, which was evaluated, is ema.pt."
        if best:
            line += f" The best {printable(best.name)}, {best.score:.4g} at step {best.step}, is best.pt."
        log.info(line)
