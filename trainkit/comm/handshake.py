"""The handshake that begins every collective of trainkit's, and turns a would-be hang into an error on all ranks.

gloo and NCCL hang, abort or mix up data when ranks make different calls. So each rank first sends all others one
message of a limited size, which any two calls can swap safely. Its header holds a hash of the call, and the payload
follows if it fits. All ranks see all messages, so they draw the same conclusions: whether the calls match, whether a
rank has failed, and which further rounds are needed.
"""

import contextlib
import enum
import functools
import hashlib
import pickle
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from trainkit.comm.calls import ONE_THREAD, SAME_ORDER, Call, mismatch_report
from trainkit.comm.context import context
from trainkit.comm.group import Group
from trainkit.comm.trace import hashed
from trainkit.compat import profiled_as
from trainkit.device import is_out_of_memory
from trainkit.errors import Damaged, InputError, RankMismatch, RemoteError, headline_of, rank_table

T = TypeVar("T")


class Purpose(enum.IntEnum):
    CALL = 0
    FAILURE = 1  # the payload is a `_Failure`
    PASSING = 2  # the rank is in no call, and only says what it holds; see `join_next_handshake`
    ABANDON = 3  # it goes with any call; see `abandon`


class Abandoned(BaseException):
    """Raised on every rank, from whatever collective it is in. It is no Exception, so that no model catches it."""

    def __init__(self, reasons: dict[int, Any]) -> None:
        self.reasons = reasons  # of the ranks that gave up


class Header(NamedTuple):
    signature: bytes
    layer_number: int
    layers_built: int
    thread: int  # a hash of its name
    purpose: int
    length: int  # of the payload
    held: int  # the launches that this rank holds back
    launched: int  # and those that it has made, on the NCCL of torch's group


_HEADER = struct.Struct("<8sIIIBQIQ")


class _Failure(NamedTuple):
    kind: type[InputError] | None  # None: it is no bad input
    text: str
    headline: str


def room(group: Group) -> int:
    """Give the bytes of payload that fit in a message."""
    return group.message_size - _HEADER.size


class _Round(NamedTuple):
    messages: np.ndarray  # a row of bytes for each rank
    distinct: list[Header]  # none if all ranks' headers are equal, as usual. The number of ranks then adds no work

    def headers(self) -> list[Header]:
        return [Header(*_HEADER.unpack_from(message)) for message in self.messages]


def handshake(group: Group, call: Call, payload: bytes = b"", purpose: Purpose = Purpose.CALL) -> list[bytes]:
    """Give every rank's payload, or raise on all ranks if their calls differ or one of them has failed."""
    if not group.needs_handshakes:
        _raise_unless_all_call(group, call, [purpose], [payload])
        return [payload]
    return _checked_round(group, call, payload, purpose, _payloads)


def handshake_rows(group: Group, call: Call, payload: bytes) -> np.ndarray:
    """Make a `handshake` whose payload fits in a message, and give each rank's as a row, as long as this rank's."""
    return _checked_round(group, call, payload, Purpose.CALL, _rows)


def _rows(_group: Group, _call: Call, mine: bytes, met: _Round) -> np.ndarray:
    return met.messages[:, _HEADER.size : _HEADER.size + len(mine)].copy()


def _checked_round(
    group: Group, call: Call, payload: bytes, purpose: Purpose, read: Callable[[Group, Call, bytes, _Round], T]
) -> T:
    group.take_turn(call)
    try:
        met = _meet(group, call, payload, purpose)
        if not met.distinct and purpose == Purpose.CALL:
            return read(group, call, payload, met)
        while not _match(met.distinct):
            _mediate_or_raise(group, call)
            met = _meet(group, call, payload, purpose)
        if purpose != Purpose.CALL or any(header.purpose != Purpose.CALL for header in met.distinct):
            purposes = [header.purpose for header in met.headers()]
            _raise_unless_all_call(group, call, purposes, _payloads(group, call, payload, met))
        result = read(group, call, payload, met)
        if len({header.thread for header in met.distinct}) > 1:
            _refuse_crossed_threads(group, call)
        return result
    finally:
        group.end_turn()


