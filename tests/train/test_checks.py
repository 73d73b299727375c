"""Mistakes that would end with exit 0 and a wrong answer, and sound runs that must be left alone."""

import collections
import functools
import math
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import trainkit
from tests.ranks import logged_warnings, metrics, on_ranks, one_warning, torchrun
from trainkit import InputError, Mean, RankMismatch, fit
from trainkit.checkpoint import io
from trainkit.metrics.best import sign_of
from trainkit.run import main

SGD = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)
NAMES = ["ant", "bee", "cat", "dog", "eel", "fox"]
devices = pytest.mark.parametrize("device", ["cpu", "cuda"])


class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(8))

    def forward(self, x):
        if self.training:
            self.centre.lerp_(x.detach().mean(0), 0.5)
        return x - self.centre


class Labels(torch.utils.data.Dataset):
    def __init__(self, fault):
        self.fault, self.rank = fault, trainkit.init().rank
        self.own = np.random.default_rng(self.rank)
        names = NAMES[::-1] if fault == "ids" and self.rank else NAMES
        self.ids = {name: number for number, name in enumerate(set(NAMES) if fault == "set" else names)}

    def __len__(self):
        return 20

    def __getitem__(self, position):
        sample = {"word": position, "label": self.ids[NAMES[position % 6]]}
        if self.fault == "harmless":
            sample["path"] = f"/mnt/machine{self.rank}/{position}.jpg"
            sample["file"] = Path(f"/scratch{self.rank}", f"{position}.jpg")
            sample["flipped"] = self.own.random() < 0.5
            sample["seldom"] = self.own.random() < 0.1
            sample["noise"] = torch.randn(3) + 1e-7 * self.rank
        return sample


class Words(trainkit.Recipe):
    def __init__(self, fault: str = ""):
        self.fault = fault

    def dataset(self, split):
        return Labels(self.fault)

    def cost(self, split):
        return np.arange(20) * trainkit.init().rank if self.fault == "cost" else None

    def model(self):
        embed = nn.Embedding(20, 8, max_norm=1 if self.fault == "max_norm" else None)
        middle = {"buffer": Centre(), "harmless": nn.BatchNorm1d(8)}.get(self.fault, nn.Identity())
        layers = collections.OrderedDict(embed=embed, middle=middle, head=nn.Linear(8, 6))
        if self.fault == "harmless":
            layers["head"] = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), nn.Dropout(0.2))
            layers["tied"] = nn.Linear(8, 20)
            layers["tied"].weight = embed.weight
        self.net = nn.Sequential(layers)
        return self.net

    def parameters(self, model):
        self.groups = [{"params": list(model.parameters())}]
        return self.groups

    def loss(self, model, batch):
        logits = model(batch["word"])
        loss = nn.functional.cross_entropy(logits, batch["label"])
        if self.global_step == 2 and trainkit.init().rank == 1:
            if self.fault == "drift":
                model.head.bias.data += 0.01
            if self.fault == "sqrt":
                loss = loss + (logits - logits.detach()).sqrt().sum()
            if self.fault == "huge":
                loss = loss + 1e30 * (model.head.bias - model.head.bias.detach()).sum()
        if self.fault == "always sqrt":
            loss = loss + (model.head.bias - model.head.bias.detach()).sqrt().sum()
        return loss

    def predict(self, model, batch):
        return model(batch["word"]).argmax(1) == batch["label"]

    def score(self, predictions):
        if self.fault == "rate":
            self.groups[0]["lr"] *= 0.5
        if self.fault == "score":
            self.net.head.weight.mul_(0.5)
        return {"accuracy": predictions.float().mean()}


def assert_all_finite(out):
    for path in out.rglob("*.pt"):
        assert all(tensor.isfinite().all() for tensor in trainkit.tree.tensors(torch.load(path)))


# ---- Weights ----


@devices
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("max_norm", r'after step 1; they were equal at the start.\n  "embed.weight" differs by .*\n.*max_norm'),
        ("rate", r'after step 4; .* after step 3.\n  "embed.weight" .*\nThe learning rate is 0.0\d+ on rank 0, but'),
        ("score", r'after the evaluation at step 3.*\n  "head.weight" .*\n.*Recipe.score runs on rank 0'),
        (
            "drift",
            r'after step 3; they were equal after step 1.\n  "head.bias" differs by 0.01 between rank 0 and rank 1',
        ),
    ],
)
@on_ranks(3)
def test_replicas_that_part_stop_the_run(tmp_path, device, fault, message):
    with pytest.raises(RankMismatch, match=message + "(?s:.*)train.strict=false"):
        fit(Words(fault), tmp_path / "strict", SGD, batch_size=7, epochs=2)
    fit(Words(fault), tmp_path / "lax", SGD, batch_size=7, epochs=3, strict=False)
    assert len(logged_warnings(tmp_path / "lax")) == 1 and len(metrics(tmp_path / "lax")) == 9


