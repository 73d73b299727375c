"""Wrong and sound losses that were written once the rule of `train.verify` was fixed, without sight of it."""

import copy
import functools

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

import trainkit
from tests.verify.case import Case, number
from trainkit import Mean

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def row():
    return {"x": torch.randn(12), "y": torch.randint(3, ()), "reward": torch.randn(())}


def net(outputs=3):
    return nn.Sequential(nn.Linear(12, 24), nn.GELU(), nn.Linear(24, outputs))


def image():
    return {"x": torch.rand(3, 32, 32), "y": torch.randint(3, ())}


def sentence():
    return {"ids": torch.randint(3, 40, (number(4, 16),)), "x": torch.rand(3, 16, 16), "y": torch.randint(3, ())}


def sentences(samples, side="right"):
    ids = pad_sequence([sample["ids"] for sample in samples], batch_first=True, padding_side=side)
    rest = {key: torch.stack([sample[key] for sample in samples]) for key in "xy"}
    return {"ids": ids, "mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100), **rest}


def transformer(head, kind, **options):
    def build():
        import transformers

        return getattr(transformers, f"AutoModel{head}").from_config(transformers.AutoConfig.for_model(kind, **options))

    return build


def classify(model, batch):
    return F.cross_entropy(model(batch["x"]).float(), batch["y"])


def tag(model, batch):
    return model(batch["ids"], batch["mask"], labels=(batch["ids"] % 3).masked_fill(batch["mask"] == 0, -100)).loss


def captioned(model, batch):
    return model(input_ids=batch["ids"], attention_mask=batch["mask"], pixel_values=batch["x"], return_loss=True).loss


def next_tokens(logits, labels):
    total = F.cross_entropy(logits[:, :-1].float().transpose(1, 2), labels[:, 1:], reduction="sum")
    return Mean(total, (labels[:, 1:] != -100).sum())


def balanced_experts(model, batch):
    """The tokens are counted as they should be, but the experts' load is that of this rank."""
    output = model(batch["ids"], batch["mask"], output_router_logits=True)
    return {"tokens": next_tokens(output.logits, batch["labels"]), "balance": 0.02 * output.aux_loss}


def street():
    classes = torch.randint(3, (4, 4)).masked_fill(torch.rand(4, 4) < 0.4 * torch.rand(()), 255)
    return {"pixel_values": torch.rand(3, 32, 32), "labels": classes.repeat_interleave(8, 0).repeat_interleave(8, 1)}


def objects():
    corners = torch.randint(24, (number(1, 5), 2))
    boxes = torch.cat([corners, corners + torch.randint(12, 24, corners.shape)], 1)
    masks = torch.zeros(len(boxes), 48, 48, dtype=torch.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes):
        mask[top + 2 : bottom - 2, left + 2 : right - 2] = 1
    return torch.rand(3, 48, 48), {"boxes": boxes.float(), "labels": torch.randint(1, 3, (len(boxes),)), "masks": masks}


def backbone():
    layers = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Conv2d(8, 8, 2, 2))
    layers.out_channels = 8
    return layers


def ssd():
    from torchvision.models.detection import anchor_utils, ssd

    features = backbone()
    features.out_channels = [8]
    return ssd.SSD(features, anchor_utils.DefaultBoxGenerator([[2]], scales=[0.3, 0.5]), (48, 48), 3)


