"""The rule of `lm`: an answer follows generation's prompt, is whole, and ends in a token that stops generation."""

import copy
import datetime
import importlib.resources
import random
import re
from unittest import mock

import numpy as np
import pytest

from tests.recipes.test_lm import TEMPLATE, byte_tokenizer, chat
from trainkit import InputError
from trainkit_recipes import Reading, Record
from trainkit_recipes.lm import encoder, pretrained
from trainkit_recipes.lm.columns import Columns, Fields
from trainkit_recipes.lm.template import Template
from trainkit_recipes.lm.tokens import Tokens

pytestmark = pytest.mark.slow


def tokenized(rows, tokenizer, limit=None, stops=(), day=None, **options):
    rows = copy.deepcopy(rows)
    fields = Fields(rows, Columns(), is_table=False)
    reading = Reading([Record(f"row {k}", [], 0, fields.read(row)) for k, row in enumerate(rows)])
    stops = [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(list(stops))]
    return Tokens(Template(tokenizer, stops, options, day), limit).tokenize(reading)


def answers(reading):
    """The tokens before each run of labels, and those labels."""
    for tokens, labels in (record.data for record in reading.train):
        edges = np.flatnonzero(np.diff(np.r_[0, labels >= 0, 0])).reshape(-1, 2)
        for start, end in edges:
            assert (tokens[start : end - 1] == labels[start : end - 1]).all()
            yield tokens[:start].tolist(), labels[start:end].tolist()


def marked(row, tokenizer=None, **options):
    tokenizer = tokenizer or byte_tokenizer()
    row = row if isinstance(row, dict) else {"text" if isinstance(row, str) else "messages": row}
    reading = tokenized([row], tokenizer, **options)
    return [f"{tokenizer.decode(prompt)}«{tokenizer.decode(answer)}»" for prompt, answer in answers(reading)]


def shipped():
    files = (importlib.resources.files("trl") / "chat_templates").iterdir()
    return {each.name[:-6]: each.read_text(encoding="utf-8") for each in files if each.name.endswith(".jinja")}


def with_template(name, *special):
    tokenizer = byte_tokenizer(shipped()[name])
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Which."}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide_table", "description": "Looks it up.", "parameters": PORT}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "tide_table", "arguments": {"port": "Hull"}}}
RESULT = {"role": "tool", "tool_call_id": "abcdefghi", "name": "tide_table", "content": "ebbing"}
THOUGHT = "<think>\nadd them\n</think>\n\nfour"
# Each row, the words of each answer, and the templates that must take it.
ROWS = {
    "system": (
        {"messages": [{"role": "system", "content": "Be brief."}, *chat("Tide?", "Low")]},
        [["Low"]],
        ["mistral_nemo", "glm4moe", "llama3", "gptoss", "deepseek_r1_distill", "gemma3", "phi3"],
    ),
    "turns": (
        {"messages": chat("Tide?", "Low", "Then?", "High", "Why?", "The moon")},
        [["Low"], ["High"], ["The moon"]],
        ["mistral_nemo", "glm4moe", "qwen3", "gptoss", "gemma", "cohere"],
    ),
    "thought": (
        {"messages": chat("Sum?", THOUGHT)},
        [["add them", "four"]],
        ["deepseek_r1_distill", "qwen3", "llama3"],
    ),
    "reasoning": (
        {"messages": [*chat("Sum?"), {"role": "assistant", "content": "four", "reasoning_content": "add them"}]},
        [["add them", "four"]],
        ["deepseek_r1_distill", "qwen3", "gptoss", "glm4moe"],
    ),
    "tools": (
        {
            "tools": TOOLS,
            "messages": [
                *chat("Tide?"),
                {"role": "assistant", "content": "", "tool_calls": [CALL]},
                RESULT,
                chat("", "Low")[1],
            ],
        },
        [["tide_table", "port", "Hull"], ["Low"]],
        ["qwen2_5", "qwen3", "llama3_1", "gptoss", "glm4moe", "mistral_nemo"],
    ),
}


