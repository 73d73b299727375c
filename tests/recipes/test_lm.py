"""The `lm` recipe, against plain transformers and peft, and its files as people save them."""

import json

import pytest
import torch

import trainkit
from tests.ranks import logged_warnings, metrics, on_ranks, run_on
from trainkit import InputError
from trainkit.run import main
from trainkit_recipes import Reading, Record
from trainkit_recipes.lm import LanguageModel, data, pretrained, tokens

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
    tokenizer.chat_template = template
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
        "Mixtral": {"intermediate_size": 24, "num_key_value_heads": 1, "num_local_experts": 3},
    }
    config = getattr(transformers, f"{family}Config")(**sizes, **own[family])
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder / "base")
    byte_tokenizer().save_pretrained(folder / "base")
    (folder / "data").mkdir()
    for name, pairs in (("train", PAIRS[:8]), ("val", PAIRS[8:])):
        (folder / f"data/{name}.csv").write_text("prompt,answer\n" + "".join(f"{p},{a}\n" for p, a in pairs))
    return ["+recipe=lm", f"recipe.model={folder / 'base'}", f"recipe.data={folder / 'data'}", "train.batch_size=5"]


def plain_loss(folder, pairs, lora=False):
    """One sample at a time, with transformers' own loss."""
    import peft
    import transformers

    kind = peft.AutoPeftModelForCausalLM if lora else transformers.AutoModelForCausalLM
    model, total = kind.from_pretrained(folder, dtype=torch.float32).eval(), 0.0
    for prompt, answer in pairs:
        ids = torch.tensor([list(f"<u>{prompt}|<a>{answer}|".encode())]) + 3
        labels = ids.clone()
        labels[:, : -len(answer) - 1] = -100
        total += model(input_ids=ids, labels=labels).loss.item() * (len(answer) + 1)
    return total / sum(len(answer) + 1 for _, answer in pairs)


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


def labelled(item, template=TEMPLATE, limit=100):
    """Each sample's text, with a dot for each token that has no label."""
    reading = tokens.tokenize(Reading([Record("here", [], 0, item)]), byte_tokenizer(template), limit)
    rows = [record.data[1] for record in reading.train]
    return ["".join("." if k < 0 else "$" if k == 1 else chr(k - 3) for k in row) for row in rows], +reading.dropped


@slow
def test_the_loss_is_on_all_of_a_text_and_only_on_a_chats_answers():
    assert labelled("abcdefg", limit=4) == (["abcd", "defg", "g$"], {})
    assert labelled(chat("a", "bb", "c", "d", "unanswered")) == (["........bb|........d|"], {})
    assert labelled(chat("a", "b"), pretrained.PLAIN_TEMPLATE)[0] == ["." * len("user: a\nassistant:") + " b$"]
    only_the_last_thinks = TEMPLATE.replace(
        "{{ m.content }}", "{{ '?' if loop.last and m.role[0] == 'a' }}{{ m.content }}"
    )
    assert labelled(chat("a", "b", "c", "d"), only_the_last_thinks)[0] == ["........?b|", "." * 18 + "?d|"]
    assert labelled(chat("a", "bcdef"), limit=10) == (
        ["........bc"],
        {"chats cut off after 10 tokens (recipe.max_tokens)": 1},
    )
    with pytest.raises(InputError, match=r"an answer within 5 tokens\. See recipe\.max_tokens"):
        labelled(chat("a", "b"), limit=5)
    with pytest.raises(InputError, match=r"here: .* refuses it: roles must alternate"):
        labelled(chat("a", "b"), "{{ raise_exception('roles must alternate') }}")


CHATS = [chat("Où est ma carte, s'il vous plaît ?", "Elle est déjà en route."), chat("Two\nlines", "7")]
TABLE = '"Où est ma carte, s\'il vous plaît ?",Elle est déjà en route.\n"Two\nlines",7\n'


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


FILES = {
    "messages.jsonl": lines({"id": 1, "messages": messages} for messages in CHATS).encode(),
    "pairs.jsonl": lines({"Prompt": p["content"], "completion": a["content"]} for p, a in CHATS).encode("utf-8-sig"),
    "lists.jsonl": lines({"prompt": [p], "completion": [a]} for p, a in CHATS).replace("\n", "\r\n").encode(),
    "array.json": json.dumps([{"messages": messages} for messages in CHATS], indent=2).encode(),
    "banking.csv": f"text,category\n{TABLE}".encode(),
    "windows.csv": f"Question,Answer\n{TABLE}".replace("\n", "\r\n").encode("cp1252"),
    "title.csv": f"Tickets of 2024\n\nprompt,response\n{TABLE},\n".encode("utf-16"),
}


def read(path, prompt=None, answer=None):
    return [record.data for record in data.read(path, prompt, answer).train]


@pytest.mark.parametrize("name", FILES)
def test_files_give_the_same_chats(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert read(tmp_path / name) == CHATS


def test_texts_instructions_and_columns_by_key(tmp_path):
    rows = [{"text": " kept as it is\n", "label": 3}, {"text": ""}, {"instruction": "a", "input": "b", "output": "c"}]
    (tmp_path / "a.jsonl").write_text(lines(rows))
    assert read(tmp_path / "a.jsonl") == [" kept as it is\n", chat("a\n\nb", "c")]
    assert sum(data.read(tmp_path / "a.jsonl", None, None).dropped.values()) == 1
    (tmp_path / "b.csv").write_text("english,french\nyes,oui\n")
    with pytest.raises(InputError, match=r"among .*english.* Set recipe\.prompt_column"):
        read(tmp_path / "b.csv")
    assert read(tmp_path / "b.csv", "French", "english") == [chat("oui", "yes")]
    assert read(tmp_path / "b.csv", 0, 1) == [chat("english", "french"), chat("yes", "oui")]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.jsonl", '{"text": "a"}\n{"conversations": []}\n', "line 2: found no text, messages"),
        ("a.jsonl", '{"messages": [{"from": "human"}]}\n', 'line 1: "messages" must be a list of objects'),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2: it isn't valid JSON"),
        ("a.jsonl", '{"text": ["a", "b"]}\n', "line 1: expected text"),
        ("a.jsonl", "", "has no text"),
        ("a.csv", "prompt,answer\na,b\nc,d\nwell, then,e\n", "line 4: it has 3 cells, not 2"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=words):
        read(tmp_path / name)
