"""Tables, point clouds and graphs as users save them. The tests write every file."""

import csv
import io
import json

import numpy as np
import pytest

from trainkit import InputError
from trainkit.metrics.reporter import describe
from trainkit_recipes.graph import Graph
from trainkit_recipes.records import Record
from trainkit_recipes.sparse import Sparse
from trainkit_recipes.splitting import held_positions
from trainkit_recipes.text import Text
from trainkit_recipes.text import data as texts

ROWS = [
    ("Where is my café, please?", "lost"),
    ('It said "no"; why', "fees"),
    ("Two\nlines here", "lost"),
    ("What is the 5 € for", "fees"),
]


def table(rows=ROWS, header=("text", "label"), **options):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n", **options}).writerows([*[header] * bool(header), *rows])
    return file.getvalue()


def read(path, text=None, label=None, header=None):
    return [(record.data, *record.classes) for record in texts.read(path, text, label, header).train]


TABLES = {
    "clean.csv": table().encode(),
    "semicolons.csv": table(delimiter=";").encode(),
    "tabs.csv": table(delimiter="\t").encode(),
    "excel hint.csv": ("sep=;\n" + table(delimiter=";")).encode(),
    "bom.csv": table().encode("utf-8-sig"),
    "utf-16.tsv": table(delimiter="\t").encode("utf-16"),
    "utf-16 without a mark.csv": table().encode("utf-16-le"),
    "windows.csv": table().replace("\n", "\r\n").encode("cp1252"),
    "title.csv": ("Support tickets, 2024\n,\n" + table()).encode(),
    "empty rows.csv": table([ROWS[0], ("", ""), (), *ROWS[1:], ()]).encode(),
    "header case.CSV": table(header=(" TEXT", "Label ")).encode(),
    "other names.csv": table(header=("Frage", "Thema")).encode(),
    "no header.csv": table(header=None).encode(),
    "label first.tsv": table([row[::-1] for row in ROWS], None, delimiter="\t").encode(),
    "pandas.csv": table([(k, *row) for k, row in enumerate(ROWS)], ("", "text", "label")).encode(),
    "lines.jsonl": "\r\n\r\n".join(
        json.dumps({"id": k, "Sentence": t, "intent": c}) for k, (t, c) in enumerate(ROWS)
    ).encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_give_the_clean_files_rows(tmp_path, name):
    (tmp_path / name).write_bytes(TABLES[name])
    assert read(tmp_path) == ROWS


def test_stray_quotes_in_a_tsv_swallow_no_rows(tmp_path):
    rows = [('"Hello there', "a"), ("plain", "b"), ('a screen of 15"', "a"), ('"Hi" she said', "b")]
    (tmp_path / "a.tsv").write_text("text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows))
    assert read(tmp_path) == rows


def test_columns_by_key_and_rows_without_a_label(tmp_path):
    (tmp_path / "a.csv").write_text(
        "a,b,c\nfirst one,x,1.0\nsecond one,x,1\nthird one,y,\nfourth one,y,2\nfifth one,y,2\n"
    )
    with pytest.raises(InputError, match=r"recipe\.label_column"):
        read(tmp_path)
    assert read(tmp_path, "A", 2) == [("first one", "1"), ("second one", "1"), ("fourth one", "2"), ("fifth one", "2")]
    assert +texts.read(tmp_path, "a", "c", None).dropped == {"rows of a.csv dropped because they have no label": 1}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "text,label\nfine,a\nnot, quoted,b\nfine,a\n", "a.csv, line 3: it has 3 cells"),
        ("a.csv", 'text,label\nfine,a\n"open,b\nfine,a\n', "a.csv, line 3: a quote opens"),
        ("a.csv", "", "needs two columns"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": \n', "a.jsonl, line 2: it isn't valid JSON"),
        ("a.jsonl", '{"text": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=range(5),
)
def test_a_bad_table_is_named_with_its_line(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


def test_the_split_is_stratified_and_keeps_rare_classes_for_training():
    records = [Record(str(k), [name], 1, None) for k, name in enumerate("a" * 50 + "b" * 10 + "c")]
    assert sorted(records[position].classes[0] for position in held_positions(records)) == ["a"] * 10 + ["b"] * 2


def evaluated(recipe):
    recipe.run_mode = "eval"
    recipe.saved = recipe.saved or {}  # as of weights that were trained on nothing
    return list(recipe.dataset("val"))


@pytest.mark.parametrize("dtype", ["i1", ">i4", "f2", "f8"])
def test_clouds_in_survey_coordinates_with_odd_labels(tmp_path, dtype):
    local = np.array([[0, 0, 0], [0.26, 0.51, 1.01], [3.1, 0.24, 0.1]])
    np.savez(tmp_path / "a.npz", coords=local + np.array([770_500, 6_277_570, 30]), labels=np.array([40, -1, 7], dtype))
    np.savez(tmp_path / "empty.npz", coords=np.zeros((0, 3), "u2"), labels=np.zeros(0))
    (sample,) = evaluated(recipe := Sparse(str(tmp_path), voxel=0.25))
    np.testing.assert_allclose(sample["coords"], local * 4, atol=1e-5)
    assert recipe.classes == ["7", "40"] and sample["labels"].tolist() == [1, -1, 0]
    assert evaluated(Sparse(str(tmp_path), ignore_label=7))[0]["labels"].tolist() == [0, -1, -1]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"coords": np.zeros((2, 3))}, "needs the arrays coords and labels"),
        ({"coords": np.zeros((2, 3)), "labels": np.zeros(3)}, "labels must hold numbers for 2 points"),
        ({"coords": np.zeros((2, 3)), "labels": np.array([0, 0.5])}, "point 1: the label 0.5"),
        ({"coords": np.zeros((1, 3)), "labels": np.array([print], object)}, "can't read"),
    ],
)
def test_a_bad_cloud_is_named(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message) as caught:
        evaluated(Sparse(str(tmp_path)))
    assert "a.npz" in str(caught.value)


