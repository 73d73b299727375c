"""Decides where and how checkpoints are written, and which one a run resumes from.

In format 1 a checkpoint is one dict in one file, which rank 0 writes, and the files that users load, such as model.pt,
follow each of them. In format 2 each rank writes its own part (sharded.py). Either is written atomically, and in the
background if it is large. Several are kept, so that a damaged one can be passed over.
"""

import copy
import functools
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trainkit import tree
from trainkit.checkpoint import disk, io, listing
from trainkit.checkpoint.listing import State
from trainkit.checkpoint.migrate import migrate
from trainkit.checkpoint.sharded import SAVING, Draft, Files, ShardedWriter
from trainkit.checkpoint.weights import averaged_model, plain_model
from trainkit.comm.calls import Call
from trainkit.comm.group import Group
from trainkit.comm.handshake import all_gather_values, on_each, on_main
from trainkit.comm.notices import warn_once
from trainkit.errors import InputError, override
from trainkit.parallel.chunks import Chunked, as_chunked, joined
from trainkit.parallel.fsdp import whole
from trainkit.tree import Tree

LARGE = 2**26  # bytes from which training doesn't wait for the write
WEIGHTS_FILES = ("model.pt", "best.pt", "ema.pt", "recipe.pt")


class CheckpointManager:
    """A run's checkpoints. Every rank must make it and call it alike, unless a method says otherwise."""

    def __init__(self, group: Group, out: Path, keep: int = 2) -> None:
        """Keep the newest `keep` checkpoints in `out`, or all if that is 0."""
        self.group = group
        self.out = out
        self.keep = keep
        self.kept_until = -1  # the last step whose checkpoint an earlier job was told to keep
        self.sharded: ShardedWriter | None = None  # None: it writes format 1
        self.is_alone = False  # rank 0 saves after a failure, and can't count on the others
        self.saved_at = time.monotonic()
        self.seconds_to_save = 0.0  # of the last time
        self.draft: Draft | None = None  # a sharded checkpoint that is yet to be committed
        self._writing: Future[Files] | None = None
        self._written: Files = {}  # by this rank, for the draft
        self._exported_best: tuple[str, int] | None = None
        self._damaged: list[Path] = []  # they are set aside once the job can no longer be refused
        self._outdated: list[Path] = []  # by the first sharded checkpoint

    # ---- Starting ----

    def read_newest(self) -> listing.Newest | None:
        """Read and migrate the newest sound checkpoint, or give None where no training has been saved."""
        newest = listing.read_newest(self.group, self.out)
        if newest is None:
            on_main(self.group, "looking for weights", self._refuse_weights_alone)
            return None
        self._damaged = list(newest.damaged)
        for reason in newest.damaged.values():
            warn_once(f"A checkpoint is damaged, so the run falls back to {newest.path.name}: {reason}")
        newest.state.update(on_main(self.group, "reading the checkpoint", lambda: migrate(newest.state, self.out)))
        return newest

    def _refuse_weights_alone(self) -> None:
        if (self.out / "model.pt").exists():
            raise InputError(
                f"{self.out} holds a model.pt but no checkpoint to resume. Choose another out; "
                f"{override('weights', self.out / 'model.pt')} starts from it."
            )

    def open(self, model: nn.Module, is_sharded: bool, saved: State | None) -> None:
        """Choose the format. `saved` is what the run resumes from, and its best weights are made fit to be held."""
        on_main(self.group, "trying the folder", lambda: self._prepare_folder(is_sharded))
        best = saved and saved["best"]
        if is_sharded:
            self.sharded = ShardedWriter(self.group, self.out, model, saved or {})
            if best:
                best["model"] = self.sharded.keep(best["model"], model)
            if saved and saved["format"] == 1:
                self._outdated = [self.out / name for name in WEIGHTS_FILES]
        elif saved:
            if best:
                best["model"] = joined(best["model"]) if self.group.is_main else None
            if saved["format"] == 1:  # the last job may have died between its checkpoint and them
                on_main(self.group, "restoring the weights files", lambda: self._export(saved))

    def _prepare_folder(self, is_sharded: bool) -> None:
        for path in self._damaged:
            disk.remove(path.with_suffix(".damaged"))
            path.replace(path.with_suffix(".damaged"))
        for unfinished in (self.out / "checkpoints").glob("*.partial"):
            disk.remove(unfinished)
        disk.require_writable(self.out, renames_folders=is_sharded, changes_modes=is_sharded)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Spare all checkpoints that are there, if the last job was to keep more than this one."""
        is_fewer = (self.keep or math.inf) < (saved["keep"]["newest"] or math.inf)
        self.kept_until = saved["step"] if is_fewer else saved["keep"]["until"]

    def state_dict(self) -> State:
        return {"keep": {"newest": self.keep, "until": self.kept_until}}

    # ---- Saving ----

    def copy(self, value: Tree) -> Tree:
        """Copy a tree's live tensors, as far as this rank writes them."""
        return self.sharded.copy(value) if self.sharded else whole(self.group, value)

    def copy_model(self, model: nn.Module) -> Tree:
        return self.sharded.copy_model(model, self.is_alone) if self.sharded else whole(self.group, model.state_dict())

    def save(self, collect: Callable[[], State]) -> None:
        """Save what `collect` gives, in the background if it is large. The next `save` or `finish` raises a failure."""
        began = time.monotonic()
        self.finish()  # so that there is one copy of the state at a time
        state = collect()
        on_each(self.group, SAVING, lambda: _refuse_nan(state))
        if self.sharded is None:
            on_main(self.group, SAVING, lambda: self._begin_whole(state))
        else:
            draft, chunks = self.sharded.begin(self.group, listing.path_of(self.out, state["step"], True), state)
            size = sum(chunk.values.nbytes for chunk in chunks.values())
            on_each(self.group, SAVING, lambda: self._begin(functools.partial(draft.write_own_file, chunks), size))
            self.draft = draft
            self.commit_if_written()
        self.saved_at = time.monotonic()
        if self._writing is None or not self.seconds_to_save:
            self.seconds_to_save = self.saved_at - began

    def save_alone(self, state: State) -> None:
        """Save on rank 0 alone, which must hold the whole state, and return when the checkpoint is complete."""
        _refuse_nan(state)
        if self.sharded is None:
            self._write_whole(state)
            return
        draft, chunks = self.sharded.begin(Group(), listing.path_of(self.out, state["step"], True), state)
        self._commit(draft, draft.write_own_file(chunks))

    def commit_if_written(self) -> None:
        """Commit a pending sharded checkpoint if all ranks have written it. Without one, it doesn't communicate."""
        is_written = self._writing is None or self._writing.done()
        if self.draft is not None and all(all_gather_values(self.group, Call(SAVING), is_written)):
            self.finish()

    def finish(self) -> None:
        """Wait until the last checkpoint is complete."""
        by_rank = on_each(self.group, SAVING, self.wait)
        draft, self.draft = self.draft, None
        if draft is not None:
            files = {name: checksum for own in by_rank for name, checksum in own.items()}
            on_main(self.group, SAVING, lambda: self._commit(draft, files))

    def wait(self) -> Files:
        """Wait for this rank's own write, without communicating, and give its files."""
        writing = self._writing
        if writing is not None:
            try:
                self._written = writing.result()
            finally:
                self._writing = None
        return self._written

    def has_failed(self) -> bool:
        return self._writing is not None and self._writing.done() and self._writing.exception() is not None

    def _begin(self, write: Callable[[], Files], size: int) -> None:
        if size < LARGE:
            self._written = write()
            return

        def timed_write() -> Files:
            began = time.monotonic()
            files = write()
            self.seconds_to_save = time.monotonic() - began
            return files

        writer = ThreadPoolExecutor(1, "trainkit-checkpoint")
        self._writing = writer.submit(timed_write)
        writer.shutdown(wait=False)

    def _commit(self, draft: Draft, files: Files) -> None:
        assert self.sharded is not None
        self.sharded.commit(draft, files)
        self._remove_old(draft.folder)

    def _remove_old(self, newest: Path) -> None:
        others = [path for path in listing.paths_in(self.out) if path != newest]
        of_other_format = [path for path in others if path.stem == newest.stem]
        earlier = [path for path in others if path.stem != newest.stem and listing.step_of(path) > self.kept_until]
        surplus = earlier[: max(len(earlier) + 1 - self.keep, 0)] if self.keep else []
        for path in [*self._outdated, *newest.parent.glob("*.partial"), *of_other_format, *surplus]:
            disk.remove(path)
        self._outdated = []

    # ---- Format 1 ----

    def _begin_whole(self, state: State) -> None:
        size = sum(tensor.numel() * tensor.itemsize for tensor in tree.tensors(state))
        if size >= LARGE:  # the tensors are copies, but the run may go on changing the lists and dicts
            tensors = {id(tensor): tensor for key in state.keys() - {"recipe"} for tensor in tree.tensors(state[key])}
            state = copy.deepcopy(state, tensors)
        self._begin(functools.partial(self._write_whole, state), size)

    def _write_whole(self, state: State) -> Files:
        path = listing.path_of(self.out, state["step"], is_sharded=False)
        path.parent.mkdir(exist_ok=True)
        io.save({"format": 1, **state}, path, with_checksums=True)
        foreign = io.foreign_classes(path)
        if foreign:
            path.unlink()
            self._export(state)
            raise InputError(f"a checkpoint can't hold {foreign}, so only the weights were saved. {io.PLAIN_STATES}")
        self._remove_old(path)
        self._export(state)
        return {}

    def _export(self, state: State) -> None:
        """Write the files that users load, such as model.pt."""
        if state["recipe"]:
            io.save(state["recipe"], self.out / "recipe.pt")
        best = state["best"]
        if best and (best["name"], best["step"]) != self._exported_best:
            io.save(best["model"], self.out / "best.pt")
            self._exported_best = (best["name"], best["step"])
        if "ema" in state:
            io.save(averaged_model(state), self.out / "ema.pt")
        io.save(plain_model(state), self.out / "model.pt")


def _refuse_nan(state: Mapping[str, Any]) -> None:
    """Raise if the model holds NaN. `Checks` has seen to the parameters, and a buffer may be infinite by design."""
    for name, value in state["model"].items():
        chunks = as_chunked(value).chunks if isinstance(value, (Tensor, Chunked)) else []
        if any(chunk.values.isnan().any() for chunk in chunks):
            raise InputError(f"{name} holds NaN after step {state['step']}, so nothing was saved.")
