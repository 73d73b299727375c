"""`train.virtual_ranks`: lets one rank play several in turn, so that a run is the same on any number of real ranks.

What a rank draws and what its buffers hold depend on its number and its local batch, so the answer depends on the
number of ranks. Here each virtual rank has the generators' states and the buffers that a real one would have. They are
put into the process for its pass, and kept when that has finished. Between passes, the process is its first one.
"""

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, NoReturn

import torch
from torch import nn

from trainkit import compat
from trainkit.collectives.replay import Pass, Replay, Stopped
from trainkit.comm.calls import Call
from trainkit.comm.context import context
from trainkit.comm.group import Group
from trainkit.comm.handshake import all_gather_values
from trainkit.data.rng import Generators
from trainkit.data.sampler import Turns
from trainkit.errors import InputError, RankMismatch, add_note
from trainkit.nn.buffers import Buffers, Place, layers_with_buffers
from trainkit.parallel.replica_check import Difference, gap_between, stop_or_warn
from trainkit.train.config import Settings
from trainkit.train.raw_collectives import refusing_raw_collectives

log = logging.getLogger("trainkit")
MANY_COLLECTIVES = 4  # of a forward and backward pass together, from which the log says what replay costs
_AFTER_STEP = Call("comparing the virtual ranks' buffers")


def turns_of(settings: Settings, group: Group) -> Turns | None:
    """Give this rank's virtual ranks, or None where the real ranks are all that is needed."""
    if settings.virtual_ranks is None or (settings.virtual_ranks == group.size and not settings.exact):
        return None
    return Turns.of(settings.virtual_ranks, group.rank, group.size)


@contextlib.contextmanager
def _as_virtual_rank(group: Group) -> Iterator[None]:
    context.virtual = group
    try:
        yield
    except Exception as error:
        if not isinstance(error, (InputError, RankMismatch)):
            add_note(error, f"That was in virtual rank {group.rank} of {group.size}.")
        raise
    finally:
        context.virtual = None


class _State(NamedTuple):
    generators: Generators
    buffers: Buffers


