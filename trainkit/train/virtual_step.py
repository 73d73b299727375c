"""The training step under `train.virtual_ranks`, in which a rank runs each microbatch once for each of its turns.

As with `train.accumulate`, the passes' gradients add up. But a virtual rank goes backward before the next has counted
its tokens or samples, and so before the losses' weights are known. Where all losses are divided by one count, it takes
the number of samples as a stand-in for that count, and the gradients are rescaled afterwards. Otherwise the passes must
wait for the counts.
"""

import logging
import pickle
import time
from collections.abc import Callable

from torch import Tensor

from trainkit import compat
from trainkit.collectives.replay import Pass, Replay, Stopped
from trainkit.comm.calls import Call
from trainkit.comm.handshake import all_gather_values
from trainkit.data.fetch import Microbatch
from trainkit.metrics.accumulator import Accumulator
from trainkit.optim.phases import PhaseName, Phases
from trainkit.parallel.ordered_sum import OrderedSum
from trainkit.train import checks
from trainkit.train.loss import END_OF_LOSS, Term, enter_values, local_counts, warn_of_wrong_weights
from trainkit.train.replica import Replica
from trainkit.train.step import Guard, Step
from trainkit.train.step_result import Requests, StepState

log = logging.getLogger("trainkit")
_SAMPLES = Call("the start of a microbatch")
MANY_COLLECTIVES = 4  # of a forward and backward pass together, from which the log says what replay costs


def build_step(replica: Replica, phases: Phases, requests: Callable[[], Requests] = Requests) -> Step:
    kind = Step if replica.virtual is None else VirtualStep
    return kind(replica, phases, requests)


class VirtualStep(Step):
    def __init__(self, replica: Replica, phases: Phases, requests: Callable[[], Requests]) -> None:
        super().__init__(replica, phases, requests)
        assert replica.virtual is not None
        self.virtual = replica.virtual
        self.conditional = None
        self.may_rescale = replica.settings.precision != "fp16"  # there, the weights decide which gradients overflow
        self.with_unlike_counts: set[PhaseName] = set()  # the phases that have had such losses
        self._states_before = self.virtual.states
        self._costly_replays = self._commits = 0

    def seed(self, number: int) -> None:
        self.virtual.begin(lambda rank: self.seed_rank(number, rank))
        self._states_before = self.virtual.states

    def commit(self, number: int, guard: Guard | None = None) -> dict[str, float]:
        logged = super().commit(number, guard)
        self._commits += 1
        if self.has_after_step and self._commits % checks.EVERY == 1:
            self.virtual.check_after_step()
        return logged

    def roll_back(self) -> None:
        super().roll_back()
        self.virtual.states = self._states_before

    def accumulate(self, name: PhaseName, state: StepState, local_batches: list[Microbatch]) -> None:
        if not local_batches:  # every sample was bad
            return
        if self.parallel.begin_turns():
            self.replica.take_buffers_from_main()
        ordered_sum = None
        if self.replica.settings.exact:
            ordered_sum = OrderedSum(self.group, self.used.parameters, self.virtual.turns.size)

        scale = 1.0
        microbatches = self.virtual.turns.by_microbatch(local_batches)
        for microbatch in microbatches:
            passes = _Passes(self, name, state, microbatch, scale, ordered_sum, is_last=microbatch is microbatches[-1])
            began = time.perf_counter()
            passes.run()
            self._tell_the_cost(passes.replay, time.perf_counter() - began)
            scale = passes.scale

        averaged_over = self.group.size
        if ordered_sum is not None:
            ordered_sum.finish()
            averaged_over = 1
        elif not passes.has_shared:
            self.parallel.share_next_gradients()
            self.parallel.backward([], [], is_last=True)
        compat.multiply_all(self.used.gradients(), averaged_over / (self.factor_before * scale))

    def _tell_the_cost(self, replay: Replay, seconds: float) -> None:
        """At the second microbatch with many collectives, since the first is slow anyway."""
        collectives = [call for call in replay.calls if call.site]
        if len(collectives) < MANY_COLLECTIVES or not replay.seconds_stopped:
            return
        self._costly_replays += 1
        if self._costly_replays == 2 and self.replica.recipe.run_mode == "train":
            log.info(
                f"The virtual ranks' replay of {len(collectives)} collectives, forward and backward, such as "
                f"{collectives[0].label}, makes a step {seconds / (seconds - replay.seconds_stopped):.1f} times as "
                f"long. Running on {replay.size} ranks avoids that. So does a model with fewer collectives: for "
                "BatchNorm, set train.sync_bn=false."
            )


