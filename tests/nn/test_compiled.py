"""SyncBatchNorm and the collectives in compiled code of the user's own. `fullgraph` shows that they end no graph."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import trainkit
from tests.nn.test_batchnorm import OPTIONS, SHAPES, compare
from tests.ranks import on_ranks, torchrun, uneven
from trainkit import InputError, Mean, RankMismatch, sync_batchnorm
from trainkit.nn import batchnorm_compiled

pytestmark = pytest.mark.slow


def compiled(function, backend="aot_eager", fullgraph=True):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=fullgraph)


@pytest.mark.exhaustive(but=["images"])
@pytest.mark.parametrize("case", SHAPES)
@on_ranks(3)
def test_equals_batchnorm_on_the_joined_batch(case):
    for options in OPTIONS:
        compare(SHAPES[case], options, call=compiled(lambda layer, x: layer(x)))


@on_ranks(2)
def test_half_precision_and_a_large_mean():
    compare(SHAPES["images"], {}, torch.bfloat16, 0.05, call=compiled(lambda layer, x: layer(x)))
    compare(SHAPES["images"], {}, torch.float32, 0.01, offset=10_000.0, call=compiled(lambda layer, x: layer(x)))


@on_ranks(2)
def test_a_compiled_rank_meets_an_uncompiled_one():
    def call(layer, x):
        return layer(x)

    compare(SHAPES["rows"], {}, call=compiled(call) if trainkit.init().is_main else call)


@on_ranks(2)
def test_recomputation():
    options = {"track_running_stats": False}
    inner = compiled(lambda layer, x: layer(x))
    compare(SHAPES["images"], options, call=lambda layer, x: checkpoint(inner, layer, x, use_reentrant=False))
    outer = compiled(lambda layer, x: checkpoint(layer, x, use_reentrant=False), fullgraph=False)
    compare(SHAPES["images"], options, call=outer)


def check_model(model, inputs, backend="aot_eager"):
    """Against the plain model in one process, on the joined batch. It returns the number of graphs."""
    world, counter = trainkit.init(), CompileCounterWithBackend(backend)
    ours = sync_batchnorm(copy.deepcopy(model.double()))
    model(inputs).square().sum().backward()
    compiled(ours, counter)(inputs[uneven(len(inputs), world.rank, world.size)]).square().sum().backward()
    for own, expected in zip(ours.parameters(), model.parameters()):
        torch.testing.assert_close(trainkit.all_reduce(own.grad), expected.grad)
    torch.testing.assert_close(ours.state_dict(), model.state_dict())
    return counter.frame_count


@pytest.mark.parametrize("library", ["torchvision", "timm"])
@on_ranks(2, deadline=300)
def test_other_peoples_models_are_one_graph(library):
    import timm
    import torchvision

    torch.manual_seed(0)
    if library == "timm":  # its BatchNorm layers have a forward of their own
        model = timm.create_model("test_efficientnet", num_classes=3)
    else:
        model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=3)
    assert check_model(model, torch.randn(7, 3, 32, 32, dtype=torch.float64)) == 1


class Branches(nn.Module):
    """Nothing but the order of the source says which layer comes first, and one's result isn't used."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(3, 3)
        self.left, self.right = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
        self.last = nn.BatchNorm1d(3)
        self.unused = nn.BatchNorm1d(3, affine=False)

    def forward(self, x):
        x = self.first(x)
        left, right = self.left(x.repeat(8, 1)), self.right(x)
        with torch.no_grad():
            self.unused(x)
        left = left * self.last(x.repeat(8, 1))
        return right.tanh() * left.view(8, -1, 3).mean(0)


@on_ranks(1, 2, deadline=400)
def test_inductor_keeps_every_call_in_its_order():
    world = trainkit.init()
    torch.manual_seed(0)
    backend = "inductor" if world.is_main else "eager"
    assert check_model(Branches(), torch.randn(7, 3, dtype=torch.float64), backend) == 1


@on_ranks(1, 2)
def test_a_world_of_one_has_plain_torch_in_its_graph():
    def work(x):
        return Mean(trainkit.all_reduce(trainkit.gather(layer(x))).sum(), len(x)).reduce()

    layer, counter = trainkit.SyncBatchNorm(3), CompileCounterWithBackend("eager")
    compiled(work, counter)(torch.randn(4, 3))
    (graph,) = counter.graphs
    ours = [node for node in graph.graph.nodes if "trainkit" in str(node.target)]
    assert len(ours) == (4 if trainkit.init().size > 1 else 0)


