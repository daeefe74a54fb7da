"""A little data for every task, in the words of the tiny tokenizer."""

import random

from tests import tiny

HEADS = {
    "classification": "ForSequenceClassification",
    "regression": "ForSequenceClassification",
    "multilabel": "ForSequenceClassification",
    "tagging": "ForTokenClassification",
    "qa": "ForQuestionAnswering",
    "mlm": "ForMaskedLM",
}
FLAGS = {
    "classification": {"class_weights": "1,3,0.5"},
    "mlm": {"line_by_line": True, "mlm_probability": 0.3},
    "tagging": {"max_seq_length": 16},
    "qa": {"max_seq_length": 20},
}
# For checks that take each task once, so that they meet each kind of block and head too.
FAMILY = {
    "classification": "modernbert",
    "regression": "deberta-v2",
    "multilabel": "mpnet",
    "tagging": "electra",
    "qa": "distilbert",
    "mlm": "modernbert",
    "embedding": "bert",
    "reranking": "roberta",
}


def data(task, number=13):
    draw = random.Random(0)
    texts = tiny.sentences(number, longest=20)
    if task == "classification":
        labels = [index % 3 for index in range(number)]
        return {"premise": texts, "hypothesis": tiny.sentences(number, 1, 5), "label": labels}
    if task == "regression":
        return {"text": texts, "label": [draw.uniform(1, 5) for _ in texts]}
    if task == "multilabel":
        return {"text": texts, "labels": [draw.sample("abc", draw.randint(0, 3)) for _ in texts]}
    if task == "tagging":
        words = [[word + draw.choice(["", "", "ing"]) for word in text.split()] for text in texts]
        tags = [draw.choices(["O", "B-x", "I-x"], k=len(each)) for each in words]
        return {"tokens": words, "tags": tags}
    if task == "qa":
        contexts = [f"{text} good bad {text}" for text in texts]
        answers = [{"text": ["good bad"], "answer_start": [len(text) + 1]} for text in texts]
        questions = [f"{text} ?" for text in tiny.sentences(number, 1, 3)]
        return {"question": questions, "context": contexts, "answers": answers}
    if task in ("embedding", "reranking"):
        return search(number, negatives=2)
    return {"text": texts}


def search(number=13, negatives=0):
    """Queries, each with its positive and some negatives. No text occurs twice."""
    names = ["query", "positive", *(f"negative_{n + 1}" for n in range(negatives))]
    return {
        name: [
            f"w{column} w{row // 40} w{row % 40} {text}"
            for row, text in enumerate(tiny.sentences(number, column, 16 if column else 4))
        ]
        for column, name in enumerate(names)
    }


def flags(task):
    return {"task": task, **FLAGS.get(task, {})}


def with_long_texts(data, *lengths):
    """The first texts of the first column get so many words."""
    name, texts = next(iter(data.items()))
    long = [" ".join(random.Random(n).choices(tiny.WORDS, k=n)) for n in lengths]
    return {**data, name: [*long, *texts[len(long) :]]}


def for_tpu(tiny_model, task, family=None):
    """A model and 64 examples. ModernBERT's classifier also gets a text for its long routes."""
    family, examples = family or FAMILY[task], data(task, 64)
    if (family, task) != ("modernbert", "classification"):
        return {"model": tiny_model(family, dropout=0.1), "data": examples}
    model = tiny_model(family, dropout=0.1, max_position_embeddings=2048)
    return {"model": model, "data": with_long_texts(examples, 1500)}
