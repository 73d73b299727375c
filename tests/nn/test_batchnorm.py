import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainkit
from tests.ranks import on_ranks, uneven
from trainkit import InputError, RankMismatch, SyncBatchNorm, sync_batchnorm
from trainkit.nn.batchnorm_op import Tag

SHAPES = {
    "rows": [(1, 3), (6, 3), (2, 3)],
    "empty rank": [(0, 3, 4), (3, 3, 5), (1, 3, 2)],
    "images": [(1, 3, 4, 6), (3, 3, 5, 2), (0, 3, 2, 2)],
    "volumes": [(2, 3, 2, 3, 2), (1, 3, 1, 1, 1), (1, 3, 2, 2, 2)],
}
OPTIONS = [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}, {"eps": 0.1, "momentum": 0.5}]


def rows(x):
    return x.movedim(1, -1).reshape(-1, x.shape[1])


def compare(shapes, options, dtype=torch.float64, atol=1e-12, offset=0.0, call=lambda layer, x: layer(x), device="cpu"):
    """Two training steps and one in eval mode, against nn.BatchNorm1d in float64 on all ranks' rows."""
    world = trainkit.init()
    torch.manual_seed(0)
    layer, reference = SyncBatchNorm(3, **options), nn.BatchNorm1d(3, **options).double()
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    reference.load_state_dict(layer.state_dict())
    layer.to(device, torch.promote_types(dtype, torch.float32))

    def close(ours, theirs):
        torch.testing.assert_close(ours.cpu().double(), theirs.double(), rtol=atol, atol=atol)

    for training in (True, True, False):
        for module in (layer, reference):
            module.train(training).zero_grad()
        inputs = [(torch.randn(shape) + rank + offset).to(dtype) for rank, shape in enumerate(shapes[: world.size])]
        weights = [torch.randn_like(x) for x in inputs]
        exact = [x.double().clone().requires_grad_() for x in inputs]
        expected = reference(torch.cat([rows(x) for x in exact]))
        (expected * torch.cat([rows(w) for w in weights])).sum().backward()
        mine = inputs[world.rank].to(device).requires_grad_()
        output = call(layer, mine)
        assert output.dtype == dtype
        (output * weights[world.rank].to(device)).sum().backward()
        close(rows(output), expected.split([len(rows(x)) for x in inputs])[world.rank])
        close(mine.grad, exact[world.rank].grad)
        for ours, theirs in zip(layer.parameters(), reference.parameters()):
            close(trainkit.all_reduce(ours.grad), theirs.grad)
        for ours, theirs in zip(layer.buffers(), reference.buffers()):
            close(ours, theirs)


@pytest.mark.parametrize("case", SHAPES)
@on_ranks(2, 3)
def test_equals_batchnorm_on_the_joined_batch(case):
    for options in OPTIONS:
        compare(SHAPES[case], options)


@on_ranks(2)
def test_layouts_and_precisions():
    def channels_last(layer, x):
        output = layer(x.contiguous(memory_format=torch.channels_last))
        assert output.is_contiguous(memory_format=torch.channels_last)
        return output

    def autocast(layer, x):
        with torch.autocast("cpu", torch.bfloat16):
            return layer(x)

    compare(SHAPES["images"], {}, call=channels_last)
    compare(SHAPES["images"], {}, call=lambda layer, x: layer(x.transpose(2, 3)).transpose(2, 3))
    compare(SHAPES["images"], {}, torch.bfloat16, 0.05, call=autocast)
    compare(SHAPES["images"], {}, torch.float16, 0.01)
    compare(SHAPES["images"], {}, torch.float32, 0.01, offset=10_000.0)  # sums of squares would be off by about 10


@on_ranks(2)
def test_recomputation():
    for reentrant in (False, True):
        compare(
            SHAPES["images"],
            {"track_running_stats": False},
            call=lambda f, x, r=reentrant: checkpoint(f, x, use_reentrant=r),
        )


