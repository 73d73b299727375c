"""One step over all ranks: an attempt, which they then commit or roll back together.

An attempt runs the forward and backward passes. It changes only gradients and buffers; the weights, the optimiser, the
scaler and the data's position move when it is committed. Where a step has several phases, each needs the weights that
the one before has left, so all but the last are applied at once, with a snapshot to roll back to.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from trainkit import device as devices
from trainkit.comm import compat
from trainkit.comm.calls import Call
from trainkit.comm.exchange import Abandoned, abandon
from trainkit.comm.scope import scope
from trainkit.data import seeds
from trainkit.data.fetch import Minibatch
from trainkit.errors import add_note
from trainkit.nn.skippable import SkippableLayers
from trainkit.train.average import Average
from trainkit.train.buffers import Buffers
from trainkit.train.logged import Logged
from trainkit.train.losses import Losses, Term, terms_of
from trainkit.train.memory import OUT_OF_MEMORY, can_abandon
from trainkit.train.optim import Optimiser, Snapshot
from trainkit.train.outcome import Judge, Outcome, Pass, Requests, Tally
from trainkit.train.phases import Phases, in_phase, joined_losses
from trainkit.train.recipe import defines
from trainkit.train.replica import Replica

_AFTER_STEP = Call("the end of Recipe.after_step")


class Step:
    def __init__(self, replica: Replica, phases: Phases, requests: Callable[[], Requests] = Requests) -> None:
        settings = replica.settings
        self.replica = replica
        self.phases = phases
        self.average = Average(replica)
        self.group = replica.group
        self.parallel = replica.parallel
        self.usage = replica.parallel.usage
        self._judge = Judge(replica, phases, requests)
        self.clock = self._judge.clock
        self._skippable = None
        if settings.sync_bn == "skippable" and self.group.size > 1:
            self._skippable = SkippableLayers(self.group, replica.model, replica.device)
        has_rollbacks = settings.skip > 0 or settings.accumulate == "auto" or self._skippable is not None
        self.buffers = Buffers(replica.model, copies_large_ones=has_rollbacks)
        self.settled = devices.Mark(replica.device)  # after the last change to what a rollback would leave
        self.updating = threading.Lock()  # held while an attempt changes weights
        self._snapshots: list[tuple[Optimiser, Snapshot]] = []
        self._has_after_step = defines(replica.recipe, "after_step")
        self._running: list[int] = []  # this rank's samples of the minibatch in hand

    def attempt(self, number: int, minibatches: list[Minibatch]) -> Outcome:
        """Leave the whole batch's gradient in `.grad`. `number` counts from 1. Every rank must call it."""
        scope.step = number
        try:
            return self._attempt_or_abandon(number, minibatches)
        except Abandoned as abandoned:
            out_of_memory = abandoned.reasons
        # Only now is the exception gone, with the activations that its frames held.
        self.usage.begin_step()
        devices.free_memory(self.replica.device)
        self.parallel.recover()
        return Outcome(out_of_memory=out_of_memory)

    def commit(self, number: int) -> dict[str, float]:
        """Clip and apply the gradients, and move the schedules on. It returns what `Recipe.after_step` has logged."""
        *_, last = self.phases.optimisers.values()
        last.update()
        self.phases.advance_schedules()
        self._snapshots.clear()
        self.buffers.forget()
        self.replica.recipe.global_step = number
        logged = self._after_step(number) if self._has_after_step else {}
        self.average.update()
        self.settled.set()
        return logged

    def roll_back(self) -> None:
        self.usage.begin_step()
        self.undo()
        self.buffers.forget()
        self.settled.set()

    def undo(self) -> None:
        """Put the last commit's values back into the model and the optimisers."""
        while self._snapshots:
            optimiser, snapshot = self._snapshots.pop()
            optimiser.restore(snapshot)
        self.buffers.restore()
        self.average.take_out()

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """In here, the model has the weights of `train.ema`, if that is set."""
        self.average.put_in()
        self.settled.set()
        try:
            yield
        finally:
            self.average.take_out()

    def seed(self, number: int) -> None:
        """Draws depend on the step, so a resume needs no generator's state.

        torch's differ by rank, as dropout needs. Python's and NumPy's don't, so ranks agree on a batch's choices.
        """
        common = seeds.derive(self.replica.settings.seed, "step", number - 1)
        own = (common + self.group.rank) % 2**64
        seeds.seed_cpu(common, torch_seed=own)
        devices.seed(self.replica.device, own)

    def _attempt_or_abandon(self, number: int, minibatches: list[Minibatch]) -> Outcome:
        try:
            return self._attempt_in_the_right_order(number, minibatches)
        except OUT_OF_MEMORY as error:
            if self.replica.settings.accumulate != "auto":
                add_note(error, "train.accumulate=auto would cut the batch into more minibatches, and go on.")
                raise
            if not can_abandon(error):
                raise
        abandon(self.group, self._running)

    def _attempt_in_the_right_order(self, number: int, minibatches: list[Minibatch]) -> Outcome:
        """Where ranks skip BatchNorm layers, it may take a try to learn in which order the layers come."""
        if self._skippable is None:
            return self._attempt(number, minibatches)
        self._skippable.begin_step()
        while True:
            outcome = self._attempt(number, [minibatch.copy() for minibatch in minibatches])
            if self._skippable.was_in_order():
                return outcome
            self.roll_back()

    def _attempt(self, number: int, minibatches: list[Minibatch]) -> Outcome:
        self.seed(number)
        self.buffers.remember()
        self.settled.set()
        logged = Logged()
        losses = {}
        for place, (name, optimiser) in enumerate(self.phases.optimisers.items(), 1):
            is_last = place == len(self.phases.optimisers)
            own = minibatches if is_last else [minibatch.copy() for minibatch in minibatches]
            with in_phase(self.replica.recipe, name):
                outcome = self._phase(number, own, optimiser, Tally(Losses(self.group), logged, is_last))
            losses[name] = outcome.losses
            if is_last or outcome.not_finite:
                break
            with self.updating:
                self._snapshots.append((optimiser, optimiser.snapshot()))
                optimiser.update()
                self.settled.set()
        outcome.losses = joined_losses(losses)
        return outcome

    def _phase(self, number: int, minibatches: list[Minibatch], optimiser: Optimiser, tally: Tally) -> Outcome:
        self.usage.begin_step()
        reads_counts = len(minibatches) > 1 or not devices.is_gpu(self.replica.device)  # which waits for a GPU
        for minibatch in minibatches:
            self._running = minibatch.index
            samples = len(minibatch.index)
            is_last = minibatch is minibatches[-1]
            # The scope lasts through the backward pass, which may recompute the forward one.
            with self.parallel.minibatch(is_last), scope.minibatch(minibatch.is_filler):
                standing_in = self._skippable.minibatch() if self._skippable else contextlib.nullcontext()
                with scope.collecting_tokens() as tokens, standing_in:
                    with tally.logged.collecting(samples):
                        terms = self._forward(minibatch, tokens, reads_counts)
                    values = {key: term.value.detach() for key, term in terms.items()}
                    tally.passes.append(Pass(minibatch.index, values))
                    own_report = self._judge.early_report(tally) if is_last else None
                    tally.early_reports = tally.losses.count(terms, samples, own_report, is_followed=not is_last)
                roots, gradients = self._roots(terms, tokens, tally.losses, samples, optimiser)
                self.parallel.backward(roots, gradients, is_last)
        return self._judge.outcome(number, tally, optimiser)

    def _forward(self, minibatch: Minibatch, tokens: list[Tensor], reads_counts: bool) -> dict[str, Term]:
        terms: dict[str, Term] = {}

        def work() -> tuple[list[Tensor], list[Tensor]]:
            found = terms_of(self.replica.call(self.replica.recipe.loss, minibatch), reads_counts)
            if not minibatch.is_filler:
                terms.update(found)
            return [term.value for term in terms.values()], list(tokens)

        # A wrapper looks for the graph in what `work` returns, and may hand back other tensors in their place.
        values, returned_tokens = self.parallel.forward(work)
        tokens[: len(returned_tokens)] = returned_tokens
        for term, value in zip(terms.values(), values):
            term.value = value
        return terms

    def _roots(
        self, terms: dict[str, Term], tokens: list[Tensor], losses: Losses, samples: int, optimiser: Optimiser
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Where the backward pass starts, and with which gradients. The tokens lead it to every collective."""
        if losses.correction != 1:
            compat.multiply_all(self.usage.gradients(), losses.correction)
        roots = list(tokens)
        gradients = [token.detach() for token in tokens]
        for key, term in terms.items():
            if term.value.requires_grad:
                value = term.value.to(torch.promote_types(term.value.dtype, torch.float32))
                weight = losses.weight(key, term, samples) * self.group.size  # the wrapper averages over the ranks
                roots.append(value)
                gradients.append(optimiser.scaled(weight, like=value))
        return roots, gradients

    def _after_step(self, number: int) -> dict[str, float]:
        """Its draws are the same on all ranks, so that it can add noise to the weights."""
        seeds.seed_alike(self.replica.device, self.replica.settings.seed, "after step", number)
        logged = Logged()
        with torch.no_grad(), logged.collecting(samples=1):
            self.replica.recipe.after_step(self.replica.model)
        return logged.pool(self.group, _AFTER_STEP)
