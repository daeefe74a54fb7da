"""Decides which columns to read: by flag, then as the model was trained, then by name."""

import re
from collections.abc import Iterable, Sequence

from tpukit.data.chunk import Columns
from tpukit.errors import UsageError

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
_LABEL: _Tiers = (
    ("label", "labels", "labelid", "labelids", "goldlabel", "target", "class"),
    ("entailmentjudgment", "isduplicate", "quality", "sentiment", "category", "intent", "score"),
)
_FEATURES: dict[str, _Tiers] = {
    "input_ids": (("inputids",), ("inputwordids", "tokenids"), ("ids",)),
    "attention_mask": (("attentionmask",), ("attentionmasks", "inputmask"), ("mask", "masks")),
    "token_type_ids": (("tokentypeids",), ("segmentids", "inputtypeids", "typeids")),
}
_KNOWN = {
    key
    for tiers in (_TEXT, _LABEL, *_FEATURES.values())
    for tier in tiers
    for entry in tier
    for key in entry.split()
}
# Unlike "question" or "target", these are nobody's class name.
_NEVER_VALUES = {key for entry in _TEXT[0] for key in entry.split()} - {"question"} | {"label"}

_MAX_LISTED = 30


def select(source: str, names: Sequence[str], asked: Columns) -> Columns:
    """Returns the columns to read as `names` spells them: `text` or `feature_names`, and `label`.

    The label is None where no single column is obviously it, since not every command needs one.
    """
    header = _Header(source, names)
    remembered = asked.remembered or Columns()
    renamed = dict(asked.feature_names)
    label = renamed.pop("labels", None) or renamed.pop("label", None)
    if unknown := renamed.keys() - _FEATURES.keys():
        raise UsageError(
            f"--feature_names cannot set {listed(sorted(unknown))}. Write ours=theirs, where ours "
            f"is one of {', '.join(_FEATURES)} and labels."
        )
    if len(asked.text) > 2:
        raise UsageError(f"--text_columns takes one column or two, not {listed(asked.text)}.")

    if asked.label is not None:
        label = header.require(asked.label, "--label_column")
    elif label is not None:
        label = header.require(label, "--feature_names")
    else:
        label = header.find(remembered.label) or header.recognise_one(_LABEL)

    features = {}
    for ours, tiers in _FEATURES.items():
        theirs = header.find(dict(remembered.feature_names).get(ours))
        if ours in renamed:
            theirs = header.require(renamed[ours], "--feature_names")
        if theirs := theirs or header.recognise_one(tiers):
            features[ours] = theirs

    text = tuple(header.require(name, "--text_columns") for name in asked.text)
    if not text and not renamed:
        text = header.find_all(remembered.text)
    # Beside a text column, "ids" are the rows' own.
    if not text and _key(features.get("input_ids", "ids")) == "ids" and not renamed:
        text = header.recognise(_TEXT)
    if label in text:
        if asked.label is not None:
            raise UsageError(f"{source}: --label_column names {label!r}, which is the text.")
        label = None
    if text:
        return Columns(text=text, label=label)
    if "input_ids" in features:
        return Columns(label=label, feature_names=tuple(features.items()))
    raise UsageError(
        f"{source}: cannot tell which column holds the text. Its columns are {listed(names)}. "
        "Name one or two with --text_columns, and the label with --label_column (0-based numbers "
        "if there is no header). For token ids, use --feature_names=input_ids=NAME."
    )


def describe(names: Sequence[str]) -> str:
    """Lists `names` for a message about a missing label, with the cause if there are rivals."""
    rivals = _Header("", names).candidates(_LABEL)
    return listed(names) + (f" (the label could be {listed(rivals)})" if len(rivals) > 1 else "")


def is_numbered(asked: Columns) -> bool:
    """Whether the columns are given by number, as those of a table with no header are."""
    given = asked.names or (asked.remembered or Columns()).names
    return bool(given) and all(name.isdecimal() for name in given)


def count_names(cells: Iterable[str], asked: Columns) -> int:
    """Counts the cells that look like column names, which tells a header from a title or data."""
    given = asked.names + (asked.remembered or Columns()).names
    known = _NEVER_VALUES
    if not is_numbered(asked):
        known = _KNOWN | {_key(name) for name in given if not name.isdecimal()}
    return len(known.intersection(map(_key, cells)))


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:_MAX_LISTED])
    return shown + (", ..." if len(names) > _MAX_LISTED else "")


class _Header:
    """A table's column names, looked up whatever their case, spacing and punctuation."""

    def __init__(self, source: str, names: Sequence[str]) -> None:
        self._source = source
        self._names = names

    def find(self, name: str | None) -> str | None:
        if name is None:
            return None
        found = [each for each in self._names if each == name]
        found = found or [each for each in self._names if _key(each) == _key(name)]
        if len(found) > 1:
            raise UsageError(f"{self._source} has the columns {listed(found)}. Rename all but one.")
        return found[0] if found else None

    def find_all(self, names: Sequence[str]) -> tuple[str, ...]:
        """Returns all of `names`, or none."""
        found = tuple(filter(None, map(self.find, names)))
        return found if len(found) == len(names) else ()

    def require(self, name: str, flag: str) -> str:
        found = self.find(name)
        if found is None and name.isdecimal() and int(name) < len(self._names):
            found = self.find(self._names[int(name)])
        if found is None:
            raise UsageError(
                f"{self._source} has no column {name!r}, which {flag} names. "
                f"Its columns are {listed(self._names)}."
            )
        return found

    def candidates(self, tiers: _Tiers) -> list[str]:
        """Returns the columns that are named in the first tier to name any."""
        for tier in tiers:
            keys = " ".join(tier).split()
            if found := [name for name in self._names if _key(name) in keys]:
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


def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()
