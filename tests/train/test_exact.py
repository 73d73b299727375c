"""`train.exact`: the same bits on any number of ranks."""

from typing import ClassVar

import pytest
import torch
from torch import nn

from tests.checkpoint.test_resume import without_timing
from tests.ranks import logged_warnings, on_ranks, run_on
from tests.train import test_virtual_ranks as recipes
from tests.train.test_virtual_ranks import Draws, assert_same_run, train
from trainkit import InputError
from trainkit.comm.group import Group
from trainkit.parallel.ordered_sum import OrderedSum

EXACT = {"virtual_ranks": 4, "exact": True, "precision": "fp32"}


def assert_same_bits(one, other):
    first, second = (torch.load(out / "model.pt") for out in (one, other))
    assert [tensor.numpy().tobytes() for tensor in first.values()] == [
        tensor.numpy().tobytes() for tensor in second.values()
    ]
    assert without_timing(one) == without_timing(other)


def train_with_threads(out, threads, *arguments, **settings):
    torch.set_num_threads(threads)
    try:
        train(out, *arguments, **settings)
        assert torch.get_num_threads() == threads and not torch.are_deterministic_algorithms_enabled()
    finally:
        torch.set_num_threads(1)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_300_steps_give_the_same_bits_on_any_ranks_and_across_a_resume(tmp_path):
    settings = EXACT | {"steps": 300, "eval_every": 100, "checkpoint_every": 0, "clip_norm": 1.0}
    arguments = (Draws, {"samples": 61})
    for ranks in (1, 2, 3, 4):
        run_on(ranks, train_with_threads, tmp_path / str(ranks), 2 if ranks == 1 else 1, *arguments, **settings)
        assert_same_bits(tmp_path / str(ranks), tmp_path / "1")
    run_on(4, train, tmp_path / "resumed", *arguments, stop_at=130, **settings)
    run_on(1, train, tmp_path / "resumed", *arguments, **settings)
    assert_same_bits(tmp_path / "resumed", tmp_path / "1")


CASES = {
    "bf16": (Draws, "", {"precision": "bf16", "ema": 0.5}),
    "unlike counts": (recipes.LateKey, "", {"virtual_ranks": 5}),
    "BatchNorm": (recipes.Scored, "norm", {}),
    "a gather": (recipes.Contrastive, "", {"virtual_ranks": 3}),
    "two phases": (recipes.Gan, "", {"virtual_ranks": 6}),
    "after_step": (recipes.Annealed, "spectral", {}),
    "a buffer of each rank's own": (Draws, "moving", {"virtual_ranks": 3}),
}


@pytest.mark.exhaustive(but=["unlike counts", "BatchNorm", "a buffer of each rank's own"])
@pytest.mark.parametrize("case", CASES)
def test_the_same_bits(tmp_path, case):
    kind, layer, settings = CASES[case]
    run_on(1, train, tmp_path / "one", kind, {"layer": layer}, **EXACT | settings)
    run_on(3, train, tmp_path / "three", kind, {"layer": layer}, **EXACT | settings)
    assert_same_bits(tmp_path / "three", tmp_path / "one")
    run_on(4, train, tmp_path / "resumed", kind, {"layer": layer}, stop_at=2, **EXACT | settings)
    run_on(2, train, tmp_path / "resumed", kind, {"layer": layer}, **EXACT | settings)
    assert_same_bits(tmp_path / "resumed", tmp_path / "one")


def test_without_exact_the_bits_differ_and_the_run_is_the_same(tmp_path):
    for ranks in (1, 3):
        run_on(ranks, train, tmp_path / str(ranks), virtual_ranks=4, precision="fp32")
    with pytest.raises(AssertionError):
        assert_same_bits(tmp_path / "1", tmp_path / "3")
    run_on(3, train, tmp_path / "exact", **EXACT)
    run_on(4, train, tmp_path / "real", precision="fp32")
    assert_same_run(tmp_path / "exact", tmp_path / "real", atol=1e-5)


@pytest.mark.exhaustive(but=["cuda"])
@pytest.mark.parametrize("device", ["cuda", "cuda:0"])
def test_the_same_bits_on_gpus(tmp_path, device):
    for ranks in (1, 2):
        run_on(ranks, train, tmp_path / str(ranks), Draws, {"layer": "norm"}, device=device, **EXACT)
    assert_same_bits(tmp_path / "2", tmp_path / "1")


@pytest.mark.parametrize(("order", "leaves"), [([4, 0, 3, 1, 2], 5), ([2, 1, 0], 3), ([0], 1)])
def test_the_sum_follows_one_tree_whatever_the_order(order, leaves):
    parameter = nn.Parameter(torch.zeros(2, 50, 5, 5).to(memory_format=torch.channels_last))
    a, b, c, d, e = gradients = torch.randn(5, *parameter.shape, generator=torch.Generator().manual_seed(0))
    total = OrderedSum(Group(), [parameter], leaves)
    for leaf in order:
        parameter.grad = gradients[leaf]
        total.take(leaf)
    total.finish()
    assert parameter.grad.equal({5: ((a + b) + (c + d)) + e, 3: (a + b) + c, 1: a}[leaves])
    assert parameter.grad.stride() == parameter.stride()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"virtual_ranks": None}, "needs train.virtual_ranks"),
        ({"strategy": "fsdp"}, "Set train.strategy=ddp"),
        ({"compile": True}, "Set train.compile=false"),
        ({"accumulate": 2}, "raise train.virtual_ranks by the same factor"),
    ],
)
@on_ranks(2)
def test_what_cannot_be_exact_is_refused(tmp_path, settings, words):
    with pytest.raises(InputError, match=f"train.exact .*{words}"):
        train(tmp_path, **EXACT | settings)


class Cached(Draws):
    """It fills a cache as it goes, and can fail in its third step."""

    config_keys: ClassVar = {"output": ("bad",)}

    def model(self):
        model = super().model()
        model.register_buffer("table", None, persistent=False)
        return model

    def loss(self, model, batch):
        assert not (self.bad and self.global_step == 2), "a bug"
        model.table = torch.ones(len(batch["x"]))
        return super().loss(model, batch)


@on_ranks(1)
def test_a_cache_is_not_saved_and_a_checkpoint_after_a_failure_gets_a_warning(tmp_path):
    train(tmp_path, Cached, stop_at=1, **EXACT)
    with pytest.raises(AssertionError, match="a bug"):
        train(tmp_path, Cached, {"bad": (-1,)}, **EXACT)
    assert not any("only rank 0's buffers" in line for line in logged_warnings(tmp_path))
    train(tmp_path, Cached, **EXACT)
    assert any("only rank 0's buffers" in line for line in logged_warnings(tmp_path))
