"""The heads. Each owns its layers, its loss, and what Hugging Face's files say about it."""

from tpukit.models.heads.base import Head
from tpukit.models.heads.embedding import Embedder
from tpukit.models.heads.masked_lm import MaskedLM
from tpukit.models.heads.sequence import Classifier, MultiLabel, Regressor, Reranker
from tpukit.models.heads.token import Span, Tagger
from tpukit.models.spec import ModelSpec

__all__ = ["HEADS", "Embedder", "Head", "Reranker", "implied"]

HEADS: dict[str, type[Head]] = {
    head.task: head for head in (Classifier, Regressor, MultiLabel, Tagger, Span, MaskedLM)
}
"""Those that transformers has too. The others are sentence-transformers'."""


def implied(spec: ModelSpec) -> type[Head]:
    """The head that a checkpoint from elsewhere was fine-tuned with."""
    tuned = (head for head in HEADS.values() if head.last_layer and spec.has_head(head.suffix))
    return next(
        (head for head in tuned if head.problem_type in (None, spec.problem_type)), Classifier
    )
