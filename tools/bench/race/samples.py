"""The real data sets as rows, and the samples of them that the contenders run on."""

import itertools
import random
from pathlib import Path
from typing import Any

from tools.bench.race.job import Row
from tpukit.data.chunk import Columns
from tpukit.data.readers import open_source

_FORMS = {"classification": "class", "tagging": "tags", "qa": "answers", "mlm": "none"}
_TEXTS = {"tagging": ("tokens",), "qa": ("question", "context")}


def read(path: Path, task: str) -> list[Row]:
    rows = []
    for chunk in open_source(str(path), Columns(form=_FORMS[task])).chunks():
        for index, texts in enumerate(zip(*chunk.texts, strict=True)):
            row = dict(zip(_TEXTS.get(task, ("text", "text_pair")), texts, strict=False))
            rows.append({**row, **(_label(task, chunk.labels[index]) if chunk.labels else {})})
    return rows


def _label(task: str, label: Any) -> Row:
    if task == "qa":
        starts, texts = zip(*label, strict=True)
        return {"answers": {"text": texts, "answer_start": starts}}
    return {"tags": label} if task == "tagging" else {"label": int(label)}


def length(row: Row, tokenizer: Any) -> int:
    if "tokens" in row:
        return len(tokenizer(row["tokens"], is_split_into_words=True)["input_ids"])
    return len(tokenizer(*(x for x in row.values() if isinstance(x, str)))["input_ids"])


def spread_evenly(rows: list[Row], tokenizer: Any, batches: int, size: int) -> list[Row]:
    """Some of the batches that sorting all of `rows` by length would make, at even intervals.

    A peer that sorts this sample pads no more than it would on the whole data set.
    """
    draw = random.Random(0)
    ranked = sorted(draw.sample(rows, len(rows)), key=lambda row: length(row, tokenizer))
    middles = (int((index + 0.5) * len(rows) / batches) for index in range(batches))
    chosen = [row for middle in middles for row in ranked[middle - size // 2 :][:size]]
    return draw.sample(chosen, len(chosen))


def opening(rows: list[Row], tokenizer: Any, tokens: int) -> list[Row]:
    """The first rows of a corpus, with at most `tokens` in them."""
    taken = []
    for row in rows:
        tokens -= length(row, tokenizer)
        if tokens < 0:
            break
        taken.append(row)
    return taken


def documents(rows: list[Row], tokenizer: Any, lengths: list[int]) -> list[Row]:
    """Stretches of a corpus, of about these lengths, with labels that take turns."""
    ids = iter(tokenizer("".join(row["text"] for row in rows))["input_ids"][1:])
    texts = [tokenizer.decode(list(itertools.islice(ids, length - 2))) for length in lengths]
    return [{"text": text, "label": index % 2} for index, text in enumerate(texts)]


def masked(row: Row, tokenizer: Any, limit: int) -> Row:
    """Hides every seventh token, so that both sides predict the same ones."""
    ids = tokenizer(row["text"], truncation=True, max_length=limit)["input_ids"]
    positions = list(range(1, len(ids) - 1, 7))
    return {
        "input_ids": [tokenizer.mask_token_id if i in positions else x for i, x in enumerate(ids)],
        "masked_lm_positions": positions,
        "masked_lm_ids": [ids[i] for i in positions],
        "masked_lm_weights": [1.0] * len(positions),
    }
