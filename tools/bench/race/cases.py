"""The races, and the files that each needs."""

import dataclasses
import json
import random
from pathlib import Path

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from tools.bench.race import samples, search_rows
from tools.bench.race.job import Job, Row
from tools.bench.race.pytorch_tasks import HEADS
from tpukit.devices import host

DISTILBERT = "distilbert/distilbert-base-uncased"
MODERNBERT = "answerdotai/ModernBERT-base"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ENTITIES = "dslim/bert-base-NER"
ANSWERS = "distilbert/distilbert-base-cased-distilled-squad"
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
_NO_BERT_DROPOUT = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), 0.0)
_NO_DROPOUT = dict.fromkeys(
    ("dropout", "attention_dropout", "seq_classif_dropout", "qa_dropout"), 0
)

TUNED, DEFAULTS, SCRIPT = "PyTorch, tuned", "PyTorch, defaults", "TensorFlow script"
SORTED = "PyTorch, sorted"
SEARCH, CACHED = "sentence-transf.", "the same, cached"
SLOW = (DEFAULTS, SCRIPT)  # timed on two batches, of the same mean length


@dataclasses.dataclass(frozen=True)
class Case:
    command: str
    task: str
    file: str
    peers: tuple[str, ...]
    batches: int | None = None  # in the sample; None for the whole file
    model: str = DISTILBERT
    length: int = 128
    batch_size: int = 32

    @property
    def steady(self) -> bool:
        """Training on a sample is timed once it is warm, and all else from start to end."""
        return self.command == "train" and self.batches is not None


CASES = {
    "train-sst2": Case("train", "classification", "sst2/train.tsv", (TUNED, *SLOW), 24),
    "train-mrpc": Case("train", "classification", "mrpc/train.tsv", (TUNED, *SLOW), 10),
    "train-mlm": Case("train", "mlm", "wikitext2/valid.txt", (TUNED,), 3),
    "train-tagging": Case("train", "tagging", "wnut17/wnut17train.conll", (TUNED,), 12),
    "train-qa": Case("train", "qa", "xquad/xquad.en.json", (TUNED,), 6, length=384, batch_size=12),
    "train-whole": Case("train", "classification", "mrpc/train.tsv", (TUNED,)),
    "train-modernbert": Case("train", "classification", "sst2/train.tsv", (TUNED,), 4, MODERNBERT),
    "train-long": Case(
        "train", "classification", "wikitext2/valid.txt", (TUNED,), 4, MODERNBERT, 2048, 2
    ),
    "train-embedding": Case(
        "train", "embedding", "banking77/train.csv", (SEARCH, CACHED), 3, EMBEDDER, batch_size=64
    ),
    "train-reranker": Case(
        "train", "reranking", "pubmedqa/ori_pqal.json", (SEARCH,), 2, RERANKER, length=256
    ),
    "predict-vectors": Case(
        "predict", "embedding", "pubmedqa/ori_pqal.json", (SEARCH,), 30, EMBEDDER, length=256
    ),
    "evaluate-small": Case(
        "evaluate", "classification", "sst2/dev.tsv", (SORTED,), model=SENTIMENT
    ),
    "evaluate-large": Case(
        "evaluate", "classification", "sst2/train.tsv", (SORTED,), 600, SENTIMENT
    ),
    "predict-small": Case("predict", "classification", "sst2/dev.tsv", (SORTED,), model=SENTIMENT),
    "predict-large": Case(
        "predict", "classification", "mrpc/train.tsv", (SORTED,), model=SENTIMENT
    ),
    "predict-tagging": Case(
        "predict", "tagging", "wnut17/emerging.test.annotated", (SORTED,), model=ENTITIES
    ),
    "predict-qa": Case(
        "predict", "qa", "xquad/xquad.en.json", (SORTED,), model=ANSWERS, length=384
    ),
}


class Setup:
    """Writes a case's sample, and for training the model that every contender starts from."""

    def __init__(self, case: Case, data: Path, folder: Path) -> None:
        self.case, self.folder = case, folder
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(case.model)
        self.for_search, path = SEARCH in case.peers, data / case.file
        self.rows = everything = (
            search_rows.read(path, case.command)
            if self.for_search
            else samples.read(path, "mlm" if case.length > 512 else case.task)
        )
        self.tags = sorted({tag for row in everything for tag in row.get("tags", ())})
        if case.batches and self.for_search:  # whose peer sorts no batches to train on
            self.rows = random.Random(0).sample(everything, case.batches * case.batch_size)
        elif case.batches and case.length > 512:
            lengths = [case.length >> n for n in range(case.batches)] * case.batch_size
            self.rows = samples.documents(everything, self.tokenizer, lengths)
        elif case.batches and case.task == "mlm":
            tokens = case.batches * case.batch_size * case.length
            self.rows = samples.opening(everything, self.tokenizer, tokens)
        elif case.batches:
            sizes = case.batches, case.batch_size
            self.rows = samples.spread_evenly(everything, self.tokenizer, *sizes)
        self.model = self._start("model") if case.command == "train" else case.model

    def timed(self, contender: str, epochs: int) -> Job:
        rows = self.rows
        if contender in SLOW:
            rows = samples.spread_evenly(rows, self.tokenizer, 2 * self.case.batch_size, 1)
        job = self._job(rows, self.model, epochs=epochs if self.case.steady else 1)
        return dataclasses.replace(job, steady=self.case.steady)

    def repeatable(self) -> Job:
        """One batch, again and again with no dropout: neither order nor chance enters its loss."""
        rows = self.rows[: self.case.batch_size // 4] or self.rows[-1:]
        if self.case.task == "mlm":
            rows = [samples.masked(row, self.tokenizer, self.case.length) for row in rows]
        return self._job(rows, self._start("repeatable", **_NO_DROPOUT), epochs=6)

    def _job(self, rows: list[Row], model: str, epochs: int) -> Job:
        case, file = self.case, self.folder / "rows.jsonl"
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = case.length, host.cpu().precision, case.batch_size, epochs
        return Job(case.command, case.task, model, str(file), *settings)

    def _start(self, name: str, **config: object) -> str:
        if self.for_search:
            kind = SentenceTransformer if self.case.task == "embedding" else CrossEncoder
            changes = _NO_BERT_DROPOUT if config else {}
            kind(self.case.model, config_kwargs=changes).save_pretrained(str(self.folder / name))
            return str(self.folder / name)
        if self.tags:
            config["id2label"] = dict(enumerate(self.tags))
            config["label2id"] = {tag: index for index, tag in enumerate(self.tags)}
        torch.manual_seed(0)
        kind, start = getattr(transformers, HEADS[self.case.task]), self.case.model
        model = kind.from_pretrained(start, **config if start == DISTILBERT else {})
        for part in (model, self.tokenizer):
            part.save_pretrained(self.folder / name)
        return str(self.folder / name)