@on_ranks(2)
def test_replicas_are_compared_in_a_long_epoch_and_rates_under_fsdp(tmp_path):
    with pytest.raises(RankMismatch, match="after step 50; they were equal after step 1"):
        fit(Words("drift"), tmp_path / "long", SGD, batch_size=7, steps=99, eval_every=0, checkpoint_every=0)
    with pytest.raises(RankMismatch, match=r"differently after step 4.\nThe learning rate is"):
        fit(Words("rate"), tmp_path / "fsdp", SGD, batch_size=7, epochs=2, strategy="fsdp")


@devices
@on_ranks(2)
def test_a_local_buffer_stops_the_run(tmp_path, device):
    with pytest.raises(RankMismatch, match=r'after step 1(?s:.*)"middle.centre" differs(?s:.*)train.strict=false'):
        fit(Words("buffer"), tmp_path / "strict", batch_size=7, epochs=3, verify=False)
    fit(Words("buffer"), tmp_path, batch_size=7, epochs=3, strict=False, verify=False)
    (warning,) = logged_warnings(tmp_path)
    assert 'the buffer "middle.centre" differs' in warning


@devices
@pytest.mark.parametrize("settings", [{}, {"sync_bn": False}, {"strategy": "fsdp"}, {"precision": "fp16"}], ids=str)
@on_ranks(2)
def test_a_sound_run_is_left_alone(tmp_path, device, settings):
    """It has dropout, spectral norm, tied weights, augmentation, a generator of its own, and paths by machine."""
    fit(Words("harmless"), tmp_path, batch_size=8, epochs=2, **settings)
    assert logged_warnings(tmp_path) == [] and len(metrics(tmp_path)) == 6


@devices
@on_ranks(3)
def test_check_replicas_in_the_users_own_loop(device):
    world = trainkit.init()
    model = nn.Sequential(nn.Linear(300, 8), nn.BatchNorm1d(8), Centre()).to(world.device)
    ddp = DistributedDataParallel(model)
    with one_warning(None), torch.no_grad():
        model[1].running_mean += world.rank  # a local BatchNorm's
        model[0].weight *= 1 + 1e-7 * world.rank
        trainkit.check_replicas(ddp)
    with one_warning('buffer "2.centre" differs by 2 between rank 0 and rank 2'):
        model[2].centre += world.rank
        trainkit.check_replicas(ddp)
        trainkit.check_replicas(ddp)
    ddp = DistributedDataParallel(model)
    if world.rank == 2:
        model[0].weight.data = model[0].weight.data.flip(0)
    with pytest.raises(RankMismatch, match=r'"0.weight" differs by \S+ between rank 0 and rank 2'):
        trainkit.check_replicas(ddp)


# ---- Data ----


@pytest.mark.parametrize("workers", [0, 1])
@on_ranks(2)
def test_data_that_differ_stop_the_run_before_step_1(tmp_path, workers):
    with pytest.raises(RankMismatch, match=r"in train sample \d+, sample\['label'\] is \d on rank 0, but \d on rank 1"):
        fit(Words("ids"), tmp_path / "strict", workers=workers)
    assert not (tmp_path / "strict/metrics.jsonl").exists()
    with pytest.raises(RankMismatch, match="cost is values with the hash"):
        fit(Words("cost"), tmp_path / "cost")
    fit(Words("ids"), tmp_path / "lax", strict=False)
    assert len(logged_warnings(tmp_path / "lax")) == 1


@pytest.mark.slow
def test_class_ids_from_a_set(tmp_path):
    """Each rank hashes strings in its own way. The seeds only make that certain."""
    script = "import os, sys\nos.environ['PYTHONHASHSEED'] = str(1 + int(os.environ['RANK']))\n"
    code = "import trainkit; from tests.train.test_checks import Words; trainkit.fit(Words('set'))"
    (tmp_path / "start.py").write_text(script + f"os.execv(sys.executable, [sys.executable, '-c', {code!r}])")
    job = torchrun(tmp_path, 2, "start.py").finish()
    assert job.code != 0 and job.output.count("sample['label'] is") == 1 and "sorted(...)" in job.output, job.output


