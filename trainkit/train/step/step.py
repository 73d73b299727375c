"""One training step over all ranks: run the loss, pool the counts, go backward, agree, and update.

A pass runs one local batch forward and backward. A plain step has one pass on each rank, and microbatches and virtual
ranks add more (passes.py). scale.py has the factor of each pass's gradient. Until its last update a step is only an
attempt, which all ranks may roll back and make again (recovery.py).
"""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from trainkit import compat
from trainkit.checkpoint.rollback import Rollback
from trainkit.comm import graph_tokens
from trainkit.comm.calls import Call
from trainkit.comm.context import context
from trainkit.data import rng
from trainkit.data.fetch import Microbatch
from trainkit.metrics.accumulator import Accumulator, means
from trainkit.nn.conditional import ConditionalLayers
from trainkit.optim.ema import EMA
from trainkit.optim.optimizer import Phase
from trainkit.optim.phases import Phases
from trainkit.optim.schedule_free import ScheduleFree
from trainkit.parallel.replica_check import copy_from_main
from trainkit.train import checks
from trainkit.train.recipe import defines, in_phase
from trainkit.train.replica import Replica
from trainkit.train.step.compiler import Compiler
from trainkit.train.step.loss import Term, enter_values, terms_of
from trainkit.train.step.passes import OnePass, SeveralPasses
from trainkit.train.step.recovery import RetryStep, abandoning_without_memory
from trainkit.train.step.result import Requests, StepReducer, StepResult
from trainkit.train.step.whole_batch import WholeBatch

Guard = Callable[[], contextlib.AbstractContextManager[object]]
_AFTER_STEP = Call("the end of Recipe.after_step")