@on_ranks(2)
def test_eval_layers_do_not_communicate_and_one_value_is_refused():
    rank = trainkit.init().rank
    layer = SyncBatchNorm(2)
    with pytest.raises(InputError, match="more than 1 value"):
        layer(torch.ones(rank, 2))
    assert layer(torch.ones(0, 2)).shape == (0, 2) and not layer.running_mean.any()
    if rank == 0:
        layer.eval()(torch.ones(3, 2, requires_grad=True)).sum().backward()
    trainkit.barrier()


class Branches(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.large, self.small = (nn.Sequential(nn.Linear(4, 4), kind(4)) for _ in range(2))

    def forward(self, x, condition):
        if condition:
            return self.large(x)
        return self.small(x)


@on_ranks(3)
def test_swapped_layers_of_one_width_are_named_before_anything_changes():
    rank = trainkit.init().rank
    line = Branches.forward.__code__.co_firstlineno
    report = (
        rf'rank 0 +SyncBatchNorm "large.1" +test_batchnorm.py:{line + 2} in forward\n'
        rf' +ranks 1-2 +SyncBatchNorm "small.1" +test_batchnorm.py:{line + 3} in forward\n.*empty batch'
    )
    for model in (sync_batchnorm(Branches(nn.BatchNorm1d)), Branches(SyncBatchNorm)):
        with pytest.raises(RankMismatch, match=report):
            model(torch.randn(3, 4), rank == 0)
        assert not model.large[1].running_mean.any() and not model.small[1].running_mean.any()
    with pytest.raises(RankMismatch, match=r"(?s)barrier.*SyncBatchNorm"):  # one rank returns early
        model(torch.randn(3, 4), True) if rank else trainkit.barrier()


@on_ranks(2)
def test_namesakes_in_two_models_differ_but_an_extra_model_on_one_rank_is_no_alarm():
    rank = trainkit.init().rank
    Tag.made = 0  # other tests have used this process
    student = sync_batchnorm(nn.Sequential(nn.BatchNorm1d(4)))
    teacher = copy.deepcopy(student)
    with pytest.raises(RankMismatch, match="layer #"):
        (student if rank else teacher)(torch.randn(3, 4))
    if rank == 0:
        copy.deepcopy(student)
    assert sync_batchnorm(nn.Sequential(nn.BatchNorm1d(4)))(torch.randn(3, 4)).shape == (3, 4)


def test_conversion_keeps_what_the_model_computes():
    shared = nn.BatchNorm2d(3)
    model = nn.Sequential(
        shared, nn.Conv2d(3, 3, 1), shared, nn.BatchNorm2d(3).eval().requires_grad_(False), nn.SyncBatchNorm(3).eval()
    )
    shared.register_forward_hook(lambda layer, inputs, output: output * 2)
    reference, parameters, x = copy.deepcopy(model), list(model.parameters()), torch.randn(2, 3, 4, 4)
    converted = sync_batchnorm(model)
    assert torch.equal(converted(x), reference(x))
    assert list(converted.state_dict()) == list(reference.state_dict())
    assert all(a is b for a, b in zip(parameters, converted.parameters()))
    assert isinstance(converted[0], SyncBatchNorm) and isinstance(converted[0], nn.BatchNorm2d)
    assert isinstance(converted[4], SyncBatchNorm) and not isinstance(converted[4], nn.SyncBatchNorm)
    assert type(pickle.loads(pickle.dumps(converted[3]))) is type(converted[3])


class WithActivation(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


class ByHand(nn.BatchNorm2d):
    def forward(self, x):
        return x - x.mean(0)


class Ghost(nn.BatchNorm2d):
    def forward(self, x):
        return torch.cat([super(Ghost, self).forward(part) for part in x.chunk(2)])


@on_ranks(1, 2)
def test_a_layer_that_would_change_is_refused_by_name_but_not_in_a_world_of_one():
    x = torch.randn(4, 3, 2, 2)
    if trainkit.init().size == 1:
        assert sync_batchnorm(nn.Sequential(ByHand(3), Ghost(3), nn.LazyBatchNorm2d()))(x).shape == x.shape
        return
    for layer in (ByHand(3), nn.LazyBatchNorm2d()):
        model = nn.ModuleDict({"first": nn.BatchNorm2d(3), "odd": layer})
        with pytest.raises(TypeError, match='"odd"'):
            sync_batchnorm(model)
        assert type(model["first"]) is nn.BatchNorm2d
    with pytest.raises(InputError, match="normalises parts"):
        sync_batchnorm(Ghost(3))(x)


def assert_as_in_one_process(model, x, total, device="cpu"):
    """`total(model, rows)` is a sum over the rows. With three ranks, the first has none."""
    world = trainkit.init()
    reference, model = copy.deepcopy(model), sync_batchnorm(model.to(device))
    total(reference, x.clone()).backward()
    own = x[:0] if world.size == 3 and world.rank == 0 else x[uneven(len(x), world.rank - world.size + 2, 2)]
    total(model, own.to(device, copy=True)).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters()):
        if theirs.grad is not None:
            gradient = torch.zeros_like(ours) if ours.grad is None else ours.grad
            torch.testing.assert_close(trainkit.all_reduce(gradient).cpu(), theirs.grad, rtol=1e-8, atol=1e-9)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), check_device=False)
    return model, reference


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@on_ranks(2, 3)
def test_a_forward_of_its_own_and_a_gradient_penalty(device):
    def penalty(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sin().sum(), x, create_graph=True)
        return (slope.square().sum((1, 2, 3)) - 1).square().sum()

    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 3, 1), WithActivation(3), nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.Tanh()]
    x = torch.randn(6, 2, 3, 3, dtype=torch.float64)
    model, _ = assert_as_in_one_process(nn.Sequential(*layers).double(), x, penalty, device)
    copied = copy.deepcopy(model)
    assert type(copied[1]) is WithActivation and copied[1].forward.layer is copied[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["efficientnet_b0", "mobilenetv3_small_050"])
