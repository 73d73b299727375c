"""Passes a scheduler's signal on to the ranks of a training job, and waits for as long as they need to save.

torchrun would kill them after 30 s, and then report the signal as a failure, however well they had ended.
"""

import contextlib
import os
import signal
import sys
import time

import psutil
from torch.distributed.elastic.multiprocessing.api import SignalException

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
ECHO = 2.0  # seconds within which another signal is the same one, by another way


class SignalRelay:
    """Handles the signals, and then ends as torchrun's handler does, so that an elastic job's other machines go on."""

    def __init__(self) -> None:
        self.exit_code: int | None = None  # of the ranks, once they have all ended after a signal
        self._first_at: float | None = None
        for number in SIGNALS:
            signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, _frame: object) -> None:
        if self._first_at is None:
            self._first_at = time.monotonic()
            ranks = psutil.Process().children()
            for rank in ranks:
                with contextlib.suppress(psutil.NoSuchProcess):
                    rank.send_signal(number)
            exit_codes = [_exit_code(rank.pid) for rank in ranks]
            self.exit_code = next(filter(None, exit_codes), 0) if ranks else None
        elif time.monotonic() - self._first_at < ECHO or number == signal.SIGUSR1 or self.exit_code is not None:
            return
        else:
            print(
                "trainkit: a second signal has come, so the ranks have 30 s left. Unless the run says that it has "
                "saved, the steps since its last checkpoint are lost. Then ask for more notice: --signal=USR1@SECONDS",
                file=sys.stderr,
                flush=True,
            )
        raise SignalException(f"signal {number}", signal.Signals(number))


def _exit_code(pid: int) -> int:
    """Wait for a process and give its exit code, but leave it for torchrun to collect."""
    try:
        ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    except ChildProcessError:
        return 0
    assert ended is not None
    return ended.si_status if ended.si_code == os.CLD_EXITED else 128 + ended.si_status
