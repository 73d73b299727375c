"""The recipes of docs/examples.md, as printed there, against loops written by hand for one process."""

import contextlib
import functools
import itertools
import json
import random
import re

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import cross_entropy, normalize
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import trainkit
from tests.ranks import ROOT, Job, metrics, on_ranks, run_on
from tests.test_docs import blocks, save_files
from tests.train.test_trainer import halving
from tests.train.test_virtual_ranks import assert_same_run
from trainkit import tree
from trainkit.data import rng

PRINTED = blocks(ROOT / "docs/examples.md", "python")
CODE = {named[1]: code for code in PRINTED if (named := re.match(r"# (\w+)\.py", code))}
BATCH, EPOCHS = 6, 2
ADAMW = functools.partial(torch.optim.AdamW, lr=0.003, eps=1e-4)
# One virtual rank draws as the loop by hand does.
SETTINGS = {
    "classifier": {"ema": 0.8, "patience": 5, "drop_last": True, "virtual_ranks": 1},
    "gan": {"virtual_ranks": 1},
}


def recipe_of(name, folder):
    module = {"__name__": name}
    exec(CODE[name], module)
    arguments = {
        "lora": (str(folder), str(folder / "base")),
        "dpo": (str(folder), str(folder / "base")),
        "classifier": (str(folder), "test_efficientnet", False, 32),
        "detr": (str(folder / "boxes"), str(folder / "base"), 64),
        "gan": (14,),
        "diffusion": (64, 20),
        "contrastive": (14, 0.8),
    }
    return module[name.capitalize()](*arguments[name])


def write_language_model(folder):
    import tokenizers
    import transformers

    words = [f"w{number}" for number in range(20)]
    draws = random.Random(0)
    for split, lines in (("train", 14), ("val", 5)):
        texts = [" ".join(draws.choices(words, k=draws.randint(2, 12))) for _ in range(lines)]
        (folder / f"{split}.txt").write_text("\n".join(texts))
        pairs = [{"prompt": text, "chosen": f"{text} w1", "rejected": "w2 w3"} for text in texts]
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: k for k, word in enumerate(["end", *words])}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    names = ["input_ids", "attention_mask"]
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="end", model_input_names=names)
    wrapped.chat_template = "{{ messages[0].content }} w0"
    wrapped.save_pretrained(folder / "base")
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=21, n_positions=32, n_embd=16, n_layer=2, n_head=2, **no_dropout)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "base")


def write_images(folder):
    draws = np.random.RandomState(0)
    for split, count in (("train", 14), ("val", 5)):
        for number in range(count):
            (folder / split / str(number % 3)).mkdir(parents=True, exist_ok=True)
            pixels = draws.randint(0, 256, (40, 40, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / split / str(number % 3) / f"{number}.png")


def global_batches(recipe, drop_last):
    """Only the order of samples and the seeds are trainkit's."""
    rng.seed_cpu(rng.derive(0, "dataset", "train"))
    dataset = recipe.dataset("train")
    sampler = trainkit.RankSampler(dataset, BATCH, drop_last=drop_last, rank=0, world_size=1)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for positions in sampler:
            samples = []
            for position in positions:
                rng.seed_cpu(rng.derive(0, epoch, position))
                samples.append(dataset[position])
            yield tree.map_tensors(lambda x: x.double() if x.is_floating_point() else x, recipe.collate(samples))


def lora_losses(recipe, model, batch):
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    yield cross_entropy(model(**batch).logits[:, :-1].transpose(1, 2), labels[:, 1:])


def dpo_losses(recipe, model, batch):
    def log_probability(model, row):
        tokens, labels = (batch[key][row, batch["mask"][row] == 1] for key in ("tokens", "labels"))
        each = model(tokens[None]).logits[0, :-1].log_softmax(1)[range(len(tokens) - 1), tokens[1:]]
        return each[labels[1:] >= 0].sum()

    rewards = [
        log_probability(model.policy, k) - log_probability(model.reference, k) for k in range(len(batch["mask"]))
    ]
    yield sum((1 + (0.1 * (bad - good)).exp()).log() for good, bad in zip(rewards[::2], rewards[1::2])) / (
        len(rewards) / 2
    )


def classifier_losses(recipe, model, batch):
    images, targets = recipe.mixup(*batch)
    yield cross_entropy(model(images), targets)


def gan_losses(recipe, model, real):
    fake = model.generator(torch.randn(len(real), 4).double()).detach()
    blend = torch.rand(len(real), 1).double()
    between = (blend * real + (1 - blend) * fake).requires_grad_()
    (slope,) = torch.autograd.grad(model.critic(between).sum(), between, create_graph=True)
    yield model.critic(fake).mean() - model.critic(real).mean() + 10 * ((slope.norm(dim=1) - 1) ** 2).mean()
    yield -model.critic(model.generator(torch.randn(len(real), 4).double())).mean()


def contrastive_losses(recipe, model, batch):
    logits = normalize(model.student(batch["one"])) @ normalize(model.teacher(batch["other"])).T / 0.2
    yield cross_entropy(logits, torch.arange(len(logits)))
    for teacher, student in zip(model.teacher.parameters(), model.student.parameters()):
        teacher.data = 0.8 * teacher.data + 0.2 * student.data


# Each yields a step's losses, and goes on after the update.
LOSSES = {
    "lora": lora_losses,
    "dpo": dpo_losses,
    "classifier": classifier_losses,
    "gan": gan_losses,
    "contrastive": contrastive_losses,
}


def by_hand(name, folder):
    """It writes the starting weights, and those to expect."""
    recipe = recipe_of(name, folder)
    model = recipe.model().double()
    torch.save(model.state_dict(), folder / "start.pt")
    parts = [model.critic, model.generator] if name == "gan" else [model]
    optimizers = [ADAMW([p for p in part.parameters() if p.requires_grad]) for part in parts]
    schedulers = [halving(optimizer) for optimizer in optimizers]
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=True)
    for step, batch in enumerate(global_batches(recipe, drop_last=name == "classifier")):
        rng.seed_cpu(rng.derive(0, "step", step))
        for phase, loss in enumerate(LOSSES[name](recipe, model, batch)):
            model.zero_grad()
            loss.backward()
            optimizers[phase].step()
        for scheduler in schedulers:
            scheduler.step()
        average.update_parameters(model)
    torch.save({"model.pt": model.state_dict(), "ema.pt": average.module.state_dict()}, folder / "expected.pt")


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    @functools.cache
    def prepare(name):
        folder = tmp_path_factory.mktemp(name)
        if name in ("lora", "dpo"):
            run_on(1, write_language_model, folder)
        if name == "classifier":
            write_images(folder)
        run_on(1, by_hand, name, folder)
        return folder

    return prepare