def test_graphs_with_crlf_blank_lines_and_no_optional_files(tmp_path):
    files = {"A": "1, 2\n\n2,1\n4, 5\n", "graph_indicator": "1\n1\n2\n3.0\n3\n\n", "graph_labels": "\ufeff-1\n7\n\n-1"}
    for name, text in files.items():
        (tmp_path / f"X_{name}.txt").write_text(text, "utf-8", newline="\r\n")
    samples = evaluated(recipe := Graph(str(tmp_path)))
    assert [(s["edge_index"].tolist(), len(s["x"]), recipe.classes[s["label"]]) for s in samples] == [
        ([[0, 1], [1, 0]], 2, "-1"),
        ([[], []], 1, "7"),
        ([[0], [1]], 2, "-1"),
    ]
    (tmp_path / "X_node_labels.txt").write_text("-3\n9\n9\n9\n0\n")
    (tmp_path / "X_node_attributes.txt").write_text("1.5, 0\n" * 5)
    assert evaluated(Graph(str(tmp_path)))[0]["x"].tolist() == [[1, 0, 0, 0, 0], [0, 0, 1, 0, 0]]
    for text, message in (
        ("1, 2\n\n2, 3\n", "line 3: the edge joins two graphs"),
        ("0, 1\n", "line 1: nodes count from 1"),
        ("1, x", "line 1: expected 2"),
    ):
        (tmp_path / "X_A.txt").write_text(text)
        with pytest.raises(InputError, match=f"X_A.txt, {message}"):
            evaluated(Graph(str(tmp_path)))


def test_labels_that_look_alike_get_a_warning(tmp_path):
    (tmp_path / "a.csv").write_text(table([*ROWS, ("Gone", "Lost.")]), "utf-8")
    recipe = Text(str(tmp_path))
    assert len(evaluated(recipe)) == 5 and recipe.summary["lines"][-1][1].endswith("look alike: Lost., lost")


def test_a_test_file_without_labels_gives_way_to_a_held_out_split(tmp_path):
    (tmp_path / "train.csv").write_text(table([(k, f"text {k}", k % 2) for k in range(10)], ("id", "text", "target")))
    (tmp_path / "test.csv").write_text(table([(k, f"text {k}") for k in range(10, 14)], ("id", "text")))
    recipe = Text(str(tmp_path))
    assert len(recipe.dataset("val")) == 2 and recipe.summary["names"] == ["0", "1"]


def test_a_quoted_tsv_cell_may_hold_a_tab_and_a_line_break(tmp_path):
    rows = [*ROWS, ("one\ttwo\tthree\nfour", "lost")]
    (tmp_path / "a.tsv").write_text(table(rows, delimiter="\t"), "utf-8")
    assert read(tmp_path) == rows


def test_a_word_in_a_clouds_name_is_no_split(tmp_path):
    names = [
        "split/val/train_station",
        "split/train/dev_room",
        *(f"flat/{n}" for n in ("a", "b", "c", "d", "train_station")),
    ]
    for number, name in enumerate(names):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        np.savez(tmp_path / name, coords=np.zeros((2, 3)), feats=[number, 0], labels=np.array([1, np.nan]))
    assert Sparse(str(tmp_path / "split")).record("val", 0).name == "train_station.npz"
    assert len(Sparse(str(tmp_path / "flat")).dataset("train")) == 4


