"""Tells NCCL to run the kernels of two communicators in the order of their launch, without which they can deadlock.

NCCL reads the variable once, when the process makes its first communicator. Lightning or the script may do that before
they call trainkit, so it is set when trainkit is imported. A value that the user has set stays.
"""

import os

from trainkit import compat

_VARIABLE = "NCCL_LAUNCH_ORDER_IMPLICIT"
TOO_LATE = (
    "trainkit was imported after the process group was made, so it can't use NCCL safely beside it. Its "
    f"collectives go through the CPU, which is slower. Import trainkit first, or start the job with {_VARIABLE}=1."
)

IS_SET_IN_TIME = _VARIABLE in os.environ or not compat.uses_nccl()
os.environ.setdefault(_VARIABLE, "1")
