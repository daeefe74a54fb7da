"""Decides which columns to read: by flag, then as the model was trained, then by name."""

import dataclasses
import functools
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from tpukit.data.chunk import SEARCH_FORMS, Columns
from tpukit.errors import UsageError
from tpukit.options import as_flag

# Each role has tiers of names. A tier counts only where no name of an earlier one is present, and
# decides only if exactly one of its entries is. Names are compared as `_key` leaves them.
_Tiers = Sequence[Sequence[str]]

_TEXT: _Tiers = (
    (
        *("text", "texts", "sentence", "sentences", "text textpair", "texta textb", "text1 text2"),
        *("sentence1 sentence2", "sentencea sentenceb", "premise hypothesis", "1string 2string"),
        *("question1 question2", "question sentence", "question passage"),
    ),
    ("review", "reviewtext", "tweet", "comment", "commenttext", "content", "message", "utterance"),
)
_LABELS = ("label", "labels", "labelid", "labelids", "goldlabel", "target")
_CLASS: _Tiers = (
    (*_LABELS, "class", "cats"),
    ("entailmentjudgment", "isduplicate", "quality", "sentiment", "category", "intent", "score"),
)
SPANS = ("spans", "entities")
_SCORES = ("score", "relatednessscore", "similarityscore", "relatedness", "similarity")
_FEATURES: dict[str, _Tiers] = {
    "input_ids": (("inputids",), ("inputwordids", "tokenids"), ("ids",)),
    "attention_mask": (("attentionmask",), ("attentionmasks", "inputmask"), ("mask", "masks")),
    "token_type_ids": (("tokentypeids",), ("segmentids", "inputtypeids", "typeids")),
}
_MASKED = ("masked_lm_positions", "masked_lm_ids", "masked_lm_weights")  # google-research/bert's
_QUERY: _Tiers = (("anchor", "query"), ("question",))
_DOCUMENT: _Tiers = (
    ("positive", "positives", "pos"),
    ("passage", "passages", "document", "documents", "doc", "docs", "candidates", "answer"),
    ("context", "response"),
)
_NEGATIVE = re.compile(
    r"(hard)?neg(s?\d*|(ative|passage|doc|text).*(?<!score)(?<!scores)(?<!id)(?<!ids))"
)
GRADE = "qrels score"  # the label of a pair that is known to match, which says how well
# A pair with a label that went unread would be taken to match.
_PAIR_LABEL: _Tiers = (
    (*_LABELS, "qrelsscore"),
    (*_SCORES, "scores", "relevance"),
    ("isduplicate", "quality", "relevant", "isrelevant", "isselected", "rating"),
)
_QUESTION_ID: _Tiers = (("id",), ("qid", "questionid", "qasid"))


class _Form(NamedTuple):
    """The names that a form of label goes with, and the numbers of text columns that it takes."""

    text: _Tiers
    label: _Tiers
    counts: tuple[int, ...] = (1, 2)
    takes: str = "one column or two"


