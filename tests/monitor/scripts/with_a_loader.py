"""trainkit's utilities under Lightning's own launcher: `with_a_loader.py EPOCHS [init]`. It resumes where it can."""

import os
import sys

import lightning
import torch

import trainkit

if "init" in sys.argv:
    trainkit.init()
loader = trainkit.Loader([{"x": torch.ones(2), "id": k} for k in range(9)], batch_size=4)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        with loader.step():
            ids = trainkit.gather(batch["id"]).tolist()
            loss = trainkit.Mean(self.layer(batch["x"]).sum(), len(batch["x"])).reduce()
        self.print(f"BATCH {self.current_epoch} {sorted(ids)} of {self.trainer.world_size}")
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


saving = lightning.pytorch.callbacks.ModelCheckpoint(".", save_last=True)
options = {"logger": False, "enable_progress_bar": False, "callbacks": [saving]}
trainer = lightning.Trainer(devices=2, strategy="ddp", max_epochs=int(sys.argv[1]), **options)
trainer.fit(Module(), loader, ckpt_path="last.ckpt" if os.path.exists("last.ckpt") else None)