class _Passes:
    """This rank's forward and backward passes over one microbatch."""

    def __init__(
        self,
        step: VirtualStep,
        phase: PhaseName,
        state: StepState,
        local_batches: list[Microbatch],
        scale: float,
        ordered_sum: OrderedSum | None,
        is_last: bool,
    ) -> None:
        self.step = step
        self.phase = phase
        self.state = state
        self.local_batches = local_batches
        self.scale = scale  # by which the gradients are too large, where a stand-in has taken the count's place
        self.ordered_sum = ordered_sum
        self.is_last = is_last
        self.has_shared = False  # whether the wrapper has averaged the gradients over the ranks
        self.replay = step.virtual.replay()
        self.replay.on_pooled = self._enter_counts
        own_samples = sum(len(local.index) for local in local_batches)
        samples = state.counts.samples + sum(all_gather_values(step.group, _SAMPLES, own_samples))
        self._stand_in = samples if step.may_rescale else None
        self._reports: dict[int, tuple[Accumulator, Accumulator]] = {}  # each turn's losses and logged values
        # Those of the earlier microbatches wait aside, as long as this one's may have to be thrown away.
        self._earlier = step.used.take_gradients()
        self._used_earlier = step.used.with_gradient

    def run(self) -> None:
        self.step.virtual.run(self.replay, self._try, pooled=END_OF_LOSS)
        self._add_earlier_gradients()
        for turn, (losses, logged) in sorted(self._reports.items()):
            self.state.losses.take(losses, turn)
            self.state.logged.take(logged, turn)

    def _try(self, this: Pass) -> None:
        try:
            self._forward_backward(this)
        except Stopped:
            self._drop_gradients()
            raise

    def _forward_backward(self, this: Pass) -> None:
        step, local = self.step, self.local_batches[this.turn]
        samples = step.running = local.index
        losses, logged = Accumulator(), Accumulator()
        with step.running_pass(self.phase, local, is_last=False) as tokens:
            # 1. Run the recipe's loss on this virtual rank's samples.
            with logged.collecting_logs(samples):
                terms = step.loss(local.copy(deep=True), tokens, reads_counts=True)
            enter_values(losses, terms, samples)
            warn_of_wrong_weights(terms, local)

            # 2. Pool the counts, or leave this one's for later.
            counts = pickle.dumps(local_counts(terms, len(samples), is_followed=not self.is_last))
            may_go_on = step.may_rescale and self.phase not in step.with_unlike_counts
            are_known = self.replay.pool(this, counts, may_go_on)
            step.end_forward_pass()

            # 3. Go backward. Where nothing can stop it, the last pass shares the gradients on its way.
            if are_known and not this.collectives:
                self._add_earlier_gradients()
                is_last_pass = len(self.replay.finished) == len(self.replay.turns) - 1
                self.has_shared = self.is_last and is_last_pass and self.ordered_sum is None
            if self.has_shared:
                step.parallel.share_next_gradients()
            weights = {key: self._weight(key, term, len(samples)) for key, term in terms.items()}
            step.backward(self.phase, terms, tokens, weights, is_last=self.has_shared)

        if self.ordered_sum is not None:
            self.ordered_sum.take(self.replay.turns[this.turn] or 0)
        self._reports[this.turn] = losses, logged

    def _weight(self, key: str, term: Term, samples: int) -> float | Tensor:
        if self._stand_in is None:
            return self.state.counts.weight(key, term, samples)
        return (samples if term.count is None else 1) / self._stand_in

    def _enter_counts(self, payloads: list[bytes]) -> None:
        """All virtual ranks' counts have come. If no stand-in fits them, the passes so far must be made again."""
        counts = self.state.counts
        counts.enter(map(pickle.loads, payloads))
        common, scale_before = counts.common_count(), self.scale
        if common is not None and self._stand_in is not None:
            self.scale = common / self._stand_in
        else:
            self.scale, self._stand_in = 1.0, None
            self.step.with_unlike_counts.add(self.phase)
            self.replay.take_back()
            self._drop_gradients()
        earlier = [gradient for gradient in self._earlier if gradient is not None]
        compat.multiply_all(earlier, counts.correction * self.scale / scale_before)

    def _drop_gradients(self) -> None:
        self.step.used.zero_grad()
        if self.ordered_sum is not None:
            self.ordered_sum.clear()

    def _add_earlier_gradients(self) -> None:
        self.step.used.add_gradients(self._earlier)
        self.step.used.with_gradient |= self._used_earlier
        self._earlier = []
