"""No sample is both trained on and scored, whatever becomes of the files. Each test looks at the samples themselves."""

import json
import shutil

import numpy as np
import pytest

from tests.ranks import metrics, run_on, run_release
from tests.recipes import test_fpn_files as coco
from tests.recipes import test_yolo as yolo
from tests.recipes.test_lm import byte_tokenizer, chat
from tests.recipes.test_other_files import logged, table
from trainkit import InputError
from trainkit.run import main
from trainkit_recipes import Classifier, Reading, Record
from trainkit_recipes.fpn import FPN
from trainkit_recipes.graph import Graph
from trainkit_recipes.lm import LanguageModel
from trainkit_recipes.sparse import Sparse
from trainkit_recipes.text import Text

RANDOM = np.random.RandomState(0)
ROWS = [(" ".join(f"w{word}" for word in RANDOM.randint(0, 10**6, 4)), "ab"[RANDOM.randint(2)]) for _ in range(600)]


def save(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(table(rows), "utf-8")
    return path


def job(recipe, mode="train", after=None, split="val"):
    """Set the recipe up as a job does. `after` is the recipe whose weights it gets."""
    recipe.run_mode, recipe.global_step = ("train", 1) if mode == "resume" else (mode, 0)
    recipe.run_split = "train" if recipe.run_mode == "train" else split
    if after:
        recipe.load_state_dict(after.state_dict())
    return recipe


def held(recipe, split, content=lambda record: record.data):
    return [content(recipe.record(split, k)) for k in range(len(recipe.dataset(split)))]


def texts(rows):
    return [text for text, _ in rows]


CHANGES = {
    "renamed": lambda rows: rows,
    "reversed": lambda rows: rows[::-1],
    "grown": lambda rows: [*ROWS[100:110], *rows],
    "shrunk": lambda rows: rows[7:],
    "relabelled and shouted": lambda rows: [
        (text.upper().replace(" ", "  "), "ab"[label == "a"]) for text, label in rows
    ],
}


@pytest.mark.parametrize("mode", ["eval", "resume", "train"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_table_keeps_its_split(tmp_path, change, mode):
    def plain(record):
        return " ".join(record.data.lower().split())

    first = job(Text(str(save(tmp_path / "a.csv", ROWS[:100]))))
    rows = CHANGES[change](ROWS[:100])
    later = job(Text(str(save(tmp_path / "b.csv", rows))), mode, first)
    train, val = (set(held(later, split, plain)) for split in ("train", "val"))
    assert len(train) + len(val) == len(rows)
    assert val.isdisjoint(held(first, "train")) and train.isdisjoint(held(first, "val"))


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_sample_that_is_mended_before_a_resume_stays_in_its_split(tmp_path, split):
    first = job(Text(str(save(tmp_path / "a.csv", ROWS[:100]))))
    broken, *others = held(first, split)
    save(tmp_path / "a.csv", [("mended" if text == broken else text, label) for text, label in ROWS[:100]])
    assert held(job(Text(str(tmp_path / "a.csv")), "resume", first), split) == ["mended", *others]


def test_a_text_is_known_in_another_editors_spelling(tmp_path):
    rows = [(f"l'\u00e9t\u00e9 {text}", label) for text, label in ROWS[:100]]
    first = job(Text(str(save(tmp_path / "a.csv", rows))))
    saved = [(text.replace("'", "\u2019").replace("\u00e9", "e\u0301"), label) for text, label in rows]
    assert len(job(Text(str(save(tmp_path / "b.csv", saved))), "eval", first).dataset("val")) == 20


def test_what_earlier_runs_trained_on_is_passed_on(tmp_path):
    first = job(Text(str(save(tmp_path / "a.csv", ROWS[:100]))))
    second = job(Text(str(save(tmp_path / "b.csv", ROWS[100:200]))), after=first)
    assert len(held(second, "val")) == 20
    both = job(Text(str(save(tmp_path / "c.csv", ROWS[:250]))), "eval", second)
    assert held(both, "val") == held(first, "val") + held(second, "val") + texts(ROWS[200:250])


def test_the_training_file_alone_is_not_scored_and_the_validation_file_may_be_trained_on(tmp_path):
    train, val = save(tmp_path / "train.csv", ROWS[:100]), save(tmp_path / "val.csv", ROWS[100:150])
    first = job(Text(str(tmp_path)))
    with pytest.raises(InputError, match=r"none is left to score.*split=train"):
        job(Text(str(train)), "eval", first).dataset("val")
    assert held(job(Text(str(train)), "eval", first, "train"), "train") == texts(ROWS[:100])
    assert "No sample is left for validation" in logged(job(Text(str(train)), after=first))
    assert len(held(job(Text(str(val)), after=first), "train")) == 40


def test_equal_rows_stay_on_one_side(tmp_path):
    built = job(Text(str(save(tmp_path / "a.csv", ROWS[:50] * 3))))
    assert len(held(built, "val")) == 30 and set(held(built, "val")).isdisjoint(held(built, "train"))


@pytest.mark.parametrize(
    ("val", "trained", "scored", "line"),
    [
        (ROWS[150:200], ROWS[:150], ROWS[150:200], "because they are validation samples too: 50"),
        (ROWS[180:280], ROWS[:180], ROWS[180:280], "because they are validation samples too: 20"),
        (ROWS[197:297], ROWS[:200], ROWS[197:297], "Of the 100 samples to score, 3 repeat"),
        (ROWS[:300], ROWS[:200], ROWS[200:300], "because the model is trained on them: 200"),
    ],
    ids=["all", "many", "a few", "train is a part of val"],
)
def test_validation_rows_among_the_training_rows(tmp_path, val, trained, scored, line):
    save(tmp_path / "train.csv", ROWS[:200])
    save(tmp_path / "val.csv", val)
    first = job(Text(str(tmp_path)))
    for built in (first, job(Text(str(tmp_path)), "resume", first), job(Text(str(tmp_path)), "eval", first)):
        assert (held(built, "train"), held(built, "val")) == (texts(trained), texts(scored))
        assert line in logged(first)


def test_equal_splits_count_as_none(tmp_path):
    save(tmp_path / "train.csv", ROWS[:100])
    save(tmp_path / "val.csv", ROWS[:100])
    first = job(Text(str(tmp_path)))
    assert len(held(first, "val")) == 20 and sorted(held(first, "train") + held(first, "val")) == sorted(
        texts(ROWS[:100])
    )
    for mode in ("resume", "eval"):
        assert held(job(Text(str(tmp_path)), mode, first), "val") == held(first, "val")


def test_the_test_split_waits_until_it_is_asked_for(tmp_path):
    save(tmp_path / "train.csv", ROWS[:100])
    save(tmp_path / "test.csv", ROWS[100:150])
    first = job(Text(str(tmp_path)))
    assert len(held(first, "val")) == 20 and sorted(held(first, "train") + held(first, "val")) == sorted(
        texts(ROWS[:100])
    )
    assert held(job(Text(str(tmp_path)), "eval", first), "val") == held(first, "val")
    assert held(job(Text(str(tmp_path)), "eval", first, "test"), "test") == texts(ROWS[100:150])
    save(tmp_path / "test.csv", ROWS[:150])
    assert held(job(Text(str(tmp_path)), "eval", first, "test"), "test") == held(first, "val") + texts(ROWS[100:150])


def write_clouds(folder, numbers):
    folder.mkdir(parents=True)
    for place, number in enumerate(numbers):
        np.savez(folder / f"{place}.npz", coords=[[0, 0, 0], [number, 1, 1]], labels=[0, 1])


def write_graphs(folder, numbers):
    folder.mkdir(parents=True)
    files = {"A": [f"{2 * k + 1}, {2 * k + 2}" for k in range(len(numbers))], "graph_labels": [n % 2 for n in numbers]}
    files["graph_indicator"] = [k // 2 + 1 for k in range(2 * len(numbers))]
    files["node_labels"] = [number for number in numbers for _ in range(2)]
    for name, lines in files.items():
        (folder / f"X_{name}.txt").write_text("\n".join(map(str, lines)))


def write_images(folder, numbers):
    coco.write(folder / "boxes.json", coco.document(len(numbers), "bmp"))
    for place, number in enumerate(numbers):
        coco.Image.new("L", (60, 40), number).save(folder / f"{place}.bmp")


KINDS = {  # a recipe, how to write the samples with these numbers, and how to read a record's number
    "clouds": (Sparse, write_clouds, lambda record: int(record.data.points[1, 0])),
    "graphs": (Graph, write_graphs, lambda record: int(record.data.kinds[0])),
    "images": (FPN, write_images, lambda record: coco.Image.open(record.data.source).getpixel((0, 0))),
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_samples_are_known_by_their_content_too(tmp_path, kind):
    recipe, write, number = KINDS[kind]
    write(tmp_path / "a", range(20))
    write(tmp_path / "b", range(22)[::-1])
    first = job(recipe(str(tmp_path / "a")))
    later = job(recipe(str(tmp_path / "b")), "eval", first)
    assert sorted(held(later, "val", number)) == [*sorted(held(first, "val", number)), 20, 21]

    write(tmp_path / "c/train", range(20))
    write(tmp_path / "c/val", range(15, 20))
    built = job(recipe(str(tmp_path / "c")))
    assert (sorted(held(built, "train", number)), held(built, "val", number)) == ([*range(15)], [*range(15, 20)])


def test_yolos_val_among_its_train(tmp_path):
    yolo.write(tmp_path, ("images/{}", "labels/{}", {"data.yaml": "train: images\nval: images/B\n" + yolo.NAMES}))
    built = job(FPN(str(tmp_path)))
    assert (yolo.file_names(built, "train"), yolo.file_names(built, "val")) == (yolo.A, yolo.B)
    (tmp_path / "data.yaml").write_text("train: images\nval: images\n" + yolo.NAMES)
    built = job(FPN(str(tmp_path)))
    assert sorted(yolo.file_names(built, "train") + yolo.file_names(built, "val")) == yolo.A + yolo.B
    assert yolo.file_names(job(FPN(str(tmp_path)), "eval", built), "val") == yolo.file_names(built, "val") != []


def test_one_image_that_voc_lists_twice_is_no_natural_repeat(tmp_path):
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    for k in range(60):
        coco.photo(tmp_path / f"{k}.png")
        (tmp_path / f"{k}.xml").write_text(f"<annotation><object><name>cat</name>{box}</object></annotation>")
    (tmp_path / "ImageSets").mkdir()
    for split, numbers in (("train", range(31)), ("val", range(30, 60))):
        (tmp_path / f"ImageSets/{split}.txt").write_text("\n".join(map(str, numbers)))
    assert yolo.file_names(job(FPN(str(tmp_path))), "train") == [f"{k}.png" for k in range(30)]
    (tmp_path / "0.xml").unlink()
    with pytest.raises(InputError, match="1 of its 31 entries have no XML file"):
        job(FPN(str(tmp_path))).dataset("train")
    assert len(job(FPN(str(tmp_path), skip_missing=True)).dataset("train")) == 29


@pytest.mark.parametrize("kind", ["text", "messages"])
def test_a_language_model_holds_out_whole_rows(tmp_path, kind):
    letters = [chr(code) for code in range(0xD8, 0x100)]  # each row has its own
    rows = [{kind: letter * 100 if kind == "text" else chat(*[letter] * 6)} for letter in letters]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    built = job(LanguageModel(data=str(tmp_path), max_tokens=32))
    # As Qwen3's does, this template writes the last answer in its own way, so that each turn is a sample.
    built.tokenizer = byte_tokenizer("{% for m in messages %}{{ '!' if loop.last }}{{ m.content }}|{% endfor %}")
    train, val = (held(built, split, lambda record: int(record.data.max())) for split in ("train", "val"))
    assert len(val) > len(set(val)) == 2 and len(set(train)) == 38 and set(val).isdisjoint(train)


def test_records_without_an_identity_are_never_taken_for_one_another():
    class Numbered(Classifier):
        def __init__(self, count, has_val=False):
            self.count, self.has_val = count, has_val

        def read(self):
            records = [Record("", ["ab"[k % 2]], 1, k) for k in range(self.count)]
            return Reading(records, records if self.has_val else None)

    assert [len(job(Numbered(10, True)).dataset(split)) for split in ("train", "val")] == [10, 10]
    first = job(Numbered(10))
    assert held(job(Numbered(10), "eval", first), "val") == held(first, "val") and len(held(first, "val")) == 2
    assert len(job(Numbered(12), "eval", first).dataset("val")) == 12


def test_clouds_of_minus_one_and_one_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", coords=np.eye(3), labels=[-1, 1, 1])
    with pytest.raises(InputError, match=r"only the class 1.*recipe.ignore_label=-1"):
        job(Sparse(str(tmp_path))).dataset("train")
    assert job(Sparse(str(tmp_path), ignore_label=-1)).classes == ["1"]


def accuracy(tmp_path, *arguments):
    out = tmp_path / "scores"
    shutil.rmtree(out, ignore_errors=True)
    run_on(2, main, ["mode=eval", *arguments, f"out={out}"])
    return metrics(out, "test/accuracy" if "split=test" in arguments else "val/accuracy")[0][1]


@pytest.mark.slow
def test_random_labels_score_no_better_once_the_table_has_changed(tmp_path):
    data, run = save(tmp_path / "a.csv", ROWS), tmp_path / "run"
    run_on(2, main, ["+recipe=text", f"recipe.data={data}", f"out={run}"])
    other = f"recipe.data={save(tmp_path / 'b.csv', ROWS[::-1])}"
    assert accuracy(tmp_path, f"weights={run}", other) == metrics(run, "val/accuracy")[-1][1] < 0.65
    assert accuracy(tmp_path, f"weights={run}/best.pt", other) < 0.65
    run_on(2, main, ["+recipe=text", other, f"weights={run}", "train.epochs=1", f"out={tmp_path}/on"])
    assert metrics(tmp_path / "on", "val/accuracy")[-1][1] < 0.65


@pytest.mark.slow
@pytest.mark.exhaustive(but=["one table", "train and test"])
@pytest.mark.parametrize("case", ["one table", "train and test", "train and val"])
def test_a_released_run_keeps_its_split(tmp_path, case):
    data = save(tmp_path / "data/train.csv", ROWS[:400])
    if case != "one table":
        data = save(tmp_path / f"data/{case.split()[-1]}.csv", ROWS[400:]).parent
    common = ["+recipe=text", f"recipe.data={data}", "train.precision=fp64", "train.keep_checkpoints=0"]
    theirs, resumed = tmp_path / "theirs", tmp_path / "resumed"
    run_release(tmp_path, *common, f"out={theirs}")
    run_release(tmp_path, *common, "train.stop_at=7", f"out={resumed}")
    for stop in (["train.stop_at=14"], []):
        run_on(2, main, [*common, *stop, f"out={resumed}"])
    assert metrics(resumed, "val/accuracy") == metrics(theirs, "val/accuracy")
    score = metrics(theirs, "val/accuracy")[-1][1]
    for run in (theirs, resumed):
        assert accuracy(tmp_path, f"weights={run}") == score
    mixed = f"recipe.data={save(tmp_path / 'mixed.csv', ROWS[::-1])}"
    assert accuracy(tmp_path, f"weights={theirs}", mixed) < 0.65

    if case == "one table":
        data.unlink()
        assert accuracy(tmp_path, f"weights={theirs}", f"recipe.data={save(tmp_path / 'b.csv', ROWS[:400])}") == score
        assert accuracy(tmp_path, f"weights={theirs}", f"recipe.data={save(data, ROWS[:401])}") < 0.65
        data.unlink()
        with pytest.raises(pytest.fail.Exception, match="don't list the samples that they were trained on"):
            accuracy(tmp_path, f"weights={theirs}", mixed)
        unseen = f"recipe.data={save(tmp_path / 'test.csv', ROWS[400:])}"
        assert accuracy(tmp_path, f"weights={theirs}", unseen, "split=test") < 0.65
    else:
        with pytest.raises(pytest.fail.Exception, match="none is left to score"):
            accuracy(tmp_path, f"weights={theirs}", f"recipe.data={data}/train.csv")


def test_too_few_distinct_samples_are_not_said_to_be_held_out(tmp_path):
    built = job(Text(str(save(tmp_path / "a.csv", [("a good film", "a"), ("a bad film", "b")] * 30))))
    assert len(built.dataset("val")) == 0 and "too few distinct" in built.summary["lines"][-1][1]


def test_weights_without_their_history_score_only_a_given_split(tmp_path):
    with pytest.raises(InputError, match=r"no recipe\.pt beside them"):
        job(Text(str(save(tmp_path / "a.csv", ROWS[:20]))), "eval").dataset("val")
    assert len(job(Text(str(save(tmp_path / "test.csv", ROWS[:20]))), "eval", split="test").dataset("test")) == 20
