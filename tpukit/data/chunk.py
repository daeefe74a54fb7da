"""What every reader hands on: a bounded run of examples that knows where it came from."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

SEARCH_FORMS = ("search", "pairs", "corpus")


class Fault(NamedTuple):
    """Why the example at index `at` of a chunk cannot be used as it is.

    `kind` is a key of `tpukit.data.ledger.KINDS`, which says what becomes of the example.
    """

    at: int
    reason: str
    kind: str = "bad"


class Remark(NamedTuple):
    """What a reader says of the row with this `number`. Its `kind` is that of a `Fault`."""

    number: int
    reason: str
    kind: str = "bad"


class Words(list[str]):
    """A text that was split at white space. `text` is as it was written."""

    def __init__(self, text: str) -> None:
        super().__init__(text.split())
        self.text = text

    def __repr__(self) -> str:
        return f"Words({self.text!r})"


@dataclasses.dataclass(frozen=True)
class Columns:
    """Which parts of the input to read, and how. What is left empty is recognised by name.

    Attributes:
        text: One column or two.
        label: One column or, where `form` is "set", several of 0 and 1 with commas between them.
        feature_names: (ours, theirs), for tokenized input.
        remembered: A trained model's columns, which are preferred where the input has them.
        form: What the task takes as the label of an example:
            "class": a name or a number.
            "number": a finite float.
            "set": a tuple of names or ids, maybe empty.
            "tags": a tuple with a tag for each word, or an id for each token. A text is a list
                of words.
            "answers": a tuple of (first character, text), empty if there is no answer. The texts
                are the questions and their contexts.
            "none": nothing.
            "pairs": maybe a tuple of numbers, one for each of the row's documents. The texts are
                the queries, then each one's list of documents, then any lists of negatives.
            "search": only to ask with. It reads "pairs", or else texts with a "class".
            "corpus": only to ask with. It reads documents, which may have a title.
        ids: The column that identifies a question, a document, or a query and its document.
        kept: Further columns, whose cells are handed on as they are.
        by_file: Whether each file is one example.
        labelled: Whether labels are read at all.
        encoding, unlabelled, skip_bad_rows: The flags of those names.
    """

    text: tuple[str, ...] = ()
    label: str | None = None
    feature_names: tuple[tuple[str, str], ...] = ()
    remembered: "Columns | None" = None
    form: str = "class"
    ids: str | None = None
    by_file: bool = False
    labelled: bool = True
    encoding: str | None = None
    unlabelled: tuple[str, ...] = ()
    skip_bad_rows: bool = False
    kept: tuple[str, ...] = ()

    @property
    def label_names(self) -> list[str]:
        if self.label is None:
            return []
        return list(map(str.strip, self.label.split(","))) if self.form == "set" else [self.label]

    @property
    def names(self) -> list[str]:
        """Each column that these name, once."""
        features = dict(self.feature_names).values()
        ids = [] if self.ids is None else [self.ids]
        return list(dict.fromkeys([*self.text, *features, *self.label_names, *ids, *self.kept]))


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Consecutive examples of one input, as either `texts` or `tokens`.

    Attributes:
        source: The file, or a description of data in memory.
        unit: What `numbers` count: "line", "row", "record" or "file".
        numbers: Each example's place in `source`, from 1.
        texts: One column of strings, two for pairs, or one of lists of words.
        tokens: `input_ids` and, where the input has them, `attention_mask` and
            `token_type_ids`. Each is a 2-D array or a list of rows, unchecked and maybe padded.
            Input that is already masked adds `masked_lm_positions`, `masked_lm_ids` and
            `masked_lm_weights`, which have a length of their own.
        labels: In the form that `columns` names, or None where the input has no labels.
        columns: The columns that were read, so that a trained model can ask for them again.
        ids: The cells of `columns.ids`.
        classes: The name of each class id in `labels`, where the format declares them.
        files: Where each file is an example, the file of each number.
        remarks: The rows among these that the reader left out, or has doubts about.
        kept: The cells of each of `columns.kept`.
    """

    source: str
    unit: str
    numbers: Sequence[int]
    texts: tuple[list[Any], ...] = ()
    tokens: Mapping[str, np.ndarray | list[Sequence[int]]] = dataclasses.field(default_factory=dict)
    labels: Sequence[Any] | None = None
    columns: Columns = Columns()
    ids: Sequence[Any] | None = None
    classes: Sequence[str] = ()
    files: Sequence[str] = dataclasses.field(default=(), repr=False)
    remarks: Sequence[Remark] = ()
    kept: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, index: int) -> str:
        """Names the example at `index` for a message."""
        return self.name_of(self.numbers[index])

    def name_of(self, number: int) -> str:
        return self.files[number - 1] if self.files else f"{self.source}, {self.unit} {number}"

    def place_of(self, number: int) -> dict[str, Any]:
        file, row = (self.files[number - 1], 1) if self.files else (self.source, number)
        return {"file": file, "row": row}

    def take(self, indices: Sequence[int]) -> "Chunk":
        def taken(column: Any) -> Any:
            return None if column is None else [column[index] for index in indices]

        return dataclasses.replace(
            self,
            numbers=taken(self.numbers),
            texts=tuple(map(taken, self.texts)),
            tokens={name: taken(rows) for name, rows in self.tokens.items()},
            labels=taken(self.labels),
            ids=taken(self.ids),
            kept={name: taken(cells) for name, cells in self.kept.items()},
        )

    def without(self, faults: Iterable[Fault]) -> "Chunk":
        """The other examples, and a remark on each that is left out."""
        first = {fault.at: fault for fault in reversed(list(faults))}
        if not first:
            return self
        remarks = [Remark(self.numbers[at], reason, kind) for at, reason, kind in first.values()]
        kept = self.take([index for index in range(len(self)) if index not in first])
        return dataclasses.replace(kept, remarks=[*self.remarks, *remarks])
