"""Wrong and sound losses on which the rule of `train.verify` was tuned."""

import functools
import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

import trainkit
from tests.verify.case import Case, number
from trainkit import Mean


def point():
    return {"x": torch.randn(8), "y": torch.randint(4, ())}


def mlp():
    return nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 4))


def picture():
    return {"x": torch.randn(3, 32, 32), "y": torch.randint(4, ()), "mask": torch.rand(32, 32) < torch.rand(())}


def segmenter():
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 1, 1))


def text():
    return torch.randint(1, 50, (number(3, 20),))


def padded(texts):
    ids = pad_sequence(texts, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def language_model(kind):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=50, **sizes)
    auto = transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    return auto.from_config(config)


def from_timm(name, **options):
    import timm

    return timm.create_model(name, num_classes=4, **options)


def scene():
    corners = torch.rand(number(1, 6), 2) * 30
    boxes = torch.cat([corners, corners + 12 + 20 * torch.rand_like(corners)], 1)
    return torch.rand(3, 64, 64), {"boxes": boxes, "labels": torch.ones(len(boxes), dtype=torch.long)}


def detector(kind):
    from torchvision.models import detection
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    backbone = nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.ReLU(), nn.Conv2d(32, 32, 2, 2))
    backbone.out_channels = 32
    anchors = AnchorGenerator(((16,),), ((1.0,),))
    return getattr(detection, kind)(backbone, 2, min_size=64, max_size=64, anchor_generator=anchors)


def detection_loss(model, scenes):
    return model(*map(list, zip(*scenes)))


def dice(model, batch, dims):
    chances = model(batch["x"])[:, 0].sigmoid()
    return 1 - (2 * (chances * batch["mask"]).sum(dims) / (chances + batch["mask"]).sum(dims)).mean()


def info_nce(z, others):
    z, others = F.normalize(z.float()), F.normalize(others.float())
    return F.cross_entropy(z @ others.T * 5, torch.arange(len(z)))


def asymmetric(model, batch):
    from timm.loss import AsymmetricLossMultiLabel

    return AsymmetricLossMultiLabel(reduction="sum")(model(batch["x"]), F.one_hot(batch["y"], 4))


def raw_mean(model, batch):
    loss = F.cross_entropy(model(batch["x"]), batch["y"])
    with torch.no_grad():
        dist.all_reduce(loss)
    return loss / dist.get_world_size()


