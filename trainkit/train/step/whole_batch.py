"""Gives a loss the whole batch's collectives and counts, though `train.accumulate` runs one microbatch at a time.

A microbatch that comes to a collective leaves its messages here and is stopped. Once all have come, the step is rolled
back and attempted again with the same draws, and the collective finds its answer. That repeats for each collective,
forward and backward, and once for losses that must know their counts. A loss with neither takes one attempt.

To such a loss, each microbatch of each rank is a rank of its own. Only BatchNorm still sees one microbatch.
"""

import contextlib
import functools
from collections.abc import Iterator

from trainkit import compat
from trainkit.collectives.replay import Pass, Replay, require_same_course, signature
from trainkit.comm.calls import Call, mismatch_report
from trainkit.comm.context import context
from trainkit.comm.handshake import all_gather_values
from trainkit.comm.virtual_group import Message, VirtualGroup
from trainkit.data.rng import Generators
from trainkit.errors import RankMismatch
from trainkit.metrics.accumulator import Accumulator
from trainkit.nn.buffers import Buffers, layers_with_buffers
from trainkit.optim.phases import PhaseName
from trainkit.train.replica import Replica
from trainkit.train.step.loss import END_OF_LOSS, LossCounts
from trainkit.train.step.replay_checks import OrderCheck, require_same_values

_END = Call("the end of the pass")
_BUFFERS = Call("comparing the microbatches' buffers")


class WholeBatch:
    """Follows one phase through the run. Every rank must call it alike."""

    def __init__(self, replica: Replica, phase: PhaseName) -> None:
        self.replica = replica
        self.phase = phase
        self.may_correct = True  # whether passes may divide by a stand-in
        # What the run has shown so far.
        self.waits_for_counts = False
        self._has_collectives = False
        self._shared_buffers = _SharedBuffers(replica)
        self._order_check = OrderCheck(replica)

    def begin_step(self) -> None:
        self._order_check.begin_step()
        self.counts: LossCounts | None = None  # of the whole batch, once an attempt has found them
        self._answers: list[list[Message]] = []  # by collective
        self._calls: list[Call] = []  # of the collectives that any attempt has come to

    def begin_attempt(self, microbatches: int) -> None:
        self._size = microbatches
        self._stops: list[list[Message]] = []  # by microbatch: its messages to the collective that it waits in
        self._starts_over = False

    def start_over_with(self, counts: LossCounts) -> None:
        """Give the attempt up, since passes have taken a stand-in for counts that turn out to differ."""
        self.counts = counts
        self.waits_for_counts = self._starts_over = True

    @property
    def is_in_its_last_microbatch(self) -> bool:
        """Tell whether the microbatch in hand completes the step's gradient."""
        return self.microbatch == self._size - 1 and all(stop[0].call == _END for stop in self._stops)

    # ---- One microbatch ----

    def replay_of(self, microbatch: int) -> Replay:
        """Begin that microbatch, and give what runs its passes."""
        self.microbatch = microbatch
        self._met: list[Message] | None = None
        self._asked = 0
        self._place = (microbatch + self._order_check.shift) % self._size  # in a collective's answer
        if microbatch == 0 and self._has_collectives:
            self._shared_buffers.remember()
            self._generators = Generators()
        elif microbatch and self._is_replaying:  # it mustn't depend on how far the one before has come
            self._shared_buffers.restore()
            self.replica.seed_step(context.step or 0, self.phase, microbatch, common=self._generators)
        replay = self.replica.new_replay()
        replay.ask_whole_batch = self._answer
        return replay

    @property
    def _is_replaying(self) -> bool:
        return bool(self._answers) or any(stop[0].call not in (_END, END_OF_LOSS) for stop in self._stops)

    @contextlib.contextmanager
    def seen_from(self, replay: Replay, this: Pass) -> Iterator[None]:
        """Give the pass its place among all microbatches' ranks. A loss without collectives keeps the usual one."""
        rank, size = replay.turns[this.turn] or 0, replay.size
        if self._has_collectives:
            rank, size = self._place * size + rank, self._size * size
        with self._order_check.watching(functools.partial(replay.collective, this, is_of_whole_batch=True)) as answer:
            if self._size > 1:
                context.whole_batch = VirtualGroup(rank, size, self.replica.group.device, answer)
            try:
                yield
            finally:
                context.whole_batch = None

    def _answer(self, messages: list[Message]) -> list[Message] | None:
        """Take all ranks' messages of this microbatch, and give those of all microbatches if they are there yet."""
        self._asked += 1
        if self._asked > len(self._calls):
            self._calls.append(messages[0].call)
        if self._asked > len(self._answers):
            self._met = messages
            return None
        answer = self._answers[self._asked - 1]
        require_same_course(answer[0].call, messages[0].call)
        if not messages[0].call.is_backward:
            require_same_values(self.replica, answer[self._place * len(messages) :], messages)
        return answer

    def end_microbatch(self, replay: Replay) -> bool:
        """Note how far it has come, and return whether the attempt goes on."""
        self._stops.append(self._met or [Message(END_OF_LOSS if replay.is_postponed else _END)])
        if self._met and not self._has_collectives:
            self._has_collectives = self._starts_over = True
        elif self._is_replaying and not self._starts_over and self._shared_buffers.finds_local_ones(self.microbatch):
            self._answers.clear()
            self._starts_over = True
        return not self._starts_over

    def end_attempt(self, counts: LossCounts, losses: Accumulator) -> bool:
        """Keep what the microbatches are waiting for, and return whether they have finished."""
        if self._starts_over:
            return False
        calls = [messages[0].call for messages in self._stops]
        if len(set(map(signature, calls))) > 1:
            raise RankMismatch(
                f"{mismatch_report(dict(enumerate(calls)), context.step)}\nThe ranks in this table are the "
                "microbatches of train.accumulate, which must all make those calls too."
            )
        if calls[0] == END_OF_LOSS:
            self.counts = counts
        elif calls[0] != _END:
            shift = self._order_check.shift
            in_their_places = self._stops[-shift:] + self._stops[:-shift]
            self._answers.append([message for messages in in_their_places for message in messages])
        elif self._asked < len(self._calls):
            require_same_course(self._calls[self._asked], _END)
        elif self._calls and not self._order_check.is_done:
            self._answers, self.counts = [], None
            return self._order_check.finish(losses, self._calls[0])
        return calls[0] == _END


class _SharedBuffers:
    """Lets each microbatch start from the same buffers, so that one which a collective updates is updated once.

    A buffer that the microbatches change in different ways is local, as BatchNorm's are, and goes from one to the next.
    """

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self._layers = [each for each in layers_with_buffers(replica.model) if not isinstance(each, compat.NormBase)]
        self._local: set[tuple[int, str]] = set()  # by the layer's number

    def remember(self) -> None:
        self._at_the_start = Buffers(self._layers).without((self._layers[number], name) for number, name in self._local)

    def restore(self) -> None:
        self._at_the_start.restore()

    def finds_local_ones(self, microbatch: int) -> bool:
        """Compare the buffers after this microbatch with those after the first, on all ranks."""
        if not self._layers:
            return False
        if microbatch == 0:
            self._after_the_first = Buffers(self._layers, like=self._at_the_start)
            return False
        own = {(self._layers.index(layer), name) for layer, name in self._after_the_first.differing()}
        found = set().union(*all_gather_values(self.replica.group, _BUFFERS, own - self._local))
        self._local |= found
        return bool(found)
