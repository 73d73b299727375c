"""The `lm` recipe's data, as people have it."""

import json
from pathlib import Path
from unittest import mock

import pytest

from tests.recipes.test_lm import chat
from trainkit import InputError
from trainkit_recipes.lm import data
from trainkit_recipes.lm.columns import Columns

CHATS = [chat("Où est ma carte, s'il vous plaît ?", "Elle est déjà en route."), chat("Two\nlines", "7")]
TABLE = '"Où est ma carte, s\'il vous plaît ?",Elle est déjà en route.\n"Two\nlines",7\n'
SYSTEM = {"role": "system", "content": "Be brief."}


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def each_message(change, key="messages"):
    return lines({key: [change(**message) for message in messages]} for messages in CHATS).encode()


FILES = {
    "messages.jsonl": lines({"id": 1, "messages": messages} for messages in CHATS).encode(),
    "pairs.jsonl": lines({"Prompt": p["content"], "completion": a["content"]} for p, a in CHATS).encode("utf-8-sig"),
    "lists.jsonl": lines({"prompt": [p], "completion": [a]} for p, a in CHATS).replace("\n", "\r\n").encode(),
    "array.json": json.dumps([{"messages": messages} for messages in CHATS], indent=2).encode(),
    "sharegpt.jsonl": each_message(
        lambda role, content: {"from": {"user": "human", "assistant": "gpt"}[role], "value": content}, "conversations"
    ),
    "capitals.jsonl": each_message(lambda role, content: {"role": role.title(), "content": content, "name": None}),
    "parts.jsonl": each_message(lambda role, content: {"role": role, "content": [{"type": "text", "text": content}]}),
    "beside.jsonl": lines({"messages": [p], "response": a["content"]} for p, a in CHATS).encode(),
    "banking.csv": f"text,category\n{TABLE}".encode(),
    "windows.csv": f"Question,Answer\n{TABLE}".replace("\n", "\r\n").encode("cp1252"),
    "title.csv": f"Tickets of 2024\n\nprompt,response\n{TABLE},\n".encode("utf-16"),
    "padded.csv": f"prompt,  answer \n{TABLE}".replace('",', '",  ').replace(".\n", ". \n").encode(),
    "json.csv": (
        "messages\n" + "".join('"{}"\n'.format(json.dumps(each).replace('"', '""')) for each in CHATS)
    ).encode(),
}


def read(path, *columns):
    return [getattr(record.data, "messages", record.data) for record in data.read(path, Columns(*columns)).train]


def read_rows(tmp_path, *rows):
    (tmp_path / "a.jsonl").write_text(lines(rows))
    return read(tmp_path / "a.jsonl")


