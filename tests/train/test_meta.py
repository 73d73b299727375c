"""Models that are built on the meta device: sharded first, and then filled."""

import copy
import functools

import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn
from torch.distributed.fsdp import fully_shard

import trainkit
from tests.ranks import logged_warnings, metrics, on_ranks, run_on
from trainkit import InputError
from trainkit.train.meta import MetaModel
from trainkit.train.replica import build_model

SGD = functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9)
STILL = functools.partial(torch.optim.SGD, lr=0.0)
RUN = {"batch_size": 5, "epochs": 2, "precision": "fp64"}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 6)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(6, 2, 7, 0.0, batch_first=True) for _ in range(2))
        self.rnn = nn.RNN(6, 6, batch_first=True)
        self.norm = nn.BatchNorm1d(6)
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(self.norm(self.rnn(hidden)[0].flatten(0, 1)))


class Tokens(trainkit.Recipe):
    def __init__(self, build=Net, device="meta"):
        self.build, self.device = build, device

    def dataset(self, split):
        return torch.randint(11, (7, 4))

    def model(self):
        with torch.device(self.device):
            self.built = self.build()
        return self.built

    def loss(self, model, batch):
        output = model(batch)
        logits = getattr(output, "logits", output).flatten(0, -2)
        return nn.functional.cross_entropy(logits, batch.roll(1, 1).flatten())


class OwnFsdp(Tokens):
    def wrap(self, module):
        assert all(parameter.is_meta for parameter in module.parameters())
        for block in module.model.blocks:
            fully_shard(block)
        return fully_shard(module)


class OwnDdp(Tokens):
    def wrap(self, module):
        return nn.parallel.DistributedDataParallel(module, bucket_cap_mb=1)


def train(out, kind=Tokens, optimizer=SGD, **settings):
    recipe = kind()
    trainkit.fit(recipe, out, optimizer, **RUN | settings)
    assert recipe.built.head.weight is recipe.built.embed.weight


def weights_of(out, recipe=None):
    return trainkit.load(out, recipe or Tokens()).state_dict()


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (3, {"strategy": "fsdp"}),
        (2, {}),
        (2, {"kind": OwnFsdp}),
        (2, {"kind": OwnDdp}),
        (2, {"strategy": "fsdp", "device": "cuda"}),
        (2, {"device": "cuda"}),
        pytest.param(4, {"strategy": "hsdp", "shard_ranks": 2}, marks=pytest.mark.exhaustive),
    ],
    ids=lambda value: (
        "-".join(getattr(v, "__name__", str(v)) for v in value.values()) if isinstance(value, dict) else None
    ),
)
def test_its_values_and_its_training_are_those_of_one_process(tmp_path, ranks, settings):
    run_on(1, train, tmp_path / "one")
    run_on(ranks, train, tmp_path / "many", **settings)
    torch.testing.assert_close(weights_of(tmp_path / "many"), weights_of(tmp_path / "one"), rtol=0, atol=1e-9)
    assert logged_warnings(tmp_path / "many") == []


def test_by_default_each_layer_gets_what_torch_gives_it(tmp_path):
    run_on(2, train, tmp_path, optimizer=STILL, strategy="fsdp")
    model = trainkit.load(tmp_path, Tokens())
    one, two = model.blocks
    assert model.head.weight is model.embed.weight and not one.linear1.weight.equal(two.linear1.weight)
    assert 0.3 < one.linear1.weight.abs().max() <= 6**-0.5 and (one.norm1.weight == 1).all()
    assert (one.self_attn.out_proj.bias == 0).all()  # which the attention layer sets, after the Linear's own draw


def stored(tmp_path, build=Net):
    """A model's weights, as safetensors stores them: a tied one under one name."""
    torch.manual_seed(1)
    model = build()
    if trainkit.init().is_main:
        save_model(model, tmp_path / "stored.safetensors")
        torch.save(model.state_dict(), tmp_path / "stored.pt")
    trainkit.barrier()
    return model


