"""Runs a rank's passes of one phase: one in a plain step, and else one for each microbatch and virtual rank.

The passes' gradients add up. But a pass goes backward before the later ones have counted their tokens or samples. If
all losses share one count, it divides by a stand-in, which scale.py corrects afterwards. If they don't, the passes
must wait for the counts: virtual ranks by replay (collectives/replay.py), and microbatches by a further attempt at the
step (whole_batch.py). Those two also let a collective in the loss see all passes.
"""

import pickle
from collections.abc import Callable

from torch import Tensor

from trainkit.collectives.replay import Pass, Stopped
from trainkit.comm.calls import Call
from trainkit.comm.handshake import all_gather_values
from trainkit.data.fetch import Microbatch
from trainkit.data.sampler import Turns
from trainkit.metrics.accumulator import Accumulator
from trainkit.nn.conditional import ConditionalLayers
from trainkit.optim.phases import PhaseName
from trainkit.parallel.ordered_sum import OrderedSum
from trainkit.train.replica import Replica
from trainkit.train.step.loss import END_OF_LOSS, LossCounts, Term, local_counts
from trainkit.train.step.recovery import RetryStep
from trainkit.train.step.scale import Scale
from trainkit.train.step.whole_batch import WholeBatch

RunPass = Callable[[Microbatch, int], None]  # takes a local batch, and the turn of its virtual rank
_SAMPLES = Call("the start of the step's passes")


class OnePass:
    """A plain step's pass. There is none if every sample was bad."""

    is_only_one = True

    def __init__(
        self, replica: Replica, phase: PhaseName, local_batches: list[Microbatch], conditional: ConditionalLayers | None
    ) -> None:
        self.phase = phase
        self.losses = Accumulator()
        self.counts = LossCounts(replica.group)
        self.scale = Scale(replica, self.counts)
        self._local_batches = local_batches
        self._conditional = conditional

    def run(self, run_pass: RunPass, logs: Accumulator) -> None:
        for local in self._local_batches:
            run_pass(local, 0)
        if self._conditional and not self._conditional.was_in_order():
            raise RetryStep

    def pool_counts(self, terms: dict[str, Term], samples: int) -> bool:
        """Give `scale` what it needs for this pass, and return whether the pass is the last to go backward."""
        self.counts.pool(terms, samples)
        return True


class SeveralPasses:
    """The passes of microbatches and virtual ranks. Every rank must run it, also one that plays no virtual rank."""

    is_only_one = False

    def __init__(
        self,
        replica: Replica,
        batch: WholeBatch,
        local_batches: list[Microbatch],
        conditional: ConditionalLayers | None,
    ) -> None:
        group, virtual = replica.group, replica.virtual
        self.replica = replica
        self.used = replica.parallel.used
        self.batch = batch
        self.phase = batch.phase
        self.losses = Accumulator()
        self.counts = LossCounts(group)
        self.scale = Scale(replica, batch.counts or self.counts)
        self._conditional = conditional
        self._turns = virtual.turns if virtual else Turns(group.size, [group.rank])
        self._microbatches = self._turns.by_microbatch(local_batches)
        self._samples = sum(all_gather_values(group, _SAMPLES, sum(len(local.index) for local in local_batches)))
        self._is_fp16 = replica.settings.precision == "fp16"
        self._earlier: list[Tensor | None] = []  # the gradients of the passes before the one in hand
        self._has_shared = False  # the gradients, with the other ranks
        self._ordered_sum = None
        if replica.settings.exact:
            self._ordered_sum = OrderedSum(group, self.used.parameters, self._turns.size)
        if not self._is_fp16:
            self._choose_stand_in(self._samples)

    def run(self, run_pass: RunPass, logs: Accumulator) -> None:
        replica, batch = self.replica, self.batch
        if replica.virtual and replica.parallel.begin_turns():
            replica.take_buffers_from_main()
        batch.begin_attempt(len(self._microbatches))
        for number in range(len(self._microbatches)):
            self._replay = batch.replay_of(number)
            self._replay.on_pooled = self._enter_counts
            replica.replay_passes(self._replay, lambda this: self._try_pass(run_pass, this, logs), END_OF_LOSS)
            if not batch.end_microbatch(self._replay):
                break
        is_in_order = self._conditional is None or self._conditional.was_in_order()
        if not (is_in_order and batch.end_attempt(self.counts, self.losses)):
            raise RetryStep
        if self._ordered_sum is not None:
            self._ordered_sum.finish()
        elif not self._has_shared:
            replica.parallel.share_gradients()

    def _try_pass(self, run_pass: RunPass, this: Pass, logs: Accumulator) -> None:
        """Run a pass, which leaves no trace if it is stopped."""
        lengths, were_used = (len(self.losses.entries), len(logs.entries)), self.used.with_gradient
        self._this = this
        self._earlier = self.used.take_gradients()  # also since a loss may call zero_grad
        try:
            with self.batch.seen_from(self._replay, this):
                run_pass(self._microbatches[self.batch.microbatch][this.turn].copy(deep=True), this.turn)
            if this.is_stopped:  # a bare `except` has caught that
                raise Stopped
        except Stopped:
            self.replica.parallel.forget_pass()
            self.used.zero_grad()
            self.used.with_gradient = were_used
            del self.losses.entries[lengths[0] :], logs.entries[lengths[1] :]
            raise
        finally:
            self._add_earlier_gradients()
        if self._ordered_sum is not None:
            self._ordered_sum.take(self._turns.ranks[this.turn] or 0)

    def _add_earlier_gradients(self) -> None:
        self.used.add_gradients(self._earlier)
        self._earlier = []

    def pool_counts(self, terms: dict[str, Term], samples: int) -> bool:
        this, replay, batch = self._this, self._replay, self.batch
        has_divisors = batch.counts is not None or (self.scale.stand_in is not None and not batch.waits_for_counts)
        is_pooled = replay.pool(this, pickle.dumps(local_counts(terms, samples)), may_go_on=has_divisors)
        waits_in_backward = self.replica.virtual is not None and this.collectives > 0
        if replay.finished or not waits_in_backward:  # else this pass's gradients may yet be thrown away
            self._add_earlier_gradients()
        is_last = batch.is_in_its_last_microbatch and len(replay.finished) == len(replay.turns) - 1
        self._has_shared = is_last and is_pooled and not waits_in_backward and self._ordered_sum is None
        return self._has_shared

    def _enter_counts(self, payloads: list[bytes]) -> bool:
        """Take all ranks' counts of the microbatch in hand, and return whether its passes may go backward."""
        batch, counts, scale = self.batch, self.counts, self.scale
        counts.enter(map(pickle.loads, payloads))
        is_only_one = len(self._microbatches) == 1
        if self._is_fp16 and batch.microbatch == 0 and not is_only_one:  # its gradients must be of about the right size
            self._choose_stand_in(max(1, counts.largest() / max(1, counts.samples)) * self._samples)
        if batch.counts is not None:
            return True
        had_to_wait = batch.waits_for_counts or scale.stand_in is None
        if batch.microbatch == len(self._microbatches) - 1 and counts.common_count() is None:
            scale.stand_in = None
            if not had_to_wait:
                batch.start_over_with(counts)
                return False
        return is_only_one or not had_to_wait

    def _choose_stand_in(self, stand_in: float) -> None:
        known = self.batch.counts
        if self.batch.may_correct and (known is None or known.common_count() is not None):
            self.scale.stand_in = stand_in
