"""Makes collectives work between virtual ranks that run one after another, by running their passes again.

A virtual rank can't wait in a collective for the next one to arrive: their activations would all be in memory at once,
and they share one model. So its pass leaves its message and is stopped. The last of this rank's virtual ranks to arrive
exchanges the messages with the other real ranks, and goes on. The stopped ones later run again from the start, with the
same draws and buffers, and find the answers waiting. The collectives of the backward pass work in the same way.
"""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from trainkit.collectives.differentiable import reduce_with_notes
from trainkit.comm.calls import REACH_LOSS, Call, mismatch_report
from trainkit.comm.context import context
from trainkit.comm.group import Group
from trainkit.comm.transport import Transfer
from trainkit.comm.virtual_group import Message, VirtualGroup
from trainkit.errors import InputError, RankMismatch

LARGE = 2**16  # bytes from which summands are added up before they travel
_EXCHANGE = Call("the virtual ranks' next collective")
_END = Call("the end of the pass", remedy=REACH_LOSS)
REPEATABLE = (
    "Under train.virtual_ranks or train.accumulate, a loss with collectives runs several times for one batch, and must "
    "do the same each time. Draw from the global generators, and change weights and other state in after_step."
)


class Stopped(BaseException):
    """Ends a pass that has to wait. It is no Exception, so that no model catches it."""


@dataclass
class Pass:
    """One run of one virtual rank's code, from its start."""

    turn: int
    rounds: int = 0  # that it has come to
    collectives: int = 0  # among those. The others are the training step's own
    is_stopped: bool = False
    has_ended: bool = False  # it has come to the last round that there will be


@dataclass
class _Arrivals:
    """What this rank's virtual ranks have brought to a round that is still open."""

    messages: dict[int, Message] = field(default_factory=dict)  # by turn
    total: Tensor | None = None  # of the large summands, which their messages then lack
    is_last: bool = False
    is_of_whole_batch: bool = False


