"""Format 2: a checkpoint is a folder, in which each rank writes its own shards to one safetensors file.

No rank ever holds the whole state, and no tensor passes between ranks. Rank 0 also writes the tensors that aren't
sharded. When all files are on disk, it adds a manifest with the plain data and the files' checksums, and gives the
folder its name. A checkpoint is therefore complete or absent.
"""

import contextlib
import json
import os
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainkit import tree
from trainkit.checkpoint import chunk_files, disk, frozen, io, manifest
from trainkit.checkpoint.chunk_files import Checksum
from trainkit.checkpoint.frozen import Frozen, FrozenWeights
from trainkit.collectives.objects import load_on_main
from trainkit.comm.calls import Call
from trainkit.comm.group import Group
from trainkit.comm.handshake import on_each, on_main, shared_errors
from trainkit.comm.transport import is_plain
from trainkit.errors import Damaged
from trainkit.parallel.chunks import Chunk, Chunked, is_first_holder, joined, own_copy
from trainkit.parallel.fsdp import own_part, whole
from trainkit.tree import Tree

FORMAT = 2  # docs/checkpoints.md describes it
MANIFEST = "manifest.json"
_READING = "reading the checkpoint"
SAVING = "saving a checkpoint"

Files = dict[str, Checksum]


class Draft(NamedTuple):
    """A checkpoint whose files are being written."""

    folder: Path  # its name, once it is committed
    partial: Path  # and until then
    state: manifest.Json
    file_name: str  # this rank's

    def write_own_file(self, chunks: Mapping[str, Chunk]) -> Files:
        """Write this rank's chunks, if it has any. It doesn't communicate, so it may run in any thread."""
        return {self.file_name: chunk_files.write(self.partial / self.file_name, chunks)} if chunks else {}


class ShardedWriter:
    """The writer of format 2. Every rank must make it, and call it alike."""

    def __init__(self, group: Group, out: Path, model: nn.Module, saved: Mapping[str, Any]) -> None:
        self.group = group
        self.frozen = FrozenWeights(group, out, model, saved)

    def copy(self, value: Tree) -> Tree:
        """Give the tree with a copy of what this rank must write of each tensor."""
        copies: dict[Tensor, Any] = dict(self.frozen.unchanged)

        def copy_once(tensor: Tensor) -> Any:
            if tensor not in copies:
                has_chunks = tensor.dim() > 0 and is_plain(own_part(tensor))
                copies[tensor] = own_copy(self.group, tensor) if has_chunks else whole(self.group, tensor)
            return copies[tensor]

        with torch.no_grad():
            return tree.map_tensors(copy_once, value)

    def copy_model(self, model: nn.Module, alone: bool) -> Tree:
        self.frozen.drop_changed(alone)
        return self.copy(model.state_dict(keep_vars=True))

    def keep(self, stored: Tree, model: nn.Module) -> Tree:
        """Copy stored weights, such as the best, as `copy_model` would have. Their files may then go."""
        live = model.state_dict(keep_vars=True)
        copies: dict[Chunked, Chunked] = {}

        def kept(value: Any, like: Any) -> Any:
            if isinstance(value, Frozen):
                return Frozen(value.key, like)
            if not (isinstance(value, Chunked) and isinstance(like, Tensor) and like.shape == value.shape):
                return joined(value)
            if value not in copies:
                is_ours = is_first_holder(self.group, like)
                copies[value] = value.part_like(like) if is_ours else Chunked(value.shape, value.dtype, [])
            return copies[value]

        for name, value in stored.items():
            stored[name] = kept(value, live.get(name))
        return stored

    def begin(self, group: Group, folder: Path, state: Mapping[str, Any]) -> tuple[Draft, dict[str, Chunk]]:
        """Make the draft, and give it with what this rank must write. `group` is the writer's own, or rank 0 alone."""

        def make_folder() -> str:
            partial = disk.partial_name(folder)
            with disk.writing(partial):
                partial.mkdir(parents=True)
            return partial.name

        encoder = manifest.Encoder(group.is_main)
        with shared_errors(group, Call(SAVING)):
            encoded = encoder.encode(state)
        partial = folder.with_name(on_main(group, SAVING, make_folder))
        _, save_id, _ = partial.name.split(".")  # a step is saved again after its evaluation, beside the first's files
        draft = Draft(folder, partial, encoded, f"rank-{group.rank:05d}-{save_id}.safetensors")
        return draft, encoder.chunks

    def commit(self, draft: Draft, files: Files) -> None:
        """Add the manifest and give the folder its name. Rank 0 calls it when all ranks have written their files."""
        content = {"files": files, "frozen_files": self.frozen.files, "state": draft.state}
        with disk.writing(draft.folder):
            text = json.dumps({"format": FORMAT, "crc32": _checksum(content), **content})
            (draft.partial / MANIFEST).write_text(text, encoding="ascii")
            disk.sync(draft.partial / MANIFEST)
            if draft.folder.is_dir():
                _replace_content(draft, files)
            else:
                disk.sync(draft.partial)
                os.replace(draft.partial, draft.folder)
                disk.sync(draft.folder.parent)


