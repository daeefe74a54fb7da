"""Each write of each writer fails in turn, and the old result or the new one is recovered whole."""

import contextlib
import itertools
import json
import os
import re
import signal
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
import transformers

import tpukit
from tests import faults, runs, tiny
from tests.faults import contents, each_failure
from tpukit import storage
from tpukit.config import Config
from tpukit.data import cache, run_files, shards
from tpukit.data.manifest import Records
from tpukit.data.preparing import Request
from tpukit.engines.tensorflow.engine import TensorFlow
from tpukit.errors import StoppedError, StorageError, UsageError
from tpukit.hub import export
from tpukit.hub.source import ModelSource
from tpukit.jobs import fit
from tpukit.jobs import tokenizer as tokenizer_job
from tpukit.jobs.job import Job
from tpukit.runs import store
from tpukit.runs.run_folder import RunFolder
from tpukit.training.loop import Loop
from tpukit.training.step import assemble
from tpukit.training.updater import Updater

slow = pytest.mark.slow
# What a writer does after an error is the same code for all, so CI tries that on `replacing` alone.
kinds = pytest.mark.parametrize(
    "kind", ["killed", *(pytest.param(kind, marks=slow) for kind in faults.KINDS[1:])]
)


@pytest.fixture(autouse=True)
def no_retries(monkeypatch):
    monkeypatch.setattr(store, "RETRY_SECONDS", ())


def assert_old_or_new(root, old, new, kind, read, vital):
    """`old` and `new` write to a folder. `read` is the next command, and `vital` what it needs."""
    old(f"{root}/sample")
    before = contents(f"{root}/sample")
    new(f"{root}/sample")
    after, seen = contents(f"{root}/sample"), []
    assert before != after
    for folder in each_failure(root, before, new, kind):
        as_left = contents(folder)
        assert as_left in (before, after) or vital not in as_left  # what other programs would load
        read(folder)
        seen.append([before, after].index(contents(folder)))
    assert (seen[0], seen[-1]) == (0, 1)


def read_model(folder):
    assert ModelSource(folder, None, Config.from_options().cache_dir).read_json("config.json")


@pytest.mark.parametrize(
    ("root", "kind"),
    [
        *(("disk", kind) for kind in faults.KINDS),
        ("bucket", "killed"),
        ("bucket", "unanswered"),
        pytest.param("bucket", "refused", marks=slow),
    ],
    indirect=["root"],
)
def test_a_set_of_files(root, kind):
    def writer(**files):
        def write(folder):
            with storage.replacing(folder, ["index"], outdated=["a", "b", "c"]) as staged:
                faults.copy_of(files, staged)

        return write

    old, new = writer(index=b"a b", a=b"1", b=b"2"), writer(index=b"b c", b=b"3", c=b"4")

    def settle(folder):
        with faults.failing(folder, 2, kind):  # The command that completes the swap can fail too.
            storage.settle(folder)
        storage.settle(folder)

    assert_old_or_new(root, old, new, kind, settle, "index")


@kinds
def test_save_pretrained(root, kind, tiny_model):
    def writer(family):
        model, tokenizer = tpukit.from_pretrained(tiny_model(family)), tiny.tokenizer(family)
        return lambda folder: model.save_pretrained(folder, tokenizer)

    assert_old_or_new(root, writer("bert"), writer("roberta"), kind, read_model, "config.json")


@slow
@kinds
def test_a_model_of_transformers(root, kind, tiny_model):
    def writer(family):
        model = transformers.AutoModel.from_pretrained(tiny_model(family))
        return lambda folder: export.save_pretrained(folder, model, None)

    assert_old_or_new(root, writer("bert"), writer("roberta"), kind, read_model, "config.json")


