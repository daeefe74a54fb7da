"""What the cache keeps, and what it lets go."""

import contextlib
import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from tests import tiny
from tests.faults import contents
from tpukit import storage
from tpukit.cli.main import main
from tpukit.config import Config
from tpukit.data import cache, retention, shards
from tpukit.data.preparing import Request
from tpukit.jobs.job import Job
from tpukit.storage import disk, processes


@pytest.fixture
def use(tiny_model):
    """Holds the records of some data, and gives their folder."""

    @contextlib.contextmanager
    def use(cache_dir, seed, run=None, labelled=True):
        job = Job(
            Config.from_options(model=tiny_model(), cache_dir=cache_dir), predicting=not labelled
        )
        with job.cache:
            job.cache.run = run
            found = job.find(
                "train_files", tiny.reviews(20, seed) if labelled else {"text": ["w1"]}
            )
            records = job.records(found, Request(False, labelled), storage.is_remote(cache_dir))
            yield os.path.dirname(records.paths[0])

    return use


def used(context):
    with context as entry:
        return entry


def kept(*entries):
    return [storage.exists(f"{entry}/manifest.json") for entry in entries]


def test_what_was_used_longest_ago_goes_first(root, use, monkeypatch):
    storage.write_bytes(f"{root}/records/mine/notes.txt", b"not tpukit's")
    first, second = used(use(root, 1)), used(use(root, 2))
    monkeypatch.setattr(retention, "LIMIT_BYTES", 2.5 * len(b"".join(contents(first).values())))
    used(use(root, 1))
    third = used(use(root, 3))
    assert kept(first, second, third) == [True, False, True]
    assert not storage.exists(second)
    assert storage.exists(f"{root}/records/mine/notes.txt")


def test_a_live_job_and_an_unfinished_run_keep_theirs(root, use, monkeypatch):
    def note(finished):
        record = json.dumps({"maths": {}, "finished": finished})
        storage.write_bytes(f"{root}/run/run.json", record.encode())

    monkeypatch.setattr(retention, "LIMIT_BYTES", 0)
    note(finished=False)
    of_run, idle = used(use(root, 1, run=f"{root}/run")), used(use(root, 2))
    with use(root, 3) as live:
        used(use(root, 4))
        assert kept(of_run, idle, live) == [True, False, True]
    note(finished=True)
    retention.trim(root)
    assert kept(of_run, live) == [False, False]


def test_predicted_text_is_not_kept_even_by_a_job_that_was_killed(root, use, monkeypatch):
    with use(root, 1, labelled=False) as entry:
        retention.trim(root)
        assert kept(entry) == [True]
    assert contents(root) == {}

    with use(root, 1, labelled=False) as entry:
        monkeypatch.setattr(processes, "is_alive", lambda name: False)
        retention.trim(root)
        assert contents(root) == {}


def test_text_that_the_first_release_predicted_is_removed(use, tmp_path):
    old = [tmp_path / "records" / (digit * 32) for digit in "01"]
    for entry, labelled in zip(old, (False, True), strict=True):
        with use(str(tmp_path / "other"), 1, labelled=labelled) as made:
            shutil.copytree(made, entry, ignore=shutil.ignore_patterns(".users"))
    used(use(str(tmp_path), 2))
    assert kept(*old) == [False, True]


def test_copies_from_a_bucket_are_held_and_then_bounded(bucket, tmp_path, monkeypatch):
    urls = [f"{bucket.url}/{part}/shard" for part in "ab"]
    for url in urls:
        storage.write_bytes(url, url.encode())
    monkeypatch.setattr(retention, "LIMIT_BYTES", 0)
    with cache.Cache(str(tmp_path)) as held:
        copies = held.nearby_paths(urls)
        retention.trim(str(tmp_path))
        assert [Path(copy).read_text() for copy in copies] == urls
    retention.trim(str(tmp_path))
    assert storage.walk(str(tmp_path)) == []


def refuse(monkeypatch, owner, name, number, folder):
    real = getattr(owner, name)

    def refusing(*arguments, **options):
        if str(folder) in f"{arguments}{options}":
            raise OSError(number, os.strerror(number))
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, refusing)


def test_a_read_only_cache_serves_what_it_has(use, tmp_path, monkeypatch):
    entry = used(use(str(tmp_path), 1))
    refuse(monkeypatch, os, "makedirs", errno.EROFS, tmp_path)
    assert used(use(str(tmp_path), 1)) == entry


@pytest.mark.parametrize(
    ("command", "owner", "name", "number", "status"),
    [
        ("train", os, "makedirs", errno.EROFS, 2),
        ("train", disk, "move", errno.ENOSPC, 1),
        ("train", shards.tempfile, "TemporaryFile", errno.ENOSPC, 1),
        ("prepare", os, "makedirs", errno.EACCES, 2),
        ("prepare", shards.tempfile, "TemporaryFile", errno.EDQUOT, 1),
    ],
)
def test_a_cache_that_cannot_be_written_is_named(
    tiny_model, tmp_path, monkeypatch, capsys, command, owner, name, number, status
):
    data = tiny.write_tsv(tmp_path / "train.tsv", tiny.reviews(50))
    flags = [f"--model={tiny_model()}", f"--output_dir={tmp_path}/out"]
    flags.append(f"--{'train' if command == 'train' else 'input'}_files={data}")
    monkeypatch.setattr(shards, "PILE_BYTES", 1000)
    refuse(monkeypatch, owner, name, number, tmp_path / "cache")
    assert main([command, *flags]) == status
    assert f"the cache, {tmp_path}/cache/tpukit: {os.strerror(number)}" in capsys.readouterr().err