def classify(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"])


def own_loss(model, batch):
    return model(**batch).loss


WEIGHTS = torch.tensor([1.0, 2, 4, 8])
RESNET = functools.partial(from_timm, "resnet10t", drop_path_rate=0.1)
WRONG = {
    "Llama's loss": Case(text, functools.partial(language_model, "llama"), own_loss, padded),
    "BERT's loss": Case(text, functools.partial(language_model, "bert"), own_loss, padded),
    "FCOS": Case(scene, functools.partial(detector, "FCOS"), detection_loss, list),
    "timm's asymmetric loss": Case(picture, RESNET, asymmetric),
    "class weights": Case(point, mlp, lambda model, b: F.cross_entropy(model(b["x"]), b["y"], WEIGHTS)),
    "Dice of the batch": Case(picture, segmenter, functools.partial(dice, dims=(0, 1, 2))),
    "masked mean": Case(picture, segmenter, lambda model, b: (model(b["x"])[:, 0] - 1)[b["mask"]].square().mean()),
    "local negatives": Case(point, mlp, lambda model, b: info_nce(model(b["x"]), model(b["x"] + 0.1))),
    "root of the mean": Case(point, mlp, lambda model, b: (model(b["x"])[:, 0] - b["y"]).square().mean().sqrt()),
    "raw mean of the loss": Case(point, mlp, raw_mean),
}


def counted(model, batch):
    tokens = (batch["labels"][:, 1:] != -100).sum()
    return Mean(model(**batch).loss * tokens, tokens)


def mixup(model, batch):
    from timm.data import Mixup
    from timm.loss import SoftTargetCrossEntropy

    x, y = Mixup(1.0, 1.0, num_classes=4)(batch["x"], batch["y"])
    return SoftTargetCrossEntropy()(model(x), y)


def diffusion(model, batch):
    time = torch.randint(1, 100, (len(batch["x"]), 1)) / 100
    noise = torch.randn_like(batch["x"])
    return F.mse_loss(model(batch["x"] * (1 - time) + noise * time).float(), noise[:, :4])


def variational(model, batch):
    mean, log_std = model(batch["x"]).float().chunk(2, 1)
    posterior = torch.distributions.Normal(mean, log_std.exp())
    return {"fit": (posterior.rsample() - batch["x"][:, :2]).square().mean(), "entropy": -posterior.entropy().mean()}


def penalty(model, batch):
    x = batch["x"].requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def critic():
    return nn.Sequential(nn.utils.spectral_norm(nn.Linear(8, 16)), nn.Softplus(), nn.Linear(16, 1))


def numpys_noise(model, batch):
    return classify(model, batch | {"x": batch["x"] + torch.tensor(np.random.randn(*batch["x"].shape)).float()})


def centred(model, batch):
    z = model(batch["x"]).float()
    return F.cross_entropy(z - Mean(z.sum(0), len(z)).reduce(), batch["y"])


def count_of_all(model, batch):
    errors = (model(batch["x"])[:, 0] - 1)[batch["mask"]].square()
    return errors.sum() / trainkit.all_reduce(batch["mask"].sum(), "mean")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(50, 8), nn.LSTM(8, 8, 2, batch_first=True, dropout=0.3)

    @torch.autocast("cpu", enabled=False)  # not every CPU has an LSTM in bfloat16
    def forward(self, batch):
        errors = self.lstm(self.embed(batch["input_ids"]))[0].float().square().sum(2) * batch["attention_mask"]
        return (errors.sum(1) / batch["attention_mask"].sum(1)).mean()


def weighted(model, batch):
    return Mean(
        F.cross_entropy(model(batch["x"]).float(), batch["y"], WEIGHTS, reduction="sum"), WEIGHTS[batch["y"]].sum()
    )


def gathered(model, batch):
    return info_nce(*trainkit.gather((model(batch["x"]), model(batch["x"] + 0.1))))


VIT = functools.partial(from_timm, "test_vit", img_size=32, drop_path_rate=0.2, patch_drop_rate=0.25)
SOUND = {
    "cross entropy": Case(point, mlp, classify),
    "a short last batch": Case(point, mlp, classify, samples=27),
    "timm's ResNet": Case(picture, RESNET, classify),
    "timm's ViT": Case(picture, VIT, classify),
    "timm's Mixup": Case(picture, RESNET, mixup),
    "Llama's tokens": Case(text, functools.partial(language_model, "llama"), counted, padded),
    "RetinaNet": Case(scene, functools.partial(detector, "RetinaNet"), detection_loss, list),
    "Dice of each picture": Case(picture, segmenter, functools.partial(dice, dims=(1, 2))),
    "class weights in a Mean": Case(point, mlp, weighted),
    "gathered negatives": Case(point, mlp, gathered),
    "diffusion": Case(point, mlp, diffusion),
    "variational": Case(point, mlp, variational),
    "gradient penalty": Case(point, critic, penalty),
    "NumPy's noise": Case(point, mlp, numpys_noise),
    "a choice for the batch": Case(point, mlp, lambda model, b: classify(model, b | {"x": b["x"] * random.random()})),
    "centred over all ranks": Case(point, mlp, centred),
    "the count of all ranks": Case(picture, segmenter, count_of_all),
    "LSTM": Case(text, Recurrent, lambda model, batch: model(batch), padded),
    "checkpointing": Case(point, mlp, lambda model, b: checkpoint(classify, model, b, use_reentrant=False)),
    "weight decay": Case(point, mlp, lambda model, b: classify(model, b) + model[0].weight.square().sum()),
}