@pytest.mark.parametrize(
    ("file", "device"), [("stored.safetensors", "cpu"), ("stored.pt", "cpu"), ("stored.safetensors", "cuda")]
)
@on_ranks(3)
def test_from_weights_it_trains_as_the_model_that_was_built_whole(tmp_path, file, device):
    stored(tmp_path)
    trainkit.fit(Tokens(device="cpu"), tmp_path / "whole", SGD, weights=tmp_path / file, **RUN)
    train(tmp_path / "meta", weights=tmp_path / file, strategy="fsdp")
    torch.testing.assert_close(
        weights_of(tmp_path / "meta"), torch.load(tmp_path / "whole/model.pt"), rtol=0, atol=1e-9
    )


@on_ranks(2)
def test_rank_0s_file_counts_where_another_rank_has_another_or_none(tmp_path):
    rank, expected = trainkit.init().rank, stored(tmp_path).double().state_dict()
    if rank == 1:
        save_model(Net(), tmp_path / "other.safetensors")
    for name in ("other", "absent"):
        own = tmp_path / f"{name if rank else 'stored'}.safetensors"
        train(tmp_path / name, optimizer=STILL, weights=own, strategy="fsdp")
        assert weights_of(tmp_path / name)["embed.weight"].equal(expected["embed.weight"])


