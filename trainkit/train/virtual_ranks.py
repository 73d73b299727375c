"""`train.virtual_ranks`: lets one rank play several in turn, so that a run is the same on any number of real ranks.

What a rank draws and what its buffers hold depend on its number and its local batch, so the answer depends on the
number of ranks. Here each virtual rank has the generators' states and the buffers that a real one would have. They are
put into the process for its pass, and kept when that has finished. Between passes, the process is its first one.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from trainkit import compat
from trainkit.collectives.replay import Pass, Replay, Stopped
from trainkit.comm.calls import Call
from trainkit.comm.callsite import script_line
from trainkit.comm.context import context
from trainkit.comm.group import Group
from trainkit.comm.notices import warn_once
from trainkit.comm.trace import hashed
from trainkit.data.rng import Generators
from trainkit.data.sampler import Turns
from trainkit.errors import InputError, RankMismatch, add_note
from trainkit.monitor import records
from trainkit.nn.buffers import Buffers, layers_with_buffers
from trainkit.train.config import Settings

_HOOK = hashed("trainkit's virtual ranks")


def turns_of(settings: Settings, group: Group) -> Turns | None:
    """None where the real ranks are all that is needed."""
    if settings.virtual_ranks is None or (settings.virtual_ranks == group.size and not settings.exact):
        return None
    return Turns.of(settings.virtual_ranks, group.rank, group.size)


@contextlib.contextmanager
def _inside(group: Group) -> Iterator[None]:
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
    """Every rank must call its methods alike."""

    def __init__(
        self, turns: Turns, settings: Settings, group: Group, model: nn.Module, device: torch.device, is_sharded: bool
    ) -> None:
        self.turns = turns
        self.settings = settings
        self.group = group
        self.device = device
        self.is_sharded = is_sharded
        self._modules, self._parameters = list(model.modules()), list(model.parameters())
        # With one turn, no pass is ever stopped, and the model can simply keep its buffers.
        self._layers = layers_with_buffers(model) if len(turns.ranks) > 1 else []
        self._in_model = Buffers(self._layers)
        self.states = [_State(Generators(device), self._in_model)] * len(turns.ranks)  # by turn

    def begin(self, seed: Callable[[int], None] = lambda rank: None) -> None:
        """Before a step or an evaluation. `seed` seeds the generators for a virtual rank."""
        self._catch_up()
        states = []
        for rank, state in zip(self.turns.ranks, self.states):
            seed(rank or 0)
            states.append(state._replace(generators=Generators(self.device)))
        self.states = states

    @contextlib.contextmanager
    def sharing_buffers(self) -> Iterator[None]:
        """All virtual ranks get the values that the model's buffers have after the block."""
        self._catch_up()
        yield
        shared = self._look_at_the_model()
        self.states = [state._replace(buffers=state.buffers.with_values_of(shared)) for state in self.states]

    def _catch_up(self) -> None:
        """Whatever has changed in the model since the last pass, as in `Recipe.after_step`, has changed for all."""
        before = self._in_model = self.states[0].buffers
        after = self._look_at_the_model()
        self.states = [state._replace(buffers=state.buffers.with_changes(before, after)) for state in self.states]

    def replay(self, runs_the_model: bool = True) -> Replay:
        """For one microbatch, to be given to `run`."""
        needs_spares = self.is_sharded and runs_the_model  # FSDP's ranks must all make equally many passes
        turns = {turn: rank for turn, rank in enumerate(self.turns.ranks) if rank is not None or needs_spares}
        refusal = self._refusal() if runs_the_model else ""
        return Replay(self.group, self.turns.size, turns, is_exact=self.settings.exact, refusal=refusal)

    def run(self, replay: Replay, run_pass: Callable[[Pass], None], pooled: Call | None = None) -> None:
        """As `Replay.run`, with the process as each pass's virtual rank. Only a pass that finishes leaves a trace."""
        after = list(self.states)

        def play(this: Pass) -> None:
            self._become(self.states[this.turn])
            modes = [module.training for module in self._modules]
            trainable = [parameter.requires_grad for parameter in self._parameters]
            try:
                with _inside(replay.group_of(this)):
                    run_pass(this)
                if this.is_stopped:  # a bare `except` has caught that
                    raise Stopped
            except Stopped:  # perhaps between the lines that switch something off and on again
                for module, is_training in zip(self._modules, modes):
                    module.training = is_training
                for parameter, requires_grad in zip(self._parameters, trainable):
                    parameter.requires_grad = requires_grad
                self._look_at_the_model()
                raise
            after[this.turn] = _State(Generators(self.device), self._look_at_the_model())

        replay.run(play, pooled)
        self.states = after
        self._become(self.states[0])

    def _become(self, state: _State) -> None:
        state.generators.restore()
        state.buffers.restore(over=self._in_model)
        self._in_model = state.buffers

    def _look_at_the_model(self) -> Buffers:
        self._in_model = Buffers(self._layers, like=self._in_model)
        return self._in_model

    def check_after_step(self) -> None:
        """`Recipe.after_step` has seen only the first virtual rank's buffers. Warn if that may matter."""
        first = self.states[0].buffers.copies()
        others = [state.buffers.copies() for rank, state in zip(self.turns.ranks, self.states) if rank is not None]
        now = self._look_at_the_model().copies()
        has_changed_one = any(values is not first.get(place) for place, values in now.items())
        for (layer, name), values in first.items():
            may_matter = has_changed_one or not isinstance(layer, compat.BatchNorm)
            if may_matter and any(not values.equal(own.get((layer, name), values)) for own in others):
                warn_once(
                    f"The buffer {name!r} differs between the virtual ranks, but Recipe.after_step runs once on each "
                    "real rank, and sees only one of them. If it reads that buffer, the run depends on the number of "
                    "ranks. Keep the buffer equal: update it in the loss from trainkit.all_reduce or Mean.reduce, or "
                    "for BatchNorm set train.sync_bn=true.",
                    about="after_step and the virtual ranks' buffers",
                )
                return

    def _refusal(self) -> str:
        """Why the model's collectives can't be replayed, if they can't."""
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

    # ---- Raw collectives ----

    @contextlib.contextmanager
    def refusing_raw_collectives(self) -> Iterator[None]:
        """Around the recipe's code. A collective of torch.distributed's own would see only the real ranks."""
        theirs: list[Any] = [each for each in compat.process_groups() if not self.group.owns(each)]
        if not compat.has_collective_hooks():  # an older torch only counts them, with FSDP's
            before = sum(map(compat.raw_collectives, theirs))
            yield
            if sum(map(compat.raw_collectives, theirs)) > before and not self.is_sharded:
                self._refuse_raw("a collective of torch.distributed in the recipe's loss or predict")
            return
        with contextlib.ExitStack() as hooks:
            for torch_group in theirs:
                torch_group.register_pre_hook(_HOOK, self._before_raw_collective)
                hooks.callback(torch_group.unregister_pre_hook, _HOOK)
            yield

    def _before_raw_collective(self, arguments: Any) -> None:
        operation = records.operation_of(arguments)
        caller = inspect.currentframe().f_back  # type: ignore[union-attr]
        if operation and not records.moves_weights(caller):
            self._refuse_raw(f"torch.distributed's {operation} ({script_line(caller)})")

    def _refuse_raw(self, what: str) -> NoReturn:
        raise InputError(
            f"{what} can't see the {self.turns.size} virtual ranks. Call trainkit's gather, all_reduce or Mean in its "
            f"place, or run on {self.turns.size} ranks without train.exact."
        )
