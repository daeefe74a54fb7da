"""The jobs that are timed on a GPU. The model is bert-base unless its shape is given."""

import json
from pathlib import Path
from typing import Any

import numpy as np


def sizes(layers: int, width: int, **config: int) -> dict[str, int]:
    own = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 4 * width}
    return {**own, "num_attention_heads": width // 64, **config}


def shape(layers: int, width: int, **config: int) -> str:
    return ",".join(f"{key}={size}" for key, size in sizes(layers, width, **config).items())


ARTICLES, FULL_ROWS = "articles.jsonl", "full_rows.jsonl"
LARGE = {"config_overrides": shape(24, 1024)}

RACE: dict[str, dict[str, Any]] = {
    "sst2-32": {"file": "sst2/train.tsv", "batch_size": 32},
    "sst2-1024": {"file": "sst2/train.tsv", "batch_size": 1024},
    "mrpc-256": {"file": "mrpc/train.tsv", "batch_size": 256},
    "articles-32": {"file": ARTICLES, "batch_size": 32},
    "large-128": {"file": FULL_ROWS, "batch_size": 128, **LARGE},
}

_CHECK = {  # the first update, spill and dropout included, is compared with the exporting CPU's
    "file": "mrpc/train.tsv",
    "batch_size": 16,
    "config_overrides": shape(2, 128),
    "layout": {"micro_batch_size": 6, "full_passes": 1, "spill_rows": 2},
    "check": True,
}
CHECKS = {"check": _CHECK, "check-float16": {**_CHECK, "precision": "float16"}}
UNTUNED: dict[str, dict[str, Any]] = {  # nothing was adjusted to these
    "sick-128": {"file": "sick/SICK_train.txt", "batch_size": 128},
    "banking77-512": {"file": "banking77/train.csv", "batch_size": 512},
    "mrpc-32": {"file": "mrpc/train.tsv", "batch_size": 32},
    "full-rows-128": {"file": FULL_ROWS, "batch_size": 128, "max_seq_length": 128},
}
WITHOUT_PEER: dict[str, dict[str, Any]] = {
    "modernbert-mlm": {  # as its authors pretrained it
        "model": "answerdotai/ModernBERT-base",
        "file": "wikitext2/test.txt",
        "task": "mlm",
        "mlm_probability": 0.3,
        "max_seq_length": 1024,
        "batch_size": 96,
    },
}


def full(model: str, passes: int, rows: int, length: int, **flags: Any) -> dict[str, Any]:
    """A job of full rows, in a layout that is given."""
    given = {"batch_size": passes * rows, "micro_batch_size": rows, "max_seq_length": length}
    return {"file": FULL_ROWS, "config_overrides": model, "recompute": "none", **given, **flags}


_MLM, _QA = {"task": "mlm"}, {"task": "qa", "file": "xquad/xquad.en.json"}
_TAGS = {"task": "tagging", "file": "wnut17/wnut17train.conll"}
FITTED: dict[str, dict[str, Any]] = {  # the planner's constants come from these
    "large-attention": full(shape(24, 1024), 2, 8, 512, recompute="attention"),
    "large-full": full(shape(24, 1024), 1, 16, 512, recompute="full"),
    "one-pass": full(shape(6, 768), 1, 64, 256),
    "attention": full(shape(4, 768), 1, 48, 512, recompute="attention"),
    "full": full(shape(6, 768), 2, 192, 128, recompute="full"),
    "tiny-passes": full(shape(6, 768), 8, 4, 128),
    "narrow": {"file": "sst2/train.tsv", "batch_size": 2048, "config_overrides": shape(6, 384)},
    "lora": full(shape(6, 768), 2, 64, 256, lora_rank=8),
    "float32": full(shape(4, 768), 2, 32, 256, precision="float32"),
    "many-words": full(shape(3, 768, vocab_size=250002), 2, 32, 128),
    "mlm": full(shape(4, 768), 2, 32, 512, **_MLM),
    "mlm-float16": full(shape(6, 768, vocab_size=60000), 1, 64, 128, precision="float16", **_MLM),
    "qa": full(shape(6, 768), 1, 48, 384, packing=False, **_QA),
}
HELD_OUT: dict[str, dict[str, Any]] = {
    "large-8x2": full(shape(24, 1024), 8, 2, 512),  # one core's part in the v3-8 recipe
    "wide-float16": full(shape(4, 1024), 3, 16, 384, precision="float16"),
    "mlm-full": full(shape(6, 512, vocab_size=50265), 2, 64, 256, recompute="full", **_MLM),
    "tagging-lora": {
        "batch_size": 512,
        "config_overrides": shape(6, 768),
        "lora_rank": 16,
        **_TAGS,
    },
    "narrow-attention": full(shape(8, 384), 2, 32, 512, recompute="attention"),
}
JOBS = {**CHECKS, **RACE, **UNTUNED, **WITHOUT_PEER, **FITTED, **HELD_OUT}


def write_articles(wikitext: Path, folder: Path) -> None:
    """Joins paragraphs into texts like news articles, a third over 512 tokens, and longer ones."""
    words = wikitext.read_text().replace("<unk>", "").replace("@", "").split()
    random = np.random.default_rng(0)
    for name, counts in ((ARTICLES, random.lognormal(6.02, 0.42, 2048)), (FULL_ROWS, [600] * 512)):
        with open(folder / name, "w") as file:
            for number, size in enumerate(map(int, counts)):
                start = random.integers(len(words) - size)
                row = {"text": " ".join(words[start : start + size]), "label": number % 2}
                print(json.dumps(row), file=file)