class Odd(nn.Module):
    """Its tensors are of every kind, and it has no `reset_parameters`."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 11)
        self.scale = nn.Parameter(torch.ones(11))
        self.register_buffer("order", torch.arange(11), persistent=False)
        self.register_buffer("shift", torch.zeros(11), persistent=False)
        self.mask = torch.ones(11, dtype=torch.bool)

    def forward(self, tokens):
        return self.embed(tokens)[..., self.order] * self.scale * self.mask + self.shift


class Filling(Tokens):
    def __init__(self, but=""):
        super().__init__(Odd)
        self.but = but

    def init_weights(self, module):
        super().init_weights(module)
        if isinstance(module, Odd):
            module.embed.weight.data.mul_(0).add_(3)
            module.scale[: 10 if self.but == "scale" else 11] = 2
            module.order[: 10 if self.but == "order" else 11] = 0
            if self.but != "shift":
                module.shift = torch.full((11,), -1.0)
            if self.but != "mask":
                module.mask.fill_(True)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@on_ranks(2)
def test_a_tensor_that_nothing_fills_is_refused_by_name(tmp_path, strategy):
    for name in ("scale", "order", "shift", "mask"):
        with pytest.raises(InputError, match=rf"nothing fills {name} \(Odd\)\. Define Recipe.init_weights"):
            trainkit.fit(Filling(but=name), tmp_path / name, strategy=strategy)
    trainkit.fit(Filling(), tmp_path / "all", STILL, strategy=strategy)
    assert trainkit.load(tmp_path / "all", Filling())(torch.tensor(0)).tolist() == [3 * 2 - 1] * 11


@on_ranks(2)
def test_init_weights_adds_what_the_weights_dont_hold_and_changes_nothing_else(tmp_path):
    model, file = stored(tmp_path, Odd), tmp_path / "stored.safetensors"
    with pytest.raises(InputError, match=r"nothing fills order \(Odd\), shift .* They aren't in .*stored.safetensors"):
        trainkit.fit(Tokens(Odd), tmp_path / "default", weights=file, strategy="fsdp")
    trainkit.fit(Filling(), tmp_path / "out", STILL, weights=file, strategy="fsdp")
    loaded = trainkit.load(tmp_path / "out", Filling())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert (loaded.shift == -1).all()


@on_ranks(2)
def test_weights_may_lack_only_what_was_built_with_values(tmp_path):
    def build(head_device):
        model = nn.Sequential(nn.Embedding(11, 4), nn.Linear(4, 11, device=head_device))
        nn.init.constant_(model[1].bias, 7)
        return model

    if trainkit.init().is_main:
        save_file({"0.weight": torch.ones(11, 4)}, tmp_path / "body.safetensors")
    options = {"weights": tmp_path / "body.safetensors", "strategy": "fsdp"}
    with pytest.raises(InputError, match=r"outside the meta device.*\n  It lacks 1.weight, 1.bias"):
        trainkit.fit(Tokens(lambda: build("meta")), tmp_path / "refused", **options)
    trainkit.fit(recipe := Tokens(lambda: build("cpu")), tmp_path / "out", STILL, **options)
    weights = weights_of(tmp_path / "out", recipe)
    assert (weights["0.weight"] == 1).all() and (weights["1.bias"] == 7).all()


@on_ranks(2)
def test_a_wrap_that_allocates_the_model_itself_is_refused(tmp_path):
    class Allocating(OwnFsdp):
        def wrap(self, module):
            return super().wrap(module).to_empty(device="cpu")

    with pytest.raises(InputError, match="must leave the model on the meta device"):
        train(tmp_path, Allocating)


@on_ranks(2)
def test_it_can_be_verified(tmp_path):
    assert trainkit.verify(Tokens(), optimizer=SGD, out=tmp_path, strategy="fsdp", batch_size=5).passed


def llama():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=11, tie_word_embeddings=True, **sizes))


def gpt2():
    import transformers

    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=11, n_embd=8, n_layer=2, n_head=2, **no_dropout)
    )


class OfTransformers(Tokens):
    def init_weights(self, module):
        self.built._init_weights(module)


@pytest.mark.slow
@pytest.mark.parametrize("build", [llama, gpt2])
@on_ranks(2)
def test_a_hugging_face_folder_gives_the_loss_that_transformers_does(tmp_path, build):
    """Llama's has several files and no rotary frequencies. GPT-2's has the names of the model without its head."""
    torch.manual_seed(1)
    model = build()
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    if trainkit.init().is_main:
        (model if build is llama else model.transformer).save_pretrained(tmp_path / "hf", max_shard_size="2KB")
    recipe = OfTransformers(build)
    data = torch.arange(28).view(7, 4) % 11
    recipe.dataset = lambda split: data
    trainkit.fit(recipe, tmp_path / "out", weights=tmp_path / "hf", strategy="fsdp", batch_size=7)
    assert metrics(tmp_path / "out")[0][1] == pytest.approx(recipe.loss(model, data).item(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.exhaustive
@on_ranks(2, deadline=300)
def test_a_name_on_the_hub(tmp_path):
    import timm

    name = "timm/resnet18.a1_in1k"
    try:
        expected = timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
    except OSError:
        pytest.skip(f"{name} can't be downloaded")
    images = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    recipe = Tokens(functools.partial(timm.create_model, "resnet18"))
    recipe.dataset = lambda split: images
    recipe.loss = lambda model, batch: model(batch).square().mean()
    scores = trainkit.evaluate(recipe, name, out=tmp_path, strategy="fsdp")
    assert scores["val/loss"] == pytest.approx(recipe.loss(expected, images).item(), rel=1e-5)


def test_a_mistyped_folder_is_not_looked_for_on_the_hub(tmp_path, monkeypatch):
    (tmp_path / "runs/first").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"runs/frist doesn't exist. Did you mean runs/first\?$"):
        trainkit.load("runs/frist", Tokens())


@on_ranks(2)
def test_a_block_that_resets_its_children_is_called_after_them(tmp_path):
    class Block(nn.Sequential):
        def reset_parameters(self):
            nn.init.zeros_(self[1].weight)

    recipe = Tokens(lambda: Block(nn.Embedding(11, 4), nn.Linear(4, 11)))
    trainkit.fit(recipe, tmp_path, STILL, strategy="fsdp")
    weights = weights_of(tmp_path, recipe)
    assert (weights["1.weight"] == 0).all() and weights["1.bias"].any()


@on_ranks(2)
def test_weights_that_pass_through_the_models_hooks_are_kept(tmp_path):
    def build():
        model = nn.Sequential(nn.Embedding(11, 11))
        model.register_state_dict_post_hook(lambda _, state, *rest: state.update({"0.weight": -state["0.weight"]}))
        model.register_load_state_dict_pre_hook(lambda _, state, *rest: state.update({"0.weight": -state["0.weight"]}))
        return model

    expected = stored(tmp_path, build)
    trainkit.fit(Tokens(build), tmp_path / "out", STILL, weights=tmp_path / "stored.pt", strategy="fsdp")
    assert trainkit.load(tmp_path / "out", Tokens(build))[0].weight.equal(expected[0].weight)


def constructed():
    model = nn.Sequential(nn.Embedding(11, 11), *(nn.Linear(11, 11) for _ in range(5)))
    nn.init.constant_(model[1].weight, 7)
    model[1].bias.data[:3].zero_()
    nn.init.orthogonal_(model[2].weight)
    nn.init.trunc_normal_(model[2].bias, mean=5, a=4.9, b=5.1)
    model[3].weight = nn.Parameter(2 * torch.eye(11))
    model[3].bias.data = torch.tensor([1.0] * 11)
    model[4].weight.data.mul_(0.01)
    model[5] = copy.deepcopy(model[4])
    return model


@pytest.mark.parametrize("settings", [{}, {"strategy": "fsdp", "precision": "fp64"}], ids=str)
@on_ranks(2)
def test_what_the_constructor_does_to_a_layer_is_repeated(tmp_path, settings):
    trainkit.fit(Tokens(constructed), tmp_path, STILL, **settings)
    model = trainkit.load(tmp_path, Tokens(constructed)).float()
    assert (model[1].weight == 7).all() and (model[1].bias != 0).tolist() == [False] * 3 + [True] * 8
    torch.testing.assert_close(model[2].weight @ model[2].weight.T, torch.eye(11))
    assert (model[2].bias - 5).abs().max() <= 0.1 and model[3].weight.equal(2 * torch.eye(11))
    assert (model[3].bias == 1).all() and 0.002 < model[4].weight.abs().max() <= 0.01 * 11**-0.5
    assert model[5].weight.equal(model[4].weight)


@on_ranks(2)
def test_init_weights_has_the_last_word_on_what_it_changes(tmp_path):
    class Repeating(Tokens):
        def init_weights(self, module):
            super().init_weights(module)
            if module is self.built[4]:
                module.weight.mul_(0.01)

    trainkit.fit(Repeating(constructed), tmp_path, STILL)
    weights = weights_of(tmp_path, Repeating(constructed))
    assert (weights["1.weight"] == 7).all() and 0.002 < weights["4.weight"].abs().max() <= 0.01 * 11**-0.5


@on_ranks(2)
def test_an_initialisation_that_cannot_be_repeated_is_refused(tmp_path):
    without_values = torch.ones(11, 11, device="meta")

    def build():
        model = nn.Embedding(11, 11)
        model.weight.data.copy_(without_values)
        return model

    with pytest.raises(InputError, match=r"initialises weight on the meta device.* Recipe.init_weights"):
        trainkit.fit(Tokens(build), tmp_path)


def library_model(name):
    import timm
    import torchvision
    import transformers

    if name == "opt":
        sizes = {"hidden_size": 32, "ffn_dim": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        return transformers.OPTForCausalLM(transformers.OPTConfig(vocab_size=64, **sizes))
    return torchvision.models.resnet18() if name == "torchvision" else timm.create_model(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["torchvision", "resnet10t", "test_efficientnet", "opt"])
def test_a_librarys_model_begins_with_the_spread_that_it_has_on_the_cpu(name):
    recipe = Tokens(functools.partial(library_model, name))
    model = build_model(recipe, torch.device("cpu"), 0)
    MetaModel(model, recipe.init_weights, 0).materialise(torch.device("cpu"), None)
    for (key, own), expected in zip(model.named_parameters(), library_model(name).parameters()):
        if own.numel() > 500 or expected.std() == 0:
            assert own.square().mean().item() == pytest.approx(expected.square().mean().item(), rel=0.3), key
