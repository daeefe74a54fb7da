"""The names that people give to columns, for each role that a column can have."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tpukit.data.chunk import Columns

# Each role has tiers of names. A tier counts only where no name of an earlier one is present, and
# decides only if exactly one of its entries is. Names are compared as `key_of` leaves them.
Tiers = Sequence[Sequence[str]]

TEXT: Tiers = (
    (
        *("text", "texts", "sentence", "sentences", "text textpair", "texta textb", "text1 text2"),
        *("sentence1 sentence2", "sentencea sentenceb", "premise hypothesis", "1string 2string"),
        *("question1 question2", "question sentence", "question passage"),
    ),
    ("review", "reviewtext", "tweet", "comment", "commenttext", "content", "message", "utterance"),
)
_LABELS = ("label", "labels", "labelid", "labelids", "goldlabel", "target")
CLASS: Tiers = (
    (*_LABELS, "class", "cats"),
    ("entailmentjudgment", "isduplicate", "quality", "sentiment", "category", "intent", "score"),
)
SPANS = ("spans", "entities")
_SCORES = ("score", "relatednessscore", "similarityscore", "relatedness", "similarity")
FEATURES: dict[str, Tiers] = {
    "input_ids": (("inputids",), ("inputwordids", "tokenids"), ("ids",)),
    "attention_mask": (("attentionmask",), ("attentionmasks", "inputmask"), ("mask", "masks")),
    "token_type_ids": (("tokentypeids",), ("segmentids", "inputtypeids", "typeids")),
}
MASKED = ("masked_lm_positions", "masked_lm_ids", "masked_lm_weights")  # google-research/bert's
QUERY: Tiers = (("anchor", "query"), ("question",))
DOCUMENT: Tiers = (
    ("positive", "positives", "pos"),
    ("passage", "passages", "document", "documents", "doc", "docs", "candidates", "answer"),
    ("context", "response"),
)
NEGATIVE = re.compile(
    r"(hard)?neg(s?\d*|(ative|passage|doc|text).*(?<!score)(?<!scores)(?<!id)(?<!ids))"
)
# A pair with a label that went unread would be taken to match.
_PAIR_LABEL: Tiers = (
    (*_LABELS, "qrelsscore"),
    (*_SCORES, "scores", "relevance"),
    ("isduplicate", "quality", "relevant", "isrelevant", "isselected", "rating"),
)
QUESTION_ID: Tiers = (("id",), ("qid", "questionid", "qasid"))


class _Form(NamedTuple):
    """The names that a form of label goes with, and the numbers of text columns that it takes."""

    text: Tiers
    label: Tiers
    counts: tuple[int, ...] = (1, 2)
    takes: str = "one column or two"


FORMS = {
    "class": _Form(TEXT, CLASS),
    "number": _Form(TEXT, (_LABELS, _SCORES, ("rating", "stars"))),
    "set": _Form(
        TEXT, ((*_LABELS, "targets", "cats"), ("tags", "categories", "classes", "topics"))
    ),
    "tags": _Form(
        (("tokens", "words"), ("token", "word"), ("text", "sentence")),
        (_LABELS, ("nertags", "tags"), ("nertag", "tag", "ner"), SPANS, ("postags", "upos")),
        (1,),
        "one column for tagging",
    ),
    "answers": _Form(
        (("question context",), ("question passage",)),
        (("answers",),),
        (2,),
        "the question and then its context",
    ),
    "none": _Form(TEXT, ()),
    "pairs": _Form((*QUERY, *DOCUMENT, *TEXT), _PAIR_LABEL),
    "corpus": _Form((*DOCUMENT, *TEXT), ()),
    "search": _Form((*QUERY, *DOCUMENT, *TEXT), (*_PAIR_LABEL, *CLASS)),
}
# Unlike "question" or "target", these are nobody's class name.
_NEVER_VALUES = {key for entry in TEXT[0] for key in entry.split()} - {"question"} | {"label"}


def is_numbered(asked: Columns) -> bool:
    """Whether the columns are given by number, as those of a table with no header are."""
    given = asked.names or (asked.remembered or Columns()).names
    return bool(given) and all(name.isdecimal() for name in given)


def names_a_text(cell: str) -> bool:
    return key_of(cell) in _NEVER_VALUES - {"label"}


def count_names(cells: Iterable[str], asked: Columns) -> int:
    """Counts the cells that look like column names, which tells a header from a title or data."""
    given = asked.names + (asked.remembered or Columns()).names
    known = _NEVER_VALUES
    if not is_numbered(asked):
        known = _known(asked.form) | {key_of(name) for name in given if not name.isdecimal()}
    return len(known.intersection(map(key_of, cells)))


@functools.cache
def _known(form: str) -> set[str]:
    roles = (FORMS[form].text, FORMS[form].label or CLASS, *FEATURES.values())
    return {key for tiers in roles for tier in tiers for entry in tier for key in entry.split()}


def is_id(name: str) -> bool:
    return bool(re.fullmatch(r"|.*id\d?|idx|index|unnamed0", key_of(name)))


def key_of(name: str) -> str:
    return re.sub(r"[^\w\0]|_", "", name).casefold()
