"""What the `lm` recipe leaves out of a pass changes nothing: tiny models of many kinds, against plain transformers."""

import functools
from unittest import mock

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import trainkit
from tests.ranks import logged_warnings, metrics, run_on, run_release
from tests.recipes.test_lm import byte_tokenizer, plain_sample
from trainkit.run import main
from trainkit_recipes.lm import LanguageModel, forward

pytestmark = pytest.mark.slow
PAIRS = [("Count" + ", please" * (k % 4), " ".join(map(str, range(1 + k * k % 13)))) for k in range(9)]
SIZES = {"vocab_size": 259, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
DENSE = {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8}
EXPERTS = DENSE | {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 16}
PACKED = {
    "Llama": DENSE | {"num_hidden_layers": 5, "tie_word_embeddings": True},
    "GPT2": dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    "OPT": {"ffn_dim": 24, "word_embed_proj_dim": 16, "dropout": 0.0},
    "Mistral": DENSE | {"sliding_window": 7},
    "Gemma2": DENSE | {"sliding_window": 7, "attn_logit_softcapping": 0.1, "final_logit_softcapping": 2.0},
    "Gemma3Text": DENSE | {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]},
    "Cohere": DENSE | {"logit_scale": 0.5},
    "Granite": DENSE | {"logits_scaling": 3.0},
    "Mixtral": EXPERTS | {"num_local_experts": 4, "output_router_logits": True},
    "Qwen3Moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8},
    "GptOss": EXPERTS | {"num_local_experts": 4, "sliding_window": 7},
}
PADDED = {
    "Bloom": {},
    "GraniteMoeHybrid": DENSE | MAMBA | {"num_local_experts": 0, "layer_types": ["mamba", "attention"]},
    "Mamba": {"state_size": 4},
    "Lfm2": DENSE | {"layer_types": ["conv", "full_attention"], "initializer_range": 0.001},  # which hardly leaks yet
    "Bamba": DENSE | MAMBA | {"attn_layer_indices": [1]},
    "FalconH1": DENSE | MAMBA | {"mamba_d_ssm": 32, "lm_head_multiplier": 0.5},
    "Jamba": EXPERTS | {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "Llama4Text": DENSE
    | {"intermediate_size_mlp": 24, "num_local_experts": 2, "no_rope_layers": [1, 0], "floor_scale": 30},
}
RATE = 0.01


def write(folder, family, **changes):
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES | (PACKED | PADDED)[family] | changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "base")
    byte_tokenizer().save_pretrained(folder / "base")
    for name, pairs in (("train", PAIRS[:7]), ("val", PAIRS[7:])):
        (folder / f"{name}.csv").write_text("prompt,answer\n" + "".join(f'"{p}",{a}\n' for p, a in pairs))