@kinds
def test_prepare(root, kind, tiny_model, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_RECORDS", 4)
    flags = {"model": tiny_model(), "overwrite_output_dir": True}

    def writer(rows):
        return lambda folder: tpukit.prepare(data=tiny.reviews(rows), output_dir=folder, **flags)

    def read(folder):
        assert Records.open(cache.prepared_folder(folder), "").examples in (12, 7)

    assert_old_or_new(root, writer(12), writer(7), kind, read, "manifest.json")


@kinds
def test_tokenizer(root, kind, tiny_model, tmp_path):
    def writer(text):
        (tmp_path / f"{text}.txt").write_text(text)
        flags = {"input_files": tmp_path / f"{text}.txt", "overwrite_output_dir": True}
        return lambda folder: tokenizer_job.train_tokenizer(
            Config.from_options(model=tiny_model(), output_dir=folder, **flags)
        )

    def read(folder):
        assert ModelSource(folder, None, str(tmp_path)).fetch("tokenizer.json")

    assert_old_or_new(root, writer("old"), writer("new"), kind, read, "tokenizer.json")


@kinds
def test_the_cache(root, kind, tiny_model):
    def load(folder):
        job = Job(Config.from_options(model=tiny_model(), cache_dir=folder))
        with job.cache:
            found = job.find("train_files", tiny.reviews(9))
            return [list(each["input_ids"]) for each in job.records(found, Request(True, True))]

    expected = load(f"{root}/sample")
    found = [load(folder) for folder in each_failure(root, {}, load, kind)]
    assert len(found) > 3 and found == [expected] * len(found)


@kinds
@pytest.mark.parametrize("step", [1, 2], ids=["the same step", "the next step"])
def test_the_only_checkpoint(root, kind, step):
    def save(folder, step=step, value=2.0):
        checkpoints = store.CheckpointStore(folder, limit=1)
        checkpoints.save(step, {"x": tf.Variable([value])}, {"value": value}, keep=None)
        checkpoints.wait()

    save(f"{root}/sample", 1, 1.0)
    variable, seen = tf.Variable([0.0]), set()
    for folder in each_failure(root, contents(f"{root}/sample"), save, kind):
        latest = next(store.CheckpointStore(folder, limit=1).intact())
        latest.restore({"x": variable})
        assert variable.numpy() == latest.notes["value"]
        seen.add(latest.notes["value"])
    assert seen == {1.0, 2.0}


@pytest.fixture
def quick_run(tiny_model, monkeypatch):
    """A real run, but for the arithmetic, which would be compiled again for each failure."""

    def once(function):
        made = {}
        return lambda *arguments: made.get(0) or made.setdefault(0, function(*arguments))

    def start(self, plan, load_state):
        load_state()

    def run(self, updates):
        weight = next(iter(self.optimizer.weights.values()))
        weight.assign(weight * 0.5 + 1)
        sums = ("weight", "examples", "tokens", "computed_tokens", "learning_rate", "grad_norm")
        loss = float(np.mean(weight))
        return {**dict.fromkeys(sums, 1.0), "loss": loss, "skipped": 0, "diverged": 0}

    scorer = types.SimpleNamespace(evaluate=lambda **_: {"loss": 1.0}, warn_if_constant=int)
    scorer.findings = None
    monkeypatch.setattr("tpukit.training.updater.assemble", once(assemble))
    monkeypatch.setattr(fit, "_choose", once(fit._choose))
    monkeypatch.setattr(fit, "Inference", lambda *_: scorer)
    monkeypatch.setattr(Updater, "start", start)
    monkeypatch.setattr(Updater, "run", run)
    monkeypatch.setattr(Job, "tokenizer", tiny.tokenizer())
    data = {"train_data": tiny.reviews(8), "test_data": tiny.reviews(4)}
    flags = {"device": "cpu", "save_steps": 1, "save_total_limit": 1, "logging_steps": 2}
    return lambda **more: tpukit.train(model=tiny_model(), **data | flags | more)


@pytest.mark.parametrize(
    ("root", "kind", "every"),
    [
        ("disk", "killed", 5),
        ("bucket", "killed", 4),  # To fail them all takes minutes.
        *(
            pytest.param(root, kind, 1, marks=slow)
            for root in ("disk", "bucket")
            for kind in faults.KINDS
        ),
    ],
    indirect=["root"],
)
def test_a_run_that_overwrites_another(root, kind, every, quick_run):
    def result(files):
        return {n: files[n] for n in files if "/" not in n and n.endswith(("json", "tensors"))}

    def overwrite(folder):
        quick_run(output_dir=folder, max_steps=2, seed=2, overwrite_output_dir=True)

    quick_run(output_dir=f"{root}/sample", max_steps=1, seed=1)
    before = contents(f"{root}/sample")
    overwrite(f"{root}/sample")
    old, new = result(before), result(contents(f"{root}/sample"))
    seen, resumed = set(), set()
    for folder in each_failure(root, before, overwrite, kind, every):
        read_model(folder)
        files = contents(folder)
        found = result(files)
        if json.loads(found["run.json"])["finished"]:
            seen.add(["old", "new"][[old, new].index(found)])
            continue
        seen.add("unfinished")
        assert {**found, "run.json": old["run.json"]} == old
        assert RunFolder(folder, Config.from_options().output).checkpoints.any()
        with pytest.raises(UsageError, match="has not finished"):
            tpukit.evaluate(model=folder, data=tiny.reviews(4))
        left = frozenset(name for name in files if not name.startswith("tensorboard"))
        if left not in resumed:
            resumed.add(left)
            overwrite(folder)
            assert result(contents(folder)) == new
            assert [line["step"] for line in runs.lines(folder)] == [2]
    assert seen == {"old", "unfinished", "new"}


@pytest.mark.parametrize("finished", [True, False])
def test_a_run_is_overwritten_only_by_one_that_has_saved(quick_run, tmp_path, capsys, finished):
    def run(seed, dies_at=None, **flags):
        def die(batch, logs):
            if next(batches) == dies_at:
                raise faults.Killed

        batches = itertools.count()
        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_begin=die)]
        with contextlib.suppress(faults.Killed):
            quick_run(output_dir=tmp_path, max_steps=4, seed=seed, callbacks=callbacks, **flags)
        return re.findall(r"from step (\d)", capsys.readouterr().err), runs.checkpoints(tmp_path)

    last = 4 if finished else 3
    assert run(1, dies_at=last) == ([], [last])
    for seed in (2, 3):
        assert run(seed, dies_at=0, overwrite_output_dir=True) == ([], [last])
    assert run(1) == ([str(last)], [4])
    assert run_files.has_finished(str(tmp_path))
    assert [line["step"] for line in runs.lines(tmp_path)] == [1, 2, 3, 4]

    assert run(2, dies_at=1, overwrite_output_dir=True) == ([], [1])
    assert run(2) == (["1"], [4])


