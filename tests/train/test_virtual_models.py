"""Other people's models, whose draws make them differ by the number of ranks, as four virtual ranks."""

import pytest
import torch
import torchvision
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, normalize

import trainkit
from tests.ranks import run_on
from tests.train.test_virtual_ranks import assert_same_run, train

pytestmark = pytest.mark.slow


class Texts(trainkit.Recipe):
    calls = 0
    side = "right"

    def dataset(self, split):
        return [torch.randint(1, 20, (3 + k % 5,)) for k in range(9)] if split == "train" else None

    def collate(self, samples):
        return nn.utils.rnn.pad_sequence(samples, batch_first=True, padding_side=self.side)


class Bert(Texts):
    def model(self):
        import transformers

        sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
        return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=21, **sizes))

    def loss(self, model, tokens):
        is_masked = (torch.rand(tokens.shape, device=tokens.device) < 0.4) & (tokens > 0)
        logits = model(tokens.masked_fill(is_masked, 20), attention_mask=tokens > 0).logits
        return trainkit.Mean(cross_entropy(logits[is_masked], tokens[is_masked], reduction="sum"), is_masked.sum())


class Gpt2(Texts):
    side = "left"

    def model(self):
        import transformers

        config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
        return transformers.GPT2LMHeadModel(config)

    def loss(self, model, tokens):
        mask = tokens > 0
        logits = model(tokens, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
        counted = mask[:, :-1]
        total = cross_entropy(logits[:, :-1][counted], tokens[:, 1:][counted], reduction="sum")
        return trainkit.Mean(total, counted.sum())


class Images(trainkit.Recipe):
    calls = 0

    def dataset(self, split):
        return [(torch.rand(3, 16, 16), k % 3) for k in range(16)] if split == "train" else None


class Vit(Images):
    def model(self):
        import timm

        self.mixup = timm.data.Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=3)
        sizes = {"img_size": 16, "patch_size": 8, "embed_dim": 8, "depth": 2, "num_heads": 2, "num_classes": 3}
        return timm.models.VisionTransformer(drop_path_rate=0.3, attn_drop_rate=0.1, **sizes)

    def loss(self, model, batch):
        images, targets = self.mixup(*batch)
        return cross_entropy(model(images), targets.to(images))


class Unet(Images):
    def model(self):
        import diffusers

        self.scheduler = diffusers.DDPMScheduler(100)
        blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
        return diffusers.UNet2DModel(16, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=2, **blocks)

    def loss(self, model, batch):
        images, _ = batch
        noise, times = torch.randn_like(images), torch.randint(100, (len(images),), device=images.device)
        return mse_loss(model(self.scheduler.add_noise(images, noise, times), times).sample, noise)


class ResNet(Images):
    def model(self):
        block = torchvision.models.resnet.BasicBlock(4, 4)
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.3), nn.Linear(4, 3)]
        return nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), block, *head)

    def loss(self, model, batch):
        return cross_entropy(model(batch[0]), batch[1])


class Contrastive(ResNet):
    def loss(self, model, batch):
        one, other = model(torch.cat([batch[0] + torch.randn_like(batch[0]) for _ in range(2)])).chunk(2)
        one, other = trainkit.gather((normalize(one), normalize(other)))
        return cross_entropy(one @ other.T / 0.2, torch.arange(len(one), device=one.device))


class FasterRcnn(Images):
    def dataset(self, split):
        boxes = [torch.tensor([[1.0, 2, 9 + k % 5, 12], [6, 6, 15, 14]])[: 1 + k % 2] for k in range(16)]
        targets = [{"boxes": each, "labels": torch.ones(len(each), dtype=torch.long)} for each in boxes]
        return [(torch.rand(3, 16, 16), target) for target in targets] if split == "train" else None

    def collate(self, samples):
        return tuple(map(list, zip(*samples)))

    def model(self):
        detection = torchvision.models.detection
        backbone = nn.Conv2d(3, 4, 3, stride=2)
        backbone.out_channels = 4
        return detection.FasterRCNN(
            backbone,
            min_size=16,
            max_size=16,
            rpn_anchor_generator=detection.rpn.AnchorGenerator(((8,),), ((0.5, 1.0),)),
            rpn_batch_size_per_image=8,
            box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 2, 2),
            box_head=detection.faster_rcnn.TwoMLPHead(16, 8),
            box_predictor=detection.faster_rcnn.FastRCNNPredictor(8, 2),
            box_batch_size_per_image=8,
        )

    def loss(self, model, batch):
        return trainkit.Local(model(*batch))  # torchvision divides by local counts


SETTINGS = {"batch_size": 8, "steps": 3}


@pytest.mark.exhaustive(but=["Bert"])
@pytest.mark.parametrize("kind", [Bert, Gpt2, Vit, Unet, FasterRcnn, ResNet, Contrastive])
def test_the_run_of_four_real_ranks_on_one_two_and_three(tmp_path, kind):
    run_on(4, train, tmp_path / "real", kind, **SETTINGS)
    for ranks in (1, 2, 3):
        run_on(ranks, train, tmp_path / str(ranks), kind, virtual_ranks=4, **SETTINGS)
        assert_same_run(tmp_path / str(ranks), tmp_path / "real")


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [Gpt2, Contrastive])
def test_on_cuda(tmp_path, kind):
    run_on(4, train, tmp_path / "real", kind, device="cuda", **SETTINGS)
    run_on(2, train, tmp_path / "virtual", kind, device="cuda", virtual_ranks=4, **SETTINGS)
    assert_same_run(tmp_path / "virtual", tmp_path / "real")
