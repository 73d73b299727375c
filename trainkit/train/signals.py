"""Signals that ask a run to save and stop, and how its process then ends."""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from trainkit.comm import failure, launcher
from trainkit.comm.calls import Call
from trainkit.comm.exchange import exchange_values
from trainkit.comm.group import Group
from trainkit.errors import name_ranks

log = logging.getLogger("trainkit")
REQUESTS = (signal.SIGTERM, signal.SIGUSR1)  # a scheduler's, after which the job has done as it was asked
INTERRUPTIONS = (signal.SIGINT, signal.SIGHUP)
TRY_AGAIN = 75  # EX_TEMPFAIL
ECHO = 0.2  # seconds within which a second signal is the same Ctrl-C, by way of torchrun
_replaced: dict[int, Any] = {}  # the handlers that ours stand in for


def _restore_handlers() -> None:
    while _replaced:
        signal.signal(*_replaced.popitem())


def _after_a_fork() -> None:
    """A child, such as one of a pool that Recipe.score starts, must still die of SIGTERM."""
    if _replaced:
        signal.set_wakeup_fd(-1)
        _restore_handlers()


os.register_at_fork(after_in_child=_after_a_fork)


class Signals:
    """The handler only takes note, so it never waits for a dead peer. The ranks agree at the end of a step."""

    def __init__(self) -> None:
        self.received: int | None = None  # by this rank
        self.must_end = False  # since some rank has received one
        self._interruption: int | None = None
        self._exit_code = 0

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # no other may set a handler
                wanted = [number for number in INTERRUPTIONS if signal.getsignal(number) != signal.SIG_IGN]  # nohup
                for number in [*REQUESTS, *wanted]:
                    _replaced[number] = signal.signal(number, self._note)
                stack.callback(_restore_handlers)
                stack.enter_context(_ending_at_a_second_ctrl_c())
            yield

    def _note(self, number: int, _frame: object) -> None:
        self.received = self.received or number

    def agree_on_the_end(self, group: Group) -> None:
        """After the run is saved. Every rank must call it.

        torchrun passes its own SIGTERM on to all of its ranks. If only some machines are taken away so, the other
        torchruns would take an exit code of 0 for the job's end, but they restart their ranks after a failure.
        """
        everyone = exchange_values(group, Call("the end of the job"), (launcher.torchrun_agent(), self.received))
        self.must_end = any(number for _, number in everyone)
        self._interruption = next((number for _, number in everyone if number in INTERRUPTIONS), None)
        staying = {agent for agent, number in everyone if number != signal.SIGTERM}
        leaving = [rank for rank, (agent, _) in enumerate(everyone) if agent not in staying]
        if leaving and staying and launcher.torchrun_would_restart():
            log.info(f"The machine of {name_ranks(leaving)} is leaving the job. torchrun starts the others again.")
            self._exit_code = 0 if group.rank in leaving else TRY_AGAIN

    def end(self) -> NoReturn:
        """Outside `catching`. An interruption now takes the course that it would have taken at once."""
        if self._interruption is None:
            raise SystemExit(self._exit_code)
        signal.raise_signal(self._interruption)
        raise SystemExit(128 + self._interruption)


@contextlib.contextmanager
def _ending_at_a_second_ctrl_c() -> Iterator[None]:
    """A thread listens, since Python's handlers don't run while the main thread is in a collective or a kernel."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    before = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    threading.Thread(target=_listen, args=(reading,), name="trainkit-signals", daemon=True).start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        os.write(writing, b"\0")  # a forked worker may still hold the pipe open
        os.close(writing)


def _listen(pipe: int) -> None:
    first_at = None
    with open(pipe, "rb", buffering=0) as numbers:
        for (number,) in iter(lambda: numbers.read(1), b"\0"):
            if first_at is None and number == signal.SIGINT:
                first_at = time.monotonic()
                log.info("Interrupted: saving after this step. Press Ctrl-C again to stop at once.")
            # torchrun passes a second Ctrl-C on as SIGTERM.
            elif first_at and number in (signal.SIGINT, signal.SIGTERM) and time.monotonic() - first_at > ECHO:
                failure.leave(128 + signal.SIGINT)
