"""No command harms its inputs, another's run, or a result that it has yet to replace."""

import errno
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest

import tpukit
from tests import runs, tiny
from tests.faults import contents
from tpukit import storage
from tpukit.cli.main import main
from tpukit.data import run_files
from tpukit.data.manifest import Records
from tpukit.errors import BusyError, StorageError, UsageError
from tpukit.hub import export

ROWS = b'{"text": "w1", "label": "a"}\n{"text": "w2", "label": "b"}\n'


@pytest.fixture
def classifier(tiny_model):
    return tiny_model("bert", "ForSequenceClassification")


def full_disk(*_):
    raise StorageError("No space left on device.")


@pytest.mark.parametrize(
    ("inputs", "output"),
    [
        ("parts/", "parts/deep/a.jsonl"),
        ("parts", "./parts/../parts/deep/a.jsonl"),
        ("link", "parts/deep/a.jsonl"),
        ("parts/*", "link/deep/a.jsonl"),
        ("parts/deep/a.jsonl", "~/parts/deep/a.jsonl"),
        ("links", "parts/deep/a.jsonl"),
        ("{bucket}/parts", "{bucket}/parts/deep/a.jsonl"),
    ],
)
def test_predict_spares_its_input_by_any_name(
    classifier, bucket, tmp_path, monkeypatch, inputs, output
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for place in (tmp_path, bucket.url):
        storage.write_bytes(f"{place}/parts/deep/a.jsonl", ROWS)
    Path("link").symlink_to("parts")
    Path("links").mkdir()
    Path("links/b.jsonl").symlink_to(tmp_path / "parts/deep/a.jsonl")
    inputs, output = (path.format(bucket=bucket.url) for path in (inputs, output))
    with pytest.raises(UsageError, match="one of the inputs"):
        tpukit.predict(model=classifier, input_files=inputs, output_file=output)
    assert storage.read_bytes(output) == ROWS


@pytest.mark.parametrize(
    ("command", "flag", "name"),
    [
        ("train", "train_files", "metrics.jsonl"),
        ("train", "train_files", "tensorboard/rows.jsonl"),
        ("tokenizer", "input_files", "vocab.txt"),
    ],
)
def test_overwriting_a_folder_spares_an_input_in_it(job, capsys, command, flag, name):
    folder = job["output_dir"]
    storage.write_bytes(f"{folder}/{name}", ROWS)
    flags = [f"--model={job['model']}", f"--{flag}={folder}/{name}", f"--output_dir={folder}"]
    assert main([command, *flags, "--overwrite_output_dir"]) == 2
    assert "one of the inputs" in capsys.readouterr().err
    assert contents(folder) == {name: ROWS}


def test_prepare_keeps_the_old_records_through_a_bad_row(tiny_model, root, tmp_path):
    flags = {"model": tiny_model(), "output_dir": root, "overwrite_output_dir": True}
    tpukit.prepare(data=tiny.reviews(5), **flags)
    before = contents(root)
    (tmp_path / "bad.jsonl").write_bytes(ROWS * 20_000 + b"{broken\n")
    with pytest.raises(UsageError, match=r"40,?001"):
        tpukit.prepare(input_files=tmp_path / "bad.jsonl", **flags)
    assert contents(root) == before


@pytest.mark.parametrize(
    ("root", "inputs"),
    [("disk", "corpus"), ("disk", "corpus/*"), ("bucket", "corpus/*")],
    indirect=["root"],
)
def test_output_inside_the_input_folder_is_never_read(tiny_model, root, inputs):
    for name in ("a.txt", "more/vocab.txt"):  # the second is data, whatever its name
        storage.write_bytes(f"{root}/corpus/{name}", b"w1 w2 w3\nw4 w5\n")
    storage.write_bytes(f"{root}/corpus/run/run.json", b'{"maths": {}, "finished": false}')
    flags = [f"--model={tiny_model()}", f"--input_files={root}/{inputs}", "--overwrite_output_dir"]

    def make():
        assert main(["tokenizer", *flags, f"--output_dir={root}/corpus/words"]) == 0
        mlm = ["--task=mlm", "--line_by_line"]
        assert main(["prepare", *flags, *mlm, f"--output_dir={root}/corpus/records"]) == 0
        return Records.open(f"{root}/corpus/records", "").examples

    assert (make(), make()) == (4, 4)


def test_a_run_in_its_datas_folder(job, tmp_path, test_file, monkeypatch, capsys):
    """It excludes a second run, never reads its own files, and outlives a failed export."""
    data = tmp_path / "data"
    data.mkdir()
    Path(job["train_files"]).rename(data / "rows.tsv")
    job.update(train_files=data, output_dir=data, max_steps=1, test_files=test_file)
    refused = []

    def second_run(*_):
        with ThreadPoolExecutor(1) as pool:
            refused.append(pool.submit(tpukit.train, **{**job, "seed": 1}).exception())

    callback = keras.callbacks.LambdaCallback(on_train_begin=second_run)
    results = tpukit.train(**job, callbacks=[callback])
    assert [type(error) for error in refused] == [BusyError]
    assert tpukit.train(**job) == results
    assert "already finished" in capsys.readouterr().err
    for pattern in (f"{data}/*", f"{tmp_path}/data/**/*.*"):
        assert run_files.matches(pattern) == [f"{data}/rows.tsv"]
    assert [name for name in os.listdir(data) if name.startswith(".")] == []

    def result():
        return {name: x for name, x in contents(str(data)).items() if name.endswith("json")}

    before, weights = result(), runs.weights(data)
    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(export, "save_tensors", full_disk)
        tpukit.train(**{**job, "test_files": data})
    assert result() == before
    np.testing.assert_equal(runs.weights(data), weights)

    cache = tmp_path / "cache"
    known = storage.walk(str(cache))
    assert len(tpukit.predict(model=data, data={"text": ["a secret"]}, device="cpu")) == 1
    assert storage.walk(str(cache)) == known


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
@pytest.mark.parametrize("command", ["--version", "plan --accelerator=v3-8 --model={}"])
def test_a_full_stdout_is_named(tiny_model, monkeypatch, capsys, command):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert main(command.format(tiny_model()).split()) == 1
    said = capsys.readouterr().err
    assert said == f"tpukit: Cannot write to stdout: {os.strerror(errno.ENOSPC)}.\n"
