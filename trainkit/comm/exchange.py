"""The checked exchange, which begins every collective.

Each rank sends one frame of a fixed size: the call's signature, and its payload if that fits. All ranks see
all frames, so they agree on whether they match, whether one of them failed, and what rounds follow.
"""

import contextlib
import functools
import hashlib
import pickle
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from trainkit.comm import world
from trainkit.comm.calls import Call, mismatch_report, user_line
from trainkit.comm.link import Link
from trainkit.errors import InputError, RankMismatch, group_ranks, name_ranks, rank_table

T = TypeVar("T")
HEADER = struct.Struct("<8sII?Q")  # signature, Call.serial, whether the payload is an error, its length


def exchange(call: Call, payload: bytes = b"", failed: bool = False) -> list[bytes]:
    """Every rank's payload. Raises on all ranks if their calls differ or one of them has `failed`."""
    link = world.link()
    if link.size == 1:
        payloads, failures = [payload], [0] * failed
    else:
        link.count += 1
        headers, frames = _swap(link, call, payload, failed)
        same_layer = len({h[1] for h in headers}) == 1 or len({h[2] for h in headers}) > 1
        if len({h[0] for h in headers}) > 1 or not same_layer:
            mine = pickle.dumps(call)
            calls = map(pickle.loads, _payloads(link, call, mine, *_swap(link, call, mine, False)))
            raise RankMismatch(mismatch_report(dict(enumerate(calls)), link.step))
        payloads = _payloads(link, call, payload, headers, frames)
        failures = [rank for rank, header in enumerate(headers) if header[3]]
    if failures:
        raise _error(call, {rank: pickle.loads(payloads[rank]) for rank in failures}, link)
    return payloads


def share(call: Call, value: T) -> list[T]:
    """Every rank's small, plain Python value."""
    return [pickle.loads(payload) for payload in exchange(call, pickle.dumps(value))]


@contextlib.contextmanager
def shared_errors(call: Call) -> Iterator[None]:
    """Wrap the local work before `exchange(call)`: an exception in it is raised on all ranks.

    Bad input is the same InputError everywhere. Any other exception stays as it is on its own rank.
    """
    try:
        yield
    except RankMismatch:
        raise
    except Exception as error:
        expected = isinstance(error, InputError)
        text = str(error) if expected else f"{type(error).__name__}: {error}"
        try:
            exchange(call, pickle.dumps((expected, text)), failed=True)
        except (InputError, RuntimeError) as shared:
            if expected:
                raise shared from error.__cause__
        raise


def on_main(what: str, function: Callable[[], T]) -> T:
    """Call `function` on rank 0 alone. All ranks get its small result, or its error."""
    call = Call(what)
    with shared_errors(call):
        payload = pickle.dumps(function()) if world.link().rank == 0 else b""
    return pickle.loads(exchange(call, payload)[0])


def require_equal(call: Call, problem: str, values: Mapping[int, Any], remedy: str = "") -> None:
    """Raise, with each rank's value, unless they are equal. All ranks hold the same `values`, so all raise."""
    first = next(iter(values.values()), None)
    if any(value != first for value in values.values()):
        table = rank_table({rank: str(value) for rank, value in values.items()})
        raise InputError(f"{prefix(call)}{problem}.\n{table}\n{remedy}".rstrip())


def prefix(call: Call) -> str:
    return f"{call.what} ({call.site}): " if call.site else f"{call.what}: "


def barrier() -> None:
    """Wait until every rank has called it, from any line."""
    exchange(Call("barrier", user_line()))


@functools.lru_cache(maxsize=4096)
def _signature(what: str, identity: str) -> bytes:
    return hashlib.blake2b(f"{what}\0{identity}".encode(errors="replace"), digest_size=8).digest()


def _swap(link: Link, call: Call, payload: bytes, failed: bool) -> tuple[list[Any], list[memoryview]]:
    header = HEADER.pack(_signature(call.what, call.identity), *call.serial, failed, len(payload))
    frames = link.swap_frames(call, header + payload if HEADER.size + len(payload) <= link.frame_size else header)
    return [HEADER.unpack_from(frame) for frame in frames], frames


def _payloads(link: Link, call: Call, mine: bytes, headers: list[Any], frames: list[memoryview]) -> list[bytes]:
    """The payloads in the frames, and those that didn't fit, which take a second round."""
    payloads = [bytes(frame[HEADER.size : HEADER.size + header[4]]) for header, frame in zip(headers, frames)]
    long = [rank for rank, header in enumerate(headers) if header[4] > len(payloads[rank])]
    if long:
        receives = [
            (rank, torch.empty(headers[rank][4], dtype=torch.uint8, device="cpu")) for rank in long if rank != link.rank
        ]
        sends = []
        if link.rank in long:
            payloads[link.rank], data = mine, torch.frombuffer(bytearray(mine), dtype=torch.uint8)
            sends = [(rank, data) for rank in range(link.size) if rank != link.rank]
        link.transfer(call, sends, receives)
        for rank, data in receives:
            payloads[rank] = data.numpy().tobytes()
    return payloads


def _error(call: Call, failures: dict[int, tuple[bool, str]], link: Link) -> Exception:
    text, ranks = next(iter(group_ranks({rank: text for rank, (_, text) in failures.items()}).items()))
    expected = failures[ranks[0]][0]
    if call.site or not expected:
        text = f"{prefix(call)[:-2]} failed on {name_ranks(ranks)}: {text}"
    error: Any = InputError(text) if expected else RuntimeError(text)
    error.second_hand = not expected
    return error
