"""Made-up data of any size for the benchmarks, written in flat memory."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

MODEL = "google-bert/bert-base-uncased"
TINY = "num_hidden_layers=1,hidden_size=32,num_attention_heads=1,intermediate_size=32"


def lines(words_per_line: int) -> Iterator[str]:
    """Endless lines of the model's own words, drawn by Zipf's law. A tenth have an odd ending."""
    from huggingface_hub import hf_hub_download

    tokens = Path(hf_hub_download(MODEL, "vocab.txt")).read_text(encoding="utf-8").split()
    words = [token for token in tokens if token.isascii() and token.isalpha() and len(token) > 1]
    words = [word + "ish" * (index % 10 == 9) for index, word in enumerate(words)]
    random, odds = np.random.default_rng(0), 1 / np.arange(5, len(words) + 5)
    pool = np.array(words, object)[random.choice(len(words), 2**20, p=odds / odds.sum())].tolist()
    while True:
        starts = random.integers(len(pool) - 2 * words_per_line, size=4096).tolist()
        sizes = random.integers(1, 2 * words_per_line, size=4096).tolist()
        for start, size in zip(starts, sizes, strict=True):
            yield " ".join(pool[start : start + size])


def write_text(path: Path, size: int) -> int:
    """Paragraphs that add up to `size` bytes. Returns how many."""
    number = 0
    with path.open("w") as file:
        for line in lines(100):
            number += 1
            size -= file.write(line + "\n")
            if size <= 0:
                break
    return number


def write_pairs(path: Path, rows: int) -> str:
    text = lines(20)
    with path.open("w") as file:
        file.write("premise\thypothesis\tlabel\n")
        file.writelines(f"{next(text)}\t{next(text)}\t{row % 3}\n" for row in range(rows))
    return str(path)


def write_arrays(folder: Path, rows: int, length: int = 128) -> str:
    """Padded ids, masks and labels. Returns the value for --train_files."""
    random, block = np.random.default_rng(0), 10_000
    shapes = {"input_ids": (rows, length), "attention_mask": (rows, length), "labels": (rows,)}
    for name, shape in shapes.items():
        with (folder / f"{name}.npy").open("wb") as file:
            header = {"descr": "<i2", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
    for start in range(0, rows, block):
        size = min(block, rows - start)
        mask = np.arange(length) < random.integers(4, length + 1, (size, 1))
        ids = random.integers(1000, 30000, (size, length)) * mask
        for name, values in zip(shapes, (ids, mask, random.integers(0, 2, size)), strict=True):
            with (folder / f"{name}.npy").open("ab") as file:
                file.write(values.astype("<i2").tobytes())
    return ",".join(f"{name}={folder / name}.npy" for name in shapes)
