"""Stores the parameters that don't train once for a whole run, so that an adapter's checkpoints are as small as it is.

A parameter without `requires_grad` may still change, as a teacher's does in `Recipe.after_step`. So each is compared
with what was stored before every save, and from its first change on it goes into the checkpoints like any other.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trainkit.checkpoint import chunk_files, disk
from trainkit.checkpoint.chunk_files import Checksum
from trainkit.comm.calls import Call
from trainkit.comm.group import Group
from trainkit.comm.handshake import all_gather_values, on_each, on_main
from trainkit.comm.transport import is_plain
from trainkit.parallel.chunks import Chunked, is_first_holder, own_copy
from trainkit.parallel.fsdp import own_part
from trainkit.parallel.replica_check import checksums

FOLDER = "frozen"
_STORING = "storing the frozen weights"


class Frozen(Chunked):
    """A tensor that a checkpoint only refers to."""

    def __init__(self, key: str, stored: Chunked | Tensor) -> None:
        """Refer to the tensor under `key`. If `stored` is a live tensor, there are no chunks."""
        super().__init__(stored.shape, stored.dtype, stored.chunks if isinstance(stored, Chunked) else [])
        self.key = key


class FrozenWeights:
    """The parameters that haven't changed since they were stored. Every rank must make it, from the loaded model."""

    def __init__(self, group: Group, out: Path, model: nn.Module, saved: Mapping[str, Any]) -> None:
        """Write the frozen parameters, unless the checkpoint `saved` refers to some. A new run's is empty."""
        self.group = group
        self.files: dict[str, Checksum] = saved.get("frozen_files", {})
        self.unchanged: dict[Tensor, Frozen] = {}  # by the live parameter
        for name, value in model.state_dict(keep_vars=True).items():
            if not isinstance(value, nn.Parameter) or value.requires_grad or not is_plain(own_part(value)):
                continue
            if not self.files:
                self.unchanged.setdefault(value, Frozen(f"model.{name}", value))
            elif isinstance(saved["model"].get(name), Frozen):
                self.unchanged.setdefault(value, Frozen(saved["model"][name].key, value))
        if self.unchanged and not self.files:
            self._write(out / FOLDER, f"step-{saved.get('step', 0):08d}")
        self._checksums = self._own_checksums(on_cpu=False)

    def _write(self, folder: Path, stem: str) -> None:
        def clear() -> None:
            with disk.writing(folder):
                folder.mkdir(exist_ok=True)
                for old in folder.glob(f"{stem}-*"):  # of a job that never came to save
                    old.unlink()

        def write() -> dict[str, Checksum]:
            copies = {frozen.key: own_copy(self.group, tensor) for tensor, frozen in self.unchanged.items()}
            chunks = {key: chunk for key, copy in copies.items() for chunk in copy.chunks}
            name = f"{stem}-rank-{self.group.rank:05d}.safetensors"
            return {name: chunk_files.write(folder / name, chunks)} if chunks else {}

        on_main(self.group, _STORING, clear)
        self.files = {name: checksum for own in on_each(self.group, _STORING, write) for name, checksum in own.items()}
        on_main(self.group, _STORING, lambda: disk.sync(folder))

    def drop_changed(self, alone: bool) -> None:
        """Forget the changed parameters. All ranks call it, or rank 0 `alone`, which mustn't allocate on its GPU."""
        if not self.unchanged:
            return
        changed = [key for key, now in self._own_checksums(on_cpu=alone).items() if now != self._checksums[key]]
        by_rank = [changed] if alone else all_gather_values(self.group, Call("comparing the frozen weights"), changed)
        keys = set().union(*by_rank)
        self.unchanged = {tensor: frozen for tensor, frozen in self.unchanged.items() if frozen.key not in keys}

    def _own_checksums(self, on_cpu: bool) -> dict[str, bytes]:
        own = {
            frozen.key: own_part(tensor.detach())
            for tensor, frozen in self.unchanged.items()
            if is_first_holder(self.group, tensor)
        }
        if on_cpu:
            return {key: checksums({key: values.cpu()})[key] for key, values in own.items()}
        return checksums(own)
