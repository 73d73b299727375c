"""Training scripts in plain PyTorch, with and without a silent bug: `scripts.py CASE ...`."""

import copy
import hashlib
import itertools
import os
import random
import sys

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
DEVICE = torch.device(f"cuda:{RANK}" if os.environ.get("CUDA_VISIBLE_DEVICES") else "cpu")
DRAWS = torch.Generator().manual_seed(1)
X, Y = torch.randn(64, 6, generator=DRAWS), torch.randint(3, (64,), generator=DRAWS)
ALL = TensorDataset(X, Y)
ERRORS, NOTES, SOUND = {}, {}, {}


def case(kind, finding=None):
    def register(function):
        kind[function.__name__] = (function, finding)
        return function

    return register


def net(*middle):
    return nn.Sequential(nn.Linear(6, 12), *middle, nn.Tanh(), nn.Linear(12, 3)).to(DEVICE)


def split(dataset=ALL, size=8, **options):
    return DataLoader(dataset, size, sampler=DistributedSampler(dataset, **options))


def plain_loss(model, x, y):
    return F.cross_entropy(model(x), y)


def train(model=None, loader=None, optimizer=None, loss=plain_loss, epochs=2, sets_epoch=True, steps=None, **hooks):
    model, loader = DDP(net()) if model is None else model, split() if loader is None else loader
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    for epoch in range(epochs):
        if sets_epoch and hasattr(getattr(loader, "sampler", None), "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for x, y in itertools.islice(loader, steps):  # the loop
            optimizer.zero_grad()
            value = loss(model, x.to(DEVICE), y.to(DEVICE))
            value.backward()
            hooks.get("after_backward", id)(model)
            optimizer.step()
        hooks.get("after_epoch", id)(value)
    return model


def evaluate(model, loader):
    with torch.no_grad():
        return sum((model(x.to(DEVICE)).argmax(1).cpu() == y).sum() for x, y in loader).float()


def averaged(value):
    dist.all_reduce(value := value.detach().clone())
    return value / SIZE


def average_gradients(model):
    for parameter in model.parameters():
        parameter.grad = averaged(parameter.grad)


def sharded(model, **options):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, **options)


class Stream(data.IterableDataset):
    def __init__(self, by_rank=True, by_worker=True, order=range(64)):
        self.by_rank, self.by_worker, self.order = by_rank, by_worker, list(order)

    def __iter__(self):
        order, worker = self.order[RANK::SIZE] if self.by_rank else self.order, data.get_worker_info()
        return (ALL[k] for k in (order[worker.id :: worker.num_workers] if worker and self.by_worker else order))


class Augmented(data.Dataset):
    def __init__(self, generator=None):
        self.generator, self.rows = generator, X

    def __len__(self):
        return 64

    def __getitem__(self, k):
        return X[k] + (self.generator.random() if self.generator else torch.rand(())), Y[k]


def own(values):
    return values[RANK::SIZE]


def offsets(generator=None):
    return ((X[rows], Y[rows]) for rows in (torch.randint(64, (8,), generator=generator) for _ in range(6)))


# ---- Certain ----

SAME = "the ranks train on the same samples"
UNSHARED = "the gradients aren't shared"


@case(ERRORS, "every epoch has the same order")
def no_set_epoch():
    return train(sets_epoch=False)


@case(ERRORS, "every epoch has the same order")
def no_set_epoch_with_persistent_workers():
    loader = DataLoader(ALL, 8, sampler=DistributedSampler(ALL), num_workers=1, persistent_workers=True)
    return train(loader=loader, sets_epoch=False, epochs=5)


@case(ERRORS, "every epoch has the same order")
def always_the_first_epoch():
    loader = split()
    return train(loader=loader, sets_epoch=False, after_epoch=lambda _: loader.sampler.set_epoch(0))


@case(ERRORS, SAME)
def no_sampler():
    return train(loader=DataLoader(ALL, 8, shuffle=True))


@case(ERRORS, SAME)
def no_sampler_with_own_seeds():
    torch.manual_seed(RANK)
    return train(loader=DataLoader(ALL, 8, shuffle=True))


