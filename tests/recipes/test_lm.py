"""The `lm` recipe, as a whole, against plain transformers and peft."""

import json

import pytest
import torch

import trainkit
from tests.ranks import logged_warnings, metrics, on_ranks, run_on, run_release
from trainkit import InputError
from trainkit.run import main
from trainkit_recipes.lm import LanguageModel, pretrained

slow = pytest.mark.slow
PAIRS = [(f"What is {k} + {k * k}?" + " Please." * (k % 4), str(k + k * k)) for k in range(11)]
TEMPLATE = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}|{% endfor %}{{ '<a>' if add_generation_prompt }}"


def chat(*contents):
    return [{"role": ("user", "assistant")[k % 2], "content": content} for k, content in enumerate(contents)]


def byte_tokenizer(template=TEMPLATE):
    import tokenizers
    import transformers

    vocabulary = {"<pad>": 0, "</s>": 1, "<unk>": 2} | {chr(code): code + 3 for code in range(256)}
    characters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    characters.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="</s>")
    tokenizer.chat_template, tokenizer.embedded = template, 10**6
    return tokenizer


def make_files(folder, family="Llama"):
    """A model that is stored in bfloat16, as most are, and prompts with answers."""
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 259, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {
        "initializer_range": 0.3,
        "eos_token_id": 1,
        "bos_token_id": 1,
        "tie_word_embeddings": family != "Mixtral",
    }
    own = {
        "GPT2": dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
        "Llama": {"intermediate_size": 24},
        "Mixtral": {
            "intermediate_size": 24,
            "num_key_value_heads": 1,
            "num_local_experts": 3,
            "router_aux_loss_coef": 0.0,
        },
    }
    config = getattr(transformers, f"{family}Config")(**sizes, **own[family])
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder / "base")
    byte_tokenizer().save_pretrained(folder / "base")
    (folder / "data").mkdir()
    for name, pairs in (("train", PAIRS[:8]), ("val", PAIRS[8:])):
        (folder / f"data/{name}.csv").write_text("prompt,answer\n" + "".join(f"{p},{a}\n" for p, a in pairs))
    return ["+recipe=lm", f"recipe.model={folder / 'base'}", f"recipe.data={folder / 'data'}", "train.batch_size=5"]


def plain_sample(prompt, answer):
    """The tokens and the labels. The template ends an answer with "|", at which nothing stops, so </s> follows."""
    ids = torch.tensor([*(code + 3 for code in f"<u>{prompt}|<a>{answer}|".encode()), 1])
    return torch.stack([ids, ids.masked_fill(torch.arange(len(ids)) < len(ids) - len(answer) - 2, -100)])


def plain_loss(folder, pairs, lora=False):
    """One sample at a time, with transformers' own loss."""
    import peft
    import transformers

    kind = peft.AutoPeftModelForCausalLM if lora else transformers.AutoModelForCausalLM
    model, total = kind.from_pretrained(folder, dtype=torch.float32).eval(), 0.0
    for prompt, answer in pairs:
        ids, labels = plain_sample(prompt, answer)[:, None]
        total += model(input_ids=ids, labels=labels).loss.item() * (len(answer) + 2)
    return total / sum(len(answer) + 2 for _, answer in pairs)


@slow
@pytest.mark.exhaustive(but=["Llama-cpu-None", "Llama-cpu-2", "Llama-cuda-None"])
@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("case", ["Llama-cpu", "Llama-cuda", "GPT2-cpu", "GPT2-cuda", "Mixtral-cpu"])
def test_sharded_on_two_ranks_it_resumes_on_one_and_its_export_has_its_loss(tmp_path, case, lora):
    family, device = case.split("-")
    common = [*make_files(tmp_path, family), f"recipe.lora={lora or 'null'}", "optimizer.lr=0.003", "train.epochs=3"]
    out = tmp_path / "out"
    run_on(2, main, [*common, "train.strategy=fsdp", "train.stop_at=3", f"out={out}"], device=device)
    run_on(1, main, [*common, f"out={out}"], device=device)
    run_on(1, main, ["mode=export", f"out={out}"])
    run_on(1, main, [*common, f"out={tmp_path / 'one'}"])

    first = [PAIRS[k] for k in next(iter(trainkit.RankSampler(8, 5)))]
    assert metrics(out)[0][1] == pytest.approx(plain_loss(tmp_path / "base", first), rel=1e-5)
    assert dict(metrics(out)) == pytest.approx(dict(metrics(tmp_path / "one")), rel=1e-4)
    (_, loss), (_, perplexity) = metrics(out, "val/loss")[-1], metrics(out, "val/perplexity")[-1]
    assert loss == pytest.approx(plain_loss(out / "export", PAIRS[8:], bool(lora)), rel=1e-5)
    assert loss < plain_loss(tmp_path / "base", PAIRS[8:]) and perplexity == pytest.approx(torch.e**loss)
    assert (out / "frozen").exists() == bool(lora) and logged_warnings(out) == []
    assert b"    <u>What is 8 + 64?|<a>\n    >>> " in b"".join(path.read_bytes() for path in out.glob("events.*"))


