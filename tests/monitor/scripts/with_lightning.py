import faults
import lightning
import torch


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = faults.model()

    def train_dataloader(self):
        return faults.own_batches()

    def training_step(self, batch, step):
        faults.in_each_step(step, self.model, self.device)
        return (self.model(batch[0]) - batch[1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
trainer = lightning.Trainer(devices=2, strategy="ddp", max_epochs=1, use_distributed_sampler=False, **quiet)
module = Module()
trainer.fit(module)  # backward
faults.finish(module)
