import json

import pytest
import tokenizers

from tests import tiny
from tpukit.config import Config
from tpukit.data.preparing import Request
from tpukit.jobs.job import Job


@pytest.fixture
def encode(tiny_model):
    """The task, and its records of `data` in order."""

    def encode(task, data, model=None, labelled=True, **flags):
        job = Job(
            Config.from_options(model=model or tiny_model(), task=task, **flags),
            predicting=not labelled,
        )
        records = job.records(job.find("train_files", data), Request(False, labelled))
        job.task = job.task.settled(records.manifest if labelled else None)
        return job.task, records

    return encode


@pytest.fixture(scope="session")
def byte_level_model(tmp_path_factory):
    """The config of a RoBERTa, and a tokenizer of its kind that has a token for each byte."""
    folder = tmp_path_factory.mktemp("bytes")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *alphabet]
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("")
    tiny.config("roberta", vocab_size=len(tokens), pad_token_id=1).save_pretrained(folder)
    return str(folder)