@pytest.mark.parametrize("case", ROWS)
def test_each_template_that_trl_ships_keeps_the_rule_or_is_refused(case):
    row, words, needed = ROWS[case]
    tokenizer, kept = with_template("llama3"), []
    for name, tokenizer.chat_template in shipped().items():
        try:
            found = list(answers(tokenized([row], tokenizer, limit=10**5)))
        except InputError as error:
            assert re.match(r"row 0: .*(template|prompt)", str(error)), name
            continue
        kept.append(name)
        places = [k for k, message in enumerate(row["messages"]) if message["role"] == "assistant"]
        assert len(found) == len(places), name
        for (prompt, answer), place, own in zip(found, places, words):
            before = row["messages"][:place]
            given = tokenizer.apply_chat_template(before, row.get("tools"), add_generation_prompt=True)["input_ids"]
            assert prompt == given and answer.index(tokenizer.eos_token_id) == len(answer) - 1, name
            assert re.search(".*".join(own), text := tokenizer.decode(answer), re.S), name
            assert not any(each["content"] in text for each in before if each["content"]), name
            assert all(each["content"] in tokenizer.decode(prompt) for each in before), name
    assert set(needed) <= set(kept) and len(kept) > (0.55 if case == "tools" else 0.85) * len(shipped())


def test_the_right_tokens_of_awkward_templates():
    assert marked(ROWS["system"][0], with_template("mistral_nemo")) == ["<s>[INST]Be brief.\n\nTide?[/INST]«Low</s>»"]
    end = "<｜end▁of▁sentence｜>"  # noqa: RUF001
    deepseek = with_template("deepseek_r1_distill", end)
    assert marked(chat("Sum?", THOUGHT), deepseek, stops=[end])[0].endswith(
        f"<think>\n«add them\n</think>\n\nfour{end}»"
    )
    assert marked(chat("Sum?", "four"), deepseek, stops=[end])[0].endswith(f"<think>\n«\n</think>\n\nfour{end}»")
    stops = ["<|user|>", "<|observation|>"]
    call, reply = marked(ROWS["tools"][0], with_template("glm4moe", *stops), stops=stops, limit=5000)
    assert call.endswith("</tool_call><|observation|>»") and reply.endswith("Low<|user|>»")


def test_an_answer_may_end_in_another_token_than_the_next_prompt_has_there():
    tokenizer = with_template("gptoss", "<|end|>", "<|return|>")
    reading = tokenized([ROWS["turns"][0]], tokenizer, stops=["<|return|>"])
    assert (
        len(reading.train) == 1 and [tokenizer.decode(each[-1]) for _, each in answers(reading)] == ["<|return|>"] * 3
    )


def test_reasoning_that_the_prompt_turns_off_is_refused_with_the_option_that_turns_it_on():
    tokenizer = with_template("qwen3_5_nothink")
    with pytest.raises(InputError, match=r"row 0: .* recipe\.chat_template_kwargs=\{enable_thinking:true\}"):
        marked(chat("Sum?", THOUGHT), tokenizer)
    assert "<think>\n«add them\n</think>\n\nfour" in marked(chat("Sum?", THOUGHT), tokenizer, enable_thinking=True)[0]
    assert "</think>\n\n«four" in marked(chat("Sum?", "four"), tokenizer)[0]


@pytest.mark.parametrize("name", ["qwen2_5", "deepseekv3"])
def test_a_tool_calls_arguments_are_written_once_in_the_form_that_the_template_takes(name):
    call = {"name": "tide_table", "arguments": '{"port": "Hull"}'}
    row = {"messages": [*chat("Tide?"), {"role": "assistant", "content": None, "function_call": call}]}
    assert '{"port": "Hull"}' in marked(row, with_template(name))[0].partition("«")[2]


@pytest.mark.parametrize(
    ("template", "case", "words"),
    [
        (TEMPLATE, "tools", "leaves its tools out"),
        ("{{ tools }}" + TEMPLATE, "tools", "can't write its tool call"),
        (TEMPLATE.replace("messages", "messages if m.role != 'system'"), "system", "leaves its system message out"),
        (TEMPLATE.replace("m.content", "m.content[:2] if m.role[0] == 'a' else m.content"), "turns", "answer whole"),
        ("{{ raise_exception('roles must alternate') }}", "turns", "refuses it: roles must alternate"),
    ],
)
def test_a_template_that_loses_a_part_of_the_row_is_refused(template, case, words):
    with pytest.raises(InputError, match=f"row 0: the model's chat template .*{words}"):
        marked(ROWS[case][0], byte_tokenizer(template))


