import json

import pytest
import tokenizers

from tests import tiny
from tpukit import storage
from tpukit.errors import UsageError
from tpukit.hub.export import write_pretrained
from tpukit.hub.source import ModelSource
from tpukit.hub.tokenizer import load_tokenizer

BYTES = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", "a", "b", "ab", "Ġab"]
BPE = {"vocab.json": json.dumps({t: i for i, t in enumerate(BYTES)}), "merges.txt": "a b\nĠ ab"}


def lines(*words):
    return "\n".join([*tiny.SPECIAL, *words]) + "\n"


@pytest.fixture
def load(tmp_path):
    """Writes `files` into a folder, and loads that folder or the file `name` in it."""

    def load(files, name="", model_type=None, folder=str(tmp_path / "tokenizer")):
        for each, text in files.items():
            data = text.encode() if isinstance(text, str) else text
            storage.write_bytes(storage.join(folder, each), data)
        location = storage.join(folder, name) if name else folder
        return load_tokenizer(ModelSource(location, None, str(tmp_path), "tokenizer"), model_type)

    return load


@pytest.mark.parametrize("name", ["", "vocab.txt"])
@pytest.mark.parametrize(
    ("words", "token", "said"),
    [
        (["cafe"], "cafe", "is lower-cased and loses its accents"),
        (["cafe", "café"], "café", "is lower-cased\n"),
        (["cafe", "café", "Café"], "Café", "keeps its case"),
    ],
)
def test_a_bare_vocabulary_decides_case_and_accents(load, capsys, name, words, token, said):
    tokenizer = load({"vocab.txt": lines(*words)}, name)
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode("Café")) == ["[CLS]", token, "[SEP]"]
    assert (len(tokenizer), tokenizer.mask_token_id) == (5 + len(words), 4)
    assert said in capsys.readouterr().err


def test_a_vocabulary_saved_on_windows_under_another_name(load):
    text = "\ufeff" + lines("a", "b", "").replace("\n", "\r\n")
    tokenizer = load({"my-words.txt": text}, "my-words.txt")
    assert (tokenizer.encode("b"), tokenizer.pad_token_id, len(tokenizer)) == ([2, 6, 3], 0, 7)


def test_stated_settings_win(load, capsys):
    files = {"vocab.txt": lines("a", "A"), "tokenizer_config.json": '{"do_lower_case": true}'}
    assert load(files).tokenize("A") == ["a"]
    assert not capsys.readouterr().err


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "roberta"])
def test_only_a_model_that_has_token_types_is_given_them(load, model_type):
    files = {"vocab.txt": lines("a"), "config.json": json.dumps({"model_type": model_type})}
    for tokenizer in (load(files), load(files, "vocab.txt", model_type)):
        assert tokenizer.encode("a") == [2, 5, 3]
        assert ("token_type_ids" in tokenizer("a", "a")) == (model_type == "bert")


@pytest.mark.parametrize("name", ["", "vocab.json", "merges.txt"])
@pytest.mark.parametrize("header", ["", "#version: 0.2\n"])
def test_byte_pairs(load, name, header):
    tokenizer = load({**BPE, "merges.txt": header + BPE["merges.txt"]}, name)
    assert tokenizer.encode("ab ab <mask>") == [0, 8, 9, 4, 2]
    assert (tokenizer.pad_token_id, len(tokenizer)) == (1, len(BYTES))


@pytest.mark.parametrize("name", ["", "tokenizer.json"])
def test_a_lone_pipeline_gets_its_special_tokens(load, name):
    tokenizer = load({"tokenizer.json": tiny.tokenizer().backend_tokenizer.to_str()}, name)
    assert tokenizer("good", "bad")["token_type_ids"] == [0, 0, 0, 1, 1]
    assert (tokenizer.pad_token_id, tokenizer.mask_token_id) == (0, 4)


def test_no_vocabulary_is_no_tokenizer(load):
    assert load({"config.json": '{"model_type": "bert"}'}) is None


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"vocab.txt": "[UNK]\n[PAD]\na\n"}, r"lacks \[CLS\], \[SEP\], \[MASK\]"),
        ({"vocab.txt": lines()}, "special tokens and no others"),
        ({"vocab.txt": lines("a", "b", "a")}, "lists 'a' 2 times"),
        ({"vocab.txt": b"caf\xe9"}, "not UTF-8"),
        (
            {"vocab.txt": lines("a"), "config.json": '{"tokenizer_class": "RobertaTokenizer"}'},
            "special tokens and no others|Cannot load",
        ),
        ({"vocab.json": BPE["vocab.json"]}, "no merges.txt"),
        ({**BPE, "vocab.json": '{"Ġ": 0}'}, "lacks <s>"),
        ({**BPE, "vocab.json": '{"a</w>": 0}'}, "not byte-level BPE"),
        ({**BPE, "vocab.json": "[1]"}, "does not hold a JSON object"),
        ({**BPE, "merges.txt": "x y"}, "Cannot load"),
        (
            {"tokenizer.json": tokenizers.Tokenizer(tokenizers.models.BPE()).to_str()},
            "no special tokens around a text",
        ),
    ],
)
def test_an_unfit_vocabulary_is_refused(load, files, message):
    with pytest.raises(UsageError, match=message):
        load(files)


def test_a_tokenizer_loads_from_a_bucket(load, bucket):
    assert load(BPE, "vocab.json", folder=f"{bucket.url}/tokenizer").encode("ab") == [0, 8, 2]


def test_debertas_bare_sentencepiece_model_is_read(tmp_path):
    """Its checkpoints come with spm.model, and with no tokenizer.json."""
    import sentencepiece

    specials = {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]"}
    options = {f"{role}_id": index for index, role in enumerate(specials)}
    options.update({f"{role}_piece": token for role, token in specials.items()})
    with (tmp_path / "spm.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(tiny.sentences(200)),
            model_writer=file,
            vocab_size=30,
            minloglevel=2,
            **options,
        )
    tiny.config("deberta-v2").save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false, "vocab_type": "spm"}')
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "spm.model")).encode("w12 w7")
    assert load_tokenizer(ModelSource(str(tmp_path), None, ""))("w12 w7")["input_ids"] == [
        1,
        *pieces,
        2,
    ]


def test_a_tokenizer_is_saved_in_words_that_transformers_4_knows(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<note>"]})
    write_pretrained(str(tmp_path), tokenizer)
    saved = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert saved["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert saved["additional_special_tokens"] == ["<note>"]
    assert "extra_special_tokens" not in saved
    assert "<note>" in load_tokenizer(ModelSource(str(tmp_path), None, "")).all_special_tokens