@case(ERRORS, SAME)
def no_sampler_with_own_dropout():
    torch.manual_seed(RANK)
    return train(DDP(net(nn.Dropout())), DataLoader(ALL, 8))


@case(ERRORS, SAME)
def no_sampler_with_own_augmentation():
    torch.manual_seed(RANK)
    return train(loader=DataLoader(Augmented(), 8))


@case(ERRORS, SAME)
def one_batch_on_all_ranks():
    return train(loader=[(X, Y)] * 3)


@case(ERRORS, SAME)
def no_sampler_under_fsdp():
    return train(sharded(net()), DataLoader(ALL, 8))


@case(ERRORS, SAME)
def stream_not_split_by_rank():
    return train(loader=DataLoader(Stream(by_rank=False), 8))


@case(ERRORS, "the workers give the same samples")
def stream_not_split_by_worker():
    return train(loader=DataLoader(Stream(by_worker=False), 8, num_workers=2))


@case(ERRORS, SAME)
def offsets_from_one_seed():
    return train(loader=offsets(), epochs=1)


@case(ERRORS, "the sampler's seed differs by rank")
def seed_by_rank():
    return train(loader=split(seed=RANK))


@case(ERRORS, "the split of the data differs by rank")
def random_split_by_rank():
    torch.manual_seed(RANK)
    return train(loader=split(data.random_split(ALL, [48, 16])[0]))


@case(ERRORS, "the split of the data differs by rank")
def permutation_by_rank():
    rows = np.random.RandomState(RANK).permutation(64)[:48]
    return train(loader=split(TensorDataset(X[rows], Y[rows])))


@case(ERRORS, UNSHARED)
def round_the_wrapper():
    return train(loss=lambda model, x, y: F.cross_entropy(model.module(x), y))


@case(ERRORS, UNSHARED)
def no_wrapper():
    torch.manual_seed(RANK)
    return train(net(), after_epoch=averaged)


@case(ERRORS, UNSHARED)
def always_no_sync():
    with (model := DDP(net())).no_sync():
        return train(model)


@case(ERRORS, UNSHARED)
def head_outside_the_wrapper():
    return train(nn.Sequential(DDP(net()), nn.Linear(3, 3).to(DEVICE)))


@case(ERRORS, "the replicas differ")
def averaged_by_hand_from_other_weights():
    torch.manual_seed(RANK)
    return train(net(), after_backward=average_gradients)


@case(ERRORS, "parameters are unfrozen after wrapping")
def unfrozen_after_wrapping():
    model = net()
    model[0].requires_grad_(False)
    epochs = itertools.count()
    return train(DDP(model), epochs=12, after_epoch=lambda _: model[0].requires_grad_(next(epochs) >= 10))


@case(ERRORS, "the optimizer is older than the sharding")
def optimizer_before_sharding():
    optimizer = torch.optim.SGD((model := net()).parameters(), 0.1)
    return train(sharded(model), optimizer=optimizer)


