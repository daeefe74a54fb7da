import pytest

from tests import samples

_HEADS = {
    "classification": {"labels": ("=low", "-1", "high")},
    "regression": {"num_labels": 1},
    "multilabel": {"labels": ("a", "b", "c"), "problem_type": "multi_label_classification"},
    "tagging": {"labels": ("O", "B-x", "I-x")},
    "reranking": {"num_labels": 1},
}
_CLASSES = {**samples.HEADS, "embedding": "", "reranking": "ForSequenceClassification"}


@pytest.fixture(scope="session")
def trained(tiny_model):
    """`trained(task, family)` is the folder of a one-layer model with that task's head."""

    def folder(task="classification", family="bert", **config):
        depth = {"n_layers" if family == "distilbert" else "num_hidden_layers": 1}
        return tiny_model(family, _CLASSES[task], **_HEADS.get(task, {}), **(depth | config))

    return folder