class Step:
    """Trains on one global batch at a time. Every rank must call its methods alike."""

    def __init__(self, replica: Replica, phases: Phases, requests: Callable[[], Requests] = Requests) -> None:
        settings = replica.settings
        self.replica = replica
        self.phases = phases
        self.group = replica.group
        self.parallel = replica.parallel
        self.used = replica.parallel.used
        self.ema = EMA(replica.model, self.used.parameters, settings.ema)
        self.schedule_free = ScheduleFree(replica.model, phases.optimizers)
        self.reducer = StepReducer(replica, phases, requests)
        self.compiler = Compiler(replica.recipe, replica.model, self.group) if settings.compile else None
        self.whole_batches = {name: WholeBatch(replica, name) for name in phases.by_name}
        self.conditional = None
        if settings.sync_bn == "skippable" and self.group.size > 1 and replica.virtual is None:
            self.conditional = ConditionalLayers(self.group, replica.model, replica.device)
        # A run that can't go on after a rollback needs only rank 0's buffers, for its last checkpoint.
        goes_on = settings.skip > 0 or settings.accumulate == "auto" or bool(self.conditional or replica.virtual)
        self.rollback = Rollback(replica.model, replica.device, goes_on, self.group.is_main)
        self.has_after_step = defines(replica.recipe, "after_step")
        self.guard: Guard = contextlib.nullcontext  # around the passes and the agreement
        self.after_step_guard: Guard | None = None  # with one, the last update can be rolled back too
        self._samples_in_hand: list[int] = []
        self._updates = 0

    def run(self, number: int, local_batches: list[Microbatch]) -> StepResult:
        """Make step `number`, which counts from 1. If the result says that it has failed, it is rolled back."""
        context.step = number
        for whole_batch in self.whole_batches.values() if self._takes_several_passes(local_batches) else ():
            whole_batch.begin_step()
        if self.conditional:
            self.conditional.begin_step()
        while True:
            result = StepResult()
            self.replica.seed_step(number)
            self.rollback.remember()
            try:
                for name, phase in self.phases.by_name.items():
                    if not result.not_finite:
                        self._run_phase(number, phase, self._passes(name, local_batches), result)
            except RetryStep:
                self.roll_back()
                self.rollback.copy_on_all_ranks()
                continue
            if result.not_finite:
                self.roll_back()
            else:
                self._finish(number, result)
            return result

    def _run_phase(self, number: int, phase: Phase, passes: OnePass | SeveralPasses, result: StepResult) -> None:
        """Make one update, with the gradient of the whole global batch's loss. Most steps have one phase."""

        def run_pass(local: Microbatch, turn: int) -> None:
            with self._running_pass(local) as tokens:
                # 1. Run the recipe's loss on this local batch.
                terms = self._loss(local, turn, tokens, passes, result)
                # 2. Pool the counts that the losses are divided by, such as their samples or tokens.
                is_last = passes.pool_counts(terms, len(local.index))
                self._end_forward_pass()
                # 3. Go backward. In the last pass, DDP averages the gradients over the ranks. FSDP does in each.
                weights = [passes.scale.weight(key, term, len(local.index)) for key, term in terms.items()]
                self._backward(phase, list(terms.values()), weights, tokens, is_last)

        self.used.zero_grad()
        with self.guard(), abandoning_without_memory(self.replica, lambda: self._samples_in_hand):
            with in_phase(self.replica.recipe, passes.phase), self._compiling():
                passes.run(run_pass, result.logs)
            compat.multiply_all(self.used.gradients(), passes.scale.correction())
            # 4. Agree with the other ranks on the losses, the gradient's norm, and whether all is finite.
            norm = self.reducer.agree(number, phase, passes.phase, passes.counts, passes.losses, result)
        # 5. Clip and update.
        if not result.not_finite:
            self._update(phase, norm)

    def _update(self, phase: Phase, norm: float) -> None:
        """Apply the gradient. Where the user's code is still to run in this step, a rollback must undo that too."""
        with compat.profiled_as("trainkit: update"):
            is_final = phase is self.phases.last and self.after_step_guard is None
            with contextlib.nullcontext() if is_final else self.rollback.changing(phase):
                phase.update(norm)

    def _takes_several_passes(self, local_batches: list[Microbatch]) -> bool:
        return len(local_batches) > 1 or bool(self.replica.virtual and local_batches)

    def _passes(self, phase: str | None, local_batches: list[Microbatch]) -> OnePass | SeveralPasses:
        if self._takes_several_passes(local_batches):
            return SeveralPasses(self.replica, self.whole_batches[phase], local_batches, self.conditional)
        is_run_again = self.conditional is not None or self.phases.by_name[phase] is not self.phases.last
        own = [local.copy() for local in local_batches] if is_run_again else local_batches
        return OnePass(self.replica, phase, own, self.conditional)

    def _compiling(self) -> contextlib.AbstractContextManager[object]:
        return self.compiler.running() if self.compiler else contextlib.nullcontext()

    @contextlib.contextmanager
    def _running_pass(self, local: Microbatch) -> Iterator[list[Tensor]]:
        """Set the context for one pass, and give the list of its tokens. The backward pass may recompute the loss."""
        self._samples_in_hand = local.index
        tokens: list[Tensor] = []
        graph_tokens.collect()  # those from outside the loss are dropped
        context.tokens = tokens
        if self.conditional:
            self.conditional.begin_forward_pass()
        try:
            with context.microbatch(local.is_filler):
                yield tokens
        finally:
            self._end_forward_pass()

    def _end_forward_pass(self) -> None:
        context.tokens = None
        if self.conditional:
            self.conditional.end_forward_pass()

    def _loss(
        self, local: Microbatch, turn: int, tokens: list[Tensor], passes: OnePass | SeveralPasses, result: StepResult
    ) -> dict[str, Term]:
        """Call `Recipe.loss` inside the wrapper's forward, and note its values for the step's report."""
        is_only_pass = passes.is_only_one
        with_local = self.replica.recipe.run_mode != "verify"
        loss = self.compiler.loss if self.compiler else self.replica.recipe.loss
        terms: dict[str, Term] = {}

        def work() -> tuple[list[Tensor], list[Tensor]]:
            found = terms_of(self.replica.call(loss, local), reads_counts=not is_only_pass, with_local=with_local)
            graph_tokens.collect()
            if not local.is_filler:
                terms.update(found)
            return [term.value for term in terms.values()], list(tokens)

        # A wrapper looks for the graph in what `work` returns, and may hand back other tensors in their place.
        with compat.profiled_as("trainkit: loss"), result.logs.collecting_logs(local.index, turn):
            values, returned_tokens = self.parallel.forward(work, is_only_pass)
        tokens[: len(returned_tokens)] = returned_tokens
        for term, value in zip(terms.values(), values):
            term.value = value
        enter_values(passes.losses, terms, local.index, turn)
        return terms

    def _backward(
        self, phase: Phase, terms: list[Term], weights: list[float | Tensor], tokens: list[Tensor], is_last: bool
    ) -> None:
        """Go backward from the weighted terms, and from the tokens, which lead to every collective."""
        roots, gradients = list(tokens), [token.detach() for token in tokens]
        for term, weight in zip(terms, weights):
            if term.value.requires_grad:
                roots.append(term.value.to(torch.promote_types(term.value.dtype, torch.float32)))
                gradients.append(phase.scaled(weight, like=roots[-1]))
        with compat.profiled_as("trainkit: backward"):
            self.parallel.backward(roots, gradients, is_last)

    # ---- After the updates ----

    def _finish(self, number: int, result: StepResult) -> None:
        """Move the schedules on, call `Recipe.after_step`, and update the EMA."""
        self.phases.advance_schedules()
        self.replica.recipe.global_step = number
        if self.has_after_step:
            with (self.after_step_guard or contextlib.nullcontext)():
                result.logged |= self._after_step(number)
        self.rollback.forget()
        self.ema.update()
        self.rollback.settled.record()

    def _after_step(self, number: int) -> dict[str, float]:
        """Call the hook and return what it has logged. Its draws are the same on all ranks, so it can add noise."""
        rng.seed_alike(self.replica.device, self.replica.settings.seed, "after step", number)
        logged = Accumulator()
        offering = context.offering_eval_weights(self._eval_weights_to_call)
        with torch.no_grad(), logged.collecting_logs(self.replica.once), offering:
            self.replica.recipe.after_step(self.replica.model)
        self._updates += 1
        if self.replica.virtual and self._updates % checks.EVERY == 1:
            self.replica.virtual.check_after_step()
        return means(logged.pool(self.group, _AFTER_STEP))

    def roll_back(self) -> None:
        """Undo the attempt in hand."""
        self.used.zero_grad()
        self.rollback.undo()
        self.rollback.forget()
        if not self.rollback.is_on_all_ranks:
            copy_from_main(self.group, dict(self.replica.model.named_buffers()))
        if self.replica.virtual:
            self.replica.virtual.roll_back()
        self.rollback.settled.record()

    # ---- The weights that are evaluated ----

    @contextlib.contextmanager
    def eval_weights(self) -> Iterator[None]:
        """Put the weights of `train.ema`, or else a schedule-free optimizer's eval weights, into the model."""
        self.parallel.end_inference()  # weights that FSDP has left gathered would hide the change
        self.schedule_free.put_in()
        self.ema.put_in()
        self.rollback.settled.record()
        try:
            yield
        finally:
            self.parallel.end_inference()
            self.restore_training_weights()

    @contextlib.contextmanager
    def _eval_weights_to_call(self) -> Iterator[None]:
        with self.eval_weights(), self.parallel.callable_directly():
            yield

    def restore_training_weights(self) -> None:
        self.ema.take_out()
        self.schedule_free.take_out()