class Looking(LanguageModel):
    def wrap(self, module):
        assert all(parameter.is_meta for parameter in module.parameters())
        return super().wrap(module)

    def after_step(self, model):
        self.dtypes = {(parameter.requires_grad, parameter.dtype) for parameter in model.parameters()}
        self.decayed = {
            each.dim() for group in self.parameters(model) if "weight_decay" not in group for each in group["params"]
        }


@slow
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@on_ranks(2)
def test_it_is_loaded_in_the_runs_precision(tmp_path, device):
    if trainkit.init().is_main:
        make_files(tmp_path)
    trainkit.barrier()
    cases = [
        ("bf16", 2, {(True, torch.float32), (False, torch.bfloat16)}),
        ("fp16", None, {(True, torch.float32)}),
        ("bf16-true", None, {(True, torch.bfloat16)}),
    ]
    for precision, lora, dtypes in cases:
        recipe = Looking(str(tmp_path / "base"), str(tmp_path / "data"), lora)
        trainkit.fit(recipe, tmp_path / precision, batch_size=8, precision=precision, strategy="fsdp")
        assert recipe.dtypes == dtypes and recipe.decayed == {2}
        assert metrics(tmp_path / precision)[0][1] == pytest.approx(plain_loss(tmp_path / "base", PAIRS[:8]), rel=0.02)


@slow
@on_ranks(2)
def test_without_data_it_learns_generated_text_and_passes_verify(tmp_path):
    common = ["+recipe=lm", "recipe.max_tokens=32", "train.strategy=fsdp"]
    assert main([*common, "train.steps=25", "optimizer.lr=0.005", f"out={tmp_path / 'a'}"]) == 0
    assert metrics(tmp_path / "a", "val/loss")[-1][1] < 0.5 * metrics(tmp_path / "a")[0][1]
    assert main(["mode=export", f"out={tmp_path / 'a'}"]) == 0
    assert len(pretrained.tokenizer(str(tmp_path / "a/export"))) == 259
    assert main([*common, "mode=verify", f"out={tmp_path / 'b'}"]) == 0


@slow
@on_ranks(2)
def test_a_model_that_cant_be_loaded_is_one_error_on_all_ranks(tmp_path):
    with pytest.raises(InputError, match=r"recipe\.model: can't load"):
        trainkit.fit(LanguageModel(str(tmp_path)), tmp_path / "out")