def _raise_unless_all_call(group: Group, call: Call, purposes: Sequence[int], payloads: list[bytes]) -> None:
    if Purpose.ABANDON in purposes:
        gave_up = [rank for rank, purpose in enumerate(purposes) if purpose == Purpose.ABANDON]
        raise Abandoned({rank: pickle.loads(payloads[rank]) for rank in gave_up})
    if Purpose.FAILURE in purposes:
        failed = [rank for rank, purpose in enumerate(purposes) if purpose == Purpose.FAILURE]
        raise _shared_error(group, call, {rank: pickle.loads(payloads[rank]) for rank in failed})


def all_gather_values(group: Group, call: Call, value: T) -> list[T]:
    """Give every rank's small, plain Python value."""
    return list(map(pickle.loads, handshake(group, call, pickle.dumps(value))))


def abandon(group: Group, reason: object) -> NoReturn:
    """Make all ranks raise `Abandoned`. The others must come to a handshake before they wait for anything else."""
    handshake(group, Call("giving up the attempt"), pickle.dumps(reason), Purpose.ABANDON)
    raise AssertionError("the handshake raises")


def join_next_handshake(group: Group, call: Call) -> None:
    """Meet the other ranks wherever they are next, to launch what all of them hold. Their calls go on unharmed."""
    _swap(group, call, b"", Purpose.PASSING)


class shared_errors:
    """Wraps the local work before `handshake(group, call)`: an exception in it is raised on all ranks.

    Bad input is the same InputError everywhere. Any other exception stays as it is on its own rank.
    """

    def __init__(self, group: Group, call: Call) -> None:
        self.group, self.call = group, call

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _frames: object) -> None:
        if not isinstance(error, Exception) or isinstance(error, RankMismatch):
            return
        group, call = self.group, self.call
        if isinstance(error, InputError):
            try:
                _report(group, call, _Failure(Damaged if isinstance(error, Damaged) else InputError, str(error), ""))
            except (InputError, RuntimeError) as shared:
                raise shared from error.__cause__
        elif not (context.retries_without_memory and is_out_of_memory(error)):  # else the step calls `abandon`
            with contextlib.suppress(InputError, RuntimeError):
                headline = headline_of(error, group.members[group.rank], context.step)
                _report(group, call, _Failure(None, f"{type(error).__name__}: {error}", headline))


def on_main(group: Group, what: str, function: Callable[[], T], remedy: str = SAME_ORDER) -> T:
    """Call `function` on rank 0 alone. All ranks get its small result, or its error."""
    call = Call(what, remedy=remedy)
    payload = b""
    if group.is_main:
        with shared_errors(group, call):
            payload = pickle.dumps(function())
    return pickle.loads(handshake(group, call, payload)[0])


def on_each(group: Group, what: str, function: Callable[[], T]) -> list[T]:
    """Call `function` on every rank. All get each rank's small result, or the error of any."""
    call = Call(what)
    with shared_errors(group, call):
        result = function()
    return all_gather_values(group, call, result)


def require_same(group: Group, call: Call, values: Mapping[str, object], remedy: str = "") -> None:
    """Raise on all ranks unless they pass equal small values. Each stands under the words for its being different."""
    everyone = all_gather_values(group, call, values)
    for problem in everyone[0]:
        require_equal(group, call, problem, {rank: own.get(problem) for rank, own in enumerate(everyone)}, remedy)


def require_equal(group: Group, call: Call, problem: str, values: Mapping[int, object], remedy: str = "") -> None:
    """Raise unless these values by rank, which all ranks hold already, are equal."""
    first = next(iter(values.values()), None)
    if any(value != first for value in values.values()):
        table = rank_table({group.members[rank]: str(value) for rank, value in values.items()})
        raise InputError(f"{call.label}: {problem}.\n{table}\n{remedy}".rstrip())


@functools.lru_cache(maxsize=4096)
def _signature(what: str, identity: str) -> bytes:
    return hashlib.blake2b(f"{what}\0{identity}".encode(errors="replace"), digest_size=8).digest()


