import os

import faults
import torch
from torch.distributed import destroy_process_group, init_process_group

device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if faults.ON_GPU else torch.device("cpu")
if faults.ON_GPU:
    torch.cuda.set_device(device)
init_process_group("nccl" if faults.ON_GPU else "gloo")
try:
    model = torch.nn.parallel.DistributedDataParallel(faults.model().to(device))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, (x, y) in enumerate(faults.own_batches()):
        faults.in_each_step(step, model, device)
        optimizer.zero_grad()
        loss = (model(x.to(device)) - y.to(device)).square().mean()
        loss.backward()  # backward
        optimizer.step()
        loss.item()
    faults.finish(model)
finally:
    destroy_process_group()
