"""Decides where and how checkpoints are written, and which one a run resumes from.

A checkpoint is one dict in one file, which rank 0 writes atomically, in the background if it is large. The newest two
are kept, so that a damaged one can be passed over. The files that users load, such as model.pt, follow each of them.
"""

import copy
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import Tensor

from trainkit import tree
from trainkit.checkpoint import io
from trainkit.checkpoint.weights import averaged_model, plain_model
from trainkit.collectives.objects import load_on_main
from trainkit.comm.group import Group
from trainkit.comm.handshake import on_main
from trainkit.comm.notices import warn_once
from trainkit.errors import InputError

log = logging.getLogger("trainkit")
FORMAT = 1  # docs/checkpoints.md describes it
KEEP = 2  # the newest, and one to fall back on
LARGE = 2**26  # bytes from which training doesn't wait for the write

State = dict[str, Any]


class CheckpointManager:
    """Every rank must make it and call it alike. Only rank 0 reads and writes."""

    def __init__(self, group: Group, out: Path) -> None:
        self.group = group
        self.out = out
        self.saved_at = time.monotonic()
        self.seconds_to_save = 0.0  # of the last time
        self._writing: Future[None] | None = None
        self._exported_best: tuple[str, int] | None = None

    def read_newest(self) -> State | None:
        """On every rank. None in a folder where no training has been saved."""
        return load_on_main(self.group, "reading the checkpoint", lambda: _read_newest(self.out))

    def rewrite_weights_files(self, resumed: State) -> None:
        """The last job may have died between its checkpoint and them."""
        on_main(self.group, "restoring the weights files", lambda: self._export(resumed))

    def save(self, collect: Callable[[], State]) -> None:
        """A large state is written in the background. The next `save` or `finish` raises if that has failed."""
        began = time.monotonic()
        self.finish()  # so that there is one copy of the state at a time
        state = collect()
        on_main(self.group, "saving a checkpoint", lambda: self._begin_to_write(state))
        self.saved_at = time.monotonic()
        if self._writing is None or not self.seconds_to_save:
            self.seconds_to_save = self.saved_at - began

    def finish(self) -> None:
        on_main(self.group, "saving a checkpoint", self.wait)

    def wait(self) -> None:
        """As `finish`, for rank 0 alone."""
        writing = self._writing
        if writing is not None:
            try:
                writing.result()
            finally:
                self._writing = None

    def has_failed(self) -> bool:
        return self._writing is not None and self._writing.done() and self._writing.exception() is not None

    def _begin_to_write(self, state: State) -> None:
        if sum(tensor.numel() * tensor.itemsize for tensor in tree.tensors(state)) < LARGE:
            self.write(state)
            return
        # The tensors are copies, but the run may go on changing the lists and dicts.
        tensors = {id(tensor): tensor for key in state.keys() - {"recipe"} for tensor in tree.tensors(state[key])}
        writer = ThreadPoolExecutor(1, "trainkit-checkpoint")
        self._writing = writer.submit(self._timed_write, copy.deepcopy(state, tensors))
        writer.shutdown(wait=False)

    def _timed_write(self, state: State) -> None:
        began = time.monotonic()
        self.write(state)
        self.seconds_to_save = time.monotonic() - began

    def write(self, state: State) -> None:
        _refuse_nan(state)
        folder = self.out / "checkpoints"
        folder.mkdir(exist_ok=True)
        path = folder / f"step-{state['step']:08d}.pt"
        io.save({"format": FORMAT, **state}, path, with_checksums=True)
        foreign = io.foreign_classes(path)
        if foreign:
            warn_once(
                f"The checkpoint holds {foreign}, so it can't be resumed. Keep only tensors and plain data in states."
            )
        for old in [*paths_in(self.out)[:-KEEP], *folder.glob("*.partial")]:
            old.unlink()
        self._export(state)

    def _export(self, state: State) -> None:
        """The files that users load."""
        if state["recipe"]:
            io.save(state["recipe"], self.out / "recipe.pt")
        best = state["best"]
        if best and (best["name"], best["step"]) != self._exported_best:
            io.save(best["model"], self.out / "best.pt")
            self._exported_best = (best["name"], best["step"])
        if "ema" in state:
            io.save(averaged_model(state), self.out / "ema.pt")
        io.save(plain_model(state), self.out / "model.pt")


def _refuse_nan(state: State) -> None:
    """`Checks` has seen to the parameters. A buffer may be infinite by design, but not NaN."""
    for name, value in state["model"].items():
        if isinstance(value, Tensor) and value.isnan().any():
            raise InputError(f"{name} holds NaN after step {state['step']}, so nothing was saved.")


def paths_in(out: Path) -> list[Path]:
    """A run's checkpoints, the oldest first."""
    by_step = {}
    for path in (out / "checkpoints").glob("step-*.pt"):
        step = path.stem.removeprefix("step-")
        if step.isdigit():
            by_step[int(step)] = path
    return [by_step[step] for step in sorted(by_step)]


def _read_newest(out: Path) -> State | None:
    """The newest one that is whole."""
    damaged: dict[Path, InputError] = {}
    for path in reversed(paths_in(out)):
        try:
            state = io.load(path)
            if not isinstance(state, dict) or "format" not in state:
                raise InputError(f"{path} is no checkpoint.")
        except InputError as error:
            damaged[path] = error
            continue
        if state["format"] > FORMAT:
            raise InputError(
                f"{path} has format {state['format']}, and this trainkit reads up to {FORMAT}. Upgrade it."
            )
        for bad, reason in damaged.items():
            log.warning(f"A checkpoint is damaged, so the run falls back to {path.name}: {reason}")
            bad.replace(bad.with_suffix(".damaged"))
        return state
    if damaged:
        newest_reason = next(iter(damaged.values()))
        raise InputError(f"every checkpoint in {out} is damaged; {newest_reason} Choose another out.")
    if (out / "model.pt").exists():
        raise InputError(
            f"{out} holds a model.pt but no checkpoint to resume. Choose another out; "
            f"weights={out / 'model.pt'} starts from it."
        )
    return None
