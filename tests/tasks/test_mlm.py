import numpy as np
import pytest
import tensorflow as tf
import transformers

from tests import tiny
from tpukit.config import Config
from tpukit.data.masking import Masking
from tpukit.data.tokenizing import Tokenizing
from tpukit.errors import UsageError
from tpukit.jobs.job import Job


def mask(rows, step=0, **options):
    ids = tf.RaggedTensor.from_tensor(rows)
    masking = Masking(0.15, mask_id=4, special_ids=[0, 2, 3, 4], vocab_size=5000, **options)
    batch = masking({"input_ids": ids, "token_type_ids": ids}, tf.constant([0, step], tf.int64))
    chosen = np.zeros(rows.shape, bool)
    chosen[batch.positions.value_rowids(), batch.positions.values] = True
    np.testing.assert_array_equal(batch.labels, rows[chosen])
    return batch.input_ids.to_tensor().numpy(), chosen


def ordinary(examples, length):
    rows = np.random.default_rng(0).integers(5, 5000, (examples, length + 2))
    rows[:, 0], rows[:, -1] = 2, 3
    return rows


def test_masking_is_80_10_10_on_15_percent_and_fresh_each_step():
    rows = ordinary(20_000, 50)
    masked, chosen = mask(rows)
    assert chosen.sum() / 1e6 == pytest.approx(0.15, abs=0.001)
    assert set(chosen.sum(1)) == {7, 8}
    assert not chosen[:, [0, -1]].any()
    assert np.ptp(chosen[:, 1:-1].mean(0)) < 0.02
    np.testing.assert_array_equal(masked[~chosen], rows[~chosen])
    hidden, stayed = masked[chosen] == 4, masked[chosen] == rows[chosen]
    assert (hidden.mean(), stayed.mean()) == pytest.approx((0.8, 0.1), abs=0.005)
    assert not np.isin(masked[chosen], [0, 2, 3]).any()
    assert (chosen & mask(rows, step=1)[1]).sum() / chosen.sum() == pytest.approx(0.15, abs=0.01)


def test_whole_words_are_chosen_together():
    rows, starts = ordinary(2000, 100), np.arange(5000) % 4 > 0
    _, chosen = mask(rows, word_starts=starts)
    continues = ~starts[rows[:, 2:-1]]
    np.testing.assert_array_equal(chosen[:, 2:-1][continues], chosen[:, 1:-2][continues])
    assert chosen.sum(1).max() == 15
    assert chosen.sum() / 200_000 == pytest.approx(0.15, abs=0.005)


def test_any_white_space_begins_a_word_of_byte_level_bpe(byte_level_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(byte_level_model)
    tokenizer.add_tokens(["  "])  # as ModernBERT's has
    spec = Job(Config.from_options(model=byte_level_model)).task.spec
    ids = tokenizer("a bc  d\ne\tč", add_special_tokens=False).input_ids
    starts = Tokenizing(tokenizer, spec, None).word_starts()[ids]
    words = map(tokenizer.decode, np.split(ids, np.flatnonzero(starts)))
    assert list(words) == ["a", " bc", "  d", "\ne", "\tč"]


def test_text_is_cut_into_full_blocks_with_nothing_lost(encode):
    texts = tiny.sentences(1500)
    _, records = encode("mlm", {"text": texts}, max_seq_length=32)
    blocks = [list(record["input_ids"]) for record in records]
    assert {len(block) for block in blocks[:-1]} == {32}
    assert {(block[0], block[-1]) for block in blocks} == {(2, 3)}
    words = [tiny.VOCABULARY[i] for block in blocks for i in block[1:-1]]
    assert " ".join(words) == " [SEP] ".join(texts)


def test_masked_records_are_taken_as_they_are(encode):
    data = {
        "input_ids": [[2, 4, 11, 4, 3, 0]],
        "masked_lm_positions": [[1, 3, *[0] * 18]],
        "masked_lm_ids": [[20, 21, *[0] * 18]],
        "masked_lm_weights": [[1.0, 1.0, *[0.0] * 18]],
    }
    (record,) = encode("mlm", data)[1]
    assert (list(record["positions"]), list(record["labels"])) == ([1, 3], [20, 21])
    (record,) = encode("mlm", data, max_seq_length=4)[1]
    assert (list(record["positions"]), list(record["labels"])) == ([1], [20])
    data["masked_lm_ids"][0][1] = 99
    with pytest.raises(UsageError, match="row 1: masked_lm_ids holds 99"):
        encode("mlm", data)
