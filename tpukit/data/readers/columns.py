"""Decides which columns to read: by flag, then as the model was trained, then by name."""

import dataclasses
import shlex
from collections.abc import Mapping, Sequence
from itertools import chain

from tpukit.data.chunk import SEARCH_FORMS, Columns
from tpukit.data.readers.header import Header, either, listed
from tpukit.data.readers.vocabulary import (
    DOCUMENT,
    FEATURES,
    FORMS,
    MASKED,
    NEGATIVE,
    QUERY,
    QUESTION_ID,
    TEXT,
    is_id,
    key_of,
)
from tpukit.errors import UsageError
from tpukit.options import as_flag

GRADE = "qrels score"  # the label of a pair that is known to match, which says how well
JUDGED = "qrels ids"  # those of its query and its document


def select(source: str, names: Sequence[str], asked: Columns) -> Columns:
    """Returns the columns to read as `names` spells them: `text` or `feature_names`, and `label`.

    The label is None where no single column is obviously it, since not every command needs one.
    """
    header, form = Header(source, names), FORMS[asked.form]
    kept = tuple(header.require(name, "--keep_columns") for name in asked.kept)
    if asked.form in SEARCH_FORMS:
        return dataclasses.replace(_for_search(header, asked), kept=kept)
    remembered = asked.remembered or Columns()
    renamed = dict(asked.feature_names)
    label = _label(header, asked, renamed.pop("labels", None) or renamed.pop("label", None))
    if unknown := renamed.keys() - FEATURES.keys():
        raise UsageError(
            f"--feature_names cannot set {listed(sorted(unknown))}. Write ours=theirs, where ours "
            f"is one of {', '.join(FEATURES)} and labels."
        )
    if asked.text and len(asked.text) not in form.counts:
        raise UsageError(f"--text_columns takes {form.takes}, not {listed(asked.text)}.")

    features = {} if asked.form == "answers" else _features(header, asked, renamed)
    text = tuple(header.require(name, "--text_columns") for name in asked.text)
    if not text and not renamed:
        text = header.find_all(remembered.text)
    # Beside a text column, "ids" are the rows' own.
    if not text and key_of(features.get("input_ids", "ids")) == "ids" and not renamed:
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
        ids = header.recognise_one(QUESTION_ID) if asked.form == "answers" else None
        return Columns(text, label, form=asked.form, ids=ids, kept=kept)
    if "input_ids" in features:
        return Columns((), label, tuple(features.items()), form=asked.form, kept=kept)
    for_ids = " For token ids, use --feature_names=input_ids=NAME." * (asked.form != "answers")
    rivals = header.candidates(form.text)
    choice = either("text_columns", rivals) if len(rivals) > 1 and 1 in form.counts else ""
    raise UsageError(
        f"{source}: cannot tell which column holds the text. Its columns are {listed(names)}. "
        f"--text_columns takes {form.takes}, and --label_column the label (0-based numbers if "
        f"there is no header).{for_ids}{choice}"
    )


def _for_search(header: Header, asked: Columns) -> Columns:
    """To predict, one text to embed or one pair to score. Otherwise, whatever the table offers."""
    text = tuple(header.require(name, "--text_columns") for name in asked.text)
    trained = (asked.remembered or Columns()).text[:2]
    if asked.form == "corpus":
        titled = header.find_all(("title", "text"))
        text = titled or header.recognise(DOCUMENT[:2]) or _to_embed(header, (), ())
        return Columns(text, ids="_id" if "_id" in header.names else None)
    if asked.form == "search" and not asked.labelled:
        return Columns(_to_embed(header, text, trained))
    usual = _query_and_document(header)
    if len(trained) < 2 or _is_positive(usual):
        trained = usual or trained
    text = text or header.find_all(trained) or usual or header.recognise(TEXT)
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
        text += tuple(x for x in header.names if NEGATIVE.fullmatch(key_of(x)) and x not in text)
    label = _label(header, dataclasses.replace(asked, form="pairs"), None)
    is_sure = asked.label is not None or label in (GRADE, (asked.remembered or Columns()).label)
    if len(text) > 2:
        if asked.label is not None or (label and not asked.text and not _is_positive(text)):
            raise UsageError(f"{header.source}: give negatives or a column of labels, not both.")
        return Columns(text, form="pairs")
    keys = tuple(map(key_of, text))
    is_inference = keys[0] == "premise" or keys == ("question", "sentence")  # SNLI, or QNLI
    if label and not is_sure and (is_inference or _is_positive(text)):
        raise unlike_scores(header.source, label)
    others = [name for name in header.names if name not in (*text, *asked.kept) and not is_id(name)]
    if label is None and others and not (asked.text or _is_positive(text)):
        raise UsageError(
            f"{header.source}: does every pair match, or does one of {listed(others)} say so? Name "
            f"that with --label_column, or if all match, pass {as_flags(Columns(text))}."
        )
    return Columns(text, label, form="pairs", ids=JUDGED if label == GRADE else None)


