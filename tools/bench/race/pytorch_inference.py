"""Tuned PyTorch inference: 16-bit weights, and batches sorted by length."""

from typing import Any

import torch

from tools.bench.race.job import Job, Result, serve
from tools.bench.race.pytorch_tasks import Peer, logits_of

BATCH_TOKENS = 1024  # the fastest power of two from 512 to 4,096


def infer(job: Job) -> Result:
    peer = Peer(job)
    model = peer.model.eval().to(getattr(torch, job.precision))
    logits: list[Any] = [None] * len(peer.examples)
    with torch.inference_mode():
        for batch in peer.batches_of(BATCH_TOKENS):
            inputs = peer.collate(batch)
            output = model(inputs["input_ids"], inputs["attention_mask"])
            for index, each in zip(batch, logits_of(output), strict=True):
                logits[index] = each
    if job.command == "predict":
        return Result(predictions=peer.decode(logits))
    labels = torch.tensor([example["labels"] for example in peer.examples])
    loss = torch.nn.functional.cross_entropy(torch.stack(list(map(torch.tensor, logits))), labels)
    return Result(losses=[loss.item()])


if __name__ == "__main__":
    serve(infer)
