"""The rows of the races that train and run search models."""

import collections
import csv
import json
import random
from pathlib import Path

from tools.bench.race.job import Row


def read(path: Path, command: str) -> list[Row]:
    if path.suffix == ".csv":
        return class_pairs(path)
    articles = list(json.loads(path.read_text()).values())
    passages = [passage for article in articles for passage in article["CONTEXTS"]]
    if command == "predict":
        return [{"text": passage} for passage in passages]
    draw = random.Random(0)
    return [
        {"query": article["QUESTION"], "document": document, "label": label}
        for article in articles
        for label, document in enumerate([draw.choice(passages), draw.choice(article["CONTEXTS"])])
    ]


def class_pairs(path: Path) -> list[Row]:
    """Each text of BANKING77 with the one before it in its class, as tpukit pairs them."""
    classes = collections.defaultdict(list)
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            classes[row["category"]].append(row["text"])
    return [
        {"query": text, "document": texts[index - 1]}
        for texts in classes.values()
        for index, text in enumerate(texts)
    ]
