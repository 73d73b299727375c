"""Saves the last finished step when the user's code fails, so that no work is lost.

Where rank 0 holds the whole state, it saves alone (checkpoint/emergency.py). Where the state is sharded, the rank that
fails calls the others away from their next handshake, and all save together. That works for the recipe's hooks only:
in a forward or backward pass, the others may be waiting in FSDP's own collectives.
"""

import contextlib
import copy
import logging
import time
from collections.abc import Callable, Iterator

from trainkit import tree, world
from trainkit.checkpoint.emergency import EmergencyCheckpoint, try_saving
from trainkit.checkpoint.listing import State
from trainkit.checkpoint.manager import CheckpointManager
from trainkit.checkpoint.state import RunState
from trainkit.comm.calls import Call
from trainkit.comm.context import context
from trainkit.comm.handshake import Abandoned, abandon, all_gather_values, handshake
from trainkit.errors import InputError, RemoteError, headline_of
from trainkit.optim.optimizer import is_zero, own_state
from trainkit.parallel.fsdp import own_part
from trainkit.train.checks import Checks
from trainkit.train.step.step import Step

log = logging.getLogger("trainkit")
SETTLING = 5.0  # seconds for a model that is still running to come to rest, after a failure
_END_OF_HOOK = Call("the end of the recipe's hook")


class Rescue:
    """Guards the user's code, and saves the run if it fails. Every rank must make it, and call it alike."""

    def __init__(
        self,
        step: Step,
        checks: Checks,
        checkpoints: CheckpointManager,
        state: RunState,
        is_saved: Callable[[], bool],
        how_to_resume: str,
    ) -> None:
        self.step = step
        self.group = step.group
        self.checks = checks
        self.checkpoints = checkpoints
        self.emergency = EmergencyCheckpoint(self._save_alone if self.group.is_main else None, checkpoints)
        self.state = state
        self._is_saved = is_saved
        self._how_to_resume = how_to_resume
        self._is_sharded = not step.parallel.is_whole_on_main or any(map(is_zero, step.phases.optimizers))
        self._before: State = {}  # the parts of the state that a hook may have changed since
        self._has_room: bool | None = None

    # ---- Hooks that may change the run ----

    def hold(self, **parts: object) -> None:
        """Keep the recipe's state and these `parts` as they are now, for a save before `release`."""
        if self.group.is_main or self._is_sharded:
            self._before = {"recipe": copy.deepcopy(self.step.replica.recipe.state_dict()), **parts}

    def release(self) -> None:
        self._before = {}

    def has_room(self) -> bool:
        """Tell whether a copy of the weights and the optimizers' states fits in memory with ease, on all ranks."""
        if self._has_room is None:
            weights = list(self.step.replica.model.parameters())
            states = tree.tensors([list(own_state(optimizer).values()) for optimizer in self.step.phases.optimizers])
            size = sum(each.numel() * each.itemsize for each in map(own_part, [*weights, *(states or 2 * weights)]))
            fits = 3 * size < world.init().spare_memory()
            self._has_room = all(all_gather_values(self.group, Call("measuring the memory"), fits))
        return self._has_room

    @contextlib.contextmanager
    def changing_hook(self) -> Iterator[None]:
        """Guard `after_step` or `after_eval`, whose changes to the weights are taken back if it fails."""
        if self.group.is_main or self._is_sharded:
            self.step.rollback.copy_weights(self.step.replica.model.parameters())
        with self.hook():
            yield

    # ---- Any hook ----

    @contextlib.contextmanager
    def hook(self, explain: Callable[[Exception], None] = lambda error: None) -> Iterator[None]:
        """Guard a hook between two steps. If it fails on any rank, the last finished step is saved."""
        if not self._is_sharded:
            with self.emergency.user_code(explain):
                yield
            return
        failure = None
        try:
            try:
                yield
                handshake(self.group, _END_OF_HOOK)
                return
            except Exception as error:
                failure = error
            world.note_error(failure)
            abandon(self.group, headline_of(failure, self.group.rank, context.step))
        except Abandoned as abandoned:
            rank, headline = min(abandoned.reasons.items())
        try_saving(self._save_together)
        world.note_error(None)
        raise failure or RemoteError(f"a hook of the recipe failed on rank {rank}.", headline)

    def _state_before(self) -> State:
        self.step.restore_training_weights()
        self.step.rollback.undo()
        return self.state.state_dict() | self._before

    def _save_together(self) -> None:
        self.step.parallel.end_inference()
        self.checkpoints.finish()
        if not self._is_saved():
            state = self._state_before()
            self.step.replica.take_buffers_from_main()  # only its own may have been rolled back
            self.checks.require_sound(state["step"])
            self.checkpoints.save(lambda: state)
            self.checkpoints.finish()
            self.say_saved(state["step"])

    def _save_alone(self) -> None:
        """Save on rank 0, perhaps from another thread than the one that runs the model."""
        self.checkpoints.wait()
        if self._is_sharded or (self._is_saved() and self.checkpoints.draft is None):
            return
        rollback, self.checkpoints.is_alone = self.step.rollback, True
        # A GPU may be stuck in the attempt's collectives, so this goes round them on a stream of its own. It mustn't
        # allocate there: on a full GPU that frees the cache, which waits for the stuck stream.
        with rollback.updating, rollback.settled.side_stream(patience=SETTLING):
            deadline = time.monotonic() + SETTLING
            state = self._state_before()
            while not rollback.is_undone():
                if time.monotonic() > deadline:
                    raise TimeoutError("the model is still running")
                state = self._state_before()
            problem = self.checks.own_numbers_problem(state["step"], on_cpu=True)
        if problem:
            raise InputError(problem)
        self.checkpoints.save_alone(state)
        self.say_saved(state["step"])

    def say_saved(self, step: int) -> None:
        log.info(f"Saved after step {step}. {self._how_to_resume}")
