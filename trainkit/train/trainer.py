"""`fit` and the `Trainer` behind it: how a run starts, its loop over steps, and what its checkpoints hold.

Each turn of the loop takes the next global batch and attempts a step on it (step.py). All ranks get the same result,
and commit the step, or else roll it back and recover (recovery.py). Between steps the run is checked, evaluated and
saved.
"""

import contextlib
import logging
import os
import time

from trainkit import tree, world
from trainkit.checkpoint import io, sharded
from trainkit.checkpoint.listing import State, is_sharded_run
from trainkit.checkpoint.manager import CheckpointManager
from trainkit.checkpoint.resume import Ranks, ResumeCheck, facts_of_the_command, facts_once_built
from trainkit.checkpoint.run_folder import require_shared
from trainkit.checkpoint.weights import Weights
from trainkit.comm.handshake import on_each, on_main
from trainkit.compat import profiled_as
from trainkit.data.fetch import Microbatch
from trainkit.errors import InputError
from trainkit.metrics.best import NEVER, Scores
from trainkit.metrics.reporter import describe
from trainkit.metrics.timing import Timing
from trainkit.optim.lr_scheduler import SchedulerFactory
from trainkit.optim.optimizer import OptimizerFactory, own_state
from trainkit.train import announce, checks, own_buffers, requeue, schedules
from trainkit.train.checks import Checks
from trainkit.train.config import Settings
from trainkit.train.datasets import DataSets
from trainkit.train.evaluate import call_after_eval, evaluate
from trainkit.train.job import Job
from trainkit.train.preemption import Preemption
from trainkit.train.progress import Due, Progress
from trainkit.train.recipe import Recipe, defines
from trainkit.train.recovery import Skipping, Splitting, attempt
from trainkit.train.rescue import Rescue
from trainkit.train.signatures import checked
from trainkit.train.step_result import Requests, StepResult
from trainkit.train.virtual_step import build_step

log = logging.getLogger("trainkit")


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
    # After an error, the signals stay caught while the job cleans up. torchrun's SIGTERM would otherwise end this rank
    # without a word, and it would be reported as one that had died.
    with contextlib.ExitStack() as signals, job.running():
        trainer = Trainer(job, optimizer, scheduler)
        monitor = world.monitor()
        assert monitor
        monitor.limits.is_told_to_end = lambda: trainer.preemption.received is not None
        signals.enter_context(trainer.preemption.catching())
        with trainer.rescue.emergency.standing_by(monitor.shutdown), job.reporter.profiling(job.settings.profile):
            try:
                trainer.run()
            finally:
                monitor.limits.is_told_to_end = lambda: False
                with contextlib.suppress(InputError):  # the run's own error comes first
                    trainer.checkpoints.wait()
        signals.close()
    if trainer.preemption.must_end:
        trainer.preemption.end()
    return trainer.scores.last


