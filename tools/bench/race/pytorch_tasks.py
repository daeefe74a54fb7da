"""Each task as transformers' example scripts prepare it, and as its pipelines decode it."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers
import transformers.models.bert.modeling_bert  # here, so as not to be timed with the job

from tools.bench.race.job import Job, Row

HEADS = {
    "classification": "AutoModelForSequenceClassification",
    "tagging": "AutoModelForTokenClassification",
    "qa": "AutoModelForQuestionAnswering",
    "mlm": "AutoModelForMaskedLM",
}
_IGNORED = -100
_STRIDE = 128
_LONGEST_ANSWER = 30


class Peer:
    """A model, and the job's rows as its examples."""

    def __init__(self, job: Job) -> None:
        self.job, self.rows = job, job.rows()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
        self.model = getattr(transformers, HEADS[job.task]).from_pretrained(job.model)
        encoded = getattr(self, f"_encode_{job.task}")()
        self.examples = [
            dict(zip(encoded, values, strict=True))
            for values in zip(*encoded.values(), strict=True)
        ]

    def batches(self, by_length: bool) -> list[Sequence[int]]:
        order, size = list(range(len(self.examples))), self.job.batch_size
        if by_length:
            order.sort(key=lambda index: len(self.examples[index]["input_ids"]))
        return [order[start : start + size] for start in range(0, len(order), size)]

    def batches_of(self, tokens: int) -> list[list[int]]:
        """Sorted by length, each with as many examples as fit in `tokens`."""
        batches: list[list[int]] = [[]]
        for index in itertools.chain.from_iterable(self.batches(by_length=True)):
            if (len(batches[-1]) + 1) * len(self.examples[index]["input_ids"]) > tokens:
                batches.append([])
            batches[-1].append(index)
        return batches

    def loss(self, inputs: Any) -> torch.Tensor:
        """transformers' own, except that an answer does not compete with the padding."""
        output = self.model(**inputs)
        if self.job.task != "qa":
            return output.loss
        logits = torch.cat([output.start_logits, output.end_logits]).float()
        logits = logits.masked_fill(inputs["attention_mask"].repeat(2, 1) == 0, -torch.inf)
        positions = torch.cat([inputs["start_positions"], inputs["end_positions"]])
        return torch.nn.functional.cross_entropy(logits, positions)

    def collate(self, batch: Sequence[int]) -> Any:
        collator: Callable[..., Any] = transformers.DataCollatorWithPadding(self.tokenizer)
        if self.job.task == "mlm" and "labels" not in self.examples[0]:
            collator = transformers.DataCollatorForLanguageModeling(self.tokenizer)
        elif self.job.task in ("mlm", "tagging"):
            collator = transformers.DataCollatorForTokenClassification(self.tokenizer)
        return collator([self.examples[index] for index in batch])

    def decode(self, logits: list[np.ndarray]) -> list[Any]:
        """An answer for each row, from the logits of each example."""
        names = self.model.config.id2label
        if self.job.task == "classification":
            return [names[each.argmax()] for each in logits]
        if self.job.task == "tagging":
            pairs = zip(logits, self._word_starts, strict=True)
            return [[names[tag] for tag in each[starts].argmax(-1)] for each, starts in pairs]
        best = [(-np.inf, "")] * len(self.rows)
        for each, (owner, context, offsets) in zip(logits, self._windows, strict=True):
            scores = each[context, :1] + each[context, 1]
            band = np.tril(np.triu(np.ones_like(scores, bool)), _LONGEST_ANSWER - 1)
            first, last = np.unravel_index(np.where(band, scores, -np.inf).argmax(), scores.shape)
            text = self.rows[owner]["context"][offsets[first][0] : offsets[last][1]]
            best[owner] = max(best[owner], (scores[first, last], text))
        return [text for _, text in best]

    def _tokenize(self, *names: str, truncation: Any = True, **options: Any) -> Any:
        columns = [[row[name] for row in self.rows] for name in names if name in self.rows[0]]
        length = self.job.length if truncation else None
        return self.tokenizer(*columns, truncation=truncation, max_length=length, **options)

    def _encode_classification(self) -> Any:
        return {**self._tokenize("text", "text_pair"), "labels": [r["label"] for r in self.rows]}

    def _encode_tagging(self) -> Any:
        encoded, ids = (
            self._tokenize("tokens", is_split_into_words=True),
            self.model.config.label2id,
        )
        self._word_starts, labels = [], []
        for index, row in enumerate(self.rows):
            words = encoded.word_ids(index)
            starts = [i for i, word in enumerate(words) if word not in (None, words[i - 1])]
            tags = {start: ids.get(row["tags"][words[start]], 0) for start in starts}
            self._word_starts.append(starts)
            labels.append([tags.get(i, _IGNORED) for i in range(len(words))])
        return {**encoded, "labels": labels}

    def _encode_qa(self) -> Any:
        encoded = self._tokenize(
            *("question", "context"),
            truncation="only_second",
            stride=_STRIDE,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        owners, mappings = encoded.pop("overflow_to_sample_mapping"), encoded.pop("offset_mapping")
        self._windows, spans = [], []
        for index, (owner, offsets) in enumerate(zip(owners, mappings, strict=True)):
            context = [i for i, part in enumerate(encoded.sequence_ids(index)) if part == 1]
            self._windows.append((owner, context, [offsets[i] for i in context]))
            answers = self.rows[owner]["answers"]
            start = answers["answer_start"][0]
            ends = (start, start + len(answers["text"][0]) - 1)
            span = [encoded.char_to_token(index, end, 1) for end in ends]
            spans.append([0, 0] if None in span else span)
        starts, stops = zip(*spans, strict=True)
        return {**encoded, "start_positions": starts, "end_positions": stops}

    def _encode_mlm(self) -> Any:
        if "input_ids" in self.rows[0]:
            return {
                "input_ids": [row["input_ids"] for row in self.rows],
                "labels": list(map(_masked_labels, self.rows)),
            }
        texts = self._tokenize("text", truncation=False)["input_ids"]
        stream, size = list(itertools.chain.from_iterable(texts)), self.job.length
        return {"input_ids": [stream[i - size : i] for i in range(size, len(stream) + 1, size)]}


def _masked_labels(row: Row) -> list[int]:
    hidden = dict(zip(row["masked_lm_positions"], row["masked_lm_ids"], strict=True))
    return [hidden.get(i, _IGNORED) for i in range(len(row["input_ids"]))]


def logits_of(output: Any) -> np.ndarray:
    if "logits" in output:
        return output.logits.float().numpy()
    return torch.stack([output.start_logits, output.end_logits], -1).float().numpy()
