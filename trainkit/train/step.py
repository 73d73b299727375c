"""One training step over all ranks: the forward and backward passes, and then the update.

`forward_backward` is an attempt: it leaves the whole batch's gradient in `.grad`, and changes nothing that can't be
rolled back. All ranks get the same result from it, and then all `commit` it or all `roll_back`. recovery.py has what
happens around an attempt that fails, and virtual_step.py the passes of a rank that runs virtual ranks.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from trainkit import compat
from trainkit import device as devices
from trainkit.checkpoint.rollback import Copied, Rollback
from trainkit.comm import graph_tokens
from trainkit.comm.calls import Call
from trainkit.comm.context import context
from trainkit.data import rng
from trainkit.data.fetch import Microbatch
from trainkit.metrics.accumulator import Accumulator, means
from trainkit.nn.conditional import ConditionalLayers
from trainkit.optim.ema import EMA
from trainkit.optim.phases import PhaseName, Phases
from trainkit.optim.schedule_free import ScheduleFree
from trainkit.parallel.replica_check import copy_from_main
from trainkit.train.compiler import Compiler
from trainkit.train.loss import LossCounts, Term, enter_values, joined_losses, terms_of, warn_of_wrong_weights
from trainkit.train.recipe import defines, in_phase
from trainkit.train.replica import Replica
from trainkit.train.step_result import Requests, StepReducer, StepResult, StepState

Guard = Callable[[], contextlib.AbstractContextManager[None]]
_AFTER_STEP = Call("the end of Recipe.after_step")


class Step:
    """Every rank must call its methods alike."""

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
        self.running: list[int] = []  # this rank's samples of the microbatch in hand
        self.conditional = None
        if settings.sync_bn == "skippable" and self.group.size > 1:
            self.conditional = ConditionalLayers(self.group, replica.model, replica.device)
        # A run that can't go on after a rollback needs only rank 0's buffers, for its last checkpoint.
        self._goes_on = settings.skip > 0 or settings.accumulate == "auto" or self.conditional is not None
        self._goes_on |= settings.exact  # whose checkpoint has every rank's
        self.has_after_step = defines(replica.recipe, "after_step")
        buffers: Copied = "all" if self._goes_on else "small" if self.group.is_main else "none"
        self.rollback = Rollback(replica.model, replica.device, buffers)
        # The wrapper averages over the ranks, and a sum is wanted. Under fp16 the factor comes after the backward
        # pass, where it can't make a gradient overflow that one process could hold.
        self.factor_before = 1 if settings.precision == "fp16" else settings.virtual_ranks or self.group.size
        self._turns = len(replica.virtual.turns.ranks) if replica.virtual else 1
        self.compiler = Compiler(replica.recipe, replica.model, self.group) if settings.compile else None
        self._loss = self.compiler.loss if self.compiler else replica.recipe.loss

    def forward_backward(self, number: int, microbatches: list[Microbatch]) -> StepResult:
        """`number` counts from 1."""
        context.step, context.microbatches = number, len(microbatches) // self._turns
        self.seed(number)
        self.rollback.remember()
        logged = Accumulator()
        losses, norms = {}, {}
        skipped_updates, has_huge_gradient = 0, False
        *_, last_phase = self.phases.by_name.values()

        for name, phase in self.phases.by_name.items():
            state = StepState(LossCounts(self.group), logged, is_last_phase=phase is last_phase)
            self.used.zero_grad()
            with self.compiler.running() if self.compiler else contextlib.nullcontext():
                self.accumulate(name, state, microbatches)

            # Agree on the result. The next phase needs the weights that this one leaves.
            result = self.reducer.reduce(number, state, phase)
            losses[name] = result.losses
            norms[name] = result.grad_norm
            skipped_updates += result.skipped_updates
            has_huge_gradient |= result.has_huge_gradient
            if state.is_last_phase or result.not_finite:
                break
            self.rollback.update_for_now(phase)

        result.losses = joined_losses(losses)
        result.skipped_updates, result.has_huge_gradient = skipped_updates, has_huge_gradient
        of_phases = {f"{name}/grad_norm": norm for name, norm in norms.items() if name is not None}
        result.norms = {"grad_norm": math.hypot(*norms.values()), **of_phases}
        return result

    def accumulate(self, name: PhaseName, state: StepState, microbatches: list[Microbatch]) -> None:
        """Leave the gradient of that phase's loss over the whole global batch in `.grad`."""
        reads_counts = len(microbatches) > 1 or not devices.is_gpu(self.replica.device)  # which waits for a GPU
        for microbatch in microbatches:
            is_last = microbatch is microbatches[-1]
            samples = self.running = microbatch.index
            given = microbatch if state.is_last_phase else microbatch.copy()
            with self.running_pass(name, microbatch, is_last) as tokens:
                # 1. Run the recipe's loss on this rank's samples.
                with state.logged.collecting_logs(samples):
                    terms = self.loss(given, tokens, reads_counts)
                enter_values(state.losses, terms, samples)
                if self.group.size > 1 or len(microbatches) > 1:
                    warn_of_wrong_weights(terms, microbatch)

                # 2. Pool the counts that the losses are divided by.
                report = self.reducer.early_report(state) if is_last else None
                state.early_reports = state.counts.add(terms, len(samples), report, is_followed=not is_last)
                self.end_forward_pass()
                if state.counts.correction != 1:
                    compat.multiply_all(self.used.gradients(), state.counts.correction)

                # 3. Go backward. DDP or FSDP averages the gradients on the way.
                weights = {key: state.counts.weight(key, term, len(samples)) for key, term in terms.items()}
                self.backward(name, terms, tokens, weights, is_last)

        if self.factor_before != self.group.size:
            compat.multiply_all(self.used.gradients(), self.group.size)

    def commit(self, number: int, guard: Guard | None = None) -> dict[str, float]:
        """Clip and apply the gradients, move the schedules on, and return what `Recipe.after_step` has logged.

        With a `guard` to go around that hook, the step can be rolled back until the hook has returned.
        """
        *_, last_phase = self.phases.by_name.values()
        if guard:
            self.rollback.update_for_now(last_phase)
        else:
            last_phase.update()
        self.phases.advance_schedules()
        self.replica.recipe.global_step = number
        with guard() if guard else contextlib.nullcontext():
            logged = self._after_step(number) if self.has_after_step else {}
        self.rollback.forget()
        self.ema.update()
        self.rollback.settled.record()
        return logged

    def roll_back(self) -> None:
        self.used.zero_grad()
        self.rollback.undo()
        self.rollback.forget()
        if not self._goes_on:
            copy_from_main(self.group, dict(self.replica.model.named_buffers()))
        self.rollback.settled.record()

    @contextlib.contextmanager
    def eval_weights(self) -> Iterator[None]:
        """In here, the model has the weights of `train.ema`, or else a schedule-free optimiser's eval weights."""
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

    def seed(self, number: int) -> None:
        self.seed_rank(number, self.group.rank)

    def seed_rank(self, number: int, rank: int) -> None:
        """Draws depend on the step, so a resume needs no generator's state.

        torch's differ by rank, as dropout needs. Python's and NumPy's don't, so ranks agree on a batch's choices.
        """
        common = rng.derive(self.replica.settings.seed, "step", number - 1)
        own = (common + rank) % 2**64
        rng.seed_cpu(common, torch_seed=own)
        devices.seed(self.replica.device, own)

    def has_drawn(self, number: int) -> bool:
        """Whether the attempt that has just been made drew random numbers on this rank."""
        now = rng.Generators(self.replica.device)
        self.seed_rank(number, self.group.rank)
        seeded = rng.Generators(self.replica.device)
        now.restore()
        return seeded.have_drawn()

    @contextlib.contextmanager
    def running_pass(self, phase: PhaseName, microbatch: Microbatch, is_last: bool) -> Iterator[list[Tensor]]:
        """It lasts through the backward pass, which may recompute the forward one. It gives the list of tokens."""
        tokens: list[Tensor] = []
        graph_tokens.collect()  # those from outside the loss are dropped
        context.tokens = tokens
        if self.conditional:
            self.conditional.begin_forward_pass()
        try:
            with (
                in_phase(self.replica.recipe, phase),
                self.parallel.microbatch(is_last),
                context.microbatch(microbatch.is_filler),
            ):
                yield tokens
        finally:
            self.end_forward_pass()

    def end_forward_pass(self) -> None:
        context.tokens = None
        if self.conditional:
            self.conditional.end_forward_pass()

    def loss(self, microbatch: Microbatch, tokens: list[Tensor], reads_counts: bool) -> dict[str, Term]:
        terms: dict[str, Term] = {}

        def work() -> tuple[list[Tensor], list[Tensor]]:
            found = terms_of(self.replica.call(self._loss, microbatch), reads_counts)
            graph_tokens.collect()
            if not microbatch.is_filler:
                terms.update(found)
            return [term.value for term in terms.values()], list(tokens)

        # A loss that takes gradients itself may call zero_grad, which mustn't lose those of the passes before it.
        earlier = self.used.take_gradients() if context.microbatches * self._turns > 1 else []
        # A wrapper looks for the graph in what `work` returns, and may hand back other tensors in their place.
        with compat.profiled_as("trainkit: loss"):
            values, returned_tokens = self.parallel.forward(work)
        self.used.add_gradients(earlier)
        tokens[: len(returned_tokens)] = returned_tokens
        for term, value in zip(terms.values(), values):
            term.value = value
        return terms

    def backward(
        self,
        phase: PhaseName,
        terms: dict[str, Term],
        tokens: list[Tensor],
        weights: Mapping[str, float | Tensor],
        is_last: bool,
    ) -> None:
        """From the weighted terms, and from the tokens, which lead it to every collective."""
        roots = list(tokens)
        gradients = [token.detach() for token in tokens]
        for key, term in terms.items():
            if term.value.requires_grad:
                value = term.value.to(torch.promote_types(term.value.dtype, torch.float32))
                roots.append(value)
                gradients.append(self.phases.by_name[phase].scaled(weights[key] * self.factor_before, like=value))
        with compat.profiled_as("trainkit: backward"):
            self.parallel.backward(roots, gradients, is_last)

    def _after_step(self, number: int) -> dict[str, float]:
        """Its draws are the same on all ranks, so that it can add noise to the weights."""
        rng.seed_alike(self.replica.device, self.replica.settings.seed, "after step", number)
        logged = Accumulator()
        offering = context.offering_eval_weights(self._eval_weights_to_call)
        with torch.no_grad(), logged.collecting_logs(self.replica.once), offering:
            self.replica.recipe.after_step(self.replica.model)
        return means(logged.pool(self.group, _AFTER_STEP))