_FORMS = {
    "class": _Form(_TEXT, _CLASS),
    "number": _Form(_TEXT, (_LABELS, _SCORES, ("rating", "stars"))),
    "set": _Form(
        _TEXT, ((*_LABELS, "targets", "cats"), ("tags", "categories", "classes", "topics"))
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
    "none": _Form(_TEXT, ()),
    "pairs": _Form((*_QUERY, *_DOCUMENT, *_TEXT), _PAIR_LABEL),
    "corpus": _Form((*_DOCUMENT, *_TEXT), ()),
    "search": _Form((*_QUERY, *_DOCUMENT, *_TEXT), (*_PAIR_LABEL, *_CLASS)),
}
# Unlike "question" or "target", these are nobody's class name.
_NEVER_VALUES = {key for entry in _TEXT[0] for key in entry.split()} - {"question"} | {"label"}

_MAX_LISTED = 30


def select(source: str, names: Sequence[str], asked: Columns) -> Columns:
    """Returns the columns to read as `names` spells them: `text` or `feature_names`, and `label`.

    The label is None where no single column is obviously it, since not every command needs one.
    """
    header, form = _Header(source, names), _FORMS[asked.form]
    kept = tuple(header.require(name, "--keep_columns") for name in asked.kept)
    if asked.form in SEARCH_FORMS:
        return dataclasses.replace(_for_search(header, asked), kept=kept)
    remembered = asked.remembered or Columns()
    renamed = dict(asked.feature_names)
    label = _label(header, asked, renamed.pop("labels", None) or renamed.pop("label", None))
    if unknown := renamed.keys() - _FEATURES.keys():
        raise UsageError(
            f"--feature_names cannot set {listed(sorted(unknown))}. Write ours=theirs, where ours "
            f"is one of {', '.join(_FEATURES)} and labels."
        )
    if asked.text and len(asked.text) not in form.counts:
        raise UsageError(f"--text_columns takes {form.takes}, not {listed(asked.text)}.")

    features = {} if asked.form == "answers" else _features(header, asked, renamed)
    text = tuple(header.require(name, "--text_columns") for name in asked.text)
    if not text and not renamed:
        text = header.find_all(remembered.text)
    # Beside a text column, "ids" are the rows' own.
    if not text and _key(features.get("input_ids", "ids")) == "ids" and not renamed:
        text = header.recognise(form.text)
        if text and form.label and len(remembered.text) not in (0, len(text)):
            raise UsageError(
                f"{source}: the model was trained on {listed(remembered.text)}, but the text here "
                f"seems to be {listed(text)}. Its columns are {listed(names)}. Name the ones to "
                "read with --text_columns."
            )
    if label in text:
        if asked.label is not None:
            raise UsageError(f"{source}: --label_column names {label!r}, which is the text.")
        label = None
    if text:
        ids = header.recognise_one(_QUESTION_ID) if asked.form == "answers" else None
        return Columns(text, label, form=asked.form, ids=ids, kept=kept)
    if "input_ids" in features:
        return Columns((), label, tuple(features.items()), form=asked.form, kept=kept)
    for_ids = " For token ids, use --feature_names=input_ids=NAME." * (asked.form != "answers")
    rivals = header.candidates(form.text)
    either = _either("text_columns", rivals) if len(rivals) > 1 and 1 in form.counts else ""
    raise UsageError(
        f"{source}: cannot tell which column holds the text. Its columns are {listed(names)}. "
        f"--text_columns takes {form.takes}, and --label_column the label (0-based numbers if "
        f"there is no header).{for_ids}{either}"
    )


def _for_search(header: "_Header", asked: Columns) -> Columns:
    """To predict, one text to embed or one pair to score. Otherwise, whatever the table offers."""
    text = tuple(header.require(name, "--text_columns") for name in asked.text)
    trained = (asked.remembered or Columns()).text[:2]
    if asked.form == "corpus":
        titled = header.find_all(("title", "text"))
        return Columns(titled or header.recognise(_DOCUMENT[:2]) or _to_embed(header, (), ()))
    if asked.form == "search" and not asked.labelled:
        return Columns(_to_embed(header, text, trained))
    usual = _query_and_document(header)
    if len(trained) < 2 or _is_positive(usual):
        trained = usual or trained
    text = text or header.find_all(trained) or usual or header.recognise(_TEXT)
    if len(text) < 1 + (asked.form == "pairs"):
        raise UsageError(
            f"{header.source}: cannot tell which columns hold the query and its document. Its "
            f"columns are {listed(header.names)}. Name them, and then any negatives, with "
            "--text_columns."
        )
    if not asked.labelled:
        return Columns(text[:2])
    if len(text) == 1:
        return Columns(text, _label(header, dataclasses.replace(asked, form="class"), None))

    if not asked.text:
        text += tuple(x for x in header.names if _NEGATIVE.fullmatch(_key(x)) and x not in text)
    label = _label(header, dataclasses.replace(asked, form="pairs"), None)
    is_sure = asked.label is not None or label in (GRADE, (asked.remembered or Columns()).label)
    if len(text) > 2:
        if asked.label is not None or (label and not asked.text and not _is_positive(text)):
            raise UsageError(f"{header.source}: give negatives or a column of labels, not both.")
        return Columns(text, form="pairs")
    if label and not is_sure and (_key(text[0]) == "premise" or _is_positive(text)):
        raise unlike_scores(header.source, label)
    others = [
        name for name in header.names if name not in (*text, *asked.kept) and not _is_id(name)
    ]
    if label is None and others and not (asked.text or _is_positive(text)):
        raise UsageError(
            f"{header.source}: does every pair match, or does one of {listed(others)} say so? Name "
            f"that with --label_column, or if all match, pass {as_flags(Columns(text))}."
        )
    return Columns(text, label, form="pairs")


def unlike_scores(source: str, label: str | None) -> UsageError:
    return UsageError(
        f"{source}: {label!r} may hold classes, and not how alike the texts are. If a higher "
        f"number does mean more alike, add --label_column={label}. If not, remove that column."
    )


def _is_positive(text: Sequence[str]) -> bool:
    return len(text) > 1 and _key(text[1]) in _DOCUMENT[0]


def _query_and_document(header: "_Header") -> tuple[str, ...]:
    found = header.recognise(_QUERY) + header.recognise((*_DOCUMENT, ("text", "sentence")))
    return found if len(found) == 2 else ()


def _to_embed(header: "_Header", named: tuple[str, ...], trained: Sequence[str]) -> tuple[str, ...]:
    """One column, or a title and the text that it is to be put before, as BEIR has them."""
    if len(named) == 2 and _key(named[0]) == "title":
        return named
    if not named and {"_id", "title", "text"} <= set(header.names):
        return "title", "text"
    found = named or tuple(filter(None, map(header.find, trained)))
    found = found or tuple(header.candidates([[*chain(*_QUERY, *_DOCUMENT, _TEXT[0])], *_TEXT]))
    if len(found) != 1:
        raise UsageError(
            f"{header.source}: which one column is to be embedded? Name it with --text_columns."
            + _either("text_columns", found or header.names)
        )
    return found


def role_of(name: str) -> str | None:
    """Whether a column holds a "query" or a "document", if its name says."""
    if _key(name) in chain(*_QUERY):
        return "query"
    is_document = _key(name) in chain(*_DOCUMENT, ["title"]) or _NEGATIVE.fullmatch(_key(name))
    return "document" if is_document else None


def _label(header: "_Header", asked: Columns, renamed: str | None) -> str | None:
    if asked.form == "none" or not asked.labelled:
        return None
    if asked.label is not None:
        found = tuple(header.require(name, "--label_column") for name in asked.label_names)
    elif renamed is not None:
        found = (header.require(renamed, "--feature_names"),)
    else:
        trained = dataclasses.replace(asked.remembered or Columns(), form=asked.form)
        found = header.find_all(trained.label_names) or header.recognise(_FORMS[asked.form].label)
    if asked.form == "set" and any("," in name for name in found):
        raise UsageError(f"A column of labels cannot have a comma in its name: {listed(found)}.")
    return ",".join(found) if found else None


def _features(header: "_Header", asked: Columns, renamed: Mapping[str, str]) -> dict[str, str]:
    remembered = dict((asked.remembered or Columns()).feature_names)
    features = {}
    for ours, tiers in _FEATURES.items():
        theirs = header.find(remembered.get(ours))
        if ours in renamed:
            theirs = header.require(renamed[ours], "--feature_names")
        if theirs := theirs or header.recognise_one(tiers):
            features[ours] = theirs
    if asked.form == "none":
        features.update(zip(_MASKED, header.find_all(_MASKED), strict=False))
    return features


def ask_for_label(source: str, names: Sequence[str], chosen: Columns, needed: bool) -> None:
    """Refuses a table with no plain label, if one is `needed` or it has several that may be."""
    others = [name for name in names if name and name not in chosen.names and _key(name) != "id"]
    rivals = _Header(source, others).candidates(_FORMS[chosen.form].label)
    if needed or rivals or (chosen.form == "tags" and any(map(str.isdecimal, others))):
        raise UsageError(
            f"{source} has no column that is plainly the label. Its columns are {listed(names)}. "
            f"Name one with --label_column.{_either('label_column', rivals or others)}"
        )


def has_all(names: Sequence[str], asked: Columns) -> bool:
    """Whether `names` has each column that a flag names."""
    return {_key(name) for name in asked.names if not name.isdecimal()} <= set(map(_key, names))


def are_alike(first: Columns, second: Columns) -> bool:
    """Whether two tables give the same columns. Those of a table with no header fit any."""
    return len(first.text) == len(second.text) and (
        sorted(dict(first.feature_names)) == sorted(dict(second.feature_names))
        and len(first.label_names) == len(second.label_names)
        and all(
            _key(ours) == _key(theirs) or ours.isdecimal() or theirs.isdecimal()
            for ours, theirs in zip(
                (*first.text, *first.label_names), (*second.text, *second.label_names), strict=True
            )
        )
    )


def as_flags(chosen: Columns) -> str:
    """The flags that choose these columns, ready to paste."""
    features = tuple(f"{ours}={theirs}" for ours, theirs in chosen.feature_names)
    values = {"text_columns": chosen.text, "feature_names": features, "label_column": chosen.label}
    return " ".join(shlex.quote(as_flag(flag, value)) for flag, value in values.items() if value)


def _either(flag: str, names: Sequence[str]) -> str:
    return "".join(f"\n  {shlex.quote(as_flag(flag, name))}" for name in names[:_MAX_LISTED])


def is_numbered(asked: Columns) -> bool:
    """Whether the columns are given by number, as those of a table with no header are."""
    given = asked.names or (asked.remembered or Columns()).names
    return bool(given) and all(name.isdecimal() for name in given)


def names_a_text(cell: str) -> bool:
    return _key(cell) in _NEVER_VALUES - {"label"}


def count_names(cells: Iterable[str], asked: Columns) -> int:
    """Counts the cells that look like column names, which tells a header from a title or data."""
    given = asked.names + (asked.remembered or Columns()).names
    known = _NEVER_VALUES
    if not is_numbered(asked):
        known = _known(asked.form) | {_key(name) for name in given if not name.isdecimal()}
    return len(known.intersection(map(_key, cells)))


@functools.cache
def _known(form: str) -> set[str]:
    roles = (_FORMS[form].text, _FORMS[form].label or _CLASS, *_FEATURES.values())
    return {key for tiers in roles for tier in tiers for entry in tier for key in entry.split()}


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:_MAX_LISTED])
    return shown + (", ..." if len(names) > _MAX_LISTED else "")


