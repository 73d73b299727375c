"""`train.sync_bn=skippable` on models that route their samples, against the same model in one process."""

import functools
import random

import pytest
import torch
from torch import nn

import trainkit
from tests.ranks import on_ranks
from tests.train.test_recovery import BATCH, SAMPLES, assert_weights, devices, global_batches, train
from tests.train.test_trainer import ADAMW, halving
from trainkit import RankMismatch, fit
from trainkit.run import main

LAYERS, FLAGS = 6, 5
X = torch.randn(SAMPLES, 2, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


class Routed(nn.Module):
    """Runs a program: a number calls that layer, "return" ends it, and (flag, then, otherwise) parts the samples."""

    def __init__(self, program, registered):
        super().__init__()
        self.program = program
        self.layers = nn.ModuleDict(
            {str(k): nn.Sequential(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3), nn.Tanh()) for k in registered}
        )
        self.head = nn.Linear(3, 1)

    def forward(self, x, flags):
        x = x.clone()
        self.run(self.program, x, flags, torch.ones(len(x), dtype=torch.bool, device=x.device))
        return self.head(x)

    def run(self, program, x, flags, active):
        """Returns the samples that go on."""
        for instruction in program:
            if instruction == "return" or not active.any():
                return torch.zeros_like(active)
            if isinstance(instruction, int):
                x[active] = self.layers[str(instruction)](x[active].flatten(0, 1)).view(-1, 2, 3)
            else:
                flag, then, otherwise = instruction
                chosen = flags[:, flag]
                first = self.run(then, x, flags, active & chosen)
                active = first | self.run(otherwise, x, flags, active & ~chosen)
        return active


class Routing(trainkit.Recipe):
    def __init__(self, program=((0, (0,), (1,)), 2), registered=range(LAYERS), seed=0):
        self.program, self.registered = program, registered
        self.flags = torch.rand(SAMPLES, FLAGS, generator=torch.Generator().manual_seed(seed)) < 0.35

    def dataset(self, split):
        return list(zip(X, self.flags)) if split == "train" else None

    def model(self):
        return Routed(self.program, self.registered)

    def loss(self, model, batch):
        return model(*batch).square().mean()


def by_hand(recipe, start, parts=1, factory=ADAMW):
    model = recipe.model().double()
    model.load_state_dict(start)
    optimizer = factory(model.parameters())
    scheduler = halving(optimizer)
    for batch in global_batches():
        optimizer.zero_grad()
        outputs = [model(X[part], recipe.flags[part]) for part in torch.tensor(batch).tensor_split(parts)]
        torch.cat(outputs).square().mean().backward()
        optimizer.step()
        scheduler.step()
    return dict(model.state_dict())


PROGRAMS = {
    "either branch": [(0, [0], [1]), 2],
    "an early return": [0, (1, ["return"], []), 1, 2],
    "experts": [(0, [0], [(1, [1], [(2, [2], [3])])]), 4],
    "nested, with returns": [(0, [0, (1, [1, "return"], [2])], [(2, ["return"], [3])]), (3, [4], []), 5],
}


@pytest.mark.exhaustive(
    but=[
        "an early return-whole-cuda",
        "either branch-whole-cpu",
        "experts-microbatches and fillers-cpu",
        "nested, with returns-whole-cpu",
    ]
)
@devices
@pytest.mark.parametrize("parts", [1, 2], ids=["whole", "microbatches and fillers"])
@pytest.mark.parametrize("name", PROGRAMS)
@on_ranks(3, deadline=60)
def test_a_routed_model_equals_one_process(tmp_path, device, parts, name):
    """Its layers are registered backwards, so the first guess at their order is wrong."""
    recipe = Routing(PROGRAMS[name], registered=range(LAYERS)[::-1])
    start = train(recipe, tmp_path, sync_bn="skippable", accumulate=parts)
    assert_weights(tmp_path, by_hand(recipe, start, parts))


@on_ranks(3)
def test_the_stop_names_the_setting_and_the_run_resumes_with_it(tmp_path):
    recipe = Routing(PROGRAMS["experts"])
    with pytest.raises(RankMismatch, match=r"train\.sync_bn=skippable"):
        train(recipe, tmp_path)
    assert_weights(tmp_path, by_hand(recipe, train(recipe, tmp_path, sync_bn="skippable")))
    assert (
        main([f"+recipe._target_={__name__}.Routing", "train.sync_bn=skippable", "mode=verify", f"out={tmp_path}"]) == 0
    )


def draw_program(draw, unused, depth=0):
    program = []
    for _ in range(draw.randint(1, 3)):
        if depth < 2 and draw.random() < 0.55:
            branches = [draw_program(draw, unused, depth + 1) for _ in range(2)]
            program.append((draw.randrange(FLAGS), *branches))
        elif unused:
            program.append(unused.pop())
    if depth and draw.random() < 0.25:
        program.append("return")
    return program


@pytest.mark.exhaustive
@pytest.mark.slow
@on_ranks(3)
def test_random_routed_models_are_right_or_refused(tmp_path):
    """Every third model uses one layer twice, and only such a one may be refused."""
    sgd = functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9)  # Adam would blow up a gradient that should be 0
    refused = 0
    for seed in range(36):
        draw = random.Random(seed)
        uses = [*range(LAYERS - 1), draw.randrange(LAYERS - 1) if seed % 3 == 0 else LAYERS - 1]
        draw.shuffle(uses)
        recipe = Routing(draw_program(draw, uses), draw.sample(range(LAYERS), LAYERS), seed)
        (out := tmp_path / str(seed)).mkdir(exist_ok=True)
        try:
            start = train(recipe, out, sgd, sync_bn="skippable", checkpoint_every=0)
        except RankMismatch:
            assert seed % 3 == 0, recipe.program
            refused += 1
        else:
            assert_weights(out, by_hand(recipe, start, factory=sgd))
    assert 0 < refused < 12


class Crossed(Routing):
    def loss(self, model, batch):
        x, layers = batch[0].flatten(0, 1), [model.layers["0"], model.layers["1"]]
        rank = trainkit.init().rank
        if self.program == "order":
            return layers[rank](layers[1 - rank](x)).mean()
        if rank:  # in one process, these would be two calls with statistics of their own
            return layers[0](x).mean()
        return layers[0](2 * x).mean()


@pytest.mark.parametrize(("fault", "message"), [("order", "can't be merged"), ("lines", "from different lines")])
@on_ranks(2)
def test_what_has_no_one_process_result_is_refused(tmp_path, fault, message):
    with pytest.raises(RankMismatch, match=message):
        fit(Crossed(fault), tmp_path, batch_size=BATCH, precision="fp64", sync_bn="skippable", verify=False)
