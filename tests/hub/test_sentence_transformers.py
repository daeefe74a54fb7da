"""Folders of sentence-transformers, in and out, against that library."""

import json

import numpy as np
import pytest

import tpukit
from tests import samples, tiny
from tpukit import storage
from tpukit.errors import UsageError

TEXTS = [*tiny.sentences(6), "GOOD w1", " ".join(tiny.WORDS)]
PROMPTS = {"query": "w7 w8 ", "passage": "w9 ", "topic": "w3 "}


@pytest.fixture(scope="module")
def library():
    import sentence_transformers

    return sentence_transformers


@pytest.fixture
def saved(library, tiny_model, tmp_path):
    from sentence_transformers.sentence_transformer import modules

    def save(pooling, dense=(), normalize=False, include_prompt=True, **options):
        encoder = modules.Transformer(tiny_model(num_hidden_layers=1), max_seq_length=24)
        parts = [encoder, modules.Pooling(32, pooling, include_prompt)]
        parts += [modules.Dense(*each) for each in dense] + [modules.Normalize()] * normalize
        library.SentenceTransformer(modules=parts, device="cpu", **options).save(f"{tmp_path}/in")
        return f"{tmp_path}/in"

    return save


def vectors(model, column="text", **flags):
    flags.update(device="cpu", precision="float32")
    answers = tpukit.predict(model=model, data={column: TEXTS}, **flags)
    return np.array([answer["prediction"] for answer in answers])


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize(
    "pooling", ["cls", ("lasttoken", "max", "mean_sqrt_len_tokens", "weightedmean", "cls", "mean")]
)
def test_each_pooling_without_its_prompt(library, saved, pooling):
    folder = saved(pooling, include_prompt=False, prompts=PROMPTS)
    expected = library.SentenceTransformer(folder).encode(TEXTS, prompt_name="query")
    assert_close(vectors(folder, "query"), expected)


def test_dense_modules_and_prompts_are_trained_and_exported(library, saved, bucket, tmp_path):
    dense = [(32, 24), (24, 16, False, None)]
    start = saved("mean", dense, True, prompts=PROMPTS, default_prompt_name="topic")
    before = library.SentenceTransformer(start).encode(TEXTS)
    assert_close(vectors(start), before)

    folder, flags = f"{bucket.url}/run", {"task": "embedding", "document_prompt": "w5 w6 "}
    flags.update(max_steps=3, learning_rate=1e-2, device="cpu")
    tpukit.train(model=start, train_data=samples.search(), output_dir=folder, **flags)
    for path in storage.walk(folder):
        storage.download(path, path.replace(folder, f"{tmp_path}/out"))
    theirs = library.SentenceTransformer(f"{tmp_path}/out")
    assert (theirs.max_seq_length, theirs.prompts["document"]) == (24, "w5 w6 ")
    assert_close(vectors(folder, "positive"), theirs.encode_document(TEXTS))
    assert np.abs(theirs.encode(TEXTS) - before).max() > 0.01
    assert not theirs[3].linear.weight.equal(library.SentenceTransformer(start)[3].linear.weight)

    def read(name):
        return json.loads((tmp_path / "out" / name).read_text())

    # What Text Embeddings Inference reads.
    kinds = ("Transformer", "Pooling", "Dense", "Dense", "Normalize")
    assert [x["type"] for x in read("modules.json")] == [
        f"sentence_transformers.models.{x}" for x in kinds
    ]
    pooling = read("1_Pooling/config.json")
    assert (pooling["pooling_mode_mean_tokens"], pooling["pooling_mode_cls_token"]) == (True, False)
    assert (pooling["word_embedding_dimension"], read("config.json")["architectures"]) == (
        32,
        ["BertModel"],
    )
    assert read("sentence_bert_config.json")["max_seq_length"] == 24


def test_a_run_that_spoils_an_embedding_model_says_so_and_leaves_no_modules(saved, capsys):
    folder = saved("mean")
    copy = storage.join(folder, "..", "copy")
    for path in storage.walk(folder):
        storage.download(path, path.replace(folder, copy))
    flags = {"output_dir": copy, "overwrite_output_dir": True, "max_steps": 1, "device": "cpu"}
    tpukit.train(model=folder, train_data=tiny.reviews(4), **flags)
    assert "is an embedding model, and after training for classification" in capsys.readouterr().err
    assert not {"modules.json", "1_Pooling"} & set(storage.list_folder(copy))


def test_a_module_that_is_not_known_is_refused(saved):
    folder = saved("mean")
    listed = json.loads(storage.read_bytes(f"{folder}/modules.json"))
    listed.append({"path": "2_LayerNorm", "type": "sentence_transformers.models.LayerNorm"})
    storage.write_bytes(f"{folder}/modules.json", json.dumps(listed).encode())
    with pytest.raises(UsageError, match="has the modules Transformer, Pooling, LayerNorm"):
        vectors(folder)
