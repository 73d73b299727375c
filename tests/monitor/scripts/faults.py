"""What the three scripts share: `SCRIPT FAULT`. None of them imports trainkit."""

import hashlib
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

FAULT = sys.argv[1]
ON_GPU = torch.cuda.is_available()
groups = []


def data():
    x = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True))


def own_batches():
    """For a script that shards its data itself."""
    rank, size = dist.get_rank(), dist.get_world_size()
    positions = list(range(rank, 64, size))
    if FAULT == "batches" and rank == 1:
        positions = positions[:12]
    return torch.utils.data.DataLoader(torch.utils.data.Subset(data(), positions), 4)


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


def in_each_step(step, module, device):
    if step == 0:
        groups.extend([dist.new_group(), dist.new_group()])
    is_due = step == 2
    is_mine = is_due and dist.get_rank() == 1
    if is_mine:
        say(f"FAULT {time.time()}")
    x = torch.ones(3 + (FAULT == "sizes" and is_mine), device=device)
    dist.all_reduce(x, dist.ReduceOp.MAX if FAULT == "reduction" and is_mine else dist.ReduceOp.SUM)  # sum
    if FAULT == "operations" and is_mine:
        dist.broadcast(x, 0, group=groups[0])  # broadcast
    elif FAULT == "subgroups" and is_mine:
        dist.all_reduce(x, group=groups[1])  # second group
    dist.all_reduce(x, group=groups[0])  # first group
    if not is_mine:
        return
    if FAULT == "some ranks":
        dist.barrier()  # barrier
    if FAULT == "exception":
        raise ZeroDivisionError("a bug")  # raise
    if FAULT in ("dead", "frozen"):
        os.kill(os.getpid(), signal.SIGKILL if FAULT == "dead" else signal.SIGSTOP)
    if FAULT == "slow":
        time.sleep(30)  # sleep
    if FAULT == "replicas":
        next(module.parameters()).data.add_(0.01)


def say(text):
    print(f"{text}\n", end="", flush=True)


def finish(module):
    weights = torch.cat([parameter.detach().flatten() for parameter in module.parameters()]).tolist()
    say(f"WEIGHTS {hashlib.sha256(str(weights).encode()).hexdigest()}")
