"""Opens gloo's sockets, and finds out where they listen, so that a failure to connect can name both addresses."""

import contextlib
import os
import socket
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist

from trainkit.errors import InputError

CHOOSE_INTERFACE = (
    "Set GLOO_SOCKET_IFNAME on every machine to the interface that reaches the others, such as eth0 (`ip address` "
    "lists them), and let TCP between the machines through any firewall. Without that variable gloo listens where the "
    "host's name resolves to, or else on loopback."
)
FOREVER = timedelta(days=30)  # the watchdog keeps the time


def machine_id() -> str:
    """Identify the processes that can see each other. Containers and cloned machines may share a host name."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        parts += [boot.read().strip(), os.readlink("/proc/self/ns/pid")]
    return "/".join(parts)


@contextlib.contextmanager
def batch_scheduled_threads() -> Iterator[None]:
    """Keep the threads that start in here from preempting others when they wake.

    gloo's network thread spins on a lock that the sending thread holds. Where it has taken that thread's
    core, both lose a time slice, which makes a small handshake several times slower on busy cores.
    """
    changed = False
    with contextlib.suppress(AttributeError, OSError):  # Linux only
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


@contextlib.contextmanager
def lazy_connections() -> Iterator[None]:
    """Have a gloo group made in here connect two ranks when they first talk, unless the user says otherwise."""
    if "TORCH_GLOO_LAZY_INIT" in os.environ:
        yield
        return
    os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
    try:
        yield
    finally:
        del os.environ["TORCH_GLOO_LAZY_INIT"]


def listen(store: dist.Store, rank: int, size: int) -> tuple[dist.ProcessGroupGloo, str]:
    """Make a gloo group with no connection yet, and the words that say where this rank listens."""
    host = socket.gethostname()
    before = _listening()
    try:
        with batch_scheduled_threads(), lazy_connections():
            gloo = dist.ProcessGroupGloo(store, rank, size, FOREVER)
    except RuntimeError as error:
        raise InputError(f"rank {rank} on host {host} can't join the network: {error}\n{CHOOSE_INTERFACE}") from None
    addresses = " and ".join(sorted(_listening() - before)) or "an unknown address"
    return gloo, f"on host {host} at {addresses}"


def _listening() -> set[str]:
    """List the addresses that this process listens at, since gloo doesn't tell which it chose."""
    import psutil

    try:
        sockets = psutil.Process().net_connections("tcp")
    except (psutil.Error, OSError):
        return set()
    return {f"{each.laddr.ip}:{each.laddr.port}" for each in sockets if each.status == psutil.CONN_LISTEN}
