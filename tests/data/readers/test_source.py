import gzip
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from tpukit import storage
from tpukit.data.chunk import Columns
from tpukit.data.readers import open_source, patterns_in
from tpukit.errors import UsageError


def fingerprint(data):
    return open_source(data, Columns()).fingerprint()


def test_lists_globs_and_folders_keep_their_order(read, write, tmp_path):
    first = write("data/a.csv", "text\none\n")
    write("data/b.tfrecord", "")
    write("data/c.csv", "")
    last = write("data/part=1/d.jsonl", '{"id": 1, "Text": "two"}')
    write("data/README.md", "Not data.")
    assert read(f"{last}, {first}") == [("two",), ("one",)]
    assert read(f"{tmp_path}/data/*.csv") == [("one",)]
    assert read(tmp_path / "data") == [("one",), ("two",)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("good.csv,absent.csv", "No file matches absent.csv"),
        ("*.jsonl", r"No file matches \*"),
        ("good.csv,sheet.ods", "sheet.ods: unknown format"),
        ("ids.npy", "input_ids=a.npy"),
        ("input_ids=ids.npy,good.csv", "no other files"),
        ("splits", r"several splits \(dev, train\)"),
        ("hidden", "holds no data files"),
        ("odd.csv", "cannot tell which column"),
        (",", "names no data"),
    ],
)
def test_a_mistake_shows_before_anything_is_read(write, tmp_path, monkeypatch, data, message):
    for name in [
        "good.csv",
        "sheet.ods",
        "ids.npy",
        "splits/train.csv",
        "splits/dev.csv",
        "hidden/.a",
    ]:
        write(name, "text\none\n")
    write("odd.csv", "a,b\n")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        open_source(data, Columns())


def test_a_damaged_gzip_file_is_named(read, tmp_path):
    whole = gzip.compress("".join(f"line {number}\n" for number in range(20_000)).encode())
    for content in (whole[:-20], whole[:-8] + bytes(8)):
        (tmp_path / "a.txt.gz").write_bytes(content)
        with pytest.raises(UsageError, match=r"a\.txt\.gz is corrupt or cut off"):
            read(tmp_path / "a.txt.gz")


def test_the_fingerprint_follows_content_and_format_but_not_place_or_time(write):
    before = fingerprint(write("a.csv", "text\none\n"))
    moved = write("elsewhere/b.csv", "text\none\n")
    os.utime(moved, (0, 0))
    assert fingerprint(moved) == before
    assert fingerprint(write("a.csv", "text\nonE\n")) != before
    assert fingerprint(write("a.txt", "text\none\n")) != before


def test_the_fingerprint_of_class_folders_follows_the_classes(write, tmp_path):
    for name in ("a/pos/1.txt", "b/pos/1.txt", "c/neg/1.txt"):
        write(name, "same")
    assert fingerprint(tmp_path / "a") == fingerprint(tmp_path / "b") != fingerprint(tmp_path / "c")


@pytest.mark.parametrize("header", ["premise,hypothesis,score", "text,note,score", "text,a,b"])
def test_files_with_other_columns_do_not_merge(read, write, tmp_path, header):
    write("a.csv", "text,label\ngood,1\n")
    write("b.csv", f"{header}\nx,y,2\n")
    names = ", ".join(map(repr, header.split(",")))
    with pytest.raises(UsageError, match=f"a.csv has 'text', 'label', and .*b.csv has {names}"):
        read(tmp_path)


def test_a_bucket_reads_as_a_disk_does(read, write, tmp_path, bucket):
    write("classes/pos/1.txt", "good")
    write("a.tsv.gz", 'text\tlabel\n"say ""hi"""\t1\n')
    write("a.json", '[{"text": "one"}]')
    pd.DataFrame({"text": ["two"]}).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame({"text": ["two"]}).to_excel(tmp_path / "a.xlsx")
    np.savez_compressed(tmp_path / "a.npz", input_ids=[[1, 2]], labels=[0])
    for path in storage.walk(str(tmp_path)):
        storage.write_bytes(path.replace(str(tmp_path), bucket.url), storage.read_bytes(path))
    for name in ("a.tsv.gz", "a.json", "a.parquet", "a.npz", "a.xlsx", "classes"):
        local, remote = f"{tmp_path}/{name}", f"{bucket.url}/{name}"
        assert len(read(local)) == 1
        assert read(remote) == read(local)
        assert fingerprint(remote) == fingerprint(local)


def test_importing_the_readers_loads_no_heavy_library():
    heavy = {"tensorflow", "pyarrow", "pandas", "datasets", "openpyxl"}
    code = f"import sys, tpukit.data.readers; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("files", "patterns"),
    [
        (" a.csv, gs://b/*.tsv,", ["a.csv", "gs://b/*.tsv"]),
        ("input_ids=a.npy,labels = b.npy", ["a.npy", "b.npy"]),
        ("year=2024/a.csv", ["year=2024/a.csv"]),
        ("tfds:glue/mrpc:train", []),
    ],
)
def test_the_patterns_of_a_flag(files, patterns):
    assert patterns_in(files) == patterns


def test_a_file_is_unzipped_whatever_its_name_says(read, tmp_path):
    content = b"text\none\n"
    (tmp_path / "a.csv").write_bytes(gzip.compress(content))
    (tmp_path / "b.csv.gz").write_bytes(content)
    assert read(tmp_path) == [("one",)] * 2


def test_a_comma_in_a_files_name_does_not_make_a_list(read, write):
    path = write("Survey, May.csv", "text,label\ngood,1\n")
    assert read(path) == read(path.replace(",", "?")) == [("good", "1")]
