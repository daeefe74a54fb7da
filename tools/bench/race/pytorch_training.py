"""The Trainer's update as a bare loop: with its defaults, or tuned to 16 bits and like lengths."""

import random
import statistics
import tempfile
import time
from typing import Any

import torch

from tools.bench.race.job import Job, Result, serve
from tools.bench.race.pytorch_tasks import Peer


def train(job: Job, settings: str, peer: Any = None) -> Result:
    peer, tuned = peer or Peer(job), settings == "tuned"
    model, batches = peer.model.train(), peer.batches(by_length=tuned)
    optimizer = torch.optim.AdamW(model.parameters(), job.learning_rate, weight_decay=0, fused=True)
    tokens = sum(len(example["input_ids"]) for example in peer.examples)

    def update(batch: list[int]) -> float:
        with torch.autocast("cpu", torch.bfloat16, tuned and job.precision == "bfloat16"):
            loss = peer.loss(peer.collate(batch))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    speeds, losses = [], []
    for epoch in range(job.epochs):
        random.Random(epoch).shuffle(batches)
        started = time.perf_counter()
        losses.append(statistics.mean(update(list(batch)) for batch in batches))
        speeds.append(tokens / (time.perf_counter() - started))
    with tempfile.TemporaryDirectory() as folder:  # as the Trainer and tpukit do
        model.save_pretrained(folder)
        torch.save([model.state_dict(), optimizer.state_dict()], f"{folder}/checkpoint")
    return Result(speeds[1:], losses)


if __name__ == "__main__":
    serve(train)
