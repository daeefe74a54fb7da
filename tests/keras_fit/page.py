"""Runs the code of docs/existing_scripts.md, with a tiny model and an emulated bucket."""

import re
from pathlib import Path

from tests import tiny
from tests.keras_fit.records import numbered, write_records
from tpukit import storage

PAGE = Path(__file__).parents[2] / "docs" / "existing_scripts.md"


def run_blocks(legacy, model, bucket):
    """Writes to the current folder. Returns the names that the code left."""
    storage.write_bytes(
        f"{bucket.url}/train-0", storage.read_bytes(write_records("records", numbered(range(16))))
    )
    for name in ("train.tsv", "test.tsv"):
        tiny.write_tsv(Path(name), tiny.reviews(8))
    smaller = {
        "google-bert/bert-large-uncased": model,
        "gs://bucket": bucket.url,
        "batch_size=128": "batch_size=8",
    }
    names = {}
    for code in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S):
        if ("tf_keras" in code) == legacy:
            for large, small in smaller.items():
                code = code.replace(large, small)
            exec(code, names)
    return names
