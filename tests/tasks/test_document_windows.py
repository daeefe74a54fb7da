"""What --doc_stride makes of long texts, and which flags and models ask for that."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import transformers

import tpukit
from tests import tiny
from tpukit.config import Config, OutputOptions
from tpukit.data import pieces
from tpukit.devices import table
from tpukit.errors import UsageError
from tpukit.jobs.job import Job
from tpukit.planner.workload import Workload
from tpukit.runs.run_folder import Identity, RunFolder
from tpukit.tasks import document_windows

WINDOWS = {"max_seq_length": 16, "doc_stride": 3}
LONG, SHORT = tiny.sentences(12, longest=60), tiny.sentences(12, 1, 5)


def labelled(**columns):
    (size,) = set(map(len, columns.values()))
    return {**columns, "label": [index % 2 for index in range(size)]}


def windows_of(records, name="input_ids"):
    return [
        [
            record[name][start:end]
            for start, end in itertools.pairwise([0, *itertools.accumulate(record["lengths"])])
        ]
        for record in records
    ]


@pytest.mark.parametrize(
    ("columns", "truncation"),
    [
        ({"text": LONG}, True),
        ({"text": SHORT, "text_pair": LONG}, "only_second"),
        ({"text": LONG, "text_pair": SHORT}, "only_first"),
    ],
)
@pytest.mark.parametrize("form", ["text", "pieces", "ids"])
def test_windows_are_those_of_transformers(
    encode, tiny_model, monkeypatch, columns, truncation, form
):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model())
    options = {"max_length": 16, "stride": 3, "return_overflowing_tokens": True}
    rows = zip(*columns.values(), strict=True)
    expected = [tokenizer(*row, truncation=truncation, **options) for row in rows]
    if form == "pieces":
        monkeypatch.setattr(pieces, "PIECE", 32)
    if form == "ids":
        columns = dict(tokenizer(*columns.values(), padding=True))
    _, records = encode("classification", labelled(**columns), **WINDOWS)
    for name in ("input_ids", "token_type_ids"):
        assert windows_of(records, name) == [each[name] for each in expected]
    assert records.examples == 12 < sum(records.manifest.lengths.values())
    assert "truncated" not in records.manifest.counts


def test_a_pair_with_two_separators_keeps_both(encode, byte_level_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(byte_level_model)
    columns = {"text": ["abc"], "text_pair": ["The quick brown fox jumps."]}
    options = {"max_length": 16, "stride": 3, "return_overflowing_tokens": True}
    expected = tokenizer(*columns.values(), truncation="only_second", **options)["input_ids"]
    for data in (columns, dict(tokenizer(*columns.values()))):
        _, records = encode("regression", labelled(**data), byte_level_model, **WINDOWS)
        assert windows_of(records) == [expected]


def test_two_long_texts_are_both_read_whole(encode):
    first, second = " ".join(tiny.WORDS[:10]), " ".join(tiny.WORDS[10:])
    _, records = encode("regression", labelled(text=[first], text_pair=[second]), **WINDOWS)
    (windows,) = windows_of(records)
    assert [(len(x), x.count(2), x.count(3)) for x in windows[:2]] == [(16, 1, 2)] * 2
    assert len(windows) == 7
    assert {tiny.VOCABULARY[x] for x in itertools.chain(*windows)} >= set(tiny.WORDS)


@pytest.mark.parametrize("as_ids", [False, True])
def test_a_document_over_the_limit_is_a_bad_row(encode, monkeypatch, tmp_path, as_ids):
    monkeypatch.setattr(document_windows, "MOST_TEXTS", 4)
    monkeypatch.chdir(tmp_path)
    sizes = (14 + 3 * 11, 14 + 3 * 11 + 1, 1, 900)
    data = labelled(text=["?" * size for size in sizes])
    if as_ids:
        data = labelled(input_ids=[[2, *[9] * size, 3] for size in sizes])
    with pytest.raises(UsageError, match=r"2 bad rows:\n.*row 2: .* limit of 4 windows"):
        encode("regression", data, **WINDOWS)
    _, records = encode("regression", data, skip_bad_rows=True, **WINDOWS)
    assert records.manifest.positions == {1: 1, 4: 1}


def test_a_stride_that_leaves_a_pair_no_room_is_refused_whatever_the_lengths(encode):
    with pytest.raises(UsageError, match="--doc_stride=6 leaves no new text"):
        encode("regression", labelled(text=["?"], text_pair=["?"]), max_seq_length=16, doc_stride=6)


def test_the_cache_and_a_prepared_folder_know_their_windows(encode, tiny_model, tmp_path):
    data, folder = labelled(text=LONG), tmp_path / "records"
    strides = [encode("regression", data, max_seq_length=16, doc_stride=x) for x in (None, 0, 3)]
    assert len({records.manifest.digest for _, records in strides}) == 3

    tpukit.prepare(model=tiny_model(), task="regression", data=data, output_dir=folder, **WINDOWS)
    assert sorted(windows_of(encode("regression", folder, **WINDOWS)[1])) == sorted(
        windows_of(strides[2][1])
    )
    with pytest.raises(UsageError, match="another value of --doc_stride"):
        encode("regression", folder, max_seq_length=16)
    with pytest.raises(UsageError, match="Add --max_seq_length=16"):
        encode("regression", folder, doc_stride=3)


def test_one_huge_document_adds_only_its_own_rows_to_an_update(encode, tiny_model):
    data = labelled(text=[*tiny.sentences(2000), "? " * 11003])
    job = Job(Config.from_options(model=tiny_model(), task="regression", **WINDOWS))
    _, records = encode("regression", data, **WINDOWS)
    planner = job.planner(records.manifest, table.lookup("v5e-1", None))
    layout = planner.choose().layout
    assert layout.texts == 31 + 1000
    assert max(stage.size for stage in layout.stages) < 40
    assert planner.for_inference().batch_size >= 2001


@pytest.mark.parametrize(
    ("notes", "flags", "stride"),
    [
        ({"labels_as_written": True}, {}, 3),
        ({"labels_as_written": True}, {"doc_stride": 0}, 0),
        ({"labels_as_written": True}, {"task": "embedding"}, None),
        ({"line_by_line": True}, {}, None),  # 0.1.0 noted both, and ignored them
    ],
)
def test_a_model_remembers_only_the_windows_that_it_was_trained_on(
    tiny_model, tmp_path, notes, flags, stride
):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["tpukit"] = {"task": "classification", **WINDOWS, **notes}
    (model / "config.json").write_text(json.dumps(config))
    task = Job(Config.from_options(model=model, **flags), trained=True).task
    assert (task.settings.get("doc_stride"), task.tokenizing.max_length) == (stride, 16)


def test_a_run_of_the_first_release_resumes_without_the_flags_that_it_ignored(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "released/0.1.0/unfinished", tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    noted = {**record["maths"], "doc_stride": 128, "line_by_line": True}
    (run / "run.json").write_text(json.dumps({**record, "maths": noted}))
    folder = RunFolder(str(run), OutputOptions())
    assert folder.continues(Identity(record["maths"], record["steps"], record["ending"]))


def test_room_is_kept_for_as_many_huge_examples_as_can_meet():
    """Of 40 among a million, the odds of six in one update are 2.5e-21, and of five 1.6e-17."""
    room = Workload({16: 1}, texts={1: 10**6, 4096: 40}).room_for(32)
    assert 5 * 4096 + 27 <= room < 7 * 4096
    assert Workload({16: 1}, texts={3: 1}).room_for(32) == 96


@pytest.mark.parametrize(
    ("task", "flags"),
    [
        ("mlm", {"doc_stride": 0}),
        ("reranking", {"doc_stride": 8}),
        ("regression", {"labels": "a,b"}),
        ("multilabel", {"class_weights": "balanced"}),
        ("tagging", {"may_abstain": True}),
        ("classification", {"mlm_probability": 0.3}),
        ("qa", {"loss": "binary"}),
    ],
)
def test_a_flag_that_the_task_cannot_use_is_refused(tiny_model, task, flags):
    with pytest.raises(UsageError, match=f"--{min(flags)} is for .*, and --task is {task}"):
        tpukit.plan(model=tiny_model(), task=task, accelerator="t4", **flags)