@on_ranks(2)
def test_equal_blocks_share_a_graph_and_keep_their_names():
    def call(block, x):
        return block(x)

    rank, counter = trainkit.init().rank, CompileCounterWithBackend("aot_eager")
    blocks = sync_batchnorm(nn.ModuleList(nn.BatchNorm1d(3) for _ in range(10)))
    call = compiled(call, counter)
    for block in blocks:
        call(block, torch.randn(2, 3))
    assert counter.frame_count == 1
    with pytest.raises(RankMismatch, match=r'(?s)SyncBatchNorm "3" +test_compiled.py:\d+ in call.*SyncBatchNorm "4"'):
        call(blocks[3 + rank], torch.randn(2, 3))


@on_ranks(2)
def test_layers_that_were_not_converted_are_named_and_one_value_is_refused():
    rank = trainkit.init().rank
    layers = {name: trainkit.SyncBatchNorm(2) for name in ("a", "b")}
    model = nn.Sequential()
    model.add_module("ab"[rank], layers["ab"[rank]])
    with pytest.raises(RankMismatch, match=r'(?s)SyncBatchNorm "a" +test_compiled.py.*SyncBatchNorm "b"'):
        compiled(model)(torch.randn(2, 2))
    with pytest.raises(InputError, match="more than 1 value"):
        compiled(trainkit.SyncBatchNorm(2), fullgraph=False)(torch.ones(rank, 2))


COLLECTIVES = {
    "gather": lambda x, index: trainkit.gather(x).sin(),
    "sum": lambda x, index: trainkit.all_reduce(x.sum(0)),
    "mean": lambda x, index: trainkit.all_reduce(x.sum(0), "mean"),
    "Mean": lambda x, index: Mean(x.sum(0), len(x)).reduce(),
    "Mean with a counted tensor": lambda x, index: Mean(x.relu().sum(), (x > 0).sum()).reduce(),
    "all_index_add": lambda x, index: trainkit.all_index_add(4, index, x),
    "all_index_reduce": lambda x, index: trainkit.all_index_reduce(4, index, x, "amax"),
}
JOINED = {
    "gather": lambda x, index, ranks: x.sin(),
    "sum": lambda x, index, ranks: x.sum(0),
    "mean": lambda x, index, ranks: x.sum(0) / ranks,
    "Mean": lambda x, index, ranks: x.mean(0),
    "Mean with a counted tensor": lambda x, index, ranks: x[x > 0].mean(),
    "all_index_add": lambda x, index, ranks: x.new_zeros(4, 2).index_add(0, index, x),
    "all_index_reduce": lambda x, index, ranks: x.new_zeros(4, 2).scatter_reduce(
        0, index[:, None].expand_as(x), x, "amax", include_self=False
    ),
}


def check_collectives(names, backend, device="cpu"):
    """Rank 1 isn't compiled. The second batch has other sizes."""
    world = trainkit.init()

    def work(x, index):
        return [COLLECTIVES[name](x, index) for name in names]

    ours = work if world.rank == 1 else compiled(work, backend)
    torch.manual_seed(0)
    for rows in (13, 20):
        everyone, index = torch.randn(rows, 2, dtype=torch.float64, requires_grad=True), torch.randint(3, (rows,))
        own = uneven(rows, world.rank, world.size)
        mine = everyone.detach()[own].to(device).requires_grad_()
        results = [each.cpu() for each in ours(mine, index[own].to(device))]
        expected = [JOINED[name](everyone, index, world.size) for name in names]
        torch.testing.assert_close(results, expected)
        sum(each.square().sum() for each in results).backward()
        sum(each.square().sum() for each in expected).backward()
        torch.testing.assert_close(mine.grad.cpu() / world.size, everyone.grad[own])


@on_ranks(1, 3)
def test_collectives_equal_one_process():
    for name in COLLECTIVES:
        check_collectives([name], "aot_eager")


@on_ranks(2, deadline=400)
def test_collectives_under_inductor():
    check_collectives(list(COLLECTIVES), "inductor")


@on_ranks(2, device="cuda", deadline=400)
def test_on_cuda():
    check_collectives(list(COLLECTIVES), "aot_eager", "cuda")
    compare(SHAPES["rows"], {}, call=compiled(lambda layer, x: layer(x)), device="cuda")


