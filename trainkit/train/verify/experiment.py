"""`Experiment`: runs a few batches whole and cut, and leaves no trace on the run."""

import contextlib
import inspect
import logging
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from trainkit import compat, world
from trainkit import device as devices
from trainkit.comm.context import context
from trainkit.comm.handshake import Abandoned, abandon, all_gather_values
from trainkit.data import rng
from trainkit.errors import add_note
from trainkit.metrics.reporter import NoWriter
from trainkit.optim.phases import Phases
from trainkit.train.replica import Replica
from trainkit.train.verify.dealer import Dealer, Plan
from trainkit.train.verify.evidence import Evidence, Gap
from trainkit.train.verify.probe import VERIFY, CantTell, Cut, Measurement, Probe
from trainkit.train.verify.snapshot import Place, Snapshot

log = logging.getLogger("trainkit")


class Experiment:
    """One check of the loss, before one step. Every rank must run it."""

    def __init__(self, replica: Replica, phases: Phases, step: int, dealer: Dealer) -> None:
        self.replica = replica
        self.group = replica.group
        self.dealer = dealer
        self.probe = Probe(replica, phases, step)
        self.has_plain_loss = False
        self._has_unexplained_gaps = False
        self._sizes: Sequence[Place] = ()  # where the program has stored the world size, which is 1 for a whole batch

    def run(self) -> str:
        """Give the accusation, or nothing if the loss is sound. Raise `CantTell` if it is neither."""
        failures = []
        with self._leaving_no_trace():
            for plan in self.dealer.plans():
                try:
                    evidence = self._collect_evidence(plan)
                except CantTell as failure:
                    failures.append(str(failure))
                    continue
                if evidence.doubt:
                    raise CantTell(evidence.doubt)
                self._has_unexplained_gaps &= not evidence.accuses
                return evidence.accusation(_name_of(self.replica.recipe))
        if failures:
            raise CantTell(failures[0])
        return ""

    def _collect_evidence(self, plan: Plan) -> Evidence:
        evidence = Evidence(plan.ranks * plan.microbatches)
        for cut in self.dealer.cuts(plan):
            parts, whole = self._measure(plan, cut), self._measure(plan, _joined(cut))
            self.has_plain_loss |= whole.has_plain_loss
            noisy = None
            if Gap.between(parts, whole).matters:
                self._has_unexplained_gaps = True
                noisy = self._measure(plan, _joined(cut, shuffled=True), perturbs=True)
            evidence.enter(whole, parts, noisy)
            if evidence.accuses and parts.has_collectives and not self._sizes:
                if self.replica.virtual is None and not plan.on_real_ranks:
                    raise CantTell("it makes collectives, and the virtual ranks that stand in aren't the job's.")
                if self._finds_a_stored_size(plan, cut, parts):
                    evidence.acquit()
            if evidence.is_complete:
                break
        return evidence

    def _finds_a_stored_size(self, plan: Plan, cut: Cut, parts: Measurement) -> bool:
        """Tell whether the whole batch agrees once each number that equals the world size is 1, as in one process."""
        size, snapshot = self.group.size, self._snapshot
        in_the_environment = Place(lambda value: os.environ.update(WORLD_SIZE=str(value)), size)
        for numbers in (snapshot.other_numbers, snapshot.numbers_in_the_model) if size > 1 else ():
            self._sizes = [in_the_environment, *(place for place in numbers if place.value == size)]
            with contextlib.suppress(CantTell):
                if not Gap.between(parts, self._measure(plan, _joined(cut))).matters:
                    return True
        self._sizes = ()
        return False

    def _measure(self, plan: Plan, cut: Cut, perturbs: bool = False) -> Measurement:
        is_whole = len(cut) == len(cut[0]) == 1
        with contextlib.ExitStack() as undo:
            undo.callback(self._snapshot.restore)
            undo.callback(self.replica.parallel.end_inference)
            undo.enter_context(self._failing_together())
            for place in self._sizes if is_whole else ():
                place.put(1)
                undo.callback(place.put, place.value)
            return self.probe.measure(cut, plan.on_real_ranks and not is_whole, plan.in_full_precision, perturbs)

    @contextlib.contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        recipe = self.replica.recipe
        with contextlib.ExitStack() as undo:
            for ddp in self.replica.parallel.wrapped.modules():  # its hooks see every backward pass
                if isinstance(ddp, DistributedDataParallel) and ddp.static_graph:
                    raise CantTell("a DDP with static_graph would learn from its passes.")
                if isinstance(ddp, DistributedDataParallel) and ddp.find_unused_parameters:
                    undo.callback(compat.reset_reducer, ddp)
            undo.callback(setattr, context, "step", context.step)
            undo.enter_context(rng.borrowed(self.replica.device))
            log.addFilter(_is_warning_or_from_another_thread)
            undo.callback(log.removeFilter, _is_warning_or_from_another_thread)
            for name, value in {"run_mode": "verify", "writer": NoWriter()}.items():
                undo.callback(setattr, recipe, name, getattr(recipe, name))
                setattr(recipe, name, value)
            with self._failing_together():
                self._snapshot = Snapshot(recipe, self.replica.model, [self.dealer.batches.dataset])
                if self._snapshot.has_an_iterator:
                    raise CantTell("the loss can reach an iterator, which couldn't be put back.")
            undo.enter_context(self._snapshot.restoring())
            undo.callback(self._restore_outside_if_needed)
            yield

    def _restore_outside_if_needed(self) -> None:
        """Restore what lies outside the recipe only if a result may hang on it, since other code may share it."""
        if self._has_unexplained_gaps:
            self._snapshot.restore_outside()

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        """Turn an exception on any rank into `CantTell` on all. If it is a fault, the run's own steps will meet it."""
        parallel = self.replica.parallel
        try:
            try:
                yield
                all_gather_values(self.group, VERIFY, None)
                return
            except Exception as error:
                if self.group.owes_tensors or not parallel.can_stop_a_pass:
                    add_note(error, "That was in the check of the loss, which train.verify=false leaves out.")
                    raise
                world.note_error(error)  # in case the others wait in a collective of torch's
                words = str(error).strip().partition("\n")[0]
                reason = words if isinstance(error, CantTell) else f"it met {type(error).__name__}: {words}"
            abandon(self.group, reason)
        except Abandoned as abandoned:
            reason = min(abandoned.reasons.items())[1]
        self._has_unexplained_gaps = True
        world.note_error(None)
        parallel.forget_pass()
        devices.free_memory(self.replica.device)
        raise CantTell(reason)


def _is_warning_or_from_another_thread(record: logging.LogRecord) -> bool:
    """Let warnings into the log, and what other threads say, such as that a signal has come."""
    return record.levelno > logging.INFO or record.threadName != threading.main_thread().name


def _joined(cut: Cut, shuffled: bool = False) -> Cut:
    """Give the whole batch. Shuffled, each sample has other neighbours, also from the batch's other end."""
    samples = [sample for by_rank in cut for local in by_rank for sample in local]
    return [[samples[1::2] + samples[2::2] + samples[:1] if shuffled else samples]]


def _name_of(recipe: Any) -> str:
    code = getattr(inspect.unwrap(recipe.loss), "__code__", None)
    line = f" ({os.path.basename(code.co_filename)}:{code.co_firstlineno})" if code else ""
    return f"{type(recipe).__name__}.loss{line}"