def train(name, folder, out, **settings):
    settings = {"batch_size": BATCH, "epochs": EPOCHS, "precision": "fp64"} | SETTINGS.get(name, {}) | settings
    return trainkit.fit(recipe_of(name, folder), out, ADAMW, halving, weights=folder / "start.pt", **settings)


def assert_expected(name, folder, out):
    expected = torch.load(folder / "expected.pt")
    for file in ("model.pt", "ema.pt") if name == "classifier" else ("model.pt",):
        for key, value in torch.load(out / file).items():
            if file == "model.pt" or value.is_floating_point():
                torch.testing.assert_close(value, expected[file][key], rtol=0, atol=1e-8, msg=f"{file}: {key}")


NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name in ("lora", "dpo", "classifier"))) for name in LOSSES]


@pytest.mark.exhaustive(but=["lora-cpu", "classifier-cpu", "gan-cuda", "contrastive-cpu"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", NAMES)
def test_an_example_equals_its_loop_across_a_resume_on_other_ranks(tmp_path, prepared, name, device):
    """On three ranks, each epoch's last batch of two leaves one a filler."""
    folder = prepared(name)
    run_on(2, train, name, folder, tmp_path, stop_at=1, device=device)
    scores, *_ = run_on(3, train, name, folder, tmp_path, device=device)
    assert_expected(name, folder, tmp_path)
    assert scores and all(np.isfinite(list(scores.values())))


@pytest.mark.exhaustive(but=["lora", "dpo"])
@pytest.mark.parametrize("name", [name for name in NAMES if name.values[0] not in SETTINGS])
def test_an_example_under_fsdp(tmp_path, prepared, name):
    folder = prepared(name)
    run_on(3, train, name, folder, tmp_path, stop_at=3, strategy="fsdp")
    run_on(2, train, name, folder, tmp_path, strategy="fsdp")
    assert_expected(name, folder, tmp_path)


@pytest.mark.exhaustive(but=["gan"])
@pytest.mark.parametrize("name", [name for name in NAMES if name.values[0] in SETTINGS])
def test_an_example_that_draws_gives_the_run_of_three_ranks_on_two(tmp_path, prepared, name):
    run_on(3, train, name, prepared(name), tmp_path / "real", virtual_ranks=None)
    run_on(2, train, name, prepared(name), tmp_path / "virtual", virtual_ranks=3)
    assert_same_run(tmp_path / "virtual", tmp_path / "real", atol=1e-8)


@pytest.mark.exhaustive
def test_the_classifier_under_fsdp(tmp_path, prepared):
    for strategy in ("ddp", "fsdp"):
        run_on(3, train, "classifier", prepared("classifier"), tmp_path / strategy, virtual_ranks=3, strategy=strategy)
    assert_same_run(tmp_path / "fsdp", tmp_path / "ddp", atol=1e-8)


@pytest.mark.parametrize("name", NAMES)
def test_an_example_can_be_built_before_fit_joins_the_ranks(prepared, monkeypatch, name):
    folder = prepared(name)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert isinstance(recipe_of(name, folder), trainkit.Recipe)


def export_and_compare(folder, out):
    import transformers

    trainkit.export(recipe_of("lora", folder), out, out)
    tokens = transformers.AutoTokenizer.from_pretrained(out / "export")(["w1 w2 w3"], return_tensors="pt")
    exported = transformers.AutoModelForCausalLM.from_pretrained(out / "export", dtype=torch.float64)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.float64)
    trained = trainkit.load(out, recipe_of("lora", folder))
    torch.testing.assert_close(exported(**tokens).logits, trained(**tokens).logits)
    assert not torch.allclose(exported(**tokens).logits, base(**tokens).logits, atol=1e-5)


@pytest.mark.slow
def test_the_language_model_in_microbatches_and_its_export(tmp_path, prepared):
    folder = prepared("lora")
    run_on(2, train, "lora", folder, tmp_path, accumulate=2)
    assert_expected("lora", folder, tmp_path)
    assert len(metrics(tmp_path, "train/accuracy")) == 6 and len(metrics(tmp_path, "val/accuracy")) == 2
    run_on(2, export_and_compare, folder, tmp_path)


@pytest.mark.slow
@on_ranks(2)
def test_the_diffusion_examples_samples_are_the_averages(tmp_path):

    trainkit.fit(recipe_of("diffusion", tmp_path), tmp_path, ADAMW, batch_size=16, epochs=3, ema=0.9, eval_every=0)
    recipe = recipe_of("diffusion", tmp_path)
    off_the_ring = {}
    recipe.log = lambda **values: off_the_ring.update({name: values["off_the_ring"].item()})
    with trainkit.comm.context.context.offering_eval_weights(contextlib.nullcontext), torch.no_grad():
        for name in ("ema.pt", "model.pt"):
            model = trainkit.load(tmp_path / name, recipe)
            rng.seed_cpu(rng.derive(0, "after evaluation", 12))
            recipe.after_eval(model, {})
    assert metrics(tmp_path, "val/off_the_ring") == [(12, pytest.approx(off_the_ring["ema.pt"]))]
    assert off_the_ring["model.pt"] != pytest.approx(off_the_ring["ema.pt"], rel=1e-3)


def write_detr_and_boxes(folder):
    """Images of several sizes, with none to three boxes."""
    import transformers

    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"]
    )
    sizes = {"d_model": 16, "num_queries": 6, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "init_std": 0.3}
    config = transformers.DetrConfig(backbone_config=backbone, encoder_layers=1, decoder_layers=1, **sizes)
    transformers.DetrForObjectDetection(config).save_pretrained(folder / "base")
    (folder / "boxes").mkdir()
    draws, images, boxes = np.random.RandomState(0), [], []
    for number in range(20):
        width, height = (int(side) for side in draws.randint(34, 64, 2))
        Image.fromarray(draws.randint(0, 256, (height, width, 3), dtype=np.uint8)).save(folder / f"boxes/{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "width": width, "height": height})
        for k in range(number % 4):
            boxes.append({"id": len(boxes), "image_id": number, "category_id": k % 2, "bbox": [5 * k, 3, 12 + k, 20]})
    classes = [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}]
    (folder / "boxes/all.json").write_text(json.dumps({"images": images, "annotations": boxes, "categories": classes}))