def with_a_plateau(score):
    optimizer = torch.optim.SGD((model := DDP(net())).parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    return train(model, optimizer=optimizer, after_epoch=lambda loss: schedule.step(score(loss).item()))


@case(ERRORS, "a plateau schedule gets a local score")
def local_plateau():
    return with_a_plateau(lambda loss: loss)


@case(ERRORS, "the learning rates differ")
def rate_by_rank():
    return train(model := sharded(net()), optimizer=torch.optim.SGD(model.parameters(), 0.1 + RANK / 100))


@case(ERRORS, "several ranks save to one path")
def all_save():
    torch.save((model := train()).state_dict(), "model.pt")
    return model


# ---- Worth a note ----


@case(NOTES, "the ranks have the same dropout or noise")
def same_dropout():
    return train(DDP(net(nn.Dropout())))


@case(NOTES, "the ranks have the same dropout or noise")
def same_noise():
    return train(loss=lambda model, x, y: plain_loss(model, x + torch.randn_like(x), y))


@case(NOTES, "the ranks have the same augmentation")
def same_augmentation():
    return train(loader=DataLoader(Augmented(), 8, sampler=DistributedSampler(ALL), num_workers=1))


@case(NOTES, "the workers have the same augmentation")
def same_augmentation_in_workers():
    return train(loader=DataLoader(Augmented(random.Random(RANK)), 8, sampler=DistributedSampler(ALL), num_workers=2))


@case(NOTES, "an evaluation is padded")
def padded_evaluation():
    averaged(evaluate(model := train(), split(data.Subset(ALL, range(31)))))
    return model


@case(NOTES, "an evaluation isn't joined")
def unjoined_evaluation():
    return train(model := DDP(net()), after_epoch=lambda _: evaluate(model, split(shuffle=False)))


def masked_sum(model, x, y):
    return (F.cross_entropy(model(x), y, reduction="none") * (y > 0)).sum(), (y > 0).sum()


@case(NOTES, "the loss is divided by a local count")
def local_count():
    return train(loss=lambda *batch: torch.div(*masked_sum(*batch)))


@case(NOTES, "the loss is divided by a local count")
def ignored_labels():
    return train(loss=lambda model, x, y: F.cross_entropy(model(x), y, ignore_index=0) / 2)


class Centred(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.join = join
        self.register_buffer("centre", torch.zeros(12))

    def forward(self, x):
        self.centre.lerp_(self.join(x.detach().mean(0)), 0.1)
        return x - self.centre


@case(NOTES, "a buffer follows one rank's samples")
def local_buffer():
    return train(DDP(net(Centred(lambda mean: mean))))


@case(NOTES, "BatchNorm sees very few samples")
def batchnorm_on_two():
    return train(DDP(net(nn.BatchNorm1d(12))), split(size=2))


@case(NOTES, "a gradient doesn't pass an all_gather")
def raw_all_gather():
    def loss(model, x, y):
        logits = model(x)
        dist.all_gather(parts := [torch.empty_like(logits) for _ in range(SIZE)], logits)
        return F.cross_entropy(logits @ torch.cat(parts).T, y)

    return train(loss=loss)


@case(NOTES, "the ranks split different data sets")
def own_shard_split_again():
    return train(loader=split(TensorDataset(own(X), own(Y))))


@case(NOTES, SAME)
def same_samples_with_own_noise():
    torch.manual_seed(RANK)
    return train(loader=DataLoader(ALL, 8), loss=lambda model, x, y: plain_loss(model, x + torch.randn_like(x), y))


@case(NOTES, "several ranks save to one path")
def saving_in_turn():
    model = train()
    for rank in range(SIZE):
        if rank == RANK:
            torch.save(model.state_dict(), "model.pt")
        dist.barrier()
    return model


@case(NOTES, UNSHARED)
def an_ensemble():
    torch.manual_seed(RANK)
    return train(net(), DataLoader(ALL, 8, shuffle=True))


# ---- Sound, and near those ----

sound = case(SOUND)


@sound
def plain():
    return train()


@sound
def fixed_order():
    return train(loader=split(shuffle=False), sets_epoch=False, epochs=5)


@sound
def each_epoch_twice():
    model, loader = DDP(net()), split()
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        train(model, loader, sets_epoch=False)
    return model


@sound
def one_epoch_for_each_of_two_models():
    return [train(epochs=1, sets_epoch=False) for _ in range(2)][1]


@sound
def new_sampler_each_epoch():
    model = DDP(net())
    for epoch in range(3):
        train(model, split(seed=epoch), epochs=1)
    return model


@sound
def endless_sampler():
    draws = torch.Generator().manual_seed(RANK)
    endless = (k for _ in itertools.count() for k in torch.randperm(64, generator=draws).tolist())
    return train(loader=DataLoader(ALL, 8, sampler=endless), steps=8)


@sound
def with_replacement():
    torch.manual_seed(RANK)
    return train(loader=DataLoader(ALL, 8, sampler=data.WeightedRandomSampler(Y + 1.0, 64)))


@sound
def own_shard():
    return train(loader=DataLoader(TensorDataset(own(X), own(Y)), 8, shuffle=True))


@sound
def own_subset():
    torch.manual_seed(RANK)
    return train(loader=DataLoader(data.Subset(ALL, own(range(64))), 8, shuffle=True))


@sound
def warm_up_on_one_batch():
    return train(train(loader=[(X[:8], Y[:8])] * 3))


@sound
def own_head_with_its_own_rate():
    model = nn.Sequential(DDP(net()), nn.Linear(3, 3).requires_grad_(False))
    groups = [{"params": model[0].parameters()}, {"params": model[1].parameters(), "lr": RANK / 10}]
    return train(model, optimizer=torch.optim.SGD(groups, 0.1))


@sound
def own_augmentation_sliced_afterwards():
    torch.manual_seed(RANK)
    return train(loader=DataLoader(Augmented(), 16), loss=lambda model, x, y: plain_loss(model, own(x), own(y)))


@sound
def true_duplicates():
    return train(loader=split(TensorDataset(X.repeat_interleave(2, 0), Y.repeat_interleave(2)), shuffle=False))


@sound
def few_distinct_samples():
    return train(loader=DataLoader(Stream(order=[k % 3 for k in range(64)]), 4, num_workers=2))


@sound
def repeated_augmentation():
    class Repeated(DistributedSampler):
        def __iter__(self):
            order = torch.randperm(64, generator=torch.Generator().manual_seed(self.epoch))
            return iter(own(order.repeat_interleave(3))[:32].tolist())

    return train(loader=DataLoader(ALL, 8, sampler=Repeated(ALL)))


@sound
def sliced_afterwards():
    return train(loader=DataLoader(ALL, 16, shuffle=True), loss=lambda model, x, y: plain_loss(model, own(x), own(y)))


@sound
def sliced_inside_the_model():
    class Slicing(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net(nn.Dropout())

        def forward(self, *, x, y):
            return plain_loss(self.net, own(x), own(y))

    torch.manual_seed(RANK)
    return train(DDP(Slicing()), DataLoader(ALL, 16), loss=lambda model, x, y: model(x=x, y=y))


@sound
def one_graph_with_own_targets():
    return train(loader=[(X, Y)] * 4, loss=lambda model, x, y: F.cross_entropy(own(model(x)), own(y)))


@sound
def split_stream():
    return train(loader=DataLoader(Stream(), 4, num_workers=2))


@sound
def offsets_from_own_seeds():
    return train(loader=offsets(torch.Generator().manual_seed(RANK)), epochs=1)


@sound
def seeded_split():
    torch.manual_seed(RANK)
    return train(loader=split(data.random_split(ALL, [48, 16], torch.Generator().manual_seed(0))[0]))


@sound
def own_draws():
    model = DDP(net(nn.Dropout()))
    torch.manual_seed(RANK)
    return train(model, DataLoader(Augmented(), 8, sampler=DistributedSampler(ALL), num_workers=2))


@sound
def evaluation_on_rank_0():
    model = DDP(net())
    return train(model, after_epoch=lambda _: RANK or evaluate(model.module, DataLoader(ALL, 8)))


@sound
def evaluation_of_all_on_each_rank():
    return train(model := DDP(net()), after_epoch=lambda _: evaluate(model, DataLoader(ALL, 8)))


@sound
def joined_evaluation():
    return train(model := DDP(net()), after_epoch=lambda _: averaged(evaluate(model, split())))


@sound
def accumulation_with_no_sync():
    def loss(model, x, y):
        with model.no_sync():
            plain_loss(model, x[:4], y[:4]).backward()
        return plain_loss(model, x[4:], y[4:])

    return train(loss=loss)


@sound
def gan():
    maker, critic = DDP(nn.Linear(2, 6).to(DEVICE)), DDP(net())
    first, second = (torch.optim.Adam(each.parameters()) for each in (critic, maker))
    torch.manual_seed(RANK)
    for x, _ in split():
        fake = maker(torch.randn(8, 2, device=DEVICE))
        first.zero_grad()
        (critic(fake.detach()) - critic(x.to(DEVICE))).mean().backward()
        first.step()
        second.zero_grad()
        (-critic.module(fake)).mean().backward()
        second.step()
    return maker


@sound
def gradients_averaged_by_hand():
    return train(net(), after_backward=average_gradients)


@sound
def weights_averaged_each_epoch():
    model = net()
    return train(model, after_epoch=lambda _: [each.data.copy_(averaged(each)) for each in model.parameters()])


@sound
def post_local_sgd():
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as hook

    model = DDP(net())
    model.register_comm_hook(hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], 2), hook.post_localSGD_hook)
    return train(model)


@sound
def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return train(model := DDP(net()), optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))


