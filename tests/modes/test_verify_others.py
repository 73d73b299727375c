"""`mode=verify` on losses as other people write them: with float32 constants, and with random draws."""

import inspect
import random
import re

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import trainkit
from tests.modes.test_modes import TOY, verify
from tests.ranks import on_ranks
from tests.toy import Toy


def recipe(name):
    return f"+recipe._target_={__name__}.{name}"


class Constants(Toy):
    """Each line would fail on a float64 model, or round its result."""

    weight = torch.tensor([1.0, 0.1] * 4)

    def loss(self, model, batch):
        hidden = checkpoint(
            lambda x: model.body(x).float().softmax(1, dtype=torch.float32), batch["x"], use_reentrant=False
        )
        rows = torch.zeros(len(hidden), 8)
        rows[torch.arange(len(hidden))] = hidden @ torch.eye(8, dtype=torch.float32)
        labels = batch["x"].argmax(1)
        return trainkit.Mean(cross_entropy(rows, labels, self.weight, reduction="sum"), len(labels))


@on_ranks(2)
def test_a_sound_loss_with_float32_constants_passes(tmp_path):
    code, log = verify(tmp_path, recipe("Constants"), "+recipe.dropout=0.5")
    assert code == 0 and "Dropout was set aside" in log, log
    assert torch.get_default_dtype() == torch.float32


class Detr(trainkit.Recipe):
    """Its loss divides by this rank's own number of boxes."""

    def dataset(self, split):
        boxes = [
            {"class_labels": torch.arange(k % 3 + 1), "boxes": torch.rand(k % 3 + 1, 4) / 2 + 0.2} for k in range(9)
        ]
        return [(torch.randn(3, 32, 32), each) for each in boxes]

    def collate(self, samples):
        return torch.stack([image for image, _ in samples]), [boxes for _, boxes in samples]

    def model(self):
        import transformers

        backbone = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], out_features=["stage1"])
        sizes = {f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in SIZES.items()}
        config = transformers.DetrConfig(backbone_config=backbone, d_model=8, num_queries=4, num_labels=3, **sizes)
        return transformers.DetrForObjectDetection(config)

    def loss(self, model, batch):
        return model(pixel_values=batch[0], labels=batch[1]).loss


SIZES = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}


@pytest.mark.slow
@on_ranks(2)
def test_hugging_faces_detr_gets_a_verdict(tmp_path):
    code, log = verify(tmp_path, recipe("Detr"))
    assert code == 1 and "They part in the loss" in log, log


class Drawing(Toy):
    def __init__(self, source):
        super().__init__(dropout=0.5)
        self.source = source
        self.own = np.random.default_rng(0)

    def loss(self, model, batch):
        errors = self.errors(model, batch)
        if self.source == "torch":
            errors = errors * torch.rand_like(errors)  # torch
        if self.source == "numpy":
            errors = errors * np.random.beta(1, 1)  # numpy
        if self.source == "python":
            errors = errors * random.choice([1, 2])  # python
        if self.source == "own":
            errors = errors * self.own.random()
        return trainkit.Mean(errors.sum(), len(errors))


@pytest.mark.exhaustive(but=["numpy"])
@pytest.mark.parametrize("source", ["torch", "numpy", "python"])
@on_ranks(2)
def test_the_first_draw_is_named_and_virtual_ranks_keep_it(tmp_path, source):
    lines, first = inspect.getsourcelines(Drawing)
    number = next(number for number, line in enumerate(lines, first) if line.endswith(f"# {source}\n"))
    code, log = verify(tmp_path / "unset", recipe("Drawing"), f"+recipe.source={source}")
    assert code == 2 and re.search(
        rf"first draw is at test_verify_others.py:{number} in loss(?s:.*)virtual_ranks=2", log
    )
    code, log = verify(tmp_path / "set", recipe("Drawing"), f"+recipe.source={source}", "train.virtual_ranks=3")
    assert code == 0 and "PASSED" in log and "draws more than dropout" in log and "WARNING" not in log, log


@on_ranks(2)
def test_a_generator_that_virtual_ranks_cannot_see_fails(tmp_path):
    code, log = verify(tmp_path, recipe("Drawing"), "+recipe.source=own", "train.virtual_ranks=4")
    assert code == 1 and "a generator of its own" in log, log


@pytest.mark.exhaustive(but=["4"])
@pytest.mark.parametrize("virtual", [2, 4])
@on_ranks(2, 3)
def test_with_dropout_alone_it_also_looks_at_the_cut(tmp_path, virtual):
    arguments = [*TOY, "recipe.dropout=0.5", f"train.virtual_ranks={virtual}"]
    code, log = verify(tmp_path / "sound", *arguments)
    assert code == 0 and "equal one process too" in log and "how the batch is cut" not in log, log
    code, log = verify(tmp_path / "own count", *arguments, "recipe.fault=own count")
    assert code == 0 and re.search("WARNING The result depends on how the batch is cut(?s:.*)trainkit.Mean", log), log


@pytest.mark.slow
@on_ranks(2)
def test_timms_mixup_gets_even_batches_and_its_line_is_named(tmp_path):
    arguments = ["+recipe._target_=tests.train.test_virtual_models.Vit", "train.drop_last=true"]
    code, log = verify(tmp_path / "unset", *arguments)
    assert code == 2 and re.search(r"mixup.py:\d+ in \w+, called from test_virtual_models.py:\d+ in loss", log), log
    code, log = verify(tmp_path / "set", *arguments, "train.virtual_ranks=4")
    assert code == 0, log


class Float32Parts(Toy):
    def __init__(self, part):
        super().__init__()
        self.part = part
        self.teacher = torch.nn.LSTM(4, 1).requires_grad_(False)
        for parameter in self.teacher.parameters():
            parameter.fill_(0.5)

    def loss(self, model, batch):
        errors = self.errors(model, batch)
        if self.part == "teacher":  # it checks its input's dtype
            errors = errors + 0 * self.teacher(batch["x"].float()[None])[0].flatten()
        if self.part == "slope":
            times = torch.ones(len(errors), dtype=torch.float32).requires_grad_()
            (errors,) = torch.autograd.grad((errors * times.square()).sum(), times, create_graph=True)
        if self.part == "total":
            total = torch.zeros((), dtype=torch.float32)
            total += errors.sum()
            return trainkit.Mean(total, len(errors))
        if self.part == "clamp":
            errors.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
        return trainkit.Mean(errors.sum(), len(errors))


@pytest.mark.parametrize("part", ["teacher", "slope", "total"])
@on_ranks(2)
def test_sound_losses_with_parts_in_float32_pass(tmp_path, part):
    code, log = verify(tmp_path, recipe("Float32Parts"), f"+recipe.part={part}")
    assert code == 0, log


@on_ranks(2)
def test_a_hook_that_virtual_ranks_would_scale_otherwise_fails(tmp_path):
    code, log = verify(
        tmp_path, recipe("Float32Parts"), "+recipe.part=clamp", "train.virtual_ranks=4", "train.accumulate=2"
    )
    assert code == 1 and "hook that clamps gradients" in log, log
