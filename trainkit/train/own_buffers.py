"""Saves each virtual rank's own buffers in the checkpoints of `train.exact`.

A checkpoint holds rank 0's buffers, and all ranks resume with those. If another rank's differ and bear on the loss, as
a codebook's running averages may, the resumed run would have other bits than the uninterrupted one.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trainkit import world
from trainkit.checkpoint.manager import CheckpointManager
from trainkit.checkpoint.state import Part
from trainkit.collectives.gather import gather_over
from trainkit.collectives.objects import broadcast_over
from trainkit.comm.notices import warn_once
from trainkit.comm.transport import is_plain
from trainkit.device import CPU
from trainkit.train.replica import Replica


def part(replica: Replica, checkpoints: CheckpointManager) -> Part:
    return Part(lambda: {} if checkpoints.is_alone else _save(replica), lambda saved: _load(replica, saved))


def _save(replica: Replica) -> dict[str, Any]:
    """Collect each virtual rank's buffers that differ from rank 0's. Every rank must call it."""
    assert replica.virtual is not None
    replica.virtual.begin()
    model = replica.model
    mains = broadcast_over(replica.group, dict(model.named_buffers()))
    saved = model.state_dict().keys()

    def differing(_turn: int) -> dict[str, Tensor]:
        dense = {name: buffer for name, buffer in model.named_buffers() if name in saved and is_plain(buffer)}
        return {name: own.to(CPU, copy=True) for name, own in dense.items() if not own.equal(mains.get(name, own))}

    own = list(replica.in_turn(differing, runs_the_model=False).values())
    return {"own_buffers": gather_over(replica.group, own, index=None, dst=0)}


def _load(replica: Replica, saved: Mapping[str, Any]) -> None:
    if "own_buffers" not in saved:
        warn_once(
            "This checkpoint was saved after a failure or without train.exact, so it holds only rank 0's buffers. "
            "If the model has one that differs between the ranks and bears on the loss, the run's bits change here."
        )
        return

    def load(_turn: int) -> None:
        for name, values in saved["own_buffers"][world.current().rank].items():
            replica.model.get_buffer(name).data = values.to(replica.device)

    replica.in_turn(load, runs_the_model=False)
