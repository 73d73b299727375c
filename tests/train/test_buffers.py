"""Buffers that each rank updates from its own rows, and those near them that may differ."""

import pytest
import torch
from torch import nn

import trainkit
from tests.ranks import logged_warnings, on_ranks
from trainkit import Mean, RankMismatch


class Tracking(trainkit.Recipe):
    """Its buffer doesn't bear on the loss."""

    def __init__(self, how):
        self.how = how

    def dataset(self, split):
        return torch.randn(9, 2)

    def model(self):
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        if self.how == "scripted":
            model[0] = torch.jit.script(model[0])
        model.register_buffer("centre", torch.zeros(2), persistent=self.how != "cache")
        return model

    def loss(self, model, batch):
        if model.training:
            model.centre += Mean(batch.sum(0), len(batch)).reduce() if self.how == "pooled" else batch.mean(0)
        return model(batch).square().mean()

    def after_step(self, model):
        if self.how == "reset":
            model.centre.zero_()


@pytest.mark.parametrize(
    ("how", "settings"), [("own", {"strategy": "fsdp"}), ("scripted", {}), ("own", {"sync_bn": False})], ids=str
)
@on_ranks(2)
def test_a_stored_one_stops_the_run(tmp_path, how, settings):
    with pytest.raises(RankMismatch, match=r'"centre" differs by .* between rank 0 and rank 1'):
        trainkit.fit(Tracking(how), tmp_path, **settings)


@pytest.mark.parametrize("how", ["own", "reset"])
@on_ranks(1, 2)
def test_it_stops_virtual_ranks_too(tmp_path, how):
    with pytest.raises(RankMismatch, match=r'"centre" differs by .* between rank 0 and rank'):
        trainkit.fit(Tracking(how), tmp_path, virtual_ranks=3)


@pytest.mark.parametrize(
    ("how", "settings"),
    [
        ("cache", {}),
        ("reset", {}),
        ("pooled", {"sync_bn": False}),
        ("pooled", {"virtual_ranks": 3, "sync_bn": False}),
        ("own", {"virtual_ranks": 1}),
    ],
    ids=str,
)
@on_ranks(2)
def test_sound_ones_are_left_alone(tmp_path, how, settings):
    trainkit.fit(Tracking(how), tmp_path, epochs=2, **settings)
    assert [text for text in logged_warnings(tmp_path) if "buffer" in text] == []
