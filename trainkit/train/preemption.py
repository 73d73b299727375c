"""Saves a run before it ends for a signal: a scheduler's SIGTERM or SIGUSR1, or Ctrl-C.

A handler can't save, since the other ranks may be in the middle of a collective. So it only takes note. The ranks learn
of it with the step's result, save together, and then end in the way that the signal calls for.
"""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from trainkit import world
from trainkit.comm import launcher
from trainkit.comm.calls import Call
from trainkit.comm.group import Group
from trainkit.comm.handshake import all_gather_values
from trainkit.errors import name_ranks
from trainkit.monitor import shutdown, signals
from trainkit.train.requeue import requeue

log = logging.getLogger("trainkit")
REQUESTS = (signal.SIGTERM, signal.SIGUSR1)  # a scheduler's, after which the job has done as it was asked
INTERRUPTIONS = (signal.SIGINT, signal.SIGHUP)
IF_KILLED = "If the job is killed before it says that it has saved, it resumes from its last checkpoint."
TRY_AGAIN = 75  # EX_TEMPFAIL
ECHO = 0.2  # seconds within which a second signal is the same Ctrl-C, by way of torchrun


class Preemption:
    def __init__(self, requeues: bool) -> None:
        self.requeues = requeues  # this rank, after a scheduler's signal
        self.received: int | None = None  # by this rank
        self.must_end = False  # since some rank has received one
        self._interruption: int | None = None
        self._exit_code = 0
        self._is_elastic = False  # the job goes on without some machine

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # no other may set a handler
                wanted = [number for number in INTERRUPTIONS if signal.getsignal(number) != signal.SIG_IGN]  # nohup
                signals.handle([*REQUESTS, *wanted], self._note)
                stack.push(_restore_handlers)
                stack.enter_context(_listening(self._note))
            yield

    def _note(self, number: int, _frame: object = None) -> None:
        if signal.getsignal(number) == self._note:  # the thread also hears of signals that the program handles
            self.received = self.received or number

    def agree_on_the_end(self, group: Group) -> None:
        """Decide how the saved job ends. Every rank must call it.

        torchrun passes its own SIGTERM on to all of its ranks. If only some machines are taken away so, the other
        torchruns would take an exit code of 0 for the job's end, but they restart their ranks after a failure.
        """
        everyone = all_gather_values(group, Call("the end of the job"), (launcher.torchrun_agent(), self.received))
        self.must_end = any(number for _, number in everyone)
        self._interruption = next((number for _, number in everyone if number in INTERRUPTIONS), None)
        staying = {agent for agent, number in everyone if number != signal.SIGTERM}
        leaving = [rank for rank, (agent, _) in enumerate(everyone) if agent not in staying]
        if leaving and staying and launcher.torchrun_would_restart():
            log.info(f"The machine of {name_ranks(leaving)} is leaving the job. torchrun starts the others again.")
            self._is_elastic = True
            self._exit_code = 0 if group.rank in leaving else TRY_AGAIN

    def end(self) -> NoReturn:
        """End the process, outside `catching`. An interruption takes the course that it would have taken at once."""
        if self._interruption is None:
            if self.requeues and not self._is_elastic:
                requeue()
            raise SystemExit(self._exit_code)
        signal.raise_signal(self._interruption)
        raise SystemExit(128 + self._interruption)


def _restore_handlers(_kind: object, error: BaseException | None, _frames: object) -> None:
    """Restore the signals' handlers. After a rank's death, torchrun's SIGTERM mustn't come before the report."""
    if error is None or world.current().size == 1 or not shutdown.tells_of_a_lost_peer(error):
        signals.restore()
    else:
        signals.restore(on_sigterm=lambda *_: shutdown.in_progress.locked() or world.stop(error))


@contextlib.contextmanager
def _listening(note: Callable[[int], None]) -> Iterator[None]:
    """Hear signals in a thread too, since Python's handlers don't run during a collective or a kernel.

    It ends the process at a second Ctrl-C.
    """
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    before = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    threading.Thread(target=_listen, args=(reading, note), name="trainkit-signals", daemon=True).start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        os.write(writing, b"\0")  # a forked worker may still hold the pipe open
        os.close(writing)


def _listen(pipe: int, note: Callable[[int], None]) -> None:
    first_at = None
    was_asked = False
    with open(pipe, "rb", buffering=0) as numbers:
        for (number,) in iter(lambda: numbers.read(1), b"\0"):
            note(number)
            if number in REQUESTS and not was_asked and first_at is None:
                was_asked = True
                log.info(f"{signal.Signals(number).name}: saving after this step. {IF_KILLED}")
            if first_at is None and number == signal.SIGINT:
                first_at = time.monotonic()
                log.info("Interrupted: saving after this step. Press Ctrl-C again to stop at once.")
            # torchrun passes a second Ctrl-C on as SIGTERM.
            elif first_at and number in (signal.SIGINT, signal.SIGTERM) and time.monotonic() - first_at > ECHO:
                shutdown.exit_now(128 + signal.SIGINT)
