import collections
import json
import random
import subprocess
import sys

import pytest
import tokenizers
import transformers

from tpukit import storage
from tpukit.cli.main import main
from tpukit.data import sampling
from tpukit.hub.source import ModelSource
from tpukit.hub.tokenizer import load_tokenizer


def words(number, letters="abcdefghij"):
    draw = random.Random(0)
    return ["".join(draw.choices(letters, k=draw.randint(3, 7))) for _ in range(number)]


@pytest.fixture
def flags(tmp_path):
    """The flags of a run on a small corpus, for a model that is nothing but a config."""

    def flags(model_type="bert"):
        text = "".join(f"the zebra {word} <unk> {word}s the, zebra.\n" for word in words(400))
        (tmp_path / "corpus.txt").write_text(text)
        config = json.dumps({"model_type": model_type, "vocab_size": 300})
        storage.write_bytes(str(tmp_path / "model/config.json"), config.encode())
        paths = {"model": "model", "input_files": "corpus.txt", "output_dir": "new"}
        return ["tokenizer", *(f"--{flag}={tmp_path / name}" for flag, name in paths.items())]

    return flags


def save_unigram(folder):
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    model = tokenizers.models.Unigram([(piece, -1.0) for piece in [*special, "▁", "x"]], 3)
    backend = tokenizers.Tokenizer(model)
    backend.add_special_tokens([tokenizers.AddedToken(token, lstrip=True) for token in special])
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    backend.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(
    ("model_type", "kind", "tokens"),
    [
        ("bert", "WordPiece", "[CLS] the zebra [MASK] [SEP]"),
        ("distilbert", "WordPiece", "[CLS] the zebra [MASK] [SEP]"),
        ("roberta", "BPE", "<s> the Ġzebra <mask> </s>"),
        ("xlm-roberta", "Unigram", "<s> ▁the ▁zebra <mask> </s>"),
    ],
)
def test_each_kind_loads_in_transformers(flags, tmp_path, model_type, kind, tokens):
    argv = flags(model_type)
    if kind == "Unigram":
        save_unigram(tmp_path / "model")
    assert main(argv) == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "new")
    ids = tokenizer.encode(f"the zebra {tokenizer.mask_token}")
    assert tokenizer.convert_ids_to_tokens(ids) == tokens.split()
    assert (type(tokenizer.backend_tokenizer.model).__name__, len(tokenizer)) == (kind, 300)
    assert tokenizer.pad_token_id == (0 if kind == "WordPiece" else 1)


def test_the_models_own_casing_is_kept_in_a_bucket(flags, tmp_path, bucket):
    argv = flags()
    (tmp_path / "model/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nOld\n")
    assert main([*argv, f"--output_dir={bucket.url}/new", "--vocab_size=100"]) == 0
    tokenizer = load_tokenizer(ModelSource(f"{bucket.url}/new", None, str(tmp_path)))
    assert (tokenizer.tokenize("zebra Zebra"), len(tokenizer)) == (["zebra", "[UNK]"], 100)


def test_a_tokenizer_is_replaced_only_when_asked_and_a_models_never(flags, tmp_path, capsys):
    def size():
        return len(transformers.AutoTokenizer.from_pretrained(tmp_path / "new"))

    again = [*flags(), "--vocab_size=100"]
    assert (main(flags()), main(again), size()) == (0, 2, 300)
    assert "--overwrite_output_dir" in capsys.readouterr().err
    assert (main([*again, "--overwrite_output_dir"]), size()) == (0, 100)
    (tmp_path / "new/model.safetensors").touch()
    assert (main([*flags(), "--overwrite_output_dir"]), size()) == (2, 100)


@pytest.mark.parametrize(
    ("model_type", "name", "content", "message"),
    [
        ("bert", "a.txt", " \n", "holds no text"),
        ("bert", "a.jsonl", '{"input_ids": [1, 2]}', "holds token ids"),
        ("roberta", "a.txt", "text", "--vocab_size=40 has no room"),
        ("xlm-roberta", "a.txt", "text", "has no tokenizer"),
    ],
)
def test_a_mistake_is_explained(flags, tmp_path, capsys, model_type, name, content, message):
    (tmp_path / name).write_text(content)
    assert main([*flags(model_type), f"--input_files={tmp_path / name}", "--vocab_size=40"]) == 2
    assert message in capsys.readouterr().err
    assert not storage.list_folder(str(tmp_path / "new"))


def test_too_many_characters_for_a_unigram_vocabulary(flags, tmp_path, capsys):
    argv = [*flags("xlm-roberta"), "--vocab_size=32"]
    save_unigram(tmp_path / "model")
    (tmp_path / "corpus.txt").write_text(" ".join(words(200, list(map(chr, range(0x430, 0x460))))))
    assert main(argv) == 2
    assert "--vocab_size=32 has no room" in capsys.readouterr().err


def test_tensorflow_is_not_imported(flags):
    code = (
        "import sys; sys.modules['torch'] = None; from tpukit.cli.main import main; "
        "print(main(), 'tensorflow' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, *flags()], text=True) == "0 False\n"


def test_the_sample_is_bounded_even_and_seeded(monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLE_BYTES", 40_000)
    texts = [f"{number // 5000} {number:38}" for number in range(20_000)]
    sample = sampling.draw(texts, seed=1)
    quarters = collections.Counter(passage[0] for passage in sample.passages)
    assert (sample.size, sample.total) == (40_000, 800_000)
    assert len(quarters) == 4
    assert all(200 < number < 300 for number in quarters.values())
    assert sampling.draw(texts, seed=1) == sample != sampling.draw(texts, seed=2)


def test_long_lines_are_cut_between_words_and_distinct_words_are_bounded(monkeypatch):
    line = " ".join(words(5000))
    passages = sampling.draw([line], seed=0).passages
    assert sorted(b" ".join(passages).decode().split()) == sorted(line.split())
    monkeypatch.setattr(sampling, "WORD_BYTES", 5000)
    distinct = set(b" ".join(sampling.draw([line], seed=0).passages).split())
    assert 4000 < sum(map(len, distinct)) <= 5000