@slow
@pytest.mark.exhaustive(but=["fsdp"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_adapters_on_chosen_layers_are_merged_into_the_export(tmp_path, strategy):
    import safetensors.torch

    out, keys = tmp_path / "out", ["recipe.lora=2", "recipe.lora_layers=[q_proj,v_proj]", "optimizer.lr=0.01"]
    run_on(2, main, [*make_files(tmp_path), *keys, f"train.strategy={strategy}", "train.epochs=2", f"out={out}"])
    run_on(1, main, ["mode=export", "recipe.merge=true", f"out={out}"])
    base, merged = (
        safetensors.torch.load_file(each / "model.safetensors") for each in (tmp_path / "base", out / "export")
    )
    changed = {name.split(".")[-2] for name, weight in base.items() if not weight.float().equal(merged[name].float())}
    assert changed == {"q_proj", "v_proj"} and not (out / "export/adapter_config.json").exists()
    assert metrics(out, "val/loss")[-1][1] == pytest.approx(plain_loss(out / "export", PAIRS[8:]), rel=1e-5)


@slow
@on_ranks(1)
def test_a_layer_that_the_model_lacks_is_named(tmp_path):
    make_files(tmp_path)
    with pytest.raises(InputError, match=r"recipe\.lora_layers: .*qproj"):
        LanguageModel(str(tmp_path / "base"), lora=2, lora_layers=["q_proj", "qproj"]).model()


@slow
@pytest.mark.parametrize("lora", [None, 2])
def test_the_export_of_a_base_model_stops_after_its_answer(tmp_path, lora):
    """Its template ends turns with a token that its generation config doesn't know."""
    import peft
    import transformers

    common = make_files(tmp_path)
    tokenizer = byte_tokenizer(TEMPLATE.replace("|", "<unk>\n"))
    tokenizer.add_special_tokens({"unk_token": "<unk>"})
    tokenizer.save_pretrained(tmp_path / "base")
    for name in ("train", "val"):
        (tmp_path / f"data/{name}.csv").write_text("prompt,answer\n" + "".join(f"{name[0]}{k},ok\n" for k in range(5)))
    keys = [f"recipe.lora={(lora and 8) or 'null'}", "train.steps=60", "train.eval_every=0", "optimizer.lr=0.03"]
    run_on(1, main, [*common, *keys, f"out={tmp_path / 'out'}"])
    run_on(1, main, ["mode=export", f"out={tmp_path / 'out'}"])
    kind = peft.AutoPeftModelForCausalLM if lora else transformers.AutoModelForCausalLM
    prompt = tokenizer.apply_chat_template(chat("t1"), add_generation_prompt=True, return_tensors="pt")["input_ids"]
    written = kind.from_pretrained(tmp_path / "out/export").generate(input_ids=prompt, max_new_tokens=9)
    assert tokenizer.decode(written[0, prompt.shape[1] :]) == ("ok<unk></s>" if lora else "ok<unk>")


class Mute(LanguageModel):
    def model(self):
        model = super().model()
        model.generate = lambda **_: 1 / 0
        return model


@slow
@on_ranks(2)
def test_samples_that_cant_be_generated_dont_end_the_run(tmp_path):
    scores = trainkit.fit(Mute(max_tokens=16), tmp_path, steps=2, batch_size=64)
    assert scores["val/loss"] > 0
    assert logged_warnings(tmp_path) == ["No samples could be generated. ZeroDivisionError: division by zero"]


@slow
def test_features_keep_a_row_for_each_sample(tmp_path):
    import numpy as np

    common = make_files(tmp_path)
    run_on(1, main, [*common, "train.steps=1", f"out={tmp_path / 'out'}"])
    run_on(
        2, main, ["mode=extract", "features.layers=[model.norm]", "features.channel_dim=-1", f"out={tmp_path / 'out'}"]
    )
    assert [np.load(path).shape[0] for path in (tmp_path / "out/features").glob("*norm*.npy")] == [3]


OLD_ROWS = {
    "unchanged": [{"text": f"text {k} " * (1 + k % 9)} for k in range(40)],
    "corrected": [
        *({"messages": chat(f"q{k}", "a" * (1 + k % 5), "and?", str(k)), "system": "Be brief."} for k in range(37)),
        {"prompt": "nothing", "answer": float("nan")},
        {"messages": chat("too long", "b" * 1100)},
        {"messages": chat("far too long" * 100, "c")},
    ],
}


@slow
@pytest.mark.exhaustive(but=["corrected"])
@pytest.mark.parametrize("case", OLD_ROWS)
def test_a_released_run_resumes_with_its_split_and_its_steps(tmp_path, case):
    (data := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, OLD_ROWS[case])))
    common = [*make_files(tmp_path), f"recipe.data={data}", "train.epochs=2", "train.batch_size=8"]
    theirs, out = tmp_path / "theirs", tmp_path / "out"
    run_release(tmp_path, *common, f"out={theirs}")
    run_release(tmp_path, *common, "train.stop_at=3", f"out={out}")
    for stop in (["train.stop_at=6"], []):
        run_on(2, main, [*common, *stop, f"out={out}"])
    said = [line for line in (out / "train.log").read_text().splitlines() if "corrected tokens" in line]
    assert [step for step, _ in metrics(out)] == [step for step, _ in metrics(theirs)]
    if case == "unchanged":
        assert not said and dict(metrics(out)) == pytest.approx(dict(metrics(theirs)), rel=1e-4)
        assert dict(metrics(out, "val/loss")) == pytest.approx(dict(metrics(theirs, "val/loss")), rel=1e-4)
    else:
        assert len(said) == 2 and "change 38 of its 39 samples, and leave 1 without a loss" in said[0]
    for run in (out, theirs):
        run_on(1, main, ["mode=eval", f"weights={run}", f"out={tmp_path / 'eval'}"])
        assert (
            "Read 37 training and 2" in (log := (tmp_path / "eval/eval.log").read_text())
            or "Read 38 training and 2" in log
        )