def test_evaluation_after_fine_tuning_keeps_to_the_held_out_part(tmp_path):
    state = None
    for name, mode in (("a", "train"), ("b", "train"), ("b", "eval")):
        (tmp_path / f"{name}.csv").write_text(table([(f"{name} text {k}", k % 2) for k in range(10)]))
        recipe = Text(str(tmp_path / f"{name}.csv"))
        recipe.run_mode, recipe.saved = mode, state
        state = recipe.state_dict()
    assert len(recipe.dataset("val")) == 2


def logged(recipe):
    return "\n".join(line for _, line in recipe.summary["lines"])


@pytest.mark.parametrize(
    ("encoding", "rows"),
    [
        ("cp1251", [("Где моя карта?", "потеря"), ("Почему такая комиссия", "сборы")]),
        ("gbk", [("我的银行卡在哪里", "丢失"), ("为什么要收手续费", "费用")]),
        ("cp1250", [("Gdzie jest moja przesyłka", "zgubiła się"), ("Proszę o pomoc", "błąd")]),
        ("cp1252", [("naïve", "a"), ("a fee of £5", "b")]),
    ],
)
def test_a_table_in_another_encoding_is_read_and_logged(tmp_path, encoding, rows):
    (tmp_path / "a.csv").write_bytes(table(rows).encode(encoding))
    recipe = Text(str(tmp_path))
    assert [sample["text"] for sample in evaluated(recipe)] == [text for text, _ in rows]
    assert "a.csv is read as " in logged(recipe)


def test_the_encoding_can_be_chosen_and_damaged_utf8_is_refused(tmp_path):
    (tmp_path / "a.csv").write_bytes(table([("č", "a")]).encode("cp1250"))
    assert evaluated(Text(str(tmp_path), encoding="cp1250"))[0]["text"] == "č"
    with pytest.raises(InputError, match=r"recipe\.encoding can't be 'klingon'"):
        evaluated(Text(str(tmp_path), encoding="klingon"))
    (tmp_path / "a.csv").write_bytes(table().encode() + b"caf\xe9,lost\n")
    with pytest.raises(InputError, match="line 7: it isn't valid utf-8"):
        read(tmp_path)


@pytest.mark.parametrize("label_is_first", [False, True])
def test_two_stray_quotes_in_a_csv_are_named(tmp_path, label_is_first):
    rows = [(f"text {k}", "ab"[k % 2]) for k in range(10)]
    rows[3], rows[6] = ('"Hello there', "b"), ('a screen of 12"', "a")
    lines = [",".join(row[::-1] if label_is_first else row) for row in [("text", "label"), *rows]]
    (tmp_path / "a.csv").write_text("\n".join(lines))
    with pytest.raises(InputError, match="line 5: a quote opens a text there and closes in line 8"):
        read(tmp_path)


def test_a_header_of_questions_and_a_nameless_column_that_is_nearly_empty(tmp_path):
    rows = [(f"it broke on day {k}", "ab"[k % 2]) for k in range(30)]
    (tmp_path / "a.csv").write_text(table(rows, ("What is your problem?", "Which team should answer?")))
    assert read(tmp_path) == rows
    spilled = [(label, text, "xxy"[k] if k < 3 else "") for k, (text, label) in enumerate(rows)]
    (tmp_path / "a.csv").write_text(table(spilled, ("Type", "Message", "")))
    assert read(tmp_path) == rows


def test_a_test_file_whose_labels_are_all_minus_one_has_none(tmp_path):
    (tmp_path / "train.csv").write_text(table([(f"text {k}", k % 2) for k in range(10)]))
    (tmp_path / "test.csv").write_text(table([(f"text {k}", -1) for k in range(10, 14)]))
    recipe = Text(str(tmp_path))
    assert len(recipe.dataset("val")) == 2 and recipe.summary["names"] == ["0", "1"]


def test_node_labels_with_rows_of_different_lengths(tmp_path):
    files = {"A": "1, 2\n", "graph_indicator": "1\n1\n", "graph_labels": "1\n", "node_labels": "4, 0\n2, 1, 1, 0.5\n"}
    for name, text in files.items():
        (tmp_path / f"X_{name}.txt").write_text(text)
    assert evaluated(Graph(str(tmp_path)))[0]["x"].tolist() == [[0, 1], [1, 0]]


def test_control_characters_in_a_class_name_are_escaped_in_the_scores():
    assert describe({"val/AP/\x1b[2Jc\nà": 1.0}) == "val/AP/\\x1b[2Jc\\nà 1"
