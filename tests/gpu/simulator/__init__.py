"""A simulated GPU. README.md says how it works and what it can't show.

The functions here are for code that runs on it.
"""

import ctypes
import os

# The library is preloaded into a simulated process, so its symbols are the program's own.
library = ctypes.CDLL(None)


def is_active():
    return "SIMULATED_GPUS" in os.environ


def syncs():
    """How often this process has made the host wait for the device."""
    return library.simulator_syncs()


def stall_now():
    """The default stream gets work that never finishes."""
    library.simulator_stall_now()


def stall_in_next_collective():
    library.simulator_stall_in_next_collective()


def fail():
    """From now on the device answers with an uncorrectable memory error."""
    library.simulator_fail()
