"""Scripts with Accelerate, Lightning, transformers' Trainer and mp.spawn: `libraries.py LIBRARY [BUG]`."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler

from tests.checks.scripts import ALL, DDP, X, Y, net, plain_loss, split, train

BUG = "".join(sys.argv[2:])


def finish(model, rank):
    print(f"RESULT {rank} {sum(each.double().sum().item() for each in model.parameters())!r}\n", end="", flush=True)
    if rank == 0:
        torch.save(model.state_dict(), "final.pt")


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), net()
    loader = split() if BUG else DataLoader(ALL, 8, shuffle=True)
    parts = model, torch.optim.SGD(model.parameters(), 0.1), loader, DataLoader(ALL, 8)
    model, optimizer, loader, validation = accelerator.prepare(*parts)
    for _ in range(2):
        for x, y in loader:
            optimizer.zero_grad()
            accelerator.backward(plain_loss(model, x, y))
            optimizer.step()
        with torch.no_grad():
            for x, _ in validation:
                accelerator.gather_for_metrics(model(x))
    finish(model, accelerator.process_index)


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net()

        def training_step(self, batch):
            return plain_loss(self.net, *batch)

        def validation_step(self, batch):
            self.log("loss", plain_loss(self.net, *batch), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    lightning.seed_everything(0)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, use_distributed_sampler=not BUG, **quiet
    )
    trainer.fit(module := Module(), DataLoader(ALL, 8, shuffle=True), DataLoader(ALL, 8))
    finish(module, trainer.global_rank)


def trainer():
    import transformers

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net()

        def forward(self, x, labels):
            return {"loss": F.cross_entropy(logits := self.net(x), labels), "logits": logits}

    class Own(transformers.Trainer):
        def get_train_dataloader(self):
            return DataLoader(rows, 8, sampler=DistributedSampler(rows)) if BUG else super().get_train_dataloader()

    rows = [{"x": x, "labels": y} for x, y in zip(X, Y)]
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "ddp_backend": "gloo"}
    settings = transformers.TrainingArguments("out", num_train_epochs=2, eval_strategy="epoch", **quiet)
    Own(model := Model(), settings, train_dataset=rows, eval_dataset=rows).train()
    finish(model, dist.get_rank())


def spawned(rank):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    finish(train(DDP(net()), sets_epoch=not BUG), rank)
    dist.destroy_process_group()


def spawn():
    torch.multiprocessing.spawn(spawned, nprocs=2)
    print("The parent goes on", os.path.exists("final.pt"))


torch.manual_seed(0)
if __name__ == "__main__":
    globals()[sys.argv[1]]()
