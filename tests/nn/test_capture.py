import copy
import gc
import pickle
import weakref

import pytest
import torch
import torchvision
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import trainkit
from tests.ranks import on_ranks, one_warning
from trainkit import Extractor, InputError, capture


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.ReLU(inplace=True), nn.Linear(5, 2)).double()


def hooks(model):
    return sum(len(layer._forward_hooks) + len(layer._forward_pre_hooks) for layer in model.modules())


@on_ranks(2, 3)
def test_resnet_features_of_the_whole_batch_behind_ddp():
    world = trainkit.init()
    torch.manual_seed(0)
    model = torchvision.models.resnet18().double()
    images = torch.randn(8 if world.size == 2 else 7, 3, 32, 32, dtype=torch.float64)
    plain = copy.deepcopy(model)
    before_relu = plain.bn1(plain.conv1(images))
    layer1 = plain.layer1(plain.maxpool(before_relu.relu()))
    ddp = DistributedDataParallel(trainkit.sync_batchnorm(model))
    with torch.no_grad(), capture(ddp, ["module.bn1", "layer1"]) as features:
        ddp(images.tensor_split(world.size)[world.rank])
    joined = trainkit.gather(features)
    assert joined["bn1"].min() < 0 and hooks(model) == 0
    torch.testing.assert_close(joined, {"bn1": before_relu, "layer1": layer1}, rtol=0, atol=1e-10)
    with pytest.raises(InputError, match=r"no layer 'layr1'. Did you mean layer1"):
        Extractor(ddp, ["layr1"])


def test_it_agrees_with_torchextractor():
    import torchextractor

    def convolutions(module, name):
        return isinstance(module, nn.Conv2d)

    model, x = torchvision.models.resnet18().eval(), torch.randn(1, 3, 32, 32)
    ours = Extractor(model, convolutions)(x)
    torch.testing.assert_close(ours, torchextractor.Extractor(model, module_filter_fn=convolutions)(x))
    assert trainkit.layer_names(model) == torchextractor.list_module_names(model)[1:]


def test_repeated_calls_globs_structures_and_shrinking():
    model = nn.ModuleDict({"head": nn.Conv2d(2, 3, 1), "rnn": nn.LSTM(2, 3)})
    with capture(model, ["h*", "rnn"]) as features, capture(model, "head", lambda x: x.mean((2, 3))) as pooled:
        levels = [model["head"](torch.randn(1, 2, side, side)) for side in range(1, 6)]
        state = model["rnn"](torch.randn(4, 2))
    assert list(features) == ["head", "head#1", "head#2", "head#3", "head#4", "rnn"]
    torch.testing.assert_close(list(features.values()), [*levels, state])
    torch.testing.assert_close(pooled["head#4"], levels[4].mean((2, 3)))


def test_a_model_that_was_compiled_and_has_run():
    model, x = small(), torch.randn(3, 4).double()
    compiled = torch.compile(model, backend="eager")
    compiled(x)
    with capture(compiled, "0") as features:
        compiled(x)
    assert torch.equal(features["0"], model[0](x))
    assert torch.equal(torch.compile(Extractor(model, "0"), backend="eager")(x)[1]["0"], model[0](x))


def test_many_captures_hold_nothing_and_leave_the_users_hooks():
    model, calls, kept = small(), [], []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    extractor = Extractor(model, ["0", "2"])
    for number in range(1000):
        if number == 500:
            with pytest.raises(RuntimeError):
                extractor(torch.ones(1, 9).double())
        kept.append(weakref.ref(extractor(torch.ones(1, 4).double())[1]["0"]))
    gc.collect()
    assert len(calls) == 1000 and hooks(model) == 1 and not any(ref() is not None for ref in kept)


@on_ranks(2)
def test_an_extractor_trains_inside_and_around_ddp():
    rank = trainkit.init().rank
    plain = small()
    x = torch.randn(6, 4, dtype=torch.float64)
    (plain(x).mean() + plain[0](x).square().mean()).backward()
    for wrap in (
        lambda m: DistributedDataParallel(Extractor(m, "0")),
        lambda m: Extractor(DistributedDataParallel(m), "0"),
    ):
        wrapped = wrap(model := small())
        output, features = wrapped(x[3 * rank : 3 * rank + 3])
        (output.mean() + features["0"].square().mean()).backward()
        torch.testing.assert_close(model[0].weight.grad, plain[0].weight.grad, rtol=0, atol=1e-12)


def test_an_extractor_is_copied_pickled_and_saved():
    extractor, x = Extractor(small(), lambda module, name: name == "0"), torch.ones(1, 4).double()
    for twin in (copy.deepcopy(extractor), pickle.loads(pickle.dumps(extractor))):
        nn.init.zeros_(twin.model[0].weight)
        assert torch.equal(twin(x)[1]["0"][0], twin.model[0].bias)
        twin.load_state_dict(extractor.state_dict())
        torch.testing.assert_close(twin(x), extractor(x))


def test_data_parallel_on_several_devices_is_refused():
    wrapped = nn.DataParallel(small())
    wrapped.device_ids = [0, 1]
    with pytest.raises(InputError, match="torchrun --nproc-per-node=2"):
        Extractor(wrapped, "0")


def test_inside_activation_checkpointing_and_compiled_code():
    model, x = small(), torch.randn(3, 4, dtype=torch.float64)
    with capture(model, "0", lambda output: output.amax(1)) as features:
        output = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)
    gradients = torch.autograd.grad(output.sum() + features["0"].sum(), model[0].weight)
    torch.testing.assert_close(
        gradients, torch.autograd.grad(model(x).sum() + model[0](x).amax(1).sum(), model[0].weight)
    )

    @torch.compile(backend="eager")
    def step(x):
        with capture(model, "0") as features:
            model(x)
        return features

    for scale in (1, 2):
        assert torch.equal(step(scale * x)["0"], model[0](scale * x))


@pytest.mark.parametrize("needs_gradient", [True, False])
def test_a_feature_inside_a_reentrant_checkpoint_has_its_gradient(needs_gradient):
    model, x = small(), torch.randn(3, 4, dtype=torch.float64, requires_grad=needs_gradient)
    (expected,) = torch.autograd.grad(model(x).sum() + model[0](x).square().sum(), model[0].weight)
    with capture(model, "0") as features:
        output = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=True)
        with torch.no_grad():
            torch.utils.checkpoint.checkpoint(model, x, use_reentrant=True)
    (output.sum() + features["0"].square().sum()).backward()
    torch.testing.assert_close(model[0].weight.grad, expected)
    assert not features["0#1"].requires_grad
    after = torch.utils.checkpoint.checkpoint(model, x.requires_grad_(), use_reentrant=True)
    assert "Checkpoint" in type(after.grad_fn).__name__


def test_a_named_layer_that_is_never_called_gives_one_warning():
    model, x = nn.TransformerEncoderLayer(4, 1, 4), torch.ones(2, 1, 4)
    with one_warning("nothing was captured of 'self_attn.out_proj'"):
        for _ in range(2):
            with capture(model, ["self_attn.out_proj", "linear1"]):
                model(x)
    with one_warning("'self_attn.out_proj'"):
        Extractor(model, "*.out_proj")(x)
    with one_warning(None):
        Extractor(model, "self_attn*")(x)