@on_ranks(2)
def test_timms_models(name):
    import timm

    torch.manual_seed(0)
    model, x = timm.create_model(name, num_classes=3).double(), torch.randn(6, 3, 32, 32, dtype=torch.float64)
    model, reference = assert_as_in_one_process(model, x, lambda model, x: model(x).sin().sum())
    assert [type(layer) for layer in model.modules()] == [type(layer) for layer in reference.modules()]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@on_ranks(2, 3)
def test_second_derivatives_through_the_collectives(device):
    """An energy of all ranks' rows, and a loss on its forces."""
    world = trainkit.init()
    torch.manual_seed(0)
    x, index = torch.randn(6, 2, dtype=torch.float64), torch.tensor([0, 1, 0, 2, 1, 0])
    own = uneven(6, world.rank, world.size)
    pairs = [
        (trainkit.gather, lambda z: z),
        (lambda z: trainkit.all_reduce(z.sum(0)), lambda z: z.sum(0)),
        (lambda z: trainkit.Mean(z.sum(0), len(z)).reduce(), lambda z: z.mean(0)),
        (lambda z: trainkit.all_index_add(3, index[own], z), lambda z: z.new_zeros(3, 2).index_add(0, index, z)),
    ]

    def gradient(join, rows, copies):
        weight = torch.full((), 0.7, dtype=torch.float64, device=rows.device, requires_grad=True)
        energy = join((rows.requires_grad_() * weight).sin()).logsumexp(0).sum() / copies
        (forces,) = torch.autograd.grad(energy, rows, create_graph=True)
        forces.square().sum().backward()
        return weight.grad

    for ours, theirs in pairs:
        found = trainkit.all_reduce(gradient(ours, x[own].to(device, copy=True), world.size))
        torch.testing.assert_close(found.cpu(), gradient(theirs, x.clone(), 1))


@on_ranks(2)
def test_a_filler_stays_out_of_a_recomputation_after_the_step():
    x = torch.randn(1, 2, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    layers = nn.Sequential(SyncBatchNorm(2), nn.Tanh()).double()
    loader = trainkit.Loader(x, 1)
    for batch in loader:
        with loader.step():
            loss = trainkit.Mean(checkpoint(layers, batch, use_reentrant=False).sum(), 1).reduce()
        loss.backward()
    plain = nn.BatchNorm1d(2).double()
    plain(x).tanh().sum().backward()
    torch.testing.assert_close(trainkit.all_reduce(layers[0].weight.grad, "mean"), plain.weight.grad)
