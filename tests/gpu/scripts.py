"""Jobs whose simulated device goes wrong, to be started by torchrun: `-m tests.gpu.scripts NAME`."""

import sys
import threading

import torch
import torch.distributed as dist

import trainkit
from tests.gpu import simulator
from tests.toy import Toy, announce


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


def stall_before_batchnorm():
    is_last, x = connected(timeout=4)
    layer = trainkit.sync_batchnorm(torch.nn.BatchNorm1d(2)).to(x.device)
    if is_last:
        simulator.stall_now()
    layer(x.view(2, 2))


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


MIB = 2**20


def limit_memory(mebibytes):
    torch.cuda.set_per_process_memory_fraction(mebibytes * MIB / torch.cuda.mem_get_info()[1])


class Gathers(Toy):
    """Rank 1 has room for its own rows, and not for both ranks'."""

    def loss(self, model, batch):
        if self.global_step == 2:
            if trainkit.init().rank == 1:
                limit_memory(100)
            announce("")
            trainkit.gather(torch.ones(60 * MIB, dtype=torch.uint8, device="cuda"))
        return super().loss(model, batch)


def run_out_of_memory_in_gather():
    trainkit.fit(Gathers(samples=40), "run", batch_size=4, accumulate="auto")


class FullCache(Toy):
    """When rank 1 fails, rank 0 has no memory left but that in its allocator's cache."""

    def model(self):
        model = super().model()
        model.kernel = torch.nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last).requires_grad_(False)
        model.register_buffer("table", torch.ones(10))
        return model

    def loss(self, model, batch):
        if self.global_step == self.at and trainkit.init().is_main:
            cached = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in [MIB] * 8 + [40 * MIB]]
            del cached
            limit_memory(torch.cuda.memory_reserved() / MIB + 0.5)
        announce("")
        return super().loss(model, batch)


def fail_beside_a_full_cache():
    trainkit.fit(FullCache(samples=40, norm=False, fault="memory", at=3), "run", batch_size=4)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
