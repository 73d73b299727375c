"""Users' own loops that go wrong, to be started by torchrun: `-m tests.monitor.own_loops NAME`."""

import itertools
import os
import sys
import threading
import time
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import trainkit
from tests.toy import announce
from trainkit.comm import all_gather, notices
from trainkit.monitor import watchdog


def left_out_of_the_loss():
    rank = trainkit.init().rank
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    output = model(torch.ones(2, 2))
    joined = trainkit.gather(output)
    announce("")
    (output if rank else joined).sum().backward()


def one_step_more():
    rank = trainkit.init().rank
    for _ in range(2 + (rank == 0)):
        trainkit.all_reduce(torch.ones(1))
        announce("")


def barrier_against_ddp():
    rank = trainkit.init().rank
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2, 2)).sum()
    announce("")
    if rank == 0:
        dist.barrier()
    loss.backward()


def raw_sizes():
    rank = trainkit.init().rank
    announce("")
    dist.all_reduce(torch.ones(2 + rank))


def slow_download():
    watchdog.NOTICE = 2.0
    rank = trainkit.init().rank
    with trainkit.main_first():
        time.sleep(4 * (rank == 0))
    if rank == 0:
        time.sleep(4)  # and now the others wait in a collective that isn't ours
    dist.barrier()
    print("went on", trainkit.gather([rank]))


def all_asleep():
    trainkit.init(timeout=3)
    time.sleep(7)
    print(f"went on {trainkit.all_reduce(torch.ones(1)).item()}\n", end="")


class Blocks(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, position):
        time.sleep(float(sys.argv[2]) * (position in (4, 6)))
        return position


def workers_block():
    watchdog.NOTICE = 1.0
    trainkit.init(timeout=4)
    announce("")
    for batch in trainkit.Loader(Blocks(), 4, workers=1, shuffle=False):
        trainkit.gather(batch)


def both_wait_long():
    rank = trainkit.init().rank
    announce("")
    dist.irecv(torch.ones(1), 1 - rank).wait(timedelta(minutes=30))


def both_receive_beside_a_busy_thread():
    rank = trainkit.init().rank
    threading.Thread(target=lambda: any(time.time() < 0 for _ in itertools.count()), daemon=True).start()
    announce("")
    dist.recv(torch.ones(1), 1 - rank)


def watchdog_fails():
    world = trainkit.init()
    trainkit.world.monitor().desync.check = lambda: 1 / 0
    time.sleep(1.5)
    dist.broadcast(torch.ones(2), 0)
    dist.broadcast(torch.ones(2 + world.rank), 0)  # which a watchdog would have to report, and gloo lets pass
    print("went on\n", end="")


def warning_on_one_rank():
    """Rank 1 alone meets the first cause, and all meet the second."""
    rank = trainkit.init().rank
    if rank == 1:
        time.sleep(float(sys.argv[2]))
        notices.warn_once("of one rank")
    notices.warn_once("of all ranks")
    if rank == 0:
        time.sleep(1)


def own_excepthook():
    sys.excepthook = lambda kind, error, frames: print(f"reported {error}", flush=True)
    rank = trainkit.init().rank
    if rank == 1:
        raise ZeroDivisionError("a bug")
    time.sleep(30)


def endless_timeout():
    trainkit.init(timeout=1e30)
    dist.barrier()
    print(f"met {trainkit.all_reduce(torch.ones(1)).item()}\n", end="")


def foreign_group():
    """Lightning and Accelerate make the process group, and trainkit.init() is never called."""
    if sys.argv[2] == "fabric":
        from lightning_fabric import Fabric

        Fabric(accelerator="cpu", devices=2, strategy="ddp").launch()
    else:
        from accelerate import Accelerator

        Accelerator(cpu=True)
    rank = int(os.environ["RANK"])
    x = torch.ones(1 + rank, requires_grad=True)
    joined = trainkit.gather({"x": x, "names": [f"r{rank}"]})
    trainkit.Mean(joined["x"].sum(), 1).reduce().backward()
    print(f"{joined['names']} {x.grad.tolist()}\n", end="")


def count_connections():
    """With messages as small as a large job's, so that a payload takes the second round."""
    all_gather.message_size = lambda ranks: 512
    world = trainkit.init()

    def connections():
        store = int(os.environ["MASTER_PORT"])
        own = psutil.Process().net_connections("tcp")
        return sum(each.status == psutil.CONN_ESTABLISHED and each.raddr.port != store for each in own)

    assert trainkit.all_gather_object("x" * 1000 * world.rank) == ["x" * 1000 * rank for rank in range(world.size)]
    before = connections()
    trainkit.barrier()
    assert len(trainkit.gather(torch.ones(1000))) == 1000 * world.size
    counts = trainkit.all_gather_object((before, connections()))
    if world.is_main:
        print("connections", set(counts))


def meet():
    world = trainkit.init()
    print(f"met {trainkit.gather([world.rank])}\n", end="")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
