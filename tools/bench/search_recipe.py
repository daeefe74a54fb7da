"""Trains a search model's recipe with sentence-transformers, for `tpukit evaluate` to score.

    python -m tools.bench.search_recipe --flagfile=configs/banking77_embedding.flags \
        --train_files=banking77/train.csv --output_dir=FOLDER

It takes BANKING77's file, or for a reranker what `tpukit mine` wrote as JSON Lines.
"""

import itertools
import json
import math
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from tools.bench.race import search_rows
from tools.bench.race.job import Job, Row
from tools.bench.race.peer_search import Search
from tpukit.cli import flags
from tpukit.config import Config


def labelled_pairs(path: Path) -> list[Row]:
    return [
        {"query": row["query"], "document": text, "label": name == "positive"}
        for row in map(json.loads, path.read_text().splitlines())
        for name, text in row.items()
        if name != "query" and text
    ]


def main(config: Config) -> None:
    maths, task, path = config.maths, config.require("task"), Path(config.require("train_files"))
    rows = labelled_pairs(path) if task == "reranking" else search_rows.class_pairs(path)
    torch.manual_seed(maths.seed)
    with tempfile.NamedTemporaryFile("w") as file:
        print(*map(json.dumps, rows), sep="\n", file=file, flush=True)
        model, length = config.require("model"), config.require("max_seq_length")
        peer = Search(Job("train", task, model, file.name, length, "float32", maths.batch_size))

    steps, weights = maths.total_steps(len(rows)), list(peer.model.train().parameters())
    optimizer = torch.optim.AdamW(weights, maths.learning_rate, weight_decay=0, fused=True)
    warmup = math.ceil(maths.warmup_ratio * steps)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, warmup, steps)
    epochs = (peer.batches(False, 1000 * maths.seed + epoch) for epoch in itertools.count())
    started = time.perf_counter()
    for batch in itertools.islice(itertools.chain.from_iterable(epochs), steps):
        peer.loss(peer.collate(batch)).backward()
        torch.nn.utils.clip_grad_norm_(weights, maths.max_grad_norm)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    print(f"{steps} updates in {time.perf_counter() - started:.1f} s")
    peer.model.save_pretrained(config.require("output_dir"))


if __name__ == "__main__":
    main(flags.parse("train", sys.argv[1:]))
