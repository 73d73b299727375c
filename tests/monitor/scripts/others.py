"""More ways to use torch.distributed, sound and not: `others.py NAME`."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def sound():
    """Ranks may differ in all of these ways."""
    from torch.distributed.fsdp import fully_shard

    rank = dist.get_rank()
    pair = dist.new_group([0, 2])
    dist.all_reduce(torch.ones((6,) if rank else (2, 3)))
    if rank == 1:
        dist.broadcast(torch.ones(2), 1)
    else:
        dist.broadcast(torch.empty(2), 1)
        dist.all_reduce(torch.ones(1), group=pair)
    dist.all_gather_object([None] * 3, "x" * 100 * rank)
    dist.gather_object([1] * rank, [None] * 3 if rank == 0 else None)
    dist.scatter(torch.empty(2), [torch.ones(2)] * 3 if rank == 0 else None)
    dist.all_to_all_single(torch.empty(6), torch.ones(3 * rank + 3), [1, 2, 3], [rank + 1] * 3)
    if rank:
        dist.send(torch.ones(1), 0)
    else:
        for _ in range(2):
            dist.recv(torch.empty(1))
    open_one = dist.all_reduce(torch.ones(1), async_op=True)
    time.sleep(3 * (rank == 2))
    dist.barrier()
    open_one.wait()

    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        with model.join():
            for _ in range(2 + rank):
                model(torch.randn(3, 2)).sum().backward()
                optimizer.step()
    fully_shard(torch.nn.Linear(3, 3))(torch.ones(3)).sum().backward()
    if rank != 1:  # which is the first to leave
        time.sleep(1.5)
        dist.all_reduce(torch.ones(1), group=pair)
        dist.destroy_process_group()


def sharded_branch():
    from torch.distributed.fsdp import fully_shard

    blocks = [fully_shard(torch.nn.Linear(4, size)) for size in (4, 6)]
    if dist.get_rank():
        blocks[0](torch.ones(4))
    else:
        blocks[1](torch.ones(4))


def both_receive():
    dist.recv(torch.empty(1), 1 - dist.get_rank())


def group_on_one_rank():
    if dist.get_rank() == 0:
        dist.new_group([0, 1])
    dist.barrier()


def short_broadcast():
    """gloo fills the start of the larger tensor, and says nothing."""
    dist.broadcast(torch.ones(2 + dist.get_rank()), 0)


def other_reductions():
    reduction = dist.ReduceOp.MAX if dist.get_rank() else dist.ReduceOp.SUM
    dist.reduce_scatter_tensor(torch.empty(1), torch.ones(2), reduction)


def early_exit():
    if dist.get_rank() == 0:
        sys.exit()
    time.sleep(float(sys.argv[2]))
    dist.barrier()


def spawned(rank, name):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    globals()[name]()


if __name__ == "__main__":
    if os.environ.get("APART"):  # as if on several machines
        import socket

        socket.gethostname = lambda: f"machine {os.environ['RANK']}"
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        globals()[sys.argv[1]]()
    else:
        torch.multiprocessing.spawn(spawned, (sys.argv[1],), 2)
