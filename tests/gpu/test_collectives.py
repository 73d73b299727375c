"""Collectives and BatchNorm with tensors on GPUs: over NCCL, and over gloo where the ranks share a GPU."""

import pytest
import torch
import torch.distributed as dist
from torchvision import tv_tensors

import trainkit
from tests.nn.test_batchnorm import OPTIONS, SHAPES, compare
from tests.ranks import on_ranks, run_on, torchrun


@pytest.mark.parametrize(("ranks", "device"), [(1, "cuda"), (2, "cuda"), (3, "cuda"), (2, "cuda:0")])
def test_cuda_tensors_through_every_collective(ranks, device):
    run_on(ranks, every_collective, shared=device == "cuda:0", device=device)


def every_collective(shared):
    world = trainkit.init()
    assert dist.get_backend() == ("gloo" if shared else "nccl")
    assert world.device == torch.device("cuda", 0 if shared else world.rank)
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


@pytest.mark.parametrize("device", ["cuda", "cuda:0"])
@on_ranks(2, deadline=60)
def test_gradients_of_cpu_and_gpu_tensors_in_one_backward_pass(device):
    world = trainkit.init()
    torch.manual_seed(0)
    for _ in range(20):
        every = [torch.randn(1 + rank, 3, dtype=torch.float64, requires_grad=True) for rank in range(world.size)]
        whole = torch.cat(every)
        (whole.sin().sum() + whole.cos().sum() + whole.sum().square() + whole.exp().sum()).backward()

        on_cpu = every[world.rank].detach().requires_grad_()
        on_gpu = on_cpu.detach().to(world.device).requires_grad_()
        joined = trainkit.gather({"x": on_gpu, "y": on_cpu})
        total = trainkit.all_reduce(on_cpu.sum())
        detour = trainkit.gather(on_gpu).cpu()  # a collective on the GPU, which backward reaches from the CPU
        (joined["x"].sin().sum() + joined["y"].cos().sum() + total.square() + detour.exp().sum()).backward()
        torch.testing.assert_close((on_cpu.grad + on_gpu.grad.cpu()) / world.size, every[world.rank].grad)


class OwnPickle(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return super().__reduce_ex__(protocol)


def kinds_of_tensor(rank, device):
    values = torch.arange(8.0, device=device).view(2, 4) + rank
    return [
        tv_tensors.Image(values),
        tv_tensors.BoundingBoxes(values, format="XYWH", canvas_size=(5, 6 + rank)),
        torch.nn.Parameter(values),
        values[1].as_subclass(OwnPickle),
    ]


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@on_ranks(2)
def test_any_kind_of_tensor_arrives_on_the_receivers_device(device):
    world = trainkit.init()
    mine = kinds_of_tensor(world.rank, world.device)
    expected = [kinds_of_tensor(rank, world.device) for rank in range(world.size)]
    with torch.no_grad():
        arrivals = [*trainkit.all_gather_object(mine), trainkit.broadcast(mine, 1), trainkit.gather(mine)[4:]]
    for arrived, sent in zip(arrivals, [*expected, expected[1], expected[1]], strict=True):
        assert [(type(tensor), tensor.device) for tensor in arrived] == [(type(t), world.device) for t in sent]
        assert all(map(torch.equal, arrived, sent)) and vars(arrived[1]) == vars(sent[1])
    shared = trainkit.SharedDataset(lambda: [mine])
    assert [(type(tensor), tensor.device.type) for tensor in shared[0][:3]] == [(type(t), "cpu") for t in mine[:3]]


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@on_ranks(2)
def test_a_subclass_in_a_list_keeps_its_gradient(device):
    world = trainkit.init()
    x = torch.full((1, 2, 2), 1.0 + world.rank, device=world.device, requires_grad=True)
    images = trainkit.gather([(2 * x).as_subclass(tv_tensors.Image)])
    assert [type(image) for image in images] == [tv_tensors.Image] * 2
    sum(image.square().sum() for image in images).backward()
    torch.testing.assert_close(x.grad, world.size * 8 * x.detach())


@pytest.mark.parametrize(("ranks", "device"), [(2, "cuda"), (3, "cuda"), (2, "cuda:0")])
def test_batchnorm(ranks, device):
    run_on(ranks, batchnorm_equals_one_process, device=device)


def batchnorm_equals_one_process():
    device = trainkit.init().device
    for shapes in SHAPES.values():
        for options in OPTIONS:
            compare(shapes, options, device=device)
    compare(SHAPES["images"], {}, torch.bfloat16, 0.05, device=device)
    compare(SHAPES["images"], {}, torch.float16, 0.01, device=device)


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


class Remembered:
    """A batch that tells whether it was pinned when it was moved."""

    def __init__(self, samples):
        self.tensor = torch.stack(samples)

    def pin_memory(self):
        self.tensor = self.tensor.pin_memory()
        return self

    def to(self, device):
        return self.tensor.is_pinned()


@on_ranks(1, device="cuda")
def test_batches_are_pinned_and_copied_without_waiting():
    assert list(trainkit.Loader(torch.ones(4, 2), 4, collate=Remembered)) == [True]
    torch.cuda.set_sync_debug_mode("error")
    try:
        (batch,) = trainkit.Loader(torch.ones(4, 2), 4)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert batch.is_cuda


@on_ranks(3, device="cuda", deadline=60)
def test_nccl_has_its_gpu_and_some_ranks_can_still_make_a_group_by_themselves():
    world = trainkit.init()
    if world.rank < 2:
        pair = dist.new_group([0, 1], use_local_synchronization=True)
        total = torch.ones(1, device=world.device)
        dist.all_reduce(total, group=pair)
        assert total.item() == 2
        dist.destroy_process_group(pair)
    assert dist.group.WORLD.bound_device_id == world.device
    trainkit.barrier()


ON_THE_OTHER_GPU = """
import os, torch, torch.distributed as dist, trainkit

world = trainkit.init(f"cuda:{1 - int(os.environ['LOCAL_RANK'])}", timeout=900)
trainkit.init(timeout=700)
total = torch.ones(1, device=world.device)
dist.all_reduce(total, group=dist.new_group([0, 1], use_local_synchronization=True))
assert total.item() == 2
"""


def test_a_timeout_and_a_group_of_members_only_on_a_gpu_other_than_the_local_ranks(tmp_path):
    (tmp_path / "job.py").write_text(ON_THE_OTHER_GPU)
    job = torchrun(tmp_path, 2, "job.py", gpus=2).finish()
    assert job.code == 0 and "trainkit:" not in job.output, job.output


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@on_ranks(3)
def test_torchs_own_collectives_run_beside_the_monitor(device):
    rank, size, _, device = vars(trainkit.init()).values()
    own = torch.arange(3.0, device=device) + 10 * rank
    swapped = torch.empty_like(own)
    dist.all_to_all_single(swapped, own)
    assert swapped.tolist() == [rank, 10 + rank, 20 + rank]
    unequal = own.new_empty(6)
    dist.all_to_all_single(unequal, own[:1].repeat(size * (rank + 1)), [1, 2, 3], [rank + 1] * size)
    assert unequal.tolist() == [0, 10, 10, 20, 20, 20]
    parts = [torch.empty_like(own) for _ in range(size)] if rank == 1 else None
    dist.gather(own, parts, dst=1)
    dist.reduce(own, dst=1)
    if rank == 1:
        assert [part[0].item() for part in parts] == [0, 10, 20] and own.tolist() == [30, 33, 36]
    trainkit.barrier()
