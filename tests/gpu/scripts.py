"""Jobs whose simulated device goes wrong, to be started by torchrun: `-m tests.gpu.scripts NAME`."""

import sys
import threading

import torch
import torch.distributed as dist

import trainkit
from tests.gpu import simulator
from tests.toy import announce


def connected(timeout):
    world = trainkit.init(timeout=timeout)
    x = torch.ones(4, device=world.device)
    trainkit.all_reduce(x).tolist()
    dist.all_reduce(x)
    x[0].item()
    announce("")
    return world.rank == world.size - 1, x


def stall_in_our_collective():
    is_last, x = connected(timeout=12)
    if is_last:
        simulator.stall_in_next_collective()
    total = trainkit.all_reduce(x, name="stalled")
    print(total[0].item())


def stall_in_a_raw_collective():
    is_last, x = connected(timeout=4)
    if is_last:
        simulator.stall_in_next_collective()
    dist.all_reduce(x)
    print(x[0].item())


def stall_in_a_kernel():
    is_last, x = connected(timeout=4)
    if is_last:
        simulator.stall_now()
    x[0].item()
    trainkit.barrier()


def stall_at_the_end():
    _, x = connected(timeout=4)
    simulator.stall_in_next_collective()
    dist.all_reduce(x)


def fail_while_the_host_waits():
    is_last, x = connected(timeout=600)
    if is_last:
        simulator.stall_now()
        threading.Timer(0.5, simulator.fail).start()
    x[0].item()
    trainkit.barrier()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
