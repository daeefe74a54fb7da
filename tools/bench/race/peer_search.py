"""sentence-transformers as a contender: its models, its losses and its own way to encode.

Its trainer draws batches at random and pads each column to its longest text, and so does this.
"""

import itertools
import random
from typing import Any

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sentence_transformers.sentence_transformer import losses

from tools.bench.race import pytorch_training
from tools.bench.race.job import Job, Result, Row, serve

CACHED_TOKENS = 256


class Search:
    """Offers what `pytorch_training` asks of a `Peer`."""

    def __init__(self, job: Job, cached: bool = False) -> None:
        self.job, self.rows = job, job.rows()
        self.model: Any
        self._loss: Any
        if job.task == "reranking":
            self.model = CrossEncoder(job.model, num_labels=1, max_length=job.length, device="cpu")
            self._loss = BinaryCrossEntropyLoss(self.model)
        else:
            self.model = SentenceTransformer(job.model, device="cpu")
            self.model.max_seq_length = job.length
            self._loss = losses.MultipleNegativesRankingLoss(self.model)
            if cached:
                self._loss = losses.CachedMultipleNegativesRankingLoss(
                    self.model, mini_batch_num_tokens=CACHED_TOKENS
                )

    @property
    def examples(self) -> list[Row]:
        """The tokens of each sequence, to be counted."""
        pairs = [(row["query"], row["document"]) for row in self.rows]
        inputs = pairs if self.job.task == "reranking" else list(itertools.chain(*pairs))
        found = self.model.tokenizer(inputs, truncation=True, max_length=self.job.length)
        return [{"input_ids": ids} for ids in found["input_ids"]]

    def batches(self, by_length: bool, seed: int = 0) -> list[list[int]]:
        order = random.Random(seed).sample(range(len(self.rows)), len(self.rows))
        size = self.job.batch_size
        return [order[start : start + size] for start in range(0, len(order), size)]

    def collate(self, batch: list[int]) -> list[Row]:
        return [self.rows[index] for index in batch]

    def loss(self, rows: list[Row]) -> torch.Tensor:
        columns = [[row[name] for row in rows] for name in ("query", "document")]
        if self.job.task == "reranking":
            return self._loss(columns, torch.tensor([float(row["label"]) for row in rows]))
        return self._loss(list(map(self.model.preprocess, columns)), None)


def run(job: Job, loss: str) -> Result:
    peer = Search(job, cached=loss == "cached")
    if job.command == "train":
        return pytorch_training.train(job, "tuned", peer)
    model = peer.model.to(getattr(torch, job.precision))
    return Result(predictions=model.encode([row["text"] for row in peer.rows]).tolist())


if __name__ == "__main__":
    serve(run)
