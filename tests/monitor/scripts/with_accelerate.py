import faults
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=not faults.ON_GPU)
model = faults.model()
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
for step, (x, y) in enumerate(faults.own_batches()):
    faults.in_each_step(step, model, accelerator.device)
    optimizer.zero_grad()
    loss = (model(x.to(accelerator.device)) - y.to(accelerator.device)).square().mean()
    accelerator.backward(loss)  # backward
    optimizer.step()
    loss.item()
faults.finish(model)
accelerator.end_training()
