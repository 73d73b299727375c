"""Loader workers leave the data set's own programs alone, and never make a rank wait for a batch that is lost."""

import gc
import multiprocessing
import os
import resource
import signal
import subprocess
import time

import psutil
import pytest
import torch

from tests.checkpoint.test_resume import assert_same_weights, train
from tests.ranks import on_ranks, one_warning
from trainkit import InputError, Loader


class Calls(torch.utils.data.Dataset):
    def __init__(self, function, length=4):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, position):
        return self.function(position)


def ends_a_program(_position):
    program = subprocess.Popen(["sleep", "30"])
    program.terminate()
    return program.wait(5)


def ends_a_fork(_position):
    pid = os.fork()
    if pid == 0:
        time.sleep(5)
        os._exit(0)
    os.kill(pid, signal.SIGTERM)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@pytest.mark.parametrize("function", [ends_a_program, ends_a_fork])
@on_ranks(1)
def test_a_workers_own_children_die_of_sigterm(function):
    assert [batch.tolist() for batch in Loader(Calls(function), 4, workers=1)] == [[-signal.SIGTERM] * 4]


@on_ranks(1)
def test_a_worker_outlives_a_signal_to_the_job():
    def signalled(position):
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP):
            subprocess.run(["sh", "-c", f"kill -{number.value} {os.getpid()}"], check=True)
        return position

    assert next(
        iter(Loader(Calls(signalled), 4, workers=1, shuffle=False, multiprocessing_context="fork"))
    ).tolist() == [0, 1, 2, 3]


@pytest.mark.slow
@on_ranks(1)
def test_a_worker_that_is_stuck_ends_with_its_pass():
    def stuck_after_the_first(position):
        time.sleep(1000 * position)
        return os.getpid()

    batches = iter(Loader(Calls(stuck_after_the_first), 1, workers=1, shuffle=False))
    worker = psutil.Process(next(batches).item())
    gc.disable()  # the watchdog looks at this thread's frames meanwhile, and must not keep them
    try:
        del batches
        deadline = time.monotonic() + 10
        while worker.pid in [child.pid for child in multiprocessing.active_children()]:
            assert time.monotonic() < deadline
            time.sleep(0.05)
    finally:
        gc.enable()


def large(_position):
    return torch.ones(100_000)


def unpicklable(position):
    return {"function": lambda: position}


def without_shared_memory(_worker):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))


@pytest.mark.parametrize(
    ("function", "start"),
    [(large, without_shared_memory), (unpicklable, None)],
    ids=["shared memory", "pickle"],
)
@on_ranks(1, deadline=30)
def test_a_batch_that_cannot_be_sent_is_an_error_that_names_its_samples(function, start):
    with pytest.raises(InputError, match=r"(?s)loader worker 0 can't send its batch, of the samples 0, 1: .*/dev/shm"):
        list(Loader(Calls(function), 2, workers=1, shuffle=False, worker_init_fn=start))


@on_ranks(1)
def test_the_loader_takes_dataloaders_spelling():
    pids = Calls(lambda _: os.getpid())
    read = list(Loader(pids, 2, num_workers=2, collate_fn=set, multiprocessing_context="fork"))
    assert len(set().union(*read) - {os.getpid()}) == 2
    with pytest.raises(InputError, match="one argument"):
        Loader(pids, 2, workers=1, num_workers=2)
    with pytest.raises(InputError, match="takes no sampler"):
        Loader(pids, 2, sampler=[0, 1])
    with one_warning(None):
        Loader(pids, 2, workers=1, num_workers=1, sampler=None, generator=None, prefetch_factor=4)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["forkserver", pytest.param("spawn", marks=pytest.mark.exhaustive)])
@on_ranks(1)
def test_workers_that_are_not_forked(tmp_path, method):
    train(tmp_path / "none", epochs=1)
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method(method, force=True)
    try:
        train(tmp_path / "workers", epochs=1, workers=1)
    finally:
        multiprocessing.set_start_method(before, force=True)
    assert_same_weights(tmp_path / "none", tmp_path / "workers", 0)


def of_all_kinds(position):
    image = torch.arange(24.0).view(1, 2, 3, 4) + position
    small = [image.bfloat16(), image > 3, image[0, 0, 0, 0], image[:0], image.to(memory_format=torch.channels_last)]
    return [*small, torch.full((100_000,), position)]


@on_ranks(1)
def test_a_workers_tensors_arrive_whole_whether_they_are_small_or_large():
    for position, (sample,) in enumerate(Loader(Calls(of_all_kinds), 1, workers=1, shuffle=False, collate=list)):
        for arrived, sent in zip(sample, of_all_kinds(position), strict=True):
            assert arrived.dtype == sent.dtype and arrived.equal(sent) and arrived.stride() == sent.stride()
            arrived.zero_()
