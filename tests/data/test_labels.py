"""Which class each label becomes, and what is asked rather than guessed."""

import re
import shlex

import datasets
import pytest

from tpukit.cli import flags as command_line
from tpukit.errors import UsageError

NLI = ("entailment", "neutral", "contradiction")
CODES = ["0117", "117", "0039", "V10", "E81"]


@pytest.fixture
def classes(load):
    """The task, and the name of the class that the step would be given for each of `labels`."""

    def classes(labels, /, **flags):
        is_column = isinstance(labels, list)
        task, records = load(
            {"text": ["w1"] * len(labels), "label": labels} if is_column else labels, **flags
        )
        table = task.lookup_table(records.manifest)
        return task, [task.classes[table[record["labels"][0]]] for record in records]

    return classes


@pytest.fixture
def tuned(tiny_model):
    return lambda *names, **config: tiny_model(
        "bert", "ForSequenceClassification", labels=names, **config
    )


def declaring(names, ids):
    dataset = datasets.Dataset.from_dict({"text": ["w1"] * len(ids), "label": ids})
    return dataset.cast_column("label", datasets.ClassLabel(names=names))


@pytest.mark.parametrize(
    ("labels", "flags", "names", "given"),
    [
        (["b", "A", "b"], {}, "A b", "b A b"),
        (["1.0", "0", 1, "2"], {}, "0 1 2", "1 0 1 2"),
        (["0039", "V10", "117", "1e3"], {}, "117 0039 1e3 V10", "0039 V10 117 1e3"),
        (["é", "e\N{COMBINING ACUTE ACCENT}", "e"], {}, "e é", "é é e"),
        ([True, False], {}, "False True", "True False"),
        (["TRUE", "false"], {"labels": "no,yes"}, "no yes", "yes no"),
        (["02", "1.1", "4,5"], {"labels": '1.1,02,"4,5"'}, "1.1 02 4,5", "02 1.1 4,5"),
        (["1.00", "0.00"], {}, "0.00 1.00", "1.00 0.00"),
        (["1.00", "0.00", "-1.00"], {"labels": "no,yes", "unlabelled": "-1"}, "no yes", "yes no"),
        (["1.00", "-1.00"], {"labels": "-1,1"}, "-1 1", "1 -1"),
        ([5, 1, 2], {"labels": "1,2,5"}, "1 2 5", "5 1 2"),
        ([1, 0], {"labels": "no,yes"}, "no yes", "yes no"),
        (CODES, {"labels": CODES}, " ".join(CODES), " ".join(CODES)),
        (["eng", "nan", "#N/A"], {"labels": "eng,nan,#N/A"}, "eng nan #N/A", "eng nan #N/A"),
        (["x", "-", "y", "?"], {"unlabelled": "-,?"}, "x y", "x y"),
        (["x", "#N/A", "y", None], {"skip_bad_rows": True}, "x y", "x y"),
    ],
)
def test_labels_become_classes(classes, labels, flags, names, given, tmp_path):
    task, found = classes(labels, output_dir=tmp_path, **flags)
    assert (" ".join(task.classes), " ".join(found)) == (names, given)


@pytest.mark.parametrize(
    ("labels", "readings"),
    [
        ([1, 0, 1, -1], ["1 0 1", "1 0 1 -1"]),
        (["so so", "-", "it's"], ["so so it's", "so so - it's"]),
        (["250.00", "250", "250", "V1"], ["250 250 250 V1", "250.00 250 250 V1"]),
        (["1.00", "0.00", "-1.00"], ["1.00 0.00", "1.00 0.00 -1.00"]),
        (["Ng", "ng", "ng", "v"], ["ng ng ng v", "Ng ng ng v"]),
        (["0117", "117", "0117", "E81"], ["0117 0117 0117 E81", "0117 117 0117 E81"]),
    ],
)
def test_each_reading_of_doubtful_labels_comes_with_its_flag(classes, labels, readings):
    with pytest.raises(UsageError) as caught:
        classes(labels)
    pasted = [shlex.split(flag) for flag in re.findall(r"\n  To .*?: (.*)", str(caught.value))]
    configs = [command_line.parse("train", each) for each in pasted]
    found = [classes(labels, labels=c.task.labels, unlabelled=c.data.unlabelled) for c in configs]
    assert [" ".join(given) for _, given in found] == readings