class VirtualRanks:
    """Keeps the generators and buffers of this rank's virtual ranks. Every rank must call its methods alike."""

    def __init__(
        self, turns: Turns, settings: Settings, group: Group, model: nn.Module, device: torch.device, is_sharded: bool
    ) -> None:
        self.turns = turns
        self.settings = settings
        self.group = group
        self.device = device
        self.is_sharded = is_sharded
        self._costly_replays = 0
        # With one turn, no pass is ever stopped, and the model can simply keep its buffers.
        self._layers = layers_with_buffers(model) if len(turns.ranks) > 1 else []
        self._in_model = Buffers(self._layers)
        self.states = [_State(Generators(device), self._in_model)] * len(turns.ranks)  # by turn

    def begin(self, seed: Callable[[int], None] = lambda rank: None) -> None:
        """Ready the virtual ranks for a step or an evaluation. `seed` seeds the generators for one."""
        self._share_changes()
        states = []
        for rank, state in zip(self.turns.ranks, self.states):
            seed(rank or 0)
            states.append(state._replace(generators=Generators(self.device)))
        self.states = states

    def remember(self) -> None:
        """Keep the virtual ranks' states for `roll_back`."""
        self._remembered = self.states

    def roll_back(self) -> None:
        self.states = self._remembered

    @contextlib.contextmanager
    def sharing_buffers(self) -> Iterator[None]:
        """Give all virtual ranks the values that the model's buffers have after the block."""
        self._share_changes()
        yield
        shared = self._snapshot_buffers()
        self.states = [state._replace(buffers=state.buffers.with_values_of(shared)) for state in self.states]

    def _share_changes(self) -> None:
        """Give all virtual ranks whatever has changed in the model since the last pass, as in `after_step`."""
        before = self._in_model = self.states[0].buffers
        after = self._snapshot_buffers()
        self.states = [state._replace(buffers=state.buffers.with_changes(before, after)) for state in self.states]

    def replay(self, runs_the_model: bool = True) -> Replay:
        """Make the replay of one microbatch, to be given to `run`."""
        needs_spares = self.is_sharded and runs_the_model  # FSDP's ranks must all make equally many passes
        turns = {turn: rank for turn, rank in enumerate(self.turns.ranks) if rank is not None or needs_spares}
        refusal = self._refusal() if runs_the_model else ""
        return Replay(
            self.group, self.turns.size, turns, is_exact=self.settings.exact, refusal=refusal, is_virtual=True
        )

    def run(self, replay: Replay, run_pass: Callable[[Pass], None], pooled: Call | None = None) -> None:
        """Do `Replay.run` with the process as each pass's virtual rank. Only each one's last pass leaves a trace."""
        after = list(self.states)

        def play(this: Pass) -> None:
            self._load_rank_state(self.states[this.turn])
            with contextlib.suppress(Stopped), _as_virtual_rank(replay.group_of(this)):
                run_pass(this)
            after[this.turn] = _State(Generators(self.device), self._snapshot_buffers())
            if this.is_stopped:  # also if a bare `except` has caught that
                raise Stopped

        replay.run(play, pooled)
        self.states = after
        self._load_rank_state(self.states[0])

    def _load_rank_state(self, state: _State) -> None:
        state.generators.restore()
        state.buffers.restore(over=self._in_model)
        self._in_model = state.buffers

    def _snapshot_buffers(self) -> Buffers:
        self._in_model = Buffers(self._layers, like=self._in_model)
        return self._in_model

    def log_replay_cost(self, replay: Replay, seconds: float) -> None:
        """Log what replay costs, at the second microbatch with many collectives. The first is slow anyway."""
        collectives = [call for call in replay.calls if call.site]
        if len(collectives) < MANY_COLLECTIVES or not replay.seconds_stopped or replay.is_postponed:
            return
        self._costly_replays += 1
        if self._costly_replays == 2:
            log.info(
                f"The virtual ranks' replay of {len(collectives)} collectives, forward and backward, such as "
                f"{collectives[0].label}, makes a step {seconds / (seconds - replay.seconds_stopped):.1f} times as "
                f"long. Running on {replay.size} ranks avoids that. So does a model with fewer collectives: for "
                "BatchNorm, set train.sync_bn=false."
            )

    def differing_buffer(self, places: Collection[tuple[str, Place]]) -> Difference | None:
        """Find one of these buffers that differs between this rank's virtual ranks by more than rounding."""
        first = self.states[0].buffers.copies()
        for rank, state in zip(self.turns.ranks[1:], self.states[1:]):
            own = {} if rank is None else state.buffers.copies()
            for name, place in places:
                is_comparable = place in own and place in first and own[place].shape == first[place].shape
                if is_comparable and (size := gap_between(own[place], first[place])):
                    return Difference(name, size, rank or 0, has_max_norm=False, other=self.turns.ranks[0] or 0)
        return None

    def check_after_step(self) -> None:
        """Stop if `Recipe.after_step` has changed a buffer that differs, such as a count that it reads and resets.

        It has seen only the first virtual rank's, and its change would hide the difference from the run's checks.
        """
        first, now = self.states[0].buffers.copies(), self._snapshot_buffers().copies()
        changed = [place for place, values in first.items() if now.get(place) is not values]
        norms = [place for place in first if isinstance(place[0], compat.BatchNorm)]
        if set(changed) & set(norms):  # as for a teacher, from its student's statistics
            changed += norms
        own = self.differing_buffer([(name, (layer, name)) for layer, name in changed])
        found = next(filter(None, all_gather_values(self.group, _AFTER_STEP, own)), None)
        if found:
            stop_or_warn(
                f"Recipe.after_step sees the buffers of only one virtual rank: {found} Keep it equal, by updating it "
                f"in the loss from trainkit.all_reduce or Mean.reduce, or for BatchNorm with train.sync_bn=true.",
                self.settings.strict,
            )

    def _refusal(self) -> str:
        """Say why the model's collectives can't be replayed, if they can't."""
        problem = f"must see all {self.turns.size} virtual ranks, so it is replayed, which"
        on_real_ranks = f"or run on {self.turns.size} ranks without train.exact"
        if self.is_sharded:
            return (
                f"{problem} FSDP doesn't allow. Set train.strategy=ddp, {on_real_ranks}. For BatchNorm, "
                "train.sync_bn=false needs no collective."
            )
        if self.settings.sync_bn == "skippable":
            return f"{problem} train.sync_bn=skippable doesn't allow. Set train.sync_bn=true or false, {on_real_ranks}."
        return ""

    def refusing_raw_collectives(self) -> contextlib.AbstractContextManager[None]:
        return refusing_raw_collectives(self.group, self._refuse_raw, self.is_sharded)

    def _refuse_raw(self, what: str) -> NoReturn:
        raise InputError(
            f"{what} can't see the {self.turns.size} virtual ranks. Call trainkit's gather, all_reduce or Mean in its "
            f"place, or run on {self.turns.size} ranks without train.exact."
        )