class _Header:
    """A table's column names, looked up whatever their case, spacing and punctuation."""

    def __init__(self, source: str, names: Sequence[str]) -> None:
        self.source = source
        self.names = names

    def find(self, name: str | None) -> str | None:
        if name is None:
            return None
        found = [each for each in self.names if each == name]
        found = found or [each for each in self.names if _key(each) == _key(name)]
        if len(found) > 1:
            raise UsageError(f"{self.source} has the columns {listed(found)}. Rename all but one.")
        return found[0] if found else None

    def find_all(self, names: Sequence[str]) -> tuple[str, ...]:
        """Returns all of `names`, or none."""
        found = tuple(filter(None, map(self.find, names)))
        return found if len(found) == len(names) else ()

    def require(self, name: str, flag: str) -> str:
        found = self.find(name)
        if found is None and name.isdecimal() and int(name) < len(self.names):
            found = self.find(self.names[int(name)])
        if found is None:
            raise UsageError(
                f"{self.source} has no column {name!r}, which {flag} names. "
                f"Its columns are {listed(self.names)}."
            )
        return found

    def candidates(self, tiers: _Tiers) -> list[str]:
        """Returns the columns that are named in the first tier to name any."""
        for tier in tiers:
            keys = " ".join(tier).split()
            if found := [name for name in self.names if _key(name) in keys]:
                return found
        return []

    def recognise(self, tiers: _Tiers) -> tuple[str, ...]:
        """Returns the entry that accounts for every candidate, if there is one."""
        found = self.candidates(tiers)
        for keys in (entry.split() for tier in tiers for entry in tier):
            if sorted(keys) == sorted(map(_key, found)):
                return tuple(sorted(found, key=lambda name: keys.index(_key(name))))
        return ()

    def recognise_one(self, tiers: _Tiers) -> str | None:
        return next(iter(self.recognise(tiers)), None)


def _is_id(name: str) -> bool:
    return bool(re.fullmatch(r"|.*id\d?|idx|index|unnamed0", _key(name)))


def _key(name: str) -> str:
    return re.sub(r"[^\w\0]|_", "", name).casefold()