def test_records_that_are_replaced_under_a_run_reach_no_checkpoint(quick_run, tiny_model, tmp_path):
    records, seeds = tmp_path / "records", iter([0, 0, 1])  # The same ones again do no harm.

    def prepare(*_, **__):
        flags = {"model": tiny_model(), "output_dir": records, "overwrite_output_dir": True}
        tpukit.prepare(data=tiny.reviews(20, next(seeds)), **flags)

    prepare()
    flags = {"train_data": None, "train_files": records, "output_dir": tmp_path / "run"}
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=prepare)
    with pytest.raises(UsageError, match="were replaced while this job read them"):
        quick_run(**flags, max_steps=3, callbacks=[callback])
    assert runs.checkpoints(tmp_path / "run") == [1]


@pytest.mark.parametrize("host", ["this", "another"])
def test_sigterm_ends_the_retries_of_a_checkpoint(quick_run, tmp_path, monkeypatch, host):
    def full_disk(*_):
        raise StorageError("No space left on device.")

    def terminate(_):
        if host == "this":
            os.kill(os.getpid(), signal.SIGTERM)
        else:
            monkeypatch.setattr(Loop, "_hear", hear_from_another)

    def hear_from_another(loop):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(TensorFlow, "from_each_process", lambda _, own: [own, signal.SIGTERM])
            return hear(loop)

    hear = Loop._hear
    monkeypatch.setattr(store, "RETRY_SECONDS", (3600,))
    monkeypatch.setattr(store, "save_tensors", full_disk)
    monkeypatch.setattr(store, "say", terminate)
    with pytest.raises(StoppedError, match="step 1 could not be saved") as stopped:
        quick_run(output_dir=tmp_path, max_steps=2)
    assert stopped.value.exit_status == 143


def test_the_best_weights_are_saved_by_everyone_or_by_no_one(quick_run, tmp_path):
    folder = tmp_path / "run"
    job = {"output_dir": folder, "metric_for_best_model": "loss", "eval_steps": 1, "max_steps": 2}
    quick_run(**job, callbacks=[tpukit.callbacks.SavePretrained(tmp_path / "copy")])
    exported = runs.weights(folder)  # of step 1, since the score never improves
    np.testing.assert_equal(runs.weights(tmp_path / "copy"), exported)

    (folder / "checkpoints/step-000000001/state.safetensors").write_bytes(b"damaged")
    with pytest.raises(UsageError, match="those of step 1, are damaged"):
        quick_run(**job, run_name="again")
    np.testing.assert_equal(runs.weights(folder), exported)

    quick_run(**job, load_best_model_at_end=False)
    assert any((exported[name] != last).any() for name, last in runs.weights(folder).items())
