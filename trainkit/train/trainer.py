"""`fit` and the `Trainer` behind it: how a run starts, its loop over steps, and what its checkpoints hold.

Each turn of the loop makes a step on the next global batch (step/step.py). Between steps the run is checked, evaluated
and saved.
"""

import contextlib
import logging
import os
import time
from collections.abc import Iterator

from trainkit import device as devices
from trainkit import tree, world
from trainkit.checkpoint import io, sharded
from trainkit.checkpoint.listing import Newest, State, is_sharded_run
from trainkit.checkpoint.manager import CheckpointManager
from trainkit.checkpoint.origin import Origin
from trainkit.checkpoint.resume import (
    Ranks,
    ResumeCheck,
    facts_of_the_command,
    facts_of_the_data,
    facts_of_the_recipe,
    facts_once_built,
)
from trainkit.checkpoint.run_folder import require_shared
from trainkit.checkpoint.state import Part, RunState
from trainkit.checkpoint.weights import Weights
from trainkit.comm.handshake import Abandoned, on_each, on_main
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
from trainkit.train.rescue import Rescue
from trainkit.train.signatures import checked
from trainkit.train.step.recovery import Skipping, Splitting
from trainkit.train.step.result import Requests, StepResult
from trainkit.train.step.step import Step
from trainkit.train.verify.cut_check import CutCheck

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
    """Train, for `mode=train` and `fit`, and return the last scores."""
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
            require_shared(job.out, job.ranks_without_folder)
        newest = self.checkpoints.read_newest()
        saved = newest.state if newest else None
        self.state = RunState(saved)
        self.resume_check = ResumeCheck(job.group, job.out, saved, recipe)
        facts = facts_of_the_command(vars(settings), optimizer, scheduler)
        self.resume_check.add(facts | facts_of_the_recipe(recipe, job.recipes_arguments, vars(settings)))
        self.ranks = Ranks(job.out, saved, job.group.size, settings.virtual_ranks)
        self.origin = Origin(job.group, job.out, saved)
        weights = self._first_weights(newest)
        self.state.add("recipe", Part(lambda: {"recipe": recipe.state_dict()}, self._load_recipe))

        # 2. Open the data at the run's position, and check that the run and all ranks have the same.
        batches = self.batches = job.data.for_training()
        self.validation = job.data.for_evaluation("val", required=False)
        sets = {"training": batches} | {
            f"val/{name}" if name else "validation": each for name, each in self.validation.by_name.items()
        }
        self.resume_check.add(facts_of_the_data(batches))
        self.origin.require_the_same_data(sets, settings.strict)
        self.state.add("data", Part.under("data", batches))
        job.data.compare(DataSets("train", {None: batches}))
        job.data.compare(self.validation)
        self.progress = Progress(settings, batches, self.checkpoints)

        # 3. Build the model, spread it over the ranks, and give it its weights.
        self.replica = job.build_replica()
        is_sharded = self._saves_sharded(saved)
        self.replica.warn_of_layers_left_in_eval_mode()
        self.replica.precision.explain(self.replica.model)
        self.replica.distribute(weights, optimizer=optimizer)

        # 4. Build the optimizers, which need the sharded parameters, and the rest of the step.
        self.phases = self.replica.build_phases(optimizer, scheduler, self.progress.total)
        self.resume_check.add(facts_once_built(self.phases))
        self._require_scores_where_needed()
        self._require_storable_states()
        self.origin.note_state(recipe.state_dict())
        self.step = Step(self.replica, self.phases, self._requests)
        self.scores = Scores(settings.monitor, settings.patience, self.validation.by_name)
        self.skipping = Skipping(job.group, job.out, settings.skip)
        self.splitting = Splitting(settings, batches, self.validation)
        self.cut_check = CutCheck(self.replica, self.phases, batches)
        self.state.add("progress", Part.of(self.progress))  # it refuses a run that has been made shorter

        # 5. Restore all of that. The job can no longer be refused, and begins to write to its folder.
        self.checkpoints.open(self.replica.model, is_sharded, saved)
        for name, part in self._other_parts().items():
            self.state.add(name, part)
        self.progress.is_out_of_patience = self.scores.is_out_of_patience
        self._require_a_sign_where_needed()
        recipe.global_step = self.progress.step
        self._is_saved = saved is not None  # whether the newest checkpoint holds the run as it stands
        self._has_on_metrics = defines(recipe, "on_metrics")

        # 6. Set up what watches over the run.
        self.checks = Checks(self.replica, self.phases, self.progress.step)
        self.preemption = Preemption(requeues=settings.requeue and job.group.is_main)
        self.rescue = Rescue(
            self.step, self.checks, self.checkpoints, self.state, self._has_nothing_to_save, job.how_to_resume
        )
        self.step.guard = self._guarding_the_passes
        self.timing = Timing(ranks_are_alike=(settings.virtual_ranks or 0) % job.group.size == 0)
        job.monitored = self.scores.followed
        job.open_reports(self.progress.step, optimizer=optimizer, scheduler=scheduler)
        self.skipping.write()

    def _other_parts(self) -> dict[str, Part]:
        """List the rest of a checkpoint (docs/checkpoints.md). A new part needs one line here, and no other."""
        checkpoints, copy, step = self.checkpoints, self.checkpoints.copy, self.step
        parts = {
            "identity": Part(lambda: {"identity": self.resume_check.facts, "ranks": vars(self.ranks).copy()}),
            "origin": Part(lambda: self.origin.state_dict() | {"places": self.resume_check.places}),
            "model": Part(lambda: {"model": checkpoints.copy_model(self.replica.model)}),
            "optimizers": Part(lambda: copy(self.phases.state_dict(io.is_storable)), self.phases.load_state_dict),
            "ema": Part(lambda: copy(step.ema.state_dict()), step.ema.load_state_dict),
            "eval weights": Part(lambda: step.schedule_free.state_dict(copy)),
            "scores": Part.of(self.scores),
            "skips": Part.of(self.skipping.skips),
            "microbatches": Part.of(self.splitting),
            "cut check": Part.of(self.cut_check),
            "keep": Part.of(checkpoints),
            "reports": Part.under("reports", self.job.reporter),
        }
        if self.job.settings.exact:
            parts["own buffers"] = own_buffers.part(self.replica, checkpoints)
        return parts

    def _first_weights(self, newest: Newest | None) -> Weights | None:
        """Give the checkpoint's weights, or else read the job's."""
        job = self.job
        if newest is None:
            weights = job.read_weights()
            if weights:
                self.origin.begin_with(str(job.given_weights), weights)
            return weights
        self.origin.require_the_same_weights(job.given_weights)
        job.given_weights = self.origin.weights  # for config.yaml
        return Weights(newest.state["model"], {}, newest.path)

    def _load_recipe(self, saved: State) -> None:
        recipe = self.job.recipe
        if saved["recipe"]:
            recipe.global_step = saved["step"]  # by which load_state_dict can tell a resume from weights
            recipe.load_state_dict(saved["recipe"])
            recipe.global_step = 0

    def _saves_sharded(self, saved: State | None) -> bool:
        """Choose the checkpoints' format. Unless the settings say otherwise, a run keeps its own."""
        is_sharded = self.job.settings.sharded_checkpoints
        if is_sharded is None:
            is_sharded = saved["format"] == sharded.FORMAT if saved else self.replica.is_built_on_meta
        if is_sharded:
            require_shared(self.job.out, self.job.ranks_without_folder)
        return is_sharded

    def _require_storable_states(self) -> None:
        io.require_storable(self.job.recipe.state_dict(), "Recipe.state_dict")
        for optimizer in self.phases.optimizers:
            without_tensors = tree.map_tensors(lambda _: None, list(own_state(optimizer).values()))
            io.require_storable(without_tensors, f"the state of {type(optimizer).__name__}")

    def _followers(self) -> list[str]:
        """Name what acts on the monitored score, apart from best.pt."""
        has_plateau = any(scheduler.needs_scores for scheduler in self.phases.schedulers)
        return ["train.patience"] * bool(self.job.settings.patience) + ["ReduceLROnPlateau"] * has_plateau

    def _require_scores_where_needed(self) -> None:
        remedy = 'It needs Recipe.dataset("val"), and a train.eval_every other than 0.'
        for follower in self._followers():
            if not self.validation.by_name or self.job.settings.eval_every == 0:
                raise InputError(f"{follower} follows a score, and the run has none until its end. {remedy}")

    def _require_a_sign_where_needed(self) -> None:
        monitor = self.scores.expected
        for follower in self._followers():
            if monitor and not self.progress.is_finished:
                monitor.require_a_sign(follower)

    def run(self) -> None:
        progress, batches, step = self.progress, self.batches, self.step
        self._first_step = progress.step
        announce.start(self.job, progress, self.replica.model, self.state.saved is not None)
        started = self.checkpoints.saved_at = time.monotonic()
        self.job.reporter.start(progress.step, progress.total)
        self._evaluate_and_save(progress.due_on_resuming())

        while not (progress.is_finished or progress.is_stopping):
            number = progress.step + 1  # of the step in hand
            microbatches = self._next_batch()
            if microbatches is None:
                progress.next_epoch()
                self.phases.begin_epoch(batches.epoch)
                self._evaluate_and_save(progress.due_after_epoch())
                continue
            self._stop_if_refused(self.skipping.leave_out_samples(number, batches.bad))
            if unchecked := self.cut_check.unchecked_in(microbatches):
                self._stop_if_refused(self.cut_check.run(number, microbatches, unchecked))
                step.reducer.clock.timing()  # which drops the time that the check took

            result = self._attempt(number, microbatches)  # the same on every rank
            if result is None:
                continue
            if result.not_finite:
                self._leave_out_step(number, microbatches, result)
            batches.advance()
            step.reducer.clock.stop()
            self._record(number, result)
            self.checks.after_step(number, result)
            if number == self._first_step + 1:
                on_each(self.job.group, "trying the states", self._require_storable_states)
            if step.compiler:
                step.compiler.after_step(number - self._first_step, progress.is_finished or progress.is_stopping)
            self.checkpoints.commit_if_written()
            self._evaluate_and_save(progress.due_after_step(result.requests.save))

        self._evaluate_and_save(Due(evaluation=not progress.is_stopping, checkpoint=True))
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

    def _attempt(self, number: int, microbatches: list[Microbatch]) -> StepResult | None:
        """Make the step. If a rank runs out of memory, cut the batch finer and return None."""
        step = self.step
        if step.has_after_step and self.rescue.has_room():
            step.after_step_guard = self.rescue.changing_hook
            self.rescue.hold()
        try:
            result = step.run(number, microbatches)
            self.rescue.release()
            return result
        except Abandoned as abandoned:
            out_of_memory = abandoned.reasons
        # Only now is the exception gone, with the activations that its frames held.
        step.used.zero_grad()
        devices.free_memory(self.replica.device)
        step.parallel.recover()
        step.roll_back()
        self._stop_if_refused(self.splitting.split_finer(number, out_of_memory))
        return None

    @contextlib.contextmanager
    def _guarding_the_passes(self) -> Iterator[None]:
        with self._saving_on_failure():
            yield
        self._record_draws(self.progress.step + 1)

    def _record_draws(self, number: int) -> None:
        """Record now and then whether the model draws random numbers, so that a resume can offer virtual ranks."""
        is_due = number == self._first_step + 1 or number % checks.EVERY == 0
        if is_due and not (self.ranks.has_drawn or self.ranks.virtual):
            self.ranks.has_drawn = self.replica.has_drawn()

    def _requests(self) -> Requests:
        """Say what this rank asks of all. It travels with the step's report, so all act after the same step."""
        has_failed = self.job.reporter.failure is not None or self.checkpoints.has_failed()  # saving raises that
        must_save = has_failed or self.progress.save_is_overdue()
        return Requests(stop=self.preemption.received is not None, save=must_save)

    def _leave_out_step(self, number: int, microbatches: list[Microbatch], result: StepResult) -> None:
        """Pass over a step that isn't finite. It still counts as a step of the run and of its schedule."""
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
        values = result.losses
        for others in (result.logged, result.norms):
            values = values | {name: value for name, value in others.items() if name not in values}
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
        """Save and raise if there is a refusal. All ranks have the same one, so they can still save together."""
        if refusal:
            if self.progress.step:
                self._save()
                self.checkpoints.finish()
                self.rescue.say_saved(self.progress.step)
            raise InputError(refusal)

    def _saving_on_failure(self) -> contextlib.AbstractContextManager[None]:
        """Have rank 0 save the last finished step if the block's code fails, on this rank or another."""
        return self.rescue.emergency.user_code(self.batches.blame_a_dead_worker)

    def _has_nothing_to_save(self) -> bool:
        return self._is_saved or not self.progress.step

    # ---- Between steps ----

    def _evaluate_and_save(self, due: Due) -> None:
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
        self._require_a_sign_where_needed()
        logged = self._after_eval(scores, scores_before) if has_after_eval else {}
        self.checks.after_evaluation(step)
        self._is_saved = False
        self.job.reporter.record(step, logged | scores)
        if self.scores.monitor != self.job.monitored:
            self.job.monitored = self.scores.monitor
            self.job.note_status("unfinished")
        if self.scores.monitor and self.scores.monitor.sign and self.scores.monitor.name in scores:
            self.phases.after_evaluation(scores[self.scores.monitor.name], self.scores.monitor.sign)
        self.progress.is_out_of_patience = self.scores.is_out_of_patience
        self._report(step, logged | scores)

    def _after_eval(self, scores: dict[str, float], scores_before: State) -> dict[str, float]:
        """Call the hook. If it fails, save the run as it was before the evaluation, which a resume makes again."""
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
            is_last = (self.progress.is_finished or self.progress.is_stopping) and not self.progress.is_interrupted
            self.origin.allow_for_own_changes(self.job.recipe.state_dict(), is_last)
            if self.checkpoints.sharded:  # the gradients have been applied, and the state's copy needs their room
                self.step.used.zero_grad()
            self.checkpoints.save(self.state.state_dict)
            self._is_saved = True
