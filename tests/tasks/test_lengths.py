"""How long examples are with no --max_seq_length, where the model could read far more."""

import pytest

from tpukit.config import Config
from tpukit.tasks import remembered

LONG = " ".join(["w1"] * 1500)
ANSWERED = {
    "question": ["?"],
    "context": [LONG],
    "answers": [{"text": ["w1"], "answer_start": [0]}],
}


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model(max_position_embeddings=2048, num_hidden_layers=1)


@pytest.mark.parametrize(
    ("task", "data", "flags", "longest"),
    [
        ("regression", {"text": ["w1", LONG], "label": [0, 1]}, {}, 1502),
        ("regression", {"text": ["w1 w2"], "label": [0]}, {}, 4),
        ("mlm", {"text": [LONG]}, {"line_by_line": True}, 1502),
        ("mlm", {"input_ids": [[2, *[9] * 1500, 3]]}, {}, 1502),
        ("mlm", {"text": [LONG]}, {}, 512),
        ("mlm", {"text": [LONG]}, {"max_seq_length": 1024}, 1024),
        ("mlm", {"text": [LONG]}, {"max_seq_length": 2048}, 1502),
        ("tagging", {"tokens": [LONG.split()], "tags": [["O", "B-x"] * 750]}, {}, 512),
        ("qa", ANSWERED, {}, 512),
    ],
)
def test_nothing_is_cut_and_what_a_task_cuts_up_stays_short(
    encode, model, task, data, flags, longest
):
    trained, records = encode(task, data, model, **flags)
    assert max(records.manifest.lengths) == longest
    assert not records.manifest.counts.get("truncated")

    notes = remembered.notes_of(trained.config, records.manifest)
    later = trained.of(remembered.recalled(Config.from_options(), notes), trained.tokenizing)
    assert later.settings == records.manifest.settings