class Replay:
    """For one microbatch. Every real rank must `run` it, also one that has no turn."""

    def __init__(
        self,
        group: Group,
        size: int,
        turns: Mapping[int, int | None],
        *,
        is_exact: bool,
        refusal: str,
        is_virtual: bool,
    ) -> None:
        """Prepare the passes. `turns` has the rank of each, or None for a pass that only keeps FSDP in step.

        With a `refusal`, collectives aren't allowed, and it says why.
        """
        self.group = group
        self.is_virtual = is_virtual
        self.size = size
        self.turns = turns
        self.is_exact = is_exact
        self.refusal = refusal
        # Each real rank calls these once for a round. If they give no answer, all passes wait for a later attempt.
        self.on_pooled: Callable[[list[bytes]], bool] = bool
        self.ask_whole_batch: Callable[[list[Message]], list[Message] | None] = list
        self.is_postponed = False
        self.calls: list[Call] = []  # of the closed rounds
        self.finished: set[int] = set()  # turns
        self.seconds_stopped = 0.0  # that the stopped passes took
        self._answers: list[list[Message]] = []  # by closed round, and then by virtual rank
        self._open: defaultdict[int, _Arrivals] = defaultdict(_Arrivals)  # by round
        self._pooled = Call("")
        self._is_over = False

    def run(self, run_pass: Callable[[Pass], None], pooled: Call | None = None) -> None:
        """Call `run_pass` until each turn has had a pass that wasn't stopped. `pooled` is the call of `pool`."""
        self._pooled = pooled or self._pooled
        while len(self.finished) < len(self.turns) and not self.is_postponed:
            waiting = self._open[len(self._answers)].messages
            this = Pass(next(turn for turn in self.turns if turn not in self.finished and turn not in waiting))
            began = time.perf_counter()
            try:
                run_pass(this)
            except Stopped:
                self.seconds_stopped += time.perf_counter() - began
                continue
            if not this.has_ended:
                self._arrive(this, Message(_END), may_go_on=True, is_last=True)
            self.finished.add(this.turn)
        while not self._is_over:  # on a rank without a turn
            self._exchange()
        self._answers.clear()

    def group_of(self, this: Pass) -> Group:
        """Give the group in which the pass makes its collectives."""
        if self.size == 1:
            return Group(device=self.group.device)
        answer = functools.partial(self.collective, this)
        return VirtualGroup(self.turns[this.turn] or 0, self.size, self.group.device, answer)

    def pool(self, this: Pass, payload: bytes, may_go_on: bool) -> bool:
        """Make a round of the caller's own, whose payloads go to `on_pooled`, once on each real rank.

        With `may_go_on`, the pass doesn't wait for the others. It returns whether the round has closed.
        """
        message = Message(self._pooled, payload)
        return self._arrive(this, message, may_go_on, is_last=not this.collectives) is not None

    def collective(self, this: Pass, message: Message, is_of_whole_batch: bool = False) -> list[Message]:
        """Give every rank's message, of this microbatch or of all. The pass is stopped if they aren't there yet."""
        call = message.call
        setting, remedy = "train.virtual_ranks", f"run on {self.size} ranks"
        if is_of_whole_batch:
            setting, remedy = "train.accumulate", "set train.accumulate=1"
        if self.refusal:
            raise InputError(f"{call.label} {self.refusal}")
        if this.has_ended:
            raise InputError(
                f"{call.label} is called in the backward pass alone, which {setting} can't replay. Call it in the "
                f"forward pass, where it carries gradients, or {remedy}."
            )
        if call.is_backward and torch.is_grad_enabled() and (is_of_whole_batch or self.size > self.group.size):
            raise InputError(
                f"{call.label}: create_graph=True takes second derivatives through a collective, which {setting} "
                f"doesn't replay. {remedy.capitalize()}, or take the collective out of that part of the model, as "
                "train.sync_bn=false does for BatchNorm."
            )
        this.collectives += 1
        answer = self._arrive(this, message, is_of_whole_batch=is_of_whole_batch)
        assert answer is not None
        return answer

    def _arrive(
        self,
        this: Pass,
        message: Message,
        may_go_on: bool = False,
        is_last: bool = False,
        is_of_whole_batch: bool = False,
    ) -> list[Message] | None:
        """Leave a message, and give all virtual ranks'. If some are missing, stop the pass, unless it `may_go_on`."""
        if this.is_stopped:  # a bare `except` has caught that
            raise Stopped
        number = this.rounds
        this.rounds += 1
        this.has_ended = is_last
        if number < len(self._answers):
            require_same_course(self.calls[number], message.call)
            return self._answers[number]

        arrivals = self._open[number]
        arrivals.is_last, arrivals.is_of_whole_batch = is_last, is_of_whole_batch
        arrivals.messages[this.turn] = self._kept(message, arrivals)
        if number == len(self._answers) and len(arrivals.messages) == len(self.turns):
            self._exchange()
            if not self.is_postponed:
                return self._answers[number]
        elif may_go_on:
            return None
        this.is_stopped = True
        raise Stopped

    def _kept(self, message: Message, arrivals: _Arrivals) -> Message:
        """Copy a message, but add up large summands, or a gather's whole gradient would be kept once for each pass."""
        if message.is_summand and message.tensors and not self.is_exact:
            (summand,) = message.tensors
            fits = arrivals.total is None or arrivals.total.shape == summand.shape
            if summand.nbytes >= LARGE and summand.is_floating_point() and fits:
                wide = summand.to(torch.promote_types(summand.dtype, torch.float32), copy=True)
                arrivals.total = wide if arrivals.total is None else wide.add_(arrivals.total)
                return message._replace(tensors=[])
        return message._replace(tensors=[tensor.clone() for tensor in message.tensors])

    def _exchange(self) -> None:
        """Close the next round, with all real ranks. They hold consecutive virtual ranks."""
        arrivals = self._open.pop(len(self._answers), _Arrivals())
        own = [arrivals.messages[turn] for turn, rank in self.turns.items() if rank is not None]
        call = own[0].call if own else _EXCHANGE
        if self.is_virtual:
            call = _EXCHANGE._replace(site=call.site)
        heads = [(message.call, message.payload, len(message.tensors)) for message in own]
        tensors = [tensor for message in own for tensor in message.tensors]
        transfer = Transfer(
            self.group, call, (heads, arrivals.total is not None, arrivals.is_last, arrivals.is_of_whole_batch), tensors
        )

        messages = []
        for (heads, *_), tensors in zip(transfer.notes, transfer.receive()):
            remaining = iter(tensors)
            for their_call, payload, count in heads:
                messages.append(Message(their_call, payload, [next(remaining) for _ in range(count)]))
        if len({signature(message.call) for message in messages}) > 1:
            report = mismatch_report({rank: message.call for rank, message in enumerate(messages)}, context.step)
            raise RankMismatch(f"{report}\nThese are virtual ranks.")
        if any(has_total for _, has_total, *_ in transfer.notes):
            total, _ = reduce_with_notes(self.group, messages[0].call, arrivals.total, None, promote=True)
            assert total is not None
            messages[0] = messages[0]._replace(tensors=[total, *messages[0].tensors])

        self.calls.append(messages[0].call)
        _, _, is_last, is_of_whole_batch = transfer.notes[0]
        answer = self.ask_whole_batch(messages) if is_of_whole_batch else messages
        if messages[0].call == self._pooled and not self.on_pooled([message.payload for message in messages]):
            answer = None
        self._answers.append(answer or [])
        self.is_postponed = answer is None
        self._is_over = is_last or self.is_postponed


def signature(call: Call) -> tuple[str, str]:
    return call.what, call.identity


def require_same_course(before: Call, now: Call) -> None:
    if signature(now) != signature(before):
        raise InputError(f"a pass came to {now.label}, where it had come to {before.label} before. {REPEATABLE}")
