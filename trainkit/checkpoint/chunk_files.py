"""Writes and maps safetensors files whose tensors may be chunks of larger ones.

A file's metadata says where each chunk lies in its whole tensor, in the layout of torch.distributed.checkpoint's
`HuggingFaceStorageWriter`, so torch's reader opens these files too. That writer isn't used: it holds each file in
memory twice more, and its background thread makes collectives, in which it would hang if a rank failed.
"""

import json
import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO, TypedDict

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from trainkit.checkpoint import disk
from trainkit.errors import Damaged, InputError
from trainkit.parallel.chunks import Chunk, Chunked

_SHARDING = "DCP_SHARDING_INFO"
_COMPLEX = "trainkit_complex"  # the keys of complex tensors, which safetensors holds only as pairs of floats


class Checksum(TypedDict):
    bytes: int
    crc32: int


def write(path: Path, chunks: Mapping[str, Chunk]) -> Checksum:
    """Write chunks to a file, and give its checksum. Their values must be contiguous, on the CPU, and unshared."""
    pairs = {key: _as_pairs(chunk) for key, chunk in chunks.items() if chunk.values.is_complex()}
    chunks = {**chunks, **pairs}
    offsets = {key: {"saved_offsets": list(chunk.offsets)} for key, chunk in chunks.items()}
    metadata = {_SHARDING: json.dumps(offsets), "DCP_VERSION": "1.0", "format": "pt", _COMPLEX: json.dumps(list(pairs))}
    try:
        save_file({key: chunk.values for key, chunk in chunks.items()}, path, metadata)
        os.chmod(path, path.parent.stat().st_mode & 0o666)  # safetensors lets only the owner read it
        disk.sync(path)
        return disk.read(path, _checksum_of)
    except (OSError, SafetensorError) as error:
        raise disk.cannot_write(path, error) from error


def _as_pairs(chunk: Chunk) -> Chunk:
    return Chunk([*chunk.offsets, 0], torch.view_as_real(chunk.values))


def _checksum_of(file: BinaryIO) -> Checksum:
    crc32 = 0
    while block := file.read(2**22):
        crc32 = zlib.crc32(block, crc32)
    return Checksum(bytes=file.tell(), crc32=crc32)


def require_unchanged(path: Path, expected: Checksum) -> None:
    if disk.read(path, _checksum_of) != expected:
        raise Damaged(f"{path} doesn't hold the bytes that were saved.")


def read(paths: Iterable[Path]) -> dict[str, Chunked]:
    """Map the files' tensors by key, so that only the values that are then copied out of them are read."""
    chunks: defaultdict[str, list[Chunk]] = defaultdict(list)
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                sharding, pairs = (json.loads(metadata.get(name, "{}")) for name in (_SHARDING, _COMPLEX))
                for key in file.keys():  # noqa: SIM118, since it is no dict
                    values = file.get_tensor(key)
                    offsets = sharding[key]["saved_offsets"] if key in sharding else [0] * values.dim()
                    if key in pairs:
                        offsets, values = offsets[:-1], torch.view_as_complex(values)
                    chunks[key].append(Chunk(offsets, values))
        except FileNotFoundError:
            raise InputError(f"{path} is missing.") from None
        except OSError as error:
            raise InputError(f"can't read {path}: {error}.") from error
        except SafetensorError as error:
            reason = "it is damaged, cut short, or no safetensors file" if path.stat().st_size else "it is empty"
            raise InputError(f"can't read {path}: {reason}.") from error
    return {key: _assembled(key, of_key) for key, of_key in chunks.items()}


def _assembled(key: str, chunks: list[Chunk]) -> Chunked:
    ends = [[offset + size for offset, size in zip(chunk.offsets, chunk.values.shape)] for chunk in chunks]
    tensor = Chunked([max(of_dim) for of_dim in zip(*ends)], chunks[0].values.dtype, chunks)
    if sum(chunk.values.numel() for chunk in chunks) != tensor.shape.numel():
        raise InputError(f"the files hold only a part of {key}, or hold it twice.")
    return tensor