# ---- Numbers ----


@devices
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@on_ranks(2)
def test_a_gradient_that_is_not_finite_is_never_applied(tmp_path, device, strategy):
    with pytest.raises(InputError, match=r"gradient of embed\.weight holds NaN at step 3"):
        fit(Words("sqrt"), tmp_path, SGD, batch_size=4, checkpoint_every=1, strategy=strategy)
    assert (tmp_path / "checkpoints/step-00000002.pt").exists()
    assert_all_finite(tmp_path)


@devices
@on_ranks(2)
def test_a_state_or_weight_that_overflows_is_never_saved(tmp_path, device):
    with pytest.raises(InputError, match=r"optimiser's exp_avg_sq of head\.bias holds infinity after step 3, so"):
        fit(Words("huge"), tmp_path / "state", batch_size=4)
    with pytest.raises(InputError, match=r"head\.bias holds infinity after step 3, so"):
        fit(Words("huge"), tmp_path / "weight", functools.partial(torch.optim.SGD, lr=1e12), batch_size=4)
    assert_all_finite(tmp_path)


@on_ranks(2)
def test_fp16_leaves_overflows_to_the_scaler_but_not_a_gradient_that_no_scale_mends(tmp_path):
    fit(Words("sqrt"), tmp_path / "once", batch_size=4, precision="fp16")
    assert torch.load(tmp_path / "once/checkpoints/step-00000005.pt")["scaler"]["scale"] < 2**16
    with pytest.raises(InputError, match=r"gradient of head\.bias holds infinity"):
        fit(Words("always sqrt"), tmp_path / "always", batch_size=4, steps=99, precision="fp16")


# ---- Files ----


def numpy_cosine(optimizer, steps):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / steps))


class WithNumpy(Words):
    def parameters(self, model):
        extras = {"weight_decay": np.float64(0.01), "mask": np.arange(6.0).reshape(2, 3), "name": np.str_("all")}
        return [{"params": model.parameters(), **extras}]


def train_with_numpy(out, **settings):
    return fit(WithNumpy(), out, SGD, numpy_cosine, batch_size=np.int64(7), epochs=2, precision="fp64", **settings)


@on_ranks(2)
def test_numpy_values_in_a_schedule_or_group_resume(tmp_path):
    """The fixture is step 4 of `train_with_numpy`, as the first release wrote it. It stays as it is for good."""
    train_with_numpy(tmp_path / "whole")
    train_with_numpy(tmp_path / "parts", stop_at=4)
    if trainkit.init().is_main:
        (tmp_path / "stored/checkpoints").mkdir(parents=True)
        shutil.copy(
            Path(__file__).parents[1] / "checkpoint/format-1-numpy.pt", tmp_path / "stored/checkpoints/step-00000004.pt"
        )
    for name in ("parts", "stored"):
        train_with_numpy(tmp_path / name)
        assert "Resuming after step 4" in (tmp_path / name / "train.log").read_text()
        torch.testing.assert_close(*(torch.load(tmp_path / each / "model.pt") for each in (name, "whole")))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("trap",)


class ObjectScalar:
    def __reduce__(self):
        return np.float64(0).__reduce__()[0], (np.dtype(object), pickle.dumps(Trap()))


def test_numpys_pickles_are_read_as_data_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arrays = [
        np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)),
        np.array([True]),
        np.zeros((0, 2)),
        np.array(2),
    ]
    torch.save({"arrays": arrays, "numbers": [np.float32(0.5), np.int8(-3), np.bool_(True)]}, "plain.pt")
    loaded = io.load(Path("plain.pt"))
    np.testing.assert_equal(loaded, {"arrays": arrays, "numbers": [0.5, -3, True]})
    for trap in (np.array([Trap()], dtype=object), ObjectScalar()):
        torch.save(trap, "trap.pt")
        with pytest.raises(InputError, match="more than tensors"):
            io.load(Path("trap.pt"))
    assert not Path("trap").exists()


# ---- Scores ----

