"""Signals that ask a run to save and stop, and the code that it then exits with."""

import contextlib
import logging
import signal
import threading
from collections.abc import Iterator

from trainkit.comm import launcher
from trainkit.comm.calls import Call
from trainkit.comm.exchange import exchange_values
from trainkit.comm.group import Group
from trainkit.errors import name_ranks

log = logging.getLogger("trainkit")
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
TRY_AGAIN = 75  # EX_TEMPFAIL


class Signals:
    """The handler only takes note, so it never waits for a dead peer. The ranks agree at the end of a step."""

    def __init__(self) -> None:
        self.received: int | None = None  # by this rank

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # no other may set a handler
                for number in STOP_SIGNALS:
                    stack.callback(signal.signal, number, signal.signal(number, self._note))
            yield

    def _note(self, number: int, _frame: object) -> None:
        self.received = number

    def exit_code(self, group: Group) -> int:
        """After the run is saved. Every rank must call it.

        It is 0, unless only some of the job's machines are being taken away. torchrun passes its own SIGTERM on to
        all of its ranks. The other torchruns would take a 0 for the job's end, but restart their ranks after a failure.
        """
        own = (launcher.torchrun_agent(), self.received == signal.SIGTERM)
        everyone = exchange_values(group, Call("the end of the job"), own)
        staying = {agent for agent, is_terminated in everyone if not is_terminated}
        leaving = [rank for rank, (agent, _) in enumerate(everyone) if agent not in staying]
        if not (leaving and staying and launcher.torchrun_would_restart()):
            return 0
        log.info(f"The machine of {name_ranks(leaving)} is leaving the job. torchrun starts the others again.")
        return 0 if group.rank in leaving else TRY_AGAIN
