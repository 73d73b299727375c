"""One step over all ranks: an attempt, which they then commit or roll back together.

An attempt runs the forward and backward passes. It changes only gradients and buffers; the weights, the optimiser, the
scaler and the data's position move when it is committed.
"""

import contextlib
import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from trainkit import device as devices
from trainkit import tree
from trainkit.comm import compat
from trainkit.comm.exchange import Abandoned, abandon
from trainkit.comm.scope import scope
from trainkit.data import seeds
from trainkit.data.fetch import Minibatch
from trainkit.errors import add_note
from trainkit.nn.skippable import SkippableLayers
from trainkit.train.buffers import Buffers
from trainkit.train.losses import Losses, Term, terms_of
from trainkit.train.memory import OUT_OF_MEMORY, can_abandon
from trainkit.train.optim import Optimiser
from trainkit.train.outcome import Judge, Outcome, Pass, Requests, SentReport
from trainkit.train.replica import Replica


class Step:
    def __init__(self, replica: Replica, optimiser: Optimiser, requests: Callable[[], Requests] = Requests) -> None:
        settings = replica.settings
        self.replica = replica
        self.optimiser = optimiser
        self.group = replica.group
        self.parallel = replica.parallel
        self.usage = replica.parallel.usage
        self._judge = Judge(replica, optimiser, requests)
        self._skippable = None
        if settings.sync_bn == "skippable" and self.group.size > 1:
            self._skippable = SkippableLayers(self.group, replica.model, replica.device)
        has_rollbacks = settings.skip > 0 or settings.accumulate == "auto" or self._skippable is not None
        self.buffers = Buffers(replica.model, copies_large_ones=has_rollbacks)
        self.settled = devices.Mark(replica.device)  # after the last change to what a rollback would leave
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

    def commit(self) -> None:
        self.optimiser.update()
        self.buffers.forget()
        self.settled.set()

    def roll_back(self) -> None:
        self.usage.begin_step()
        self.buffers.restore()
        self.buffers.forget()
        self.settled.set()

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
            outcome = self._attempt(number, [_copy(minibatch) for minibatch in minibatches])
            if self._skippable.was_in_order():
                return outcome
            self.roll_back()

    def _attempt(self, number: int, minibatches: list[Minibatch]) -> Outcome:
        self.seed(number)
        self.usage.begin_step()
        self.buffers.remember()
        self.settled.set()
        losses = Losses(self.group)
        passes: list[Pass] = []
        early_reports: list[SentReport | None] = []
        for minibatch in minibatches:
            self._running = minibatch.index
            is_last = minibatch is minibatches[-1]
            # The scope lasts through the backward pass, which may recompute the forward one.
            with self.parallel.minibatch(is_last), scope.minibatch(minibatch.is_filler):
                standing_in = self._skippable.minibatch() if self._skippable else contextlib.nullcontext()
                with scope.collecting_tokens() as tokens, standing_in:
                    terms = self._forward(minibatch, tokens)
                    passes.append(Pass(minibatch.index, {key: term.value.detach() for key, term in terms.items()}))
                    own_report = self._judge.early_report(passes) if is_last else None
                    early_reports = losses.count(terms, len(minibatch.index), own_report)
                self._backward(terms, tokens, losses, len(minibatch.index), is_last)
        return self._judge.verdict(number, losses, passes, early_reports)

    def _forward(self, minibatch: Minibatch, tokens: list[Tensor]) -> dict[str, Term]:
        terms: dict[str, Term] = {}

        def work() -> tuple[list[Tensor], list[Tensor]]:
            found = terms_of(self.replica.call(self.replica.recipe.loss, minibatch))
            if not minibatch.is_filler:
                terms.update(found)
            return [term.value for term in terms.values()], list(tokens)

        # A wrapper looks for the graph in what `work` returns, and may hand back other tensors in their place.
        values, returned_tokens = self.parallel.forward(work)
        tokens[: len(returned_tokens)] = returned_tokens
        for term, value in zip(terms.values(), values):
            term.value = value
        return terms

    def _backward(
        self, terms: dict[str, Term], tokens: list[Tensor], losses: Losses, samples: int, is_last: bool
    ) -> None:
        """It starts from the tokens too, which lead it to every collective."""
        if losses.correction != 1:
            compat.multiply_all(self.usage.gradients(), losses.correction)
        roots = list(tokens)
        gradients = [token.detach() for token in tokens]
        for key, term in terms.items():
            if term.value.requires_grad:
                value = term.value.to(torch.promote_types(term.value.dtype, torch.float32))
                weight = losses.weight(key, term, samples) * self.group.size  # the wrapper averages over the ranks
                roots.append(value)
                gradients.append(self.optimiser.scaled(weight, like=value))
        self.parallel.backward(roots, gradients, is_last)


def _copy(minibatch: Minibatch) -> Minibatch:
    """`Recipe.loss` may change its batch in place."""
    return dataclasses.replace(minibatch, batch=tree.map_tensors(torch.clone, minibatch.batch))