def test_only_answers_with_a_weight_have_a_loss():
    messages = [{"role": "assistant", "content": "Hello"}, *chat("a", "b", "c", "d", "e", "", "unanswered")]
    messages[2]["weight"] = 0
    assert marked(messages) == ["<a>Hello|<u>a|<a>b|<u>c|<a>«d|</s>»"]
    assert marked(chat("a", "b"), byte_tokenizer(pretrained.PLAIN_TEMPLATE)) == ["user: a\nassistant:« b</s>»"]


def test_a_stop_token_that_an_answer_quotes_is_text_and_one_that_ends_it_isnt_doubled():
    tokenizer = byte_tokenizer(TEMPLATE.replace("|", "</s>"))
    for text, written in (("<s>old</s> new", "<s>old</s> new</s>"), ("done</s>", "done</s>")):
        ((_, answer),) = answers(tokenized([{"messages": chat("a", text)}], tokenizer))
        assert tokenizer.decode(answer) == written and answer.count(1) == 1


def trained_tokenizer(kind, template=TEMPLATE):
    """One with merges: GPT-2's kind, or SentencePiece's, which puts a space before each text."""
    import tokenizers
    import transformers

    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    if kind == "bytes":
        model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        model.decoder = tokenizers.decoders.ByteLevel()
    else:
        model.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        model.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    texts = ["user:\n\n assistant:\n\n", "user: assistant: a", *(random_text(random.Random(k), 40) for k in range(50))]
    model.train_from_iterator(
        texts, tokenizers.trainers.BpeTrainer(special_tokens=["<s>", "</s>"], show_progress=False)
    )
    model.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=model, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template, tokenizer.embedded = template, len(tokenizer)
    return tokenizer


def random_text(draws, words):
    return "".join(
        draws.choice(["low", "high", "tide", "is"]) + draws.choice(["", " ", " ", "\n", "\n\n", "  "])
        for _ in range(words)
    )


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
@pytest.mark.parametrize("gap", ["", " ", "\n\n"])
def test_prompts_have_generations_tokens_where_tokens_could_form_across_their_end(kind, gap):
    template = "{% for m in messages %}{{ m.role }}:GAP{{ m.content }}</s>{% endfor %}"
    template += "{{ 'assistant:GAP' if add_generation_prompt }}"
    tokenizer, draws = trained_tokenizer(kind, template.replace("GAP", gap)), random.Random(0)
    for exchanges in (1, 1, 2, 3, 3, 20):
        messages = chat(*(random_text(draws, 3) for _ in range(2 * exchanges)))
        found = list(answers(tokenized([{"messages": messages}], tokenizer)))
        assert len(found) == exchanges
        for number, (prompt, answer) in enumerate(found):
            before = messages[: 2 * number + 1]
            assert prompt == tokenizer.apply_chat_template(before, add_generation_prompt=True)["input_ids"]
            whole = tokenizer.apply_chat_template(messages[: 2 * number + 2], tokenize=False)
            assert tokenizer.decode(prompt + answer) == whole


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "mistral_nemo"])
def test_a_long_chat_has_the_prompts_of_generation(name):
    tokenizer = with_template(name)
    messages = [{"role": "system", "content": "Be brief."}, *chat(*map(str, range(50)))]
    prompts = [prompt for prompt, _ in answers(tokenized([{"messages": messages}], tokenizer, limit=10**4))]
    assert prompts == [
        tokenizer.apply_chat_template(messages[:k], add_generation_prompt=True)["input_ids"] for k in range(2, 51, 2)
    ]