@on_ranks(2)
def test_reductions_of_two_lines_do_not_meet():
    def work(x, is_first):
        if is_first:
            return trainkit.all_reduce(x)
        return trainkit.all_reduce(x)

    with pytest.raises(RankMismatch, match=r"test_compiled.py:\d+ in work"):
        compiled(work)(torch.ones(2, requires_grad=True), trainkit.init().is_main)


@on_ranks(2)
def test_a_constant_on_one_rank():
    def work(x):
        return trainkit.all_reduce(x * 2).square().sum()

    x = torch.ones(2, requires_grad=trainkit.init().is_main)
    compiled(work, fullgraph=False)(x).backward()
    assert x.grad is None or x.grad.tolist() == [32, 32]
    if x.requires_grad:
        compiled(work)(x)
    else:
        with pytest.raises(InputError, match="was compiled for a constant"):
            compiled(work)(x)


@on_ranks(2)
def test_a_result_of_another_dtype_is_refused():
    def work(x):
        return Mean(x, 1).reduce()

    x = torch.ones((), dtype=torch.float64 if trainkit.init().is_main else torch.float32)
    if x.dtype == torch.float64:
        assert compiled(work)(x) == 1
    else:
        with pytest.raises(InputError, match=r"compiled for torch\.float32 .* gives torch\.float64"):
            compiled(work)(x)


@on_ranks(2)
def test_the_monitor_is_not_compiled_with_the_model():
    """Its hooks run inside DDP's forward call, which broadcasts the buffers."""
    counter = CompileCounterWithBackend("eager")
    model = nn.parallel.DistributedDataParallel(sync_batchnorm(Branches()))
    compiled(model, counter, fullgraph=False)(torch.randn(4, 3)).sum().backward()
    assert counter.frame_count == 1
    assert not [code for code in torch._dynamo.convert_frame.input_codes.seen if "monitor" in code().co_filename]


@on_ranks(2)
def test_where_the_compiler_gives_up_inside_the_layer():
    def breaking(*arguments, **keywords):
        torch._dynamo.graph_break()
        return track(*arguments, **keywords)

    track = batchnorm_compiled._track
    batchnorm_compiled._track = breaking
    try:
        compare(SHAPES["rows"], {}, call=compiled(lambda layer, x: layer(x), fullgraph=False))
    finally:
        batchnorm_compiled._track = track


@on_ranks(3)
def test_in_a_group():
    def work(x):
        return trainkit.all_reduce(layer(x).exp().sum(0), group=pair)

    rank, pair = trainkit.init().rank, dist.new_group([0, 2])
    if rank != 1:
        torch.manual_seed(0)
        everyone = torch.randn(5, 3, dtype=torch.float64)
        layer = sync_batchnorm(nn.BatchNorm1d(3).double(), group=pair)
        expected = nn.BatchNorm1d(3).double()(everyone).exp().sum(0)
        torch.testing.assert_close(compiled(work)(everyone[:2] if rank else everyone[2:]), expected)


@on_ranks(3)
def test_a_loop_of_the_users_with_fillers():
    def loss_of(model, x):
        return Mean(model(x).square().sum(), len(x)).reduce()

    torch.manual_seed(0)
    data = torch.randn(2, 3, dtype=torch.float64)
    plain = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh()).double()
    ours = sync_batchnorm(copy.deepcopy(plain))
    (plain(data).square().sum() / 2).backward()
    for batch in (loader := trainkit.Loader(data, 2)):
        with loader.step():
            compiled(loss_of)(ours, batch).backward()
    for own, expected in zip(ours.parameters(), plain.parameters()):
        torch.testing.assert_close(trainkit.all_reduce(own.grad, "mean"), expected.grad)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


@on_ranks(1)
def test_a_world_of_one_still_refuses_a_negative_index_or_count():
    with pytest.raises(RuntimeError, match="negative"):
        compiled(lambda index: trainkit.all_index_add(3, index, torch.ones(2)))(torch.tensor([0, -1]))
    with pytest.raises(RuntimeError, match="negative"):
        compiled(lambda count: Mean(torch.ones(()), count).reduce())(torch.tensor(-1))


def test_a_rank_that_has_not_joined_is_no_world_of_one(tmp_path):
    script = "import torch, trainkit\ntorch.compile(lambda x: trainkit.all_reduce(x), backend='eager')(torch.ones(1))"
    (tmp_path / "forgetful.py").write_text(script)
    job = torchrun(tmp_path, 2, "forgetful.py").finish()
    assert job.code != 0 and "Call trainkit.init() first" in job.output
