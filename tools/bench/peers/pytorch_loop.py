"""A bare PyTorch loop with the Trainer's defaults, or tuned: bfloat16, batches of like length."""

import json
import random
import sys
import time
from typing import Any

import torch
import transformers


def main(job: dict[str, Any]) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    encoded = tokenizer(*job["texts"], truncation=True, max_length=job["length"])
    examples = [
        {"labels": label, **{name: column[index] for name, column in encoded.items()}}
        for index, label in enumerate(job["labels"])
    ]
    size, tuned = job["batch_size"], job["tuned"]
    warm, timed = examples[: job["warmup"] * size], examples[job["warmup"] * size :]
    if tuned:
        timed.sort(key=lambda example: len(example["input_ids"]))
    batches = [timed[start : start + size] for start in range(0, len(timed), size)]
    random.Random(0).shuffle(batches)

    model = transformers.AutoModelForSequenceClassification.from_pretrained(job["model"]).train()
    optimizer = torch.optim.AdamW(model.parameters(), job["learning_rate"], fused=True)

    def update(batch: list[dict[str, Any]]) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=tuned and job["bfloat16"]):
            loss = model(**tokenizer.pad(batch, return_tensors="pt")).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    for start in range(0, len(warm), size):
        update(warm[start : start + size])
    started = time.time()
    for batch in batches:
        update(batch)
    tokens = sum(len(example["input_ids"]) for example in timed)
    print(json.dumps({"tokens_per_second": tokens / (time.time() - started)}))


if __name__ == "__main__":
    main(json.load(sys.stdin))
