"""A last look round before SIGTERM ends a rank. torchrun sends it as soon as another rank has died.

Python's own handlers don't run while the main thread is in a collective. faulthandler's does, and wakes a thread by
writing to a pipe. A program that has a handler of its own, or sets one later, keeps that.
"""

import faulthandler
import os
import signal
import threading
from collections.abc import Callable

_last_look: Callable[[], None] | None = None
_is_listening = False


def before_dying(last_look: Callable[[], None] | None) -> None:
    global _last_look, _is_listening
    _last_look = last_look
    if _is_listening or last_look is None or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return
    _is_listening = True
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    faulthandler.register(signal.SIGTERM, writing)
    threading.Thread(target=_listen, args=(reading,), name="trainkit-sigterm", daemon=True).start()


def _listen(pipe: int) -> None:
    os.read(pipe, 1)
    try:
        if _last_look is not None:
            _last_look()
    finally:
        faulthandler.unregister(signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGTERM)


def _after_a_fork() -> None:
    global _is_listening
    if _is_listening and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        faulthandler.unregister(signal.SIGTERM)
    _is_listening = False


os.register_at_fork(after_in_child=_after_a_fork)