LOWER = "loss val_loss valLoss wer nll fid FID50k top5_error test/rmse logloss dice_loss ppl neg_log_likelihood MSELoss"
HIGHER = (
    "accuracy AP AP50 mAP@0.5:0.95 miou AP/terrier IoU/kid macro_f1 f1_score top1_acc roc_auc ndcg@10 log_likelihood"
)
NEITHER = """
    accuracy_drop tpr_at_fpr ade20k_miou mean_rank loss_reduction neg_loss neg_mean_squared_error gloss confidence top1
    score delta_f1 1-accuracy 1-error minus_loss
"""


def test_only_a_plain_name_gives_a_scores_direction():
    for sign, names in ((-1, LOWER), (1, HIGHER), (0, NEITHER)):
        assert [name for name in names.split() if sign_of(f"val/{name}") != sign] == []


class Scored(Words):
    def score(self, predictions):
        return dict.fromkeys(["wer", "loss", "f1"], {3: 0.5, 6: 0.25, 9: 0.75}[self.global_step])


@pytest.mark.parametrize(("monitor", "step"), [(None, 6), ("loss", 6), ("+loss", 9), ("f1", 9), ("-val/f1", 6)])
@on_ranks(1)
def test_best_follows_the_direction_and_the_log_says_it_once(tmp_path, monitor, step):
    fit(Scored(), tmp_path, batch_size=7, epochs=3, monitor=monitor)
    assert torch.load(tmp_path / "checkpoints/step-00000009.pt")["best"]["step"] == step
    assert (tmp_path / "train.log").read_text().count("the lowest" if step == 6 else "the highest") == 1


class NothingCounted(trainkit.Recipe):
    def dataset(self, split):
        return torch.ones(4, 2) * (split == "train")

    def model(self):
        return nn.Linear(2, 1)

    def loss(self, model, batch):
        errors = model(batch)[batch[:, 0] > 0].square()
        return Mean(errors.sum(), len(errors))


@on_ranks(2)
def test_a_validation_mean_of_nothing_is_no_score(tmp_path):
    assert fit(NothingCounted(), tmp_path, epochs=2) == {}
    (warning,) = logged_warnings(tmp_path)
    assert "is 0 in all of the validation data" in warning and not (tmp_path / "best.pt").exists()


class Lora(trainkit.Recipe):
    def __init__(self, folder, mend):
        self.folder, self.mend = folder, mend

    def dataset(self, split):
        return torch.arange(16).view(4, 4) if split == "train" else None

    def model(self):
        import peft
        import transformers

        config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
        transformers.GPT2LMHeadModel(config).save_pretrained(self.folder)
        base = transformers.AutoModelForCausalLM.from_pretrained(self.folder)
        tuned = peft.get_peft_model(base, peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
        teacher = nn.Sequential(nn.Linear(2, 2), nn.Dropout()).eval().requires_grad_(False)
        self.frozen = nn.BatchNorm1d(2).eval()
        return nn.ModuleDict({"tuned": tuned.train() if self.mend else tuned, "teacher": teacher, "norm": self.frozen})

    def loss(self, model, batch):
        return model["tuned"](batch, labels=batch).loss


@pytest.mark.slow
@on_ranks(1)
def test_a_pretrained_base_that_stays_in_eval_mode_gives_a_warning(tmp_path):
    fit(Lora(tmp_path / "base", mend=False), tmp_path / "forgot")
    (warning,) = logged_warnings(tmp_path / "forgot")
    assert "'tuned.base_model.model' has trainable parameters, but Recipe.model left it in eval mode" in warning
    fit(recipe := Lora(tmp_path / "base", mend=True), tmp_path / "mended")
    assert logged_warnings(tmp_path / "mended") == [] and not recipe.frozen.training
    assert math.isfinite(metrics(tmp_path / "mended")[0][1])


# ---- mode=verify ----


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "remedy"),
    [
        ("max_norm", "Drop max_norm"),
        ("rate", "The learning rate is"),
        ("score", "Recipe.score runs on rank 0 alone, so it must leave"),
        ("buffer", 'the buffer "middle.centre" differs'),
        ("ids", "put sorted(...) around them"),
        ("cost", "cost is values with the hash"),
    ],
)
@on_ranks(2)
def test_verify_gives_the_right_remedy(tmp_path, fault, remedy):
    arguments = [f"+recipe._target_={__name__}.Words", f"recipe.fault={fault}", "scheduler=constant"]
    assert main([*arguments, "mode=verify", f"out={tmp_path}"]) == 1
    log = (tmp_path / "verify.log").read_text()
    assert remedy in log and "batch statistics" not in log and "augmentation" not in log, log