@sound
def fsdp():
    return train(sharded(net()))


@sound
def tensor_parallelism():
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    mesh = dist.device_mesh.init_device_mesh(DEVICE.type, (SIZE,))
    return train(parallel.parallelize_module(nn.Sequential(*net(), nn.Linear(3, 3)), mesh, plan), DataLoader(ALL, 8))


@sound
def tensor_parallelism_by_hand():
    from torch.distributed.nn.functional import all_reduce

    torch.manual_seed(RANK)
    return train(
        net(),
        DataLoader(ALL, 8),
        loss=lambda model, x, y: F.cross_entropy(all_reduce(model(x), group=dist.group.WORLD), y),
    )


@sound
def compiled_whole():
    return train(DDP(torch.compile(net(), fullgraph=True, backend="aot_eager")))


@sound
def compiled_round_ddp():
    return train(torch.compile(DDP(net()), backend="eager"))


@sound
def unused_and_frozen_parameters():
    model = net()
    model.spare = nn.Parameter(torch.ones(2, device=DEVICE))
    model[0].requires_grad_(False)
    return train(DDP(model, find_unused_parameters=True))


@sound
def wrapped_anew_after_unfreezing():
    model = net()
    model[0].requires_grad_(False)
    train(DDP(model))
    return train(DDP(model.requires_grad_()))