def two_plain_steps(model):
    """The losses, and how far each weight has moved."""
    rows = pad_sequence([plain_sample(*pair).T for pair in PAIRS[:7]], batch_first=True, padding_value=-100)
    tokens, labels = rows.unbind(2)
    asks = {"output_router_logits": True} if getattr(model, "router_aux_loss_coef", 0) and model.num_experts else {}
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    start, losses = {name: weight.detach().clone() for name, weight in trained.items()}, []
    optimizer = torch.optim.SGD(trained.values(), RATE)
    for _ in range(2):
        optimizer.zero_grad()
        inputs = {"input_ids": tokens.clamp(min=0), "attention_mask": (tokens >= 0).long(), "use_cache": False}
        (loss := model(**inputs, labels=labels.contiguous(), **asks).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, start, {name: weight.detach() - start[name] for name, weight in trained.items()}


def fit(recipe, out, **settings):
    constant = functools.partial(torch.optim.lr_scheduler.ConstantLR, factor=1.0)
    with mock.patch.object(forward, "LEAST_CHUNK", 1):
        trainkit.fit(recipe, out, functools.partial(torch.optim.SGD, lr=RATE), constant, **{"batch_size": 7} | settings)


def train_and_compare(folder, family, **settings):
    import transformers

    out, recipe = folder / f"on {trainkit.init().size}", LanguageModel(str(folder / "base"), str(folder / "data"))
    fit(recipe, out, steps=2, eval_every=0, sharded_checkpoints=False, **settings)
    assert recipe.shortcuts == (family in PACKED, True)
    if trainkit.init().is_main:
        plain = transformers.AutoModelForCausalLM.from_pretrained(folder / "base", attn_implementation="eager")
        losses, start, moved = two_plain_steps(plain.train())
        assert [loss for _, loss in metrics(out)] == pytest.approx(losses, rel=2e-5)
        ours, scale = torch.load(out / "model.pt"), max(float(each.abs().max()) for each in moved.values())
        ours = {name: ours[name] - start[name] for name in moved}
        torch.testing.assert_close(ours, moved, rtol=1e-3, atol=max(2e-4 * scale, 3e-7))
        assert (out / "train.log").read_text().count("the batches are padded") == (family in PADDED)
        assert logged_warnings(out) == []


def prepare(folder, family, **changes):
    (folder / "data").mkdir()
    write(folder / "data", family, **changes)
    (folder / "data/base").rename(folder / "base")


@pytest.mark.parametrize("family", [*PACKED, *PADDED])
def test_the_loss_and_the_gradients_are_those_of_transformers(tmp_path, family):
    run_on(1, prepare, tmp_path, family)
    run_on(1, train_and_compare, tmp_path, family)
    run_on(2, train_and_compare, tmp_path, family, strategy="fsdp")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param("Gemma2", {"strategy": "fsdp", "device": "cuda"}, id="cuda"),
        pytest.param("Mixtral", {"accumulate": 2}, id="microbatches"),
        pytest.param("Llama", {"strategy": "fsdp", "accumulate": 2}, id="sharded microbatches"),
    ],
)
def test_so_they_are_with_other_settings(tmp_path, family, settings):
    run_on(1, prepare, tmp_path, family)
    run_on(2, train_and_compare, tmp_path, family, **settings)


def train_adapters(folder, **settings):
    """Give the losses, and the adapters that are still as they began."""
    out = folder / f"on {trainkit.init().size}"
    fit(
        LanguageModel(str(folder / "base"), str(folder / "data"), 2),
        out,
        steps=2,
        sharded_checkpoints=False,
        **settings,
    )
    adapters = {name: weight for name, weight in torch.load(out / "model.pt").items() if "lora_B" in name}
    assert adapters and logged_warnings(out) == []
    return dict(metrics(out)), [name for name, weight in adapters.items() if not weight.any()]


@pytest.mark.exhaustive(but=["Mixtral", "FalconH1"])
@pytest.mark.parametrize("family", ["Mixtral", "Mamba", "FalconH1", "Jamba"])
def test_lora_trains_each_of_its_adapters(tmp_path, family):
    run_on(1, prepare, tmp_path, family)
    ((alone, idle),), ((sharded, _), _) = (
        run_on(1, train_adapters, tmp_path),
        run_on(2, train_adapters, tmp_path, strategy="fsdp"),
    )
    assert sharded == pytest.approx(alone, rel=1e-5) and alone[2] < alone[1] and not idle


@pytest.mark.exhaustive
def test_a_released_run_keeps_its_adapters_in_mambas_blocks(tmp_path):
    run_on(1, prepare, tmp_path, "Jamba")
    out, paths = tmp_path / "out", [f"recipe.model={tmp_path / 'base'}", f"recipe.data={tmp_path / 'data'}"]
    common = ["+recipe=lm", *paths, "recipe.lora=2", "train.steps=3", "train.eval_every=0", f"out={out}"]
    run_release(tmp_path, *common, "train.stop_at=1")
    run_on(1, main, ["mode=export", "recipe.merge=true", f"out={out}"])
    for stop in (["train.stop_at=2"], []):
        run_on(1, main, [*common, *stop])
    run_on(1, main, ["mode=export", f"out={out}"])
    assert len(metrics(out)) == 3 and b"out_proj.lora_B" in (out / "export/adapter_model.safetensors").read_bytes()