@pytest.mark.parametrize("name", FILES)
def test_files_give_the_same_chats(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert read(tmp_path / name) == read(tmp_path) == CHATS


@pytest.mark.slow
@pytest.mark.parametrize("form", ["parquet", "saved", "hub"])
def test_what_datasets_writes_is_read_with_its_splits(tmp_path, form):
    import datasets

    calls = [{"function": {"name": "f", "arguments": {key: 1}}} for key in "ab"]
    rows = [[*chat("q"), {"role": "assistant", "content": "", "tool_calls": [call]}] for call in calls]
    intents = datasets.Dataset.from_dict({"text": ["a", "b"], "label": ["yes", "no"]}).class_encode_column("label")
    splits = datasets.DatasetDict(train=datasets.Dataset.from_dict({"messages": CHATS + rows}), validation=intents)
    if form == "saved":
        splits.save_to_disk(tmp_path)
    for name, split in splits.items() if form == "parquet" else ():
        split.to_parquet(tmp_path / f"data/{name}-00000-of-00001.parquet")
    with mock.patch.object(datasets, "load_dataset", return_value=splits) as load:
        reading = data.read(Path("someone/chats:main") if form == "hub" else tmp_path, Columns())
    assert load.call_args_list == [mock.call("someone/chats", "main")] * (form == "hub")
    train, val = ([record.data.messages for record in part] for part in (reading.train, reading.val))
    assert train[:2] == CHATS and val == [chat("a", "yes"), chat("b", "no")]
    assert [messages[1]["tool_calls"][0]["function"] for messages in train[2:]] == [call["function"] for call in calls]


def test_a_mistyped_path_isnt_looked_for_on_the_hub(tmp_path):
    (tmp_path / "chats").mkdir()
    with pytest.raises(InputError, match=r"chat doesn't exist\. Did you mean .*chats\?"):
        read(tmp_path / "chat")
    with pytest.raises(InputError, match="doesn't exist"):
        read(Path("nowhere/chats.jsonl"))


def test_texts_instructions_and_columns_by_key(tmp_path):
    rows = [{"text": " kept as it is\n", "label": 3}, {"text": ""}, {"instruction": "a", "input": "b", "output": "c"}]
    assert read_rows(tmp_path, *rows) == [" kept as it is\n", chat("a\n\nb", "c")]
    assert sum(data.read(tmp_path / "a.jsonl", Columns()).dropped.values()) == 1
    (tmp_path / "b.csv").write_text("english,french\nyes,oui\n")
    with pytest.raises(InputError, match=r"among .*english.* Set recipe\.prompt_column"):
        read(tmp_path / "b.csv")
    assert read(tmp_path / "b.csv", "french", "english") == [chat("oui", "yes")]
    assert read(tmp_path / "b.csv", "0", "1") == [chat("english", "french"), chat("yes", "oui")]
    assert read(tmp_path / "b.csv", None, "french") == ["oui"]


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"system": "Be brief.", "messages": chat("a", "b")}, [SYSTEM, *chat("a", "b")]),
        ({"system": "Be brief.", "messages": [SYSTEM, *chat("a", "b")]}, [SYSTEM, *chat("a", "b")]),
        ({"system_prompt": "Be brief.", "question": "a", "response": "b"}, [SYSTEM, *chat("a", "b")]),
        ({"instruction": "c", "output": "d", "history": [["a", "b"]], "system": "Be brief."}, [SYSTEM, *chat(*"abcd")]),
        ({"instruction": "Add", "question": "2, 2", "answer": 4}, chat("Add\n\n2, 2", "4")),
        ({"prompt": "a", "answer": 0, "weight": "1.0", "reasoning": "off"}, chat("a", "0")),
        ({"messages": chat(*"abc"), "category": "Chat", "options": ["x"]}, chat(*"abc")),
        ({"messages": [each | {"tool_calls": []} for each in chat(*"ab")]}, chat(*"ab")),
        (
            {"prompt": "a", "answer": "b", "reasoning": "c d"},
            [*chat("a"), {"role": "assistant", "content": "b", "reasoning_content": "c d", "thinking": "c d"}],
        ),
        (
            {"prompt": chat(*"abc"), "completion": chat(*"cd")[1:]},
            [*chat("a"), {"role": "assistant", "content": "b", "weight": 0}, *chat(*"cd")],
        ),
    ],
)
def test_a_field_that_changes_a_rows_meaning_is_used(tmp_path, row, messages):
    assert read_rows(tmp_path, row) == [messages]


def test_sharegpts_tools_become_openais(tmp_path):
    turns = {"human": "q", "function_call": '{"name": "f", "arguments": {"a": 1}}', "observation": "r", "gpt": "s"}
    row = {"conversations": [{"from": role, "value": text} for role, text in turns.items()], "tools": '[{"name": "f"}]'}
    _, call, result, _ = read_rows(tmp_path, row)[0]
    assert call["tool_calls"][0]["function"] == {"name": "f", "arguments": {"a": 1}}
    assert result == {"role": "tool", "content": "r", "name": "f", "tool_call_id": call["tool_calls"][0]["id"]}
    options = data.read(tmp_path, Columns()).train[0].data.options
    assert options == {"tools": [{"type": "function", "function": {"name": "f"}}]}