@sound
def uneven_inputs_with_join():
    model = DDP(net())
    for epoch in range(2):
        with model.join():
            train(model, split(seed=epoch), epochs=1, steps=3 + RANK)
    return model


@sound
def adversarial_inputs():
    def loss(model, x, y):
        change = torch.zeros_like(x, requires_grad=True)
        (change.grad,) = torch.autograd.grad(-plain_loss(model.module, x + change, y), change)
        torch.optim.SGD([change], 0.1).step()
        return plain_loss(model, x + change.detach(), y)

    return train(loss=loss)


@sound
def teacher_and_checkpointing():
    from torch.utils.checkpoint import checkpoint

    teacher = copy.deepcopy(model := net()).requires_grad_(False)
    return train(
        DDP(model), loss=lambda model, x, y: checkpoint(F.mse_loss, model(x), 2 * teacher(x), use_reentrant=False)
    )


@sound
def averaged_plateau():
    return with_a_plateau(averaged)


@sound
def global_count():
    def loss(*batch):
        total, count = masked_sum(*batch)
        return total / count * (count / averaged(count))

    return train(loss=loss)


@sound
def shared_buffer():
    return train(DDP(net(Centred(averaged), nn.BatchNorm1d(12))))


@sound
def gather_with_gradients():
    from torch.distributed.nn.functional import all_gather

    return train(
        loss=lambda model, x, y: F.cross_entropy((z := model(x)) @ torch.cat(all_gather(z, dist.group.WORLD)).T, y)
    )


@sound
def own_files():
    model = train()
    torch.save(model.state_dict(), f"rank {RANK}.pt")
    if RANK == 0:
        for _ in range(2):
            torch.save(model.module, "model.pt")
        with open("model.pt", "rb") as file:
            print("RESULT file", hashlib.sha256(file.read()).hexdigest())
    return model


def main(*names):
    store = next(dist.rendezvous("env://"))[0]
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    for name in names:
        backend = "nccl" if DEVICE.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.PrefixStore(name, store), rank=RANK, world_size=SIZE)
        print(f"CASE {name}\n" * (RANK == 0), end="", file=sys.stderr, flush=True)
        torch.manual_seed(0)
        model = (ERRORS | NOTES | SOUND)[name][0]()
        weights = [getattr(each, "to_local", each.detach)().detach().cpu() for each in model.parameters()]
        digest = hashlib.sha256(b"".join(each.numpy().tobytes() for each in [*weights, torch.rand(1)])).hexdigest()
        print(f"RESULT {name} {RANK} {digest}\n", end="", flush=True)
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