def test_adapters_leave_a_router_in_float32_as_transformers_does(tmp_path):
    import transformers

    sizes = DENSE | {"moe_intermediate_size": 8, "n_routed_experts": 4, "num_experts_per_tok": 2}
    transformers.Glm4MoeForCausalLM(transformers.Glm4MoeConfig(**SIZES, **sizes)).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    (ours,) = run_on(1, dtypes_with_adapters, tmp_path)
    assert ours == {name: weight.dtype for name, weight in plain.named_parameters()} and len(set(ours.values())) == 2


def dtypes_with_adapters(folder):
    recipe = LanguageModel(str(folder), lora=2, lora_layers=["q_proj"])
    recipe.run_precision = "bf16"
    return {name: weight.dtype for name, weight in recipe.model().unload().named_parameters()}


class Counting(LanguageModel):
    """It notes how many of its layers each step has recomputed."""

    def model(self):
        model, self.calls, self.recomputed = super().model(), 0, []
        for layer in model.model.layers:
            layer.input_layernorm.register_forward_pre_hook(self.count)
        return model

    def count(self, *_):
        self.calls += (torch._C._current_graph_task_id() != -1) and self.run_mode == "train"

    def after_step(self, model):
        self.recomputed.append(self.calls)
        self.calls = 0


def recomputed_with(folder, spare, checkpointing="auto", **settings):
    recipe = Counting(str(folder / "base"), str(folder / "data"), checkpointing=checkpointing)
    spare = spare[trainkit.init().rank]
    with mock.patch.object(trainkit.World, "spare_memory", return_value=spare):
        fit(recipe, out := folder / f"{trainkit.broadcast(spare)} {checkpointing} {len(settings)}", steps=3, **settings)
    return recipe.recomputed, dict(metrics(out))


def test_only_as_many_layers_are_recomputed_as_the_memory_calls_for(tmp_path):
    run_on(1, prepare, tmp_path, "Llama")
    cases = [(2**30, "auto"), (1_600_000, "auto"), (0, "auto"), (2**30, True), (0, False)]
    found = [run_on(1, recomputed_with, tmp_path, [spare], choice)[0] for spare, choice in cases]
    roomy, tight, full, always, never = (counts for counts, _ in found)
    assert (roomy, full, always, never) == ([4, 0, 0], [4, 5, 5], [5, 5, 5], [0, 0, 0]) and 0 < tight[-1] < 5
    found += run_on(2, recomputed_with, tmp_path, [2**30, 0], strategy="fsdp")  # each rank chooses for itself
    assert [counts[-1] for counts, _ in found[-2:]] == [0, 5]
    assert all(losses == pytest.approx(found[0][1], rel=1e-5) for _, losses in found)


class Watching(LanguageModel):
    def model(self):
        model, self.logits = super().model(), []
        model.lm_head.register_forward_hook(self.note)
        return model

    def note(self, _, __, logits):
        self.logits.append((logits.shape[:-1].numel(), logits.requires_grad))

    def predict(self, model, batch):
        self.logits = []
        predictions = super().predict(model, batch)
        self.evaluated = list(self.logits)
        return predictions


def logits_of_an_evaluation(folder):
    fit(recipe := Watching(str(folder / "base"), str(folder / "data")), folder / "out", steps=1)
    return recipe.evaluated


def test_an_evaluation_has_logits_only_for_labels_in_chunks_and_without_a_graph(tmp_path):
    run_on(1, prepare, tmp_path, "Llama")
    (chunks,) = run_on(1, logits_of_an_evaluation, tmp_path)
    sizes, graphs = zip(*chunks)
    assert sum(sizes) == sum(len(answer) + 2 for _, answer in PAIRS[7:]) and max(sizes) == 16 and not any(graphs)


def spare_under_limits():
    import resource

    import psutil

    world, before = trainkit.init(), resource.getrlimit(resource.RLIMIT_AS)
    with mock.patch("trainkit.device._limits_of_the_container", lambda: [psutil.Process().memory_info().rss + 10**8]):
        in_a_container = world.spare_memory()
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**8, before[1]))
    with_a_ulimit = world.spare_memory()
    resource.setrlimit(resource.RLIMIT_AS, before)
    return in_a_container, with_a_ulimit


def test_the_spare_memory_heeds_a_container_and_a_ulimit():
    assert run_on(1, spare_under_limits)[0] == pytest.approx((10**8, 10**8), rel=0.1)