def _replace_content(draft: Draft, files: Files) -> None:
    """Move the draft's files into a folder, which no rename replaces. The old stay valid until the manifest moves."""
    for names in (files, [MANIFEST]):
        for name in names:
            os.replace(draft.partial / name, draft.folder / name)
        disk.sync(draft.folder)
    for path in draft.folder.glob("rank-*.safetensors"):
        if path.name not in files:
            path.unlink()


def _checksum(content: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())


def is_checkpoint(path: Path) -> bool:
    """Tell a checkpoint's folder by its place in a run, or else by its content, since it may have been copied."""
    is_in_a_run = path.parent.name == "checkpoints" and path.name.removeprefix("step-").isdigit()
    return path.is_dir() and (is_in_a_run or ((path / MANIFEST).is_file() and any(path.glob("rank-*.safetensors"))))


def run_of(path: Path) -> Path:
    """Find the folder with the frozen/ and config.yaml of a checkpoint or weights file. A copy may hold them itself."""
    if (path / frozen.FOLDER).exists() or (path / "config.yaml").exists():
        return path
    return path.parent.parent if path.parent.name == "checkpoints" else path.parent


def read(group: Group, folder: Path, keys: Collection[str] | None = None) -> dict[str, Any]:
    """Read the state, or those keys of it. Every rank must call it, and all raise `Damaged` if it is.

    The ranks share the work of testing the files.
    """
    content = load_on_main(group, _READING, lambda: _read_manifest(folder / MANIFEST))
    own = {folder / name: checksum for name, checksum in content["files"].items()}
    shared = {run_of(folder) / frozen.FOLDER / name: each for name, each in content["frozen_files"].items()}

    def test_files() -> None:
        for paths in (own, shared):
            for path in list(paths)[group.rank :: group.size]:
                chunk_files.require_unchanged(path, paths[path])

    def decode() -> None:
        tensors = chunk_files.read(own)
        frozen_tensors = {key: Frozen(key, stored) for key, stored in chunk_files.read(shared).items()}
        for key, node in content["state"].items():
            if keys is None or key in keys:
                state[key] = manifest.decode(node, tensors, frozen_tensors)

    state = {"format": FORMAT, "frozen_files": content["frozen_files"]}
    on_each(group, _READING, test_files)
    on_each(group, _READING, decode)
    return state


def _read_manifest(path: Path) -> dict[str, Any]:
    text = disk.read(path, lambda file: file.read())
    with contextlib.suppress(json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError):
        content = json.loads(text)
        format_number, checksum = content.pop("format"), content.pop("crc32", None)
        io.require_known_format(path.parent, format_number, FORMAT)
        if format_number == FORMAT and checksum == _checksum(content):
            return content
    raise Damaged(f"{path} doesn't hold the bytes that were saved.")