class Trainer:
    def __init__(self, job: Job, optimizer: OptimizerFactory, scheduler: SchedulerFactory) -> None:
        self.job = job
        recipe, settings = job.recipe, job.settings
        if settings.requeue:
            requeue.check(has_a_folder_of_its_own=job.given_out is not None)

        # 1. Look for a checkpoint, and refuse it if the command has changed. The recipe gets its own state first.
        self.checkpoints = CheckpointManager(job.group, job.out, settings.keep_checkpoints)
        if on_main(job.group, "looking for checkpoints", lambda: is_sharded_run(job.out)):
            require_shared(job.out, job.blind)
        newest = self.checkpoints.read_newest()
        saved = newest.state if newest else None
        self.is_resuming = saved is not None
        self.resume_check = ResumeCheck(job.out, saved and saved["identity"])
        arguments = (job.config or {}).get("recipe", {})
        self.resume_check.add(facts_of_the_command(vars(settings), type(recipe), arguments, optimizer, scheduler))
        self.ranks = Ranks(job.out, saved, job.group.size, settings.virtual_ranks)
        weights = Weights(newest.state["model"], {}, newest.path) if newest else job.read_weights()
        if saved and saved["recipe"]:
            recipe.global_step = saved["step"]  # by which load_state_dict can tell a resume from weights
            recipe.load_state_dict(saved["recipe"])
            recipe.global_step = 0

        # 2. Open the data at the run's position, and check that all ranks have the same.
        self.batches = job.data.for_training()
        self.validation = job.data.for_evaluation("val", required=False)
        if saved:
            self.batches.load_state_dict(saved["data"])
        job.data.compare(DataSets("train", {None: self.batches}))
        job.data.compare(self.validation)
        self.progress = Progress(settings, self.batches, self.checkpoints)

        # 3. Build the model, spread it over the ranks, and give it its weights.
        self.replica = job.build_replica(is_legacy=saved is not None and not saved.get("master_weights"))
        is_sharded = self._saves_sharded(saved)
        self.replica.warn_of_layers_left_in_eval_mode()
        self.replica.precision.explain(self.replica.model)
        self.replica.distribute(weights, optimizer=optimizer)

        # 4. Build the optimisers, which need the sharded parameters, and the rest of the step.
        self.phases = self.replica.build_phases(optimizer, scheduler, self.progress.total)
        self.resume_check.add(facts_once_built(self.batches, self.phases))
        self._require_scores_where_needed()
        self._require_storable_states()
        self.step = build_step(self.replica, self.phases, self._requests)
        self.scores = Scores(settings.monitor, settings.patience, self.validation.by_name)
        self.skipping = Skipping(job.group, job.out, settings.skip)
        self.splitting = Splitting(settings, self.batches, self.validation)
        if saved:
            self.progress.load_state_dict(saved)  # it refuses a run that has been made shorter

        # 5. Restore all of that. The job can no longer be refused, and begins to write to its folder.
        self.checkpoints.open(self.replica.model, is_sharded, saved)
        if saved:
            for part in (self.phases, self.step.ema, self.scores, self.skipping.skips, self.splitting):
                part.load_state_dict(saved)
            if settings.exact:
                own_buffers.load_state_dict(self.replica, saved)
            job.reporter.load_state_dict(saved["reports"])
        self.progress.is_out_of_patience = self.scores.is_out_of_patience
        recipe.global_step = self.progress.step
        self._is_saved = self.is_resuming  # whether the newest checkpoint holds the run as it stands
        self._has_on_metrics = defines(recipe, "on_metrics")

        # 6. Set up what watches over the run.
        self.checks = Checks(self.replica, self.phases, self.progress.step)
        self.preemption = Preemption(requeues=settings.requeue and job.group.is_main)
        self.rescue = Rescue(
            self.step, self.checks, self.checkpoints, self.state_dict, self._has_nothing_to_save, job.how_to_resume
        )
        self.timing = Timing(ranks_are_alike=(settings.virtual_ranks or 0) % job.group.size == 0)
        job.monitored = self.scores.followed
        job.open_reports(self.progress.step, optimizer=optimizer, scheduler=scheduler)
        self.skipping.write()

    def _saves_sharded(self, saved: State | None) -> bool:
        """Unless the settings say otherwise, a run keeps its format."""
        is_sharded = self.job.settings.sharded_checkpoints
        if is_sharded is None:
            is_sharded = saved["format"] == sharded.FORMAT if saved else self.replica.is_built_on_meta
        if is_sharded:
            require_shared(self.job.out, self.job.blind)
        return is_sharded

    def state_dict(self, alone: bool = False) -> State:
        """What a checkpoint holds (docs/checkpoints.md). Unless something is sharded, rank 0 may call it `alone`."""
        copy = self.checkpoints.copy
        return {
            "identity": self.resume_check.facts,
            "recipe": self.job.recipe.state_dict(),
            "data": self.batches.state_dict(),
            "model": self.checkpoints.copy_model(self.replica.model, alone),
            "master_weights": not self.replica.precision.is_legacy,
            **self.ranks.state_dict(),
            **self.checkpoints.state_dict(),
            **self.progress.state_dict(),
            **self.phases.state_dict(copy, io.is_storable),
            **self.step.ema.state_dict(copy),
            **self.step.schedule_free.state_dict(copy),
            **self.scores.state_dict(),
            **self.skipping.skips.state_dict(),
            **self.splitting.state_dict(),
            "reports": self.job.reporter.state_dict(),
        }

    def _state_of_all_ranks(self) -> State:
        return self.state_dict() | (own_buffers.state_dict(self.replica) if self.job.settings.exact else {})

    def _require_storable_states(self) -> None:
        io.require_storable(self.job.recipe.state_dict(), "Recipe.state_dict")
        for optimizer in self.phases.optimizers:
            without_tensors = tree.map_tensors(lambda _: None, list(own_state(optimizer).values()))
            io.require_storable(without_tensors, f"the state of {type(optimizer).__name__}")

    def _require_scores_where_needed(self) -> None:
        settings = self.job.settings
        if self.validation.by_name and settings.eval_every != 0:
            return
        remedy = 'It needs Recipe.dataset("val"), and a train.eval_every other than 0.'
        if settings.patience:
            raise InputError(f"train.patience follows a score, and the run has none until its end. {remedy}")
        if any(scheduler.needs_scores for scheduler in self.phases.schedulers):
            raise InputError(f"ReduceLROnPlateau follows a score, and the run has none until its end. {remedy}")

    def run(self) -> None:
        progress, batches, step = self.progress, self.batches, self.step
        self._first_step = progress.step
        announce.start(self.job, progress, self.replica.model, self.is_resuming)
        started = self.checkpoints.saved_at = time.monotonic()
        self.job.reporter.start(progress.step, progress.total)
        self._do(progress.due_on_resuming())

        while not (progress.is_finished or progress.is_stopping):
            number = progress.step + 1  # of the step in hand
            microbatches = self._next_batch()
            if microbatches is None:
                progress.next_epoch()
                self.phases.begin_epoch(batches.epoch)
                self._do(progress.due_after_epoch())
                continue
            self._stop_if_refused(self.skipping.leave_out_samples(number, batches.bad))

            guards_after_step = step.has_after_step and self.rescue.has_room()
            if guards_after_step:
                self.rescue.hold()
            with self._saving_on_failure():
                result = attempt(step, number, microbatches)  # the same on every rank
            self._look_for_draws(number)
            if result.out_of_memory:
                step.roll_back()
                self._stop_if_refused(self.splitting.split_finer(number, result.out_of_memory))
                continue
            if result.not_finite:
                step.roll_back()
                self._leave_out_step(number, microbatches, result)
            else:
                with profiled_as("trainkit: update"):
                    result.logged |= step.commit(number, self.rescue.changing_hook if guards_after_step else None)
            self.rescue.release()
            batches.advance()
            step.reducer.clock.stop()
            self._record(number, result)
            self.checks.after_step(number, result)
            if number == self._first_step + 1:
                on_each(self.job.group, "trying the states", self._require_storable_states)
            if step.compiler:
                step.compiler.after_step(number - self._first_step, progress.is_finished or progress.is_stopping)
            self.checkpoints.commit_if_written()
            self._do(progress.due_after_step(result.requests.save))

        self._do(Due(evaluation=not progress.is_stopping, checkpoint=True))
        self.checkpoints.finish()
        self.job.reporter.close()
        if self.skipping.summary():
            log.info(self.skipping.summary())
        announce.end(self.job, progress, self.scores, progress.step - self._first_step, time.monotonic() - started)
        self.job.status = "stopped" if progress.is_stopping else "finished"
        self.preemption.requeues &= progress.is_stopping
        self.preemption.agree_on_the_end(self.job.group)

    def _next_batch(self) -> list[Microbatch] | None:
        self.step.reducer.clock.start()
        with self._saving_on_failure(), profiled_as("trainkit: data"):
            microbatches = self.batches.peek()
        if microbatches is not None:
            self.step.reducer.clock.has_data()
        return microbatches

    def _look_for_draws(self, number: int) -> None:
        """Now and then, so that a resume on other ranks can offer virtual ones."""
        is_due = number == self._first_step + 1 or number % checks.EVERY == 0
        if is_due and not (self.ranks.has_drawn or self.ranks.virtual):
            self.ranks.has_drawn = self.step.has_drawn(number)

    def _requests(self) -> Requests:
        """What this rank asks of all. It travels with the step's result, so they all act after the same step."""
        has_failed = self.job.reporter.failure is not None or self.checkpoints.has_failed()  # saving raises that
        must_save = has_failed or self.progress.save_is_overdue()
        return Requests(stop=self.preemption.received is not None, save=must_save)

    def _leave_out_step(self, number: int, microbatches: list[Microbatch], result: StepResult) -> None:
        """It still counts as a step of the run and of its schedule."""
        self.checks.require_sound(number - 1)  # the last update may be to blame
        self._stop_if_refused(self.skipping.leave_out_step(number, microbatches, result.not_finite, result.remedy))
        self.phases.advance_schedules()

    def _record(self, number: int, result: StepResult) -> None:
        self.progress.step = self.job.recipe.global_step = number
        self.progress.is_interrupted = result.requests.stop
        self._is_saved = False
        self._report(number, self._step_record(number, result) if self.job.group.is_main else {})

    def _report(self, step: int, record: dict[str, float]) -> None:
        if self._has_on_metrics:
            with self.rescue.hook():
                self.job.call_on_metrics(step, record)

    def _step_record(self, number: int, result: StepResult) -> dict[str, float]:
        rates = result.rates[0]
        named_rates = dict(zip(["lr", *self.phases.rate_names], [*rates[:1], *rates]))
        values = result.losses | {name: value for name, value in result.logged.items() if name not in result.losses}
        values |= {name: norm for name, norm in result.norms.items() if name not in values}
        if result.skipped_updates and not result.not_finite:
            values["skipped_updates"] = result.skipped_updates
            log.info(f"Step {number} skips an update, since its gradients overflow in fp16. The loss scale is halved.")
        is_last = self.progress.is_finished or self.progress.is_stopping
        timing = self.timing.enter(result.timings, result.samples, is_last) if result.timings else {}
        record = {f"train/{key}": value for key, value in values.items()} | named_rates | timing
        self.job.reporter.record_step(number, self.batches.epoch, record)
        return record

    # ---- When the run can't go on ----

    def _stop_if_refused(self, refusal: str) -> None:
        """All ranks have the same refusal, or none, so they can still save together."""
        if refusal:
            if self.progress.step:
                self._save()
                self.checkpoints.finish()
                self.rescue.say_saved(self.progress.step)
            raise InputError(refusal)

    def _saving_on_failure(self) -> contextlib.AbstractContextManager[None]:
        """Around the user's code. If it fails, on this rank or another, rank 0 saves the last commit."""
        return self.rescue.emergency.user_code(self.batches.blame_a_dead_worker)

    def _has_nothing_to_save(self) -> bool:
        return self._is_saved or not self.progress.step

    # ---- Between steps ----

    def _do(self, due: Due) -> None:
        if due.evaluation:
            with profiled_as("trainkit: evaluation"):
                self._evaluate()
        if due.checkpoint:
            with profiled_as("trainkit: checkpoint"):
                self._save()

    def _evaluate(self) -> None:
        step = self.progress.step
        if not self.validation.by_name or self.scores.step == step:
            return
        self.checks.require_sound(step)
        has_after_eval = defines(self.job.recipe, "after_eval")
        # The first evaluation may well end the process. Nor can `after_eval` be taken back without room for a copy.
        if self.scores.step == NEVER or (has_after_eval and not self.rescue.has_room()):
            self._save()
        if self.checkpoints.draft is not None:  # rank 0 couldn't complete it alone after such a fault
            self.checkpoints.finish()
        scores_before = self.scores.state_dict()
        with self.step.eval_weights():
            with self.rescue.hook(self.batches.blame_a_dead_worker):
                scores = evaluate(self.replica, self.validation, lambda: self.preemption.received is not None)
            if scores is None:
                self.progress.is_interrupted = True
                return
            log.info(f"step {step}: {describe(scores) or 'no scores'}")
            self.scores.enter(scores, step, lambda: self.checkpoints.copy_model(self.replica.model))
        logged = self._after_eval(scores, scores_before) if has_after_eval else {}
        self.checks.after_evaluation(step)
        self._is_saved = False
        self.job.reporter.record(step, logged | scores)
        if self.scores.monitor != self.job.monitored:
            self.job.monitored = self.scores.monitor
            self.job.note_status("unfinished")
        if self.scores.monitor and self.scores.monitor.name in scores:
            self.phases.after_evaluation(scores[self.scores.monitor.name], self.scores.monitor.sign)
        self.progress.is_out_of_patience = self.scores.is_out_of_patience
        self._report(step, logged | scores)

    def _after_eval(self, scores: dict[str, float], scores_before: State) -> dict[str, float]:
        """If the hook fails, the run is saved as it was before the evaluation, which a resume then makes again."""
        self.rescue.hold(**scores_before)
        self.step.rollback.remember()
        with self.rescue.changing_hook() if self.rescue.has_room() else contextlib.nullcontext():
            logged = call_after_eval(self.replica, "val", scores, self.step.eval_weights)
        self.step.rollback.forget()
        self.rescue.release()
        return logged

    def _save(self) -> None:
        if not self._is_saved:
            self.checks.require_sound(self.progress.step)
            on_main(self.job.group, "writing the metrics", self.job.reporter.flush)
            if self.checkpoints.sharded:  # the gradients have been applied, and the state's copy needs their room
                self.step.used.zero_grad()
            self.checkpoints.save(self._state_of_all_ranks)
            self._is_saved = True