def _swap(group: Group, call: Call, payload: bytes, purpose: Purpose) -> _Round:
    """Make one round of messages. Then launch what all ranks hold, so that they launch it at the same point."""
    header = _HEADER.pack(
        _signature(call.what, call.identity),
        call.layer_number,
        call.layers_built,
        hashed(threading.current_thread().name),
        purpose,
        len(payload),
        len(group.held),
        group.raw_nccl_launches(),
    )
    with profiled_as("trainkit: handshake"):
        messages = group.swap_messages(call, header + payload if len(payload) <= room(group) else header)
    distinct = []
    if messages[:, : _HEADER.size].tobytes() != header * group.size:
        distinct = [Header(*fields) for fields in set(map(_HEADER.unpack_from, messages))]
    group.launches_match = not distinct or len({each.launched for each in distinct}) == 1
    if group.held:
        for _ in range(min((each.held for each in distinct), default=len(group.held))):
            launch = group.held.pop(0)
            launch()
    return _Round(messages, distinct)


def _meet(group: Group, call: Call, payload: bytes, purpose: Purpose) -> _Round:
    """Swap messages until every rank is in a call."""
    while True:
        met = _swap(group, call, payload, purpose)
        if not met.distinct or all(header.purpose != Purpose.PASSING for header in met.distinct):
            return met


def _match(headers: list[Header]) -> bool:
    if any(header.purpose == Purpose.ABANDON for header in headers):
        return True
    if len({header.signature for header in headers}) > 1:
        return False
    numbers_compare = len({header.layers_built for header in headers}) == 1
    return not numbers_compare or len({header.layer_number for header in headers}) == 1


def _mediate_or_raise(group: Group, call: Call) -> None:
    calls, can_mediate = zip(*unchecked_values(group, call, (call, group.mediator is not None)))
    if not (group.mediator and all(can_mediate) and group.mediator(call)):
        raise RankMismatch(mismatch_report(dict(zip(group.members, calls)), context.step, group.label))


def unchecked_values(group: Group, call: Call, value: T) -> list[T]:
    """Give every rank's value, in a further round that all have agreed on. A message holds only hashes."""
    mine = pickle.dumps(value)
    met = _meet(group, call, mine, Purpose.CALL)
    return [pickle.loads(payload) for payload in _payloads(group, call, mine, met)]


def _refuse_crossed_threads(group: Group, call: Call) -> None:
    """Raise if one rank's calling thread is a bystander on another. Their names alone may differ harmlessly."""
    caller = threading.current_thread()
    bystanders = [thread.name for thread in threading.enumerate() if thread is not caller]
    callers, everyones_bystanders = zip(*unchecked_values(group, call, (caller.name, bystanders)))
    if set(callers) & set().union(*everyones_bystanders):
        table = rank_table({rank: f"{call.what} in the thread {name}" for rank, name in zip(group.members, callers)})
        raise RankMismatch(f"the ranks are in collectives of different threads.\n{table}\n{ONE_THREAD}")


def _payloads(group: Group, call: Call, mine: bytes, met: _Round) -> list[bytes]:
    """Give the payloads in the messages. If one didn't fit, all come in a second round."""
    lengths = [header.length for header in met.headers()] if met.distinct else [len(mine)] * group.size
    if max(lengths) > room(group):
        return [bytes(payload) for payload in group.all_gather_bytes(call, mine, lengths)]
    rows = met.messages.tobytes()
    starts = range(_HEADER.size, len(rows) + 1, met.messages.shape[1])
    return [rows[start : start + length] for start, length in zip(starts, lengths)]


def _report(group: Group, call: Call, failure: _Failure) -> None:
    if not group.shares_failures:
        raise _shared_error(group, call, {group.rank: failure})
    handshake(group, call, pickle.dumps(failure), Purpose.FAILURE)


def _shared_error(group: Group, call: Call, failures: dict[int, _Failure]) -> Exception:
    """Give the error of the first rank that failed, in the name of all that failed alike."""
    first = failures[min(failures)]
    ranks = [rank for rank, failure in failures.items() if failure.text == first.text]
    message = f"{call.label} failed on {group.name_ranks(ranks)}: {first.text}"
    if first.kind is None:
        return RemoteError(message, first.headline)
    # A call without a line is one of trainkit's own, whose name would tell the user nothing.
    return first.kind(message if call.site else first.text)