@pytest.mark.slow
@on_ranks(2)
def test_detr_passes_verify_and_gets_fpns_scores_and_pictures(tmp_path):
    import transformers

    if trainkit.init().is_main:
        write_detr_and_boxes(tmp_path)
    trainkit.barrier()
    result = trainkit.verify(recipe_of("detr", tmp_path), out=tmp_path / "verify")
    assert result.passed, result
    scores = trainkit.fit(recipe_of("detr", tmp_path), tmp_path / "run", batch_size=8, precision="bf16")
    assert "val/AP50" in scores and (tmp_path / "run/pictures/val-0.png").exists()
    folder = trainkit.export(recipe_of("detr", tmp_path), tmp_path / "run", tmp_path / "run")
    assert transformers.DetrForObjectDetection.from_pretrained(folder).config.id2label == {0: "cat", 1: "dog"}


@pytest.mark.slow
def test_the_linear_probe_takes_two_commands(tmp_path):
    pytest.importorskip("sklearn")
    page = ROOT / "docs/examples.md"
    save_files(tmp_path, [code for code in blocks(page, "py") if code.startswith("# probe.py")])
    for split, shade, k in itertools.product(("train", "val"), (20, 230), range(3)):
        (folder := tmp_path / f"photos/{split}/{shade}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (30, 30), (shade + k, 0, 255 - shade)).save(folder / f"{k}.png")
    first, second = next(text for text in blocks(page, "text") if "probe.Probe" in text).splitlines()
    extracting = Job(tmp_path, *first.split(), "recipe.pretrained=false", "--nproc-per-node=2").finish()
    assert extracting.code == 0, extracting.output
    assert np.load(tmp_path / "runs/probe/features/predictions.y.npy").tolist() == [0, 0, 0, 1, 1, 1]
    probing = Job(tmp_path, *second.split()).finish()
    assert probing.code == 0 and probing.output.strip().endswith("1.0"), probing.output