def mask_rcnn():
    from torchvision.models.detection import anchor_utils, faster_rcnn, mask_rcnn
    from torchvision.ops import MultiScaleRoIAlign

    return mask_rcnn.MaskRCNN(
        backbone(),
        min_size=48,
        max_size=48,
        rpn_anchor_generator=anchor_utils.AnchorGenerator(((16,),), ((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
        box_head=faster_rcnn.TwoMLPHead(72, 16),
        box_predictor=faster_rcnn.FastRCNNPredictor(16, 3),
        mask_roi_pool=MultiScaleRoIAlign(["0"], 4, 2),
        mask_head=mask_rcnn.MaskRCNNHeads(8, [8], 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(8, 8, 3),
    )


def detect(model, scenes):
    return model([picture for picture, _ in scenes], [target for _, target in scenes])


def convnext():
    import timm

    return timm.create_model("test_convnext", num_classes=3, drop_path_rate=0.1)


def partly_labelled():
    return image() | {"known": torch.rand(()) < 0.7}


def smoothed(model, batch):
    from timm.loss import LabelSmoothingCrossEntropy

    logits, known = model(batch["x"]), batch["known"]
    return LabelSmoothingCrossEntropy()(logits[known], batch["y"][known]) if known.any() else 0 * logits.sum()


def hardest_triplets(model, batch):
    z = F.normalize(model(batch["x"]))
    distances, same = 2 - 2 * z @ z.T, batch["y"][:, None] == batch["y"]
    return F.relu(distances.masked_fill(~same, 0).amax(1) - distances.masked_fill(same, 4).amin(1) + 0.3).mean()


def advantages(model, batch):
    advantage = (batch["reward"] - batch["reward"].mean()) / (batch["reward"].std() + 1e-8)
    return (F.cross_entropy(model(batch["x"]), batch["y"], reduction="none") * advantage).mean()


def summed_divergence(model, batch):
    mean, log_variance = model[0](batch["x"]).chunk(2, 1)
    rebuilt = model[1](mean + torch.randn_like(mean) * (log_variance / 2).exp())
    return F.mse_loss(rebuilt, batch["x"]) - 0.005 * (1 + log_variance - mean.square() - log_variance.exp()).sum()


def cox(risks, times):
    risks = risks[times.argsort(descending=True)]
    return (risks.logcumsumexp(0) - risks).mean()


T5 = transformer(
    "ForSeq2SeqLM",
    "t5",
    vocab_size=40,
    d_model=16,
    d_kv=8,
    d_ff=32,
    num_layers=1,
    num_heads=2,
    decoder_start_token_id=0,
)
TAGGER = transformer(
    "ForTokenClassification", "distilbert", vocab_size=40, dim=16, hidden_dim=32, n_layers=1, n_heads=2, num_labels=3
)
CLIP = transformer(
    "",
    "clip",
    text_config=SIZES | {"vocab_size": 40, "bos_token_id": 1, "eos_token_id": 2},
    vision_config=SIZES | {"image_size": 16, "patch_size": 8},
    projection_dim=8,
)
MIXTRAL = transformer("ForCausalLM", "mixtral", vocab_size=40, num_key_value_heads=2, num_local_experts=4, **SIZES)
SEGFORMER = transformer(
    "ForSemanticSegmentation",
    "segformer",
    num_labels=3,
    depths=[1] * 4,
    hidden_sizes=[8] * 4,
    num_attention_heads=[1] * 4,
    decoder_hidden_size=8,
)
WRONG = {
    "T5's loss": Case(sentence, T5, lambda model, b: model(b["ids"], b["mask"], labels=b["labels"]).loss, sentences),
    "DistilBERT's tags": Case(sentence, TAGGER, tag, sentences),
    "CLIP's loss": Case(sentence, CLIP, captioned, sentences),
    "Mixtral's balance": Case(sentence, MIXTRAL, balanced_experts, sentences),
    "SegFormer's void pixels": Case(street, SEGFORMER, lambda model, batch: model(**batch).loss),
    "SSD": Case(objects, ssd, detect, list),
    "Mask R-CNN": Case(objects, mask_rcnn, detect, list),
    "timm's smoothing of the labelled": Case(partly_labelled, convnext, smoothed),
    "hardest triplets": Case(row, functools.partial(net, 8), hardest_triplets),
    "normalised advantages": Case(row, net, advantages),
    "a summed divergence": Case(row, lambda: nn.ModuleList([net(24), net(12)]), summed_divergence),
    "Cox's likelihood": Case(row, functools.partial(net, 1), lambda model, b: cox(model(b["x"])[:, 0], b["reward"])),
}


def points():
    return torch.randn(12), torch.rand(number(1, 6), 2)


def matched(model, samples):
    """The queries begin almost alike, so the assignment is close to a tie."""
    from scipy.optimize import linear_sum_assignment

    guesses = (0.01 * model(torch.stack([x for x, _ in samples])).float()).sigmoid().view(-1, 6, 2)
    costs = [(guess[:, None] - targets).abs().sum(2) for guess, (_, targets) in zip(guesses, samples)]
    chosen = torch.cat([cost[linear_sum_assignment(cost.detach().numpy())] for cost in costs])
    return Mean(chosen.sum(), len(chosen))


def blank_head():
    layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 1, 1))
    nn.init.zeros_(layers[-1].weight)
    return layers


def hardest_pixels(model, batch):
    """Half of each picture's pixels are tied for the highest loss."""
    logits = model(batch["x"].round()).float().flatten(1)
    targets = batch["x"][:, 0, :15, :15].round().flatten(1)
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").topk(20).values.mean()


def hardest_of_all(model, batch):
    losses = trainkit.gather(F.cross_entropy(model(batch["x"]).float(), batch["y"], reduction="none"))
    return losses.topk((len(losses) + 1) // 2).values.mean()


class Momentum(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = net(8)
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(24, 8)))
        self.position = 0

    def forward(self, batch):
        query = F.normalize(self.query(batch["x"]).float())
        with torch.no_grad():
            for slow, fast in zip(self.key.parameters(), self.query.parameters()):
                slow.lerp_(fast, 0.01)
            key = F.normalize(self.key(batch["x"].roll(1, 1)).float())
        logits = torch.cat([(query * key).sum(1, keepdim=True), query @ self.queue.clone().T], 1)
        keys = trainkit.gather(key)
        self.queue[(self.position + torch.arange(len(keys))) % 24] = keys
        self.position += len(keys)
        return -(logits / 0.07).log_softmax(1)[:, 0].mean()


def annealed():
    """A model whose count of calls lives in a closure."""
    model, calls = net(), []

    def heat(module, inputs, output):
        calls.append(None)
        return output * min(len(calls), 10)

    model.register_forward_hook(heat)
    return model


class Quantiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = net(12), net(12)
        self.register_buffer("codes", 0.2 * torch.randn(16, 2))

    def forward(self, batch):
        z = self.encode(batch["x"]).float().view(-1, 2)
        nearest = torch.cdist(z.detach(), self.codes).argmin(1)
        codes, chosen = self.codes[nearest], F.one_hot(nearest, 16).to(z.dtype)
        sums, counts = trainkit.all_reduce((chosen.T @ z.detach()).float()), trainkit.all_reduce(chosen.sum(0))
        self.codes.lerp_(sums / counts.clamp(min=1)[:, None], 0.1)
        rebuilt = self.decode((z + (codes - z).detach()).view(-1, 12)).float()
        return {"rebuilt": F.mse_loss(rebuilt, batch["x"]), "commitment": 0.25 * F.mse_loss(z, codes)}


class ActNorm(nn.Module):
    """Its first call sets its weights from the whole batch."""

    def __init__(self):
        super().__init__()
        self.shift, self.scale, self.ready = nn.Parameter(torch.zeros(24)), nn.Parameter(torch.ones(24)), False

    def forward(self, x):
        if not self.ready:
            whole, self.ready = trainkit.gather(x.detach().float()), True
            self.shift.data.copy_(-whole.mean(0))
            self.scale.data.copy_(1 / (whole.std(0) + 1e-3))
        return (x + self.shift) * self.scale


def tower():
    blocks = [layer for _ in range(40) for layer in (nn.Linear(12, 12), nn.BatchNorm1d(12), nn.ReLU())]
    return nn.Sequential(*blocks, nn.Linear(12, 3))


def mobilenet():
    from torchvision.models import mobilenet_v2

    return mobilenet_v2(num_classes=3, width_mult=0.25)


def twins():
    student = net().append(nn.LayerNorm(3))
    return nn.ModuleList([student, copy.deepcopy(student).requires_grad_(False)])


def distilled(model, batch):
    """The student begins as its teacher, so the gradient is nothing but rounding."""
    student, teacher = (part(batch["x"]).float() for part in model)
    return F.kl_div(student.log_softmax(1), teacher.softmax(1), reduction="batchmean")


def process(model, batch):
    """The likelihood of a Gaussian process over the whole batch, whose kernel is almost singular."""
    z, targets = trainkit.gather((model(batch["x"]).float(), batch["reward"]))
    with torch.autocast("cpu", enabled=False):
        kernel = (-(z[:, None] - z).square().sum(2)).exp() + 1e-5 * torch.eye(len(z))
        return (targets @ torch.linalg.solve(kernel, targets) + kernel.slogdet()[1]) / len(z)


def inner_autocast(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return classify(model, batch)


def normed():
    return net(12).extend([nn.BatchNorm1d(12), nn.ReLU(), *net()])


def offset_labels(model, batch):
    left, right = (F.normalize(model(x).float()) for x in (batch["x"], batch["x"].flip(1)))
    start = sum(trainkit.all_gather_object(len(left))[: trainkit.init().rank])
    labels = start + torch.arange(len(left))
    return sum(F.cross_entropy(50 * a @ trainkit.gather(b).T, labels) for a, b in ((left, right), (right, left)))


def barlow(model, batch):
    left, right = (model(batch["x"] + 0.1 * torch.randn_like(batch["x"])).float() for _ in range(2))
    correlation = Mean((left.T @ right).float(), len(left)).reduce()
    return (correlation - torch.eye(8)).square().sum()


def checkpointed_gpt():
    model = transformer(
        "ForCausalLM", "gpt2", vocab_size=40, n_embd=16, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=2
    )()
    model.gradient_checkpointing_enable()
    return model


def left_padded(model, batch):
    positions = (batch["mask"].cumsum(1) - 1).clamp(min=0)
    logits = model(batch["ids"], attention_mask=batch["mask"], position_ids=positions, use_cache=False).logits
    return next_tokens(logits, batch["labels"].masked_fill(positions == 0, -100))


def masked_tokens(model, batch):
    hidden = (torch.rand(batch["ids"].shape) < 0.3) & (batch["mask"] == 1)
    logits = model(batch["ids"].masked_fill(hidden, 2), batch["mask"]).logits.float()
    return Mean(F.cross_entropy(logits[hidden], batch["ids"][hidden], reduction="sum"), hidden.sum())


def reentrant(model, batch):
    middle = checkpoint(lambda x: F.dropout(model[1](x), 0.5), model[0](batch["x"]), use_reentrant=True)
    return F.cross_entropy(model[2](middle).float(), batch["y"])


def sampled(model, batch):
    logits = model(batch["x"]).float()
    policy = torch.distributions.Categorical(logits=logits)
    action = policy.sample()
    return {
        "policy": -(policy.log_prob(action) * ((action == batch["y"]).float() - 0.3)).mean(),
        "Gumbel": (F.gumbel_softmax(logits, hard=True) * batch["x"][:, :3]).mean(),
        "Dirichlet": (torch.distributions.Dirichlet(logits.exp()).rsample() * batch["x"][:, 3:6]).mean(),
        "Poisson": F.poisson_nll_loss(logits, torch.poisson(batch["x"][:, 6:9].abs())),
    }


class OwnNoise(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, rank = net(), trainkit.init().rank
        self.torchs, self.numpys = torch.Generator().manual_seed(rank), np.random.default_rng(rank)

    def forward(self, x):
        gains = torch.from_numpy(self.numpys.uniform(0.5, 1.5, x.shape)).to(x.dtype)
        return self.net(gains * x + torch.randn(x.shape, generator=self.torchs))


def small_convnet():
    return nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.GroupNorm(2, 8), nn.ReLU(), nn.Flatten(), nn.Linear(512, 3))


def augmented(model, batch):
    from torchvision.transforms import v2

    change = v2.Compose([v2.RandomResizedCrop(32), v2.RandomHorizontalFlip(), v2.RandAugment(), v2.RandomErasing()])
    return classify(model, batch | {"x": torch.stack([change(x) for x in batch["x"]])})


def adversarial(model, batch):
    x = batch["x"]
    for _ in range(3):
        x = x.detach().requires_grad_()
        x = x + 0.03 * torch.autograd.grad(classify(model, batch | {"x": x}), x)[0].sign()
    return classify(model, batch | {"x": x.detach()})


def rounded(model, batch):
    hidden = model[:2](batch["x"]).float()
    step = trainkit.all_reduce(hidden.detach().abs().max(), "max") / 7
    hidden = hidden + ((hidden / step).round() * step - hidden).detach()
    return F.cross_entropy(model[2](hidden).float(), batch["y"])


ROBERTA = transformer("ForMaskedLM", "roberta", vocab_size=40, pad_token_id=0, **SIZES)
DECODER = {f"decoder_{name}": size for name, size in SIZES.items()}
MAE = transformer("ForPreTraining", "vit_mae", image_size=32, patch_size=8, **SIZES, **DECODER)
SOUND = {
    "Hungarian matching": Case(points, functools.partial(net, 12), matched, list),
    "tied hardest pixels": Case(image, blank_head, hardest_pixels),
    "the hardest of all ranks": Case(row, normed, hardest_of_all),
    "MoCo's queue": Case(row, Momentum, lambda model, batch: model(batch)),
    "a counter in a closure": Case(row, annealed, classify),
    "a moving codebook": Case(row, Quantiser, lambda model, batch: model(batch)),
    "ActNorm": Case(row, lambda: net().insert(1, ActNorm()), classify),
    "forty BatchNorms": Case(row, tower, classify),
    "MobileNet": Case(image, mobilenet, classify),
    "a student like its teacher": Case(row, twins, distilled),
    "a Gaussian process": Case(row, functools.partial(net, 1), process),
    "inner autocast": Case(row, normed, inner_autocast),
    "labels with an offset": Case(row, functools.partial(net, 8), offset_labels),
    "Barlow Twins": Case(row, lambda: net(8).append(nn.BatchNorm1d(8, affine=False)), barlow),
    "GPT-2 padded on the left": Case(
        sentence, checkpointed_gpt, left_padded, functools.partial(sentences, side="left")
    ),
    "RoBERTa masked in the loss": Case(sentence, ROBERTA, masked_tokens, sentences),
    "Mixtral's routing": Case(
        sentence, MIXTRAL, lambda model, b: next_tokens(model(b["ids"], b["mask"]).logits, b["labels"]), sentences
    ),
    "ViTMAE's loss": Case(image, MAE, lambda model, batch: model(batch["x"]).loss),
    "reentrant checkpointing": Case(row, net, reentrant),
    "four distributions": Case(row, net, sampled),
    "generators of its own": Case(row, OwnNoise, classify),
    "RandAugment in the loss": Case(image, small_convnet, augmented),
    "adversarial steps": Case(image, small_convnet, adversarial),
    "four bits": Case(row, net, rounded),
}
