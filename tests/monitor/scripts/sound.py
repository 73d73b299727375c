"""What real training scripts do, all of which plain torch finishes: `sound.py NAME [init]`.

With `init`, trainkit.init() makes the process group. Lines that begin with RESULT must not depend on that, or on watch.
"""

import asyncio
import concurrent.futures
import contextlib
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

FORK = multiprocessing.get_context("fork")


def say(*values):
    print(f"RESULT {os.environ['RANK']} {values}\n", end="", flush=True)


def join():
    if sys.argv[2:] == ["init"]:
        import trainkit

        trainkit.init()
    else:
        dist.init_process_group("gloo")


def train():
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(3, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    data = torch.arange(24.0).view(8, 3).sin() + dist.get_rank()
    for batch in torch.utils.data.DataLoader(data, 2, num_workers=1, multiprocessing_context=FORK):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    say(model.module.weight.tolist())


def children():
    join()
    for _ in range(10):
        with FORK.Pool(4, maxtasksperchild=1) as pool:
            total = sum(pool.map(abs, range(-4, 4)))
        child = FORK.Process(target=time.sleep, args=(30,))
        child.start()
        child.terminate()
        child.join()
        say(total, child.exitcode)
        dist.barrier()
    failing = FORK.Process(target=sys.exit, args=(3,))
    failing.start()
    failing.join()
    with concurrent.futures.ProcessPoolExecutor(2, FORK) as executor:
        say(failing.exitcode, list(executor.map(abs, [-1, -2])))

    decoder = subprocess.Popen(["yes"], stdout=subprocess.PIPE)  # as ffmpeg is used: read a little, and end it
    frame = decoder.stdout.read(4)
    decoder.terminate()
    say(frame, decoder.wait(5), subprocess.check_output(["grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"]))
    train()


def overlapped_sends():
    join()
    rank, received = dist.get_rank(), torch.zeros(1)
    request = dist.irecv(received, 1 - rank)
    time.sleep(5)  # until request.wait()
    dist.send(torch.tensor([rank + 1.0]), 1 - rank)
    request.wait()
    say(received.item())
    train()


def background_threads():
    """Each main thread waits for what a thread of the other rank sends later."""
    join()
    rank, received = dist.get_rank(), torch.zeros(1)
    own = dist.new_group()

    def report():
        dist.all_reduce(torch.ones(1), group=own)
        time.sleep(4)
        dist.send(torch.tensor([rank + 1.0]), 1 - rank, group=own)

    thread = threading.Thread(target=report)
    thread.start()
    dist.recv(received, 1 - rank, group=own)
    thread.join()
    say(received.item())
    train()


def own_handlers():
    caught = []
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGALRM):
        signal.signal(number, lambda number, _: caught.append(number))
    join()
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGALRM):
        os.kill(os.getpid(), number)
        dist.barrier()
    with contextlib.suppress(KeyboardInterrupt):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.raise_signal(signal.SIGINT)
        caught.append("no KeyboardInterrupt")

    async def wait_for_a_signal():
        event = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, event.set)
        os.kill(os.getpid(), signal.SIGHUP)
        return await asyncio.wait_for(event.wait(), 10)

    say(caught, asyncio.run(wait_for_a_signal()))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    train()


def groups_in_turn():
    join()
    for _ in range(3):
        group = dist.new_group([0, 1])
        total = torch.ones(1)
        dist.all_reduce(total, group=group)
        dist.destroy_process_group(group)
        say(total.item())
    train()
    dist.destroy_process_group()
    time.sleep(2 * int(os.environ["RANK"]))  # as a rank that goes on alone
    say("alone")


def fold(rank):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "2"}
    for _ in range(3):
        join()
        total = torch.ones(1)
        dist.all_reduce(total)
        child = FORK.Process(target=gc.collect)  # as a loader worker may, with whatever an earlier fold has left
        child.start()
        child.join()
        say(total.item(), child.exitcode)
        dist.barrier()
        dist.destroy_process_group()
        time.sleep(0.5 * rank)  # or plain torch may meet the store that is closing


def folds():
    torch.multiprocessing.spawn(fold, nprocs=2)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
