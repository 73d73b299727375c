"""Sets signal handlers for this process alone, so that a child which it forks behaves as it would without them.

A pool's worker, for example, must still die of SIGTERM, also if that comes in the moment after the fork. So the signals
are blocked during a fork, until the child has the earlier handlers back. A child that runs another program loses its
handlers anyway.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterable
from typing import Any

_replaced: dict[int, Any] = {}  # the handlers that ours stand in for
_forking = threading.local()


def handle(numbers: Iterable[int], handler: Callable[[int, Any], object]) -> None:
    """Set the handler for these signals, until `restore`. Only the main thread may call it."""
    for number in numbers:
        _replaced.setdefault(number, signal.signal(number, handler))


def restore(on_sigterm: Any = signal.SIG_DFL) -> None:
    """Put the earlier handlers back. If SIGTERM had none, it gets this one."""
    while _replaced:
        number, before = _replaced.popitem()
        default = on_sigterm if number == signal.SIGTERM else signal.SIG_DFL
        signal.signal(number, before or default)  # None is one that Python didn't set, and SIG_DFL is 0


def _before_a_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_replaced))


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_the_child() -> None:
    if _replaced:
        signal.set_wakeup_fd(-1)
        restore()
    _unblock()


os.register_at_fork(before=_before_a_fork, after_in_parent=_unblock, after_in_child=_in_the_child)