def test_the_work_on_a_chat_grows_with_its_length_and_no_faster():
    def rendered(exchanges):
        tokenizer = byte_tokenizer()
        with mock.patch.object(tokenizer, "apply_chat_template", wraps=tokenizer.apply_chat_template) as render:
            assert len(tokenized([{"messages": chat(*"ab" * exchanges)}], tokenizer, limit=10**4).train) == 1
        return sum(len(call.args[0]) for call in render.call_args_list)

    assert rendered(400) < 4.2 * rendered(100)


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
@pytest.mark.parametrize("start", ["", "<s>"])
def test_a_long_text_is_predicted_once_in_pieces_that_each_begin_with_one_bos(kind, start):
    tokenizer, text = trained_tokenizer(kind), start + random_text(random.Random(1), 400)
    with mock.patch.object(encoder, "BATCH", 800):
        pieces = list(answers(tokenized([{"text": text}], tokenizer, limit=50)))
    tokens = tokenizer(text, add_special_tokens=not start)["input_ids"]
    assert [token for _, labels in pieces for token in labels] == [*tokens[1:], tokenizer.eos_token_id]
    assert [prompt for prompt, _ in pieces] == [[0], *([0, labels[-1]] for _, labels in pieces[:-1])]
    assert {len(prompt + labels) for prompt, labels in pieces[:-1]} == {50}


def test_a_text_without_bos_ends_in_one_eos():
    assert marked("abcdefg", limit=4) == ["a«bcd»", "d«efg»", "g«</s>»"]
    assert marked("ab</s>") == ["a«b</s>»"]


def test_a_chat_is_cut_off_only_at_a_limit_that_the_user_has_set():
    rows = [{"messages": chat("a", "b")}, {"messages": chat("a" * 1100, "b")}, {"messages": chat("a", "b" * 1200)}]
    with pytest.raises(
        InputError, match=r"row 2: this chat has 1210 tokens.*: 2\. Set recipe\.max_tokens=1210 to keep"
    ):
        tokenized(rows, byte_tokenizer())
    whole, cut = (tokenized(rows, byte_tokenizer(), limit) for limit in (1210, 1024))
    assert [each.cost for each in whole.train] == [11, 1110, 1210] and not whole.dropped
    assert [each.cost for each in cut.train] == [11, 1024] and list(cut.dropped.values()) == [1, 1]
    assert whole.notes == ["The loss is taken on the «marked» tokens: <u>a|<a>«b|</s>»"]
    with pytest.raises(InputError, match=r"an answer within 5 tokens\. See recipe\.max_tokens"):
        tokenized(rows, byte_tokenizer(), 5)


def test_only_a_token_in_the_data_must_have_a_row_in_the_embedding():
    tokenizer = byte_tokenizer()
    tokenizer.embedded = len(tokenizer)
    tokenizer.add_tokens(["<image>"])
    assert marked("ab", tokenizer) == ["a«b</s>»"]
    with pytest.raises(
        InputError, match=r"row 0: its token '<image>' is number 259, .* has 259 rows\. Call model\.resize"
    ):
        marked("a<image>", tokenizer)


def test_a_template_writes_the_day_on_which_the_run_began():
    tokenizer = with_template("llama3_2")
    assert "Today Date: 03 Feb 2001" in marked(chat("a", "b"), tokenizer, day="2001-02-03")[0]
    assert f"{datetime.date.today():%d %b %Y}" in marked(chat("a", "b"), tokenizer)[0]


def test_calls_that_a_template_writes_only_the_first_of_are_refused():
    other = CALL | {"function": {"name": "tide_table", "arguments": {"port": "Dover"}}}
    row = {"messages": [*chat("Tide?"), {"role": "assistant", "tool_calls": [CALL, other]}]}
    assert re.search("«.*Hull.*Dover", marked(row, with_template("qwen2_5"))[0], re.S)
    with pytest.raises(InputError, match="can't write its tool calls"):
        marked(row, with_template("gptoss"))


def test_an_answer_that_is_a_part_of_the_templates_ending_is_taken():
    assert marked(chat("Which?", "s"), with_template("phi3", "<|end|>"), stops=["<|end|>"])[0].endswith("«s<|end|>»")


def test_an_empty_thought_isnt_written_twice():
    assert marked(chat("Sum?", "<think>\n\n</think>\n\n4"), with_template("qwen3_8"))[0].count("</think>") == 1