def test_a_call_keeps_its_arguments_and_a_result_its_fields(tmp_path):
    call, found = {"name": "f", "args": {"a": 1}}, [{"id": 7, "text": "b"}]
    messages = [*chat("q"), {"role": "ai", "tool_calls": [call]}, {"role": "tool", "content": found}]
    _, answer, result = read_rows(tmp_path, {"messages": messages})[0]
    assert answer["tool_calls"][0]["function"]["arguments"] == {"a": 1} and json.loads(result["content"]) == found


def test_named_columns_leave_others_with_telling_names_alone(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,answer,history,weight,options,reasoning\na,b,smoker,70,x,c d\n")
    assert read(tmp_path, "prompt", "answer") == [chat("a", "b")]


def test_an_empty_answer_drops_its_row_whatever_stands_beside_it(tmp_path):
    good = {"prompt": "a", "response": "b", "category": "c", "id": 1}
    empty = [good | {"response": value} for value in (None, float("nan"), " ")] + [{"prompt": "a", "category": "c"}]
    assert read_rows(tmp_path, *empty, good, {"question": "d", "reply": "e"}) == [chat("a", "b"), chat("d", "e")]
    reading = data.read(tmp_path, Columns())
    assert sum(reading.dropped.values()) == 4 and reading.notes[0].endswith("not used: 'category', 'id'")


def test_a_table_keeps_its_code_and_its_semicolons(tmp_path):
    (tmp_path / "a.csv").write_text('prompt,answer\nf,"    if x:\n        y\n"\ng,    return 1\nh, "i, j"\nk , l \n')
    expected = [chat("f", "    if x:\n        y\n"), chat("g", "    return 1"), chat("h", "i, j"), chat("k", "l")]
    assert read(tmp_path / "a.csv") == expected
    (tmp_path / "b.csv").write_text('text\nint a; int b;\nx = 1; y = 2;\n"two\nlines; one, cell"\nwell, then\n')
    assert read(tmp_path / "b.csv") == ["int a; int b;", "x = 1; y = 2;", "two\nlines; one, cell", "well, then"]


def answered(**fields):
    return lines([{"messages": [*chat("a"), {"role": "assistant", "content": "b"} | fields]}])


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.jsonl", '{"text": "a"}\n{"dialogue": "b"}\n', "line 2: found no text, messages"),
        ("a.json", '[{"text": "a"}, {"dialogue": "b"}]', "row 2: found no text, messages"),
        ("a.jsonl", '{"prompt": "a", "chosen": "b", "rejected": "c"}\n', "line 1: found no text, messages"),
        ("a.jsonl", '{"messages": [{"from": "human"}]}\n', 'line 1: a message has no "content"'),
        ("a.jsonl", '{"messages": ["a", "b"]}\n', 'line 1: each of its messages needs a "role"'),
        ("a.jsonl", answered(role="Robot"), "line 1: it has the role 'Robot' and no answer"),
        ("a.jsonl", answered(weight=0.5), "line 1: its weight is 0.5"),
        ("a.jsonl", answered(content=[{"type": "image_url"}]), "line 1: a part of the content is no text"),
        ("a.jsonl", answered(function_call={"name": "f", "arguments": "{a"}), "arguments isn't valid JSON"),
        ("a.jsonl", '{"prompt": "a", "answer": "b", "images": ["c.png"]}\n', "line 1: it has 'images'"),
        ("a.jsonl", '{"question": "a", "choices": ["b", "c"], "answer": 1}\n', "its 'choices' would be left out"),
        ("a.jsonl", '{"prompt": "a", "completion": "b", "label": false}\n', "marks the completion as a bad one"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2: it isn't valid JSON"),
        ("a.jsonl", '{"text": ["a", "b"]}\n', "line 1: expected text"),
        ("a.jsonl", "", "has no text"),
        ("a.csv", "prompt,completion,label\na,b,TRUE\nc,d,FALSE\n", "line 3: its label marks the completion"),
        ("a.csv", "prompt,answer\na,b\nc,d\nwell, then,e\n", "line 4: it has 3 cells, not 2"),
        pytest.param("a.parquet", "no table", "can't read .*a.parquet", marks=pytest.mark.slow),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=words):
        read(tmp_path / name)
