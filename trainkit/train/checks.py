"""Checks between steps that a run's numbers are finite, and that the ranks still hold one and the same model.

Either fault would otherwise go unnoticed until the end, and be saved over a good checkpoint. The checks run after the
first step, every 50 steps, and before the weights are evaluated or saved.
"""

import math
from collections import ChainMap
from collections.abc import Iterator

from torch import Tensor

from trainkit import tree
from trainkit.comm.calls import Call
from trainkit.comm.handshake import all_gather_values
from trainkit.compat import BatchNorm, profiled_as
from trainkit.errors import InputError
from trainkit.optim.optimizer import own_state
from trainkit.optim.phases import Phases, Rates
from trainkit.parallel.finite import not_finite
from trainkit.parallel.replica_check import compare_replicas, stop_or_warn, stored_buffers
from trainkit.train.replica import Replica
from trainkit.train.step.result import StepResult

EVERY = 50  # steps
_CALL = Call("comparing the replicas")
CHANGED_IN_SCORE = (
    "It changed during the evaluation. Recipe.score runs on rank 0 alone, so it must leave the model as it is, and so "
    "must predict. Change it in Recipe.after_eval, on all ranks alike."
)


def rate_problem(rates: list[Rates]) -> str:
    """Say how the ranks' learning rates differ, if they do."""
    for rank, own in enumerate(rates):
        for mains, rate in zip(rates[0], own):
            if not math.isclose(rate, mains, rel_tol=1e-9):
                return (
                    f"The learning rate is {mains:g} on rank 0, but {rate:g} on rank {rank}. Set it on all ranks "
                    "alike: in the scheduler (scheduler=plateau follows the score), and not in Recipe.score, "
                    "which runs on rank 0 alone."
                )
    return ""


class Checks:
    """Checks a run between its steps. Every rank must call its methods alike, apart from `own_numbers_problem`."""

    def __init__(self, replica: Replica, phases: Phases, step: int) -> None:
        self.replica = replica
        self.phases = phases
        self.group = replica.group
        self._first = step
        self._checked = step  # the last step after which all was well
        self._compares = True  # until it has warned of the weights
        self._compares_buffers = True  # or of a buffer
        # Such as a fixed mask, or forbidden transitions of a CRF.
        self._infinite_by_design = not_finite(dict(self._weights()))

    def after_step(self, step: int, result: StepResult) -> None:
        cause = rate_problem(result.rates)
        if cause or result.has_huge_gradient or step % EVERY == 0 or step == self._first + 1:
            self._check(step, cause, is_at_this_step=bool(cause) or result.has_huge_gradient)

    def require_sound(self, step: int) -> None:
        """Check the weights unless that is done, before they are evaluated or saved."""
        if step > self._checked:
            self._check(step)

    def after_evaluation(self, step: int) -> None:
        self._compare(f"after the evaluation at step {step}; they were equal before it", CHANGED_IN_SCORE)

    def _check(self, step: int, cause: str = "", is_at_this_step: bool = False) -> None:
        with profiled_as("trainkit: checks"):
            own = self.own_numbers_problem(step, is_at_this_step)
            problems, changes = zip(*all_gather_values(self.group, _CALL, (own, self.replica.parallel.lost_change())))
            if any(problems):
                raise InputError(next(filter(None, problems)))
            if any(changes):
                stop_or_warn(next(filter(None, changes)), self.replica.settings.strict)
            before = f"after step {self._checked}" if self._checked else "at the start"
            self._compare(f"after step {step}; they were equal {before}", cause, is_cause_certain=bool(cause))
        self._checked = step

    def own_numbers_problem(self, step: int, is_at_this_step: bool = False, on_cpu: bool = False) -> str:
        """Describe a number on this rank that mustn't be saved, if there is one. It doesn't communicate."""
        tensors = dict(self._weights()) | dict(self._optimizer_state())
        if on_cpu:
            tensors = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
        for name, kind in not_finite(tensors).items():
            if kind == "infinity" and name in self._infinite_by_design:
                continue
            when = f"after step {step}"
            if not is_at_this_step and self._checked < step - 1:
                when += f" (all was finite after step {self._checked})"
            return (
                f"{name} holds {kind} {when}, so nothing was saved. The gradients were finite, but too large for the "
                "update: start a new run with a lower optimizer.lr, or with train.clip_norm."
            )
        return ""

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        yield from self.replica.model.named_parameters()
        for name, layer in self.replica.model.named_modules():
            if isinstance(layer, BatchNorm):
                yield from layer.named_buffers(name, recurse=False)

    def _optimizer_state(self) -> Iterator[tuple[str, Tensor]]:
        for name_of_phase, phase in self.phases.by_name.items():
            owner = "the optimiser" if name_of_phase is None else f"the {name_of_phase} optimiser"
            states = ChainMap(*(dict(own_state(optimizer)) for optimizer in phase.optimizers))
            for name, parameter in self.replica.model.named_parameters():
                for path, value in tree.leaves(states.get(parameter, {})):
                    if isinstance(value, Tensor):
                        yield f"{owner}'s {'.'.join(map(str, path))} of {name}", value

    def _compare(self, when: str, cause: str, is_cause_certain: bool = False) -> None:
        if not self._compares:
            return
        model, virtual = self.replica.model, self.replica.virtual
        is_idle = virtual is not None and virtual.turns.ranks[0] is None  # it runs no pass that would update them
        stored = (
            stored_buffers(model, bool(self.replica.settings.sync_bn)) if self._compares_buffers and not is_idle else {}
        )
        parameter, buffer = compare_replicas(self.group, _CALL, model, resync=True, buffers=stored)
        if virtual is not None and not buffer:
            buffer = next(
                filter(None, all_gather_values(self.group, _CALL, virtual.differing_buffer(stored.items()))), None
            )
        if parameter:
            if not cause or (parameter.has_max_norm and not is_cause_certain):
                cause = parameter.likely_cause
            self._report_difference(f"the ranks' weights differ {when}.\n  {parameter}\n{cause}")
        elif is_cause_certain:  # FSDP's shards have no copies to differ from
            self._report_difference(f"the ranks update their weights differently {when.partition(';')[0]}.\n{cause}")
        elif buffer:
            self._compares_buffers = False
            stop_or_warn(f"the ranks' buffers differ {when}: {buffer.as_buffer}", self.replica.settings.strict)

    def _report_difference(self, problem: str) -> None:
        self._compares = False
        stop_or_warn(problem, self.replica.settings.strict)
