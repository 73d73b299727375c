"""Skipped without a GPU. With one, two ranks share it through gloo; with two, they use NCCL."""

import pytest
import torch
import torch.distributed as dist

import trainkit
from tests.nn.test_batchnorm import OPTIONS, SHAPES, compare
from tests.ranks import metrics, on_ranks
from tests.toy import Toy
from tests.train.test_loop import ADAMW, CASES, check
from trainkit.run import main

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.mark.parametrize("ranks", [1, 2, pytest.param(-2, marks=two_gpus, id="2 on one GPU")])
def test_cuda_tensors_through_every_collective(ranks):
    on_ranks(abs(ranks), device="cuda" if ranks > 0 else "cuda:0")(every_collective)(shared=ranks < 0)


def every_collective(shared):
    world = trainkit.init()
    assert dist.get_backend() == ("gloo" if shared or world.size > torch.cuda.device_count() else "nccl")
    for length in (3, 100_000):
        every = [torch.arange(length + rank, device=world.device).double() for rank in range(world.size)]
        mine = every[world.rank].clone().requires_grad_()
        joined = trainkit.gather({"x": mine, "listed": [mine.detach().half()], "cpu": mine.detach().cpu()})
        torch.testing.assert_close(
            joined, {"x": torch.cat(every), "listed": [x.half() for x in every], "cpu": torch.cat(every).cpu()}
        )
        joined["x"].square().sum().backward()
        torch.testing.assert_close(mine.grad, 2 * world.size * mine.detach())
        torch.testing.assert_close(trainkit.gather(None if world.rank else mine.detach()), every[0])
        torch.testing.assert_close(trainkit.gather(mine, dst=0), torch.cat(every) if world.is_main else None)
        torch.testing.assert_close(trainkit.all_gather_object(mine), every)
        torch.testing.assert_close(trainkit.broadcast(mine, world.size - 1), every[-1])
        torch.testing.assert_close(trainkit.all_reduce(every[0]), every[0] * world.size)
        torch.testing.assert_close(trainkit.Mean(mine.sum(), len(mine)).reduce(), torch.cat(every).mean())
        index = torch.zeros(len(mine), dtype=torch.int64)
        assert trainkit.all_index_add(1, index, mine) == torch.cat(every).sum()
        assert trainkit.all_index_reduce(1, index, mine, "amax") == every[-1][-1]


@on_ranks(2, device="cuda")
def test_batchnorm():
    device = trainkit.init().device
    for shapes in SHAPES.values():
        for options in OPTIONS:
            compare(shapes, options, device=device)
    compare(SHAPES["images"], {}, torch.bfloat16, 0.05, device=device)
    compare(SHAPES["images"], {}, torch.float16, 0.01, device=device)


@two_gpus
@on_ranks(2, device="cuda")
def test_batchnorm_does_not_wait_for_the_device():
    layer, x = trainkit.SyncBatchNorm(8, momentum=None).cuda(), torch.randn(4, 8, 5, device="cuda", requires_grad=True)
    layer(x).sum().backward()  # NCCL connects
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert layer.num_batches_tracked == 2


@pytest.mark.parametrize("case", CASES)
@on_ranks(1, 2, device="cuda")
def test_fit_equals_plain_torch_on_the_cpu(tmp_path, case):
    arguments, settings = CASES[case]
    if "strategy" not in settings or dist.get_backend() == "nccl":  # FSDP on GPUs needs NCCL
        check(Toy(**arguments), tmp_path, **settings)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@on_ranks(1, 2, device="cuda")
def test_half_precision_with_a_fused_optimiser(tmp_path, precision):
    trainkit.fit(
        Toy(samples=8), tmp_path, ADAMW, batch_size=8, epochs=40, eval_every=0, checkpoint_every=0, precision=precision
    )
    assert metrics(tmp_path)[-1][1] < 0.8 * metrics(tmp_path)[0][1]
    assert torch.load(tmp_path / "checkpoints/step-00000040.pt")["optimizer"]["param_groups"][0]["fused"]


@on_ranks(1, device="cuda")
def test_batches_are_pinned_and_copied_without_waiting():
    loader = trainkit.Loader(torch.ones(4, 2), 4)
    assert next(loader._steps())[0].batch.is_pinned()
    torch.cuda.set_sync_debug_mode("error")
    try:
        (batch,) = loader
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert batch.is_cuda


@pytest.mark.parametrize("recipe", ["fpn", "sparse", "graph", "text"])
@on_ranks(2, device="cuda", deadline=300)
def test_recipes_verify(tmp_path, recipe):
    assert main([f"+recipe={recipe}", "mode=verify", f"out={tmp_path}"]) == 0
