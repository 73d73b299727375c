"""Optimisers that need more than `step`: schedule-free ones and ZeRO, against plain torch in one process."""

import functools

import pytest
import schedulefree
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer

import trainkit
from tests.checkpoint.test_resume import assert_same_weights, train
from tests.ranks import on_ranks, run_on
from tests.toy import Toy
from tests.train.test_wrong_answers import constant

SCHEDULE_FREE = {
    "AdamW": functools.partial(schedulefree.AdamWScheduleFree, lr=0.05),
    "wrapper": lambda parameters: schedulefree.ScheduleFreeWrapper(torch.optim.SGD(parameters, lr=0.05)),
}
ZERO = functools.partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW, lr=0.01)


def doubled(batch):
    return batch | {"x": batch["x"].double(), "y": batch["y"].double()}


def by_hand(factory, start):
    """The eval weights after three epochs, and their score."""
    recipe = Toy()
    model, dataset = recipe.model().double(), recipe.dataset("train")
    model.load_state_dict(start)
    optimizer = factory(model.parameters())
    optimizer.train()
    sampler = trainkit.RankSampler(dataset, 4, rank=0, world_size=1)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for positions in sampler:
            optimizer.zero_grad()
            recipe.errors(model, doubled(recipe.collate([dataset[k] for k in positions]))).mean().backward()
            optimizer.step()
    optimizer.eval()
    validation = doubled(recipe.collate(list(recipe.dataset("val"))))
    return dict(model.state_dict()), recipe.errors(model.eval(), validation).mean().item()


@pytest.mark.parametrize(
    ("kind", "strategy", "device"),
    [("AdamW", "ddp", "cpu"), ("AdamW", "fsdp", "cpu"), ("wrapper", "ddp", "cpu"), ("AdamW", "ddp", "cuda")],
)
@on_ranks(2)
def test_a_schedule_free_optimizers_eval_weights_are_scored_and_saved(tmp_path, kind, strategy, device):
    torch.manual_seed(0)
    start = Toy().model().double().state_dict()
    path = tmp_path / f"start-{trainkit.init().rank}.pt"
    torch.save(start, path)
    settings = {"optimizer": SCHEDULE_FREE[kind], "scheduler": constant, "weights": path, "strategy": strategy}
    scores = train(tmp_path / "whole", eval_every=0, **settings)
    weights, score = by_hand(SCHEDULE_FREE[kind], start)
    assert scores["val/error"] == pytest.approx(score, abs=1e-9)
    for name in ("model.pt", "best.pt"):
        torch.testing.assert_close(torch.load(tmp_path / "whole" / name), weights, rtol=0, atol=1e-9)
    last = tmp_path / "whole/checkpoints/step-00000009.pt"
    assert trainkit.evaluate(Toy(), last, out=tmp_path / "eval", precision="fp64") == pytest.approx(scores)

    for stop_at in (4, None):
        train(tmp_path / "parts", stop_at=stop_at, eval_every=1, **settings)
    assert_same_weights(tmp_path / "whole", tmp_path / "parts", 0)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_zero_saves_and_resumes_on_other_ranks(tmp_path, device):
    run_on(1, train, tmp_path / "plain", optimizer=functools.partial(torch.optim.AdamW, lr=0.01))
    for ranks, stop_at in ((2, 4), (3 if device == "cpu" else 2, 7), (2, None)):
        run_on(ranks, train, tmp_path / "zero", optimizer=ZERO, stop_at=stop_at, device=device)
    assert_same_weights(tmp_path / "plain", tmp_path / "zero", 1e-9)


class Counting(torch.optim.SGD):
    """It keeps state beside that of the parameters, as timm's Kron keeps its generator's."""

    steps = 0

    def step(self):
        self.steps += 1
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.grad /= self.steps
        super().step()

    def state_dict(self):
        return super().state_dict() | {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state.get("steps", 0)
        super().load_state_dict(state)


@pytest.mark.parametrize("is_sharded", [False, True])
@on_ranks(2)
def test_an_optimizers_further_state_is_resumed(tmp_path, is_sharded):
    options = {"optimizer": functools.partial(Counting, lr=0.1), "sharded_checkpoints": is_sharded}
    whole = train(tmp_path / "whole", **options)
    train(tmp_path / "parts", stop_at=4, **options)
    assert train(tmp_path / "parts", **options) == whole


class OnlyTheHead(Toy):
    def parameters(self, model):
        return model.head.parameters()


@on_ranks(1)
def test_fp16_clips_as_fp32_does_where_the_optimizer_leaves_parameters_out(tmp_path):
    heads = {}
    for precision, rate in (("fp32", 0.0), ("fp32", 0.5), ("fp16", 0.5)):
        out, optimizer = tmp_path / f"{precision}-{rate}", functools.partial(torch.optim.SGD, lr=rate)
        trainkit.fit(
            OnlyTheHead(), out, optimizer, constant, batch_size=11, steps=30, clip_norm=0.1, precision=precision
        )
        heads[precision, rate] = torch.load(out / "model.pt")["head.0.weight"]
    assert (heads["fp16", 0.5] - heads["fp32", 0.5]).norm() < 0.3 * (heads["fp32", 0.0] - heads["fp32", 0.5]).norm()


@on_ranks(1)
def test_a_schedulers_missing_argument_does_not_get_the_runs_length(tmp_path):
    with pytest.raises(trainkit.InputError, match=r"scheduler\.gamma has no default"):
        train(tmp_path / "refused", scheduler=torch.optim.lr_scheduler.ExponentialLR)
    train(tmp_path / "sound", scheduler=torch.optim.lr_scheduler.CosineAnnealingLR)
