"""DDP's buckets and our collectives use two NCCL communicators, which all ranks must launch in one order.

On simulated GPUs every test checks that order, and a wrong one also hangs. These are the steps that would upset it.
"""

import copy
import os
import re

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import trainkit
from tests.gpu import simulator
from tests.gpu.simulator import journal
from tests.ranks import on_ranks, run_on, torchrun
from tests.test_docs import SCRIPTS, run_script
from tests.toy import Net, Toy
from tests.train.test_trainer import check

SMALL_BUCKETS = {"bucket_cap_mb": 1e-4}


class Deep(Net):
    """Several buckets lie between its BatchNorm layers."""

    def __init__(self):
        super().__init__(norm=True, dropout=0.0)
        for _ in range(2):
            self.body.extend([nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh()])


class Bucketed(Toy):
    wrapper = "plain"

    def model(self):
        model = Deep()
        del model.never
        if self.fault != "rare":
            del model.rare
        return model

    def wrap(self, module):
        wrapped = DistributedDataParallel(module, find_unused_parameters=self.wrapper == "find unused", **SMALL_BUCKETS)
        if self.wrapper == "own hook":
            wrapped.register_comm_hook(None, allreduce_hook)
        return wrapped


@pytest.mark.parametrize("wrapper", ["plain", "own hook", "find unused"])
@pytest.mark.parametrize("arguments", [{"samples": 5}, {"samples": 8, "fault": "rare"}], ids=["filler", "rare"])
@on_ranks(2, 3, device="cuda", deadline=60)
def test_a_recipe_with_uneven_ranks(tmp_path, wrapper, arguments):
    recipe = Bucketed(**arguments)
    recipe.wrapper = wrapper
    check(recipe, tmp_path)


def backward_launches(recipe, out):
    """The last step's all-reduces: D for one of DDP's, o for one of ours."""
    trainkit.fit(recipe, out, batch_size=4, steps=2, eval_every=0, precision="fp64")
    launches = journal.own().launches
    ddp = next(launch.communicator for launch in reversed(launches) if launch.operation.startswith("all_reduce"))
    letters = {"all_reduce": "o", "all_gather": "|"}  # the forward pass gathers
    text = "".join(
        "D" if launch.communicator == ddp else letters.get(launch.operation.partition("(")[0], "")
        for launch in launches
    )
    return [part for part in text.split("|") if "o" in part][-1]


class Counting(Bucketed):
    """Notes the host's waits for the device, from the end of each forward pass to the last BatchNorm in backward."""

    def loss(self, model, batch):
        self.waits = []
        for layer in (model.body[-2], model.body[1]):
            layer.weight.register_hook(lambda _: self.waits.append(simulator.syncs()))
        return super().loss(model, batch)


@on_ranks(2, device="cuda")
def test_buckets_overlap_with_backward_and_no_layer_waits_for_the_device(tmp_path):
    if not simulator.is_active():
        return  # only the simulator keeps a journal
    assert re.fullmatch("D*o(D+o){2}D+", backward_launches(recipe := Counting(samples=8), tmp_path / "even"))
    assert len(set(recipe.waits)) == 1
    assert re.fullmatch("oooD+", backward_launches(recipe := Counting(samples=5), tmp_path / "filler"))
    assert len(set(recipe.waits)) == 1


@pytest.mark.parametrize("find_unused", [False, True])
@on_ranks(2, 3, device="cuda", deadline=60)
def test_the_users_own_ddp_loop(find_unused):
    """Five samples in batches of four leave a filler. With `find_unused`, only sample 3's rank uses `rare`."""
    world = trainkit.init()
    torch.manual_seed(0)
    x, plain = torch.randn(5, 2, 4, dtype=torch.float64), Deep().double()
    del plain.never

    class Routed(nn.Module):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def forward(self, x, rare):
            x = x.flatten(0, 1)
            if rare.any() or not find_unused:  # it is in DDP's first bucket, and its gradient comes last
                x = x + self.net.rare(x.repeat(1, 2)) * rare.repeat_interleave(2)[:, None]
            return self.net(x)[1]

    model = Routed(trainkit.sync_batchnorm(copy.deepcopy(plain))).to(world.device)
    ddp = DistributedDataParallel(model, find_unused_parameters=find_unused, **SMALL_BUCKETS)
    optimizers = [torch.optim.SGD(module.parameters(), 0.1) for module in (plain, ddp)]
    rare = torch.arange(5) == 3
    for _ in range(2):
        loader = trainkit.Loader(list(zip(x, rare)), 4, shuffle=False)
        for batch, whole in zip(loader, zip(x.split(4), rare.split(4)), strict=True):
            with loader.step():
                trainkit.gather(ddp(*batch)).logsumexp(0).backward()
            Routed(plain)(*whole).logsumexp(0).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close(model.net.state_dict(), plain.state_dict(), rtol=0, atol=1e-10, check_device=False)


@pytest.mark.parametrize("name", ["README-0", "api-0"])
def test_the_manuals_own_loops(tmp_path, name):
    assert "DistributedDataParallel" in SCRIPTS[name]
    (tmp_path / "example.py").write_text(SCRIPTS[name])
    run_on(3 if name.startswith("README") else 2, run_script, tmp_path / "example.py", device="cuda")


BOUND_TO_ITS_DEVICE = """
import os, pathlib, torch
from tests.toy import Toy
from tests.train.test_trainer import check

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
torch.distributed.init_process_group("nccl", device_id=device)
check(Toy(samples=5, fault="rare"), pathlib.Path("."))
"""


def test_in_a_users_group_that_is_bound_to_its_device(tmp_path):
    """torch then connects at once, and makes further groups by splitting that one."""
    (tmp_path / "job.py").write_text(BOUND_TO_ITS_DEVICE)
    job = torchrun(tmp_path, 2, "job.py", gpus=2).finish()
    assert job.code == 0 and "2 ranks on cuda" in job.output, job.output


@on_ranks(2, device="cuda")
def test_nccl_is_told_to_keep_the_order_of_launch_between_communicators():
    assert os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] == "1"


UNDER_LIGHTNING = """
import lightning, torch, trainkit

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        rows = trainkit.gather(self.layer(batch))
        assert len(rows) == 4 and rows.is_cuda
        return rows.mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(accelerator="cuda", devices=2, strategy="ddp", max_epochs=1, **quiet)
trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(8, 2), 2))
"""
IMPORTED_LATE = """
import os, torch

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
torch.distributed.init_process_group("nccl", device_id=device)
torch.distributed.all_reduce(torch.ones(1, device=device))
import trainkit

rows = trainkit.gather(torch.ones(50_000 * (1 + device.index), device=device))
assert rows.device == device and rows.sum().item() == 150_000
"""


@pytest.mark.parametrize(("script", "warnings"), [(UNDER_LIGHTNING, 0), (IMPORTED_LATE, 1)], ids=["Lightning", "late"])
def test_in_a_group_that_is_made_before_trainkit_is_called(tmp_path, script, warnings):
    """The journal's check fails a job that uses two communicators, unless NCCL was told in time."""
    (tmp_path / "job.py").write_text(script)
    job = torchrun(tmp_path, 2, "job.py", gpus=2, fresh=True).finish()
    assert job.code == 0 and job.output.count("Import trainkit first") == warnings, job.output