@pytest.mark.parametrize(
    ("labels", "flags", "message"),
    [
        ([0, 1, 3], {"labels": "0,1,2"}, r"row 3: the label '3' .* 3 classes, which are 0 to 2"),
        ([0, 1, 999], {}, "row 3: the label 999 would make 1,000 classes"),
        ([0, 1, 0.5], {}, "row 3: the label 0.5 .*\n.*--task=regression"),
        (["4,5", "1,25"], {}, "the label 1,25 .*\n.*--task=regression"),
        ([0, None, 1], {}, "row 2: the label is missing"),
        ([0, 1, float("nan")], {}, "row 3: the label is 'nan'"),
        (["a", "#DIV/0!", "#N/A", "#WERT!", "#b"], {}, "has 3 bad rows"),
        (["0", "1", "label"], {}, "row 3: the label 'label' stands alone"),
        ([0, 1, -2, 1], {}, "row 3: the label '-2'"),
        ([0, 1, -1], {"labels": "0,1"}, "--unlabelled=-1\n.*--labels=-1,0,1"),
        (["a", "a"], {}, "every example has the label 'a'"),
        ([1, 1], {}, "every example has the label '1'"),
        ([-1, -1], {"unlabelled": "-1"}, "no examples to use: 2 unlabelled"),
        ([0, 1], {"labels": "1,1.0"}, "names a class twice"),
        ([0, 1], {"labels": "0,1", "unlabelled": "1"}, "both list 1"),
        (["Ab", "aB"], {"labels": "Ab,ab"}, "row 2: the label 'aB' is not one of"),
    ],
)
def test_labels_that_would_train_wrongly_are_refused(classes, labels, flags, message):
    with pytest.raises(UsageError, match=message):
        classes(labels, **flags)


def test_tags_that_differ_in_case_are_asked_about(load):
    data = {"tokens": [["w1", "w2"]], "tags": [["Ng", "ng"]]}
    with pytest.raises(UsageError, match=r"'Ng' .* and 'ng' .* one class or two"):
        load(data, task="tagging")
    assert load(data, task="tagging", labels="Ng,ng")[0].classes == ("Ng", "ng")


def test_words_that_all_have_one_tag_are_refused(load):
    data = {"text": ["w1 w2"], "label": [[]], "entities": [[[0, 2, "X"]]]}
    with pytest.raises(UsageError, match=r"the label 'O'\. Check --label_column"):
        load(data, task="tagging")
    assert load(data, task="tagging", label_column="entities")[0].classes == ("B-X", "O")


def test_a_fine_tuned_model_keeps_its_head_and_label_order(classes, tuned):
    model = tuned(*NLI)
    for labels in (["CONTRADICTION", "Entailment", "entailment"], [2, 0, 0]):
        task, found = classes(labels, model=model)
        assert (task.keep_head, task.classes, found) == (True, NLI, [NLI[2], NLI[0], NLI[0]])
    for labels, flags in [(["spam", "ham"], {}), ([0, 1], {"labels": NLI[::-1]})]:
        with pytest.raises(UsageError, match="--ignore_mismatched_sizes"):
            classes(labels, model=model, **flags)
    with pytest.raises(UsageError, match="--ignore_mismatched_sizes"):
        classes([0.5, 1.0], model=model, task="regression")
    with pytest.raises(UsageError, match="--unlabelled=-1"):
        classes([0, -1], model=model)
    task, _ = classes(["spam", "ham"], model=model, ignore_mismatched_sizes=True)
    assert (task.keep_head, task.classes) == (False, ("ham", "spam"))


def test_a_models_odd_classes_need_no_flag_but_other_zeros_do(classes, tuned):
    model = tuned("-1", "nan", "117")
    assert classes(["nan", -1, 117], model=model)[1] == ["nan", "-1", "117"]
    with pytest.raises(UsageError, match=r"'0117' .* pass --labels=-1,nan,117"):
        classes(["0117"], model=model)
    assert classes(["0117"], model=model, labels="-1,nan,117")[1] == ["117"]


def test_the_names_of_a_class_label_are_kept(classes, tuned, tmp_path):
    dataset = declaring(["positive", "negative", "mixed"], [0, -1, 1])
    dataset.to_parquet(tmp_path / "a.parquet")
    for data in (dataset, tmp_path / "a.parquet"):
        task, found = classes(data)
        assert (task.classes, found) == (
            ("positive", "negative", "mixed"),
            ["positive", "negative"],
        )
        assert classes(data, model=tuned("NEGATIVE", "POSITIVE"))[1] == ["POSITIVE", "NEGATIVE"]
    placeholders = tuned("LABEL_0", "LABEL_1", "LABEL_2")
    assert classes(dataset, model=placeholders)[1] == ["positive", "negative"]


def test_a_class_label_with_other_names_is_never_matched_unasked(classes, tuned, tmp_path):
    data, model = declaring(["neg", "pos"], [1, 0]), tuned("NEGATIVE", "POSITIVE")
    with pytest.raises(UsageError, match=r"'neg' is not one .* --labels=NEGATIVE,POSITIVE"):
        classes(data, model=model)
    assert classes(data, model=model, labels="NEGATIVE,POSITIVE")[1] == ["POSITIVE", "NEGATIVE"]
    data.to_parquet(tmp_path / "a.parquet")
    declaring(["pos", "neg"], [1, 0]).to_parquet(tmp_path / "b.parquet")
    with pytest.raises(UsageError, match="same ClassLabel"):
        classes(tmp_path / "*.parquet")


def test_balanced_class_weights_count_merged_spellings_together(classes):
    task, _ = classes(["a", "A", "a", "b"], labels="a,b", class_weights="balanced")
    assert task.class_weights == (2 / 3, 2)