def unlike_scores(source: str, label: str | None) -> UsageError:
    return UsageError(
        f"{source}: {label!r} may hold classes, and not how alike the texts are. If a higher "
        f"number does mean more alike, add --label_column={label}. In QNLI, RTE and SNLI a 0 marks "
        "the pairs that match: give those a 1, and the others a 0."
    )


def _is_positive(text: Sequence[str]) -> bool:
    return len(text) > 1 and key_of(text[1]) in DOCUMENT[0]


def _query_and_document(header: Header) -> tuple[str, ...]:
    found = header.recognise(QUERY) + header.recognise((*DOCUMENT, ("text", "sentence")))
    return found if len(found) == 2 else ()


def _to_embed(header: Header, named: tuple[str, ...], trained: Sequence[str]) -> tuple[str, ...]:
    """One column, or a title and the text that it is to be put before, as BEIR has them."""
    if len(named) == 2 and key_of(named[0]) == "title":
        return named
    if not named and {"_id", "title", "text"} <= set(header.names):
        return "title", "text"
    found = named or tuple(filter(None, map(header.find, trained)))
    found = found or tuple(header.candidates([[*chain(*QUERY, *DOCUMENT, TEXT[0])], *TEXT]))
    if len(found) != 1:
        raise UsageError(
            f"{header.source}: which one column is to be embedded? Name it with --text_columns."
            + either("text_columns", found or header.names)
        )
    return found


def role_of(name: str) -> str | None:
    """Whether a column holds a "query" or a "document", if its name says."""
    if key_of(name) in chain(*QUERY):
        return "query"
    is_document = key_of(name) in chain(*DOCUMENT, ["title"]) or NEGATIVE.fullmatch(key_of(name))
    return "document" if is_document else None


def _label(header: Header, asked: Columns, renamed: str | None) -> str | None:
    if asked.form == "none" or not asked.labelled:
        return None
    if asked.label is not None:
        found = tuple(header.require(name, "--label_column") for name in asked.label_names)
    elif renamed is not None:
        found = (header.require(renamed, "--feature_names"),)
    else:
        trained = dataclasses.replace(asked.remembered or Columns(), form=asked.form)
        found = header.find_all(trained.label_names) or header.recognise(FORMS[asked.form].label)
    if asked.form == "set" and any("," in name for name in found):
        raise UsageError(f"A column of labels cannot have a comma in its name: {listed(found)}.")
    return ",".join(found) if found else None


def _features(header: Header, asked: Columns, renamed: Mapping[str, str]) -> dict[str, str]:
    remembered = dict((asked.remembered or Columns()).feature_names)
    features = {}
    for ours, tiers in FEATURES.items():
        theirs = header.find(remembered.get(ours))
        if ours in renamed:
            theirs = header.require(renamed[ours], "--feature_names")
        if theirs := theirs or header.recognise_one(tiers):
            features[ours] = theirs
    if asked.form == "none":
        features.update(zip(MASKED, header.find_all(MASKED), strict=False))
    return features


def ask_for_label(source: str, names: Sequence[str], chosen: Columns, needed: bool) -> None:
    """Refuses a table with no plain label, if one is `needed` or it has several that may be."""
    others = [name for name in names if name and name not in chosen.names and key_of(name) != "id"]
    rivals = Header(source, others).candidates(FORMS[chosen.form].label)
    if needed or rivals or (chosen.form == "tags" and any(map(str.isdecimal, others))):
        raise UsageError(
            f"{source} has no column that is plainly the label. Its columns are {listed(names)}. "
            f"Name one with --label_column.{either('label_column', rivals or others)}"
        )


def has_all(names: Sequence[str], asked: Columns) -> bool:
    """Whether `names` has each column that a flag names."""
    return {key_of(name) for name in asked.names if not name.isdecimal()} <= set(map(key_of, names))


def are_alike(first: Columns, second: Columns) -> bool:
    """Whether two tables give the same columns. Those of a table with no header fit any."""
    return len(first.text) == len(second.text) and (
        sorted(dict(first.feature_names)) == sorted(dict(second.feature_names))
        and len(first.label_names) == len(second.label_names)
        and all(
            key_of(ours) == key_of(theirs) or ours.isdecimal() or theirs.isdecimal()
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
